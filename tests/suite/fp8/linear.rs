use crate::{layers::noise, support::*};
use burn::{
    module::{Module, Param},
    nn::Linear,
    store::ModuleRecord,
    tensor::{DType, Device, Tensor},
};
use burn_fused_ops::{nn::Fp8Linear, *};
use fused_ops_reference::gemm::{BLOCK, Operand, Values};
use fused_ops_workspace::gemm::input;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        a_quantised_linear_has_each_weight_to_half_a_step,
        a_device_quantises_as_the_host_does,
        joined_projections_equal_separate_ones,
        a_layer_saves_and_loads_whole,
        a_record_of_another_layer_is_refused,
        a_stored_record_still_loads,
        wrong_arguments_name_the_cause,
    );
    tests!(suite, Needs::Dtype(DType::F16); the_output_follows_the_input);
    tests!(suite, Needs::Kernels; weights_take_one_byte_each);
}

fn weights(shape: [usize; 2], seed: u64) -> Fp8Weights {
    let Operand { codes, scales, .. } = Operand::random(shape, BLOCK, Values::Exact, seed);
    Fp8Weights::from_codes(shape, codes, scales).unwrap()
}

/// In codes, so that no scale rounds.
pub fn identity(size: usize, device: &Device) -> Fp8Activations<2> {
    let codes =
        (0..size * size).map(|index| if index % (size + 1) == 0 { 0x38 } else { 0 }).collect();
    Fp8Activations::from_codes([size; 2], codes, vec![1.0; size * size.div_ceil(BLOCK)], device)
        .unwrap()
}

fn a_quantised_linear_has_each_weight_to_half_a_step(device: &Device) {
    // Blocks of very different sizes, which one scale could not serve.
    let mut rows = read(noise([140, 150], DType::F32, 1, device));
    rows[128..].iter_mut().flatten().for_each(|weight| *weight *= 1e-7);
    rows.iter_mut().for_each(|row| row[128..].iter_mut().for_each(|weight| *weight *= 1e7));
    let weight = Param::from_tensor(f32s(&rows, device));
    let layer = Fp8Linear::quantize(&Linear { weight, bias: None }).unwrap();
    assert_eq!(layer.dims(), [150, 140]);
    for (input, (got, want)) in
        read(layer.forward(identity(140, device))).iter().zip(&rows).enumerate()
    {
        for (output, (got, want)) in got.iter().zip(want).enumerate() {
            let block = rows.chunks(BLOCK).nth(input / BLOCK).unwrap().iter();
            let block = block.flat_map(|row| row.chunks(BLOCK).nth(output / BLOCK).unwrap());
            let smallest_step =
                block.fold(0f32, |max, weight| max.max(weight.abs())) / 448.0 / 512.0;
            assert!(
                (got - want).abs() <= (want.abs() / 8.0).max(smallest_step) / 2.0,
                "{got} for {want}"
            );
        }
    }

    let bias = Some(Param::from_tensor(Tensor::from_floats([5.0, -6.0], device)));
    let linear = Linear { weight: Param::from_tensor(f32s(&[[448.0, 224.0]], device)), bias };
    assert_eq!(
        read(Fp8Linear::quantize(&linear).unwrap().forward(identity(1, device))),
        [[453.0, 218.0]]
    );
}

/// The largest value of each block is a power of two times 448, so its scale is exact on any device.
fn a_device_quantises_as_the_host_does(device: &Device) {
    let mut rows = read(crate::layers::noise([150, 200], DType::F32, 1, device));
    (rows[3][5], rows[3][199], rows[149][0], rows[130][140]) = (14.0, -28.0, 56.0, 448.0);
    rows[7][7] = -INF;
    let (weight, bias) = (f32s(&rows, device), rows[0][..150].to_vec());
    let host = Fp8Weights::quantize(&weight.to_data()).unwrap().with_bias(bias.clone()).unwrap();
    let own = Fp8Linear::from_weight(weight, Some(f32s(&[bias], device).reshape([150]))).unwrap();
    let [got, want] = [own, Fp8Linear::new(&[host], device).unwrap()]
        .map(|layer| read(layer.forward(identity(200, device))));
    assert_eq!(got, want);
}

fn joined_projections_equal_separate_ones(device: &Device) {
    let tokens = input(&Operand::random([9, 300], 1, Values::Exact, 1), device).unwrap();
    for outputs in [[576, 192, 192], [32, 160, 7], [80, 16, 33]] {
        let mut parts = outputs.map(|outputs| weights([outputs, 300], outputs as u64));
        parts[1] =
            parts[1].clone().with_bias((0..outputs[1]).map(|bias| bias as f32).collect()).unwrap();
        let alone = |part| {
            Fp8Linear::new(std::slice::from_ref(part), device).unwrap().forward(tokens.clone())
        };
        let want = read(Tensor::cat(parts.iter().map(alone).collect(), 1));
        let joined = Fp8Linear::new(&parts, device).unwrap();
        for plan in Plan::for_gemm([9, joined.dims()[0], 300], device) {
            let got = joined.forward_with(tokens.clone(), GemmOptions::default().with_plan(plan));
            assert!(read(got) == want, "{outputs:?}, {plan}");
        }
    }
}

