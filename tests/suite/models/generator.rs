//! Continuous batching.

use super::*;
use burn_fused_ops::Request;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; jobs_wait_for_rows_and_pages, jobs_end_in_every_way);
}

fn generator(options: GeneratorOptions, end_tokens: Vec<u32>, device: &Device) -> Generator {
    let mut model = load(folder("qwen2"), in_f32().with_context(46), device).unwrap();
    model.generation.end_tokens = end_tokens;
    Generator::with_options(model, &options, |_| {}).unwrap()
}

/// A job's tokens, and how it ended.
type Answer = (Vec<u32>, Option<Finish>);

/// Each job's answer, and the most that drew in one step.
fn drain(generator: &mut Generator, jobs: usize) -> (Vec<Answer>, usize) {
    let (mut answers, mut most) = (vec![(Vec::new(), None); jobs], 0);
    for _ in 0..500 {
        let events = generator.step().unwrap();
        most = most.max(events.len());
        for event in events {
            assert_eq!(std::mem::replace(&mut answers[event.job].1, event.finish), None);
            answers[event.job].0.extend(event.token);
        }
    }
    assert!(generator.is_idle());
    (answers, most)
}

/// Each job goes on from its own point of one greedy text, so they share prefixes too.
fn jobs_wait_for_rows_and_pages(device: &Device) {
    let (text, spans) = (
        Expectations::of("qwen2").text(),
        [21..30, 30..45, 22..24, 21..32, 40..44, 25..33, 33..36],
    );
    for (cache_tokens, most) in [(48, 1), (144, 3)] {
        let mut generator =
            generator(untuned().with_rows(3).with_cache_tokens(cache_tokens), Vec::new(), device);
        for span in &spans {
            generator.submit(Job::new(text[..span.start].to_vec(), span.len())).unwrap();
        }
        let want = spans.clone().map(|span| (text[span].to_vec(), Some(Finish::Length)));
        assert_eq!(drain(&mut generator, spans.len()), (want.into(), most));
    }
}

fn jobs_end_in_every_way(device: &Device) {
    let (want, job) = (Expectations::of("qwen2"), |len: usize| Job::new(vec![1; len], 9));
    let end = (2..24).find(|&at| !want.answer[..at].contains(&want.answer[at])).unwrap();
    let mut ending = generator(untuned(), vec![want.answer[end]], device);
    ending.submit(Job::new(want.prompt.clone(), 99)).unwrap();
    assert_eq!(ending.generate(&want.prompt, 1).unwrap(), want.answer[..1]);
    assert_eq!(drain(&mut ending, 1).0, [(want.answer[..end].to_vec(), Some(Finish::End))]);

    let mut generator = generator(untuned(), Vec::new(), device);
    for (job, cause) in [
        (job(0), "no tokens"),
        (job(46), "fill the context of 46"),
        (job(47), "a context of 46"),
        (Job::new(vec![67], 1), "the token 67"),
        (job(1).with_request(Request::default().with_top_p(-1.0)), "invalid top_p"),
    ] {
        assert_refused(generator.submit(job), cause);
    }
    let jobs = [job(2), job(3), Job::new(vec![1], 0), job(44)];
    let [running, waiting, ..] = jobs.map(|job| generator.submit(job).unwrap());
    assert_eq!(
        generator.step().unwrap().iter().map(|event| event.job).collect::<Vec<_>>(),
        [2, running]
    );
    [running, waiting].into_iter().for_each(|job| generator.cancel(job));
    let lengths =
        drain(&mut generator, 4).0.into_iter().map(|(answer, finish)| (answer.len(), finish));
    assert!(lengths.eq([(0, None), (0, None), (0, None), (2, Some(Finish::Length))]));
}
