use super::targets::Target;
use crate::common::{
    assembly::{global_address, has_ptx},
    cast::{narrow, to_f32},
    fp8::{Codec, WORD, decode},
    tensor_cores::FP8_CAPABILITY,
    view::whole_buffer,
    widen::{floats_in_order, ordered_gain},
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

    /// Where `dtype` is what is written.
    pub(crate) fn row_bytes(&self, dtype: ElemType) -> usize {
        self.width * if self.fp8_scale.is_some() { 1 } else { dtype.size() }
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
    ) -> StoreViewLaunch<F, N, W> {
        self.arg_as(dtype, width, vector, false)
    }

    /// With `is_raw`, for a kernel that only fetches its words, whatever they hold.
    pub(crate) fn arg_as<F: Float, N: Size, W: Size>(
        &self,
        dtype: ElemType,
        width: usize,
        vector: usize,
        is_raw: bool,
    ) -> StoreViewLaunch<F, N, W> {
        let bytes = self.rows * self.row_bytes(dtype);
        let fits = bytes.next_multiple_of(WORD) as u64 <= self.handle.size_in_used();
        assert!(fits && self.width == width, "{self:?} cannot hold rows of {width}");
        let words = || whole_buffer(&self.handle, WORD);
        let memory = match self.fp8_scale {
            _ if is_raw => MemoryArgs::Words(words()),
            None => MemoryArgs::Native(whole_buffer(&self.handle, dtype.size())),
            Some(_) if vector >= WORD => MemoryArgs::Words(words()),
            Some(_) => MemoryArgs::SharedWords(words()),
        };
        StoreViewLaunch::new(
            memory,
            Codec::arg(self.fp8_scale.unwrap_or(1.0)),
            self.fp8_scale.is_some(),
        )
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
pub(crate) struct StoreView<F: Float, N: Size, W: Size> {
    memory: Memory<F, N, W>,
    codec: Codec,
    /// It also keeps kernels apart, as a [`Variant`](crate::common::variant::Variant) does.
    #[cube(comptime)]
    is_fp8: bool,
}

/// Vectors in registers, still in their stored format, so that nothing waits for a load until its
/// vector is widened. A store uses only one of the two arrays.
#[derive(CubeType)]
pub(crate) struct Fetched<F: Float, N: Size, W: Size> {
    floats: Array<Vector<F, N>>,
    codes: Array<Vector<u32, W>>,
}

#[cube]
impl<F: Float, N: Size, W: Size> Fetched<F, N, W> {
    pub fn new(#[comptime] len: usize) -> Fetched<F, N, W> {
        Fetched::<F, N, W> { floats: Array::new(len), codes: Array::new(len) }
    }

    /// One word, counted through all the fetched vectors.
    pub fn word(&self, #[comptime] index: usize) -> u32 {
        let words = W::value();
        self.codes[comptime![index / words]].extract(comptime![index % words])
    }

    /// Four 16-bit floats, counted likewise.
    pub fn two_words(&self, #[comptime] index: usize) -> Vector<u32, Const<2>> {
        let mut words = Vector::<u32, Const<2>>::empty();
        words.insert(0usize, self.word(comptime![2 * index]));
        words.insert(1usize, self.word(comptime![2 * index + 1]));
        words
    }

    pub fn clear_words(&mut self, register: usize) {
        self.codes[register] = Vector::new(0u32);
    }
}

#[cube]
impl<F: Float, N: Size, W: Size> StoreView<F, N, W> {
    pub fn write(&mut self, index: usize, values: Vector<f32, N>) {
        #[comptime]
        match &mut self.memory {
            Memory::Native(vectors) => vectors[index] = narrow::<F, N>(values),
            Memory::Words(vectors) => {
                let mut words = Vector::<u32, W>::empty();
                #[unroll]
                for word in 0..W::value() {
                    let mut own = Vector::<f32, Const<WORD>>::empty();
                    #[unroll]
                    for byte in 0..WORD {
                        own.insert(byte, values.extract(word * WORD + byte));
                    }
                    words.insert(word, self.codec.encode_word(own));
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

    /// Every kernel that writes must call this. CubeCL marks a buffer that a failed launch left
    /// unwritten, and clears the mark at the next launch that only writes it, however little. A
    /// kernel that also reads it keeps the mark for the caller to find. This read never runs, as a
    /// missing target has row 0.
    pub fn keep_failure_mark(&mut self, target: &Target) {
        if !target.exists && target.row != 0 {
            let values = self.read(0usize);
            self.write(0usize, values);
        }
    }

    pub fn read(&self, index: usize) -> Vector<f32, N> {
        let mut fetched = Fetched::<F, N, W>::new(1usize);
        self.fetch(index, &mut fetched, 0usize);
        self.widen(&fetched, 0usize, false) * Vector::new(self.scale(false))
    }

    pub fn fetch(&self, index: usize, fetched: &mut Fetched<F, N, W>, register: usize) {
        #[comptime]
        match &self.memory {
            Memory::Native(vectors) => fetched.floats[register] = vectors[index],
            Memory::Words(vectors) => fetched.codes[register] = vectors[index],
            Memory::SharedWords(words) => {
                let byte = index * N::value();
                let codes = words[byte / WORD].load() >> (byte % WORD * 8) as u32;
                fetched.codes[register] = Vector::new(codes);
            }
        }
    }

    /// The values divided by [`Self::scale`]. `converts` uses the device's FP8 conversion
    /// instruction.
    pub fn widen(
        &self,
        fetched: &Fetched<F, N, W>,
        register: usize,
        #[comptime] converts: bool,
    ) -> Vector<f32, N> {
        let mut values = Vector::<f32, N>::empty();
        #[comptime]
        match &self.memory {
            Memory::Native(_) => values = to_f32::<F, N>(fetched.floats[register]),
            Memory::Words(_) => {
                let words = fetched.codes[register];
                #[unroll]
                for word in 0..W::value() {
                    let decoded = floats_in_order(words.extract(word), converts);
                    #[unroll]
                    for byte in 0..WORD {
                        values.insert(word * WORD + byte, decoded.extract(byte));
                    }
                }
            }
            Memory::SharedWords(_) => {
                let codes = fetched.codes[register].extract(0usize);
                #[unroll]
                for byte in 0..N::value() {
                    values.insert(byte, decode(codes >> (byte * 8) as u32));
                }
            }
        }
        values
    }

    /// Eight values as 16-bit floats, without the [`code_scale`](Self::code_scale). It is exact.
    pub fn halves(&self, index: usize) -> Vector<u32, Const<4>> {
        let mut fetched = Fetched::<F, N, W>::new(1usize);
        self.fetch(index, &mut fetched, 0usize);
        self.fetched_halves(&fetched, 0usize)
    }

    /// The same, of a vector that has been fetched.
    pub fn fetched_halves(
        &self,
        fetched: &Fetched<F, N, W>,
        register: usize,
    ) -> Vector<u32, Const<4>> {
        let converts = has_ptx(FP8_CAPABILITY);
        let values = if comptime![self.is_fp8] {
            narrow::<F, N>(
                self.widen(fetched, register, converts) * Vector::new(ordered_gain(converts)),
            )
        } else {
            fetched.floats[register]
        };
        Vector::<u32, Const<4>>::reinterpret(values)
    }

    /// What a value is of its code. It is 1 unless the store holds FP8.
    pub fn code_scale(&self) -> f32 {
        self.codec.scale()
    }

    /// For PTX that reads it.
    pub fn address(&self) -> u64 {
        #[comptime]
        match &self.memory {
            Memory::Native(vectors) => global_address::<Vector<F, N>>(vectors),
            Memory::Words(words) => global_address::<Vector<u32, W>>(words),
            Memory::SharedWords(words) => global_address::<Atomic<u32>>(words),
        }
    }

    pub fn scale(&self, #[comptime] converts: bool) -> f32 {
        let mut scale = 1.0f32;
        #[comptime]
        match &self.memory {
            Memory::Native(_) => {}
            Memory::Words(_) => {
                scale = self.codec.scale() * ordered_gain(comptime![converts || !self.is_fp8])
            }
            Memory::SharedWords(_) => scale = self.codec.scale(),
        }
        scale
    }
}
