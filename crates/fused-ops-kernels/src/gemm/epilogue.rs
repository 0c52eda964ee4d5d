//! The bias, any gate, the one rounding and the store, which every plan shares.

use crate::{
    activation::{Activation, activated},
    common::{
        assembly::output_address,
        cast::{narrow, to_f32},
        variant::Variant,
    },
    quantize::target::Target,
};
use cubecl::prelude::*;

/// The outputs in a [`Float4`].
pub const VECTOR_SIZE: usize = 4;
/// Adjacent outputs of one token.
pub type Float4 = Vector<f32, Const<4>>;

#[derive(CubeLaunch, CubeType)]
#[allow(dead_code, reason = "the host builds its twin, `BiasArgs`")]
pub enum Bias<O: Float> {
    Singles(Box<[f32]>),
    LikeOutput(Box<[Vector<O, Const<1>>]>),
}

#[derive(CubeLaunch, CubeType)]
#[allow(dead_code, reason = "the host builds its twin, `OutputArgs`")]
pub enum Output<O: Float> {
    Whole(Box<[Vector<O, Const<4>>]>),
    /// A [`Float4`] gives two values.
    Gated(Box<[Vector<O, Const<2>>]>),
    /// Only Hopper's kernel writes it.
    Quantized(Target),
}

/// Rows of the output are padded to whole vectors.
#[derive(CubeLaunch, CubeType)]
pub struct Epilogue<O: Float> {
    pub output: Output<O>,
    bias: Bias<O>,
    /// 0 without a bias.
    pub biases: usize,
    pub tokens: usize,
    pub vectors: usize,
    #[cube(comptime)]
    pub gate: Option<Activation>,
    #[cube(comptime)]
    _variant: Variant,
}

#[cube]
impl<O: Float> Epilogue<O> {
    /// Separate from [`store`](Self::store), so that a kernel can start this load before its main
    /// loop.
    pub fn bias(&self, output: usize) -> Float4 {
        let mut bias = Float4::empty();
        #[unroll]
        for index in 0..VECTOR_SIZE {
            bias.insert(index, self.bias_at(output + index));
        }
        bias
    }

    pub fn bias_at(&self, output: usize) -> f32 {
        let mut bias = 0.0f32;
        if output < self.biases {
            #[comptime]
            match &self.bias {
                Bias::Singles(values) => bias = values[output],
                Bias::LikeOutput(values) => {
                    bias = to_f32::<O, Const<1>>(values[output]).extract(0usize);
                }
            }
        }
        bias
    }

    /// Does nothing past the edge of the output.
    pub fn store(&mut self, token: usize, output: usize, sums: Float4) {
        if token < self.tokens && output / VECTOR_SIZE < self.vectors {
            let index = token * self.vectors + output / VECTOR_SIZE;
            #[comptime]
            match &mut self.output {
                Output::Whole(vectors) => vectors[index] = narrow::<O, Const<4>>(sums),
                Output::Gated(pairs) => {
                    let gates =
                        activated::<Const<2>>(pair(sums, 0usize), comptime![self.gate.unwrap()]);
                    pairs[index] = narrow::<O, Const<2>>(gates * pair(sums, 2usize));
                }
                Output::Quantized(_) => {}
            }
        }
    }

    /// Of a whole output, for a kernel that stores by PTX.
    pub fn address(&self) -> u64 {
        #[comptime]
        match &self.output {
            Output::Whole(vectors) => output_address::<Vector<O, Const<4>>>(vectors),
            _ => 0u64.runtime(),
        }
    }
}

#[cube]
fn pair(values: Float4, #[comptime] first: usize) -> Vector<f32, Const<2>> {
    let mut pair = Vector::<f32, Const<2>>::new(values.extract(first));
    pair.insert(1usize, values.extract(comptime![first + 1]));
    pair
}
