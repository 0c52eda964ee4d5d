use super::draw::*;
use crate::{
    experts::{Case, routing},
    layers::rounded,
    support::*,
};
use burn::tensor::{DType, Device};
use burn_fused_ops::RoutingConfig;
use fused_ops_reference::inputs::noise;
use rand::RngExt;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; routing_holds, experts_hold);
}

fn finite_view(draw: &mut Draw, shape: [usize; 3]) -> burn::tensor::Tensor<3> {
    let rows = (0..shape[0] * shape[1])
        .map(|_| rounded(noise(shape[2], 2.0, draw.rng.random()), draw.dtype));
    let rows = Vec::from_iter(rows);
    draw.view(&rows, shape)
}

fn routing_holds(device: &Device) {
    let compared = std::cell::Cell::new(0);
    for_each_draw(device, |draw| {
        let (groups, [batch, length, size]) = (draw.size(12), draw.shape(40));
        let kept = draw.rng.random_range(1..=groups);
        let config = RoutingConfig::new(draw.size((kept * size).min(32)))
            .with_groups([groups, kept])
            .with_sigmoid(draw.rng.random())
            .with_renormalize(draw.rng.random())
            .with_scale(draw.rng.random_range(0.5..3.0));
        let bias = crate::layers::noise([groups * size], DType::F32, draw.seed, device) * 0.05;
        let bias = draw.rng.random::<bool>().then_some(bias);
        let logits = finite_view(draw, [batch, length, groups * size]);
        compared.set(compared.get() + routing::check(logits, bias, config));
    });
    assert!(compared.get() > 0);
}

fn experts_hold(device: &Device) {
    for_each_draw(device, |draw| {
        let (dims @ [count, hidden, _], tokens) =
            ([draw.size(9), draw.size(200), draw.size(150)], draw.size(40));
        let (case, choices) =
            (Case::new(dims, draw.dtype, draw.rng.random(), device), draw.size(5));
        let mut id = |_| draw.rng.random_range(-1..=count as i32);
        let ids = Vec::from_iter((0..tokens).map(|_| (0..choices).map(&mut id).collect()));
        let plan = draw.plan(case.plans(tokens));
        case.check(finite_view(draw, [1, tokens, hidden]).squeeze_dim(0), &ids, &[plan]);
    });
}
