//! Windows, recurrent state, experts and long RoPE, through the scheduler.

use castiron::{Conversation, Prompt};

use super::*;

on_each_device!(
    a_request_has_the_same_bits_alone_among_others_and_with_speculation,
    requests_that_outgrow_the_cache_take_turns_and_keep_their_bits,
    a_second_turn_reads_only_its_new_tokens,
    a_sequence_goes_back_past_its_window_or_state,
    conversations_keep_their_turns_and_share_a_system_prompt,
);

/// One for each kind of memory, and each way to mix experts.
const KINDS: [&str; 7] = ["qwen3", "mistral", "gemma3", "gemma4-e", "gpt-oss", "qwen3.5-moe", "phi3"];

fn load_family(name: &str, device: DeviceChoice, options: Options) -> Model {
    println!("{name}");
    let options = Options { device, context: options.context.or(Some(512)), ..options };
    Model::load(fixture("families").join(name).join("hf"), &options).unwrap()
}

fn assert_close(found: &[Choice], expected: &[Choice]) {
    assert_eq!(ids(found), ids(expected));
    assert!(
        found.iter().zip(expected).all(|(a, b)| (a.logprob - b.logprob).abs() < 0.05),
        "{found:?}, not {expected:?}"
    );
}

fn a_request_has_the_same_bits_alone_among_others_and_with_speculation(device: DeviceChoice) {
    for name in KINDS {
        let model = load_family(name, device, Options { batch: Some(64), ..Options::default() });
        // A bias for a few tokens makes a text that repeats itself, though not always.
        let start = |seed: usize, speculate| {
            let logit_bias = [(7, 60.0), (8, 53.0)].into();
            let settings =
                Settings { logit_bias, speculate, top_k: Some(20), frequency_penalty: Some(0.01), ..sampled(seed, 90) };
            model.generate(&prompt(seed, 10 + 9 * seed), &settings).unwrap()
        };
        let read = |tokens: &mut castiron::Tokens| tokens.map(Result::unwrap).collect::<Vec<_>>();
        let alone = [0, 1, 2].map(|seed| read(&mut start(seed, false)));
        let mut speculating = start(0, true);
        assert_eq!(read(&mut speculating), alone[0]);
        assert!(speculating.guessed_tokens() > 0);
        for (count, speculate) in [(16, false), (3, true)] {
            let mut together: Vec<_> = (0..count).map(|seed| start(seed, speculate)).collect();
            assert_eq!([0, 1, 2].map(|seed| read(&mut together[seed])), alone);
        }
    }
}

fn requests_that_outgrow_the_cache_take_turns_and_keep_their_bits(device: DeviceChoice) {
    for name in ["qwen3", "qwen3.5-moe"] {
        let options = Options { device, context: Some(384), batch: Some(64), ..Options::default() };
        let one = castiron::inspect(fixture("families").join(name).join("hf"), &options, |_| ()).unwrap().memory.cache;
        let model = load_family(name, device, Options { cache_bytes: Some(one * 7 / 4), ..options });
        assert!(model.limits().sequences > 1 && model.limits().pages < 12, "{:?}", model.limits());
        let start = |seed| {
            let settings = Settings { max_tokens: None, repetition_penalty: Some(1.1), ..sampled(seed, 0) };
            model.generate(&prompt(seed, 70 + seed), &settings).unwrap()
        };
        let read = |tokens: castiron::Tokens| tokens.map(Result::unwrap).collect::<Vec<_>>();
        assert_eq!([0, 1, 2].map(start).map(read), [0, 1, 2].map(|seed| read(start(seed))));
    }
}

fn a_second_turn_reads_only_its_new_tokens(device: DeviceChoice) {
    for name in KINDS {
        let model = load_family(name, device, Options { max_sequences: 1, ..Options::default() });
        let settings = Settings { ignore_end: true, ..Settings::greedy(70) };
        let first = prompt(1, 150);
        let reply = ids(&generate(&model, &first, &settings));
        // The reply as it was, and then another in its place.
        for (middle, reused) in [(reply, 219), (prompt(2, 30), 150)] {
            let (second, settings) = ([&first[..], &middle, &prompt(3, 9)].concat(), Settings::greedy(1));
            let mut tokens = model.generate_from(Prompt::from(second.clone()), &settings).unwrap();
            let found: Vec<_> = tokens.by_ref().map(Result::unwrap).collect();
            assert!(tokens.reused_tokens() == reused || (reused, tokens.reused_tokens()) == (150, 128), "{tokens:?}");
            assert_close(&found, &generate(&model, &second, &Settings { reuse_prefix: false, ..settings }));
        }
    }
}

fn a_sequence_goes_back_past_its_window_or_state(device: DeviceChoice) {
    for name in KINDS {
        let model = load_family(name, device, Options { max_sequences: 1, ..Options::default() });
        let (tokens, settings) = (prompt(1, 300), Settings { reuse_prefix: false, ..Settings::greedy(1) });
        let mut sequence = model.sequence(512);
        sequence.feed(&tokens).unwrap();
        for len in [300, 299, 100, 5] {
            sequence.truncate(len);
            sequence.generate(&[1], &sampled(0, 150)).unwrap().take(80).for_each(drop);
            let found: Vec<_> = sequence.generate(&[2], &settings).unwrap().map(Result::unwrap).collect();
            assert_close(&found, &generate(&model, &[&tokens[..len], &[2]].concat(), &settings));
        }
    }
}

fn conversations_keep_their_turns_and_share_a_system_prompt(device: DeviceChoice) {
    for name in ["qwen3", "gemma3", "qwen3.5"] {
        let model = load_family(name, device, Options { context: Some(2048), ..Options::default() });
        let say = |chat: &mut Conversation, text: &str| {
            let mut reply = chat.say(text, &Settings::greedy(5)).unwrap();
            let text = reply.text().unwrap();
            assert_eq!(chat.messages().last(), Some(&Message::assistant(text)));
            (reply.reused_tokens(), reply.prompt_tokens().len())
        };
        let mut chats = [(); 2].map(|()| model.conversation());
        chats.iter_mut().for_each(|chat| chat.push(Message::system("Answer in the manner of a sailor. ".repeat(8))));
        let firsts = [say(&mut chats[0], "What is tin?"), say(&mut chats[1], "And lead?")];
        assert!(firsts[0].0 == 0 && firsts[1].0 >= 64, "{firsts:?}");
        for (mut chat, (_, len)) in chats.into_iter().zip(firsts) {
            assert!(chat.say("so ".repeat(3000), &Settings::default()).is_err());
            let ((reused, _), turns) =
                thread::spawn(move || (say(&mut chat, "Why?"), chat.messages().len())).join().unwrap();
            assert!(reused + 12 >= len && turns == 5, "{reused} of {len} in {turns} turns");
        }
    }
}

#[test]
fn a_window_bounds_the_memory_of_a_long_context() {
    let options = Options { device: DeviceChoice::Cpu, ..Options::default() };
    let graph = castiron::load_graph(fixture("families/mistral/hf"), &options, |_| ()).unwrap();
    let device = castiron::Device::open(&options).unwrap();
    let cache = |context| castiron::MemoryNeeded::of(&graph, context, &device, &options).unwrap().cache;
    assert!(cache(64) < cache(4096));
    assert_eq!(cache(4096), cache(1 << 20));
}
