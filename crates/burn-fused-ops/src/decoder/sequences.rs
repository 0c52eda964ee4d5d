//! The rows of a decoder on the host. They are the record that the device's are copied from, so a
//! change between steps touches no device, and a step that fails loses nothing.

use super::{DecoderConfig, Flag, Next, Prompt, Sequence, Tokens, paging::Paging};
use crate::{
    ops::sampling::{History, Request, advance},
    support::error::{Error, require},
};
use fused_ops_kernels::sampling::{Progress, Settings};

#[derive(Debug)]
pub struct Sequences {
    pub config: DecoderConfig,
    pub rows: Vec<Row>,
    pub paging: Paging,
    /// The rows that have tokens to prefill, oldest first.
    pub prefilling: Vec<usize>,
    /// The most that a step verifies for a row.
    drafts: usize,
}

#[derive(Debug, Clone)]
pub struct Row {
    /// Absent while it is idle.
    pub cursor: Option<Cursor>,
    /// The tokens in the caches. Short of the cursor, the rest have yet to be prefilled.
    pub cached: usize,
    /// All of them, if it began as a [`Prompt`].
    pub tokens: Vec<u32>,
    /// How many of those a prefill caches. A step sums in another order.
    prefilled: usize,
    /// The caller's, for its next step.
    pub drafts: Vec<u32>,
    pub settings: Settings,
    pub progress: Progress,
    /// Absent if every token is allowed.
    pub grammar: Option<Vec<u32>>,
    pub flag: Option<Flag>,
    pub stale: Stale,
}

/// The token that a row's next step takes, and its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cursor {
    pub token: u32,
    pub position: usize,
}

/// Why a step does not move a row.
#[derive(Debug, Clone, Copy)]
pub enum Halt {
    Waits(Next),
    Ends(Flag),
}

/// What the device has yet to be told of a row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stale {
    pub slot: bool,
    pub pages: bool,
    pub grammar: bool,
}

impl Sequences {
    pub fn new(config: DecoderConfig, window: Option<usize>, drafts: usize) -> Result<Self, Error> {
        let idle = Row {
            cursor: None,
            cached: 0,
            tokens: Vec::new(),
            prefilled: 0,
            drafts: Vec::new(),
            settings: Request::greedy().settings(&config.sampler)?,
            progress: Progress::default(),
            grammar: None,
            flag: None,
            stale: Stale::default(),
        };
        let (rows, paging) = (vec![idle; config.sampler.slots], Paging::new(&config, window));
        Ok(Self { config, rows, paging, prefilling: Vec::new(), drafts })
    }

    pub fn start(&mut self, row: usize, sequence: &Sequence) -> Result<(), Error> {
        let Sequence { token, position, ref pages, ref request } = *sequence;
        self.require_row(row)?;
        self.require_token(token)?;
        self.require_pages(row, pages, position)?;
        let room = pages.len() * self.config.page_size;
        let wanted = format_args!("one below its pages' {room}");
        require(position < room, "position", wanted, position)?;
        self.begin(row, Cursor { token, position }, request.clone())?;
        (self.rows[row].cached, self.rows[row].tokens) = (position, Vec::new());
        self.paging.assign(row, pages);
        Ok(())
    }

    pub fn submit(&mut self, row: usize, prompt: &Prompt) -> Result<(), Error> {
        let Prompt { ref tokens, ref request, ref pages, cached } = *prompt;
        self.require_row(row)?;
        require(!tokens.is_empty(), "prompt", "at least one token", "none")?;
        let (len, position) = (tokens.len(), tokens.len() - 1);
        if let Some(pages) = pages {
            let room = pages.len().saturating_mul(self.config.page_size);
            require(len <= room, "prompt", format_args!("at most its pages' {room} tokens"), len)?;
            require(cached < len, "cached", format_args!("fewer than the prompt's {len}"), cached)?;
            self.require_pages(row, pages, cached)?;
        } else {
            require(cached == 0, "cached", "0, without pages of your own", cached)?;
            self.paging.require_mode(true)?;
            self.paging.require_room_for(len)?;
        }
        tokens.iter().try_for_each(|&token| self.require_token(token))?;

        let mut request = request.clone();
        if request.prompt.is_empty() {
            request.prompt = tokens[len.saturating_sub(self.config.sampler.history)..].to_vec();
        }
        self.begin(row, Cursor { token: tokens[position], position }, request)?;
        let cached =
            if pages.is_some() { cached } else { self.shared_prefix(row, &tokens[..position]) };
        match pages {
            Some(pages) => self.paging.assign(row, pages),
            None => self.paging.hand_out(row, cached),
        }
        (self.rows[row].cached, self.rows[row].tokens) = (cached, tokens.clone());
        self.rows[row].prefilled = position;
        self.prefilling.extend((cached < position).then_some(row));
        Ok(())
    }

