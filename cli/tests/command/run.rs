//! `run`, `devices` and `check`.

use std::{fs::File, process::Stdio};

use super::*;

pub fn greedy(words: &str) -> Command {
    castiron(&format!("run {MODEL} --device cpu --temp 0 -n 16 {words}"))
}

#[test]
fn json_has_the_tokens_of_transformers() {
    for (case, words, finish) in [("raw", "--raw", "length"), ("chat", "", "length"), ("stop", "", "stop")] {
        let expected = expected(case);
        let [found] = &json_lines(greedy(words).arg(expected["prompt"].as_str().unwrap()))[..] else { panic!() };
        assert_eq!((&found["prompt_tokens"], &found["tokens"]), (&expected["prompt_tokens"], &expected["tokens"]));
        assert_eq!(found["logprobs"].as_array().unwrap().len(), found["tokens"].as_array().unwrap().len());
        assert_eq!((&found["finish_reason"], &found["device"]), (&finish.into(), &"cpu".into()));
        assert!(found["timings"]["prompt_seconds"].is_f64());
    }
}

#[test]
fn text_goes_to_standard_output_and_one_line_of_speed_to_standard_error() {
    let (text, note) = succeed(&mut greedy("furnace"));
    assert_eq!(text.trim_end(), json_lines(&mut greedy("furnace"))[0]["text"].as_str().unwrap().trim_end());
    assert!(note.starts_with("cpu (") && note.contains("generated") && note.lines().count() == 1, "{note}");
}

#[test]
fn a_prompt_is_the_same_from_an_argument_a_file_and_standard_input() {
    let (prompt, file) = ("  café\nthe furnace\n", tempfile::NamedTempFile::new().unwrap());
    let tokens = |command: &mut Command| json_lines(command)[0]["prompt_tokens"].take();
    let expected = tokens(greedy("").arg(prompt));
    for mark in ["", "\u{feff}"] {
        fs::write(&file, format!("{mark}{prompt}")).unwrap();
        assert_eq!(tokens(greedy("--prompt-file").arg(file.path())), expected);
        assert_eq!(tokens(greedy("").stdin(File::open(&file).unwrap())), expected);
    }
}

#[test]
fn a_full_context_is_the_reason_for_finishing() {
    let found = &json_lines(&mut greedy("--raw -c 8 the"))[0];
    let count = |key: &str| found[key].as_array().unwrap().len();
    assert_eq!((count("prompt_tokens") + count("tokens"), &found["finish_reason"]), (8, &"context".into()));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(succeed(greedy("--json furnace").stdout(Stdio::from(writer))).1, "");
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish", "PowerShell"] {
        assert!(succeed(castiron("completions").arg(shell)).0.contains("json-schema"));
    }
}

#[test]
fn devices_lists_the_cpu() {
    assert!(succeed(&mut castiron("devices")).0.lines().any(|line| line.starts_with("cpu ")));
}

#[test]
fn check_runs_the_cases_that_a_filter_names() {
    let output = succeed(&mut castiron("check --device cpu --filter op/ --verbose --jobs 2")).0;
    let (cases, summary) = output.trim_end().rsplit_once('\n').unwrap();
    assert!(cases.lines().all(|line| line.contains("op/") && line.contains(": ok")), "{cases}");
    assert!(summary.ends_with(&format!("{} passed, 0 failed, 0 unsupported", cases.lines().count())), "{summary}");
}
