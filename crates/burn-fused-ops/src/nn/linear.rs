//! A linear layer, with the fields of Burn's.

use crate::{
    ops::{
        activation::{Activation, activate},
        linear::{LinearOptions, gated_linear, linear},
    },
    support::{
        checkpoint::{Checkpoint, flawed},
        error::{Error, require, require_buffer},
        fault::written,
    },
};
use burn::{
    config::Config,
    module::{Module, Param},
    nn::{Initializer, LinearLayout},
    tensor::{DType, Device, Tensor},
};

/// A fused [`burn::nn::Linear`]. It has that module's fields, so it loads the same records.
///
/// Its kernels read each output's weights in a run, so it lays the weight out that way when it is made
/// or loaded. A weight that is cast or replaced afterwards is copied at every call: cast a Burn layer
/// first, and convert that with [`From`].
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::nn::LinearConfig;
///
/// let device = Device::flex();
/// let layer = LinearConfig::new(576, 192).with_bias(false).init(&device);
/// assert_eq!(layer.forward(Tensor::<3>::ones([2, 5, 576], &device)).dims(), [2, 5, 192]);
/// ```
#[derive(Module, Debug)]
pub struct Linear {
    /// `[inputs, outputs]`.
    pub weight: Param<Tensor<2>>,
    /// A value for each output.
    pub bias: Option<Param<Tensor<1>>>,
}

/// Makes a [`Linear`]. It has the fields of [`burn::nn::LinearConfig`], and reads its files.
///
/// ```
/// assert!(burn_fused_ops::nn::LinearConfig::new(576, 192).bias);
/// ```
#[derive(Config, Debug)]
pub struct LinearConfig {
    /// The inputs.
    pub d_input: usize,
    /// The outputs.
    pub d_output: usize,
    /// Whether it has a bias, as by default.
    #[config(default = true)]
    pub bias: bool,
    /// How its parameters start. By default, as Burn's do.
    #[config(default = "burn::nn::LinearConfig::new(0, 0).initializer")]
    pub initializer: Initializer,
    /// How a record holds its weight. It is as fast with either.
    #[config(default = "LinearLayout::Row")]
    pub layout: LinearLayout,
}

impl LinearConfig {
    /// A layer whose parameters are made when they are first used.
    pub fn init(&self, device: &Device) -> Linear {
        let Self { d_input, d_output, bias, initializer, layout } = self.clone();
        let stock = burn::nn::LinearConfig { d_input, d_output, bias, initializer, layout };
        let burn::nn::Linear { weight, bias } = stock.init(device);
        let weight = match layout {
            LinearLayout::Row => weight.init_mapper(column_major).load_mapper(column_major),
            LinearLayout::Col => weight,
        };
        Linear { weight, bias }
    }
}

impl From<burn::nn::Linear> for Linear {
    fn from(burn::nn::Linear { weight, bias }: burn::nn::Linear) -> Self {
        Self { weight: weight.init_mapper(column_major), bias }
    }
}

impl Linear {
    /// From a weight of `[outputs, inputs]`, as checkpoints store it.
    pub fn from_weight(weight: Tensor<2>, bias: Option<Tensor<1>>) -> Self {
        let weight = Param::from_tensor(weight.transpose().detach()).load_mapper(column_major);
        Self { weight, bias: bias.map(|bias| Param::from_tensor(bias.detach())) }
    }

    /// A layer whose outputs are those of each of `modules` in turn, such as a block's queries, keys and
    /// values. Each has a `weight`, and perhaps a `bias`.
    ///
    /// # Errors
    /// As [`Checkpoint::tensor`]; and if there are none, or their shapes do not agree.
    ///
    /// ```no_run
    /// # use burn::tensor::{DType, Device};
    /// # use burn_fused_ops::{Checkpoint, nn::Linear};
    /// let modules = ["gate", "up"].map(|name| format!("model.layers.0.mlp.{name}_proj"));
    /// let gate_up = Linear::load(&Checkpoint::open("my-model")?, &modules, DType::BF16, &Device::flex())?;
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    pub fn load(
        checkpoint: &Checkpoint,
        modules: &[impl AsRef<str>],
        dtype: DType,
        device: &Device,
    ) -> Result<Self, Error> {
        require(!modules.is_empty(), "modules", "at least one", 0)?;
        let has_bias = |module: &str| checkpoint.contains(&format!("{module}.bias"));
        let is_biased = modules.iter().map(AsRef::as_ref).any(has_bias);
        let (mut weights, mut biases) = (Vec::<Tensor<2>>::new(), Vec::new());
        for module in modules.iter().map(AsRef::as_ref) {
            let [name, bias_name] = ["weight", "bias"].map(|tensor| format!("{module}.{tensor}"));
            let weight = checkpoint.tensor::<2>(&name, dtype, device)?;
            let ([outputs, found], [_, wanted]) =
                (weight.dims(), weights.first().unwrap_or(&weight).dims());
            if found != wanted {
                return Err(flawed(
                    &name,
                    format_args!("has {found} inputs, and cannot join a weight with {wanted}"),
                ));
            }
            weights.push(weight);
            if has_bias(module) && checkpoint.shape(&bias_name)? != [outputs] {
                return Err(flawed(
                    &bias_name,
                    format_args!("has not one value for each of {outputs} outputs"),
                ));
            } else if has_bias(module) {
                biases.push(checkpoint.tensor(&bias_name, dtype, device)?);
            } else if is_biased {
                biases.push(Tensor::zeros([outputs], (device, dtype)));
            }
        }
        require_buffer(
            weights.iter().map(|weight| weight.shape().num_elements()).sum(),
            dtype,
            device,
        )?;
        Ok(Self::from_weight(joined(weights)?, is_biased.then(|| joined(biases)).transpose()?))
    }

    /// [`linear`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        linear(input, self.weight.val().transpose(), self.bias.as_ref().map(Param::val))
    }

    /// The `activation` of [`forward`](Self::forward). With a gate and no bias, that is [`gated_linear`].
    #[track_caller]
    pub fn forward_activated<const D: usize>(
        &self,
        input: Tensor<D>,
        activation: Activation,
    ) -> Tensor<D> {
        if self.bias.is_some() || !activation.is_gated() {
            return activate(None, self.forward(input), activation);
        }
        gated_linear(input, self.weight.val().transpose(), activation, LinearOptions::default())
    }
}

fn joined<const D: usize>(mut parts: Vec<Tensor<D>>) -> Result<Tensor<D>, Error> {
    written(if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) })
}

/// The same matrix, with adjacent rows.
fn column_major(weight: Tensor<2>) -> Tensor<2> {
    #[cfg(feature = "kernels")]
    {
        use crate::support::{arguments::returned, device::client, reshape::as_rows};
        let (device, is_trained) = (weight.device(), weight.is_require_grad());
        if client(&device).is_some() && !weight.dims().contains(&0) {
            let laid_out = as_rows(weight.without_autodiff().transpose()).transpose();
            return returned(laid_out.into_dispatch(), &device).set_require_grad(is_trained);
        }
    }
    weight
}
