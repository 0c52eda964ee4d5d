mod checkpoint;
pub mod routing;

use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::{
    module::Module,
    tensor::{DType, Device, Tensor},
};
use burn_fused_ops::{nn::*, *};
use fused_ops_reference::{self as reference, Expected, experts::mix};
use fused_ops_workspace::experts::{HostExpert, token_values};

pub fn register(suite: &mut Suite) {
    routing::register(suite);
    checkpoint::register(suite);
    suite.for_each_dtype(
        "experts::every_plan_matches_the_reference",
        every_plan_matches_the_reference,
    );
    tests!(suite, Needs::Nothing;
        every_fp8_plan_matches_the_reference,
        no_token_is_dropped_however_skewed_the_routing,
        an_id_out_of_range_adds_nothing,
        logits_lead_to_the_routed_and_shared_experts,
        a_record_holds_the_experts,
        wrong_calls_are_named,
    );
    tests!(suite, Needs::Kernels; a_token_has_the_same_bits_in_any_batch);
    tests!(suite, Needs::Large(DType::BF16); many_tiles_match_the_reference);
}

/// Experts of noise. Each projection has a size of its own, so that a wrong scale shows.
pub struct Case {
    pub layer: Experts,
    weights: [Tensor<3>; 2],
    held: Vec<HostExpert>,
    activation: reference::Activation,
}

impl Case {
    pub fn new(
        [count, hidden, inner]: [usize; 3],
        dtype: DType,
        is_fp8: bool,
        device: &Device,
    ) -> Self {
        let sized = |shape @ [matrices, _, inputs]: [usize; 3], seed: u64| {
            let size = |matrix: usize| {
                [[0.5, 0.125, 1.0, 0.25, 0.0625][matrix % 5] / (inputs as f32).sqrt()]
            };
            let sizes = tensor(&Vec::from_iter((0..matrices).map(size)), DType::F32, device);
            let wide = noise(shape, DType::F32, seed, device) * sizes.unsqueeze_dim(2);
            // On the host, as Burn cannot round to bf16 on every CPU.
            Tensor::<3>::from_data(wide.into_data().convert_dtype(dtype), (device, dtype))
        };
        let gate_up = sized([2 * count, inner, hidden], 1).reshape([count, 2 * inner, hidden]);
        let weights = [gate_up, sized([count, hidden, inner], 2)];
        let layer =
            Experts::new(weights[0].clone(), weights[1].clone(), RoutingConfig::new(count.min(2)))
                .unwrap();
        let layer = if is_fp8 { layer.quantize().unwrap() } else { layer };
        let held = (0..count).map(|id| HostExpert::read(&weights, id, is_fp8)).collect();
        Self { layer, weights, held, activation: reference::Activation::Silu }
    }

    fn input(&self, tokens: usize) -> Tensor<2> {
        noise([tokens, self.layer.dims()[1]], self.weights[0].dtype(), 3, &self.weights[0].device())
    }

    /// Each choice has a weight of its own.
    fn routing(&self, ids: &[Vec<i32>]) -> Routing {
        let (device, shape) = (&self.weights[0].device(), [ids.len(), ids[0].len()]);
        Routing::new(
            i32s(&ids.concat(), device).reshape(shape),
            noise(shape, DType::F32, 4, device),
        )
    }

    /// For each token, its choices' weights and outputs.
    fn terms(&self, input: Tensor<2>, routing: &Routing) -> Vec<Vec<(f32, Vec<Expected>)>> {
        let (ids, weights) = (read_ints(routing.ids.clone()), read(routing.weights.clone()));
        let tokens = token_values(input, self.layer.is_fp8());
        let of_token = |((token, ids), weights): ((&Vec<f32>, &[i32]), Vec<f32>)| {
            let term = |(&id, weight): (&i32, f32)| {
                Some((
                    weight,
                    self.held.get(usize::try_from(id).ok()?)?.forward(token, self.activation),
                ))
            };
            ids.iter().zip(weights).filter_map(term).collect()
        };
        tokens.iter().zip(ids.chunks(routing.ids.dims()[1])).zip(weights).map(of_token).collect()
    }

