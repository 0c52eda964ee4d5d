//! A speculative step on the device: draft, verify and roll back. To roll back is only to move a row's
//! position by the tokens that it emitted, as nothing reads the cache past that.

use super::{
    DECODER, DecodeModel, DecoderConfig, Speculation,
    maker::{NONE, Role, StepMaker},
    sequences::Sequences,
    speculation::Drafter,
};
use crate::{
    ops::{
        kv_cache::KvCache,
        sampling::{Batch, Drafts, Request, Sampler, SamplerConfig},
    },
    support::{error::Error, state::State},
};
use burn::tensor::{Device, Int, Tensor};

/// The first few places of a decoder, as a step finds them.
pub struct StepRows {
    pub tokens: Tensor<1, Int>,
    /// [`NONE`] in an idle row, as is its slot.
    pub positions: Tensor<1, Int>,
    pub sampler_slots: Tensor<1, Int>,
    pub tables: Vec<Tensor<2, Int>>,
    pub grammar: Option<Tensor<2, Int>>,
}

/// What speculation keeps on the device. A row's *chain* is its token and then its drafts.
#[derive(Debug)]
pub struct Drafting {
    pub drafter: Drafter,
    pub drafts: usize,
    /// What each row emitted, and then [`NONE`]. A flagged row has that less its cause.
    pub emitted: State,
    /// The last position that each row's drafts may take.
    limits: State,
    /// What that holds, if it is known.
    pub known_limits: Option<Vec<i32>>,
    /// The caller's drafts, and then [`NONE`].
    given: State,
    /// From 0 to `drafts`, as a recorded step cannot upload them.
    offsets: State,
    /// A [`NONE`] stands for none, as a buffer cannot be empty.
    end_tokens: State,
    /// Picks a draft model's tokens.
    greedy: Option<Sampler>,
}

impl Drafting {
    pub fn new(
        speculation: Speculation,
        config: &DecoderConfig,
        device: &Device,
    ) -> Result<Self, Error> {
        let Speculation { drafts, end_tokens, drafter, .. } = speculation;
        let SamplerConfig { vocab, slots: rows, on_host, .. } = config.sampler;
        let state = |words: Vec<i32>| State::new(DECODER, words, device);
        let greedy = SamplerConfig::new(vocab, rows).with_truncation(false).with_on_host(on_host);
        let end_tokens =
            if end_tokens.is_empty() { vec![NONE] } else { bytemuck::cast_vec(end_tokens) };
        Ok(Self {
            greedy: drafter
                .model()
                .map(|_| Sampler::serving(greedy, &Request::greedy(), device))
                .transpose()?,
            drafter,
            drafts,
            emitted: state(vec![NONE; rows * (drafts + 1)])?,
            limits: state(vec![0; rows])?,
            known_limits: None,
            given: state(vec![NONE; rows * drafts])?,
            offsets: state((0..=drafts as i32).collect())?,
            end_tokens: state(end_tokens)?,
        })
    }

    pub fn states(&mut self) -> impl Iterator<Item = &mut State> {
        let Self { emitted, limits, given, offsets, end_tokens, greedy, .. } = self;
        [emitted, limits, given, offsets, end_tokens]
            .into_iter()
            .chain(greedy.as_mut().and_then(Sampler::state))
    }

    /// For a step of these rows.
    pub fn load(&mut self, sequences: &Sequences, rows: &[usize]) -> Result<(), Error> {
        let limits: Vec<i32> = rows.iter().map(|&row| sequences.draft_limit(row) as i32).collect();
        if self.known_limits.take().is_none_or(|known| known != limits) {
            self.limits.load(0, limits.clone())?;
        }
        self.known_limits = Some(limits);
        if !matches!(self.drafter, Drafter::Caller) {
            return Ok(());
        }
        let padded = |&row: &usize| {
            let drafts = sequences.rows[row].drafts.iter().map(|&token| token as i32);
            drafts.chain(std::iter::repeat(NONE)).take(self.drafts)
        };
        self.given.load(0, rows.iter().flat_map(padded).collect())
    }

