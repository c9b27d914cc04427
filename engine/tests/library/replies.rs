//! Thinking and events.

use super::*;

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
