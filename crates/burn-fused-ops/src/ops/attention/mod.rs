//! Paged attention over a [`KvCache`], for decoding and for prompts, with grouped queries (GQA).

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
mod composed;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod fallback;
mod merge;
mod pages;
mod ragged;
mod tune;

pub use backend::{AttentionInputs, AttentionOps, AttentionPart, RaggedInputs};
pub use merge::{Attended, merge_attention};
pub use pages::Pages;
pub use ragged::ragged_attention;
pub use tune::HeadShape;

use crate::{
    ops::{
        kv_cache::{KvCache, KvCacheConfig},
        quantize::{Fp8Activations, Pending},
    },
    support::{
        arguments::{MaybeFloat, MaybeInt, bare, returned, to_i32},
        check::Op,
        error::{Error, require},
        setters::setters,
    },
    tune::Plan,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, Tensor},
};
use fused_ops_kernels::attention::{MAX_HEAD_SIZE, MAX_HEADS};
use tune::{AttentionProblem, PrefillProblem};

const ATTEND: Op = Op("attend");

/// The options of [`KvCache::attend`].
///
/// ```
/// # use burn_fused_ops::*;
/// let gemma2 = AttentionOptions::default().with_window(4096).with_soft_cap(50.0);
/// assert_eq!(gemma2.scale, None);
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Multiplies each dot product. `1 / sqrt(head_size)` by default, but a latent cache needs one.
    pub scale: Option<f32>,
    /// A query sees only this many tokens, itself included.
    pub window: Option<usize>,
    /// Turns each score into `cap × tanh(score / cap)`, as Gemma 2 does.
    pub soft_cap: Option<f32>,
    /// Leaves out the tokens of a sequence's queries, so that each sees only what was cached before them.
    pub prefix_only: bool,
    /// How the work is laid over the device.
    pub plan: Plan,
}

impl AttentionOptions {
    setters!(
        with_scale: scale[some] = f32,
        with_window: window[some] = usize,
        with_soft_cap: soft_cap[some] = f32,
        with_prefix_only: prefix_only = bool,
        with_plan: plan = Plan,
    );

    fn scale_for(&self, head_size: usize) -> f32 {
        self.scale.unwrap_or((head_size as f32).sqrt().recip())
    }

    fn validate(&self, heads: usize, cache: &KvCacheConfig) -> Result<(), Error> {
        let KvCacheConfig { kv_heads, head_size, .. } = *cache;
        let is_grouped = (1..=MAX_HEADS).contains(&heads) && heads.is_multiple_of(kv_heads);
        let wanted = format_args!("a multiple of the cache's {kv_heads}, up to {MAX_HEADS}");
        require(is_grouped, "query_heads", wanted, heads)?;
        let wanted = format_args!("at most {MAX_HEAD_SIZE}");
        require(head_size <= MAX_HEAD_SIZE, "head_size", wanted, head_size)?;
        let (scale, cap) = (self.scale.unwrap_or(1.0), self.soft_cap.unwrap_or(1.0));
        let is_known = self.scale.is_some() || cache.latent_size.is_none();
        require(is_known, "scale", "that of the model, for a latent cache", "none")?;
        require(scale.is_finite(), "scale", "a finite number", scale)?;
        require(cap.is_normal() && cap > 0.0, "soft_cap", "a finite number above 0", cap)?;
        require(self.window != Some(0), "window", "1 or more", 0)
    }
}

