//! A buffer that ops write in place, on whichever thread holds it.

use crate::{Error, check::Op};
use burn::tensor::{DType, Device, Int, StreamId, Tensor};

#[derive(Debug)]
pub(crate) struct State {
    op: Op,
    device: Device,
    /// Absent while an op has it. Flex writes in place only what nothing else holds.
    words: Option<Tensor<1, Int>>,
    /// Where it was last written.
    stream: StreamId,
}

impl State {
    pub fn new(op: Op, words: Tensor<1, Int>) -> Self {
        let words = words.without_autodiff();
        Self { op, device: words.device(), words: Some(words), stream: StreamId::current() }
    }

    pub fn zeros(op: Op, bytes: usize, device: &Device) -> Self {
        Self::new(op, Tensor::zeros([bytes.div_ceil(size_of::<i32>())], (device, DType::I32)))
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Lends the words to an op, whose result goes to [`restore`](Self::restore).
    ///
    /// CubeCL orders a buffer's uses only after the stream that allocated it, so a move between
    /// threads first waits for the last user.
    pub fn lend(&mut self) -> Tensor<1, Int> {
        let last = std::mem::replace(&mut self.stream, StreamId::current());
        if last != self.stream {
            self.op.accept(last.executes(|| self.device.sync()));
        }
        self.op.accept(self.words.take().ok_or("an earlier call on this state panicked"))
    }

    pub fn restore(&mut self, words: Tensor<1, Int>) {
        self.words = Some(words.without_autodiff());
    }

    /// Reads `len` words from `start` back.
    pub fn read(&mut self, start: usize, len: usize) -> Result<Vec<u32>, Error> {
        let words = self.lend();
        self.restore(words.clone());
        let data = words.narrow(0, start, len).try_into_data().map_err(Error::device)?;
        Ok(bytemuck::pod_collect_to_vec(data.as_bytes()))
    }
}
