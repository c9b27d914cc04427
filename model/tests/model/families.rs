//! Every family against transformers, on the reference evaluator.

use std::path::Path;

use crate::support::{Case, assert_continues, graph_of, read_json};

const TOLERANCE: f32 = 1e-3;

/// Checks each model under `root` in the formats that it has, and returns how many there were.
fn check_all(root: &Path) -> usize {
    let folders = root.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let models = folders.flat_map(|folder| ["hf", "model.gguf"].map(|file| folder.join(file)));
    let check = |model: &Path| {
        println!("{}", model.display());
        let case: Case = read_json(&model.with_file_name("expected.json"));
        assert_continues(&graph_of(model), &case, TOLERANCE);
    };
    models.filter(|model| model.exists()).inspect(|model| check(model)).count()
}

#[test]
#[ignore = "needs CASTIRON_TINY_MODELS, a folder laid out like fixtures/families"]
fn other_tiny_models_give_transformers_tokens_and_logprobs() {
    assert!(check_all(std::env::var_os("CASTIRON_TINY_MODELS").unwrap().as_ref()) > 0);
}
