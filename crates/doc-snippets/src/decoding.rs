//! The steps of `docs/decoding.md`, each with the layer as it is by then.

use burn::{
    nn::{self as stock, Linear},
    tensor::{Device, Int, Tensor, activation::silu},
};
use burn_fused_ops::{nn::*, *};

trait DenseCache {
    fn append(&mut self, keys: Tensor<4>, values: Tensor<4>) -> (Tensor<4>, Tensor<4>);
}

struct StockLayer {
    attention_norm: stock::RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    output: Linear,
    mlp_norm: stock::RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl StockLayer {
    fn forward(
        &self,
        stream: Tensor<3>,
        encoding: stock::RotaryEncoding,
        position: usize,
        cache: &mut impl DenseCache,
        heads: fn(Tensor<3>) -> Tensor<4>,
        flatten: fn(Tensor<4>) -> Tensor<3>,
        attention: fn(Tensor<4>, Tensor<4>, Tensor<4>) -> Tensor<4>,
    ) -> Tensor<3> {
        decoding_1!()
    }
}

struct Layer<Projection> {
    qkv: Projection,
    output: Projection,
    mlp_norm: RmsNorm,
    gate_up: Projection,
    down: Projection,
}

impl Layer<nn::Linear> {
    fn mlp(&self, update: Tensor<2>, residual: Tensor<2>) {
        decoding_2!()
    }

    fn attention(
        &self,
        output: Tensor<2>,
        encoding: RotaryEncoding,
        [positions, slots]: [Tensor<1, Int>; 2],
        cache: &mut KvCache,
        pages: Pages,
    ) {
        decoding_3!()
    }
}

impl Layer<Fp8Linear> {
    fn mlp(&self, update: Tensor<2>, residual: Tensor<2>) {
        decoding_4!()
    }
}

fn model() {
    struct Llama {
        embedding: Tensor<2>,
    }

    impl Llama {
        fn logits(&self, embedded: Tensor<2>, _: &DecodeStep, _: &mut [KvCache]) -> Tensor<2> {
            embedded
        }
    }

    decoding_5!()
}

fn serve(
    device: Device,
    sampler_config: SamplerConfig,
    [max_pages, page_size, row, longest_prompt]: [usize; 4],
    model: burn_fused_models::Model,
    caches: Vec<KvCache>,
    tokens: Vec<u32>,
    request: Request,
    end: u32,
    send: fn(usize, u32),
    row_to_evict: fn() -> usize,
    fail: fn(usize, Option<Flag>),
) -> Result<(), Error> {
    decoding_6!()
}
