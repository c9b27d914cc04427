//! Where things are on this machine. No crate below this one reads the environment.

use std::{
    collections::HashSet,
    env, fs,
    path::{Path, PathBuf},
};

const CUDA_VARIABLES: [&str; 2] = ["CUDA_HOME", "CUDA_PATH"];
const HIP_RUNTIMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];
/// ROCm 5.2 has hipRTC inside its runtime.
const HIPRTCS: [&str; 4] = ["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5", "libamdhip64.so.5"];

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
    let prefixes = prefixes(CUDA_VARIABLES, "cuda");
    without_repeats(own.chain(prefixes.iter().flat_map(|prefix| nvrtc_under_prefix(prefix))))
}

/// Every HIP runtime in sight, best first. `CASTIRON_HIP`, a file or its folder, rules out all others.
pub(crate) fn hip_runtimes() -> Vec<PathBuf> {
    rocm_libraries("CASTIRON_HIP", &HIP_RUNTIMES)
}

/// The same for hipRTC and `CASTIRON_HIPRTC`. One that lies beside the runtime named in `CASTIRON_HIP` comes first.
pub(crate) fn hiprtc_libraries() -> Vec<PathBuf> {
    let named = variable("CASTIRON_HIP").filter(|_| variable("CASTIRON_HIPRTC").is_none());
    let folder = named.and_then(|path| if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) });
    let beside = folder.map(|folder| rocm_under_prefix(&folder, &HIPRTCS)).unwrap_or_default();
    without_repeats(beside.into_iter().chain(rocm_libraries("CASTIRON_HIPRTC", &HIPRTCS)))
}

/// Every NCCL library in sight, best first. `CASTIRON_NCCL`, a file or its folder, rules out all others.
pub(crate) fn nccl_libraries() -> Vec<PathBuf> {
    libraries("CASTIRON_NCCL", || prefixes(CUDA_VARIABLES, "cuda"), nccl_under_prefix)
}

/// The same for RCCL and `CASTIRON_RCCL`.
pub(crate) fn rccl_libraries() -> Vec<PathBuf> {
    rocm_libraries("CASTIRON_RCCL", &["librccl.so.1"])
}

fn rocm_libraries(setting: &str, names: &[&str]) -> Vec<PathBuf> {
    libraries(setting, || prefixes(["ROCM_PATH", "HIP_PATH"], "rocm"), |prefix| rocm_under_prefix(prefix, names))
}

/// The file that `setting` names, or what `under` finds in the folder that it names, or else in the usual prefixes.
fn libraries(setting: &str, usual: fn() -> Vec<PathBuf>, under: impl Fn(&Path) -> Vec<PathBuf>) -> Vec<PathBuf> {
    match variable(setting) {
        Some(path) if path.is_dir() => under(&path),
        Some(path) => vec![path],
        None => without_repeats(usual().iter().flat_map(|prefix| under(prefix))),
    }
}

/// Where a vendor's toolkit may be: as its variables say, in the user's environments, then in the usual places.
fn prefixes(variables: [&str; 2], toolkit: &str) -> Vec<PathBuf> {
    let named = variables.into_iter().chain(["CONDA_PREFIX", "VIRTUAL_ENV"]).filter_map(variable);
    // A toolkit or a Python whose programs are on the path has its libraries beside them.
    let on_path = path_list("PATH").into_iter().filter_map(|programs| Some(programs.parent()?.to_owned()));
    let system = ["/usr/local", "/usr"].map(PathBuf::from);
    // Every path holds the system's programs, and a distribution's libraries are older than a toolkit's.
    named
        .chain(path_list("LD_LIBRARY_PATH"))
        .chain(on_path.filter(|prefix| !system.contains(prefix) && prefix != Path::new("/")))
        .chain(["/usr/local", "/opt"].into_iter().flat_map(|folder| entries(Path::new(folder), toolkit)))
        .chain(system.clone())
        .chain(env::home_dir().map(|home| home.join(".local")))
        .collect()
}

fn without_repeats(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    paths.into_iter().filter(|path| seen.insert(path.clone())).collect()
}

/// Where a toolkit, a conda environment or a distribution keeps libraries.
fn library_folders(prefix: &Path) -> [PathBuf; 7] {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    ["", "lib64", "lib", &multiarch, "bin", "bin/x64", "Library/bin"].map(|name| prefix.join(name))
}

/// Where a Python installation keeps packages.
fn package_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    let pythons = entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
}

fn nvrtc_under_prefix(prefix: &Path) -> Vec<PathBuf> {
    let from_pip = package_folders(prefix).flat_map(|folder| nvrtc_in_packages(&folder));
    library_folders(prefix).iter().flat_map(|folder| nvrtc_in(folder)).chain(from_pip).collect()
}

fn nccl_under_prefix(prefix: &Path) -> Vec<PathBuf> {
    under_prefix(prefix, "nvidia/nccl/lib", &["libnccl.so.2"])
}

fn rocm_under_prefix(prefix: &Path, names: &[&str]) -> Vec<PathBuf> {
    under_prefix(prefix, "_rocm_sdk_core/lib", names)
}

/// `package` is the folder where pip puts these libraries.
fn under_prefix(prefix: &Path, package: &str, names: &[&str]) -> Vec<PathBuf> {
    let from_pip = package_folders(prefix).map(|packages| packages.join(package));
    library_folders(prefix).into_iter().chain(from_pip).flat_map(|folder| files_in(&folder, names)).collect()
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
    files_in(folder, &names)
}

fn files_in(folder: &Path, names: &[&str]) -> Vec<PathBuf> {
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

    /// Makes the files, and checks that `find` gives the libraries in their order, and none of the others.
    fn assert_finds(libraries: &[&str], others: &[&str], find: impl Fn(&Path) -> Vec<PathBuf>) {
        let prefix = tempfile::tempdir().unwrap();
        let paths = |names: &[&str]| names.iter().map(|name| prefix.path().join(name)).collect::<Vec<_>>();
        for path in [paths(libraries), paths(others)].concat() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        assert_eq!(find(prefix.path()), paths(libraries));
    }

    #[test]
    fn finds_nvrtc_in_the_layouts_of_the_toolkit_conda_and_pip() {
        let libraries = [
            "lib64/libnvrtc.so.13",
            "lib/libnvrtc.so.12",
            "lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        ];
        assert_finds(&libraries, &["lib/libnvrtc-builtins.so.12.9", "lib/libnvrtc.so.11.2"], nvrtc_under_prefix);
    }

    #[test]
    fn finds_nccl_from_a_distribution_and_from_pip() {
        let libraries = ["lib/libnccl.so.2", "lib/python3.12/dist-packages/nvidia/nccl/lib/libnccl.so.2"];
        assert_finds(&libraries, &["lib/libnccl-net.so"], nccl_under_prefix);
    }

    #[test]
    fn finds_hiprtc_on_its_own_inside_an_old_runtime_and_from_pip() {
        let libraries = [
            "lib64/libhiprtc.so.6",
            "lib/libamdhip64.so.5",
            "lib/python3.12/site-packages/_rocm_sdk_core/lib/libhiprtc.so.7",
        ];
        let others = ["lib64/libamdhip64.so.6", "lib64/libhiprtc-builtins.so.6"];
        assert_finds(&libraries, &others, |prefix| rocm_under_prefix(prefix, &HIPRTCS));
    }
}
