//! How well a model predicts a text, which shows what quantising it costs.

use crate::{chat::Chat, files::read_text};
use anyhow::{Result, anyhow, ensure};
use burn::tensor::{DType, Device, Int, Tensor, TensorData, activation::log_softmax};
use fused_ops_workspace::llama::{Llama, PAGE_SIZE};
use std::path::Path;

/// The tokens whose logits exist at once.
const BATCH: usize = 256;

pub fn tokens(path: &Path, chat: &Chat) -> Result<Vec<u32>> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let tokens = chat.tokenizer.encode(text, true).map_err(|error| anyhow!(error))?;
    ensure!(tokens.len() > 1, "{} has fewer than two tokens", path.display());
    Ok(tokens.get_ids().to_vec())
}

/// Over every token but the first, each given all before it.
pub fn measure(model: &Llama, tokens: &[u32], device: &Device) -> Result<f64> {
    let tensor = |ids: &[u32]| {
        Tensor::<1, Int>::from_data(
            TensorData::new(ids.to_vec(), [ids.len()]),
            (device, DType::I32),
        )
    };
    let (inputs, targets) = (&tokens[..tokens.len() - 1], &tokens[1..]);
    let mut total = 0.0;
    let pages: Vec<u32> = (0..inputs.len().div_ceil(PAGE_SIZE) as u32).collect();
    let mut caches = model.caches(pages.len())?;
    for (index, (inputs, targets)) in inputs.chunks(BATCH).zip(targets.chunks(BATCH)).enumerate() {
        let logprobs = log_softmax(model.score(&mut caches, &pages, index * BATCH, inputs)?, 1);
        let picked: Vec<f64> =
            logprobs.gather(1, tensor(targets).unsqueeze_dim(1)).try_into_vec_as()?;
        total += picked.iter().sum::<f64>();
    }
    Ok((-total / targets.len() as f64).exp())
}
