//! A buffer that ops write in place, on whichever thread holds it.

mod ops;

use crate::{Error, check::Op, from_host::ints};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, StreamId, Tensor},
};
use ops::StateOps;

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

    /// CubeCL orders a buffer's uses only after the stream that allocated it, so a move between
    /// threads first waits for the last user.
    pub fn claim(&mut self) {
        let last = std::mem::replace(&mut self.stream, StreamId::current());
        if last != self.stream {
            self.op.accept(last.executes(|| self.device.sync()));
        }
    }

    /// Lends the words to an op, whose result goes to [`restore`](Self::restore).
    pub fn lend(&mut self) -> Tensor<1, Int> {
        self.claim();
        self.op.accept(self.words.take().ok_or("an earlier call on this state panicked"))
    }

    /// The words, for an op that only reads them, and does so before they are next written.
    pub fn view(&mut self) -> Tensor<1, Int> {
        let words = self.lend();
        self.restore(words.clone());
        words
    }

    /// Copies i32 `words` over its own from `start`.
    pub fn write(&mut self, start: usize, words: Tensor<1, Int>) {
        let (state, words) =
            (self.lend().into_dispatch(), words.without_autodiff().into_dispatch());
        self.restore(Tensor::from_dispatch(Dispatch::overwrite(state, words, start)));
    }

    /// As [`write`](Self::write), from the host.
    pub fn load(&mut self, start: usize, words: Vec<i32>) {
        let len = words.len();
        self.write(start, ints(words, [len], &self.device));
    }

    pub fn restore(&mut self, words: Tensor<1, Int>) {
        self.words = Some(words.without_autodiff());
    }

    /// Reads `len` words from `start` back.
    pub fn read(&mut self, start: usize, len: usize) -> Result<Vec<u32>, Error> {
        let data = self.view().narrow(0, start, len).try_into_data().map_err(Error::device)?;
        Ok(bytemuck::pod_collect_to_vec(data.as_bytes()))
    }
}
