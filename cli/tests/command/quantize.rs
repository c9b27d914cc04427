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

/// A limit on the size of files stands in for a full disk. Unless its signal is ignored, it kills the command.
#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_or_a_kill_leaves_nothing_and_harms_nothing() {
    use std::{fs, os::unix::process::ExitStatusExt, process::Command};

    let (folder, source) = (TempDir::new().unwrap(), fs::read(crate::fixtures().join("llama-spm/model.gguf")).unwrap());
    fs::write(folder.path().join("in.gguf"), &source).unwrap();
    let limited = |setup: &str| {
        let script = format!("{setup}; ulimit -c 0; ulimit -f 40; exec \"$0\" quantize --type Q8_0 in.gguf out.gguf");
        let mut command = Command::new("sh");
        command.current_dir(&folder).args(["-c", &script, env!("CARGO_BIN_EXE_castiron")]);
        command
    };
    refuse(&mut limited("trap '' XFSZ"), &["out.gguf"]);
    assert!(limited("true").output().unwrap().status.signal().is_some());

    // Only a file system without O_TMPFILE keeps a hidden file.
    let names = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    assert_eq!(Vec::from_iter(names.filter(|name| !name.starts_with('.'))), ["in.gguf"]);
    assert!(fs::read(folder.path().join("in.gguf")).unwrap() == source);
}
