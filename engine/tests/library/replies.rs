//! Stop strings, thinking and events.

use super::*;

#[test]
fn a_stop_that_spans_tokens_ends_the_text_before_it() {
    let model = load(DeviceChoice::Cpu, Options::default());
    let letters = (0..315).filter(|&token| !model.tokenizer().token_bytes(token).is_ascii());
    let settings = Settings {
        logit_bias: letters.map(|token| (token, -100.0)).collect(),
        ignore_end: true,
        ..Settings::greedy(40)
    };
    let pieces: Vec<String> = model.complete("the", &settings).unwrap().map(Result::unwrap).collect();
    let whole = pieces.concat();
    let seams = pieces.windows(2).map(|pair| format!("{}{}", &pair[0][pair[0].len() - 1..], &pair[1][..1]));
    for stop in seams {
        let mut reply = model.complete("the", &Settings { stop: vec![stop.clone()], ..settings.clone() }).unwrap();
        assert_eq!(reply.text().unwrap(), whole[..whole.find(&stop).unwrap()]);
        assert_eq!(reply.finish(), Some(Finish::Stop));
    }
    // What only began like a stop is given in the end.
    let mut reply = model.complete("the", &Settings { stop: vec![format!("{whole}!")], ..settings }).unwrap();
    assert_eq!((reply.text().unwrap(), reply.finish()), (whole, Some(Finish::Length)));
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
fn a_conversation_keeps_thinking_apart_from_the_answer() {
    let model = edited(DeviceChoice::Cpu, "hot</think>iron", "</think>", "<think>\n");
    let settings = Settings { logit_bias: [(SPARE, 100.0)].into(), ..Settings::greedy(1) };
    let mut chat = model.conversation();
    let events: Vec<_> = chat.say("a", &settings).unwrap().events().map(Result::unwrap).collect();
    assert_eq!(events, [Event::Thinking("hot".into()), Event::Text("iron".into())]);
    assert_eq!(chat.messages()[1], Message::assistant("iron").with_reasoning("hot"));

    let mut reply = chat.say("b", &settings).unwrap();
    assert_eq!((reply.text().unwrap().as_str(), reply.thinking()), ("iron", "hot"));
    assert_eq!(model.complete("<think>", &settings).unwrap().text().unwrap(), "hot</think>iron");
}

#[cfg(feature = "stream")]
#[test]
fn events_come_as_a_stream_too() {
    use std::{pin::Pin, task};

    let model = edited(DeviceChoice::Cpu, "hot</think>iron", "</think>", "<think>\n");
    let settings = Settings { logit_bias: [(SPARE, 100.0)].into(), stop: vec!["on".into()], ..Settings::greedy(9) };
    let (mut stream, mut events) =
        (model.chat(&[Message::user("a")], &settings).unwrap().events().into_stream(), Vec::new());
    loop {
        match futures_core::Stream::poll_next(
            Pin::new(&mut stream),
            &mut task::Context::from_waker(task::Waker::noop()),
        ) {
            task::Poll::Ready(Some(event)) => events.push(event.unwrap()),
            task::Poll::Ready(None) => break,
            task::Poll::Pending => thread::yield_now(),
        }
    }
    assert_eq!(events, [Event::Thinking("hot".into()), Event::Text("ir".into())]);
    assert_eq!((stream.finish(), stream.choices().len()), (Some(Finish::Stop), 1));
}
