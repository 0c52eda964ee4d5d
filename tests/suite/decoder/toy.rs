//! A model with no matrix product, whose tokens can be worked out by hand.

use crate::support::*;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_fused_ops::{nn::*, *};

pub const VOCAB: usize = 40;
pub const ROWS: usize = 3;
pub const PAGE: usize = 4;
const PAGES: usize = 8;

/// Its logits fall by a quarter from each token to the next, plus the mean of the cached values. Those
/// are 0 unless a prefill says otherwise.
pub struct Falling {
    logits: Tensor<2>,
    rope: Rope,
    /// Called at each run of the step.
    pub hook: Box<dyn Fn(Tensor<2>) -> Tensor<2> + Send>,
}

impl Falling {
    pub fn new(positions: usize, device: &Device) -> Self {
        let logits: Vec<f32> = (0..VOCAB).map(|token| 20.0 - token as f32 / 4.0).collect();
        let rope = RopeConfig::new(2, positions).init(device).unwrap();
        Self { logits: f32s(&[logits], device), rope, hook: Box::new(|logits| logits) }
    }

    pub fn decoder(self) -> Decoder<Self> {
        self.try_decoder(config()).unwrap()
    }

    pub fn try_decoder(self, config: DecoderConfig) -> Result<Decoder<Self>, Error> {
        let device = self.logits.device();
        Decoder::new(self, caches(&device)?, config, &device)
    }
}

impl DecodeModel for Falling {
    fn decode(&self, step: &DecodeStep, caches: &mut [KvCache]) -> Tensor<2> {
        let [rows] = step.tokens.dims();
        let zeros = || Tensor::<3>::zeros([rows, 1, VOCAB], (&self.logits.device(), DType::F32));
        let (positions, slots): (_, Tensor<1, Int>) = (step.positions.clone(), step.slots.clone());
        let (queries, _) =
            self.rope.forward_cached([zeros(), zeros(), zeros()], positions, &mut caches[0], slots);
        let mean = caches[0].attend(queries.clone(), &step.pages, AttentionOptions::default());
        (self.hook)((mean + queries).reshape([rows, VOCAB]) + self.logits.clone())
    }
}

pub fn caches(device: &Device) -> Result<Vec<KvCache>, Error> {
    let config = KvCacheConfig::new([ROWS * PAGES, PAGE], [1, VOCAB], DType::F32);
    Ok(vec![KvCache::new(config, device)?])
}

pub fn config() -> DecoderConfig {
    DecoderConfig::new(SamplerConfig::new(VOCAB, ROWS), [PAGES, PAGE]).with_grammars(true)
}

/// All the pages that `row` may have, which no other row's overlap.
pub fn pages(row: usize) -> Vec<u32> {
    (row * PAGES..(row + 1) * PAGES).map(|page| page as u32).collect()
}

/// It draws 0, 1, 2 and so on.
pub fn counting(row: usize) -> Sequence {
    Sequence::new(0, 0, pages(row)).with_request(Request::greedy().with_presence_penalty(100.0))
}
