//! Nine rows from SmolLM2-135M-Instruct, against the counts that Hugging Face transformers keeps.

use crate::{mask, sampler::sampler_with, support::*};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_fused_ops::{Request, SamplerConfig, top_k_top_p};
use serde_json::Value;

// Built in, so that the suite's binary runs away from the checkout.
const LOGITS: &[u8] = include_bytes!("../data/smollm2-logits.safetensors");
const EXPECTED: &str = include_str!("../data/smollm2-expected.json");

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; kept_counts_match_transformers);
}

fn kept_counts_match_transformers(device: &Device) {
    let file = safetensors::SafeTensors::deserialize(LOGITS).unwrap();
    let view = file.tensor("logits").unwrap();
    let data = TensorData::from_bytes_vec(view.data().to_vec(), view.shape().to_vec(), DType::F32);
    let logits = Tensor::<2>::from_data(data, (device, DType::F32));
    let [rows, vocab] = logits.dims();

    let expected: Value = serde_json::from_str(EXPECTED).unwrap();
    for case in expected["tokens_kept_per_row"].as_array().unwrap() {
        let setting = |name: &str, off: f64| case[name].as_f64().unwrap_or(off) as f32;
        let request = Request::default()
            .with_temperature(setting("temperature", 1.0))
            .with_min_p(setting("min_p", 0.0))
            .with_top_k(setting("top_k", 0.0) as i32)
            .with_top_p(setting("top_p", 1.0));
        let mut sampler =
            sampler_with(SamplerConfig::new(vocab, rows), &vec![request.clone(); rows], device);
        let mut results = vec![sampler.log_probabilities(logits.clone()).values];
        if request.min_p == 0.0 {
            let options = mask::options(&[(request.top_k, request.top_p)], device);
            results.push(top_k_top_p(logits.clone() / request.temperature, &options));
        }
        for (row, got) in
            results.into_iter().flat_map(|result| read(result).into_iter().enumerate())
        {
            let near_p = case["rows_within_1e-6_of_p"]
                .as_array()
                .is_some_and(|near| near.contains(&row.into()));
            let (got, want) = (kept(&got).len(), case["kept"][row].as_u64().unwrap() as usize);
            assert!(got.abs_diff(want) <= near_p.into(), "row {row} kept {got} under {case}");
        }
    }
}
