//! Puts a model together from its layout and its weights.

use super::{
    Block, LatentAttention, LoadOptions, LoadProgress, Mlp, Model, SparseMlp,
    layout::{BlockLayout, Joined, LatentLayout, Layout, MlpLayout, Norm, SparseLayout},
    weights::Weights,
};
use crate::{
    config::ModelConfig,
    error::{Error, ensure},
    generation::GenerationConfig,
};
use burn::{
    module::Param,
    tensor::{DType, Device},
};
use burn_fused_ops::{
    device_memory,
    nn::{GemmaRmsNorm, Linear, Projection, RopeConfig},
};

/// Transformers gives latent attention's two norms this, whatever the config has.
const LATENT_EPSILON: f64 = 1e-6;

pub struct Builder<W, P> {
    weights: W,
    config: ModelConfig,
    dtype: DType,
    quantizes: bool,
    progress: LoadProgress,
    report: P,
}

impl<W: Weights, P: FnMut(LoadProgress)> Builder<W, P> {
    pub fn build(
        weights: W,
        config: ModelConfig,
        layout: &Layout,
        options: &LoadOptions,
        (dtype, device): (DType, &Device),
        report: P,
    ) -> Result<Model, Error> {
        let context = options.context.min(config.context);
        ensure!(context > 0, Input, "a model needs a context of at least one token");
        let progress = LoadProgress { done: 0, total: 0 };
        let mut builder = Self { weights, config, dtype, quantizes: options.fp8, progress, report };
        let total = builder.total_bytes(layout);
        if let Some(available) = device_memory(device).filter(|&available| available < total) {
            return Err(Error::TooLarge { needed: total, available });
        }
        let rope = |mut rope: RopeConfig| {
            rope.max_positions = context;
            rope.init(device)
        };
        let (rope, sliding_rope) =
            (rope(builder.config.rope)?, builder.config.sliding_rope.map(rope).transpose()?);

        builder.progress.total = total;
        builder.advance(0);
        let embedding = Param::from_tensor(builder.weights.matrix(&layout.embedding, dtype)?);
        builder.advance(builder.bytes(&layout.embedding, false));
        Ok(Model {
            embedding,
            blocks: layout
                .blocks
                .iter()
                .map(|block| builder.block(block))
                .collect::<Result<_, _>>()?,
            norm: builder.norm(&layout.norm)?,
            head: layout
                .head
                .as_ref()
                .map(|head| builder.projection_as(head, false))
                .transpose()?,
            rope,
            sliding_rope,
            generation: GenerationConfig::of(&builder.config),
            config: ModelConfig { context, ..builder.config },
        })
    }

    fn advance(&mut self, bytes: u64) {
        self.progress.done += bytes;
        (self.report)(self.progress);
    }

    /// Less the norms and the routers, which are small.
    fn total_bytes(&self, layout: &Layout) -> u64 {
        let tables = layout.tables().map(|table| self.bytes(table, false));
        let projections = layout.projections().map(|joined| self.bytes(joined, self.quantizes));
        let latents =
            layout.blocks.iter().flat_map(|block| &block.latent).map(|own| self.latent_bytes(own));
        let experts = layout.mixtures().map(|sparse| self.experts_bytes(sparse));
        tables.chain(projections).chain(latents).chain(experts).fold(0, u64::saturating_add)
    }

    fn size(&self, is_fp8: bool) -> u64 {
        if is_fp8 { 1 } else { self.dtype.size() as u64 }
    }

    fn bytes(&self, joined: &Joined, quantizes: bool) -> u64 {
        joined.weights() * self.size(quantizes || self.weights.is_fp8(joined))
    }

    /// The expansion is held twice.
    fn latent_bytes(&self, latent: &LatentLayout) -> u64 {
        2 * latent.expansion.weights() * self.size(false)
    }

    fn experts_bytes(&self, sparse: &SparseLayout) -> u64 {
        sparse.weights() * self.size(self.quantizes || self.weights.has_fp8_experts(sparse))
    }

    fn block(&mut self, block: &BlockLayout) -> Result<Block, Error> {
        Ok(Block {
            attention_norm: self.norm(&block.attention_norm)?,
            qkv: self.projection(&block.qkv)?,
            head_norms: self.norms(&block.head_norms)?,
            latent: block.latent.as_ref().map(|latent| self.latent(latent)).transpose()?,
            output: self.projection(&block.output)?,
            mlp_norm: self.norm(&block.mlp_norm)?,
            mlp: match &block.mlp {
                MlpLayout::Dense([gate_up, down]) => {
                    Mlp::Dense([self.projection(gate_up)?, self.projection(down)?])
                }
                MlpLayout::Sparse(sparse) => Mlp::Sparse(self.sparse(sparse)?),
            },
            post_norms: self.norms(&block.post_norms)?,
        })
    }

    fn latent(&mut self, layout: &LatentLayout) -> Result<LatentAttention, Error> {
        let own_norm = |builder: &Self, norm: &Norm| {
            builder.norm(norm).map(|norm| GemmaRmsNorm { epsilon: LATENT_EPSILON, ..norm })
        };
        let queries = match &layout.queries {
            Some((norm, joined)) => Some((own_norm(self, norm)?, self.projection(joined)?)),
            None => None,
        };
        let (norm, expansion) =
            (own_norm(self, &layout.norm)?, self.weights.matrix(&layout.expansion, self.dtype)?);
        self.advance(self.latent_bytes(layout));
        Ok(LatentAttention::new(queries, norm, expansion, (&self.config, layout.sizes)))
    }

    fn sparse(&mut self, layout: &SparseLayout) -> Result<SparseMlp, Error> {
        let mut experts = self.weights.experts(layout)?.with_activation(self.config.activation)?;
        if self.quantizes {
            experts = experts.quantize()?;
        }
        self.advance(self.experts_bytes(layout));
        if let Some([gate_up, down]) = &layout.shared {
            experts = experts.with_shared(self.projection(gate_up)?, self.projection(down)?)?;
        }
        let router = self
            .weights
            .matrix(&layout.router, if layout.bias.is_some() { DType::F32 } else { self.dtype })?;
        Ok(SparseMlp { router: Linear::from_weight(router, None), experts })
    }

    fn projection(&mut self, joined: &Joined) -> Result<Projection, Error> {
        self.projection_as(joined, self.quantizes)
    }

    fn projection_as(&mut self, joined: &Joined, quantizes: bool) -> Result<Projection, Error> {
        let stored = self.weights.projection(joined)?;
        let projection = if quantizes { stored.quantize()? } else { stored };
        self.advance(self.bytes(joined, quantizes));
        Ok(projection)
    }

    fn norm(&self, norm: &Norm) -> Result<GemmaRmsNorm, Error> {
        let gamma = Param::from_tensor(self.weights.norm(norm)?);
        Ok(GemmaRmsNorm {
            gamma,
            epsilon: self.config.epsilon.into(),
            gemma: self.config.gemma_norms,
        })
    }

    fn norms(&self, norms: &Option<[Norm; 2]>) -> Result<Option<[GemmaRmsNorm; 2]>, Error> {
        norms
            .as_ref()
            .map(|[first, second]| Ok([self.norm(first)?, self.norm(second)?]))
            .transpose()
    }
}
