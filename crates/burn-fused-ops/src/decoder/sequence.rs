//! What a row of a [`Decoder`](super::Decoder) starts from, and what becomes of it.

use crate::{
    ops::sampling::Request,
    support::{
        error::{Error, require},
        setters::setters,
    },
};
use fused_ops_kernels::sampling::MAX_DRAFTS;
use std::{fmt, ops::Deref};

/// A sequence that the decoder prefills, and then decodes.
///
/// ```
/// # use burn_fused_ops::*;
/// let prompt = Prompt::new(vec![1, 50, 7]).with_request(Request::default().with_temperature(0.8));
/// // In pages of your own, of which the first already holds two tokens.
/// assert_eq!(prompt.with_pages(vec![9]).with_cached(2).cached, 2);
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Prompt {
    /// At least one.
    pub tokens: Vec<u32>,
    /// How it is sampled. Greedily by default. One with no `prompt` takes these tokens.
    pub request: Request,
    /// Its pages, in order, with room for its tokens. Without them the decoder hands pages out.
    pub pages: Option<Vec<u32>>,
    /// How many of its tokens those pages already hold, as the pages of a shared prefix do.
    pub cached: usize,
}

impl Prompt {
    /// In pages that the decoder hands out.
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, request: Request::greedy(), pages: None, cached: 0 }
    }

    setters!(
        with_request: request = Request,
        with_pages: pages[some] = Vec<u32>,
        with_cached: cached = usize,
    );
}

/// A sequence that is ready to decode: the caches hold its tokens before `position`.
///
/// ```
/// # use burn_fused_ops::*;
/// let request = Request::default().with_repetition_penalty(1.1);
/// let sequence = Sequence::from_prompt(&[1, 50, 7], vec![9])?.with_request(request);
/// assert_eq!((sequence.token, sequence.position, sequence.request.prompt.len()), (7, 2, 3));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sequence {
    /// The token that the next step takes, such as the last of the prompt.
    pub token: u32,
    /// That token's position.
    pub position: usize,
    /// Its pages, in order.
    pub pages: Vec<u32>,
    /// How it is sampled. Greedily by default.
    pub request: Request,
}

impl Sequence {
    /// A sequence that is sampled greedily. For a repetition penalty, its request needs the `prompt`.
    pub fn new(token: u32, position: usize, pages: Vec<u32>) -> Self {
        Self { token, position, pages, request: Request::greedy() }
    }

    /// A sequence whose first step takes the last token of `prompt`, and whose penalties see all of it.
    ///
    /// # Errors
    /// If the prompt is empty.
    pub fn from_prompt(prompt: &[u32], pages: Vec<u32>) -> Result<Self, Error> {
        require(!prompt.is_empty(), "prompt", "at least one token", "none")?;
        let (position, request) =
            (prompt.len() - 1, Request::greedy().with_prompt(prompt.to_vec()));
        Ok(Self { token: prompt[position], position, pages, request })
    }

    /// Sets [`request`](Self::request). One with no `prompt` takes the sequence's.
    #[must_use]
    pub fn with_request(self, mut request: Request) -> Self {
        if request.prompt.is_empty() {
            request.prompt = self.request.prompt;
        }
        Self { request, ..self }
    }
}

/// What [`Decoder::step`](super::Decoder::step) did with a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// It has no sequence.
    Idle,
    /// It drew this token, which the next step takes.
    Token(u32),
    /// It emitted these, of which the next step takes the last. A decoder with
    /// [`Speculation`](super::Speculation) gives this in place of [`Token`](Self::Token).
    Tokens(Tokens),
    /// Some of its prompt has yet to be cached.
    Prefilling,
    /// It has filled its pages, and has not moved. It goes on after
    /// [`set_pages`](super::Decoder::set_pages) gives it another or, if the decoder hands pages out,
    /// after another row stops.
    OutOfPages,
    /// It cannot go on, and is now idle. [`Decoder::flag`](super::Decoder::flag) says why.
    Flagged,
}

impl Next {
    /// The tokens that the row drew, with or without speculation.
    ///
    /// ```
    /// # use burn_fused_ops::Next;
    /// assert_eq!((Next::Token(7).tokens(), Next::Idle.tokens()), (&[7][..], &[][..]));
    /// ```
    pub fn tokens(&self) -> &[u32] {
        match self {
            Self::Token(token) => std::slice::from_ref(token),
            Self::Tokens(tokens) => tokens,
            _ => &[],
        }
    }
}

/// The one or more tokens of [`Next::Tokens`], as a slice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tokens {
    ids: [u32; MAX_DRAFTS + 1],
    len: usize,
}

impl Tokens {
    pub(super) fn new(ids: impl Iterator<Item = u32>) -> Self {
        let mut tokens = Self { ids: [0; _], len: 0 };
        for id in ids {
            tokens.ids[tokens.len] = id;
            tokens.len += 1;
        }
        tokens
    }
}

impl Deref for Tokens {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.ids[..self.len]
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// Why a row was [flagged](Next::Flagged).
///
/// ```
/// assert_eq!(burn_fused_ops::Flag::Nan.to_string(), "the model gave NaN logits");
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Flag {
    /// A logit that it might have drawn was NaN.
    #[error("the model gave NaN logits")]
    Nan,
    /// Every logit was -inf, banned or outside the grammar.
    #[error("no token was left to draw")]
    NoTokenLeft,
    /// Its position is past the model's RoPE table.
    #[error("the sequence is past the end of the RoPE table")]
    PastRopeTable,
    /// Its repetition penalty needs tokens that neither its request nor its history gave.
    #[error("the repetition penalty was given only part of the sequence")]
    PromptIncomplete,
    /// Its penalties need more than the longest history that a sampler can have.
    #[error("the sequence is too long for its penalties")]
    HistoryOverflowed,
    /// The decoder hands out its pages, and it has filled as many as a sequence may have.
    #[error("the sequence has filled max_pages")]
    TooLong,
}
