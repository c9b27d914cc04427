//! Each mistake gets one clear line and a failing status.

use super::*;

/// Runs a copy of the model that `damage` has changed.
fn refuse_damaged(damage: impl FnOnce(&mut Vec<u8>), parts: &[&str]) {
    let (mut bytes, folder) = (fs::read(fixtures().join(MODEL)).unwrap(), tempfile::tempdir().unwrap());
    damage(&mut bytes);
    fs::write(folder.path().join("damaged.gguf"), bytes).unwrap();
    refuse(castiron("run damaged.gguf the --device cpu").current_dir(&folder), &[parts, &["damaged.gguf"]].concat());
}

/// The offset just after the first `text`.
fn after(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

#[test]
fn a_missing_file() {
    refuse(&mut castiron("run models/absent.gguf the"), &["models/absent.gguf"]);
    refuse(&mut castiron("run llama/model.gguf --prompt-file absent.txt"), &["absent.txt"]);
    refuse(&mut castiron("perplexity llama/model.gguf absent.txt"), &["absent.txt"]);
}

#[test]
fn a_cut_file() {
    for len in [0, 3, 100, 5000, 100_000] {
        refuse_damaged(|bytes| bytes.truncate(len), &[]);
    }
}

#[test]
fn an_unknown_architecture() {
    let rename = |bytes: &mut Vec<u8>| {
        let end = after(bytes, "llama");
        bytes[end - 5..end].copy_from_slice(b"alpac");
    };
    refuse_damaged(rename, &["alpac"]);
}

#[test]
fn an_unknown_type() {
    let retype = |bytes: &mut Vec<u8>| {
        // A tensor's name is followed by its rank, its two sizes and its type.
        let start = after(bytes, "blk.0.attn_q.weight") + 4 + 16;
        bytes[start] = 222;
    };
    refuse_damaged(retype, &["222"]);
    refuse(&mut castiron("run llama/hf the --quantize Q9_9"), &["Q9_9"]);
    refuse(&mut castiron("run llama/hf the --quantize Q2_K"), &["Q2_K"]);
    refuse(&mut castiron("run llama/hf the --cache-type q4_0"), &["q4_0"]);
}

#[test]
fn a_prompt_longer_than_the_context() {
    let case = expected("raw");
    let tokens = case["prompt_tokens"].as_array().unwrap().len().to_string();
    let mut command = castiron("run llama/model.gguf --device cpu --raw -c 17");
    refuse(command.arg(case["prompt"].as_str().unwrap()), &[&tokens, "17"]);
}

#[test]
fn an_absent_device() {
    for device in ["cuda:99", "hip:99", "abacus"] {
        refuse(&mut castiron(&format!("run {MODEL} the --device {device}")), &[device]);
        refuse(&mut castiron(&format!("check --device {device}")), &[device]);
    }
}

#[test]
fn an_absent_compiler() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = castiron("compile --target sm_89 llama/model.gguf --out");
    refuse(command.arg(folder.path()).env("CASTIRON_NVRTC", folder.path()), &["NVRTC"]);
}

#[test]
fn requests_that_make_no_sense() {
    for (words, part) in [
        ("run llama/model.gguf", "no prompt"),
        ("run llama/model.gguf --prompt-file llama/model.gguf", "UTF-8"),
        ("run llama/model.gguf the -c 0", "context"),
        ("run llama/model.gguf the -n -1", "-1"),
        ("run llama/model.gguf the --temp -1", "temperature"),
        ("perplexity llama/model.gguf .gitattributes", "too few"),
        ("check --filter abacus", "abacus"),
        ("bench matmul --shape 4096", "OUTPUTSxINPUTS"),
    ] {
        refuse(&mut castiron(&format!("{words} --device cpu")), &[part]);
    }
}

/// The command with at most 1 GB of address space.
#[cfg(target_os = "linux")]
fn capped(words: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -v 1000000 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_castiron")]);
    command.current_dir(fixtures()).args(words.split_whitespace());
    command
}

#[cfg(target_os = "linux")]
#[test]
fn input_without_end_is_refused_in_little_memory() {
    for option in ["prompt-file", "batch", "messages", "tools", "chat-template", "json-schema", "grammar"] {
        let prompt = if ["prompt-file", "batch"].contains(&option) { "" } else { "the" };
        refuse(&mut capped(&format!("run {MODEL} {prompt} --{option} /dev/zero")), &["/dev/zero", "past the limit"]);
    }
    let zeros = || fs::File::open("/dev/zero").unwrap();
    refuse(capped("tokenize llama/hf").stdin(zeros()), &["standard input", "past the limit"]);
    refuse(castiron("chat llama/hf --device cpu").stdin(zeros()), &["a line", "past the limit"]);
    let doubling = "{% set ns = namespace(x='a') %}{% for _ in range(99) %}{% set ns.x = ns.x ~ ns.x %}{% endfor %}";
    refuse(capped("tokenize llama/hf the --chat-template").arg(file(doubling).path()), &["does not end"]);
}

#[test]
fn text_in_another_encoding_is_not_misread() {
    for bytes in [&b"c\0a\0f\0e\0\n\0"[..], b"caf\xe9\n"] {
        let text = file(bytes);
        for words in ["run --prompt-file", "run the --messages", "run the --grammar", "tokenize the --chat-template"] {
            let (command, options) = words.split_once(' ').unwrap();
            refuse(castiron(&format!("{command} {MODEL} {options}")).arg(text.path()), &["save it as UTF-8"]);
        }
        refuse(castiron("chat llama/hf --device cpu").stdin(fs::File::open(&text).unwrap()), &["save it as UTF-8"]);
    }
}

#[test]
fn names_are_read_in_any_case() {
    let words = "run llama/hf the -n 1 --device CPU --cpu-tier Portable --cache-type BF16 --quantize q8_0";
    assert_eq!(json_lines(&mut castiron(words))[0]["device"], "cpu");
}
