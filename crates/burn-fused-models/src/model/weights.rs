//! Where a model's weights come from: a checkpoint, or chance.

use super::layout::{Joined, Layout, Norm, SparseLayout};
use crate::{
    config::ModelConfig,
    error::{Error, ensure},
};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_fused_ops::{
    Checkpoint, Fp8Weights,
    nn::{Experts, Fp8Linear, Linear, Projection},
};
use std::collections::HashSet;

const MOST_DRAFT_LAYERS: usize = 64;

pub trait Weights {
    fn norm(&self, norm: &Norm) -> Result<Tensor<1>, Error>;

    /// The weight of one module, in floats of `dtype`.
    fn matrix(&self, module: &Joined, dtype: DType) -> Result<Tensor<2>, Error>;

    fn projection(&self, joined: &Joined) -> Result<Projection, Error>;

    /// The routed ones, with any bias.
    fn experts(&self, sparse: &SparseLayout) -> Result<Experts, Error>;

    /// Whether a projection comes in FP8.
    fn is_fp8(&self, _: &Joined) -> bool {
        false
    }

    fn has_fp8_experts(&self, _: &SparseLayout) -> bool {
        false
    }
}

pub struct Stored<'a> {
    pub checkpoint: &'a Checkpoint,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Weights for Stored<'_> {
    fn norm(&self, (module, _): &Norm) -> Result<Tensor<1>, Error> {
        Ok(self.checkpoint.tensor(&weight_of(module), self.dtype, self.device)?)
    }

    fn matrix(&self, module: &Joined, dtype: DType) -> Result<Tensor<2>, Error> {
        let name = module.names()[0];
        if !self.is_fp8(module) {
            return Ok(self.checkpoint.tensor(&weight_of(name), dtype, self.device)?);
        }
        let values = Fp8Weights::load(self.checkpoint, name)?.dequantize();
        Ok(Tensor::from_data(values.convert_dtype(dtype), (self.device, dtype)))
    }

    fn experts(&self, sparse: &SparseLayout) -> Result<Experts, Error> {
        let Self { checkpoint, dtype, device } = *self;
        let experts =
            Experts::load(checkpoint, &sparse.experts, sparse.dims, sparse.routing, dtype, device)?;
        let Some(bias) = &sparse.bias else { return Ok(experts) };
        Ok(experts.with_bias(checkpoint.tensor(bias, DType::F32, device)?)?)
    }

    fn has_fp8_experts(&self, sparse: &SparseLayout) -> bool {
        Experts::check_stored(self.checkpoint, &sparse.experts, sparse.dims) == Ok(true)
    }

    fn projection(&self, joined: &Joined) -> Result<Projection, Error> {
        if !self.is_fp8(joined) {
            return Ok(Projection::Float(Linear::load(
                self.checkpoint,
                &joined.names(),
                self.dtype,
                self.device,
            )?));
        }
        let parts = joined.names().into_iter().map(|module| self.quantized(module));
        Ok(Projection::Fp8(Fp8Linear::new(&parts.collect::<Result<Vec<_>, _>>()?, self.device)?))
    }

    fn is_fp8(&self, joined: &Joined) -> bool {
        joined.names().into_iter().any(|module| self.checkpoint.is_fp8(&weight_of(module)))
    }
}

