//! A generator with a drafter.

use super::*;
use burn_fused_ops::Request;

pub fn register(suite: &mut Suite) {
    for name in MODELS {
        let test = move |device: &Device| lookup_changes_no_text(name, device);
        suite.add(
            format!("models::speculation::lookup_changes_no_text::{name}"),
            Needs::Nothing,
            test,
        );
    }
    tests!(suite, Needs::Nothing; a_draft_model_changes_no_text, a_draft_model_must_match);
}

/// Each job's events, and the steps that all took.
fn answers(model: &Model, options: GeneratorOptions, jobs: &[Job]) -> (Vec<Vec<Event>>, usize) {
    let mut generator = Generator::with_options(model.clone(), &options, |_| {}).unwrap();
    for job in jobs {
        generator.submit(job.clone()).unwrap();
    }
    let (mut events, mut steps) = (vec![Vec::new(); jobs.len()], 0);
    while !generator.is_idle() {
        generator.step().unwrap().into_iter().for_each(|event| events[event.job].push(event));
        steps += 1;
        assert!(steps < 500);
    }
    (events, steps)
}

/// A random model seldom repeats itself, so a negative penalty makes it.
fn lookup_changes_no_text(name: &str, device: &Device) {
    let model = load(folder(name), in_f32(), device).unwrap();
    let request = Request::default().with_seed(3).with_top_k(20).with_frequency_penalty(-1.5);
    let jobs = [Job::new(Expectations::of(name).prompt, 24).with_request(request)];
    let (want, plain_steps) = answers(&model, untuned(), &jobs);
    let (got, steps) = answers(&model, untuned().with_drafter(Drafter::Lookup), &jobs);
    assert_eq!(got, want);
    assert!(steps < plain_steps, "no draft was accepted");
}

/// The drafter is the model with a longer window, so it is often right. Pages are scarce, and jobs end
/// within chains.
fn a_draft_model_changes_no_text(device: &Device) {
    let (text, options) = (Expectations::of("qwen2").text(), in_f32().with_context(46));
    let mut model = load(folder("qwen2"), options, device).unwrap();
    let other = edited("qwen2", |config| config["sliding_window"] = json!(17));
    let drafter = Drafter::Model(Box::new(load(other.path(), options, device).unwrap()));
    model.generation.end_tokens = vec![text[38]];
    let jobs = [(21, 9), (30, 99), (3, 14), (40, 99), (10, 7)]
        .map(|(len, most)| Job::new(text[..len].to_vec(), most));
    for cache_tokens in [48, 144] {
        let options = untuned().with_rows(2).with_cache_tokens(cache_tokens);
        let (want, plain_steps) = answers(&model, options.clone(), &jobs);
        let (got, steps) = answers(&model, options.with_drafter(drafter.clone()), &jobs);
        assert_eq!(got, want);
        assert!(steps < plain_steps && want[1].last().unwrap().finish == Some(Finish::End));
    }
}

fn a_draft_model_must_match(device: &Device) {
    let model = load(folder("qwen2"), in_f32().with_context(40), device).unwrap();
    let mut config = model.config.clone();
    config.vocab += 1;
    let wider = Model::init(config, &in_f32(), device).unwrap();
    let shorter = load(folder("qwen2"), in_f32().with_context(30), device).unwrap();
    for (drafter, words) in
        [(wider, "a vocabulary of 68, and the model one of 67"), (shorter, "a context of 30")]
    {
        let options = untuned().with_drafter(Drafter::Model(Box::new(drafter)));
        assert_refused(Generator::with_options(model.clone(), &options, |_| {}), words);
    }
}
