//! The scheduler alone.

mod accounting;
mod prefixes;
mod rig;

use castiron_graph::{Input, Shaping};
use rig::*;

use super::*;

#[test]
fn a_prompt_is_cut_at_fixed_positions_and_decoding_never_waits_for_a_token() {
    let mut rig = Rig::new(1, 2);
    let events = rig.generate(&prompt(1, 70), 4, &[]);
    rig.run();
    assert_eq!(results(&events), continuation(&prompt(1, 70), 4));
    assert_eq!(rig.cuts(), [(0, 32, 0), (32, 32, 0), (64, 6, 1), (70, 1, 1), (71, 1, 1), (72, 1, 1)]);
    assert!(rig.steps[3..].iter().all(|step| matches!(step.spans[0].input, Input::Chosen(0))));
    rig.assert_all_is_free();
}

#[test]
fn staggered_requests_equal_their_solo_runs_however_tight_the_pool() {
    let pools = [(1, 4), (3, 4), (8, 5), (8, 32), (32, 128)];
    for (layers, (sequences, pages)) in MODELS.into_iter().flat_map(|layers| pools.map(|pool| (layers, pool))) {
        let mut rig = Rig::of(layers, sequences, pages, 0);
        let requests = (0..40).map(|index| {
            let (prompt, count) = (prompt(index as u32, 1 + index * 37 % 130), 1 + index * 53 % 120);
            let events = rig.generate(&prompt, count, &[]);
            (0..index % 7).for_each(|_| _ = rig.turn());
            (events, continuation(&prompt, count))
        });
        let requests: Vec<_> = requests.collect();
        rig.run();
        requests.iter().for_each(|(events, expected)| assert_eq!(&results(events), expected));
        rig.assert_all_is_free();
    }
}

#[test]
fn decoding_sequences_share_steps_and_take_turns_with_a_long_prompt() {
    let mut rig = Rig::new(4, 16);
    let _decoders: Vec<_> = (0..3).map(|seed| rig.generate(&prompt(seed, 1), 20, &[])).collect();
    let _reader = rig.generate(&prompt(9, 96), 20, &[]);
    rig.run();
    let spans: Vec<_> = rig.steps.iter().map(|step| step.spans.len()).collect();
    assert_eq!(spans[..7], [1, 3, 1, 3, 1, 4, 4]);
}

#[test]
fn short_prompts_share_steps_only_in_a_crowd() {
    for (jobs, first_steps) in [(16, [1, 1, 1]), (20, [6, 6, 6])] {
        let mut rig = Rig::new(32, 32);
        let requests: Vec<_> = (0..jobs).map(|seed| rig.generate(&prompt(seed, 5), 30, &[])).collect();
        rig.run();
        let prompts = rig.steps.iter().filter(|step| step.spans[0].position == 0);
        assert!(prompts.map(|step| step.spans.len()).take(3).eq(first_steps));
        (0..).zip(&requests).for_each(|(seed, events)| assert_eq!(results(events), continuation(&prompt(seed, 5), 30)));
    }
}

#[test]
fn open_ended_requests_run_together_in_a_pool_too_small_for_all_their_ends() {
    let mut rig = Rig::new(4, 12);
    let requests: Vec<_> = (0..4).map(|seed| rig.generate(&prompt(seed, 2), 510, &[])).collect();
    rig.run();
    assert_eq!(rig.widest_step(), 4);
    (0..).zip(&requests).for_each(|(seed, events)| assert_eq!(results(events), continuation(&prompt(seed, 2), 510)));
}

#[test]
fn requests_that_may_each_fill_the_pool_run_together_until_they_do() {
    for layers in MODELS.into_iter().filter(|layers| layers.paged) {
        let mut rig = Rig::of(layers, 3, 8, 0);
        let requests = [0, 1, 2].map(|seed| rig.generate(&prompt(seed, 40), 470, &[]));
        rig.run();
        assert_eq!(rig.widest_step(), 3);
        (0..)
            .zip(&requests)
            .for_each(|(seed, events)| assert_eq!(results(events), continuation(&prompt(seed, 40), 470)));
        assert!((3 * 510..5 * 510).contains(&rig.rows_computed()));
        rig.assert_all_is_free();
    }
}

