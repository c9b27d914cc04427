//! Arithmetic on 16-bit floats equals the `half` crate's, and shuffles move them, on the host and on the GPU at hand.

mod device;
mod support;

use std::env;

use castiron_gpu::Kernel;
use device::GPU;
use half::{bf16, f16};
use support::HostProgram;

const RESULTS_PER_TYPE: usize = 24;
const NAMES: [&str; 8] = ["+", "-", "*", "/", "negation", "reciprocal", "square root", "exponential"];

struct Type {
    name: &'static str,
    widen: fn(u16) -> f32,
    narrow: fn(f32) -> u16,
    limits: [u16; 7],
}

macro_rules! described {
    ($type:ident) => {
        Type {
            name: stringify!($type),
            widen: |bits| $type::from_bits(bits).to_f32(),
            narrow: |value| $type::from_f32(value).to_bits(),
            limits: [
                $type::MAX,
                $type::MIN,
                $type::MIN_POSITIVE,
                $type::MIN_POSITIVE_SUBNORMAL,
                $type::EPSILON,
                $type::INFINITY,
                $type::NAN,
            ]
            .map($type::to_bits),
        }
    };
}

impl Type {
    fn check_arithmetic(&self, a: u16, b: u16, found: impl Iterator<Item = u32>) {
        let (x, y) = ((self.widen)(a), (self.widen)(b));
        let exact = [x + y, x - y, x * y, x / y, -x, 1.0 / x, x.sqrt(), x.exp()];
        for ((name, exact), found) in NAMES.into_iter().zip(exact).zip(found.map(|bits| bits as u16)) {
            let close = found.abs_diff((self.narrow)(exact)) <= u16::from(name == "exponential");
            let right = if exact.is_nan() { (self.widen)(found).is_nan() } else { close };
            assert!(right, "{} {name} of {x:e} and {y:e} gave {:e}", self.name, (self.widen)(found));
        }
    }

    fn check(&self, [a, b]: [u16; 2], found: &[u32]) {
        self.check_arithmetic(a, b, found[..8].iter().copied());
        self.check_arithmetic(a, b, found[8..16].iter().copied());
        self.check_arithmetic(b, a, found[8..16].iter().map(|pair| pair >> 16));
        let (x, y) = ((self.widen)(a), (self.widen)(b));
        let comparisons = [x == y, x != y, x < y, x <= y, x > y, x >= y];
        assert_eq!(std::array::from_fn(|bit| found[16] >> bit & 1 == 1), comparisons, "{} {x:e} {y:e}", self.name);
        assert_eq!(found[17..], self.limits.map(u32::from), "{}", self.name);
    }
}

fn narrow_kernel() -> Kernel {
    let header = include_str!("narrow.cuh").replace("#pragma once", "");
    Kernel::from_text("narrow", include_str!("narrow.cu")).line(header)
}

fn shuffles_kernel() -> Kernel {
    Kernel::from_text("shuffles", include_str!("shuffles.cu"))
}

#[test]
fn arithmetic_comparisons_and_limits_hold_for_every_pattern() {
    // Each pattern meets a far one, and either itself, its negative or a neighbour.
    let near = |a: u16| a ^ [0, 0x8000, 1, 0x8403][usize::from(a) % 5 % 4];
    let operands: Vec<_> = (0..=u16::MAX).flat_map(|a| [[a, a.wrapping_mul(40503) ^ 0x3c00], [a, near(a)]]).collect();
    let outputs = operands.len() * 2 * RESULTS_PER_TYPE;
    let on_host = HostProgram::compile("narrow", &[]).map(|program| program.run(&[], bytemuck::cast_slice(&operands)));
    let on_gpu = GPU.as_ref().map(|gpu| device::run(gpu, narrow_kernel(), &operands, operands.len(), outputs));
    let types = [described!(f16), described!(bf16)];
    for results in on_host.into_iter().chain(on_gpu) {
        assert_eq!(results.len(), outputs);
        for (index, found) in results.chunks(RESULTS_PER_TYPE).enumerate() {
            types[index % 2].check(operands[index / 2], found);
        }
    }
}

#[test]
fn shuffles_move_singles_and_pairs_at_every_width() {
    let Some(gpu) = GPU.as_ref() else { return };
    let widths = [1, 2, 4, 8, 16, 32, 64].into_iter();
    let cases: Vec<[u32; 2]> = widths.flat_map(|width| [0, 1, 3, 8, 16, 31, 32, 45].map(|by| [by, width])).collect();
    let results: Vec<[u32; 8]> = device::run(gpu, shuffles_kernel(), &cases, cases.len() * 256, cases.len() * 256);
    for (&[distance, width], block) in cases.iter().zip(results.chunks(256)) {
        for (thread, found) in (0u32..).zip(block) {
            let wave = found[0];
            let (distance, width) = (distance % wave, width.min(wave));
            let (segment, group) = (thread / width * width..(thread / width + 1) * width, thread / 32 * 32);
            let or_own = |source: u32| if segment.contains(&source) { source } else { thread };
            let expected = [
                wave,
                segment.start + (thread * 3 + distance) % width,
                or_own(thread.wrapping_sub(distance)),
                or_own(thread + distance),
                if thread ^ distance < segment.end { thread ^ distance } else { thread },
                thread ^ 31,
                (0..wave).map(|lane| thread / wave * wave + lane).sum(),
                (0..32).filter(|lane| (group + lane) % 3 == 0).map(|lane| 1 << lane).sum(),
            ];
            assert_eq!(*found, expected, "thread {thread}, distance {distance}, width {width}");
        }
    }
}

#[test]
fn hiprtc_compiles_them() {
    let Ok(targets) = env::var("CASTIRON_TEST_HIP_TARGETS") else {
        return device::skip(format_args!("compiling the primitives for AMD: set CASTIRON_TEST_HIP_TARGETS"));
    };
    let folder = tempfile::tempdir().unwrap();
    let options = castiron_hip::Options { cache: Some(folder.path().into()), ..device::hip_options() };
    for target in targets.split(' ') {
        castiron_hip::compiler(target, &options).unwrap().store(&[narrow_kernel(), shuffles_kernel()]).unwrap();
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 2 * targets.split(' ').count());
}
