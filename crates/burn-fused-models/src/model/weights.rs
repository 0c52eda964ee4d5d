//! Where a model's weights come from: a checkpoint, or chance.

use super::{
    Projection,
    layout::{Joined, Layout, Norm},
};
use crate::error::{Error, ensure};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_fused_ops::{
    Checkpoint, Fp8Weights,
    nn::{Fp8Linear, Linear},
};
use std::collections::HashSet;

pub trait Weights {
    fn norm(&self, norm: &Norm) -> Result<Tensor<1>, Error>;

    fn embedding(&self, table: &Joined) -> Result<Tensor<2>, Error>;

    fn projection(&self, joined: &Joined) -> Result<Projection, Error>;

    /// Whether that gives FP8.
    fn is_fp8(&self, _: &Joined) -> bool {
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

    fn embedding(&self, table: &Joined) -> Result<Tensor<2>, Error> {
        Ok(self.checkpoint.tensor(&weight_of(table.names()[0]), self.dtype, self.device)?)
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
    /// From the headers alone, refuses a tensor that is missing, misshapen or of no use. Those whose
    /// names lack `prefix` are not the language model's.
    pub fn check(&self, layout: &Layout, prefix: &str) -> Result<(), Error> {
        let mut wanted: Vec<(String, Vec<usize>)> = Vec::new();
        let mut used = HashSet::new();
        for joined in layout.tables().chain(layout.projections()) {
            for (module, outputs) in &joined.modules {
                wanted.push((weight_of(module), vec![*outputs, joined.inputs]));
                wanted.extend(joined.has_bias.then(|| (format!("{module}.bias"), vec![*outputs])));
                if self.checkpoint.is_fp8(&weight_of(module)) {
                    used.extend(
                        ["weight_scale_inv", "weight_scale"]
                            .map(|scale| format!("{module}.{scale}")),
                    );
                }
            }
        }
        wanted.extend(layout.norms().map(|(module, width)| (weight_of(module), vec![*width])));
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
            name.starts_with(prefix)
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

impl Weights for Random<'_> {
    fn norm(&self, (_, width): &Norm) -> Result<Tensor<1>, Error> {
        Ok(Tensor::full([*width], f32::from(!self.gemma_norms), (self.device, self.dtype)))
    }

    fn embedding(&self, table: &Joined) -> Result<Tensor<2>, Error> {
        let normal = Distribution::Normal(0.0, (table.inputs as f64).sqrt().recip());
        Ok(Tensor::random([table.outputs(), table.inputs], normal, (self.device, self.dtype)))
    }

    fn projection(&self, joined: &Joined) -> Result<Projection, Error> {
        let bias =
            joined.has_bias.then(|| Tensor::zeros([joined.outputs()], (self.device, self.dtype)));
        Ok(Projection::Float(Linear::from_weight(self.embedding(joined)?, bias)))
    }
}