    /// Drafts, and runs `model` on each chain. Returns what the sampler is to verify.
    pub fn run(
        &mut self,
        model: &dyn DecodeModel,
        maker: &StepMaker,
        rows: StepRows,
        sampler: &mut Sampler,
        caches: &mut [KvCache],
    ) -> Result<(Batch, Drafts), Error> {
        let ([size], most) = (rows.tokens.dims(), self.drafts);
        let room =
            (self.limits.view().narrow(0, 0, size) - rows.positions.clone()).clamp(0, most as i32);
        let (tokens, counts) = match &self.drafter {
            Drafter::Caller => {
                let tokens = self.given.view().narrow(0, 0, size * most).reshape([size, most]);
                let counts = (tokens.clone().clamp_max(0) + 1).sum_dim(1).reshape([size]);
                (tokens, counts.min_pair(room))
            }
            Drafter::Lookup => {
                let Drafts { tokens, counts, .. } =
                    sampler.look_up(rows.sampler_slots.clone(), most);
                (tokens, counts.expect("a lookup's counts").min_pair(room))
            }
            Drafter::Model(_) => (self.run_drafter(maker, &rows, room.clone(), caches)?, room),
        };

        let chains = Tensor::cat(vec![rows.tokens.reshape([size, 1]), tokens.clone()], 1);
        let positions = self.positions(rows.positions, counts.clone());
        let each = |matrix: Tensor<2, Int>| {
            matrix.unsqueeze_dim::<3>(1).repeat_dim(1, most + 1).flatten(0, 1)
        };
        let tables: Vec<_> = rows.tables.into_iter().map(each).collect();
        let step = maker.at(chains.flatten(0, 1), positions.flatten(0, 1), &tables);
        let logits = maker.decode((model, Role::Target), step, caches)?;
        let batch =
            Batch { logits, slots: Some(rows.sampler_slots), grammar: rows.grammar.map(each) };
        Ok((batch, Drafts::new(tokens).with_counts(counts).with_end_tokens(self.end_tokens.view())))
    }

    /// `[rows, drafts + 1]`: those of each chain, and [`NONE`] past its count of drafts.
    fn positions(&mut self, first: Tensor<1, Int>, counts: Tensor<1, Int>) -> Tensor<2, Int> {
        let offsets = self.offsets.view().unsqueeze_dim::<2>(0);
        let counts = counts.mask_fill(first.clone().lower_elem(0), NONE).unsqueeze_dim(1);
        let is_unused = (counts - offsets.clone()).lower_elem(0);
        (first.unsqueeze_dim(1) + offsets).mask_fill(is_unused, NONE)
    }

    /// It also takes the last draft, so that its caches lack nothing if all are accepted.
    fn run_drafter(
        &mut self,
        maker: &StepMaker,
        rows: &StepRows,
        counts: Tensor<1, Int>,
        caches: &mut [KvCache],
    ) -> Result<Tensor<2, Int>, Error> {
        let positions = self.positions(rows.positions.clone(), counts);
        let (model, greedy) =
            self.drafter.model().zip(self.greedy.as_mut()).expect("a draft model");
        let (mut tokens, mut drafts) = (rows.tokens.clone(), Vec::new());
        for offset in 0..=self.drafts {
            let positions = positions.clone().narrow(1, offset, 1).squeeze_dim(1);
            let step = maker.at(tokens.clone(), positions, &rows.tables);
            let logits = maker.decode((model, Role::Draft), step, caches)?;
            if offset < self.drafts {
                tokens = greedy.sample(logits).tokens;
                drafts.push(tokens.clone().unsqueeze_dim(1));
            }
        }
        Ok(Tensor::cat(drafts, 1))
    }
}
