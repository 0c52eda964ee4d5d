//! A step: a chunk of the prompts, and then the tokens of each row that is ready.

use super::{
    DecodeModel, Decoder, Flag, Next, Tokens,
    prefill::Chunk,
    rows::drawn,
    sequences::{Cursor, Halt},
    stores,
};
use crate::support::{
    error::Error,
    exclusion::{between_captures, between_rehearsals},
    fault::{Watch, caught, written},
    rehearsal,
    state::State,
};

impl<M: DecodeModel> Decoder<M> {
    /// Prefills a chunk of any prompts, draws the next token of every sequence that is ready for one, and
    /// waits for them. With [`Speculation`](super::Speculation) a sequence may draw several.
    ///
    /// # Errors
    /// If the device failed, in this step or in a prefill. No row has then drawn a token, and the step may
    /// be tried again.
    pub fn step(&mut self) -> Result<Vec<Next>, Error> {
        rehearsal::refuse_within("a decoder", &self.device)?;
        self.check_caches()?;
        self.prepare()?;
        self.last_size = None;
        // The rows that were decoding get their pages before any prompt does, and drafts come last.
        self.sequences.make_room(0);
        let has_prefilled = self.prefill()?;
        self.sequences.make_room(0);
        self.sequences.make_room(self.rows.width() - 1);

        let ready: Vec<_> =
            (0..self.config.sampler.slots).map(|row| self.sequences.ready(row)).collect();
        let outcomes: Vec<_> = if has_prefilled && ready.iter().all(Result::is_err) {
            self.attempt(|decoder| {
                between_captures(|| decoder.device.sync()).map_err(Error::execution)
            })?;
            ready.into_iter().filter_map(Result::err).map(Err).collect()
        } else {
            self.decode(&ready)?
        };
        let advance = |(row, outcome)| self.sequences.advance(row, outcome);
        Ok(outcomes.into_iter().enumerate().map(advance).collect())
    }

    /// Returns whether there was anything to launch.
    fn prefill(&mut self) -> Result<bool, Error> {
        let chunk = Chunk::next(&mut self.sequences);
        let launch = |decoder: &mut Self| {
            let Self { model, caches, sequences, rows, device, .. } = decoder;
            between_captures(|| {
                caught(Error::Model, || {
                    rows.prefill(model, chunk.step(sequences, &rows.maker, device), caches)
                })?;
                State::check_all(stores(caches))?;
                device.flush().map_err(Error::execution)
            })
        };
        let launched =
            if chunk.is_empty() { Ok(false) } else { self.attempt(launch).map(|()| true) };
        match launched {
            Ok(_) => chunk.keep(&mut self.sequences),
            Err(_) => chunk.undo(&mut self.sequences),
        }
        launched
    }

    /// What becomes of each row.
    fn decode(
        &mut self,
        ready: &[Result<Cursor, Halt>],
    ) -> Result<Vec<Result<Tokens, Halt>>, Error> {
        let cursors: Vec<_> = ready.iter().map(|outcome| outcome.ok()).collect();
        let live = cursors.iter().flatten().count();
        let size = self.config.step_sizes().into_iter().find(|&size| size >= live);
        let size = size.expect("the largest step has every row");
        let words = self.attempt(|decoder| between_captures(|| decoder.draw(&cursors, size)))?;

        let (width, mut left_on_device) = (self.rows.width(), vec![None; cursors.len()]);
        let outcome = |(&ready, place): (&Result<Cursor, Halt>, usize)| {
            let Cursor { position, .. } = ready?;
            let tokens = drawn(&words[place * width..][..width]).map_err(|flag| match flag {
                Flag::Nan if position >= self.rope_positions => Halt::Ends(Flag::PastRopeTable),
                _ => Halt::Ends(flag),
            })?;
            left_on_device[place] =
                tokens.last().map(|&token| Cursor { token, position: position + tokens.len() });
            Ok(tokens)
        };
        let outcomes = ready.iter().zip(self.rows.places.of_rows()).map(outcome).collect();
        (self.rows.cursors, self.last_size) = (Some(left_on_device), Some(size));
        Ok(outcomes)
    }

    /// What the step leaves in the output of each place.
    fn draw(&mut self, cursors: &[Option<Cursor>], size: usize) -> Result<Vec<i32>, Error> {
        self.rows.load(&mut self.sequences, cursors, size)?;
        let Some(graph) = self.graphs.get(&size) else {
            self.rows.advance(&self.model, &mut self.caches, size)?;
            return written(self.rows.output().view())?.try_into_vec_as().map_err(Error::read);
        };
        // SAFETY: `self` owns the rows, the model, which it never lends mutably, and the caches, which
        // are those captured. CubeCL keeps any other memory of a graph from reuse. Checking the caches
        // and loading the rows launched all work on them, and the read waits before they are lent again.
        unsafe { graph.replay() }?;
        graph.read(size * self.rows.width())
    }

    /// Takes the caches back from a prefill, and launches whatever Fusion held of it.
    pub(super) fn check_caches(&mut self) -> Result<(), Error> {
        if !std::mem::take(&mut self.were_lent) {
            return Ok(());
        }
        self.count_pages();
        let checked = self.stream.id.executes(|| {
            between_captures(|| {
                State::claim_all(stores(&mut self.caches));
                State::check_all(stores(&mut self.caches)).inspect_err(|_| self.recover())
            })
        });
        self.prefill_failure = checked.clone().err();
        checked
    }

    /// Runs `work` on the decoder's stream. If it fails, the next step starts from the host's record.
    pub(super) fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.stream.id.executes(|| {
            let mut watch = Watch::start();
            let outcome =
                between_rehearsals(|| work(self)).and_then(|done| watch.check().map(|()| done));
            if outcome.is_err() {
                self.sequences.make_stale();
                self.rows.forget();
                between_captures(|| self.recover());
            }
            outcome
        })
    }

    /// Leaves the buffers usable after a failure. These checks can only find the same one again.
    fn recover(&mut self) {
        State::check_all(self.rows.states().chain(stores(&mut self.caches))).ok();
        self.device.sync().ok();
    }
}
