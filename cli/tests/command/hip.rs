//! `--device hip`: on the simulated GPU, and with each part of ROCm missing.

use std::{
    env,
    io::{self, Write},
};

use super::*;

/// Not `eprintln`, which the test harness hides.
fn skip<T>(why: &str) -> Option<T> {
    let _ = writeln!(io::stderr(), "SKIPPED {why}");
    None
}

/// The command on a device of `backend-hip/simulator/run`.
pub(super) fn simulated(device: &str, words: &str) -> Option<Command> {
    if !cfg!(target_arch = "x86_64") || Command::new("clang++-22").arg("--version").output().is_err() {
        return skip("a test on the simulated AMD GPU, which needs clang++-22 on x86-64");
    }
    let (inner, mut command) = (castiron(words), Command::new(fixtures().join("../backend-hip/simulator/run")));
    command.current_dir(fixtures()).arg(device).arg(inner.get_program()).args(inner.get_args());
    Some(command)
}

/// Real installations, each a folder or the one library of ROCm 5.2.
fn installations() -> Vec<PathBuf> {
    let list = env::var_os("CASTIRON_TEST_ROCM").or_else(|| skip("a test with ROCm: set CASTIRON_TEST_ROCM"));
    list.iter().flat_map(env::split_paths).collect()
}

#[test]
fn a_simulated_gpu_generates_the_tokens_of_the_cpu() {
    let words = |device| format!("run {MODEL} furnace --temp 0 -n 12 --device {device}");
    let on_cpu = json_lines(&mut castiron(&words("cpu")))[0]["tokens"].take();
    assert!(on_cpu.as_array().unwrap().len() > 1);
    for (device, rocm) in [("gfx1030", "5"), ("gfx1100", "6"), ("gfx1201", "7"), ("gfx942", "6")] {
        let Some(mut command) = simulated(device, &words("hip")) else { return };
        let found = json_lines(command.env("HIP_SIMULATOR_ROCM", rocm)).remove(0);
        assert_eq!((&found["tokens"], &found["device"]), (&on_cpu, &"hip:0".into()), "{device}");
    }
}

/// The `--gpu-memory` that is so many bytes short of what the model needs to stay on one GPU.
fn short_by(bytes: u64, model: &str) -> Option<String> {
    let spills = |&cap: &u64| {
        let command =
            simulated("gfx1030", &format!("inspect {model} -c 32768 --json --device hip --gpu-memory {cap}B"));
        let report: Value = serde_json::from_str(&succeed(&mut command.unwrap()).0).unwrap();
        report["placement"].as_array().unwrap().len() != 1
    };
    simulated("gfx1030", "devices")?;
    let caps = Vec::from_iter((0..1 << 28).step_by(1 << 12));
    Some(format!("--gpu-memory {}B", caps[caps.partition_point(spills)] - bytes))
}

#[test]
fn layers_split_over_two_gpus_or_spill_to_the_cpu() {
    for model in [MODEL, "families/mixtral/model.gguf"] {
        // The prompt is long enough to stream the weights, which then serve on the CPU.
        let words =
            |device: &str| format!("run {model} {} --raw -c 32768 --temp 0 -n 4 --json {device}", "iron,".repeat(20));
        let reply = |output: &str| {
            let reply: Value = serde_json::from_str(output).unwrap();
            (reply["tokens"].clone(), reply["logprobs"][0].as_f64().unwrap())
        };
        let Some(cap) = short_by(48 << 10, model) else { return };
        let (tokens, logprob) = reply(&succeed(&mut simulated("gfx1030", &words("--device hip")).unwrap()).0);
        for (device, gpus, note) in [
            ("--device hip:1,hip:0", "2", "; hip:0 holds"),
            (&cap, "1", "does not fit in GPU memory"),
            (&cap, "2", "; hip:1 holds"),
        ] {
            let mut command = simulated("gfx1030", &words(device)).unwrap();
            let (output, notes) = succeed(command.envs([("HIP_SIMULATOR_GPUS", gpus), ("CUDA_VISIBLE_DEVICES", "")]));
            assert!(notes.contains(note), "{model} with {device}: {notes}");
            let found = reply(&output);
            assert!(found.0 == tokens && (found.1 - logprob).abs() < 0.03, "{model} with {device}: {found:?}");
        }
    }
}

