use super::{AttentionOptions, Pages};
use crate::{
    ops::{
        kv_cache::{KvCache, KvCacheConfig},
        rms_norm::NormOptions,
        rope::{RopeCalls, RopeConfig},
        upload::UploadCalls,
    },
    support::{
        device::half_of, error::Error, from_host::ints, output::StepOutput, setters::setters,
    },
    tune::{Extent, Harness, Key, OpCalls, Plan, Problem, Scratch, Step, Workload},
};
use burn::tensor::{Device, Tensor};
use fused_ops_kernels::attention::{AttentionPlan, PrefillPlan, PrefillShape};
use std::collections::HashMap;

/// Sequences share pages once these many bytes of keys are taken, which outgrows any card's L2 cache.
const KEY_BYTES: usize = 64 << 20;
/// Calls rotate through these many page tables, or a small batch would find its pages in that cache.
const TABLES: usize = 4;

impl Plan {
    /// The plans worth timing for attention, best guess first.
    pub fn for_attention(device: &Device) -> Vec<Self> {
        Self::legal::<AttentionPlan>((), device)
    }

    /// The same for `tokens` ragged queries over such a cache.
    pub fn for_prefill(tokens: usize, cache: &KvCacheConfig, device: &Device) -> Vec<Self> {
        Self::legal::<PrefillPlan>(prefill_shape(tokens, cache), device)
    }
}

fn prefill_shape(tokens: usize, cache: &KvCacheConfig) -> PrefillShape {
    PrefillShape {
        tokens,
        head_size: cache.head_size,
        value_size: cache.value_size(),
        half: half_of(cache.dtype),
        is_fp8: cache.fp8_scales.is_some(),
    }
}

#[derive(Debug, Clone, Copy)]
pub struct AttentionProblem {
    /// Of the queries.
    pub heads: usize,
    pub cache: KvCacheConfig,
    pub is_packed: bool,
    pub options: AttentionOptions,
}

impl AttentionProblem {
    /// Of a packed projection.
    fn width(&self) -> usize {
        (self.heads + 2 * self.cache.kv_heads) * self.cache.head_size
    }

    /// Takes a packed projection, or as many separate queries.
    fn attend(&self, cache: &mut KvCache, qkv: Tensor<2>, pages: &Pages, plan: Plan) -> StepOutput {
        let options = self.options.with_plan(plan);
        if self.is_packed {
            return cache.attend_packed(qkv, pages, options).into();
        }
        let shape = [qkv.dims()[0], self.heads, self.cache.head_size];
        cache.attend(Scratch::new(qkv.dtype(), &qkv.device()).floats(shape), pages, options).into()
    }

    /// The pages of each of `sequences`. A few sequences have longer contexts, since every plan splits
    /// a short one alike, and noise would choose for the long ones.
    fn pages_each(&self, sequences: usize) -> usize {
        (32_768 / sequences).max(1024).div_ceil(self.cache.page_size)
    }
}

impl Problem for AttentionProblem {
    type Plan = AttentionPlan;

    fn key(&self) -> Key {
        let KvCacheConfig { kv_heads, head_size, dtype, fp8_scales, latent_size, .. } = self.cache;
        let op = if fp8_scales.is_some() { "fp8_attention" } else { "attention" };
        let widths: Vec<usize> =
            [self.heads, kv_heads, head_size].into_iter().chain(latent_size).collect();
        Key::new(op, &widths, dtype)
    }

    fn shape(&self, _: usize) {}

    fn harness(&self, most_rows: usize, device: &Device) -> Result<Harness, Error> {
        let (problem, KvCacheConfig { kv_heads, head_size, page_size, dtype, .. }) =
            (*self, self.cache);
        let page_bytes = page_size * kv_heads * head_size * self.cache.stored_dtype().size();
        let count =
            KEY_BYTES.div_ceil(page_bytes).min(TABLES * self.pages_each(most_rows) * most_rows);
        let mut cache = KvCache::new(KvCacheConfig { pages: count, ..self.cache }, device)?;

        let mut known: Option<[Pages; TABLES]> = None;
        Ok(Harness::on_scratch(
            Scratch::new(dtype, device),
            self.width(),
            move |qkv, plan, number| {
                let ([rows, _], device) = (qkv.dims(), &qkv.device());
                // Made by the first call at each size, since a captured call cannot upload.
                known.take_if(|tables| tables[0].lengths.dims() != [rows]);
                let tables = known.get_or_insert_with(|| {
                    let each = problem.pages_each(rows);
                    let lengths = ints(vec![(each * page_size) as i32; rows], [rows], device);
                    std::array::from_fn(|index| {
                        let pages = (index * rows * each..).take(rows * each);
                        let table = pages.map(|page| (page % count) as i32).collect();
                        Pages::new(ints(table, [rows, each], device), lengths.clone())
                    })
                });
                problem.attend(&mut cache, qkv, &tables[number % TABLES], plan)
            },
        ))
    }
}

impl OpCalls for AttentionProblem {
    fn extent(&self, workload: &Workload) -> Result<Extent, Error> {
        self.options.validate(self.heads, &self.cache)?;
        Ok(Extent { dtype: workload.dtype, ..workload.logits(self.width()) })
    }

