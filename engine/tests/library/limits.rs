//! Memory that is short, prompts that are long, and caches that round.

use castiron::{
    CacheType,
    graph::{self, Backend, Input, Limits, Span, Step, reference::Reference},
};

use super::*;

pub fn a_long_prompt_can_be_cancelled_and_the_model_goes_on(device: DeviceChoice) {
    let model =
        load(device, Options { context: Some(32_768), max_sequences: 1, batch: Some(64), ..Options::default() });
    let expected = generate(&model, &prompt(1, 9), &sampled(1, 5));
    let mut running = model.generate(&prompt(2, 30_000), &sampled(2, 2000)).unwrap();
    let mut waiting = model.generate(&prompt(3, 30_000), &sampled(3, 1)).unwrap();
    let cancellers = [waiting.canceller(), running.canceller()];
    thread::spawn(move || cancellers.iter().for_each(castiron::Canceller::cancel));
    running.by_ref().for_each(drop);
    assert!(waiting.next().is_none());
    assert_eq!([running.finish(), waiting.finish()], [Some(Finish::Cancelled); 2]);
    drop(model.generate(&prompt(4, 30_000), &Settings::default()));
    assert_eq!(generate(&model, &prompt(1, 9), &sampled(1, 5)), expected);
}

pub fn a_load_that_cannot_fit_gives_the_bytes_needed_and_free(device: DeviceChoice) {
    let options = Options { device, context: Some(i32::MAX as usize - 100), max_sequences: 1, ..Options::default() };
    let error = Model::load(fixture("llama/model.gguf"), &options).unwrap_err();
    assert!(matches!(error, Error::Backend(graph::Error::OutOfMemory { needed, free }) if needed > free), "{error}");
}

#[test]
fn requests_wait_for_a_full_cache_and_none_fails() {
    let options = Options { device: DeviceChoice::Cpu, context: Some(128), ..Options::default() };
    let one = castiron::inspect(fixture("llama/model.gguf"), &options, |_| ()).unwrap().memory.cache;
    let model = load(DeviceChoice::Cpu, Options { cache_bytes: Some(one), ..options });
    assert_eq!(model.limits().pages, 2);
    let settings = Settings { reuse_prefix: true, ..sampled(0, 100) };
    let requests: Vec<_> = (0..6).map(|seed| model.generate(&prompt(seed, 28), &settings).unwrap()).collect();
    requests.into_iter().rev().for_each(|tokens| assert_eq!(tokens.map(Result::unwrap).count(), 100));
}

/// One large channel takes the whole range of its block of an 8-bit cache, so that type is never the default.
#[test]
fn the_default_cache_withstands_a_key_bias_of_500() {
    let folder = copy_of("llama-spm/hf", |name, bytes| {
        if name.ends_with("k_proj.bias") {
            // In bf16, on the channel that RoPE turns slowest.
            let last = bytes.len() - 2;
            bytes[last..].copy_from_slice(&500f32.to_le_bytes()[2..]);
        }
    });
    let tokens = prompt(1, 60);
    let divergence = |cache_type| {
        let model =
            Model::load(folder.path(), &Options { device: DeviceChoice::Cpu, cache_type, ..Options::default() })
                .unwrap();
        let step = Step { spans: vec![Span::new(Input::Tokens(tokens.clone()), 0, vec![0], 60)], ..Step::default() };
        let exact =
            Reference.compile(model.graph(), &Limits::for_rows(60), &|_, _| ()).unwrap().run(&step).unwrap().values;
        let (found, width) = (model.sequence(60).logits(&tokens, 60).unwrap(), model.info().vocabulary_size);
        let rows = exact.chunks(width).zip(found.chunks(width));
        let pairs = rows
            .flat_map(|rows| (0..width as u32).map(move |id| [rows.0, rows.1].map(|row| Choice::new(row, id).logprob)));
        pairs.map(|[exact, found]| exact.exp() * (exact - found)).sum::<f32>() / 60.0
    };
    let (default, eight_bit) = (divergence(CacheType::default()), divergence(CacheType::Q8_0));
    assert!(default < 4e-3 && eight_bit > 10.0 * default, "{default} and {eight_bit}");
}

#[cfg(feature = "stream")]
#[test]
fn a_stream_needs_no_runtime() {
    use std::{pin::Pin, sync::Arc, task};

    struct Unpark(thread::Thread);
    impl task::Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (model, waker) = (load(DeviceChoice::Cpu, Options::default()), Arc::new(Unpark(thread::current())).into());
    let (mut stream, mut text) = (model.complete("the", &sampled(0, 50)).unwrap().into_stream(), String::new());
    loop {
        match futures_core::Stream::poll_next(Pin::new(&mut stream), &mut task::Context::from_waker(&waker)) {
            task::Poll::Ready(Some(piece)) => text += &piece.unwrap(),
            task::Poll::Ready(None) => break,
            task::Poll::Pending => thread::park(),
        }
    }
    assert_eq!(text, model.complete("the", &sampled(0, 50)).unwrap().text().unwrap());
    assert_eq!(stream.finish(), Some(Finish::Length));
}
