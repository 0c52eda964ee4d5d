use super::{Parts, Trial, Written, unwritten_like};
use crate::{
    nn::Fp8Linear,
    plan::{Key, Kind},
    warmup::timing::copies,
    *,
};
use burn::tensor::{Device, Tensor};

pub fn norm(width: usize, gemma: bool, workload: &Workload, device: &Device) -> Parts {
    let weight = Tensor::<1>::empty([width], (device, workload.weight_dtype));
    let call = move |Trial { input, form, plan, .. }: Trial| {
        // The forms that quantise are not tuned.
        let plan = if form < 3 { plan } else { Plan::default() };
        let options = NormOptions::new(1e-6).with_gemma(gemma).with_plan(plan);
        let (weight, residual) = (weight.clone(), unwritten_like(input.dims(), &input));
        let _sharer = (form % 3 == 2).then(|| residual.clone());
        match form {
            0 => Written::floats(rms_norm(input, weight, options)),
            1 | 2 => Written::floats(add_rms_norm(input, residual, weight, options).output),
            3 => Written::floats(rms_norm_fp8(input, weight, options).scales()),
            _ => Written::floats(add_rms_norm_fp8(input, residual, weight, options).1),
        }
    };
    let key = Some(Key::new(Kind::Norm, &[width], workload.dtype));
    let forms = if workload.has_fp8_inputs(width) { 6 } else { 3 };
    Parts { key, width, forms, call: Box::new(call) }
}

pub fn activation(activation: Activation, width: usize, workload: &Workload) -> Parts {
    let call = move |Trial { input, form, .. }: Trial| match form {
        0 => Written::floats(activation::activate(None, input, activation)),
        _ => Written::floats(silu_and_mul_fp8(input).scales()),
    };
    let quantises = activation == Activation::SiluAndMul && workload.has_fp8_inputs(width / 2);
    Parts { key: None, width, forms: 1 + usize::from(quantises), call: Box::new(call) }
}

/// One kernel serves both joins.
pub fn mla(heads: usize, [left, right]: [usize; 2]) -> Parts {
    let call = move |Trial { input, .. }: Trial| {
        let part =
            |heads: usize, width: usize| unwritten_like([input.dims()[0], heads, width], &input);
        Written::floats(concat_mla_k(part(heads, left), part(1, right)))
    };
    Parts { key: None, width: 1, forms: 1, call: Box::new(call) }
}

pub fn fp8_linear(dims @ [outputs, inputs]: [usize; 2], workload: &Workload) -> Parts {
    let mut layers: Vec<Fp8Linear> = Vec::new();
    let call = move |Trial { input, plan, turn, .. }: Trial| {
        let copy = turn % copies(outputs * inputs);
        layers.resize_with(layers.len().max(copy + 1), || {
            Fp8Linear::unwritten(dims, &input.device())
        });
        Written::floats(layers[copy].forward_with(input, GemmOptions::default().with_plan(plan)))
    };
    let key = Some(Key::new(Kind::Gemm, &dims, workload.dtype));
    Parts { key, width: inputs, forms: 1, call: Box::new(call) }
}
