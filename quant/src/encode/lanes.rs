//! Sixteen floats at a time, in plain loops that the compiler turns into whatever vectors there are.
//!
//! Nothing is fused or approximated, so every instruction set gives the same bits.

use std::ops::{Add, Div, Mul, Sub};

pub const LANES: usize = 16;

/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Lanes(pub [f32; LANES]);

/// Runs `work`, which must be `#[inline(always)]` with all that it calls, on the processor's widest vectors.
pub fn widest<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        #[target_feature(enable = "avx2")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        use std::arch::is_x86_feature_detected as has;
        if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
            // SAFETY: the processor has the instructions.
            return unsafe { avx512(work) };
        }
        if has!("avx2") {
            // SAFETY: likewise.
            return unsafe { avx2(work) };
        }
    }
    work()
}

/// The vector whose lane `$i` is `$value`.
macro_rules! lanes {
    (|$i:ident| $value:expr) => {{
        let mut lanes = [0.0; LANES];
        #[allow(clippy::needless_range_loop)]
        for $i in 0..LANES {
            lanes[$i] = $value;
        }
        Lanes(lanes)
    }};
}

impl From<f32> for Lanes {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self([value; LANES])
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Lanes>> $trait<T> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                let other: Self = other.into();
                lanes!(|i| self.0[i].$method(other.0[i]))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);

    /// `then` where this is less than `bound`, and elsewhere `otherwise`.
    #[inline(always)]
    pub fn if_below(self, bound: impl Into<Self>, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        let (bound, then, otherwise): (Self, Self, Self) = (bound.into(), then.into(), otherwise.into());
        lanes!(|i| std::hint::select_unpredictable(self.0[i] < bound.0[i], then.0[i], otherwise.0[i]))
    }

    #[inline(always)]
    pub fn min(self, other: impl Into<Self> + Copy) -> Self {
        self.if_below(other, self, other)
    }

    #[inline(always)]
    pub fn max(self, other: impl Into<Self> + Copy) -> Self {
        other.into().if_below(self, self, other)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        lanes!(|i| self.0[i].abs())
    }

    /// The nearest integer from `lowest` to `highest`. NaN gives `lowest`.
    #[inline(always)]
    pub fn round_within(self, lowest: f32, highest: f32) -> Self {
        self.max(lowest).min(highest) + ROUNDER - ROUNDER
    }

    /// The nearest f16, were there no largest.
    #[inline(always)]
    pub fn round_to_f16(self) -> Self {
        // A number whose last place is that of the f16.
        let rounder = (lanes!(|i| f32::from_bits(self.0[i].to_bits() & 0x7f80_0000)) * 8192.0).max(0.5);
        let magnitude = self.abs() + rounder - rounder;
        lanes!(|i| magnitude.0[i].copysign(self.0[i])) + 0.0
    }

    /// `self / divisor`, or `otherwise` where the divisor is zero.
    #[inline(always)]
    pub fn over(self, divisor: Self, otherwise: impl Into<Self>) -> Self {
        divisor.abs().if_below(f32::MIN_POSITIVE, otherwise, self / divisor)
    }

    /// The low bytes of small integers.
    #[inline(always)]
    pub fn bytes(self) -> [u8; LANES] {
        let mut bytes = [0; LANES];
        for (byte, integer) in bytes.iter_mut().zip((self + ROUNDER).0) {
            *byte = integer.to_bits() as u8;
        }
        bytes
    }

    /// In each run of `run` lanes, a power of two, gives all of them their sum.
    #[inline(always)]
    pub fn sum_within(mut self, run: usize) -> Self {
        for level in 0..run.ilog2() {
            self = self + lanes!(|i| self.0[i ^ 1 << level]);
        }
        self
    }

    /// In each run of `run` lanes, gives all of them the first value of the largest magnitude.
    #[inline(always)]
    pub fn peak_within(mut self, run: usize) -> Self {
        for lanes in self.0.chunks_exact_mut(run) {
            lanes.fill(lanes.iter().fold(0.0, |peak: f32, &lane| if peak.abs() < lane.abs() { lane } else { peak }));
        }
        self
    }
}

/// Up to sixteen groups of `LEN` values, each in a lane of its own. The other lanes hold `rest`.
#[inline(always)]
pub fn by_lane<const LEN: usize>(values: &[f32], rest: f32) -> [Lanes; LEN] {
    let mut all = [Lanes::from(rest); LEN];
    for (part, rows) in all.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        for (row, group) in rows.iter_mut().zip(values.as_chunks::<LEN>().0) {
            *row = Lanes(group.as_chunks().0[part]);
        }
        transpose(rows);
    }
    all
}

/// Swaps rows and lanes, by interleaving the two halves of the rows four times.
#[inline(always)]
fn transpose(rows: &mut [Lanes; LANES]) {
    for _ in 0..LANES.ilog2() {
        let before = *rows;
        for (row, pair) in rows.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            pair[0] = lanes!(|i| before[row + i % 2 * 8].0[i / 2]);
            pair[1] = lanes!(|i| before[row + i % 2 * 8].0[i / 2 + 8]);
        }
    }
}