#[test]
fn a_stop_token_ends_a_request_though_another_step_is_in_flight() {
    let (mut rig, expected) = (Rig::new(1, 1), continuation(&prompt(1, 5), 3));
    let stopped = rig.generate(&prompt(1, 5), 50, &expected[2..]);
    let next = rig.generate(&prompt(2, 9), 6, &[]);
    rig.run();
    assert_eq!(results(&stopped), expected);
    assert_eq!(results(&next), continuation(&prompt(2, 9), 6));
}

#[test]
fn cancelling_a_prompt_submits_no_more_of_it() {
    let mut rig = Rig::new(1, 8);
    let cancelled = rig.generate(&prompt(1, 500), 5, &[]);
    let next = rig.generate(&prompt(2, 3), 2, &[]);
    rig.turns(2);
    rig.scheduler.handle(Command::Cancel { job: 0 });
    rig.run();
    assert_eq!(rig.cuts(), [(0, 32, 0), (32, 32, 0), (0, 3, 1), (3, 1, 1)]);
    assert!(matches!(received(&cancelled).nth(1), Some(Ok(Event::Done(Some(Finish::Cancelled))))));
    assert_eq!(results(&next), continuation(&prompt(2, 3), 2));
    rig.assert_all_is_free();
}

#[test]
fn a_sequence_keeps_its_prefix_and_gives_logits_within_the_limit_on_outputs() {
    let (mut rig, tokens) = (Rig::new(4, 2), prompt(1, 40));
    let own = |len| Reuse::Own { owner: 0, len };
    let fed = rig.start(&tokens[..20], own(0), Goal::Logits { rows: 0 });
    let scored = rig.start(&tokens, own(20), Goal::Logits { rows: 19 });
    rig.run();
    let unaligned = rig.start(&tokens[..30], own(0), Goal::Logits { rows: 25 });
    let branch = rig.start(&[&tokens[..20], &[5]].concat(), own(20), generation(2, &[]));
    rig.run();
    assert!(results(&fed).is_empty());
    assert_eq!(results(&scored), (22..=40).map(|len| next_token(&tokens[..len])).collect::<Vec<_>>());
    assert_eq!(rig.cuts()[1..3], [(20, 12, 11), (32, 8, 8)]);
    assert_eq!(rig.cuts()[3..5], [(0, 21, 16), (21, 9, 9)]);
    assert_eq!(results(&unaligned).len(), 25);
    assert_eq!(results(&branch), continuation(&[&tokens[..20], &[5]].concat(), 2));
}

#[test]
fn a_sequence_goes_back_to_where_a_stopped_or_cancelled_job_began() {
    for (layers, spare) in MODELS.into_iter().flat_map(|layers| [(layers, 0), (layers, 1)]) {
        let (mut rig, tokens) = (Rig::of(layers, 1, 8, spare), prompt(1, 151));
        let (own, expected) = (|len| Reuse::Own { owner: 0, len }, continuation(&tokens, 200));
        rig.start(&tokens[..150], own(0), Goal::Logits { rows: 0 });
        rig.start(&tokens, own(150), generation(200, &[]));
        rig.turns(40);
        rig.scheduler.handle(Command::Cancel { job: 1 });
        let stopped = rig.start(&tokens, own(150), generation(200, &expected[180..181]));
        rig.run();
        assert_eq!(results(&stopped), expected[..=180]);
        rig.rows_computed();
        let again = rig.start(&tokens, own(150), generation(3, &[]));
        rig.run();
        assert_eq!(results(&again), expected[..3]);
        assert!(rig.rows_computed() == 3 || spare == 0, "{layers:?}");

        let truncated = rig.start(&tokens[..11], own(10), generation(3, &[]));
        rig.run();
        assert_eq!(results(&truncated), continuation(&tokens[..11], 3));
        rig.assert_all_is_free();
    }
}

