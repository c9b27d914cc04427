//! `setup`, with a script in place of pip, and a library that only says its version in place of NVRTC.

use std::io::{self, Write};

use tempfile::TempDir;

use super::*;

struct Machine(TempDir);

impl Machine {
    /// `setup` with a pip that has written the library when it comes to `then`.
    fn setup(&self, minor: u32, then: &str) -> Command {
        let script = format!(
            r#"#!/bin/sh
            while [ "$1" != --target ]; do shift; done
            library=$2/nvidia/cu13/lib/libnvrtc.so.13
            mkdir -p "${{library%/*}}"
            echo 'int nvrtcVersion(int *major, int *minor) {{ *major = 13; *minor = {minor}; return 0; }}
                int nvrtcGetNumSupportedArchs(int *count) {{ return *count = 0; }}
                int nvrtcGetSupportedArchs(int *all) {{ return 0; }}' |
                cc -shared -fPIC -xc - -o "$library"
            {then}"#
        );
        let python = self.0.path().join("python3");
        // Written by another process, or else a thread that forks meanwhile could keep it open, and so from running.
        succeed(Command::new("sh").args(["-c", r#"printf %s "$0" > "$1" && chmod +x "$1""#, &script]).arg(&python));
        self.command("setup --cuda 13")
    }

    fn command(&self, words: &str) -> Command {
        let (mut command, home) = (castiron(words), self.0.path());
        let path = format!("{}:{}", home.display(), std::env::var("PATH").unwrap());
        command.env("XDG_DATA_HOME", home).env("PATH", path).env_remove("CASTIRON_NVRTC");
        command
    }

    /// The line about the NVRTC that would be used, if `setup` put it there.
    fn installed(&self) -> Option<String> {
        let is_own = |line: &&str| line.starts_with("NVRTC") && line.contains(self.0.path().to_str().unwrap());
        succeed(&mut self.command("devices")).0.lines().find(is_own).map(|line| format!("{line}\n"))
    }

    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.0.path().join("castiron/cuda-13").join(folder)).unwrap().count()
    }
}

#[test]
fn a_setup_that_fails_or_is_killed_changes_nothing_and_the_next_one_clears_up() {
    if castiron::cuda::driver_version().is_some_and(|version| version < (13, 0)) {
        // The test harness would hide what `eprintln!` writes.
        return io::stderr().write_all(b"SKIPPED setup: this driver would refuse NVRTC 13\n").unwrap();
    }
    let (machine, mut installed) = (Machine(tempfile::tempdir().unwrap()), None);
    for minor in [1, 2] {
        for (fault, code, message) in [
            ("echo 'ERROR: No space left on device' >&2; exit 1", Some(1), "No space left"),
            (r#"echo cut short > "$library""#, Some(1), "cannot install"),
            ("kill -KILL $PPID", None, ""),
        ] {
            let Output { status, stderr, .. } = machine.setup(9, fault).output().unwrap();
            assert!(status.code() == code && String::from_utf8(stderr).unwrap().contains(message), "{fault}");
        }
        assert_eq!(machine.installed(), installed);

        let (line, _) = succeed(&mut machine.setup(minor, ""));
        assert!(line.starts_with(&format!("NVRTC 13.{minor} at ")), "{line}");
        installed = Some(line);
        assert_eq!(machine.installed(), installed);
        assert_eq!((machine.count("nvidia"), machine.count("partial")), (1, 0));
    }
}
