//! The prefix cache.

use super::*;

/// What a template puts before the assistant's turn, and leaves out once that is past.
const OPENING: [u32; 3] = [11, 12, 13];

/// Asks for a reply to `turns`, of which the first 128 tokens are the system prompt.
fn ask(rig: &mut Rig, turns: &[u32], count: usize) -> (Vec<u32>, Events) {
    let (tokens, marks) =
        ([turns, &OPENING].concat(), Marks { shared: 128.min(turns.len() / 64 * 64), turn: turns.len() });
    (continuation(&tokens, count), rig.start(&tokens, Reuse::Any(marks), generation(count, &[])))
}

/// Gives the tokens that were reused, and the reply.
fn converse(rig: &mut Rig, turns: &[u32], count: usize) -> (usize, Vec<u32>) {
    let (expected, events) = ask(rig, turns, count);
    rig.run();
    let (reused, reply) = outcome(&events);
    assert_eq!(reply, expected);
    (reused, reply)
}

#[test]
fn a_next_turn_reads_only_what_is_new_whether_or_not_the_reply_comes_back_as_it_was() {
    for layers in MODELS {
        let (mut rig, first) = (Rig::of(layers, 1, 8, 3), prompt(1, 140));
        let (reused, reply) = converse(&mut rig, &first, 100);
        assert_eq!(reused, 0);
        let second = [&first[..], &OPENING, &reply, &prompt(2, 10)].concat();
        rig.rows_computed();
        assert_eq!(converse(&mut rig, &second, 150).0, 242, "{layers:?}");
        assert_eq!(rig.rows_computed(), 1 + 10 + 3 + 149);
        let third = [&second[..], &prompt(3, 20)].concat();
        assert_eq!(converse(&mut rig, &third, 5).0, second.len(), "{layers:?}");
        rig.assert_all_is_free();
    }
}

#[test]
fn requests_share_a_system_prompt_and_leave_each_others_turns_alone() {
    for layers in MODELS {
        let mut rig = Rig::of(layers, 3, 24, 8);
        let chats = [1, 2, 3].map(|seed| [prompt(0, 135), prompt(seed, 20)].concat());
        let requests = chats.each_ref().map(|chat| ask(&mut rig, chat, 30));
        rig.run();
        for ((expected, events), reused) in requests.into_iter().zip([0, 128, 128]) {
            assert_eq!(outcome(&events), (reused, expected), "{layers:?}");
        }
        for chat in chats {
            assert_eq!(converse(&mut rig, &[chat, prompt(9, 7)].concat(), 4).0, 155, "{layers:?}");
        }
    }
}

#[test]
fn a_point_is_kept_where_two_prompts_parted() {
    for layers in [SLIDING, RECURRENT] {
        let mut rig = Rig::of(layers, 1, 24, 8);
        let reused = [1, 2, 3].map(|seed| converse(&mut rig, &[prompt(0, 270), prompt(seed, 150)].concat(), 2).0);
        assert_eq!(reused, [0, 128, 256], "{layers:?}");
    }
}

#[test]
fn a_page_that_requests_share_takes_its_room_once() {
    let mut rig = Rig::new(4, 2 + 4);
    let requests = [1, 2, 3, 4].map(|seed| ask(&mut rig, &[prompt(0, 128), prompt(seed, 5)].concat(), 50));
    rig.run();
    assert_eq!(rig.widest_step(), 4);
    requests.into_iter().for_each(|(expected, events)| assert_eq!(results(&events), expected));
}

#[test]
fn what_a_failed_step_should_have_written_is_not_reused() {
    let mut rig = Rig::new(2, 8);
    let turns = prompt(1, 70);
    let (first, second) = (ask(&mut rig, &turns, 1).1, ask(&mut rig, &[&turns[..], &[1; 9]].concat(), 1).1);
    rig.turns(6);
    assert_eq!(rig.cuts()[2..], [(64, 9, 1), (64, 18, 1)]);
    rig.outputs.pop_front();
    rig.scheduler.finish(Err(Error::Device("failed".into())));
    assert!([first, second].iter().all(|events| received(events).last().unwrap().is_err()));
    assert_eq!(converse(&mut rig, &turns, 3).0, 0);
}