#[test]
fn a_sequence_that_becomes_long_is_run_again_from_its_start() {
    let layers = Layers { long_after: Some(40), ..PLAIN };
    for (len, count, short_rows, long_rows) in [(38, 3, 40, 0), (38, 5, 40, 42), (40, 2, 40, 41), (41, 2, 0, 42)] {
        let mut rig = Rig::of(layers, 1, 1, 0);
        let events = rig.generate(&prompt(1, len), count, &[]);
        rig.run();
        assert_eq!(results(&events), continuation(&prompt(1, len), count));
        let spans = || rig.steps.iter().map(|step| &step.spans[0]);
        let rows = |long| spans().filter(|span| span.long == long).map(|span| span.input.rows(1)).sum::<usize>();
        assert_eq!((rows(false), rows(true)), (short_rows, long_rows));
    }
}

#[test]
fn guesses_save_steps_and_change_no_token() {
    for (layers, jobs, spare) in MODELS.into_iter().flat_map(|layers| [(layers, 1, 1), (layers, 3, 1), (layers, 20, 0)])
    {
        let mut rig = Rig::of(layers, jobs, 4 * jobs, spare);
        let prompts: Vec<_> = (0..jobs).map(|job| [prompt(job as u32, 9), vec![REPETITIVE]].concat()).collect();
        let requests: Vec<_> =
            prompts.iter().zip(0..).map(|(prompt, job)| rig.generate(prompt, 240 - 9 * job, &[])).collect();
        rig.run();
        for ((prompt, events), job) in prompts.iter().zip(&requests).zip(0..) {
            assert_eq!(results(events), continuation(prompt, 240 - 9 * job));
        }
        assert!(jobs > 1 || rig.steps.len() < 160, "{layers:?} took {} steps", rig.steps.len());
        rig.assert_all_is_free();
    }
}

#[test]
fn a_stop_token_among_the_guesses_ends_the_request() {
    let mut among_guesses = 0;
    for len in 20..30 {
        let start: Vec<_> = (0..len).map(|index| REPETITIVE + index % 8).collect();
        let (mut rig, expected) = (Rig::of(RECURRENT, 1, 2, 1), continuation(&start, 4));
        let events = rig.generate(&start, 40, &expected[3..]);
        rig.run();
        among_guesses += usize::from(rig.steps.last().unwrap().spans[0].outputs > 2);
        assert_eq!(results(&events), expected);
    }
    assert!(among_guesses > 2);
}

#[test]
fn a_masked_job_shares_every_step_unless_its_mask_is_late() {
    let mut rig = Rig::new(2, 2);
    let shaping = Some(Shaping { mask: Some(vec![0]), ..Shaping::default() }.into());
    let goal = Goal::Generate(Generation { count: 6, shaping, ..Generation::default() });
    let (masked, free) = (rig.start(&[1], Reuse::Nothing, goal), rig.generate(&[2], 12, &[]));
    for mask in 1..6 {
        while !rig.scheduler.expects_mask() {
            rig.turns(1);
        }
        if mask == 4 {
            rig.scheduler.go_on_without_masks();
            rig.turns(3);
        }
        rig.scheduler.handle(Command::Mask { job: 0, mask: vec![mask] });
    }
    rig.run();
    let mask_of = |step: &Step| step.spans[0].shaping.as_ref().map(|shaping| shaping.mask.as_ref().unwrap()[0]);
    let masks: Vec<_> = rig.steps[..8].iter().map(mask_of).collect();
    assert_eq!(masks, [Some(0), Some(1), Some(2), Some(3), None, None, Some(4), Some(5)]);
    assert_eq!(rig.steps.len(), 12);
    assert_eq!((results(&masked), results(&free)), (continuation(&[1], 6), continuation(&[2], 12)));
}

#[test]
fn a_failed_or_refused_step_ends_only_its_own_requests() {
    let mut rig = Rig::new(3, 3);
    let [failed, refused, sound] = [1, 2, 3].map(|seed| rig.generate(&prompt(seed, 4), 1, &[]));
    rig.turns(1);
    rig.scheduler.next_step().unwrap();
    rig.scheduler.refuse(&Error::Device("refused".into()));
    rig.outputs.clear();
    rig.scheduler.finish(Err(Error::Device("failed".into())));
    rig.run();
    assert_eq!(received(&failed).last().unwrap().unwrap_err().to_string(), "failed");
    assert_eq!(received(&refused).last().unwrap().unwrap_err().to_string(), "refused");
    assert_eq!(results(&sound), continuation(&prompt(3, 4), 1));
    rig.assert_all_is_free();
}
