//! The text of a batch. The first answer that is not yet whole streams, and later ones wait.

use anyhow::{Result, anyhow};
use std::{io::Write, time::Instant};
use tokenizers::Tokenizer;

/// Takes a token, and gives any text that it completes.
type Detokenizer<'a> = Box<dyn FnMut(u32) -> tokenizers::Result<Option<String>> + 'a>;

struct Answer<'a> {
    detokenizer: Detokenizer<'a>,
    unprinted: String,
    /// The tokens that it may still take. 0 once it is whole.
    budget: usize,
}

pub struct Answers<'a> {
    answers: Vec<Answer<'a>>,
    printed: usize,
    start: Instant,
    /// After each step, when it ended and the tokens so far.
    steps: Vec<(Instant, usize)>,
    tokens: usize,
}

impl<'a> Answers<'a> {
    pub fn new(tokenizer: &'a Tokenizer, budgets: &[usize]) -> Self {
        let answer = |&budget: &usize| {
            let mut stream = tokenizer.decode_stream(true);
            Answer {
                detokenizer: Box::new(move |token| stream.step(token)),
                unprinted: String::new(),
                budget,
            }
        };
        let answers = budgets.iter().map(answer).collect();
        Self { answers, printed: 0, start: Instant::now(), steps: Vec::new(), tokens: 0 }
    }

    /// Adds a token, or the end. Returns whether that answer goes on.
    pub fn push(&mut self, row: usize, token: Option<u32>) -> Result<bool> {
        let answer = &mut self.answers[row];
        self.tokens += 1;
        answer.budget = token.map_or(0, |_| answer.budget - 1);
        if let Some(token) = token {
            answer.unprinted.extend((answer.detokenizer)(token).map_err(|error| anyhow!(error))?);
        }
        Ok(answer.budget > 0)
    }

    /// Prints what it can. Returns whether any answer goes on.
    pub fn print(&mut self) -> Result<bool> {
        if self.tokens > 0 {
            self.steps.push((Instant::now(), self.tokens));
        }
        let (mut stdout, count) = (std::io::stdout().lock(), self.answers.len());
        while let Some(answer) = self.answers.get_mut(self.printed) {
            write!(stdout, "{}", std::mem::take(&mut answer.unprinted))?;
            if answer.budget > 0 {
                break;
            }
            self.printed += 1;
            write!(stdout, "{}", if self.printed < count { "\n\n" } else { "\n" })?;
        }
        stdout.flush()?;
        Ok(self.printed < count)
    }

    pub fn report_speed(&self) {
        let (Some(&(first, early)), Some(&(last, tokens))) =
            (self.steps.first(), self.steps.last())
        else {
            return;
        };
        // The first step also pays for the prompts, so the rate leaves it out when it can.
        let rate = match tokens - early {
            0 => tokens as f64 / (last - self.start).as_secs_f64(),
            later => later as f64 / (last - first).as_secs_f64(),
        };
        let wait = (first - self.start).as_secs_f64();
        eprintln!("{tokens} tokens, the first after {wait:.2} s, {rate:.1} tokens/s");
    }
}
