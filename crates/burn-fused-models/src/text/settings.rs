//! What transformers keeps beside `tokenizer.json`.

use crate::error::Error;
use serde::Deserialize;
use std::collections::BTreeMap;
use tokenizers::{
    AddedToken, ModelWrapper, Tokenizer,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

/// `tokenizer_config.json`, or the `special_tokens_map.json` of an older folder.
#[derive(Deserialize, Default)]
pub struct TokenizerConfig {
    tokenizer_class: Option<String>,
    legacy: Option<bool>,
    add_prefix_space: Option<bool>,
    pub chat_template: Option<Templates>,
    pub added_tokens_decoder: Option<BTreeMap<u32, Token>>,
    bos_token: Option<Token>,
    eos_token: Option<Token>,
    unk_token: Option<Token>,
    sep_token: Option<Token>,
    pad_token: Option<Token>,
    cls_token: Option<Token>,
    mask_token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
pub enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
pub struct NamedTemplate {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with its content")]
pub enum Token {
    Text(String),
    Described {
        content: String,
        #[serde(default)]
        special: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        #[serde(default)]
        single_word: bool,
        normalized: Option<bool>,
    },
}

impl TokenizerConfig {
    /// Transformers' `LlamaTokenizer` marks spaces by these settings, whatever tokenizer.json says.
    pub fn sentencepiece_spaces(&self, tokenizer: &Tokenizer) -> Option<Metaspace> {
        let is_llama = self.tokenizer_class.as_ref()?.starts_with("LlamaTokenizer");
        // Some byte-level tokenizers name that class too, and would lose their spaces.
        let is_sentencepiece =
            matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
        let prefix = match (self.add_prefix_space, self.legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        (is_llama && is_sentencepiece).then(|| Metaspace::new('▁', prefix, false))
    }

    pub fn special_tokens(self) -> impl Iterator<Item = (&'static str, AddedToken)> {
        let named = [
            ("bos_token", self.bos_token),
            ("eos_token", self.eos_token),
            ("unk_token", self.unk_token),
            ("sep_token", self.sep_token),
            ("pad_token", self.pad_token),
            ("cls_token", self.cls_token),
            ("mask_token", self.mask_token),
        ];
        named.into_iter().filter_map(|(name, token)| Some((name, token?.added(true))))
    }
}

impl Templates {
    pub fn into_default(self) -> Result<String, Error> {
        match self {
            Self::One(template) => Ok(template),
            Self::Named(templates) => {
                let default = templates.into_iter().find(|named| named.name == "default");
                default
                    .map(|named| named.template)
                    .ok_or_else(|| Error::Text("no chat_template is named \"default\"".into()))
            }
        }
    }
}

impl Token {
    pub fn added(self, is_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, is_special),
            Self::Described { content, special, lstrip, rstrip, single_word, normalized } => {
                let special = special || is_special;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, special, lstrip, rstrip, single_word, normalized }
            }
        }
    }
}
