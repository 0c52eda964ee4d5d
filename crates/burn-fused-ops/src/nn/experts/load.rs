//! Experts from a checkpoint, in either of transformers' layouts.

use super::{Experts, Weights, require_sizes};
use crate::{
    nn::{Fp8Linear, Linear},
    ops::{experts::RoutingConfig, gemm::Fp8Weights},
    support::{
        checkpoint::{Checkpoint, flawed},
        error::Error,
        fault::written,
    },
};
use burn::tensor::{DType, Device};
use rayon::prelude::*;
use std::collections::HashSet;

/// The names of a layer's experts: those of the gate and up projections, and those of the down projections.
enum Names {
    /// Of modules, one for each projection of each expert.
    Separate([Vec<String>; 2]),
    /// Of two tensors.
    Stacked([String; 2]),
}

impl Names {
    fn of(checkpoint: &Checkpoint, module: &str, experts: usize) -> Self {
        let stacked = ["gate_up", "down"].map(|name| format!("{module}.{name}_proj"));
        if stacked.iter().any(|name| checkpoint.contains(name)) {
            return Self::Stacked(stacked);
        }
        Self::Separate([&["gate", "up"][..], &["down"]].map(|names| {
            let own = |expert: usize| {
                names.iter().map(move |name| format!("{module}.{expert}.{name}_proj"))
            };
            (0..experts).flat_map(own).collect()
        }))
    }

    /// Each weight's name and shape.
    fn weights(&self, [experts, hidden, inner]: [usize; 3]) -> Vec<(String, Vec<usize>)> {
        match self {
            Self::Separate([gate_up, down]) => {
                let gate_up =
                    gate_up.iter().map(|module| (format!("{module}.weight"), vec![inner, hidden]));
                gate_up
                    .chain(
                        down.iter().map(|module| (format!("{module}.weight"), vec![hidden, inner])),
                    )
                    .collect()
            }
            Self::Stacked([gate_up, down]) => {
                vec![
                    (gate_up.clone(), vec![experts, 2 * inner, hidden]),
                    (down.clone(), vec![experts, hidden, inner]),
                ]
            }
        }
    }
}

impl Experts {
    /// Checks from the headers alone that `module` holds experts of these [`dims`](Self::dims), and nothing
    /// else. It returns whether they are in FP8.
    ///
    /// # Errors
    /// If a tensor is missing, misshapen or of no use, or only some are in FP8.
    pub fn check_stored(
        checkpoint: &Checkpoint,
        module: &str,
        dims: [usize; 3],
    ) -> Result<bool, Error> {
        require_sizes(dims, RoutingConfig::new(1))?;
        let weights = Names::of(checkpoint, module, dims[0]).weights(dims);
        let (first, is_fp8) = (&weights[0].0, checkpoint.is_fp8(&weights[0].0));
        for (name, wanted) in &weights {
            let found = checkpoint.shape(name)?;
            if found != wanted {
                return Err(flawed(name, format_args!("has the shape {found:?}, not {wanted:?}")));
            } else if checkpoint.is_fp8(name) != is_fp8 {
                return Err(flawed(name, format_args!("and `{first}` are not both in FP8")));
            }
        }
        let known: HashSet<&str> = weights.iter().map(|(name, _)| name.as_str()).collect();
        let is_used = |name: &&str| {
            let weight =
                name.strip_suffix("_scale_inv").or(name.strip_suffix("_scale")).filter(|_| is_fp8);
            known.contains(weight.unwrap_or(name))
        };
        match checkpoint.names_in(module).find(|name| !is_used(name)) {
            Some(name) => Err(flawed(name, format_args!("is not part of {} experts", dims[0]))),
            None => Ok(is_fp8),
        }
    }

    /// Loads experts of these [`dims`](Self::dims) from `module`. It has either `0.gate_proj`, `0.up_proj`,
    /// `0.down_proj` and so on, or the stacked tensors `gate_up_proj` and `down_proj`. Floats get `dtype`, and
    /// blockwise FP8 stays so.
    ///
    /// # Errors
    /// As [`check_stored`](Self::check_stored), [`Linear::load`] and [`Fp8Weights::load`]; and if a stacked FP8
    /// gate does not end with a block.
    ///
    /// ```no_run
    /// # use burn::tensor::{DType, Device};
    /// # use burn_fused_ops::{Checkpoint, RoutingConfig, nn::Experts};
    /// let (checkpoint, module) = (Checkpoint::open("Qwen3-30B-A3B")?, "model.layers.0.mlp.experts");
    /// let experts = Experts::load(&checkpoint, module, [128, 2048, 768], RoutingConfig::new(8), DType::BF16, &Device::flex())?;
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    pub fn load(
        checkpoint: &Checkpoint,
        module: &str,
        dims @ [experts, hidden, inner]: [usize; 3],
        routing: RoutingConfig,
        dtype: DType,
        device: &Device,
    ) -> Result<Self, Error> {
        require_sizes(dims, routing)?;
        let (is_fp8, names) =
            (Self::check_stored(checkpoint, module, dims)?, Names::of(checkpoint, module, experts));
        if is_fp8 {
            let layer = |side: usize| {
                let parts = match &names {
                    Names::Separate(modules) => {
                        let load = |module: &String| Fp8Weights::load(checkpoint, module);
                        // In two steps, so that of several errors the first is reported.
                        let loaded: Vec<_> = modules[side].par_iter().map(load).collect();
                        loaded.into_iter().collect()
                    }
                    Names::Stacked(names) => {
                        Fp8Weights::load_stacked(checkpoint, &names[side], 2 - side)
                    }
                };
                Fp8Linear::new(
                    &Vec::from_iter(parts?.into_iter().map(Fp8Weights::in_whole_blocks)),
                    device,
                )
            };
            return Ok(Self::holding(Weights::Fp8([layer(0)?, layer(1)?]), dims, routing));
        }
        let stacked = |side: usize, shape: [usize; 3]| match &names {
            Names::Separate(modules) => {
                let joined = Linear::load(checkpoint, &modules[side], dtype, device)?;
                written(joined.weight.val().detach().transpose().reshape(shape))
            }
            Names::Stacked(names) => checkpoint.tensor(&names[side], dtype, device),
        };
        Self::new(stacked(0, [experts, 2 * inner, hidden])?, stacked(1, dims)?, routing)
    }
}
