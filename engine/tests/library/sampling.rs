//! Settings and constraints.

use castiron::{Constraint, ConstraintError, Prompt};

use super::*;

on_each_device!(
    penalties_count_every_token_as_a_sampler_on_the_logits_does,
    a_mask_applies_before_a_narrow_top_p,
    a_constraint_that_fails_or_stalls_harms_only_its_own_request,
);

/// Allows the tokens that a function gives for the last one.
struct Allow<F>(F);

impl<F: FnMut(Option<u32>) -> Result<Vec<u32>, ConstraintError> + Send + 'static> Constraint for Allow<F> {
    fn allow(&mut self, last: Option<u32>, mask: &mut [u32]) -> Result<(), ConstraintError> {
        self.0(last)?.into_iter().for_each(|token| mask[token as usize / 32] |= 1 << (token % 32));
        Ok(())
    }
}

fn penalties_count_every_token_as_a_sampler_on_the_logits_does(device: DeviceChoice) {
    let (model, start) = (load(device, Options::default()), prompt(4, 20));
    let settings = Settings {
        repetition_penalty: Some(1.3),
        presence_penalty: Some(0.5),
        frequency_penalty: Some(1.5),
        logit_bias: [(5, 20.0), (6, f32::NEG_INFINITY)].into(),
        top_logprobs: 3,
        ignore_end: true,
        ..Settings::greedy(40)
    };
    let (mut tokens, mut sequence) = (model.generate(&start, &settings).unwrap(), model.sequence(60));
    let mut logits = sequence.logits(&start, 1).unwrap();
    while let Some(choice) = tokens.next().transpose().unwrap() {
        let mut order: Vec<u32> = (0..logits.len() as u32).collect();
        order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        assert_eq!(ids(tokens.top_logprobs()), order[..3]);
        assert!((tokens.top_logprobs()[2].logprob - Choice::new(&logits, order[2]).logprob).abs() < 1e-4);
        let adjusted = |token: &u32| {
            let logit = logits[*token as usize] + settings.logit_bias.get(token).unwrap_or(&0.0);
            let times = sequence.tokens()[start.len()..].iter().filter(|other| *other == token).count() as f32;
            let logit = if sequence.tokens().contains(token) { (logit / 1.3).min(logit * 1.3) } else { logit };
            logit - 0.5 * times.min(1.0) - 1.5 * times
        };
        assert_eq!(Some(choice.token), order.into_iter().max_by(|a, b| adjusted(a).total_cmp(&adjusted(b))));
        logits = sequence.logits(&[choice.token], 1).unwrap();
    }
    assert!(sequence.tokens().iter().filter(|&&token| token == 5).count() > 2);
}

fn a_mask_applies_before_a_narrow_top_p(device: DeviceChoice) {
    let model = load(device, Options::default());
    let end = model.tokenizer().end_tokens()[0];
    let count_up =
        Allow(move |last: Option<u32>| Ok(vec![last.map_or(100, |last| if last < 109 { last + 1 } else { end })]));
    let (free, settings) =
        (model.generate(&[2], &sampled(2, 50)).unwrap(), Settings { top_p: Some(0.01), ..Settings::default() });
    let mut tokens = model.generate_from(Prompt::from(vec![1, 2]).constrained(count_up), &settings).unwrap();
    assert!(tokens.by_ref().map(|choice| choice.unwrap().token).eq((100..110).chain([end])));
    assert_eq!(tokens.finish(), Some(Finish::Stop));
    assert_eq!(free.map(Result::unwrap).collect::<Vec<_>>(), generate(&model, &[2], &sampled(2, 50)));
}

fn a_constraint_that_fails_or_stalls_harms_only_its_own_request(device: DeviceChoice) {
    let model = load(device, Options { max_sequences: 2, ..Options::default() });
    let start = |then: Box<dyn Fn() -> Result<Vec<u32>, ConstraintError> + Send>| {
        let constraint = Allow(move |last: Option<u32>| last.map_or(Ok(vec![100]), |_| then()));
        model.generate_from(Prompt::from(vec![1]).constrained(constraint), &sampled(0, 2)).unwrap()
    };
    let (release, held) = std::sync::mpsc::channel::<()>();
    let stalled = start(Box::new(move || Ok(held.recv().map(|()| vec![101])?)));
    let second = |mut tokens: castiron::Tokens| tokens.nth(1).unwrap().unwrap_err().to_string();
    assert!(second(start(Box::new(|| Err("no way on".into())))).contains("no way on"));
    assert!(second(start(Box::new(|| Ok(Vec::new())))).contains("allows no token"));
    assert!(second(start(Box::new(|| panic!("on purpose")))).contains("stopped"));
    assert_eq!(generate(&model, &[1], &sampled(0, 20)).len(), 20);
    release.send(()).unwrap();
    assert!(stalled.map(|choice| choice.unwrap().token).eq([100, 101]));
}

#[test]
fn a_models_own_sampling_is_the_default() {
    let folder = copy_of("llama/hf", |_, _| ());
    fs::write(folder.path().join("generation_config.json"), r#"{"do_sample": true, "temperature": 9.0, "top_k": 2}"#)
        .unwrap();
    let model = Model::load(folder.path(), &Options { device: DeviceChoice::Cpu, ..Options::default() }).unwrap();
    let ranks = |top_k| {
        let settings = Settings { temperature: None, top_k, top_logprobs: 2, ..sampled(1, 60) };
        let mut reply = model.reply(vec![1], &settings).unwrap();
        reply.text().unwrap();
        let places = reply.choices().iter().zip(reply.top_logprobs());
        let ranks = places.map(|(choice, top)| top.iter().position(|other| other.token == choice.token));
        ranks.collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(ranks(None), [Some(0), Some(1)].into());
    assert!(ranks(Some(0)).contains(&None));
}

#[test]
fn a_setting_out_of_range_is_named() {
    let (model, plain) = (load(DeviceChoice::Cpu, Options::default()), Settings::default);
    for (settings, words) in [
        (Settings { top_p: Some(1.5), ..plain() }, "top-p is 1.5"),
        (Settings { min_p: Some(-0.1), ..plain() }, "min-p"),
        (Settings { repetition_penalty: Some(0.0), ..plain() }, "repetition penalty"),
        (Settings { frequency_penalty: Some(f32::NAN), ..plain() }, "frequency penalty"),
        (Settings { logit_bias: [(1, f32::NAN)].into(), ..plain() }, "logit bias"),
        (Settings { logit_bias: [(9999, 1.0)].into(), ..plain() }, "token 9999"),
        (Settings { top_logprobs: 21, ..plain() }, "top log-probabilities"),
    ] {
        let error = model.generate(&[1], &settings).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
