//! Which tokens a row keeps, found by selection in O(V).

use std::cmp::Reverse;

#[derive(Debug, Clone, Copy)]
pub struct Truncation {
    pub temperature: f32,
    pub min_p: f32,
    /// 0 is off.
    pub top_k: usize,
    pub top_p: f32,
}

impl Truncation {
    /// The plain softmax.
    pub const NONE: Self = Self { temperature: 1.0, min_p: 0.0, top_k: 0, top_p: 1.0 };
}

/// A token's place in the ranking. The best sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(Reverse<i32>, u32);

impl Rank {
    fn new(token: u32, logit: f32) -> Self {
        let magnitude = logit.abs().to_bits() as i32;
        Self(Reverse(if logit < 0.0 { -magnitude } else { magnitude }), token)
    }
}

/// The tokens that a row keeps, and their distribution.
#[derive(Debug, Clone, Copy)]
pub struct Kept {
    last: Rank,
    max: f32,
    temperature: f32,
    /// The kept tokens' total weight.
    mass: f64,
}

impl Kept {
    /// `None` for a dead row: one with NaN, or with no token.
    pub fn find(row: &[f32], truncation: Truncation) -> Option<Self> {
        let Truncation { temperature, min_p, top_k, top_p } = truncation;
        let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if max == f32::NEG_INFINITY || row.iter().any(|logit| logit.is_nan()) {
            return None;
        }
        let mut kept = Self { last: Rank::new(u32::MAX, f32::MIN), max, temperature, mass: 1.0 };
        if temperature == 0.0 {
            kept.last = ranks(row).min()?;
            return Some(kept);
        }

        let least_exponent = f64::from(min_p).ln();
        let likely = |rank: &Rank| kept.exponent(row[rank.1 as usize]) >= least_exponent;
        let mut contenders: Vec<Rank> =
            ranks(row).filter(|rank| *rank <= kept.last).filter(likely).collect();
        keep_best(&mut contenders, top_k);
        let mut weighted: Vec<(Rank, f64)> =
            contenders.into_iter().map(|rank| (rank, kept.weight(row[rank.1 as usize]))).collect();
        if top_p < 1.0 {
            keep_nucleus(&mut weighted, top_p);
        }
        kept.last = weighted.iter().map(|&(rank, _)| rank).max()?;
        kept.mass = total(&weighted);
        Some(kept)
    }

    pub fn holds(&self, token: u32, logit: f32) -> bool {
        Rank::new(token, logit) <= self.last
    }

    /// A token's log-probability: finite if it is kept, else -inf.
    pub fn logprob(&self, token: u32, logit: f32) -> f32 {
        if !self.holds(token, logit) {
            return f32::NEG_INFINITY;
        }
        ((self.exponent(logit) - self.mass.ln()) as f32).max(f32::MIN)
    }

    /// Rewrites the row as probabilities, or as their logarithms.
    pub fn write_shares(&self, row: &mut [f32], log: bool) {
        for (token, logit) in (0..).zip(row) {
            *logit = match (log, self.holds(token, *logit)) {
                (true, _) => self.logprob(token, *logit),
                (false, true) => (self.weight(*logit) / self.mass) as f32,
                (false, false) => 0.0,
            };
        }
    }

    /// The token at a uniform point of the kept mass, in order of id.
    pub fn draw(&self, row: &[f32], random: u64) -> u32 {
        let point = uniform(random) * self.mass;
        let (mut before, mut drawn) = (0.0, 0);
        for (token, &logit) in (0..).zip(row).filter(|&(token, &logit)| self.holds(token, logit)) {
            if before > point {
                break;
            }
            let weight = self.weight(logit);
            if weight > 0.0 {
                drawn = token;
            }
            before += weight;
        }
        drawn
    }

    /// The best `count` kept tokens, best first.
    pub fn best(&self, row: &[f32], count: usize) -> Vec<u32> {
        let mut best: Vec<Rank> =
            ranks(row).filter(|rank| count > 0 && *rank <= self.last).collect();
        keep_best(&mut best, count);
        best.sort_unstable();
        best.into_iter().map(|rank| rank.1).collect()
    }

    fn exponent(&self, logit: f32) -> f64 {
        if logit == self.max {
            return 0.0;
        }
        (f64::from(logit) - f64::from(self.max)) / f64::from(self.temperature)
    }

    fn weight(&self, logit: f32) -> f64 {
        (self.exponent(logit) as f32).exp().into()
    }
}

/// From 0, and below 1.
pub fn uniform(random: u64) -> f64 {
    (random >> 11) as f64 / (1u64 << 53) as f64
}

fn ranks(row: &[f32]) -> impl Iterator<Item = Rank> {
    (0..).zip(row).map(|(token, &logit)| Rank::new(token, logit))
}

/// 0 keeps all.
fn keep_best(ranks: &mut Vec<Rank>, count: usize) {
    if (1..ranks.len()).contains(&count) {
        ranks.select_nth_unstable(count);
        ranks.truncate(count);
    }
}

/// Halves the undecided tokens about their median until only the last of the nucleus is left.
fn keep_nucleus(weighted: &mut Vec<(Rank, f64)>, top_p: f32) {
    let goal = f64::from(top_p) * total(weighted);
    let (mut start, mut end, mut before) = (0, weighted.len(), 0.0);
    while end - start > 1 {
        let half = (end - start) / 2;
        let (better, ..) = weighted[start..end].select_nth_unstable_by_key(half, |&(rank, _)| rank);
        let through = before + total(better);
        if through >= goal {
            end = start + half;
        } else {
            (start, before) = (start + half, through);
        }
    }
    weighted.truncate(end);
}

fn total(weighted: &[(Rank, f64)]) -> f64 {
    weighted.iter().map(|&(_, weight)| weight).sum()
}
