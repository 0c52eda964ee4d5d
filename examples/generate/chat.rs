//! A message into token ids, through the model's chat template.

use crate::files::{ModelFiles, read_json, read_text};
use anyhow::{Context, Result, anyhow, ensure};
use minijinja::{Environment, context, syntax::SyntaxConfig};
use serde_json::Value;
use tokenizers::Tokenizer;

pub struct Chat {
    pub tokenizer: Tokenizer,
    template: String,
    bos_token: String,
    eos_token: String,
}

impl Chat {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let path = files.require("tokenizer.json")?;
        let tokenizer = read_text(&path)?
            .parse()
            .map_err(|error| anyhow!("{} is malformed: {error}", path.display()))?;
        let config: Value = read_json(&files.require("tokenizer_config.json")?)?;
        let template = match config["chat_template"].as_str() {
            Some(template) => template.to_owned(),
            None => read_text(
                &files.require("chat_template.jinja").context("there is no chat template")?,
            )?,
        };
        // A special token is its text, or an object that holds it.
        let special = |name: &str| {
            config[name]
                .as_str()
                .or(config[name]["content"].as_str())
                .unwrap_or_default()
                .to_owned()
        };
        // Jinja reads every line ending as "\n".
        let template = template.replace("\r\n", "\n");
        Ok(Self {
            tokenizer,
            template,
            bos_token: special("bos_token"),
            eos_token: special("eos_token"),
        })
    }

    pub fn encode(&self, message: &str) -> Result<Vec<u32>> {
        let mut jinja = Environment::new();
        // As transformers renders templates.
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        let variables = context! {
            messages => vec![context! { role => "user", content => message }],
            add_generation_prompt => true,
            bos_token => self.bos_token.as_str(),
            eos_token => self.eos_token.as_str(),
        };
        let text =
            jinja.render_str(&self.template, variables).context("the chat template failed")?;
        let tokens =
            self.tokenizer.encode(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec();
        ensure!(!tokens.is_empty(), "the chat template gave no tokens");
        Ok(tokens)
    }

    pub fn ends_at(&self, token: u32) -> bool {
        self.tokenizer.token_to_id(&self.eos_token) == Some(token)
    }
}
