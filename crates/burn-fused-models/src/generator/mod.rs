//! Continuous batching: jobs join a [`Decoder`] as its rows and pages come free, in the order they came.

mod job;
mod setup;

pub use job::{Drafter, Event, Finish, GeneratorOptions, Job, JobId};

use crate::{
    error::{Error, ensure},
    model::{Model, PAGE_SIZE},
};
use burn::module::Module;
use burn_fused_ops::{Decoder, Next, Prompt, WarmUpProgress, WarmUpReport};
use std::collections::VecDeque;

const MAX_ROWS: usize = 1 << 12;

/// Answers prompts with a [`Model`].
///
/// A job starts once there are pages for all that it may write, so none is ever interrupted. A finished
/// job's tokens stay cached until their room is needed, so a chat prefills only its newest turn.
///
/// ```
/// # use burn::tensor::Device;
/// use burn_fused_models::{Generator, GeneratorOptions, Job, Model, ModelFiles};
///
/// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/models/qwen3");
/// let model = Model::load(&ModelFiles::open(folder)?, &Device::flex())?;
/// let mut generator = Generator::with_options(model, &GeneratorOptions::default().with_rows(2), |_| {})?;
/// let mut answers = vec![Vec::new(); 3];
/// for first in 0..3 {
///     generator.submit(Job::new(vec![first, 9], 5))?;
/// }
/// while !generator.is_idle() {
///     for event in generator.step()? {
///         answers[event.job].extend(event.token);
///     }
/// }
/// assert!(answers.iter().all(|answer| answer.len() == 5));
/// # Ok::<(), burn_fused_models::Error>(())
/// ```
#[derive(Debug)]
pub struct Generator {
    decoder: Decoder<Model>,
    /// The decoder's own, which shares its tensors.
    model: Model,
    prompts_report: WarmUpReport,
    rows: Vec<Row>,
    /// In the caches that keep every token.
    pages: usize,
    /// The tokens past its own that a job may have pages for, as its drafts take some.
    spare_tokens: usize,
    waiting: VecDeque<(JobId, Job)>,
    /// Those that have yet to be returned.
    events: Vec<Event>,
    submitted: usize,
}

#[derive(Debug, Clone, Copy, Default)]
struct Row {
    /// The last that it took.
    job: JobId,
    /// The tokens that this may yet draw, or 0 once it is over.
    budget: usize,
    /// The most pages that the row can hold before it takes another job.
    pages: usize,
}

impl Generator {
    /// With one row.
    ///
    /// # Errors
    /// As [`with_options`](Self::with_options).
    pub fn new(model: Model) -> Result<Self, Error> {
        Self::with_options(model, &GeneratorOptions::default(), |_| {})
    }