    fn step(&self, workload: &Workload, device: &Device) -> Result<Step<'static>, Error> {
        let (problem, scratch) = (*self, Scratch::new(workload.dtype, device));
        let mut cache = KvCache::new(KvCacheConfig { pages: 2, ..self.cache }, device)?;
        Ok(Box::new(move |rows| {
            // The table's width decides on split-K. Its pages may be any numbers.
            let lengths = ints(vec![0; rows], [rows], &scratch.device);
            let pages = Pages::new(scratch.ints([rows, problem.pages_each(rows)]), lengths);
            problem
                .attend(
                    &mut cache,
                    scratch.floats([rows, problem.width()]),
                    &pages,
                    problem.options.plan,
                )
                .wait()
        }))
    }
}

/// Attention over ragged queries.
#[derive(Debug, Clone, Copy)]
pub struct PrefillProblem(pub AttentionProblem);

impl Problem for PrefillProblem {
    type Plan = PrefillPlan;

    fn key(&self) -> Key {
        Key {
            op: if self.0.cache.fp8_scales.is_some() { "fp8_prefill" } else { "prefill" },
            ..self.0.key()
        }
    }

    fn shape(&self, rows: usize) -> PrefillShape {
        prefill_shape(rows, &self.0.cache)
    }

    /// One prompt, from its start.
    fn harness(&self, most_rows: usize, device: &Device) -> Result<Harness, Error> {
        let Self(problem) = *self;
        let config =
            KvCacheConfig { pages: most_rows.div_ceil(problem.cache.page_size), ..problem.cache };
        let (mut cache, table) =
            (KvCache::new(config, device)?, [Vec::from_iter(0..config.pages as u32)]);
        let (scratch, mut known) = (Scratch::new(config.dtype, device), HashMap::new());
        Ok(Harness::on_scratch(scratch, problem.width(), move |qkv, plan, _| {
            let [rows, _] = qkv.dims();
            // Made by the first call at each size, since a captured call cannot upload.
            let pages = known.entry(rows).or_insert_with(|| {
                Pages::ragged(&table, &[rows], &[0, rows], &config, &qkv.device())
                    .expect("pages for the most rows")
            });
            problem.attend(&mut cache, qkv, pages, plan)
        }))
    }
}

impl OpCalls for PrefillProblem {
    fn extent(&self, workload: &Workload) -> Result<Extent, Error> {
        self.0.extent(workload).map(|extent| workload.activations(extent.width))
    }

    fn step(&self, workload: &Workload, device: &Device) -> Result<Step<'static>, Error> {
        let (Self(problem), scratch) = (*self, Scratch::new(workload.dtype, device));
        let mut cache = KvCache::new(KvCacheConfig { pages: 2, ..problem.cache }, device)?;
        let pages =
            Pages::new(scratch.ints([1, problem.pages_each(1)]), ints(vec![0], [1], device));
        let pages = pages.with_starts(ints(vec![0; 2], [2], device));
        Ok(Box::new(move |rows| {
            problem
                .attend(
                    &mut cache,
                    scratch.floats([rows, problem.width()]),
                    &pages,
                    Plan::default(),
                )
                .wait()
        }))
    }
}

/// A model's attention heads, for [`Workload::with_heads`].
///
/// ```
/// use burn::tensor::DType;
/// use burn_fused_ops::{HeadShape, KvCacheConfig, nn::RopeConfig};
///
/// let cache = KvCacheConfig::new([512, 16], [8, 128], DType::BF16);
/// assert!(HeadShape::new(32, RopeConfig::new(128, 8192), cache).packed);
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct HeadShape {
    /// The query heads.
    pub query_heads: usize,
    /// The rotation.
    pub rope: RopeConfig,
    /// The cache. Its number of pages does not matter.
    pub cache: KvCacheConfig,
    /// Whether RoPE takes a packed projection, as by default, or separate tensors.
    pub packed: bool,
    /// Whether a packed projection's heads have norms.
    pub norms: bool,
    /// Whether those multiply by `1 + weight`.
    pub gemma: bool,
    /// How the cache is attended to, if by [`KvCache::attend`](crate::KvCache::attend).
    pub attention: Option<AttentionOptions>,
    /// Whether that also takes ragged queries, as of a prompt.
    pub prefills: bool,
}

impl HeadShape {
    /// Packed heads with no norms.
    pub fn new(query_heads: usize, rope: RopeConfig, cache: KvCacheConfig) -> Self {
        Self {
            query_heads,
            rope,
            cache,
            packed: true,
            norms: false,
            gemma: false,
            attention: None,
            prefills: false,
        }
    }

    setters!(with_packed: packed = bool, with_norms: norms = bool, with_gemma: gemma = bool, with_attention: attention[some] = AttentionOptions, with_prefills: prefills = bool);
}

impl Workload {
    /// Adds [`Rope`](crate::nn::Rope), the [`KvCache`](crate::KvCache), any attention, and
    /// [`upload`](crate::upload) for their positions.
    #[must_use]
    pub fn with_heads(self, heads: HeadShape) -> Self {
        let HeadShape { query_heads, rope, cache, packed, .. } = heads;
        let norms = heads.norms.then(|| NormOptions::new(1e-6).with_gemma(heads.gemma));
        let workload =
            self.with(RopeCalls { query_heads, rope, cache, packed, norms }).with(UploadCalls);
        let Some(options) = heads.attention else { return workload };
        let problem = AttentionProblem { heads: query_heads, cache, is_packed: packed, options };
        if heads.prefills {
            workload.with(problem).with(PrefillProblem(problem))
        } else {
            workload.with(problem)
        }
    }
}
