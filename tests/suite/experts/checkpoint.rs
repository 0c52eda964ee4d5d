//! One layer, saved with a tensor for each projection of each expert, and with stacked tensors.

use super::*;
use burn::tensor::TensorData;
use fused_ops_reference::gemm::{BLOCK, Operand, Values};
use safetensors::{Dtype, tensor::TensorView};
use std::collections::BTreeMap;
use tempfile::TempDir;

const DIMS: [usize; 3] = [3, 20, 128];

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; both_layouts_give_the_same_bits, no_expert_may_be_left_out);
}

/// Also returns the weights as stacked floats.
fn saved(is_stacked: bool, is_fp8: bool) -> (Tensors, [TensorData; 2]) {
    let ([count, hidden, inner], mut tensors) = (DIMS, Tensors::new());
    let mut floats = [Vec::new(), Vec::new()];
    for (seed, (expert, name)) in
        (0..count).flat_map(|expert| ["gate", "up", "down"].map(|name| (expert, name))).enumerate()
    {
        let (side, shape) =
            if name == "down" { (1, [hidden, inner]) } else { (0, [inner, hidden]) };
        let Operand { codes, scales, .. } =
            Operand::random(shape, BLOCK, Values::Normal, seed as u64);
        let values =
            Fp8Weights::from_codes(shape, codes.clone(), scales.clone()).unwrap().dequantize();
        floats[side].extend(values.iter::<f32>());

        let (weight, matrices) = match (is_stacked, side) {
            (false, _) => (format!("moe.{expert}.{name}_proj.weight"), None),
            (true, 0) => ("moe.gate_up_proj".into(), Some(2)),
            (true, _) => ("moe.down_proj".into(), Some(1)),
        };
        let mut append = |name: String, dtype: Dtype, [rows, columns]: [usize; 2], bytes: &[u8]| {
            let shape =
                matrices.map_or(vec![rows, columns], |each| vec![count, each * rows, columns]);
            tensors.entry(name).or_insert((dtype, shape, Vec::new())).2.extend(bytes);
        };
        if is_fp8 {
            append(format!("{weight}_scale_inv"), Dtype::F32, [1, 1], &scales[0].to_le_bytes());
            append(weight, Dtype::F8_E4M3, shape, &codes);
        } else {
            append(weight, Dtype::F32, shape, values.as_bytes());
        }
    }
    let [gate_up, down] = floats;
    (tensors, [TensorData::new(gate_up, [count, 2 * inner, hidden]), TensorData::new(down, DIMS)])
}

fn load(tensors: &Tensors, dims: [usize; 3], device: &Device) -> Result<Experts, Error> {
    let folder = TempDir::new().unwrap();
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    Experts::load(
        &Checkpoint::open(folder.path())?,
        "moe",
        dims,
        RoutingConfig::new(2),
        DType::F32,
        device,
    )
}

fn both_layouts_give_the_same_bits(device: &Device) {
    let (input, logits) =
        (noise([4, DIMS[1]], DType::F32, 1, device), noise([4, DIMS[0]], DType::F32, 2, device));
    let output = |layer: Experts| read(layer.forward(input.clone(), logits.clone())).concat();
    let [gate_up, down] =
        saved(false, false).1.map(|data| Tensor::from_data(data, (device, DType::F32)));
    let exact = output(Experts::new(gate_up, down, RoutingConfig::new(2)).unwrap());
    for is_fp8 in [false, true] {
        let [separate, stacked] = [false, true]
            .map(|is_stacked| output(load(&saved(is_stacked, is_fp8).0, DIMS, device).unwrap()));
        assert_eq!(separate, stacked);
        // The tokens and the gate each keep four bits.
        let share = if is_fp8 { 2.0 / 16.0 } else { 0.0 };
        let largest = exact.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        assert!(
            stacked.iter().zip(&exact).all(|(got, want)| (got - want).abs() <= share * largest),
            "FP8 {is_fp8}"
        );
    }
}

fn no_expert_may_be_left_out(device: &Device) {
    let [(separate, _), (stacked, _)] = [false, true].map(|is_stacked| saved(is_stacked, true));
    let without = |tensors: &Tensors, name: &str| {
        let mut fewer = tensors.clone();
        fewer.remove(name).unwrap();
        load(&fewer, DIMS, device)
    };
    assert_error(without(&separate, "moe.1.up_proj.weight"), "no tensor `moe.1.up_proj.weight`");
    assert_error(
        without(&separate, "moe.2.down_proj.weight_scale_inv"),
        "no tensor `moe.2.down_proj.weight_scale_inv`",
    );
    assert_error(without(&stacked, "moe.gate_up_proj"), "no tensor `moe.gate_up_proj`");
    assert_error(
        load(&separate, [2, 20, 128], device),
        "`moe.2.down_proj.weight` is not part of 2 experts",
    );
    assert_error(load(&separate, [4, 20, 128], device), "no tensor `moe.3.gate_proj.weight`");
    assert_error(
        load(&stacked, [4, 20, 128], device),
        "has the shape [3, 256, 20], not [4, 256, 20]",
    );

    let mut mixed = separate;
    mixed.insert(
        "moe.1.up_proj.weight".into(),
        saved(false, false).0["moe.1.up_proj.weight"].clone(),
    );
    assert_error(load(&mixed, DIMS, device), "not both in FP8");
}