    #[track_caller]
    pub fn check(&self, input: Tensor<2>, ids: &[Vec<i32>], plans: &[Plan]) {
        let (routing, dims @ [_, hidden, _]) = (self.routing(ids), self.layer.dims());
        let want = Vec::from_iter(
            self.terms(input.clone(), &routing).iter().map(|terms| mix(terms, hidden)),
        );
        for &plan in plans {
            let got = self.layer.forward_routed(
                input.clone(),
                routing.clone(),
                ExpertsOptions::default().with_plan(plan),
            );
            assert_rows(
                got,
                want.clone(),
                &format!("{dims:?}, FP8 {}, {plan}", self.layer.is_fp8()),
            );
        }
    }

    pub fn plans(&self, tokens: usize) -> Vec<Plan> {
        self.layer.plans(tokens, self.weights[0].dtype(), &self.weights[0].device())
    }

    fn check_every_plan(&self, ids: &[Vec<i32>]) {
        self.check(self.input(ids.len()), ids, &self.plans(ids.len()));
    }
}

/// Expert 1 has every token, 3 has none, and the others have a few each.
fn uneven(tokens: i32) -> Vec<Vec<i32>> {
    (0..tokens).map(|token| vec![[0, 2, 4, 4, -1][token as usize % 5], 1]).collect()
}

/// No tile is full, and rows end within a block.
fn every_plan_matches_the_reference(device: &Device, dtype: DType) {
    Case::new([5, 72, 40], dtype, false, device).check_every_plan(&uneven(19));
}

fn every_fp8_plan_matches_the_reference(device: &Device) {
    Case::new([5, 150, 22], DType::F32, true, device).check_every_plan(&uneven(19));
    let case = Case::new([5, 20, 150], DType::F32, true, device);
    case.check(case.input(3), &uneven(3), &[Plan::default()]);
}

fn many_tiles_match_the_reference(device: &Device) {
    let ids = Vec::from_iter(
        (0..1100).map(|token| vec![token % 7, 7 + token * token % 9, 16, token % 19]),
    );
    for is_fp8 in [false, true] {
        let case = Case::new([17, 264, 136], DType::BF16, is_fp8, device);
        case.check_every_plan(&ids);
        case.check_every_plan(&[vec![16, -1, 3, 17, 3, 0]]);
    }
    // Whole blocks, which Hopper's widest tiles quantise themselves.
    let case = Case::new([5, 136, 256], DType::BF16, true, device);
    case.check(case.input(150), &uneven(150), &case.plans(4096)[..3]);
}

fn no_token_is_dropped_however_skewed_the_routing(device: &Device) {
    let case = Case::new([6, 8, 4], DType::F32, false, device);
    let plans = case.plans(300);
    for ids in [vec![5, 5], vec![0, 0], vec![0, 5]] {
        case.check(case.input(300), &vec![ids; 300], &[plans[0], plans[plans.len() - 1]]);
    }
    // With fewer choices than experts, and with as many.
    case.check(case.input(1), &[vec![5, 2]], &plans[..1]);
    case.check(case.input(3), &[vec![5, 4], vec![3, 2], vec![1, 0]], &plans[..1]);
}

fn an_id_out_of_range_adds_nothing(device: &Device) {
    for is_fp8 in [false, true] {
        let case = Case::new([4, 8, 4], DType::F32, is_fp8, device);
        let ids = [vec![-1, 2, 4], vec![i32::MIN, i32::MAX, 4], vec![3, 0, 1]];
        case.check(case.input(3), &ids, &[Plan::default()]);
        case.check(case.input(1), &[vec![4, 1, -1, 1]], &[Plan::default()]);

        let weights = f32s(&[[NAN, 1.0, INF]], device);
        let routing = Routing::new(case.routing(&ids[..1]).ids, weights);
        let got = case.layer.forward_routed(case.input(1), routing, Default::default());
        assert!(read(got)[0].iter().all(|value| value.is_finite()));
    }
}

/// Its neighbours, one of which is NaN, move it within its tiles.
fn a_token_has_the_same_bits_in_any_batch(device: &Device) {
    let case = Case::new([5, 40, 24], DType::F32, true, device);
    let input = case.input(40).slice_fill(burn::tensor::s![7..8, ..], NAN);
    let (routing, options) =
        (case.routing(&uneven(40)), ExpertsOptions::default().with_plan(case.plans(40)[0]));
    let run = |first: usize, count: usize| {
        let own = Routing::new(
            routing.ids.clone().narrow(0, first, count),
            routing.weights.clone().narrow(0, first, count),
        );
        read(case.layer.forward_routed(input.clone().narrow(0, first, count), own, options))
    };
    let whole = run(0, 40);
    assert!(
        whole[7].iter().all(|value| value.is_nan())
            && whole[8].iter().all(|value| value.is_finite())
    );
    assert_eq!(bits(&run(0, 40)), bits(&whole));
    assert_eq!(bits(&run(11, 1)), bits(&whole[11..12]));
    assert_eq!(bits(&run(8, 30)), bits(&whole[8..38]));
}

