//! `bench` and `perplexity`.

use serde_json::json;

use super::*;

/// Some keys of each line, all of which must have `figure`.
fn bench(words: &str, figure: &str, keys: &[&str]) -> Value {
    let lines = json_lines(&mut castiron(&format!("bench {words} --device cpu --repeats 1 --no-share")));
    assert!(lines.iter().all(|line| line[figure].is_f64()), "{lines:?}");
    lines.iter().map(|line| keys.iter().map(|&key| line[key].clone()).collect::<Value>()).collect()
}

#[test]
fn a_model_is_timed_at_each_depth_and_zero_leaves_a_test_out() {
    let tests = |words| bench(words, "tokens_per_second", &["prompt", "generate", "depth", "sequences"]);
    assert_eq!(
        tests("llama/model.gguf --prompt 9 --generate 5 --depth 70,0 --sequences 1,3"),
        json!([[9, 0, 0, 1], [0, 5, 0, 1], [0, 5, 0, 3], [9, 0, 70, 1], [0, 5, 70, 1], [0, 5, 70, 3]])
    );
    assert_eq!(tests("llama/model.gguf --prompt 0 --generate 4"), json!([[0, 4, 0, 1]]));
    assert_eq!(tests("llama/hf --prompt 3,4 --generate 0"), json!([[3, 0, 0, 1], [4, 0, 0, 1]]));
}

#[test]
fn windows_states_and_experts_are_timed_and_scored() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, expected("raw")["prompt"].as_str().unwrap().repeat(4)).unwrap();
    for family in ["mistral", "gemma4-e", "qwen3.5-moe", "phi3"] {
        let words =
            format!("families/{family}/hf --prompt 70 --generate 3 --depth 100 --sequences 5 --temp 1 --top-p 0.9");
        assert_eq!(bench(&words, "tokens_per_second", &["prompt", "generate"]), json!([[70, 0], [0, 3]]));
        let words = format!("perplexity families/{family}/hf --device cpu -c 100 --chunks 1 --batch 100,7 --reference");
        let lines = json_lines(castiron(&words).arg(file.path()));
        assert!(lines.len() == 2 && lines.iter().all(|line| line["kl"].as_f64().unwrap() < 1e-3), "{lines:?}");
    }
}

#[test]
fn text_streams_to_each_number_of_readers() {
    let words = "text llama/model.gguf --readers 1,20 --generate 3 --speculate off,on";
    assert_eq!(
        bench(words, "tokens_per_second", &["readers", "speculate"]),
        json!([[1, false], [1, true], [20, false], [20, true]])
    );
}

#[test]
fn matmul_is_checked_and_timed_for_each_type_and_row_count() {
    assert_eq!(
        bench("matmul --type Q4_K,f16 --shape 33x256 --rows 1,9", "microseconds", &["type", "shape", "rows"]),
        json!([["Q4_K", "33x256", 1], ["Q4_K", "33x256", 9], ["F16", "33x256", 1], ["F16", "33x256", 9]])
    );
}

#[test]
fn attention_is_checked_and_timed_for_each_step_that_can_occur() {
    let words = "attention --shape 4x2x64 --rows 1,70 --depth 600 --sequences 1,2";
    assert_eq!(bench(words, "microseconds", &["rows", "sequences"]), json!([[1, 1], [70, 1], [1, 2]]));
}

#[test]
fn perplexity_is_that_of_the_logprobs_in_the_second_half_of_each_chunk() {
    let (text, file) = (expected("raw")["prompt"].as_str().unwrap().repeat(3), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, &text).unwrap();
    let words = format!("perplexity {MODEL} --device cpu -c 41 --chunks 2 --batch 41,7,1 --reference");
    let lines = json_lines(castiron(&words).arg(file.path()));

    let options = castiron::Options { device: castiron::DeviceChoice::Cpu, ..Default::default() };
    let model = castiron::Model::load(fixtures().join(MODEL), &options).unwrap();
    let (mut tokens, mut loss) = (model.tokenizer().encode_prompt(&text).unwrap(), 0.0);
    for chunk in tokens.chunks_mut(41).take(2) {
        chunk[0] = model.tokenizer().bos().unwrap();
        for next in 21..41 {
            let logits = model.sequence(41).logits(&chunk[..next], 1).unwrap();
            loss -= f64::from(castiron::Choice::new(&logits, chunk[next]).logprob) / 40.0;
        }
    }
    assert_eq!(lines.iter().map(|line| line["batch"].clone()).collect::<Value>(), json!([41, 7, 1]));
    for line in lines {
        let figure = |key: &str| line[key].as_f64().unwrap();
        assert!((figure("perplexity").ln() - loss).abs() < 0.01, "{line} against {}", loss.exp());
        assert!((figure("reference_perplexity").ln() - loss).abs() < 0.05, "{line}");
        assert!(line["tokens"] == 40 && (0.0..4e-3).contains(&figure("kl")), "{line}");
    }
}
