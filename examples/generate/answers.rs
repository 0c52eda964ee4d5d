//! The text of a batch, in the order of its prompts. The first answer that is not yet whole streams, and
//! later ones wait.

use anyhow::Result;
use burn_fused_models::{Event, Finish, Generator, Job, TextStream, Tokenizer};
use burn_fused_ops::Flag;
use std::{collections::BTreeMap, io::Write, time::Instant};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// A blank line apart.
    Text,
    /// Each once it is whole.
    JsonLines,
}

struct Answer<'a> {
    stream: TextStream<'a>,
    text: String,
    /// The bytes of that which have been printed.
    printed: usize,
    finish: Option<Finish>,
}

pub struct Answers<'a> {
    tokenizer: &'a Tokenizer,
    style: Style,
    /// By job, until each is printed.
    open: BTreeMap<usize, Answer<'a>>,
    texts: Vec<String>,
    /// Of the first answer that could not go on. The others still do.
    flag: Option<Flag>,
    /// After each step that drew any, when it ended and the tokens so far.
    steps: Vec<(Instant, usize)>,
}

impl<'a> Answers<'a> {
    pub fn new(tokenizer: &'a Tokenizer, style: Style) -> Self {
        Self {
            tokenizer,
            style,
            open: BTreeMap::new(),
            texts: Vec::new(),
            flag: None,
            steps: Vec::new(),
        }
    }

    /// Runs `jobs` to their ends, reports the speed, and returns their texts.
    pub fn print_all(
        mut self,
        generator: &mut Generator,
        jobs: impl IntoIterator<Item = Job>,
    ) -> Result<Vec<String>> {
        for job in jobs {
            let answer = Answer {
                stream: self.tokenizer.stream(),
                text: String::new(),
                printed: 0,
                finish: None,
            };
            self.open.insert(generator.submit(job)?, answer);
        }
        let start = Instant::now();
        while !generator.is_idle() {
            self.take(&generator.step()?)?;
            self.print()?;
        }
        self.report_speed(start);
        self.flag.map_or(Ok(self.texts), |flag| Err(flag.into()))
    }

    fn take(&mut self, events: &[Event]) -> Result<()> {
        let drawn = events
            .iter()
            .filter(|event| event.token.is_some() || event.finish == Some(Finish::End))
            .count();
        if drawn > 0 {
            self.steps.push((Instant::now(), self.steps.last().map_or(0, |step| step.1) + drawn));
        }
        for &Event { job, token, finish, .. } in events {
            let answer = self.open.get_mut(&job).expect("a job that was submitted");
            answer.text +=
                &token.map(|token| answer.stream.push(token)).transpose()?.unwrap_or_default();
            answer.finish = finish;
        }
        Ok(())
    }

    fn print(&mut self) -> Result<()> {
        let mut stdout = std::io::stdout().lock();
        while let Some(mut first) = self.open.first_entry() {
            let Answer { text, printed, finish, .. } = first.get_mut();
            if self.style == Style::Text {
                write!(stdout, "{}", &text[std::mem::replace(printed, text.len())..])?;
            }
            let ending = match *finish {
                None => break,
                Some(Finish::Flagged(flag)) => {
                    self.flag.get_or_insert(flag);
                    "error"
                }
                Some(Finish::End) => "end",
                Some(_) => "length",
            };
            let text = first.remove().text;
            match self.style {
                Style::Text => {
                    write!(stdout, "{}", if self.open.is_empty() { "\n" } else { "\n\n" })?
                }
                Style::JsonLines => {
                    writeln!(stdout, "{}", serde_json::json!({"answer": text, "finish": ending}))?
                }
            }
            self.texts.push(text);
        }
        Ok(stdout.flush()?)
    }

    fn report_speed(&self, start: Instant) {
        let (Some(&(first, early)), Some(&(last, tokens))) =
            (self.steps.first(), self.steps.last())
        else {
            return;
        };
        // The first step also pays for the prompts, so the rate leaves it out when it can.
        let rate = match tokens - early {
            0 => tokens as f64 / (last - start).as_secs_f64(),
            later => later as f64 / (last - first).as_secs_f64(),
        };
        eprintln!(
            "{tokens} tokens in {} step{}, the first after {:.3} s, {rate:.1} tokens/s",
            self.steps.len(),
            if self.steps.len() == 1 { "" } else { "s" },
            (first - start).as_secs_f64()
        );
    }
}
