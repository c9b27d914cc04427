//! Memory that is short, prompts that are long, and caches that round.

use castiron::{
    CacheType,
    graph::{self, Backend, Input, Limits, Span, Step, reference::Reference},
};

use super::*;

on_each_device!(
    a_long_prompt_can_be_cancelled_and_the_model_goes_on,
    a_load_that_cannot_fit_gives_the_bytes_needed_and_free,
    nothing_is_cut_silently_at_the_end_of_the_context,
    requests_wait_for_a_full_cache_and_none_fails,
    the_default_cache_withstands_a_key_bias_of_500,
);

fn a_long_prompt_can_be_cancelled_and_the_model_goes_on(device: DeviceChoice) {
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

fn a_load_that_cannot_fit_gives_the_bytes_needed_and_free(device: DeviceChoice) {
    let options = Options { device, context: Some(i32::MAX as usize - 100), max_sequences: 1, ..Options::default() };
    let error = Model::load(fixture("llama/model.gguf"), &options).unwrap_err();
    assert!(matches!(error, Error::Backend(graph::Error::OutOfMemory { needed, free }) if needed > free), "{error}");
}

fn nothing_is_cut_silently_at_the_end_of_the_context(device: DeviceChoice) {
    let model = load(device, Options { context: Some(70), ..Options::default() });
    for (len, asked, made, finish) in [
        (60, 0, 0, Finish::Length),
        (60, 10, 10, Finish::Length),
        (60, 11, 10, Finish::Context),
        (69, usize::MAX, 1, Finish::Context),
        (70, 5, 0, Finish::Context),
    ] {
        let mut tokens = model.generate(&prompt(0, len), &sampled(0, asked)).unwrap();
        assert_eq!((tokens.by_ref().map(Result::unwrap).count(), tokens.finish()), (made, Some(finish)));
    }
    let error = model.generate(&prompt(0, 71), &sampled(0, 1)).unwrap_err();
    assert!(matches!(error, Error::PromptTooLong { tokens: 71, context: 70 }));
}

fn requests_wait_for_a_full_cache_and_none_fails(device: DeviceChoice) {
    let options = Options { device, context: Some(128), ..Options::default() };
    let one = castiron::inspect(fixture("llama/model.gguf"), &options, |_| ()).unwrap().memory.cache;
    let model = load(device, Options { cache_bytes: Some(one), ..options });
    assert_eq!(model.limits().pages, 2);
    let settings = Settings { reuse_prefix: true, ..sampled(0, 100) };
    let requests: Vec<_> = (0..6).map(|seed| model.generate(&prompt(seed, 28), &settings).unwrap()).collect();
    requests.into_iter().rev().for_each(|tokens| assert_eq!(tokens.map(Result::unwrap).count(), 100));
}

/// One large channel takes the whole range of its block of an 8-bit cache, so that type is never the default.
fn the_default_cache_withstands_a_key_bias_of_500(device: DeviceChoice) {
    let folder = copy_of("llama-spm/hf", |name, bytes| {
        if name.ends_with("k_proj.bias") {
            // In bf16, on the channel that RoPE turns slowest.
            let last = bytes.len() - 2;
            bytes[last..].copy_from_slice(&500f32.to_le_bytes()[2..]);
        }
    });
    let tokens = prompt(1, 60);
    let divergence = |cache_type| {
        let model = Model::load(folder.path(), &Options { device, cache_type, ..Options::default() }).unwrap();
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
