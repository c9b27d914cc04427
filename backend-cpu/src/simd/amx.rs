//! Intel's AMX: eight tiles of 16 lines of 64 bytes. Four hold a square of sums, and two each side of a product.

#[cfg(not(test))]
mod instructions;
#[cfg(test)]
#[path = "amx/model.rs"]
mod instructions;

use std::{arch::x86_64::*, mem::transmute};

use instructions::{configure, dot, load, permitted, release, store, stream, zero};

use super::{Avx512, Line, Square, Tiles, align_frame};

/// The lines in a tile.
const LINES: usize = Square::SIDE / 2;

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    start_row: u8,
    reserved: [u8; 14],
    /// Of 16 tiles, of which this palette has 8.
    line_bytes: [u16; 16],
    lines: [u8; 16],
}

static FULL_TILES: Configuration = Configuration {
    palette: 1,
    start_row: 0,
    reserved: [0; 14],
    line_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    lines: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

/// The proof that this process may use the tiles.
#[derive(Clone, Copy)]
pub struct Amx(());

impl Amx {
    pub fn detect(_: Avx512) -> Option<Self> {
        (is_x86_feature_detected!("avx512bf16") && permitted()).then_some(Self(()))
    }
}

impl Tiles<Avx512> for Amx {
    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512vl,avx512vnni,avx512bf16")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            align_frame();
            kernel()
        }
        // SAFETY: `detect` found the last feature, and was given the proof of the others.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn narrow(self, values: &[f32; Square::SIDE]) -> Line {
        // SAFETY: `self` proves that the processor has the instruction, and any bits are a vector or a line.
        unsafe {
            let [low, high] = transmute::<[f32; Square::SIDE], [__m512; 2]>(*values);
            transmute::<__m512bh, Line>(_mm512_cvtne2ps_pbh(high, low))
        }
    }

    #[inline(always)]
    fn interleave(self, even: __m512, odd: __m512) -> Line {
        let order: Line = std::array::from_fn(|at| (at / 2 + at % 2 * LINES) as u16);
        // SAFETY: likewise.
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd, even));
            transmute::<__m512i, Line>(_mm512_permutexvar_epi16(transmute::<Line, __m512i>(order), halves))
        }
    }

    fn configured(self, work: impl FnOnce()) {
        // SAFETY: `self` proves the permission, and the configuration is one that the first palette allows.
        unsafe { configure(&FULL_TILES) };
        work();
        // The system need not save released tiles when it switches threads.
        // SAFETY: likewise.
        unsafe { release() };
    }

    #[inline(never)]
    fn multiply(
        self,
        left: &[Square],
        right: &[Square],
        sums: &mut [[f32; Square::SIDE]; Square::SIDE],
        fresh: bool,
        ahead: [&[u8]; 2],
    ) {
        const SUMS_STRIDE: usize = size_of::<[f32; Square::SIDE]>();
        let first = sums.as_mut_ptr().cast::<u8>();
        let quarters = [0, 64, LINES * SUMS_STRIDE, LINES * SUMS_STRIDE + 64].map(|at| first.wrapping_add(at));
        let lines_per_step = ahead.map(|bytes| bytes.len().div_ceil(64 * right.len()));
        let halves = |square: &Square| [0, LINES].map(|line| square.0[line..].as_ptr().cast::<u8>());
        // SAFETY: `self` proves the permission, and each tile is 16 lines within a square or within the sums. Tiles that
        // are not configured would stop the process before any access.
        unsafe {
            if fresh {
                zero::<0>();
                zero::<1>();
                zero::<2>();
                zero::<3>();
            } else {
                stream::<0>(quarters[0], SUMS_STRIDE);
                stream::<1>(quarters[1], SUMS_STRIDE);
                stream::<2>(quarters[2], SUMS_STRIDE);
                stream::<3>(quarters[3], SUMS_STRIDE);
            }
            for (step, (left, right)) in left.iter().zip(right).enumerate() {
                // Tiles are not renamed, so each is loaded as late as can be after its last use. Only the right side is
                // used again soon, and the rest is kept from pushing it out of the first-level cache.
                let (left, right) = (halves(left), halves(right));
                stream::<4>(left[0], 64);
                load::<6>(right[0], 64);
                dot::<0, 4, 6>();
                load::<7>(right[1], 64);
                dot::<1, 4, 7>();
                stream::<5>(left[1], 64);
                dot::<2, 5, 6>();
                dot::<3, 5, 7>();
                for (bytes, lines) in ahead.iter().zip(lines_per_step) {
                    for line in step * lines..(step + 1) * lines {
                        _mm_prefetch::<_MM_HINT_T1>(bytes.as_ptr().wrapping_add(64 * line).cast());
                    }
                }
            }
            store::<0>(quarters[0], SUMS_STRIDE);
            store::<1>(quarters[1], SUMS_STRIDE);
            store::<2>(quarters[2], SUMS_STRIDE);
            store::<3>(quarters[3], SUMS_STRIDE);
        }
    }
}

#[cfg(test)]
mod tests {
    use castiron_graph::{
        Backend, CacheType, Input, Step, WeightType,
        conformance::{self, Transformer, Trial, span},
    };

    use crate::{CpuBackend, InstructionSet, Options};

    fn modelled(threads: usize) -> Option<CpuBackend> {
        let backend = CpuBackend::new(&Options { threads: Some(threads), ..Options::default() }).unwrap();
        if backend.instruction_set() != InstructionSet::Amx {
            eprintln!("skipped: the model of AMX needs AVX-512 with bf16");
        }
        Some(backend).filter(|backend| backend.instruction_set() == InstructionSet::Amx)
    }

    #[test]
    fn the_table_passes_on_the_model() {
        let Some(backend) = modelled(3) else { return };
        for case in conformance::cases().iter().filter(|case| !case.name().starts_with("attention/")) {
            let outcome = case.run(&backend);
            assert!(outcome.passed(), "{}: {outcome}", case.name());
        }
    }

    #[test]
    fn bits_depend_on_neither_threads_nor_other_sequences() {
        let (Some(one), Some(many)) = (modelled(1), modelled(16)) else { return };
        let graph = Transformer { common: WeightType::Q4_K, finer: WeightType::F16 }.graph().unwrap();
        let spans = [(3, 0), (600, 1), (17, 11), (16, 12), (40, 13)].map(|(rows, first_page): (u32, u32)| {
            let pages: Vec<_> = (first_page..).take(rows.div_ceil(64) as usize).collect();
            span(Input::Tokens((0..rows).map(|row| row * 7 % 100).collect()), 0, &pages, 0)
        });
        let step = |spans: &[_]| Step { spans: spans.to_vec(), ..Step::default() };
        let trial = Trial::new(graph, CacheType::F16, vec![step(&spans)]).unwrap();
        let outcome = trial.run(&many);
        assert!(outcome.passed(), "{outcome}");
        let [mut one, mut many] =
            [one, many].map(|backend| backend.compile(&trial.graph, &trial.limits, &|_, _| ()).unwrap());
        let alone: Vec<_> = spans.chunks(1).flat_map(|span| one.run(&step(span)).unwrap().values).collect();
        assert!(alone == many.run(&trial.steps[0]).unwrap().values);
    }
}
