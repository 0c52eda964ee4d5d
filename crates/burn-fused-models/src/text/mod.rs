//! Between text and token ids.

mod settings;
mod template;

use crate::{
    error::{Error, ensure},
    files::{ModelFiles, malformed, read_json, read_text},
};
use settings::{Templates, TokenizerConfig};
use std::collections::BTreeMap;
use tokenizers::{AddedToken, NormalizerWrapper};

/// A model's tokenizer and its chat template.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Absent in a base model.
    template: Option<String>,
    special_tokens: BTreeMap<&'static str, String>,
}

/// One turn of a chat.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// Instructions, which come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    /// The user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    /// An earlier answer.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant".into(), content: content.into() }
    }
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and what transformers keeps beside it.
    ///
    /// # Errors
    /// If a file is missing or malformed.
    pub fn load(files: &ModelFiles) -> Result<Self, Error> {
        let path = files.require("tokenizer.json")?;
        let broken = |error| malformed(&path, error);
        let mut tokenizer: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(broken)?;
        // These are left over from whatever the tokenizer did before it was saved.
        tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;

        let settings =
            |file: &str| files.find(file)?.as_deref().map(read_json::<TokenizerConfig>).transpose();
        let mut config = settings("tokenizer_config.json")?.unwrap_or_default();
        if let Some(spaces) = config.sentencepiece_spaces(&tokenizer) {
            tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(broken)?;
            tokenizer.with_pre_tokenizer(Some(spaces));
        }
        let template = match (files.find("chat_template.jinja")?, config.chat_template.take()) {
            (Some(file), _) => Some(read_text(&file)?),
            (None, stored) => stored.map(Templates::into_default).transpose()?,
        };
        let listed = config.added_tokens_decoder.take();
        let mut special: BTreeMap<&str, AddedToken> = config.special_tokens().collect();
        if listed.is_none() {
            let older = settings("special_tokens_map.json")?;
            special.extend(older.into_iter().flat_map(TokenizerConfig::special_tokens));
        }
        // Transformers adds any of these that tokenizer.json lacks.
        let listed = listed.into_iter().flatten().map(|(_, token)| token.added(false));
        for token in listed.chain(special.values().cloned()) {
            if !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content) {
                tokenizer.add_tokens([token]).map_err(broken)?;
            }
        }
        let special_tokens =
            special.into_iter().map(|(name, token)| (name, token.content)).collect();
        Ok(Self { inner: tokenizer, template, special_tokens })
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a chat that awaits the assistant's answer.
    ///
    /// # Errors
    /// If there is no template, or it refuses the messages.
    pub fn chat(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        let missing =
            "there is no chat_template.jinja, and no chat_template in tokenizer_config.json";
        let template = self.template.as_ref().ok_or_else(|| Error::Text(missing.into()))?;
        let text = template::render(template, messages, &self.special_tokens)
            .map_err(|error| Error::Text(format!("the chat template failed: {error}")))?;
        let tokens = self.inner.encode(text, false).map_err(failed)?.get_ids().to_vec();
        ensure!(!tokens.is_empty(), Text, "the chat template gave no tokens");
        Ok(tokens)
    }

    /// The tokens of plain text, with any that the tokenizer puts around it.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of `tokens`, without the special ones.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    /// Decodes a token at a time.
    pub fn stream(&self) -> TextStream<'_> {
        let mut stream = self.inner.decode_stream(true);
        TextStream(Box::new(move |token| stream.step(token)))
    }
}

/// The text of an answer, as its tokens arrive.
pub struct TextStream<'a>(Box<dyn FnMut(u32) -> tokenizers::Result<Option<String>> + Send + 'a>);

impl TextStream<'_> {
    /// The text that `token` completes. It is empty within a character.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        Ok((self.0)(token).map_err(failed)?.unwrap_or_default())
    }
}

impl std::fmt::Debug for TextStream<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TextStream")
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {error}"))
}
