mod decode;
mod latent;
mod prefill;
mod ragged;
mod sinks;

use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{AttentionOptions, KvCache, KvCacheConfig, Pages, Plan, nn::RopeConfig};
use fused_ops_reference::{Expected, Scoring, attend, bounds::Format, fp8};
use fused_ops_workspace::tensors::{format_of, weights_of};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

pub fn register(suite: &mut Suite) {
    decode::register(suite);
    prefill::register(suite);
    sinks::register(suite);
    latent::register(suite);
    ragged::register(suite);
}

fn config(page_size: usize, heads: [usize; 2], dtype: DType) -> KvCacheConfig {
    KvCacheConfig::new([1, page_size], heads, dtype)
}

/// The smallest head size that runs on tensor cores, where the device has them.
pub fn tensor_core_head(device: &Device) -> usize {
    hardware(device).map_or(32, |hardware| hardware.lanes.max(32) as usize)
}

/// Sequences on shuffled pages of a cache of noise.
pub struct Case {
    pub cache: KvCache,
    /// For each slot and head, as the cache holds them.
    held: [Vec<Vec<f32>>; 2],
    pub queries: Tensor<3>,
    pub table: Vec<Vec<i32>>,
    lengths: Vec<i32>,
    pub starts: Option<Vec<i32>>,
    pub sinks: Option<Vec<f32>>,
}

impl Case {
    /// With one query for each sequence.
    pub fn new(mut config: KvCacheConfig, group: usize, lengths: &[i32], device: &Device) -> Self {
        let KvCacheConfig { page_size, kv_heads, head_size, dtype, .. } = config;
        let needs = lengths.iter().map(|&length| (length as usize).div_ceil(page_size));
        config.pages = needs.clone().sum::<usize>() + 1;
        let mut free: Vec<i32> = (1..config.pages as i32).collect();
        free.shuffle(&mut StdRng::seed_from_u64(0));
        let width = needs.clone().max().unwrap().max(1);
        let table = needs
            .map(|need| free.drain(..need).chain([-1].repeat(width - need)).collect())
            .collect();

        let (cache, slots) = (KvCache::new(config, device).unwrap(), config.pages * page_size);
        let queries = noise([lengths.len(), group * kv_heads, head_size], dtype, 3, device);
        let (held, lengths) = (Default::default(), lengths.to_vec());
        let mut case = Self { cache, held, queries, table, lengths, starts: None, sinks: None };
        case.fill([1, 2].map(|seed| noise([slots, kv_heads, head_size], dtype, seed, device)));
        case
    }

    /// With these many queries for each.
    pub fn with_queries(mut self, counts: &[i32]) -> Self {
        let starts: Vec<i32> = (0..=counts.len()).map(|end| counts[..end].iter().sum()).collect();
        let [_, heads, head_size] = self.queries.dims();
        let shape = [starts[counts.len()] as usize, heads, head_size];
        self.queries = noise(shape, self.queries.dtype(), 3, &self.queries.device());
        Self { starts: Some(starts), ..self }
    }

    /// Writes every slot. A latent cache takes only the keys.
    fn fill(&mut self, [keys, mut values]: [Tensor<3>; 2]) {
        let latent = self.cache.config().latent_size;
        self.held = [keys.clone(), values.clone()].map(read);
        if let Some(latent) = latent {
            values = keys.clone().narrow(2, 0, latent);
            self.held[1] = self.held[0].iter().map(|key| key[..latent].to_vec()).collect();
        }
        for (held, scale) in
            self.held.iter_mut().zip(self.cache.config().fp8_scales.into_iter().flatten())
        {
            let through =
                |value: f32| fp8::decode(fp8::encode((value / scale).into())) as f32 * scale;
            held.iter_mut().flatten().for_each(|value| *value = through(*value));
        }
        let slots = i32s(&(0..keys.dims()[0] as i32).collect::<Vec<_>>(), &keys.device());
        let Some(latent) = latent else { return self.cache.write(keys, values, slots) };
        // Position 0 does not rotate.
        let rotary = keys.clone().narrow(2, latent, keys.dims()[2] - latent);
        let rope = RopeConfig::new(rotary.dims()[2], 1).init(&keys.device()).unwrap();
        rope.forward_latent_cached(
            [rotary.clone(), rotary, values],
            slots.zeros_like(),
            &mut self.cache,
            slots,
        );
    }

    /// Changes the keys and values.
    fn edit(&mut self, edit: impl FnOnce(&mut [Vec<Vec<f32>>; 2])) {
        let (config, device) = (self.cache.config(), &self.queries.device());
        let shape = [config.pages * config.page_size, config.kv_heads];
        edit(&mut self.held);
        let heads = |rows: &Vec<Vec<f32>>| tensor(rows, config.dtype, device).unsqueeze::<3>();
        self.fill(
            self.held
                .each_ref()
                .map(|rows| heads(rows).reshape([shape[0], shape[1], rows[0].len()])),
        );
    }