impl KvCache {
    /// The attention of `[.., query_heads, head_size]` over each sequence's cached tokens. A sequence has
    /// one query token, or with [`Pages::starts`] any number. Write their own keys and values first.
    ///
    /// Consecutive query heads share a key head. A sequence with no tokens gives zeros. Over a
    /// [latent](KvCacheConfig::latent) cache the queries are absorbed ones, and a head of the result is a
    /// latent.
    ///
    /// # Panics
    /// If a tensor has the wrong shape, dtype or device, or autodiff tracks the queries; if an option
    /// is out of range; or if there are over 1,024 query heads, or columns in a head.
    ///
    /// ```
    /// use burn::tensor::{DType, Device, Tensor};
    /// use burn_fused_ops::{AttentionOptions, KvCache, KvCacheConfig, Pages, upload};
    ///
    /// let device = Device::flex();
    /// let mut cache = KvCache::new(KvCacheConfig::new([4, 16], [1, 1], DType::F32), &device)?;
    /// let values = Tensor::<3>::from_floats([[[1.0]], [[3.0]]], &device);
    /// cache.write(values.zeros_like(), values, upload(&[32, 33], &device));
    ///
    /// let pages = Pages::new(Tensor::from_ints([[2]], &device), upload(&[2], &device));
    /// let mixed = cache.attend(Tensor::<3>::ones([1, 2, 1], &device), &pages, AttentionOptions::default());
    /// assert_eq!(mixed.try_into_vec_as::<f32>()?, [2.0, 2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn attend<const D: usize>(
        &mut self,
        queries: Tensor<D>,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Tensor<D> {
        self.attend_to(queries, false, pages, options)
    }

