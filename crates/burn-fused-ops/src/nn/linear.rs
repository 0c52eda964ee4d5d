//! A linear layer, with the fields of Burn's.

use crate::ops::linear::linear;
use burn::{
    config::Config,
    module::{Module, Param},
    nn::{Initializer, LinearLayout},
    tensor::{Device, Tensor},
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
    /// [`linear`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        linear(input, self.weight.val().transpose(), self.bias.as_ref().map(Param::val))
    }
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