    fn slot(&self, sequence: usize, token: usize) -> Option<usize> {
        let KvCacheConfig { pages, page_size, .. } = self.cache.config();
        let page = usize::try_from(self.table[sequence][token / page_size]).ok()?;
        (page < pages).then_some(page * page_size + token % page_size)
    }

    /// The slots that the query of `token` sees.
    pub fn seen(&self, token: usize, window: Option<usize>) -> Vec<usize> {
        let place = self.starts.as_ref().map_or(Some((token, 0)), |starts| {
            let sequence =
                starts.windows(2).position(|run| (run[0]..run[1]).contains(&(token as i32)))?;
            Some((sequence, starts[sequence + 1] as usize - token - 1))
        });
        let Some((sequence, later)) = place else { return Vec::new() };
        let room = self.table[sequence].len() * self.cache.config().page_size;
        let end = (self.lengths[sequence].max(0) as usize).min(room).saturating_sub(later);
        (end.saturating_sub(window.unwrap_or(end))..end)
            .filter_map(|token| self.slot(sequence, token))
            .collect()
    }

    /// Among its sequence's queries.
    fn place(&self, token: usize) -> usize {
        let firsts = self.starts.iter().flatten().map(|&first| first as usize);
        token - firsts.filter(|&first| first <= token).max().unwrap_or(token)
    }

    /// What `plan` rounds the weights to. Tensor cores take a latent of 512 in any.
    fn weights(&self, plan: Plan) -> Format {
        let (dtype, cores) = (
            self.queries.dtype(),
            hardware(&self.queries.device()).and_then(|own| own.tensor_cores.mma),
        );
        if self.cache.config().latent_size == Some(512) && cores.is_some() {
            format_of(dtype)
        } else {
            weights_of(plan, dtype)
        }
    }

    pub fn pages(&self) -> Pages {
        let device = &self.queries.device();
        let table =
            i32s(&self.table.concat(), device).reshape([self.table.len(), self.table[0].len()]);
        let mut pages = Pages::new(table, i32s(&self.lengths, device));
        pages.starts = self.starts.as_ref().map(|starts| i32s(starts, device));
        pages
    }

    /// Each head's output and log-sum-exp.
    fn want_with(
        &self,
        options: AttentionOptions,
        weights: Format,
    ) -> (Vec<Vec<Expected>>, Vec<Expected>) {
        let KvCacheConfig { kv_heads, head_size, .. } = self.cache.config();
        let (heads, scale) =
            (self.queries.dims()[1], options.scale.unwrap_or(1.0 / (head_size as f32).sqrt()));
        let head = |(row, query): (usize, &Vec<f32>)| {
            let kv_head = row % heads / (heads / kv_heads);
            let held =
                |slot: usize| self.held.each_ref().map(|held| &held[slot * kv_heads + kv_head][..]);
            let mut seen = self.seen(row / heads, options.window);
            if options.prefix_only {
                seen.truncate(seen.len().saturating_sub(self.place(row / heads) + 1));
            }
            let tokens: Vec<_> = seen.into_iter().map(held).collect();
            let sink = self.sinks.as_ref().map_or(-INF, |sinks| sinks[row % heads]);
            let (mut output, log) = attend(
                query,
                &tokens,
                Scoring { scale, soft_cap: options.soft_cap, sink, weights },
            );
            output.truncate(self.held[1][0].len());
            (output, log)
        };
        read(self.queries.clone()).iter().enumerate().map(head).unzip()
    }

    pub fn want(&self, options: AttentionOptions) -> Vec<Vec<Expected>> {
        self.want_with(options, self.weights(options.plan)).0
    }

    /// With sinks it also checks the log-sum-exp.
    #[track_caller]
    pub fn check(&mut self, options: AttentionOptions, plans: &[Plan]) {
        let (pages, queries) = (self.pages(), self.queries.clone());
        let plans = Vec::from_iter(plans.iter().map(|&plan| (plan, self.weights(plan))));
        for plans in plans.chunk_by(|left, right| left.1 == right.1) {
            let (want, logs) = self.want_with(options, plans[0].1);
            for &(plan, _) in plans {
                let (context, options) = (
                    format!("{:?} {options:?}, {plan}", self.cache.config()),
                    options.with_plan(plan),
                );
                let got = match &self.sinks {
                    None => self.cache.attend(queries.clone(), &pages, options),
                    Some(sinks) => {
                        let sinks = f32s(&[sinks], &queries.device()).squeeze_dim(0);
                        let got =
                            self.cache.attend_with(queries.clone(), Some(sinks), &pages, options);
                        assert_rows(
                            got.log_sum_exp,
                            logs.chunks(queries.dims()[1]).map(<[_]>::to_vec),
                            &context,
                        );
                        got.output
                    }
                };
                assert_rows(got, want.clone(), &context);
            }
        }
    }

    /// All that there are for its kind of queries.
    pub fn plans(&self) -> Vec<Plan> {
        let device = &self.queries.device();
        match self.starts {
            Some(_) => Plan::for_prefill(self.queries.dims()[0], &self.cache.config(), device),
            None => Plan::for_attention(device),
        }
    }

    fn check_every_plan(&mut self, options: AttentionOptions) {
        self.check(options, &self.plans());
    }
}
