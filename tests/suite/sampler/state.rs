//! Slots: histories that advance on the device, and requests that come and go.

use super::*;
use burn_fused_ops::Batch;
use rand::SeedableRng;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        a_full_history_forgets_its_oldest_token,
        a_resumed_request_draws_what_it_would_have,
        replacing_a_request_leaves_the_others_alone,
        padding_and_flagged_rows_change_nothing,
        a_sampler_moves_between_threads,
    );
    tests!(suite, Needs::ServerGpu; a_captured_step_advances_and_serves_later_requests);
}

/// Requests with every stage on, over so few tokens that they repeat.
fn busy_case(device: &Device) -> (SamplerConfig, Vec<Request>, Tensor<2>) {
    let rng = &mut StdRng::seed_from_u64(1);
    let requests = cycled(&assorted_requests(), 22)
        .into_iter()
        .map(|request| with_adjustments(request, 12, rng));
    let config = SamplerConfig::new(12, 22).with_history(8).with_bias_entries(4);
    (config, requests.collect(), f32s(&assorted_rows(22, 12, DType::F16, 1), device))
}

fn steps(sampler: &mut Sampler, logits: &Tensor<2>, count: usize) -> Vec<Vec<i32>> {
    (0..count).map(|_| read_ints(sampler.sample(logits.clone()).tokens)).collect()
}

fn a_full_history_forgets_its_oldest_token(device: &Device) {
    let (config, requests, logits) = busy_case(device);
    let (mut sampler, rows) = (sampler_with(config, &requests, device), read(logits.clone()));
    let mut histories: Vec<_> = requests
        .iter()
        .map(|request| History::default().with_prompt(request.prompt.clone()))
        .collect();
    for step in 0..40 {
        let logprobs = read(sampler.log_probabilities(logits.clone()).values);
        let tokens = read_ints(sampler.sample(logits.clone()).tokens);
        for (slot, history) in histories.iter_mut().enumerate() {
            let selection = reference(&rows[slot], &requests[slot], history, None).unwrap();
            assert_distribution(
                &logprobs[slot],
                &selection,
                &format!("step {step}, {:?}, {history:?}", requests[slot]),
            );
            assert!(selection.may_draw(tokens[slot] as u32));
            history.step += 1;
            history.output.push(tokens[slot] as u32);
            if history.prompt.len() + history.output.len() > config.history {
                if history.prompt.is_empty() { &mut history.output } else { &mut history.prompt }
                    .remove(0);
            }
        }
        assert_eq!(sampler.history(step % 22).unwrap(), histories[step % 22]);
    }
}

fn a_resumed_request_draws_what_it_would_have(device: &Device) {
    let (config, requests, logits) = busy_case(device);
    let mut sampler = sampler_with(config, &requests, device);
    for lead in [2, 9] {
        steps(&mut sampler, &logits, lead);
        let saved: Vec<History> =
            (0..config.slots).map(|slot| sampler.history(slot).unwrap()).collect();
        let want = steps(&mut sampler, &logits, 10);
        saved
            .iter()
            .enumerate()
            .for_each(|(slot, history)| sampler.set_history(slot, history).unwrap());
        assert_eq!(steps(&mut sampler, &logits, 10), want);
        requests
            .iter()
            .enumerate()
            .for_each(|(slot, request)| sampler.set_request(slot, request).unwrap());
    }
}

fn replacing_a_request_leaves_the_others_alone(device: &Device) {
    let (config, mut requests, logits) = busy_case(device);
    let undisturbed = steps(&mut sampler_with(config, &requests, device), &logits, 8);
    let mut sampler = sampler_with(config, &requests, device);
    // Not read back, so the replacement must queue behind these steps.
    (0..4).for_each(|_| drop(sampler.sample(logits.clone())));
    requests[3] = requests[4].clone();
    sampler.set_request(3, &requests[3]).unwrap();
    let fresh = steps(&mut sampler_with(config, &requests, device), &logits, 4);
    for (step, got) in steps(&mut sampler, &logits, 4).into_iter().enumerate() {
        let mut want = undisturbed[4 + step].clone();
        want[3] = fresh[step][3];
        assert_eq!(got, want);
    }
}

fn padding_and_flagged_rows_change_nothing(device: &Device) {
    let mut sampler =
        sampler_with(SamplerConfig::new(2, 3).with_history(4), &vec![Request::greedy(); 3], device);
    let rows = [[0.0, 1.0], [0.0, 1.0], [0.0, 1.0], [0.0, 1.0], [0.0, NAN], [0.0, 1.0]];
    let batch =
        Batch::from(f32s(&rows, device)).with_slots(i32s(&[-1, 2, 3, -5, 1, i32::MAX], device));
    let distribution = sampler.probabilities(batch.clone());
    let sampled = sampler.sample(batch);
    assert_eq!(read_ints(sampled.tokens), [0, 1, 0, 0, 0, 0]);
    assert_eq!(
        [read_ints(sampled.flagged), read_ints(distribution.flagged)],
        [[0, 0, 1, 1, 1, 1]; 2]
    );
    assert_eq!(
        read(distribution.values).iter().map(|row| row[1].is_nan()).collect::<Vec<_>>(),
        [true, false, true, true, true, true]
    );
    let advanced = History::default().with_step(1).with_output(vec![1]);
    assert_eq!(
        [0, 1, 2].map(|slot| sampler.history(slot).unwrap()),
        [History::default(), History::default(), advanced]
    );
}

fn a_sampler_moves_between_threads(device: &Device) {
    let (config, requests, logits) = busy_case(device);
    let want = steps(&mut sampler_with(config, &requests, device), &logits, 7).pop();
    let mut sampler = sampler_with(config, &requests, device);
    for _ in 0..3 {
        std::thread::scope(|scope| drop(scope.spawn(|| sampler.sample(logits.clone()))));
        sampler.sample(logits.clone());
    }
    assert_eq!(steps(&mut sampler, &logits, 1).pop(), want);
}

fn a_captured_step_advances_and_serves_later_requests(device: &Device) {
    let (config, requests, logits) = busy_case(device);
    let want = steps(&mut sampler_with(config, &requests, device), &logits, 12);
    let sampler = std::cell::RefCell::new(sampler_with(config, &[], device));
    let mut graph =
        burn::tensor::capture(device, || sampler.borrow_mut().sample(logits.clone()).tokens);
    assert!(graph.is_hardware());
    requests
        .iter()
        .enumerate()
        .for_each(|(slot, request)| sampler.borrow_mut().set_request(slot, request).unwrap());
    device.sync().unwrap();
    for want in want {
        // SAFETY: the logits and the sampler outlive the graph, and only this thread uses them.
        assert_eq!(read_ints(unsafe { graph.replay() }.clone()), want);
    }
}
