//! `run --batch`

use serde_json::json;

use super::{run::greedy, *};

#[test]
fn results_are_those_of_single_runs_in_the_order_of_the_file() {
    let (chat, stop) = (expected("chat"), expected("stop"));
    let lines = [
        json!({"prompt": chat["prompt"], "id": "first"}),
        json!({"messages": [{"role": "user", "content": stop["prompt"]}]}),
        json!({"prompt": chat["prompt"], "max_tokens": 1}),
        json!({"prompt": "a", "regex": "abc", "stop": "c", "temperature": 1, "seed": 1}),
    ];
    for batch in as_saved(&lines.map(|line| line.to_string()).join("\n\n")) {
        let found = json_lines(greedy("--parallel 3 --no-reuse --batch").arg(batch.path()));
        let column = |key: &str| Value::from_iter(found.iter().map(|result| result[key].clone()));
        assert_eq!((column("line"), column("id")), (json!([1, 3, 5, 7]), json!(["first", null, null, null])));
        assert_eq!(
            column("tokens").as_array().unwrap()[..3],
            [chat["tokens"].clone(), stop["tokens"].clone(), json!([chat["tokens"][0]])]
        );
        assert_eq!(found[3]["text"], "ab");
    }
}

#[test]
fn a_bad_line_is_reported_in_its_place() {
    let long = json!({"prompt": "é".repeat(200)}).to_string();
    let lines: [(&[u8], &str); 9] = [
        (b"{\"prompt\": \"a\"", "not a JSON object"),
        (b"\"a\"", "not a JSON object"),
        (b"{\"prompt\": \"caf\xe9\"}", "UTF-8"),
        (b"{\"id\": 1}", "neither"),
        (b"{\"prompt\": \"a\", \"n\": 2}", "\"n\" is unknown"),
        (b"{\"prompt\": \"a\", \"top_p\": 2}", "top"),
        (b"{\"prompt\": \"a\", \"top_k\": 2.0}", "`top_k`: invalid type"),
        (long.as_bytes(), "context holds 100"),
        (b"{\"prompt\": \"a\"}", ""),
    ];
    let batch = file(lines.map(|(line, _)| line).join(&b'\r'));
    let Output { status, stdout, stderr } = greedy("-c 100 --batch").arg(batch.path()).output().unwrap();
    let found: Vec<Value> = serde_json::Deserializer::from_slice(&stdout).into_iter().map(Result::unwrap).collect();
    assert_eq!((status.code(), found.len()), (Some(1), lines.len()));
    for ((_, part), result) in lines.iter().zip(found) {
        assert!(result[if part.is_empty() { "text" } else { "error" }].as_str().unwrap().contains(part), "{result}");
    }
    assert!(String::from_utf8(stderr).unwrap().contains("8 of 9 requests failed"));
}

#[test]
fn what_is_wrong_with_every_line_is_said_once() {
    refuse(greedy("--batch").arg(file("[{\"prompt\": \"a\"}]").path()), &["one object on each line"]);
    refuse(greedy("--batch").arg(file("\n").path()), &["no requests"]);
    refuse(greedy("--regex (a --batch").arg(file("{\"prompt\": \"a\"}").path()), &["grammar"]);
}

#[test]
fn results_hold_nothing_that_a_terminal_acts_on() {
    let id = "\x1b[2J\u{9b}2J\u{202e}";
    let batch = file(json!({"prompt": "a", "max_tokens": 0, "id": id}).to_string());
    let line = succeed(greedy("--batch").arg(batch.path())).0;
    assert!(line.contains(r"\u001b[2J\u009b2J\u202e"), "{line}");
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["id"], id);
}

#[test]
fn a_line_past_the_limit_costs_only_its_own_result() {
    let batch = file(format!("{}\n{}", json!({"prompt": "a".repeat(16 << 20)}), json!({"prompt": "a"})));
    let output = String::from_utf8(greedy("--batch").arg(batch.path()).output().unwrap().stdout).unwrap();
    let (first, second) = output.split_once('\n').unwrap();
    assert!(first.contains("past the limit") && second.contains("\"tokens\""), "{output}");
}
