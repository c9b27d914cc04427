//! Arithmetic on rows, written so that the compiler vectorises it.

use castiron_graph::{Activation, Gating, Norm};

use crate::simd::Simd;

/// `e^x` to within a few units in the last place, with no branch or call. Results below `1e-37` are zero.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    // Two parts of ln 2, the first of which multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = simd.scalar_mul_add(x, std::f32::consts::LOG2_E, ROUNDER);
    let exponent = shifted - ROUNDER;
    let rest = simd.scalar_mul_add(exponent, -LN_2[1], simd.scalar_mul_add(exponent, -LN_2[0], x));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.scalar_mul_add(series, rest, coefficient);
    }
    let result = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let result = if x < -86.0 { 0.0 } else { result };
    if x > 88.0 { f32::INFINITY } else { result }
}

/// Added to a float below 2^22, this leaves the nearest integer in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Silu => x / (1.0 + exp(simd, -x)),
        Activation::GeluTanh => x / (1.0 + exp(simd, -1.595_769 * (x + 0.044715 * x * x * x))),
        Activation::Sigmoid => 1.0 / (1.0 + exp(simd, -x)),
    }
}

/// Combines a function of each value in sixteen independent lanes, and so in the same order on every processor.
#[inline(always)]
fn reduce(values: &[f32], identity: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (runs, rest) = values.as_chunks::<16>();
    let mut lanes = [identity; 16];
    for run in runs {
        for lane in 0..16 {
            lanes[lane] = combine(lanes[lane], term(run[lane]));
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    let mut result = lanes[0];
    for &value in rest {
        result = combine(result, term(value));
    }
    result
}

#[inline(always)]
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

/// Passes over NaN.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a })
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    let mut bits = 0;
    for value in values {
        bits = value.abs().to_bits().max(bits);
    }
    f32::from_bits(bits)
}

/// Replaces each value with `e^(value - top)`, and gives their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, values: &mut [f32], top: f32) -> f32 {
    for value in values.iter_mut() {
        *value = exp(simd, *value - top);
    }
    sum(values, |x| x)
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub fn add(values: &mut [f32], addends: &[f32]) {
    for (value, addend) in values.iter_mut().zip(addends) {
        *value += addend;
    }
}

#[inline(always)]
pub fn add_scaled(values: &mut [f32], addends: &[f32], factor: f32) {
    for (value, addend) in values.iter_mut().zip(addends) {
        *value += factor * addend;
    }
}

/// Over each run of as many values as there are gains.
#[inline(always)]
pub fn rms_norm(row: &mut [f32], norm: &Norm) {
    for run in row.chunks_exact_mut(norm.gains.len()) {
        apply_gains(run, &norm.gains, inverse_rms(run, norm.epsilon));
    }
}

#[inline(always)]
pub fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    (sum(values, |x| x * x) / values.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
pub fn apply_gains(values: &mut [f32], gains: &[f32], factor: f32) {
    for (value, gain) in values.iter_mut().zip(gains) {
        *value *= factor * gain;
    }
}

#[inline(always)]
pub fn softmax<S: Simd>(simd: S, values: &mut [f32]) {
    let total = exponentiate(simd, values, largest(values));
    scale(values, total.recip());
}

/// Replaces each value with `cap * tanh(value / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, values: &mut [f32], cap: f32) {
    for value in values {
        let x = *value / cap;
        // Near zero the difference would cancel, so there the series serves.
        let mut series = 62.0 / 2835.0;
        for coefficient in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
            series = simd.scalar_mul_add(series, x * x, coefficient);
        }
        let far = cap * (1.0 - 2.0 / (exp(simd, 2.0 * x) + 1.0));
        *value = if x.abs() < 0.3 { *value * series } else { far };
    }
}

/// Replaces each of `ups` with what it and its gate make.
#[inline(always)]
pub fn gate<S: Simd>(simd: S, gating: Gating, gates: &[f32], ups: &mut [f32]) {
    macro_rules! each {
        (|$gate:ident, $up:ident| $value:expr) => {
            for (result, &$gate) in ups.iter_mut().zip(gates) {
                let $up = *result;
                *result = $value;
            }
        };
    }
    match gating {
        Gating::Plain(Activation::Silu) => each!(|gate, up| up * activate(simd, Activation::Silu, gate)),
        Gating::Plain(activation) => each!(|gate, up| up * activate(simd, activation, gate)),
        Gating::Clamped { slope, limit } => each!(|gate, up| {
            let gate = if gate > limit { limit } else { gate };
            let up = if up.abs() > limit { limit.copysign(up) } else { up };
            gate * activate(simd, Activation::Sigmoid, slope * gate) * (up + 1.0)
        }),
    }
}

/// NaN unless every logit is finite.
#[inline(always)]
pub fn log_probability<S: Simd>(simd: S, logits: &[f32], token: usize) -> f32 {
    let (top, mut total) = (largest(logits), 0.0);
    for logits in logits.chunks(1024) {
        let mut terms = [0.0; 1024];
        for (term, logit) in terms.iter_mut().zip(logits) {
            // The product is NaN for minus infinity, which `exp` would hide.
            *term = exp(simd, logit - top) + logit * 0.0;
        }
        total += sum(&terms, |x| x);
    }
    logits[token] - top - total.ln()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn exp_is_close_over_its_whole_range() {
        for x in (-86_000..88_000).map(|thousandths| thousandths as f32 / 1000.0) {
            assert!((f64::from(exp(Portable, x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
        }
        assert_eq!([f32::NEG_INFINITY, -1e9, 0.0, 1e9].map(|x| exp(Portable, x)), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp(Portable, f32::NAN).is_nan());
    }
}
