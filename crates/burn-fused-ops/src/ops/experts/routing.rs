//! Which experts each token goes to.

use super::ExpertsOps;
use crate::support::{
    arguments::{MaybeFloat, bare, returned},
    check::Op,
    error::{Error, require, within},
    setters::setters,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Int, Tensor},
};
use fused_ops_kernels::experts::{MAX_CHOICES, MAX_EXPERTS, MAX_GROUPS};

pub(super) const ROUTE: Op = Op("route");

/// How [`route`] chooses and weighs experts.
///
/// ```
/// # use burn_fused_ops::RoutingConfig;
/// let deepseek_v3 = RoutingConfig::new(8).with_sigmoid(true).with_groups([8, 4]).with_scale(2.5);
/// assert!(deepseek_v3.validate(256).is_ok() && deepseek_v3.validate(250).is_err());
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct RoutingConfig {
    /// The experts of each token, up to 32.
    pub top_k: usize,
    /// Scores each expert by the sigmoid of its logit, and not by a softmax over all.
    pub sigmoid: bool,
    /// How many groups of adjacent experts there are, up to 32, and how many of them a token chooses from.
    /// A group ranks by the sum of its best two. `[1, 1]` by default.
    pub groups: [usize; 2],
    /// Divides a token's weights by their sum, as by default.
    pub renormalize: bool,
    /// Then multiplies them. 1 by default.
    pub scale: f32,
}

impl RoutingConfig {
    /// The best `top_k` of a softmax, renormalised.
    pub fn new(top_k: usize) -> Self {
        Self { top_k, sigmoid: false, groups: [1, 1], renormalize: true, scale: 1.0 }
    }

    setters!(
        with_sigmoid: sigmoid = bool,
        with_groups: groups = [usize; 2],
        with_renormalize: renormalize = bool,
        with_scale: scale = f32,
    );

    /// Checks it for a layer of that many `experts`.
    ///
    /// # Errors
    /// If there are over 1,024, the groups do not divide them, the kept groups have fewer than `top_k`, or a
    /// setting is out of range.
    pub fn validate(&self, experts: usize) -> Result<(), Error> {
        let [groups, kept] = self.groups;
        within("experts", experts, 1..=MAX_EXPERTS)?;
        within("groups", groups, 1..=MAX_GROUPS)?;
        require(
            experts.is_multiple_of(groups),
            "groups",
            format_args!("a divisor of {experts} experts"),
            groups,
        )?;
        within("kept groups", kept, 1..=groups)?;
        within("top_k", self.top_k, 1..=MAX_CHOICES.min(experts / groups * kept))?;
        require(self.scale.is_finite(), "scale", "a finite number", self.scale)
    }
}

/// Each token's experts, best first, as `[tokens, top_k]`.
///
/// ```
/// # use burn::tensor::*;
/// # let device = Device::flex();
/// let routing = burn_fused_ops::Routing::new(Tensor::from_ints([[2, -1]], &device), Tensor::ones([1, 2], &device));
/// assert_eq!(routing.ids.dims(), [1, 2]);
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Routing {
    /// One of -1, or out of range, adds nothing.
    pub ids: Tensor<2, Int>,
    /// What each one's output is multiplied by.
    pub weights: Tensor<2>,
}

impl Routing {
    /// From a router of your own.
    pub fn new(ids: Tensor<2, Int>, weights: Tensor<2>) -> Self {
        Self { ids, weights }
    }
}

/// Chooses experts by `[.., experts]` router logits, in one launch. Scores are computed in f32. `bias` is added
/// to them to choose, and not to weigh. Ties go to the lower id.
///
/// A token with NaN gets distinct ids, and weights of NaN.
///
/// # Panics
/// If a tensor has the wrong shape, dtype or device, autodiff tracks the logits, or `config` does not
/// [fit](RoutingConfig::validate) them.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{RoutingConfig, route};
///
/// let logits = Tensor::<2>::from_floats([[1.0, 3.0, 0.0, 3.0]], &Device::flex());
/// let routing = route(logits, None, RoutingConfig::new(2));
/// assert_eq!(routing.ids.try_into_vec_as::<i32>()?, [1, 3]);
/// assert_eq!(routing.weights.try_into_vec_as::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn route<const D: usize>(
    logits: Tensor<D>,
    bias: Option<Tensor<1>>,
    config: RoutingConfig,
) -> Routing {
    let ([tokens, experts], device) = (ROUTE.rows("logits", &logits), logits.device());
    ROUTE.accept(config.validate(experts));
    ROUTE.refuse_tracked("logits", &logits);
    ROUTE.buffer(tokens * experts, DType::F32, &device);
    if let Some(bias) = &bias {
        ROUTE.expect(bias.dims() == [experts], format_args!("a bias of {experts}"), bias.dims());
        ROUTE.same_device("a bias", bias.device(), &device);
    }
    if tokens == 0 {
        let shape = [0, config.top_k];
        return Routing::new(
            Tensor::empty(shape, (&device, DType::I32)),
            Tensor::empty(shape, (&device, DType::F32)),
        );
    }
    let bias = MaybeFloat::of(bias.map(|bias| bias.without_autodiff().cast(DType::F32)));
    let (ids, weights) = Dispatch::route(bare(logits), bias, config);
    let ids = Tensor::from_dispatch(ids);
    Routing::new(
        if device.is_autodiff() { ids.autodiff() } else { ids },
        returned(weights, &device),
    )
}