    /// Leaves what the row has cached to the caller.
    fn begin(&mut self, row: usize, cursor: Cursor, request: Request) -> Result<(), Error> {
        let (Cursor { token, position }, sampler) = (cursor, self.config.sampler);
        // A window longer than any history sees all of it.
        let repetition_window =
            request.repetition_window.filter(|&window| window <= sampler.history);
        let settings = Request { repetition_window, ..request.clone() }.settings(&sampler)?;
        let mut prompt = request.prompt.clone();
        let needed = repeated_tokens(&settings, position);
        if prompt.len() < needed && prompt.len() == position {
            prompt.push(token);
        }
        let wanted = "the sequence's tokens, which its repetition penalty needs";
        require(needed == 0 || !prompt.is_empty(), "prompt", wanted, "none")?;
        let progress = History::default().with_prompt(prompt).progress("prompt", &sampler)?;

        let state = &mut self.rows[row];
        let grammar = state.grammar.take().is_some() || state.stale.grammar;
        state.stale = Stale { slot: true, pages: true, grammar };
        state.drafts.clear();
        (state.cursor, state.settings, state.progress, state.flag) =
            (Some(cursor), settings, progress, None);
        self.prefilling.retain(|&other| other != row);
        Ok(())
    }

    /// How many of `tokens` the full pages of `donor` can give to another sequence.
    pub fn shared_prefix(&self, donor: usize, tokens: &[u32]) -> usize {
        let Row { cached, prefilled, tokens: ref held, .. } = self.rows[donor];
        let offered = if self.config.batch_invariant { cached.min(prefilled) } else { cached };
        let same =
            held.iter().take(offered).zip(tokens).take_while(|(held, own)| held == own).count();
        let len = same - same % self.config.page_size;
        if self.paging.can_share(donor, len) { len } else { 0 }
    }

    pub fn park(&mut self, row: usize) {
        self.rows[row].cursor = None;
        self.prefilling.retain(|&other| other != row);
    }

    pub fn stop(&mut self, row: usize) {
        self.park(row);
        self.rows[row].cached = 0;
        self.paging.truncate(row, 0);
    }

    pub fn set_pages(&mut self, row: usize, pages: &[u32]) -> Result<(), Error> {
        self.require_row(row)?;
        require(self.rows[row].cursor.is_some(), "row", "one with a sequence", row)?;
        self.paging.require_mode(false)?;
        self.paging.require_in_range(pages)?;
        let filled = self.rows[row].cached.div_ceil(self.config.page_size);
        let wanted = format_args!("at least the {filled} that the sequence has written to");
        require(pages.len() >= filled, "pages", wanted, pages.len())?;
        let table = &self.paging.tables[0];
        table.check(row, pages, table.common(row, pages), |row| self.full_pages(row))?;
        self.paging.assign(row, pages);
        self.rows[row].stale.pages = true;
        Ok(())
    }

    /// Hands what pages there are to the rows that are decoding, for their next token and `drafts` more.
    pub fn make_room(&mut self, drafts: usize) {
        for (index, row) in self.rows.iter_mut().enumerate() {
            if row.cursor.is_some_and(|cursor| cursor.position == row.cached) {
                row.stale.pages |= self.paging.reserve(index, row.cached + 1 + drafts);
            }
        }
    }

    /// The last position that a draft of `row` may take. A grammar's mask holds for one token.
    pub fn draft_limit(&self, row: usize) -> usize {
        if self.rows[row].grammar.is_some() { 0 } else { self.paging.room(row).saturating_sub(1) }
    }

    pub fn set_drafts(&mut self, row: usize, drafts: &[u32]) -> Result<(), Error> {
        self.require_row(row)?;
        require(self.rows[row].cursor.is_some(), "row", "one with a sequence", row)?;
        let (len, most) = (drafts.len(), self.drafts);
        require(len <= most, "drafts", format_args!("at most the decoder's {most}"), len)?;
        drafts.iter().try_for_each(|&token| self.require_token(token))?;
        self.rows[row].drafts = drafts.to_vec();
        Ok(())
    }

