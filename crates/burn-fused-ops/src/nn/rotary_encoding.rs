//! RoPE as Burn's own module has it.

use crate::ops::rope::{ROPE, Rope};
use burn::{
    config::Config,
    module::Module,
    tensor::{DType, Device, Tensor},
};

/// Makes a [`RotaryEncoding`], as [`burn::nn::RotaryEncodingConfig`] does.
///
/// ```
/// let config = burn_fused_ops::nn::RotaryEncodingConfig::new(2048, 64).with_theta(500_000.0);
/// assert_eq!(config.init(&burn::tensor::Device::flex()).rope.table().dims(), [2048, 64]);
/// ```
#[derive(Config, Debug)]
pub struct RotaryEncodingConfig {
    /// The positions.
    pub max_sequence_length: usize,
    /// The head size.
    pub d_model: usize,
    /// The base of the frequencies. 10,000 by default.
    #[config(default = "10000.0")]
    pub theta: f32,
}

impl RotaryEncodingConfig {
    /// With the plain frequencies.
    ///
    /// # Panics
    /// If a size is 0, `d_model` is odd, or `theta` is not positive.
    pub fn init(&self, device: &Device) -> RotaryEncoding {
        self.init_with_frequency_scaling(|frequencies| frequencies, device)
    }

    /// With the frequencies that `scaling` makes of the plain ones.
    ///
    /// # Panics
    /// As [`init`](Self::init) does.
    pub fn init_with_frequency_scaling(
        &self,
        scaling: impl Fn(Tensor<1>) -> Tensor<1>,
        device: &Device,
    ) -> RotaryEncoding {
        let stock = burn::nn::RotaryEncodingConfig::new(self.max_sequence_length, self.d_model);
        stock.with_theta(self.theta).init_with_frequency_scaling(scaling, device).into()
    }
}

/// A fused [`burn::nn::RotaryEncoding`], with its angles, its interleaved pairs and its layout of
/// `[.., tokens, head_size]`. It has no `shift`.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::nn::RotaryEncodingConfig;
///
/// let device = Device::flex();
/// let encoding = RotaryEncodingConfig::new(2048, 64).init(&device);
/// assert_eq!(encoding.apply(Tensor::<4>::ones([1, 8, 5, 64], &device), 100).dims(), [1, 8, 5, 64]);
/// ```
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct RotaryEncoding {
    /// The same rotation for `[.., heads, head_size]`, which can also write a KV cache.
    pub rope: Rope,
}

impl From<burn::nn::RotaryEncoding> for RotaryEncoding {
    fn from(stock: burn::nn::RotaryEncoding) -> Self {
        // Burn keeps a cosine and a sine for each column, so a pair has them twice.
        let [positions, width, _] = stock.freq_complex.dims();
        let pairs = stock.freq_complex.reshape([positions, width / 2, 4]).narrow(2, 0, 2);
        let table = pairs.swap_dims(1, 2).reshape([positions, width]).cast(DType::F32);
        Self { rope: Rope::from_table(table, true) }
    }
}

impl RotaryEncoding {
    /// [`apply`](Self::apply) from position 0.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.apply(input, 0)
    }

    /// Rotates `[.., tokens, head_size]`, whose first token is at position `start`.
    ///
    /// # Panics
    /// If the head size is not the table's, or a position is past it.
    #[track_caller]
    pub fn apply<const D: usize>(&self, input: Tensor<D>, start: usize) -> Tensor<D> {
        let (dims, [sequences, tokens, width]) = (input.dims(), ROPE.heads("an input", &input));
        let ([positions, head_size], end) =
            (self.rope.table().dims(), start.saturating_add(tokens));
        ROPE.expect(width == head_size, format_args!("a head size of {head_size}"), width);
        ROPE.expect(end <= positions, format_args!("positions below {positions}"), start..end);
        let rows = sequences * tokens;
        if rows == 0 {
            return input;
        }
        let positions = Tensor::arange(0..rows as i64, (&input.device(), DType::I32));
        let positions = positions % tokens as i32 + start as i32;
        self.rope.forward_queries(input.reshape([rows, 1, width]), positions).reshape(dims)
    }
}
