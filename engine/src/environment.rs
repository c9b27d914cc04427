//! Where things are on this machine. No crate below this one reads the environment.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// The folder of compiled kernels: `CASTIRON_KERNEL_CACHE`, or `castiron/kernels` in the user's cache folder.
pub fn kernel_cache() -> Option<PathBuf> {
    variable("CASTIRON_KERNEL_CACHE").or_else(|| Some(own_folder("XDG_CACHE_HOME", ".cache")?.join("kernels")))
}

/// Whether `HF_HUB_OFFLINE` forbids asking the hub, read as Hugging Face's own tools read it.
#[cfg(feature = "hub")]
pub(crate) fn hub_is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
}

/// Where `castiron setup` has pip put NVIDIA's package for a major version of CUDA.
pub(crate) fn packages_folder(cuda: u32) -> Option<PathBuf> {
    Some(own_folder("XDG_DATA_HOME", ".local/share")?.join(format!("cuda-{cuda}")))
}

/// Every NVRTC library in sight, best first. `CASTIRON_NVRTC`, a file or its folder, rules out all others.
pub(crate) fn nvrtc_libraries() -> Vec<PathBuf> {
    if let Some(path) = variable("CASTIRON_NVRTC") {
        return if path.is_dir() { nvrtc_under_prefix(&path) } else { vec![path] };
    }
    let own = [13, 12].into_iter().filter_map(packages_folder).flat_map(|folder| nvrtc_in_packages(&folder));
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(variable);
    // A toolkit or a Python whose programs are on the path has its libraries beside them.
    let on_path = path_list("PATH").into_iter().filter_map(|programs| Some(programs.parent()?.to_owned()));
    let prefixes = named
        .chain(path_list("LD_LIBRARY_PATH"))
        .chain(on_path)
        .chain(entries(Path::new("/usr/local"), "cuda"))
        .chain(["/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from))
        .chain(env::home_dir().map(|home| home.join(".local")));
    let mut libraries = Vec::new();
    for library in own.chain(prefixes.flat_map(|prefix| nvrtc_under_prefix(&prefix))) {
        if !libraries.contains(&library) {
            libraries.push(library);
        }
    }
    libraries
}

/// Looks in a toolkit, a conda environment or a Python installation.
fn nvrtc_under_prefix(prefix: &Path) -> Vec<PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let folders = ["", "lib64", "lib", &multiarch, "bin", "bin/x64", "Library/bin"].map(|name| prefix.join(name));
    let pythons = entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let from_pip = packages.flat_map(|folder| nvrtc_in_packages(&folder));
    folders.iter().flat_map(|folder| nvrtc_in(folder)).chain(from_pip).collect()
}

/// Looks in a folder that pip installs into.
pub(crate) fn nvrtc_in_packages(packages: &Path) -> Vec<PathBuf> {
    let roots = entries(&packages.join("nvidia"), "cu");
    roots
        .iter()
        .flat_map(|root| ["lib", "bin", "bin/x86_64"].map(|name| nvrtc_in(&root.join(name))))
        .flatten()
        .collect()
}

fn nvrtc_in(folder: &Path) -> Vec<PathBuf> {
    let names =
        if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };
    names.iter().map(|name| folder.join(name)).filter(|path| path.is_file()).collect()
}

/// The entries of a folder whose names start so, in order.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start)).map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn own_folder(xdg_variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = variable(xdg_variable).or_else(|| variable("LOCALAPPDATA"));
    Some(base.or_else(|| Some(env::home_dir()?.join(under_home)))?.join("castiron"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Relative entries are left out, so that no library is loaded from wherever the command happens to run.
fn path_list(name: &str) -> Vec<PathBuf> {
    env::split_paths(&env::var_os(name).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn finds_nvrtc_in_the_layouts_of_the_toolkit_conda_and_pip() {
        let prefix = tempfile::tempdir().unwrap();
        let libraries = [
            "lib64/libnvrtc.so.13",
            "lib/libnvrtc.so.12",
            "lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ];
        for name in libraries.iter().chain(&["lib/libnvrtc-builtins.so.12.9", "lib/libnvrtc.so.11.2"]) {
            let path = prefix.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        assert_eq!(nvrtc_under_prefix(prefix.path()), libraries.map(|name| prefix.path().join(name)));
    }
}