fn the_output_follows_the_input(device: &Device) {
    let dtype = DType::F16;
    for device in &[device.clone(), device.clone().autodiff()] {
        let layer = Fp8Linear::new(&[weights([7, 20], 1)], device).unwrap();
        let tokens = noise([2, 3, 20], dtype, 2, device);
        let output = layer.forward(tokens.clone());
        assert_eq!(
            (output.dims(), output.dtype(), output.is_autodiff()),
            ([2, 3, 7], dtype, device.is_autodiff())
        );
        // Burn's own ops must follow the padded rows.
        let flat = read(layer.forward(tokens.reshape([6, 20]))).concat();
        assert_eq!(read(output.clone().reshape([42])), std::slice::from_ref(&flat));
        assert_eq!(read(-(-output)).concat(), flat);
    }
}

/// Its projections take two launches, and only the first has a bias.
fn split_layer(seed: u64, device: &Device) -> Fp8Linear {
    let biased =
        weights([5, 130], seed).with_bias((0..5).map(|bias| (bias + seed) as f32 / 3.0).collect());
    Fp8Linear::new(&[biased.unwrap(), weights([3, 130], seed + 1)], device).unwrap()
}

fn a_layer_saves_and_loads_whole(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let (file, layer) = (folder.path().join("layer.bpk"), split_layer(1, device));
    let want = read(layer.forward(identity(130, device)));
    layer.save_file(&file).unwrap();
    for device in &[device.clone(), device.clone().autodiff(), Device::flex()] {
        let other = split_layer(7, device);
        assert_ne!(read(other.forward(identity(130, device))), want);
        let loaded = other.try_load_file(&file).unwrap();
        assert_eq!(read(loaded.forward(identity(130, device))), want);
    }
    let moved = split_layer(1, &Device::flex()).to_device(device);
    assert_eq!(read(moved.forward(identity(130, device))), want);
}

fn a_record_of_another_layer_is_refused(device: &Device) {
    let layer = |weights: Fp8Weights| Fp8Linear::new(&[weights], device).unwrap();
    let biased = weights([128, 256], 1).with_bias(vec![0.0; 128]).unwrap();
    // The first two have as many codes and scales.
    for other in [weights([256, 128], 1), weights([128, 200], 1), biased] {
        assert!(layer(weights([128, 256], 2)).try_load_record(layer(other).into_record()).is_err());
    }
}

fn a_stored_record_still_loads(device: &Device) {
    let stored = include_bytes!("../../data/fp8-linear-v1.bpk").to_vec();
    let record = ModuleRecord::from_bytes(burn::tensor::Bytes::from_bytes_vec(stored)).unwrap();
    let [loaded, want] = [split_layer(7, device).load_record(record), split_layer(1, device)];
    assert_eq!(
        read(loaded.forward(identity(130, device))),
        read(want.forward(identity(130, device)))
    );
}

fn weights_take_one_byte_each(device: &Device) {
    let in_use = || {
        device.sync().unwrap();
        device.memory_pool_usage().unwrap().bytes_in_use
    };
    let before = in_use();
    let _layer = Fp8Linear::new(&[weights([1024, 2048], 1)], device).unwrap();
    let bytes = (in_use() - before) as f64;
    assert!((1.0..1.01).contains(&(bytes / (1024.0 * 2048.0))), "{bytes} bytes");
}

fn wrong_arguments_name_the_cause(device: &Device) {
    let layer = Fp8Linear::new(&[weights([4, 8], 1)], device).unwrap();
    let tokens = |width| noise([1, width], DType::F32, 1, device);
    assert_panics("Fp8Linear: wanted an input of width 8, found 9", || layer.forward(tokens(9)));
    assert_panics("Fp8Linear: invalid dtype", || {
        layer.forward_with(tokens(8), GemmOptions::default().with_dtype(DType::I32))
    });
    if hardware(device).is_some() {
        assert_panics("Fp8Linear: wanted a cube dimension of", || {
            layer.forward_with(tokens(8), GemmOptions::default().with_plan(Plan::with_cube_dim(35)))
        });
    }
    for (error, cause) in [
        (
            Fp8Weights::from_codes([2, 2], vec![0; 3], vec![1.0]).err(),
            "invalid codes: wanted 2 × 2, found 3",
        ),
        (
            Fp8Weights::from_codes([129, 1], vec![0; 129], vec![1.0]).err(),
            "invalid scales: wanted 2 × 1",
        ),
        (Fp8Weights::from_codes([1, 1], vec![0], vec![NAN]).err(), "wanted finite numbers"),
        (Fp8Weights::from_codes([usize::MAX; 2], vec![], vec![]).err(), "at most 16777216 rows"),
        (weights([4, 8], 1).with_bias(vec![0.0]).err(), "invalid bias: wanted 4 values"),
        (
            Fp8Linear::new(&[weights([4, 8], 1), weights([4, 9], 1)], device).err(),
            "8 inputs in each",
        ),
        (Fp8Linear::new(&[], device).err(), "at least one"),
    ] {
        assert!(error.as_ref().is_some_and(|error| error.to_string().contains(cause)), "{error:?}");
    }
}
