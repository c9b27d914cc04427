//! Runs a test's kernel on the GPU at hand: NVIDIA's, or AMD's, which may be the simulated one.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
    sync::LazyLock,
};

use bytemuck::Pod;
use castiron_gpu::{GpuBackend, Kernel, KernelSet, Launch, args::CopyArgs};

const THREADS: usize = 256;

fn libraries(variable: &str, usual: &[&str]) -> Vec<PathBuf> {
    env::var_os(variable).map_or_else(|| usual.iter().map(PathBuf::from).collect(), |path| vec![path.into()])
}

pub fn hip_options() -> castiron_hip::Options {
    castiron_hip::Options {
        runtime: libraries("CASTIRON_HIP", &["libamdhip64.so.7", "libamdhip64.so.6"]),
        hiprtc: libraries("CASTIRON_HIPRTC", &["libhiprtc.so.7", "libhiprtc.so.6"]),
        ..Default::default()
    }
}

/// Says why a test does nothing. The test harness would hide what `eprintln!` writes.
pub fn skip(why: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "SKIPPED {why}");
}

pub static GPU: LazyLock<Option<GpuBackend>> = LazyLock::new(|| {
    // A runtime that is named must work.
    if env::var_os("CASTIRON_HIP").is_some() {
        return Some(castiron_hip::open(0, &hip_options()).unwrap());
    }
    let nvrtc = libraries("CASTIRON_NVRTC", &["libnvrtc.so.13", "libnvrtc.so.12"]);
    let options = castiron_cuda::Options { nvrtc, ..Default::default() };
    let gpu = castiron_cuda::open(0, &options).and_then(|gpu| castiron_cuda::find_nvrtc(&options).map(|_| gpu));
    let gpu = gpu.or_else(|problem| castiron_hip::open(0, &hip_options()).map_err(|_| problem));
    gpu.map_err(|problem| skip(format_args!("the tests on a GPU: {problem}"))).ok()
});

/// Gives the kernel one thread for each of `items`, which is also its `chunks`, and reads `outputs` results.
pub fn run<From: Pod, To: Pod>(
    gpu: &GpuBackend,
    kernel: Kernel,
    input: &[From],
    items: usize,
    outputs: usize,
) -> Vec<To> {
    let mut set = KernelSet::default();
    let kernel = set.add(kernel);
    let (driver, functions) = (&gpu.driver, gpu.cache.load(&*gpu.driver, set.kernels()).unwrap());
    let [from, to] = [size_of_val(input), outputs * size_of::<To>()].map(|bytes| driver.allocate_host(bytes).unwrap());
    let args = CopyArgs { to: to.at(0), from: from.at(0), chunks: items as u64, only_read: 0 };
    let (stream, launch) = (driver.stream().unwrap(), Launch::new(kernel, [items.div_ceil(THREADS), 1], THREADS, args));
    // SAFETY: each buffer holds that many values, and the kernel has ended before its results are read.
    unsafe {
        from.at::<From>(0).on_host().copy_from(input.as_ptr(), input.len());
        driver.launch(&stream, &functions[0], &launch, false).unwrap();
        driver.finish(&stream).unwrap();
        std::slice::from_raw_parts(to.at(0).on_host(), outputs).to_vec()
    }
}
