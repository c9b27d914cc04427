//! `chat`, with its lines from a file.

use std::fs::File;

use serde_json::json;

use super::*;

fn chat(words: &str, lines: &NamedTempFile) -> Command {
    let mut command = castiron(&format!("chat {MODEL} --device cpu --temp 0 --regex ok {words}"));
    command.stdin(File::open(lines).unwrap());
    command
}

#[test]
fn commands_edit_the_conversation_and_a_saved_one_goes_on() {
    let saved = file("");
    let save = format!("/save {}", saved.path().display());
    let contents = || {
        let messages: Vec<Value> = serde_json::from_slice(&fs::read(&saved).unwrap()).unwrap();
        Value::from_iter(messages.iter().map(|message| message["content"].clone()))
    };
    let lines =
        file(format!("gone\n/clear\n\none\\\r\ntwo\r\n/retry\nwrong\n/undo\n/etc/hosts\n{save}\n/exit\nunread"));
    assert_eq!(succeed(&mut chat("--system brief", &lines)).0, "ok\n".repeat(5));
    assert_eq!(contents(), json!(["brief", "one\ntwo", "ok", "/etc/hosts", "ok"]));

    succeed(chat("--messages", &file(format!("more\n{save}"))).arg(saved.path()));
    assert_eq!(contents(), json!(["brief", "one\ntwo", "ok", "/etc/hosts", "ok", "more", "ok"]));
}

#[test]
fn a_script_stops_at_an_error_and_loses_no_turn_silently() {
    refuse(&mut chat("", &file("/absent")), &["/absent", "/help"]);
    refuse(&mut chat("--top-p 2", &file("")), &["top"]);
    let Output { status, stdout, stderr } = chat("-c 64", &file("the iron\n".repeat(9))).output().unwrap();
    assert!(status.code() == Some(1) && stdout.starts_with(b"ok\n"));
    assert!(String::from_utf8(stderr).unwrap().contains("context"));
}
