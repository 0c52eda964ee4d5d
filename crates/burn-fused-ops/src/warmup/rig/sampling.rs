use super::{Parts, Trial, Written, unwritten_ints};
use crate::{
    plan::{Key, Kind},
    *,
};
use burn::tensor::{DType, Device, Tensor, TensorData};

/// Top-p alone, since that reaches every launch: it ranks a peaked row, and searches a flat one.
const TOP_P: f32 = 0.95;

pub fn sampler(
    mut config: SamplerConfig,
    workload: &Workload,
    device: &Device,
) -> Result<Parts, Error> {
    let is_tuned = !config.on_host && config.plan == Plan::default();
    let key = is_tuned.then(|| config.key(workload.logits_dtype));
    config.slots = workload.max_batch.next_power_of_two();
    let request = Request::default().with_top_p(if config.truncation { TOP_P } else { 1.0 });
    let mut sampler = Sampler::serving(config, &request, device)?;

    // Each bit of a form is one of these.
    let wanted = [workload.slot_maps, workload.grammars, workload.distributions];
    let forms: Vec<[bool; 3]> = (0..8)
        .map(|bits: usize| [0, 1, 2].map(|bit| bits >> bit & 1 == 1))
        .filter(|form| {
            !config.on_host && form.iter().zip(wanted).all(|(&on, wanted)| wanted || !on)
        })
        .collect();
    let count = forms.len();
    let call = move |Trial { input, form, plan, .. }: Trial| {
        let ([has_map, has_grammar, describes], [rows, vocab]) = (forms[form], input.dims());
        // Rows that draw must not share a slot, so these are all padding.
        let slots = has_map.then(|| from_host::ints(vec![-1; rows], [rows], &input.device()));
        let grammar = has_grammar.then(|| unwritten_ints([rows, vocab.div_ceil(32)], &input));
        let batch = Batch { logits: input, slots, grammar };
        if describes {
            sampler.log_probabilities(batch.clone());
            return Written::floats(sampler.probabilities(batch).values);
        }
        Written::ints(sampler.sample_by(batch, if is_tuned { plan } else { config.plan }).tokens)
    };
    Ok(Parts { key, width: config.vocab, forms: count, call: Box::new(call) })
}

pub fn mask(vocab: usize, workload: &Workload, device: &Device) -> Result<Parts, Error> {
    let key = Key::new(Kind::Selection, &[vocab], workload.logits_dtype);
    Plan::default().resolve(key, 1, device).map_err(Error::device)?;
    let options = MaskOptions::default().with_top_p(TopP::new(&[TOP_P], device)?);
    let call = move |Trial { input, plan, .. }: Trial| {
        Written::floats(top_k_top_p(input, &options.clone().with_plan(plan)))
    };
    Ok(Parts { key: Some(key), width: vocab, forms: 1, call: Box::new(call) })
}

pub fn softmax(
    vocab: usize,
    f32_output: bool,
    workload: &Workload,
    device: &Device,
) -> Result<Parts, Error> {
    let key = Key::new(Kind::Softmax, &[vocab], workload.logits_dtype);
    let temperature = Temperature::new(&[1.0], device)?;
    let options = SoftmaxOptions::default().with_f32_output(f32_output);
    let call = move |Trial { input, plan, .. }: Trial| {
        Written::floats(softmax_with(input, &temperature, options.with_plan(plan)))
    };
    Ok(Parts { key: Some(key), width: vocab, forms: 1, call: Box::new(call) })
}

/// Logits to time a selection on, whose work depends on them.
pub struct Logits(Tensor<2>);

impl Logits {
    /// One batch in this many is flat. A flat row in every batch would set the pace of them all.
    pub const TURNS: usize = 8;
    /// The last of them is flat, and the others have the few peaks of a trained model.
    const ROWS: usize = 8;
    const PEAKS: usize = 16;

    pub fn new(vocab: usize, dtype: DType, device: &Device) -> Self {
        let mut values: Vec<f32> = (0..Self::ROWS * vocab).map(bell).collect();
        for row in values.chunks_mut(vocab).take(Self::ROWS - 1) {
            row.iter_mut().step_by(vocab.div_ceil(Self::PEAKS)).for_each(|peak| *peak += 16.0);
        }
        let values = TensorData::new(values, [Self::ROWS, vocab]).convert_dtype(dtype);
        Self(Tensor::from_data(values, (device, dtype)))
    }

    /// The `index`th batch of `rows`.
    pub fn peaked(&self, rows: usize, index: usize) -> Tensor<2> {
        self.pick((index * rows..).take(rows).map(|row| (row % (Self::ROWS - 1)) as i32).collect())
    }

    pub fn flat(&self, rows: usize) -> Tensor<2> {
        self.pick(vec![Self::ROWS as i32 - 1; rows])
    }

    fn pick(&self, picks: Vec<i32>) -> Tensor<2> {
        let rows = picks.len();
        self.0.clone().select(0, from_host::ints(picks, [rows], &self.0.device()))
    }
}

/// Near Normal(0, 2): the sum of a hash's bytes. Burn's generator would move the application's seed.
fn bell(index: usize) -> f32 {
    let mix = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bytes = mix(mix(index as u64 + 1)).to_le_bytes();
    (bytes.into_iter().map(f32::from).sum::<f32>() - 1020.0) / 104.5
}
