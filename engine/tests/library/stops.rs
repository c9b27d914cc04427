//! Stop strings.

use std::sync::LazyLock;

use castiron::{Constraint, ConstraintError, Prompt};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;

/// Makes the model write these tokens.
struct Script(std::vec::IntoIter<u32>);

impl Constraint for Script {
    fn allow(&mut self, _: Option<u32>, mask: &mut [u32]) -> Result<(), ConstraintError> {
        let token = self.0.next().unwrap_or(0);
        mask[token as usize / 32] = 1 << (token % 32);
        Ok(())
    }
}

/// Few pieces, so that stops often occur and nearly occur. Some are one token, and some a token for each byte.
fn pieces(most: usize) -> impl Strategy<Value = Vec<&'static str>> {
    vec(select(&["t", "h", "e", " ", "he", " the", "é", "è", "🔥"][..]), 1..=most)
}

/// What may be streamed of a text that goes on, and whether it has met a stop.
fn certain<'a>(text: &'a str, stops: &[String]) -> (&'a str, bool) {
    let places = || (0..=text.len()).filter(|&at| text.is_char_boundary(at));
    let stopped = places().find_map(|end| stops.iter().filter_map(|stop| text[..end].strip_suffix(stop)).min());
    let held = places().find(|&at| stops.iter().any(|stop| stop.starts_with(&text[at..]))).unwrap_or(text.len());
    (stopped.unwrap_or(&text[..held]), stopped.is_some())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn text_streams_as_soon_as_it_is_certain_and_ends_before_the_first_stop(
        text in pieces(24),
        stops in vec(pieces(3), 0..4),
        max_tokens in 1..60usize,
    ) {
        static MODEL: LazyLock<Model> = LazyLock::new(|| load(DeviceChoice::Cpu, Options::default()));
        let (tokenizer, stop) = (MODEL.tokenizer(), Vec::from_iter(stops.iter().map(|pieces| pieces.concat())));
        // The limit may cut a character in two.
        let tokens = Vec::from_iter(text.iter().flat_map(|piece| tokenizer.encode(piece).unwrap()).take(max_tokens));
        let prompt = Prompt::from(vec![1]).constrained(Script(tokens.clone().into_iter()));
        let mut reply = MODEL.reply(prompt, &Settings { stop: stop.clone(), ..sampled(0, tokens.len()) }).unwrap();
        let whole_characters = |count: usize| tokenizer.decode(&tokens[..count]).trim_end_matches('\u{fffd}').to_owned();

        let mut streamed = String::new();
        while let Some(piece) = reply.next() {
            let count = reply.choices().len();
            if count < tokens.len() {
                let before = whole_characters(count - 1);
                prop_assert_eq!(certain(&before, &stop), (&*streamed, false));
            }
            streamed += &piece.unwrap();
        }
        let whole = tokenizer.decode(&tokens);
        let expected = match certain(&whole, &stop) {
            (before, true) => (before, Finish::Stop),
            _ => (&*whole, Finish::Length),
        };
        prop_assert_eq!((&*streamed, reply.finish().unwrap()), expected);
    }
}

#[test]
fn stops_that_cannot_apply_are_refused() {
    let (model, stop) = (load(DeviceChoice::Cpu, Options::default()), |stop| Settings { stop, ..Settings::default() });
    for stops in [vec![String::new()], vec!["a".repeat(1025)], vec!["a".into(); 65]] {
        assert!(matches!(model.complete("the", &stop(stops)), Err(Error::Option(_))));
    }
    assert!(matches!(model.generate(&[1], &stop(vec!["a".into()])), Err(Error::Option(_))));
}

#[test]
fn a_reply_that_no_one_reads_ends_at_its_stop() {
    let model = load(DeviceChoice::Cpu, Options { max_sequences: 1, ..Options::default() });
    let letter = model.tokenizer().encode("t").unwrap()[0];
    let settings = Settings { logit_bias: [(letter, 100.0)].into(), speculate: false, ..Settings::greedy(100) };
    let mut unread = model.reply(vec![1], &Settings { stop: vec!["ttt".into()], ..settings }).unwrap();
    // The prefix cache shows how far it went.
    let mut next = model.generate(&[&[1], &[letter; 99][..]].concat(), &Settings::greedy(1)).unwrap();
    next.next().unwrap().unwrap();
    assert_eq!(next.reused_tokens(), 4);
    assert_eq!((unread.text().unwrap().as_str(), unread.finish()), ("", Some(Finish::Stop)));
}
