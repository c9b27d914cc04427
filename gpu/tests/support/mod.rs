//! Runs kernel headers on the host, in small C++ programs that lie beside the tests.

use std::{
    fs,
    io::{self, ErrorKind, Seek, Write},
    path::{Path, PathBuf},
    process::Command,
};

use bytemuck::Pod;

/// A compiled program, which reads its standard input and writes its standard output.
pub struct HostProgram(PathBuf);

impl HostProgram {
    /// Compiles `tests/{name}.cpp`, which may include the kernels' headers and `generated`, a list of names and texts.
    /// Without a C++ compiler it says so and gives nothing.
    pub fn compile(name: &str, generated: &[(&str, String)]) -> Option<Self> {
        let (root, scratch) = (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
        let folder = tempfile::tempdir_in(scratch).unwrap();
        for (file, text) in generated {
            fs::write(folder.path().join(file), text).unwrap();
        }
        let built = folder.path().join(name);
        let mut command = Command::new("c++");
        // A misaligned load or an overlong shift, which a GPU would not forgive, stops the program.
        command.args([
            "-std=c++17",
            "-fno-strict-aliasing",
            "-fsanitize=undefined",
            "-fsanitize-undefined-trap-on-error",
        ]);
        command.arg("-I").arg(root.join("kernels")).arg("-I").arg(folder.path());
        let output = match command.arg(root.join(format!("tests/{name}.cpp"))).arg("-o").arg(&built).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // Not `eprintln`, which the test harness hides.
                let _ = writeln!(io::stderr(), "skipped: the host tests in {name}.rs need `c++`");
                return None;
            }
            result => result.unwrap(),
        };
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let program = scratch.join(name);
        fs::rename(built, &program).unwrap();
        Some(Self(program))
    }

    /// What it writes for these arguments and this input.
    pub fn run<Output: Pod>(&self, arguments: &[String], input: &[u8]) -> Vec<Output> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input).and_then(|()| file.rewind()).unwrap();
        let output = Command::new(&self.0).args(arguments).stdin(file).output().unwrap();
        assert!(
            output.status.success(),
            "{arguments:?}: {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        output.stdout.chunks(size_of::<Output>()).map(bytemuck::pod_read_unaligned).collect()
    }
}
