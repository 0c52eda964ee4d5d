//! How a model's makers would have it sampled: `generation_config.json`, or without that file,
//! `config.json`.

use crate::{
    architectures::TokenIds,
    config::ModelConfig,
    error::{Error, ensure},
    files::{ModelFiles, read_json},
};
use burn_fused_ops::Request;
use serde::Deserialize;
use serde_json::{Value, json};

/// A model's default sampling settings, and its end tokens.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// As in transformers, it is greedy unless `do_sample` is on.
    pub request: Request,
    /// Any of them ends an answer.
    pub end_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Stored {
    eos_token_id: Option<TokenIds>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    #[serde(flatten)]
    others: Value,
}

/// Settings that we lack, each with the value at which it does nothing.
fn lacking() -> [(&'static str, Value); 16] {
    [
        ("bad_words_ids", json!([])),
        ("begin_suppress_tokens", json!([])),
        ("dola_layers", Value::Null),
        ("encoder_no_repeat_ngram_size", json!(0)),
        ("encoder_repetition_penalty", json!(1)),
        ("exponential_decay_length_penalty", Value::Null),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("guidance_scale", json!(1)),
        ("min_length", json!(0)),
        ("min_new_tokens", json!(0)),
        ("no_repeat_ngram_size", json!(0)),
        ("num_beams", json!(1)),
        ("sequence_bias", json!([])),
        ("stop_strings", json!([])),
        ("suppress_tokens", json!([])),
    ]
}

/// The same for those that count only when sampling.
fn lacking_filters() -> [(&'static str, Value); 4] {
    [
        ("epsilon_cutoff", json!(0)),
        ("eta_cutoff", json!(0)),
        ("top_h", Value::Null),
        ("typical_p", json!(1)),
    ]
}

impl GenerationConfig {
    /// Greedy, with the config's end tokens.
    pub(crate) fn of(config: &ModelConfig) -> Self {
        Self { request: Request::greedy(), end_tokens: config.end_tokens.clone() }
    }

    /// Reads the files of the model that has `config`.
    ///
    /// # Errors
    /// If the file is malformed, or a setting is out of range or not supported.
    pub fn read(files: &ModelFiles, config: &ModelConfig) -> Result<Self, Error> {
        let own = files.find("generation_config.json")?;
        let path = own.clone().map_or_else(|| files.require("config.json"), Ok)?;
        let (stored, file): (Stored, _) = (read_json(&path)?, path.display());
        let samples = stored.do_sample == Some(true);
        for (name, off) in
            lacking().into_iter().chain(lacking_filters().into_iter().filter(|_| samples))
        {
            let found = &stored.others[name];
            let is_off = found.is_null()
                || *found == off
                || off.is_number() && found.as_f64() == off.as_f64();
            ensure!(is_off, Config, "{file} sets {name} to {found}, which is not supported");
        }
        let sampled = Request::default()
            .with_temperature(stored.temperature.unwrap_or(1.0))
            .with_top_k(stored.top_k.unwrap_or(50))
            .with_top_p(stored.top_p.unwrap_or(1.0))
            .with_min_p(stored.min_p.unwrap_or(0.0));
        let request = if samples { sampled } else { Request::greedy() };
        let request = request.with_repetition_penalty(stored.repetition_penalty.unwrap_or(1.0));
        request.validate().map_err(|error| Error::Config(format!("{file}: {error}")))?;
        let end_tokens =
            own.map_or(config.end_tokens.clone(), |_| TokenIds::into_vec(stored.eos_token_id));
        Ok(Self { request, end_tokens })
    }
}
