//! The model with no cache, for training.

use super::Model;
use crate::config::ModelConfig;
use burn::tensor::{Bool, DType, Int, Tensor};
use burn_fused_ops::{Temperature, softmax};

impl Model {
    /// The `[batch, len, vocab]` logits that follow each of `[batch, len]` tokens. It has gradients, and
    /// its attention takes memory in proportion to the square of `len`.
    ///
    /// # Panics
    /// If `len` is more than the context, or autodiff tracks the input of an FP8 projection, a mixture of
    /// experts or latent attention.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let ([batch, len], device, context) = (tokens.dims(), tokens.device(), self.config.context);
        assert!(
            len <= context,
            "Model: wanted at most {context} tokens in a sequence, found {len}"
        );
        let order = Tensor::<1, Int>::arange(0..len as i64, (&device, DType::I32));
        let positions = order.clone().repeat_dim(0, batch);
        let ages = order.clone().reshape([1, len, 1]) - order.reshape([1, 1, len]);
        let unit = Temperature::new(&[1.0], &device).expect("a valid temperature");

        let stream = self.run(tokens.reshape([batch * len]), self.blocks.len(), |layer, qkv| {
            let block = &self.blocks[layer];
            if let Some(latent) = &block.latent {
                let starts =
                    Tensor::arange(0..batch as i64 + 1, (&device, DType::I32)) * len as i32;
                return block.output.forward(latent.forward(
                    qkv,
                    &self.rope,
                    [positions.clone(), starts],
                ));
            }
            let heads = block.heads(&self.config);
            let qkv = self.rope_of(layer).forward_packed(qkv, &heads, positions.clone());
            let window = self.config.layers[layer].window().unwrap_or(len).min(len) as i32;
            let unseen =
                ages.clone().lower_elem(0).bool_or(ages.clone().greater_equal_elem(window));
            block.output.forward(attend(qkv, batch, unseen, &unit, &self.config))
        });
        self.logits(stream).reshape([batch, len, self.config.vocab])
    }
}

/// `unseen` is `[1, query, key]`.
fn attend(
    qkv: Tensor<2>,
    batch: usize,
    unseen: Tensor<3, Bool>,
    unit: &Temperature,
    config: &ModelConfig,
) -> Tensor<2> {
    let (&ModelConfig { heads, kv_heads, head_size, scale, .. }, [_, len, _]) =
        (config, unseen.dims());
    let all = qkv.reshape([batch, len, heads + 2 * kv_heads, head_size]).swap_dims(1, 2);
    // The queries that share a key head are stacked, so that it is not repeated.
    let [queries, keys, values] = [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
        .map(|(first, count)| {
            all.clone().narrow(1, first, count).reshape([
                batch * kv_heads,
                count / kv_heads * len,
                head_size,
            ])
        });
    let scores = (queries * scale).matmul(keys.transpose());
    let stacked = scores.dims();
    let shape = [batch * heads, len, len];
    let shares =
        softmax(scores.reshape(shape).mask_fill(unseen.expand(shape), f32::NEG_INFINITY), unit);
    let mixed = shares.reshape(stacked).matmul(values).reshape([batch, heads, len, head_size]);
    mixed.swap_dims(1, 2).reshape([batch * len, heads * head_size])
}
