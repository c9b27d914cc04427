//! Requests and sequences of token ids.

use super::*;

on_each_device!(
    requests_from_many_threads_have_the_bits_of_their_solo_runs,
    a_dropped_or_unread_request_holds_up_no_other,
    a_sequence_gives_the_logits_that_generation_chooses_from,
    seeds_decide_what_is_sampled,
    nan_in_the_output_matrix_is_an_error_and_no_token,
);

fn requests_from_many_threads_have_the_bits_of_their_solo_runs(device: DeviceChoice) {
    let model = load(device, Options { batch: Some(32), context: Some(192), ..Options::default() });
    let request = |seed: usize| generate(&model, &prompt(seed, 1 + seed * 29 % 90), &sampled(seed, 40 + seed));
    let together = thread::scope(|scope| {
        let threads: Vec<_> = (0..24).map(|seed| scope.spawn(move || request(seed))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    assert_eq!(together, (0..24).map(request).collect::<Vec<_>>());
}

fn a_dropped_or_unread_request_holds_up_no_other(device: DeviceChoice) {
    let model = load(device, Options { max_sequences: 1, context: Some(128), ..Options::default() });
    let expected = generate(&model, &prompt(1, 9), &sampled(1, 20));
    let mut dropped = model.generate(&prompt(2, 70), &sampled(2, 50)).unwrap();
    dropped.next().unwrap().unwrap();
    drop(dropped);
    let unread = model.generate(&prompt(1, 9), &sampled(1, 20)).unwrap();
    assert_eq!(generate(&model, &prompt(1, 9), &sampled(1, 20)), expected);
    drop(model);
    assert_eq!(unread.map(Result::unwrap).collect::<Vec<_>>(), expected);
}

fn a_sequence_gives_the_logits_that_generation_chooses_from(device: DeviceChoice) {
    let model = load(device, Options::default());
    let (mut sequence, mut next) = (model.sequence(100), prompt(3, 60));
    let choices = generate(&model, &next, &Settings { ignore_end: true, ..Settings::greedy(10) });
    for choice in &choices {
        let logits = sequence.logits(&next, 1).unwrap();
        assert!(logits.iter().all(|&logit| logit <= logits[choice.token as usize]));
        assert!((Choice::new(&logits, choice.token).logprob - choice.logprob).abs() < 1e-4);
        next = vec![choice.token];
    }
    sequence.truncate(60);
    let again = sequence.generate(&[choices[0].token], &Settings { ignore_end: true, ..Settings::greedy(9) }).unwrap();
    assert_eq!(again.map(Result::unwrap).collect::<Vec<_>>(), choices[1..]);
    assert_eq!(sequence.len(), 60);
}

#[test]
fn handles_can_cross_threads() {
    fn shared<T: Clone + Send + Sync + 'static>(model: T) -> T {
        model
    }
    let reply = shared(load(DeviceChoice::Cpu, Options::default())).complete("the", &sampled(0, 3)).unwrap();
    let read = |mut reply: Reply| reply.text().map(|_| reply.choices().len());
    assert_eq!(thread::spawn(move || read(reply)).join().unwrap().unwrap(), 3);
}

fn seeds_decide_what_is_sampled(device: DeviceChoice) {
    let model = load(device, Options::default());
    let run = |seed| generate(&model, &[1], &Settings { seed, temperature: Some(3.0), ..sampled(0, 30) });
    assert_eq!(run(Some(1)), run(Some(1)));
    assert_ne!(run(Some(1)), run(Some(2)));
    assert_ne!(run(None), run(None));
}

#[test]
fn bad_requests_are_refused_before_they_reach_a_step() {
    let model = load(DeviceChoice::Cpu, Options::default());
    assert!(matches!(model.generate(&[], &Settings::default()), Err(Error::EmptyPrompt)));
    assert!(matches!(model.generate(&[1, 9999], &Settings::default()), Err(Error::UnknownToken { token: 9999, .. })));
    for temperature in [-1.0, f32::NAN, f32::INFINITY].map(Some) {
        assert!(matches!(
            model.generate(&[1], &Settings { temperature, ..Settings::default() }),
            Err(Error::Option(_))
        ));
    }
    assert!(matches!(model.sequence(9).logits(&[1], 2), Err(Error::Option(_))));
}

fn nan_in_the_output_matrix_is_an_error_and_no_token(device: DeviceChoice) {
    let folder = copy_of("llama-spm/hf", |name, bytes| {
        if name == "lm_head.weight" {
            bytes[..2].fill(0xff);
        }
    });
    let model = Model::load(folder.path(), &Options { device, ..Options::default() }).unwrap();
    let mut tokens = model.generate(&[1], &Settings::default()).unwrap();
    assert!(matches!(tokens.next(), Some(Err(Error::NotFinite))));
    assert!(tokens.next().is_none() && tokens.finish().is_none());
    assert!(matches!(model.sequence(1).logits(&[1], 1), Err(Error::NotFinite)));
}
