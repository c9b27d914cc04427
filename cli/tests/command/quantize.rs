//! `castiron quantize`

use tempfile::TempDir;

use crate::{castiron, refuse, succeed};

#[test]
fn the_file_runs_as_the_folder_does_when_quantized_at_load() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("tiny model.gguf");
    let (stdout, stderr) = succeed(castiron("quantize --type q4_k_m -t 2 llama/hf").arg(&out));
    assert!(stdout.is_empty() && stderr.contains("tiny model.gguf"), "{stderr}");

    let run = "run --device cpu --temp 0 -n 8";
    let at_load = succeed(castiron(run).args(["--quantize", "Q4_K_M", "llama/hf", "the"])).0;
    assert_eq!(succeed(castiron(run).arg(&out).arg("the")).0, at_load);

    refuse(castiron("quantize --type Q8_0 llama/hf").arg(&out), &["tiny model.gguf", "exists already"]);
    refuse(castiron("quantize --type Q3_K_M llama/hf").arg(&out), &["Q3_K_M", "Q4_K_M"]);
}
