//! `ggml_cuda_cast` gives the bits of the `half` crate on the host and on a GPU, and no kernel goes around it.

mod device;
mod support;

use std::{fs, path::Path, sync::LazyLock};

use bytemuck::Pod;
use castiron_gpu::{GpuBackend, Kernel};
use device::GPU;
use half::{bf16, f16};
use support::HostProgram;

static CAST: LazyLock<Option<HostProgram>> = LazyLock::new(|| HostProgram::compile("cast", &[]));

/// Converts the values singly, then in pairs.
fn assert_casts<From: Pod, To: Pod + Into<f32>>(values: &[From], expected: impl Fn(From) -> To) {
    let name = |path: &str| path.rsplit("::").next().unwrap().to_owned();
    let arguments = [name(std::any::type_name::<From>()), name(std::any::type_name::<To>()), "pairs".into()];
    for arguments in [&arguments[..2], &arguments] {
        let on_host = CAST.as_ref().map(|program| program.run(arguments, bytemuck::cast_slice(values)));
        let on_gpu = GPU.as_ref().map(|gpu| cast_on_gpu(gpu, arguments, values));
        for (results, keeps_payloads) in
            on_host.map(|all| (all, true)).into_iter().chain(on_gpu.map(|all| (all, false)))
        {
            assert_eq!(results.len(), values.len(), "{arguments:?}");
            for (&value, &result) in values.iter().zip::<&[To]>(&results) {
                let (source, expected) = (bytemuck::bytes_of(&value), expected(value));
                if keeps_payloads || !(result.into().is_nan() && expected.into().is_nan()) {
                    assert_eq!(
                        bytemuck::bytes_of(&result),
                        bytemuck::bytes_of(&expected),
                        "{arguments:?} of {source:02x?}"
                    );
                }
            }
        }
    }
}

fn cast_on_gpu<From: Pod, To: Pod>(gpu: &GpuBackend, arguments: &[String], values: &[From]) -> Vec<To> {
    let (suffix, count) = if arguments.len() > 2 { ("x2", values.len() / 2) } else { ("", values.len()) };
    let types = format!("using Source = {}{suffix}; using Destination = {}{suffix};", arguments[0], arguments[1]);
    let kernel = Kernel::from_text("cast", include_str!("cast.cu")).line("#include \"scalars.cuh\"").line(types);
    device::run(gpu, kernel, values, count, values.len())
}

fn every_pattern<T: Pod>() -> Vec<T> {
    (0..=u16::MAX).map(bytemuck::cast).collect()
}

/// Every value of both 16-bit types, the ties between neighbours, and the f32 on either side of each.
fn hard_f32() -> Vec<f32> {
    let of_bf16 = (0..1 << 17).map(|half_steps: u32| half_steps << 15);
    let of_normal_f16 =
        (0..1 << 20).map(|half_steps: u32| half_steps << 12).filter(|bits| (100..145).contains(&(bits >> 23 & 255)));
    let of_subnormal_f16 = (-2048..2048).map(|half_steps: i16| (f32::from(half_steps) * 2f32.powi(-25)).to_bits());
    let centres = of_bf16.chain(of_normal_f16).chain(of_subnormal_f16);
    centres.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]).map(f32::from_bits).collect()
}

#[test]
fn every_f16_converts() {
    assert_casts(&every_pattern(), f16::to_f32_const);
    assert_casts(&every_pattern(), |value: f16| bf16::from_f32(value.to_f32_const()));
    assert_casts(&every_pattern(), |value: f16| value);
}

#[test]
fn every_bf16_converts() {
    assert_casts(&every_pattern(), bf16::to_f32);
    assert_casts(&every_pattern(), |value: bf16| f16::from_f32_const(value.to_f32()));
    assert_casts(&every_pattern(), |value: bf16| value);
}

#[test]
fn f32_rounds_to_nearest_even_with_subnormals_infinities_and_nan() {
    let values = hard_f32();
    assert!(values.iter().any(|value| value.is_nan()) && values.iter().any(|value| value.is_subnormal()));
    assert!(values.contains(&f32::NEG_INFINITY) && values.contains(&65520.0));
    assert_casts(&values, f16::from_f32_const);
    assert_casts(&values, bf16::from_f32);
    assert_casts(&values, |value| value);
}

/// The names of the files under `folder` that hold a PTX conversion to or from a 16-bit float.
fn files_that_convert(folder: &Path) -> Vec<String> {
    let converts =
        |text: String| text.split([' ', '"', '{', ';']).any(|word| word.starts_with("cvt.") && word.contains("f16"));
    let mut names = vec![];
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            names.extend(files_that_convert(&path));
        } else if converts(fs::read_to_string(&path).unwrap()) {
            names.push(path.file_name().unwrap().to_string_lossy().into());
        }
    }
    names
}

#[test]
fn only_the_conversion_layer_converts() {
    let folders = ["kernels", "../backend-cuda/kernels", "../backend-hip/kernels"]
        .map(|folder| Path::new(env!("CARGO_MANIFEST_DIR")).join(folder));
    assert_eq!(folders.map(|folder| files_that_convert(&folder)).concat(), ["cast.cuh"]);
}