fn logits_lead_to_the_routed_and_shared_experts(device: &Device) {
    for is_fp8 in [false, true] {
        let (mut case, shared) = (
            Case::new([6, 24, 8], DType::F32, false, device),
            Case::new([1, 24, 128], DType::F32, is_fp8, device),
        );
        let [gate_up, down] = shared
            .weights
            .clone()
            .map(|weight| Projection::Float(Linear::from_weight(weight.squeeze_dim(0), None)));
        let bias = f32s(&[[0.0, 9.0, 0.0, 0.0, 0.0, 0.0]], device).squeeze_dim::<1>(0);
        let layer = case.layer.with_bias(bias.clone()).unwrap().with_shared(gate_up, down).unwrap();
        let layer = layer.with_activation(Activation::GeluTanhAndMul).unwrap();
        case = Case::new([6, 24, 8], DType::F32, is_fp8, device);
        (case.layer, case.activation) = (
            if is_fp8 { layer.quantize().unwrap() } else { layer },
            reference::Activation::GeluTanh,
        );

        let (input, logits) = (case.input(6), noise([6, 6], DType::F32, 5, device));
        let routing = route(logits.clone(), Some(bias), RoutingConfig::new(2));
        let want = case
            .terms(input.clone(), &routing)
            .into_iter()
            .zip(token_values(input.clone(), is_fp8))
            .map(|(mut terms, token)| {
                terms.push((1.0, shared.held[0].forward(&token, case.activation)));
                mix(&terms, 24)
            });
        let got = case.layer.forward(input.reshape([2, 3, 24]), logits.reshape([2, 3, 6]));
        assert_eq!(got.dims(), [2, 3, 24]);
        assert_rows(got, want, &format!("FP8 {is_fp8}"));
    }
}

fn a_record_holds_the_experts(device: &Device) {
    for is_fp8 in [false, true] {
        let mut case = Case::new([3, 8, 4], DType::F32, is_fp8, device);
        let [gate_up, down] = case.weights.each_ref().map(Tensor::zeros_like);
        let blank = Experts::new(gate_up, down, RoutingConfig::new(2)).unwrap();
        case.layer = if is_fp8 { blank.quantize().unwrap() } else { blank }
            .load_record(case.layer.into_record());
        case.check(case.input(2), &[vec![0, 2], vec![1, 2]], &[Plan::default()]);
    }
}

fn wrong_calls_are_named(device: &Device) {
    let Case { layer, weights: [gate_up, down], .. } =
        Case::new([4, 8, 4], DType::F32, false, device);
    let zeros = |shape: [usize; 2]| Tensor::<2>::zeros(shape, device);
    assert_eq!(layer.forward(zeros([0, 8]), zeros([0, 4])).dims(), [0, 8]);
    assert_panics("an input of width 8", || layer.forward(zeros([1, 9]), zeros([1, 4])));
    assert_panics("logits of [2, 4]", || layer.forward(zeros([2, 8]), zeros([1, 4])));
    assert_panics("an input in F32", || {
        layer.forward(zeros([1, 8]).cast(DType::F16), zeros([1, 4]))
    });
    let routed = |ids: [usize; 2], weights: [usize; 2]| {
        let routing = Routing::new(Tensor::zeros(ids, device), zeros(weights));
        layer.forward_routed(zeros([1, 8]), routing, Default::default())
    };
    assert_panics("1 to 32 ids for each of 1 tokens", || routed([2, 2], [2, 2]));
    assert_panics("1 to 32 ids", || routed([1, 33], [1, 33]));
    assert_panics("a weight for each id", || routed([1, 2], [1, 3]));

    assert_error(
        Experts::new(down.clone(), down.clone(), RoutingConfig::new(1)),
        "invalid gate_up",
    );
    assert_error(Experts::new(gate_up, down, RoutingConfig::new(5)), "top_k: wanted 1 to 4");
    assert_error(layer.clone().with_bias(Tensor::zeros([3], device)), "4 values");
    assert_error(layer.clone().with_activation(Activation::GeluQuick), "a gated one");
    let square = || Projection::Float(LinearConfig::new(8, 8).init(device));
    assert_error(layer.with_shared(square(), square()), "invalid shared");
}