    pub fn set_grammar(&mut self, row: usize, mask: Option<&[u32]>) -> Result<(), Error> {
        self.require_row(row)?;
        require(self.config.grammars, "grammars", "it on, to set a mask", false)?;
        let len = self.config.sampler.vocab.div_ceil(32);
        let found = mask.map_or(len, <[u32]>::len);
        require(found == len, "mask", format_args!("{len} words"), found)?;
        let row = &mut self.rows[row];
        row.stale.grammar |= row.grammar.as_deref() != mask;
        row.grammar = mask.map(<[u32]>::to_vec);
        Ok(())
    }

    pub fn set_history(&mut self, row: usize, history: &History) -> Result<(), Error> {
        self.require_row(row)?;
        self.rows[row].progress = history.clone().progress("history", &self.config.sampler)?;
        self.rows[row].stale.slot = true;
        Ok(())
    }

    /// After a step that failed, the device's copy of any row may be wrong.
    pub fn make_stale(&mut self) {
        for row in &mut self.rows {
            row.stale = Stale { slot: true, pages: true, grammar: true };
        }
    }

    /// The cursor of a row that the next step moves.
    pub fn ready(&self, row: usize) -> Result<Cursor, Halt> {
        let Row { cursor, cached, settings, progress, .. } = &self.rows[row];
        let cursor = cursor.ok_or(Halt::Waits(Next::Idle))?;
        let needed = repeated_tokens(settings, cursor.position).min(self.config.sampler.history);
        let has_room = *cached < self.paging.room(row);
        if progress.prompt.len() + progress.output.len() < needed {
            Err(Halt::Ends(Flag::PromptIncomplete))
        } else if self.paging.hands_out()
            && *cached == self.config.max_pages * self.config.page_size
        {
            Err(Halt::Ends(Flag::TooLong))
        } else if *cached < cursor.position && (has_room || self.paging.can_hand_out()) {
            Err(Halt::Waits(Next::Prefilling))
        } else if !has_room {
            Err(Halt::Waits(Next::OutOfPages))
        } else {
            Ok(cursor)
        }
    }

    /// Takes what a step did with `row`: the tokens that it emitted, or why there are none.
    pub fn advance(&mut self, row: usize, outcome: Result<Tokens, Halt>) -> Next {
        let state = &mut self.rows[row];
        match outcome {
            Ok(tokens) => {
                for &token in tokens.iter() {
                    state.cached += 1;
                    state.cursor = Some(Cursor { token, position: state.cached });
                    state.tokens.extend(self.paging.hands_out().then_some(token));
                    advance(
                        &mut state.progress,
                        token,
                        &state.settings,
                        self.config.sampler.history,
                    );
                }
                state.drafts.clear();
                self.paging.slide(row, state.cached);
                if self.drafts > 0 { Next::Tokens(tokens) } else { Next::Token(tokens[0]) }
            }
            Err(Halt::Waits(next)) => next,
            Err(Halt::Ends(flag)) => {
                state.flag = Some(flag);
                self.stop(row);
                Next::Flagged
            }
        }
    }

    pub fn require_row(&self, row: usize) -> Result<(), Error> {
        let rows = self.rows.len();
        require(row < rows, "row", format_args!("one below the decoder's {rows}"), row)
    }

    fn require_token(&self, token: u32) -> Result<(), Error> {
        let vocab = self.config.sampler.vocab;
        require((token as usize) < vocab, "token", format_args!("one below {vocab}"), token)
    }

    /// For the user's `pages`, which hold the row's first `cached` tokens.
    fn require_pages(&self, row: usize, pages: &[u32], cached: usize) -> Result<(), Error> {
        self.paging.require_mode(false)?;
        self.paging.require_in_range(pages)?;
        let own = cached / self.config.page_size;
        let full = |other: usize| if other == row { own } else { self.full_pages(other) };
        self.paging.tables[0].check(row, pages, 0, full)
    }

    fn full_pages(&self, row: usize) -> usize {
        self.rows[row].cached / self.config.page_size
    }
}

/// How many tokens the repetition penalty must see in the step at `position`.
fn repeated_tokens(settings: &Settings, position: usize) -> usize {
    if settings.repetition == 1.0 { 0 } else { (position + 1).min(settings.window as usize) }
}
