use crate::{
    parts::{
        fp8::{Codec, WORD},
        narrow::narrow,
        variant::Variant,
        widen::floats_in_order,
    },
    rows::whole_buffer,
};
use cubecl::{prelude::*, server::Handle};

/// `rows` packed rows of `width` elements, in a buffer of whole words.
#[derive(Debug, Clone)]
pub struct Store {
    /// The buffer.
    pub handle: Handle,
    /// The slots.
    pub rows: usize,
    /// The elements of a slot.
    pub width: usize,
    /// With a scale it holds `x / scale` in FP8; without, `x` in the dtype that is written.
    pub fp8_scale: Option<f32>,
}

impl Store {
    pub(crate) fn elements(&self) -> usize {
        self.rows * self.width
    }

    /// The words in a vector of FP8 codes.
    pub(crate) fn word_vector(vector: usize) -> usize {
        vector.div_ceil(WORD)
    }

    /// # Panics
    /// If the buffer is too small, or its rows are not `width` wide. Unchecked launches rely on this.
    pub(crate) fn arg<F: Float, N: Size, W: Size>(
        &self,
        dtype: ElemType,
        width: usize,
        vector: usize,
    ) -> CellsLaunch<F, N, W> {
        let bytes = self.elements() * if self.fp8_scale.is_some() { 1 } else { dtype.size() };
        let fits = bytes.next_multiple_of(WORD) as u64 <= self.handle.size_in_used();
        assert!(fits && self.width == width, "{self:?} cannot hold rows of {width}");
        let words = || whole_buffer(&self.handle, WORD);
        let memory = match self.fp8_scale {
            None => MemoryArgs::Native(whole_buffer(&self.handle, dtype.size())),
            Some(_) if vector >= WORD => MemoryArgs::Words(words()),
            Some(_) => MemoryArgs::SharedWords(words()),
        };
        let variant = Variant::of([self.fp8_scale.is_some()]);
        CellsLaunch::new(memory, Codec::arg(self.fp8_scale.unwrap_or(1.0)), variant)
    }
}

#[derive(CubeLaunch, CubeType)]
#[allow(dead_code, reason = "the host builds its twin, `MemoryArgs`")]
pub(crate) enum Memory<F: Float, N: Size, W: Size> {
    Native(Box<[Vector<F, N>]>),
    Words(Box<[Vector<u32, W>]>),
    /// For vectors narrower than a word, which units then share.
    SharedWords(Box<[Atomic<u32>]>),
}

/// A [`Store`] in a kernel, indexed by vector.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Cells<F: Float, N: Size, W: Size> {
    memory: Memory<F, N, W>,
    codec: Codec,
    #[cube(comptime)]
    _variant: Variant,
}

#[cube]
impl<F: Float, N: Size, W: Size> Cells<F, N, W> {
    pub fn write(&mut self, index: usize, values: Vector<f32, N>) {
        #[comptime]
        match &mut self.memory {
            Memory::Native(vectors) => vectors[index] = narrow::<F, N>(values),
            Memory::Words(vectors) => {
                let mut words = Vector::<u32, W>::empty();
                #[unroll]
                for word in 0..W::value() {
                    let mut codes = 0u32;
                    #[unroll]
                    for byte in 0..WORD {
                        codes |= self.codec.encode(values.extract(word * WORD + byte))
                            << (byte * 8) as u32;
                    }
                    words.insert(word, codes);
                }
                vectors[index] = words;
            }
            Memory::SharedWords(words) =>
            {
                #[unroll]
                for lane in 0..N::value() {
                    let byte = index * N::value() + lane;
                    let shift = (byte % WORD * 8) as u32;
                    words[byte / WORD].fetch_and(!(0xFFu32 << shift));
                    words[byte / WORD].fetch_or(self.codec.encode(values.extract(lane)) << shift);
                }
            }
        }
    }

    pub fn read(&self, index: usize) -> Vector<f32, N> {
        let mut values = Vector::<f32, N>::empty();
        #[comptime]
        match &self.memory {
            Memory::Native(vectors) => values = Vector::<f32, N>::cast_from(vectors[index]),
            Memory::Words(vectors) => {
                let words = vectors[index];
                #[unroll]
                for word in 0..W::value() {
                    let decoded = floats_in_order(words.extract(word));
                    #[unroll]
                    for byte in 0..WORD {
                        values
                            .insert(word * WORD + byte, decoded.extract(byte) * self.codec.scale());
                    }
                }
            }
            Memory::SharedWords(words) =>
            {
                #[unroll]
                for lane in 0..N::value() {
                    let byte = index * N::value() + lane;
                    let code = words[byte / WORD].load() >> (byte % WORD * 8) as u32;
                    values.insert(lane, self.codec.decode(code));
                }
            }
        }
        values
    }
}