    /// As [`attend`](Self::attend), for the queries of the packed projection that
    /// [`Rope::forward_packed_cached`](crate::nn::Rope::forward_packed_cached) returns. It gives
    /// `[.., query_heads × head_size]`.
    ///
    /// # Panics
    /// As that does.
    #[track_caller]
    pub fn attend_packed<const D: usize>(
        &mut self,
        qkv: Tensor<D>,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Tensor<D> {
        self.attend_to(qkv, true, pages, options)
    }

    /// [`quantize_fp8`](crate::quantize_fp8) of [`attend_packed`](Self::attend_packed), bit for bit. Where
    /// decoding splits its sequences, the launch that merges them also quantises.
    ///
    /// # Panics
    /// As those do.
    #[track_caller]
    pub fn attend_packed_fp8<const D: usize>(
        &mut self,
        qkv: Tensor<D>,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Fp8Activations<D> {
        let sizes = self.check_call(&qkv, true, pages, &options);
        let dims = backend::output_shape(&qkv.shape(), true, &self.config()).dims();
        Pending::new(ATTEND, &qkv, dims).made_by(|| {
            let inputs = self.inputs(qkv, sizes, true, pages, options);
            let (stores, output) = Dispatch::attend_fp8(self.stores.lend(), inputs);
            self.stores.restore(stores);
            output
        })
    }

    /// As [`attend`](Self::attend), and also gives the log-sum-exp. `sinks` has a logit for each query
    /// head, which joins its softmax unscaled and has no value. Any but f32 are cast at each call.
    ///
    /// # Panics
    /// As that does.
    ///
    /// ```
    /// # use burn::tensor::*;
    /// # use burn_fused_ops::*;
    /// # let device = Device::flex();
    /// let mut cache = KvCache::new(KvCacheConfig::new([1, 16], [1, 1], DType::F32), &device)?;
    /// let value = Tensor::<3>::from_floats([[[3.0]]], &device);
    /// cache.write(value.zeros_like(), value.clone(), upload(&[0], &device));
    ///
    /// let pages = Pages::new(Tensor::from_ints([[0]], &device), upload(&[1], &device));
    /// let halved = cache.attend_with(value, Some(Tensor::zeros([1], &device)), &pages, Default::default());
    /// assert_eq!(halved.output.into_scalar::<f32>(), 1.5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn attend_with<const D: usize>(
        &mut self,
        queries: Tensor<D>,
        sinks: Option<Tensor<1>>,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Attended<D> {
        self.attend_fully(queries, false, sinks, pages, options)
    }

    /// As [`attend_with`](Self::attend_with), for a packed projection.
    ///
    /// # Panics
    /// As that does.
    #[track_caller]
    pub fn attend_packed_with<const D: usize>(
        &mut self,
        qkv: Tensor<D>,
        sinks: Option<Tensor<1>>,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Attended<D> {
        self.attend_fully(qkv, true, sinks, pages, options)
    }

    #[track_caller]
    fn attend_to<const D: usize>(
        &mut self,
        queries: Tensor<D>,
        is_packed: bool,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Tensor<D> {
        let (device, [tokens, heads]) =
            (queries.device(), self.check_call(&queries, is_packed, pages, &options));
        if tokens == 0 {
            return self.no_output(&queries, is_packed);
        }
        let inputs = self.inputs(queries, [tokens, heads], is_packed, pages, options);
        let (stores, output) = Dispatch::attend(self.stores.lend(), inputs);
        self.stores.restore(stores);
        returned(output, &device)
    }

    #[track_caller]
    fn attend_fully<const D: usize>(
        &mut self,
        queries: Tensor<D>,
        is_packed: bool,
        sinks: Option<Tensor<1>>,
        pages: &Pages,
        options: AttentionOptions,
    ) -> Attended<D> {
        let (device, [tokens, heads]) =
            (queries.device(), self.check_call(&queries, is_packed, pages, &options));
        if let Some(sinks) = &sinks {
            ATTEND.expect(
                sinks.dims() == [heads],
                format_args!("a sink for each of {heads} heads"),
                sinks.dims(),
            );
            ATTEND.same_device("sinks", sinks.device(), &device);
        }
        if tokens == 0 {
            return Attended::new(
                self.no_output(&queries, is_packed),
                Tensor::empty([0, heads], (&device, DType::F32)),
            );
        }
        // They are parameters, which autodiff tracks on any device that has it.
        let sinks = MaybeFloat::of(sinks.map(|sinks| sinks.without_autodiff().cast(DType::F32)));
        let inputs = self.inputs(queries, [tokens, heads], is_packed, pages, options);
        let (stores, output, log_sum_exp) =
            Dispatch::attend_with(self.stores.lend(), inputs, sinks);
        self.stores.restore(stores);
        Attended::new(returned(output, &device), returned(log_sum_exp, &device))
    }

    /// Returns the tokens and the query heads.
    #[track_caller]
    fn check_call<const D: usize>(
        &self,
        queries: &Tensor<D>,
        is_packed: bool,
        pages: &Pages,
        options: &AttentionOptions,
    ) -> [usize; 2] {
        let (device, config @ KvCacheConfig { kv_heads, head_size, .. }) =
            (queries.device(), self.config());
        let [tokens, heads, found_size] = if is_packed {
            self.refuse_latent(ATTEND);
            let [tokens, width] = ATTEND.rows("a projection", queries);
            let wanted = format_args!("a projection of whole heads of {head_size}");
            ATTEND.expect(width.is_multiple_of(head_size), wanted, width);
            [tokens, (width / head_size).saturating_sub(2 * kv_heads), head_size]
        } else {
            ATTEND.heads("queries", queries)
        };
        self.check_heads(ATTEND, [tokens, kv_heads, found_size], queries.dtype(), &device);
        ATTEND.accept(options.validate(heads, &config));
        ATTEND.refuse_tracked("queries", queries);
        ATTEND.buffer(queries.shape().num_elements(), queries.dtype(), &device);
        pages.check(tokens, &device);
        [tokens, heads]
    }

    fn no_output<const D: usize>(&self, queries: &Tensor<D>, is_packed: bool) -> Tensor<D> {
        let shape = backend::output_shape(&queries.shape(), is_packed, &self.config());
        Tensor::empty(shape, (&queries.device(), queries.dtype()))
    }

    #[track_caller]
    fn inputs<const D: usize>(
        &self,
        queries: Tensor<D>,
        [tokens, heads]: [usize; 2],
        is_packed: bool,
        pages: &Pages,
        options: AttentionOptions,
    ) -> AttentionInputs<Dispatch> {
        let device: &Device = &queries.device();
        let Pages { table, lengths, starts } = pages.with_entries(tokens, device);
        let problem = AttentionProblem { heads, cache: self.config(), is_packed, options };
        let plan = match starts {
            Some(_) => options.plan.resolve(&PrefillProblem(problem), tokens, device),
            None => options.plan.resolve(&problem, tokens, device),
        };
        let words = |values: Tensor<1, Int>| to_i32(values.without_autodiff());
        AttentionInputs {
            queries: bare(queries),
            table: to_i32(table.without_autodiff()).into_dispatch(),
            lengths: words(lengths).into_dispatch(),
            starts: MaybeInt::of(starts.map(words)),
            is_packed,
            options: options.with_plan(ATTEND.accept(plan)),
        }
    }
}