#[test]
fn lists_and_caps_that_cannot_work_are_refused() {
    refuse(&mut castiron(&format!("run {MODEL} the --gpu-memory 8")), &["unit", "8G"]);
    refuse(&mut castiron(&format!("run {MODEL} the --device cpu,hip")), &["names GPUs"]);
    for (device, cause) in [("hip,hip:0", "hip:0 is listed twice"), ("hip --gpu-memory 1M", "device memory")] {
        let Some(mut command) = simulated("gfx1030", &format!("run {MODEL} the --device {device}")) else { return };
        refuse(&mut command, &[cause]);
    }
}

#[test]
fn a_gpu_is_listed_and_chosen_unless_its_kernels_cannot_be_compiled() {
    let check = "check --filter op/softmax/33";
    let Some(mut listing) = simulated("gfx942", "devices") else { return };
    assert!(succeed(&mut listing).0.contains("hip:0   Simulated GPU, gfx942, 8.0 GiB\ncpu"));
    let hidden = ("CUDA_VISIBLE_DEVICES", "");
    let run = |device, words| succeed(simulated(device, words).unwrap().envs([hidden]));
    assert!(run("gfx1030", check).0.starts_with("hip:0"));
    for (device, cause) in [("gfx1310", "does not know gfx1310"), ("gfx803", "from gfx900 on")] {
        assert!(run(device, "devices").0.contains(cause));
        assert!(run(device, check).0.starts_with("cpu"));
        refuse(&mut simulated(device, &format!("run {MODEL} the --device hip")).unwrap(), &[cause]);
    }
    refuse(&mut simulated("gfx1030", "check --device hip:1").unwrap(), &["hip:1", "hip:0"]);
    refuse(&mut simulated("gfx1030", "check --device hip --gpu-tier sm_80").unwrap(), &["sm_80", "portable"]);
}

#[test]
fn shares_of_the_table_hold_each_case_once() {
    let names = |share: &str| {
        let (text, _) = succeed(&mut castiron(&format!("check --device cpu -v --filter op/ --share {share}")));
        let names = text.lines().filter_map(|line| line.split_once(": ok").map(|(name, _)| name.to_owned()));
        names.collect::<Vec<_>>()
    };
    let (mut all, mut shared) = (names("1/1"), [names("1/2"), names("2/2")].concat());
    all.sort();
    shared.sort();
    assert!(all.len() > 8 && all == shared);
    for share in ["0/2", "3/2", "1/0", "1"] {
        assert_eq!(castiron(&format!("check --share {share}")).output().unwrap().status.code(), Some(2));
    }
}

#[test]
fn an_absent_or_broken_library_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let run = || castiron(&format!("run {MODEL} the --device hip"));
    refuse(run().env("CASTIRON_HIP", folder.path()), &["hip:0", "HIP runtime", "CASTIRON_HIP"]);
    refuse(run().env("CASTIRON_HIP", fixtures().join(MODEL)), &["HIP runtime", MODEL]);
    let mut compile = castiron(&format!("compile {MODEL} --target gfx1100 --out"));
    refuse(compile.arg(folder.path()).env("CASTIRON_HIPRTC", folder.path()), &["hipRTC", "CASTIRON_HIPRTC"]);
}

#[test]
fn a_real_runtime_says_that_it_has_no_gpu() {
    for rocm in installations() {
        let with_no_gpu = |words: &str| {
            let mut command = castiron(words);
            command.env("CASTIRON_HIP", &rocm).env("HIP_VISIBLE_DEVICES", "-1");
            command
        };
        refuse(&mut with_no_gpu(&format!("run {MODEL} the --device hip")), &["the HIP runtime sees no GPU"]);
        assert!(succeed(&mut with_no_gpu("devices")).0.contains("\nHIP runtime "));
    }
}

#[test]
fn a_real_compiler_is_not_asked_for_an_architecture_that_would_end_the_process() {
    let folder = tempfile::tempdir().unwrap();
    for rocm in installations() {
        let mut compile = castiron(&format!("compile {MODEL} --target gfx1310 --out"));
        refuse(compile.arg(folder.path()).env("CASTIRON_HIPRTC", &rocm), &["hipRTC", "does not know gfx1310"]);
        let Some(mut run) = simulated("gfx1310", &format!("run {MODEL} the --device hip")) else { continue };
        refuse(run.env("HIP_SIMULATOR_HIPRTC", &rocm), &["hipRTC", "does not know gfx1310"]);
    }
}
