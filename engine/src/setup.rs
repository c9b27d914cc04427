//! Has pip fetch NVRTC. Nothing is put where libraries are looked for until it is whole.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use crate::{Error, Progress, Result, Stage, cuda::Nvrtc, environment};

const TIME_BETWEEN_REPORTS: Duration = Duration::from_millis(100);

impl Nvrtc {
    /// Installs as [`Self::install`] does, and tells `report` how far the download has come.
    ///
    /// If that fails or is cut short, an earlier installation stays as it was.
    pub fn install_with_progress(cuda: u32, report: impl Fn(Progress)) -> Result<Self> {
        let package = match cuda {
            ..12 => return Err(Error::Install(format!("CUDA {cuda} is too old; update the driver to 525 or later"))),
            12 => "nvidia-cuda-nvrtc-cu12",
            _ => "nvidia-cuda-nvrtc>=13,<14",
        };
        let folder = environment::packages_folder(cuda.min(13))
            .ok_or_else(|| Error::Install("there is no home folder; set XDG_DATA_HOME".into()))?;
        install(package, &folder, &report).map_err(|cause| Error::Install(cause.to_string()))
    }
}

fn install(package: &str, folder: &Path, report: &dyn Fn(Progress)) -> io::Result<Nvrtc> {
    let (_lock, scratch) = begin(folder).map_err(|cause| io::Error::other(format!("{}: {cause}", folder.display())))?;
    let fetched = run_pip(package, scratch.path(), report)?;
    let options = castiron_cuda::Options { nvrtc: environment::nvrtc_in_packages(&fetched), ..Default::default() };
    let (library, version) = castiron_cuda::find_nvrtc(&options).map_err(io::Error::other)?;

    // A folder cannot take another's place in one step. So the new one gets a name of its own, and then the old ones go.
    let (new, inside) = split_at_package(&library, &fetched)?;
    let (earlier, home) = (environment::nvrtc_in_packages(folder), folder.join("nvidia"));
    let home = home.join(scratch.path().file_name().unwrap_or_default());
    fs::rename(new, &home)?;
    for (index, library) in earlier.iter().enumerate() {
        fs::rename(split_at_package(library, folder)?.0, scratch.path().join(index.to_string()))?;
    }
    Ok(Nvrtc { path: home.join(inside), version })
}

/// Waits for any other installation, and clears away what one that was killed has left.
fn begin(folder: &Path) -> io::Result<(File, tempfile::TempDir)> {
    fs::create_dir_all(folder.join("nvidia"))?;
    let (lock, partial) = (File::create(folder.join("lock"))?, folder.join("partial"));
    lock.lock()?;
    // Its pip may still be writing there, which does no harm.
    let _ = fs::remove_dir_all(&partial);
    fs::create_dir_all(&partial)?;
    Ok((lock, tempfile::Builder::new().prefix("cuda-").tempdir_in(partial)?))
}

/// The folder under `packages/nvidia` that holds a library, and its path from there.
fn split_at_package<'a>(library: &'a Path, packages: &Path) -> io::Result<(&'a Path, &'a Path)> {
    let vendor = packages.join("nvidia");
    let root = library.ancestors().find(|folder| folder.parent() == Some(&vendor)).unwrap_or(library);
    Ok((root, library.strip_prefix(root).map_err(io::Error::other)?))
}

/// Gives the folder of packages that it made within `scratch`.
fn run_pip(package: &str, scratch: &Path, report: &dyn Fn(Progress)) -> io::Result<PathBuf> {
    let (packages, log) = (scratch.join("packages"), scratch.join("log"));
    let python = if cfg!(windows) { "python" } else { "python3" };
    let mut pip = Command::new(python)
        .args(["-m", "pip", "install", "--only-binary=:all:", "--no-deps", "--no-cache-dir", "--target"])
        .arg(&packages)
        .arg(package)
        .env("TMPDIR", scratch)
        .stdin(Stdio::null())
        .stdout(File::create(&log)?)
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|cause| io::Error::other(format!("{python}: {cause}; install Python with pip, or CUDA's toolkit")))?;
    // pip reports its progress to programs only from version 24.1, so its download is watched.
    let (complaints, mut done) = (pip.stderr.take(), 0);
    let complaints = thread::Builder::new().spawn(|| complaints.map(io::read_to_string))?;
    let status = loop {
        let status = pip.try_wait()?;
        if let Some(total) = announced_bytes(&fs::read_to_string(&log).unwrap_or_default()) {
            let is_whole = status.is_some_and(|status| status.success());
            done = if is_whole { total } else { wheel_bytes(scratch).clamp(done, total.max(done)) };
            report(Progress { stage: Stage::Download, done, total });
        }
        match status {
            Some(status) => break status,
            None => thread::sleep(TIME_BETWEEN_REPORTS),
        }
    };
    if status.success() {
        return Ok(packages);
    }
    let complaints = complaints.join().ok().flatten().and_then(Result::ok).unwrap_or_default();
    let last = complaints.lines().rfind(|line| !line.is_empty() && !line.starts_with("[notice]"));
    Err(io::Error::other(format!("pip failed: {}", last.unwrap_or(&status.to_string()))))
}

/// Reads a line such as `Downloading nvidia_cuda_nvrtc-13.0.88-py3-none-win_amd64.whl (76.8 MB)`.
fn announced_bytes(log: &str) -> Option<u64> {
    let (megabytes, _) = log.split_once(".whl (")?.1.split_once(" MB)")?;
    Some((megabytes.parse::<f64>().ok()? * 1e6) as u64)
}

/// pip downloads into a folder of its own among the temporary files.
fn wheel_bytes(temporary: &Path) -> u64 {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let wheels = entries(temporary.into()).flat_map(entries).filter(|path| path.extension() == Some("whl".as_ref()));
    wheels.filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_the_wheels_size_against_the_one_that_pip_announces() {
        let log = "Collecting a\n  Downloading a-1.whl.metadata (1.7 kB)\n";
        assert_eq!(announced_bytes(log), None);
        assert_eq!(announced_bytes(&format!("{log}Downloading a-1.whl (90.5 MB)\n")), Some(90_500_000));

        let temporary = tempfile::tempdir().unwrap();
        fs::create_dir(temporary.path().join("pip-unpack-1")).unwrap();
        for (name, bytes) in [("log", 1), ("pip-unpack-1/a-1.whl.metadata", 20), ("pip-unpack-1/a-1.whl", 300)] {
            fs::write(temporary.path().join(name), vec![0; bytes]).unwrap();
        }
        assert_eq!(wheel_bytes(temporary.path()), 300);
    }
}