impl Stored<'_> {
    /// From the headers alone, refuses a tensor that is missing, misshapen or of no use.
    pub fn check(&self, layout: &Layout, config: &ModelConfig) -> Result<(), Error> {
        let mut wanted: Vec<(String, Vec<usize>)> = Vec::new();
        let mut used = HashSet::new();
        for joined in layout.tables().chain(layout.projections()).chain(layout.matrices()) {
            for (module, outputs, has_bias) in &joined.modules {
                wanted.push((weight_of(module), vec![*outputs, joined.inputs]));
                wanted.extend(has_bias.then(|| (format!("{module}.bias"), vec![*outputs])));
                if self.checkpoint.is_fp8(&weight_of(module)) {
                    used.extend(
                        ["weight_scale_inv", "weight_scale"]
                            .map(|scale| format!("{module}.{scale}")),
                    );
                }
            }
        }
        wanted.extend(layout.norms().map(|(module, width)| (weight_of(module), vec![*width])));
        // Modules whose tensors need no further check.
        let mut settled = HashSet::new();
        for sparse in layout.mixtures() {
            Experts::check_stored(self.checkpoint, &sparse.experts, sparse.dims)?;
            settled.insert(sparse.experts.clone());
            wanted.extend(sparse.bias.clone().map(|bias| (bias, vec![sparse.dims[0]])));
        }
        let drafts = (layout.blocks.len()..).take(config.draft_layers.min(MOST_DRAFT_LAYERS));
        settled.extend(drafts.map(|layer| format!("{}model.layers.{layer}", config.prefix)));
        for (name, shape) in wanted {
            let found = self.checkpoint.shape(&name)?;
            ensure!(
                found == shape,
                Weights,
                "tensor `{name}` has the shape {found:?}, where config.json implies {shape:?}"
            );
            if !self.checkpoint.is_fp8(&name) {
                self.checkpoint.dtype(&name)?;
            }
            used.insert(name);
        }

        // Older checkpoints store RoPE's frequencies, which transformers computes afresh too.
        let is_unused = |name: &&str| {
            name.starts_with(config.prefix)
                && !name.match_indices('.').any(|(end, _)| settled.contains(&name[..end]))
                && !used.contains(*name)
                && !name.ends_with("rotary_emb.inv_freq")
        };
        let unused: Vec<&str> =
            self.checkpoint.tensors().map(|(name, _)| name).filter(is_unused).collect();
        let (first, more) = unused.split_at(unused.len().min(4));
        let more =
            if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        ensure!(
            first.is_empty(),
            Weights,
            "the model that config.json describes does not use the tensors {first:?}{more}"
        );
        Ok(())
    }

    /// A module that is joined to one in FP8 must be so too.
    fn quantized(&self, module: &str) -> Result<Fp8Weights, burn_fused_ops::Error> {
        let (checkpoint, weight, bias) =
            (self.checkpoint, weight_of(module), format!("{module}.bias"));
        if checkpoint.is_fp8(&weight) {
            return Fp8Weights::load(checkpoint, module);
        }
        let weights = Fp8Weights::quantize(&checkpoint.floats(&weight)?)?;
        if checkpoint.contains(&bias) {
            weights.with_bias(checkpoint.floats(&bias)?.iter().collect())
        } else {
            Ok(weights)
        }
    }
}

pub fn weight_of(module: &str) -> String {
    format!("{module}.weight")
}

/// Matrices that keep the size of their input, and norms that do not scale.
pub struct Random<'a> {
    pub dtype: DType,
    pub device: &'a Device,
    pub gemma_norms: bool,
}

impl Random<'_> {
    fn normal<const D: usize>(&self, dims: [usize; D], dtype: DType) -> Tensor<D> {
        let normal = Distribution::Normal(0.0, (dims[D - 1] as f64).sqrt().recip());
        Tensor::random(dims, normal, (self.device, dtype))
    }
}

impl Weights for Random<'_> {
    fn norm(&self, (_, width): &Norm) -> Result<Tensor<1>, Error> {
        Ok(Tensor::full([*width], f32::from(!self.gemma_norms), (self.device, self.dtype)))
    }

    fn matrix(&self, module: &Joined, dtype: DType) -> Result<Tensor<2>, Error> {
        Ok(self.normal([module.outputs(), module.inputs], dtype))
    }

    fn experts(&self, sparse: &SparseLayout) -> Result<Experts, Error> {
        let [count, hidden, inner] = sparse.dims;
        let [gate_up, down] =
            [[count, 2 * inner, hidden], sparse.dims].map(|dims| self.normal(dims, self.dtype));
        let experts = Experts::new(gate_up, down, sparse.routing)?;
        let bias = sparse.bias.as_ref().map(|_| Tensor::zeros([count], (self.device, DType::F32)));
        Ok(bias.into_iter().try_fold(experts, Experts::with_bias)?)
    }

    fn projection(&self, joined: &Joined) -> Result<Projection, Error> {
        let bias =
            joined.has_bias().then(|| Tensor::zeros([joined.outputs()], (self.device, self.dtype)));
        Ok(Projection::Float(Linear::from_weight(self.matrix(joined, self.dtype)?, bias)))
    }
}
