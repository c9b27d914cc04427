//! Stop strings, grammars, and thinking in `run`.

use super::{run::greedy, *};

fn text(command: &mut Command) -> String {
    json_lines(command)[0]["text"].as_str().unwrap().into()
}

#[test]
fn a_stop_gives_the_same_text_streamed_or_not() {
    let run = || greedy("furnace --regex abcdefg --stop xyz --stop de");
    assert_eq!((text(&mut run()), succeed(&mut run()).0), ("abc".into(), "abc\n".into()));
}

#[test]
fn schemas_and_grammars_are_read_however_they_are_saved() {
    for (option, source, answer) in [
        ("--json-schema", "{\n  \"const\": \"é\"\n}", "\"é\""),
        ("--grammar", "// a note\nstart: word\nword: \"é\"", "é"),
    ] {
        for file in as_saved(source) {
            assert_eq!(text(greedy("furnace").arg(option).arg(file.path())), answer);
        }
    }
}

#[test]
fn a_bad_grammar_gets_one_line() {
    refuse(greedy("a --json-schema").arg(file("{\"type\": }").path()), &["not a JSON schema", "column 10"]);
    refuse(greedy("a --json-schema").arg(file(r#"{"name": "a", "schema": {}}"#).path()), &["save that alone"]);
    refuse(greedy("a --grammar").arg(file("root ::= \"a\"").path()), &["GBNF"]);
    refuse(&mut greedy("a --grammar absent.lark"), &["absent.lark"]);
    refuse(&mut greedy("a --regex (a"), &["unclosed group"]);
    refuse(&mut greedy("a --stop="), &["stop strings"]);
}

#[test]
fn thinking_stays_out_of_the_answer() {
    let template = file("{{ messages[0].content }}<think>");
    let run = || {
        let mut command = greedy("furnace --logit-bias 64=100 --chat-template");
        command.arg(template.path());
        command
    };
    let (found, (output, notes)) = (&json_lines(&mut run())[0], succeed(&mut run()));
    assert_eq!((&found["thinking"], &found["text"]), (&"a".repeat(16).into(), &"".into()));
    assert!(output.is_empty() && notes.starts_with(&format!("{}\n", "a".repeat(16))), "{notes:?}");
}
