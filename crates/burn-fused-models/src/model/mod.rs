//! The model: an embedding, the blocks, and a head.

mod block;
mod builder;
mod dense;
mod latent;
mod layout;
mod load;
mod mlp;
mod paged;
mod stream;
mod weights;

pub use block::Block;
pub use latent::LatentAttention;
pub use load::{LoadOptions, LoadProgress};
pub use mlp::{Mlp, SparseMlp};
pub use paged::PAGE_SIZE;

use crate::{
    config::{Attention, ModelConfig},
    generation::GenerationConfig,
};
use burn::{
    module::{Module, Param},
    tensor::{DType, Int, Tensor},
};
use burn_fused_ops::{
    linear,
    nn::{GemmaRmsNorm, Projection, Rope},
};
use stream::Stream;

/// A language model. A [`Generator`](crate::Generator) serves it, as does a
/// [`Decoder`](burn_fused_ops::Decoder) of your own, and [`forward`](Self::forward) trains it.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct Model {
    /// Its `context` is that of this model's RoPE tables.
    #[module(skip)]
    pub config: ModelConfig,
    /// How it is sampled by default.
    #[module(skip)]
    pub generation: GenerationConfig,
    /// `[vocab, hidden]`.
    pub embedding: Param<Tensor<2>>,
    /// One for each layer.
    pub blocks: Vec<Block>,
    /// After the last block.
    pub norm: GemmaRmsNorm,
    /// Absent if the embedding serves as the head.
    pub head: Option<Projection>,
    /// Of the layers that see every token.
    pub rope: Rope,
    /// Of the others, if they have their own.
    pub sliding_rope: Option<Rope>,
}

impl Model {
    /// Of its activations, its caches, and the weights that are not FP8.
    pub fn dtype(&self) -> DType {
        self.embedding.val().dtype()
    }

    /// Whether any block's projections are FP8.
    pub fn is_fp8(&self) -> bool {
        self.blocks.iter().any(|block| block.mlp.is_fp8())
    }

    /// Runs the first `layers` blocks. `attend` takes a layer's number and its packed projection, and
    /// returns its output projection.
    fn run(
        &self,
        tokens: Tensor<1, Int>,
        layers: usize,
        mut attend: impl FnMut(usize, Tensor<2>) -> Tensor<2>,
    ) -> Stream {
        let embedded = self.embedding.val().select(0, tokens);
        let residual = self.config.embedding_scale.into_iter().fold(embedded, Tensor::mul_scalar);
        let mut stream = Stream { residual, update: None };
        for (layer, block) in self.blocks[..layers].iter().enumerate() {
            stream = block.forward(stream, &self.config, |qkv| attend(layer, qkv));
        }
        stream
    }

    fn logits(&self, stream: Stream) -> Tensor<2> {
        let logits = match &self.head {
            Some(head) => stream.projected(&self.norm, head).0,
            None => linear(stream.normed(&self.norm).0, self.embedding.val(), None),
        };
        self.config.logit_cap.into_iter().fold(logits, |logits, cap| (logits / cap).tanh() * cap)
    }

    fn rope_of(&self, layer: usize) -> &Rope {
        let own =
            self.sliding_rope.as_ref().filter(|_| self.config.layers[layer] != Attention::Full);
        own.unwrap_or(&self.rope)
    }
}
