//! RoPE's settings in a Hugging Face `config.json`.

use super::{RopeConfig, RopeScaling, Yarn};
use crate::support::error::{Error, require};
use serde_json::Value;

impl RopeConfig {
    /// Reads a model's [config](crate::Checkpoint::config) as transformers does, in its present layout or
    /// the older one. The table gets the model's `max_position_embeddings`.
    ///
    /// # Errors
    /// If that key is missing, a setting is out of range, or the scaling is not linear, `llama3` or YaRN.
    ///
    /// ```
    /// use burn_fused_ops::{RopeScaling, nn::RopeConfig};
    ///
    /// let config = serde_json::json!({"max_position_embeddings": 4096, "rope_theta": 1e6,
    ///     "rope_scaling": {"type": "linear", "factor": 8}});
    /// let rope = RopeConfig::from_hugging_face(&config, 128)?;
    /// assert_eq!((rope.theta, rope.scaling), (1e6, RopeScaling::Linear(8.0)));
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    pub fn from_hugging_face(config: &Value, head_size: usize) -> Result<Self, Error> {
        let is_set = |value: &&Value| {
            !value.is_null() && value.as_object().is_none_or(|keys| !keys.is_empty())
        };
        let own = [&config["rope_scaling"], &config["rope_parameters"]].into_iter().find(is_set);
        let own = own.unwrap_or(&Value::Null);
        let is_flat =
            own.as_object().map_or(own.is_null(), |keys| !keys.values().any(Value::is_object));
        require(is_flat, "rope_parameters", "an object, for one kind of layer", own)?;

        let positions = required(config, "max_position_embeddings")?;
        // JSON has no infinity, so Python's reads as null.
        let theta = own.get("rope_theta").or(config.get("rope_theta"));
        require(
            theta.is_none_or(Value::is_number),
            "theta",
            "a finite number",
            theta.unwrap_or_default(),
        )?;
        let share =
            number(own, "partial_rotary_factor")?.or(number(config, "partial_rotary_factor")?);
        let original = "original_max_position_embeddings";
        let original = number(config, original)?.or(number(own, original)?).unwrap_or(positions);

        let kind = own.get("rope_type").or(own.get("type")).unwrap_or_default();
        let scaling = match kind.as_str() {
            Some("linear") => RopeScaling::Linear(required(own, "factor")?),
            Some("llama3") => RopeScaling::Llama3 {
                factor: required(own, "factor")?,
                low_freq_factor: required(own, "low_freq_factor")?,
                high_freq_factor: required(own, "high_freq_factor")?,
                original_positions: original as usize,
            },
            Some("yarn") => RopeScaling::Yarn(yarn(own, positions, original)?),
            _ => {
                let is_plain = kind.is_null() || kind == "default";
                require(is_plain, "rope_type", "default, linear, llama3 or yarn", kind)?;
                RopeScaling::None
            }
        };
        let rope =
            Self::new((head_size as f64 * share.unwrap_or(1.0)) as usize, positions as usize)
                .with_theta(theta.and_then(Value::as_f64).unwrap_or(10_000.0))
                .with_scaling(scaling);
        // The caller may yet shorten the table.
        Self { max_positions: 1, ..rope }.validate().map(|()| rope)
    }
}

fn yarn(own: &Value, positions: f64, original: f64) -> Result<Yarn, Error> {
    // Transformers takes 0 for a missing value in these.
    let nonzero = |key| Ok::<_, Error>(number(own, key)?.filter(|&value| value != 0.0));
    let factor = number(own, "factor")?.unwrap_or(positions / original);
    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let scales = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
    let usual = Yarn::new(factor, original as usize);
    Ok(Yarn {
        beta_fast: nonzero("beta_fast")?.unwrap_or(usual.beta_fast),
        beta_slow: nonzero("beta_slow")?.unwrap_or(usual.beta_slow),
        attention_factor: number(own, "attention_factor")?
            .or(scales.map(|(own, all)| gain(own) / gain(all)))
            .unwrap_or(usual.attention_factor),
        truncate: own.get("truncate").is_none_or(|truncate| *truncate == true),
        ..usual
    })
}

fn number(object: &Value, key: &'static str) -> Result<Option<f64>, Error> {
    let value = &object[key];
    require(value.is_null() || value.is_number(), key, "a number", value).map(|()| value.as_f64())
}

fn required(object: &Value, key: &'static str) -> Result<f64, Error> {
    let value = number(object, key)?;
    require(value.is_some(), key, "a number", "none").map(|()| value.unwrap_or_default())
}