    /// Makes the caches, tunes and compiles the model's kernels, and captures its step. On CUDA and ROCm,
    /// call it on the thread that loaded the model.
    ///
    /// # Errors
    /// If a capacity is out of range, a draft model does not match, memory is short, or the device failed.
    pub fn with_options(
        model: Model,
        options: &GeneratorOptions,
        mut progress: impl FnMut(WarmUpProgress<'_>),
    ) -> Result<Self, Error> {
        let (model, rows) = (model.valid(), options.rows);
        ensure!(
            (1..=MAX_ROWS).contains(&rows),
            Input,
            "a generator has 1 to {MAX_ROWS} rows, not {rows}"
        );
        let each = model.config.context.div_ceil(PAGE_SIZE);
        let pages = options.cache_tokens.map_or(rows * each, |tokens| tokens.div_ceil(PAGE_SIZE));
        let mut decoder = setup::decoder(&model, pages, options, &mut progress)?;
        let prompts_report =
            decoder.warm_up_prompts(rows * model.config.context, &options.warm_up, progress)?;
        let (rows, waiting, events) = (vec![Row::default(); rows], VecDeque::new(), Vec::new());
        Ok(Self {
            decoder,
            model,
            prompts_report,
            rows,
            pages,
            spare_tokens: options.spare_tokens(),
            waiting,
            events,
            submitted: 0,
        })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Whether a step is one replay, and not many launches.
    pub fn is_graph(&self) -> bool {
        self.decoder.is_graph()
    }

    /// The warm-up of its step, and that of its prompts.
    pub fn warm_up_reports(&self) -> [&WarmUpReport; 2] {
        [self.decoder.warm_up_report(), &self.prompts_report]
    }

    /// Answers one prompt with the model's own sampling settings, and waits for that. The events of
    /// other jobs wait for the next [`step`](Self::step).
    ///
    /// # Errors
    /// As [`submit`](Self::submit) and that do, and if the answer was flagged.
    pub fn generate(&mut self, prompt: &[u32], max_tokens: usize) -> Result<Vec<u32>, Error> {
        let (job, mut answer) = (self.submit(Job::new(prompt.to_vec(), max_tokens))?, Vec::new());
        loop {
            for event in self.events.extract_if(.., |event| event.job == job) {
                answer.extend(event.token);
                match event.finish {
                    Some(Finish::Flagged(flag)) => return Err(flag.into()),
                    Some(_) => return Ok(answer),
                    None => {}
                }
            }
            self.advance().inspect_err(|_| self.cancel(job))?;
        }
    }

    /// Queues `job`.
    ///
    /// # Errors
    /// If its prompt is empty, leaves no room in the context, or has a token out of range; its request is
    /// out of range; or the caches cannot hold it and its answer.
    pub fn submit(&mut self, mut job: Job) -> Result<JobId, Error> {
        let (len, context) = (job.prompt.len(), self.model.config.context);
        self.model.require_sequence(&job.prompt)?;
        ensure!(
            len < context,
            Input,
            "the prompt has {len} tokens, which fill the context of {context}"
        );
        job.request.get_or_insert_with(|| self.model.generation.request.clone()).validate()?;
        job.max_tokens = job.max_tokens.min(context - len);
        let (tokens, room) = (len + job.max_tokens, self.pages * PAGE_SIZE);
        ensure!(
            pages_for(&job, 0) <= self.pages,
            Input,
            "the job may reach {tokens} tokens, and the caches hold {room}"
        );

        let id = self.submitted;
        self.submitted += 1;
        if job.max_tokens == 0 {
            self.events.push(Event { job: id, token: None, finish: Some(Finish::Length) });
        } else {
            self.waiting.push_back((id, job));
        }
        Ok(id)
    }

    /// Drops a job, whether it waits or runs. It has no more events.
    pub fn cancel(&mut self, job: JobId) {
        self.waiting.retain(|&(id, _)| id != job);
        self.events.retain(|event| event.job != job);
        if let Some(row) = self.rows.iter().position(|row| row.job == job && row.budget > 0) {
            self.park(row);
        }
    }

    /// Whether every job is over, and has said so.
    pub fn is_idle(&self) -> bool {
        self.events.is_empty()
            && self.waiting.is_empty()
            && self.rows.iter().all(|row| row.budget == 0)
    }

    /// Starts the jobs that there is room for, prefills a chunk of their prompts, and draws a token for
    /// each that is ready.
    ///
    /// # Errors
    /// If the device failed, and the step may then be tried again; or if the sampler refused a job's
    /// request, and that job is then dropped.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        self.advance()?;
        Ok(std::mem::take(&mut self.events))
    }

    fn advance(&mut self) -> Result<(), Error> {
        self.admit()?;
        if self.rows.iter().all(|row| row.budget == 0) {
            return Ok(());
        }
        for (index, next) in self.decoder.step()?.into_iter().enumerate() {
            if let Some(flag) = self.decoder.flag(index).filter(|_| next == Next::Flagged) {
                self.report(index, None, Some(Finish::Flagged(flag)));
            }
            for &token in next.tokens() {
                match self.rows[index].budget {
                    0 => break,
                    _ if self.model.generation.end_tokens.contains(&token) => {
                        self.report(index, None, Some(Finish::End))
                    }
                    budget => {
                        self.rows[index].budget -= 1;
                        self.report(index, Some(token), (budget == 1).then_some(Finish::Length));
                    }
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, row: usize, token: Option<u32>, finish: Option<Finish>) {
        self.events.push(Event { job: self.rows[row].job, token, finish });
        if finish.is_some() {
            self.park(row);
        }
    }

    fn admit(&mut self) -> Result<(), Error> {
        while let Some(needed) =
            self.waiting.front().map(|(_, job)| pages_for(job, self.spare_tokens))
        {
            // A row has no more than its context's, and drafts go without those that the caches lack.
            let needed = needed.min(self.model.config.context.div_ceil(PAGE_SIZE)).min(self.pages);
            let mut vacant: Vec<usize> =
                (0..self.rows.len()).filter(|&row| self.rows[row].budget == 0).collect();
            let running: usize =
                self.rows.iter().filter(|row| row.budget > 0).map(|row| row.pages).sum();
            if vacant.is_empty() || running + needed > self.pages {
                break;
            }
            // Empty rows come first, and then those of the oldest jobs.
            vacant.sort_by_key(|&row| (self.rows[row].pages > 0, self.rows[row].job));
            let parked = |rows: &[Row], vacant: &[usize]| {
                vacant.iter().map(|&row| rows[row].pages).sum::<usize>()
            };
            while running + needed + parked(&self.rows, &vacant[1..]) > self.pages {
                let evicted = vacant.remove(0);
                self.decoder.stop(evicted)?;
                self.rows[evicted].pages = 0;
            }
            let (id, job) = self.waiting.pop_front().expect("the job that was measured");
            let prompt = Prompt::new(job.prompt).with_request(job.request.unwrap_or_default());
            self.decoder.submit(vacant[0], &prompt)?;
            self.rows[vacant[0]] = Row { job: id, budget: job.max_tokens, pages: needed };
        }
        Ok(())
    }

    fn park(&mut self, row: usize) {
        self.rows[row].budget = 0;
        self.decoder.park(row).expect("one of the decoder's rows");
    }
}

/// An answer's last token is never cached.
fn pages_for(job: &Job, spare_tokens: usize) -> usize {
    (job.prompt.len() + job.max_tokens - 1 + spare_tokens).div_ceil(PAGE_SIZE)
}
