//! Tensor parallelism, with a process for each rank, on the simulated GPU and its stand-in for RCCL.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::{Child, Stdio},
};

use super::{hip::simulated, *};

const GPU: &str = "gfx1030";
const TWO_ON_ONE_GPU: &str = "--tensor-parallel 2 --device hip:0,hip:0";

/// Two ranks as a launcher would start them, each with its own words.
fn by_hand(words: [&str; 2]) -> Option<[Child; 2]> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let start = |rank: usize| {
        let mut command = simulated(GPU, &format!("{} --device hip", words[rank]))?;
        command.envs([("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)]);
        Some(piped(command.env("RANK", rank.to_string())))
    };
    Some([start(0)?, start(1)?])
}

fn piped(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Sends a chat a message, and waits for the reply to start.
fn converse(chat: &mut Child) {
    writeln!(chat.stdin.as_mut().unwrap(), "furnace").unwrap();
    assert!(!BufReader::new(chat.stdout.as_mut().unwrap()).fill_buf().unwrap().is_empty());
}

fn assert_fails_with(rank: Child, reason: &str) {
    let Output { status, stderr, .. } = rank.wait_with_output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.code() == Some(1) && stderr.lines().last().unwrap().contains(reason), "{status}: {stderr}");
}

#[test]
fn two_ranks_generate_the_tokens_of_one() {
    // The order for this prompt is too long for one round of a gather.
    let words = format!("run {MODEL} --raw {} --temp 0 -n 6", "\u{1f525}".repeat(150));
    let tokens = |device| Some(json_lines(&mut simulated(GPU, &format!("{words} {device}"))?)[0]["tokens"].take());
    let Some(alone) = tokens("--device hip") else { return };
    assert_eq!(tokens(TWO_ON_ONE_GPU).unwrap(), alone);

    let [first, second] = by_hand([&format!("{words} --json"); 2].map(String::as_str)).unwrap();
    let [first, second] = [first, second].map(|rank| rank.wait_with_output().unwrap());
    assert_eq!(serde_json::from_slice::<Value>(&first.stdout).unwrap()["tokens"], alone);
    assert!(second.status.success() && second.stdout.is_empty() && second.stderr.is_empty(), "{second:?}");
}

#[test]
fn ranks_with_different_models_both_say_so() {
    let Some(ranks) = by_hand([&format!("run {MODEL} the"), "run families/qwen2/model.gguf the"]) else { return };
    ranks.into_iter().for_each(|rank| assert_fails_with(rank, "rank 1 has other weights"));
}

#[test]
fn a_killed_rank_ends_the_other() {
    let words = format!("chat {MODEL} -n 2 --rank-timeout 20");
    let kill = |victim: usize| {
        let mut ranks = Vec::from(by_hand([&words, &words])?);
        converse(&mut ranks[0]);
        let mut victim = ranks.remove(victim);
        victim.kill().and_then(|()| victim.wait()).unwrap();
        let _ = writeln!(ranks[0].stdin.as_mut().unwrap(), "iron");
        assert_fails_with(ranks.remove(0), "a rank is lost");
        Some(())
    };
    std::thread::scope(|scope| [0, 1].map(|victim| _ = scope.spawn(move || kill(victim))));
}

#[test]
fn rank_zero_sees_the_end_of_a_rank_that_it_started() {
    let words = format!("chat {MODEL} -n 2 --rank-timeout 86400 {TWO_ON_ONE_GPU}");
    let Some(mut chat) = simulated(GPU, &words).map(|mut command| piped(&mut command)) else { return };
    converse(&mut chat);
    let second = fs::read_to_string(format!("/proc/{0}/task/{0}/children", chat.id())).unwrap();
    assert!(Command::new("sh").args(["-c", "kill -KILL $0", second.trim()]).status().unwrap().success());
    let _ = writeln!(chat.stdin.as_mut().unwrap(), "iron");
    assert_fails_with(chat, "rank 1 has ended");
}

#[test]
fn what_cannot_work_is_refused() {
    let run = |words: &str| format!("run {MODEL} the {words}");
    refuse(&mut castiron(&run("--tensor-parallel 2 --device cpu")), &["needs 2 GPUs"]);
    refuse(castiron(&run("")).env("WORLD_SIZE", "2"), &["RANK is not set"]);
    succeed(castiron(&run("-n 1 --tensor-parallel 1")).env("WORLD_SIZE", "2"));
    let job = [("WORLD_SIZE", "2"), ("RANK", "0"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "1")];
    refuse(castiron(&run("--tensor-parallel 4")).envs(job), &["is 4, but WORLD_SIZE is 2"]);
    let Some(mut one_gpu) = simulated(GPU, &run("--tensor-parallel 64 --device hip")) else { return };
    refuse(&mut one_gpu, &["needs 64 GPUs, but this machine has"]);
    let mut three = simulated(GPU, &run("--tensor-parallel 3 --device hip:0,hip:0,hip:0")).unwrap();
    refuse(&mut three, &["cannot be cut 3 ways", "1 to 2 ranks"]);
    let mut small = simulated(GPU, &run(&format!("{TWO_ON_ONE_GPU} --gpu-memory 1M"))).unwrap();
    refuse(&mut small, &["memory"]);
}
