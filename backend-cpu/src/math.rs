//! Arithmetic on rows, a vector at a time.

use castiron_graph::{Activation, Gating, Norm};

use crate::simd::{MOST_LANES, Simd};

/// Added to a float below 2^22, this leaves the nearest integer in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// Fewer values than a vector holds, with `filler` in the other lanes.
#[inline(always)]
fn load_rest<S: Simd>(simd: S, values: &[f32], filler: f32) -> S::Floats {
    let mut lanes = [filler; MOST_LANES];
    lanes[..values.len()].copy_from_slice(values);
    simd.load(&lanes)
}

/// Replaces the values with an expression of them, and of those at the same places in other slices.
macro_rules! update {
    ($simd:ident, |$value:ident in $values:ident $(, $other:ident in $others:ident)*| $new:expr) => {{
        let whole = $values.len() / S::LANES * S::LANES;
        $(let $others = &$others[..$values.len()];)*
        for start in (0..whole / S::LANES).map(|vector| vector * S::LANES) {
            let $value = $simd.load(&$values[start..]);
            $(let $other = $simd.load(&$others[start..]);)*
            $simd.store($new, &mut $values[start..]);
        }
        if whole < $values.len() {
            let ($value, mut lanes) = (load_rest($simd, &$values[whole..], 0.0), [0.0; MOST_LANES]);
            $(let $other = load_rest($simd, &$others[whole..], 0.0);)*
            $simd.store($new, &mut lanes);
            let rest = &mut $values[whole..];
            rest.copy_from_slice(&lanes[..rest.len()]);
        }
    }};
}

/// Folds the values into one vector. Its lanes start as `filler`, which also stands for missing values.
macro_rules! fold {
    ($simd:ident, $filler:expr, |$lanes:ident, $value:ident in $values:ident| $new:expr) => {{
        let (vectors, mut $lanes) = ($values.chunks_exact(S::LANES), $simd.splat($filler));
        let rest = vectors.remainder();
        for vector in vectors {
            let $value = $simd.load(vector);
            $lanes = $new;
        }
        if !rest.is_empty() {
            let $value = load_rest($simd, rest, $filler);
            $lanes = $new;
        }
        $lanes
    }};
}

/// The polynomial with these coefficients, the highest power's first.
#[inline(always)]
fn polynomial<S: Simd, const TERMS: usize>(simd: S, x: S::Floats, coefficients: [f32; TERMS]) -> S::Floats {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

/// `e^x` to within a few units in the last place. Results below `1e-37` are zero.
#[inline(always)]
fn exps<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Two parts of ln 2, the first of which multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    // The low bits of this are the biased exponent of the result.
    let shifted = simd.mul_add(x, simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER + 127.0));
    let exponent = simd.add(shifted, simd.splat(-ROUNDER - 127.0));
    let rest = simd.mul_add(exponent, simd.splat(-LN_2[1]), simd.mul_add(exponent, simd.splat(-LN_2[0]), x));
    let series = polynomial(simd, rest, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let result = simd.mul(series, simd.reinterpret(simd.shift_left(simd.bits(shifted), 23)));
    let result = simd.if_less(x, simd.splat(-86.0), simd.splat(0.0), result);
    simd.if_less(simd.splat(88.0), x, simd.splat(f32::INFINITY), result)
}

/// The same for one value.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    let mut lanes = [0.0; MOST_LANES];
    simd.store(exps(simd, simd.splat(x)), &mut lanes);
    lanes[0]
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: f32) -> f32 {
    (1.0 + exp(simd, -x)).recip()
}

/// `value * sigmoid(slope * x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, value: S::Floats, slope: f32, x: S::Floats) -> S::Floats {
    simd.div(value, simd.add(simd.splat(1.0), exps(simd, simd.mul(simd.splat(-slope), x))))
}

#[inline(always)]
fn activated<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    let (value, argument) = match activation {
        Activation::Silu => (x, x),
        Activation::GeluTanh => (x, simd.mul(x, polynomial(simd, simd.mul(x, x), [1.595_769 * 0.044715, 1.595_769]))),
        Activation::Sigmoid => (simd.splat(1.0), x),
    };
    times_sigmoid(simd, value, 1.0, argument)
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, values: &mut [f32]) {
    update!(simd, |x in values| activated(simd, activation, x));
}

/// Replaces each of `ups` with what it and its gate make.
#[inline(always)]
pub fn gate<S: Simd>(simd: S, gating: Gating, gates: &[f32], ups: &mut [f32]) {
    match gating {
        Gating::Plain(activation) => {
            update!(simd, |up in ups, gate in gates| simd.mul(up, activated(simd, activation, gate)))
        }
        Gating::Clamped { slope, limit } => update!(simd, |up in ups, gate in gates| {
            let (most, least) = (simd.splat(limit), simd.splat(-limit));
            let (gate, up) = (simd.if_less(most, gate, most, gate), simd.if_less(most, up, most, up));
            let up = simd.if_less(up, least, least, up);
            times_sigmoid(simd, simd.mul_add(gate, up, gate), slope, gate)
        }),
    }
}

/// Replaces each value with `cap * tanh(value / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, values: &mut [f32], cap: f32) {
    update!(simd, |value in values| {
        let x = simd.div(value, simd.splat(cap));
        let far = simd.mul(simd.add(times_sigmoid(simd, simd.splat(2.0), 2.0, x), simd.splat(-1.0)), simd.splat(cap));
        // Near zero that difference would cancel, so there the series serves.
        let square = simd.mul(x, x);
        let series = polynomial(simd, square, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
        simd.if_less(square, simd.splat(0.09), simd.mul(value, series), far)
    });
}

#[inline(always)]
pub fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    simd.total(fold!(simd, 0.0, |sums, x in values| simd.add(sums, x)))
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    simd.total(fold!(simd, 0.0, |sums, x in values| simd.mul_add(x, x, sums)))
}

/// Passes over NaN.
#[inline(always)]
pub fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    simd.top(fold!(simd, f32::NEG_INFINITY, |tops, x in values| simd.if_less(tops, x, x, tops)))
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn largest_magnitude<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let tops = fold!(simd, 0.0, |tops, x in values| {
        simd.reinterpret(simd.max_words(simd.bits(tops), simd.mask(simd.bits(x), i32::MAX)))
    });
    f32::from_bits(simd.top_word(simd.bits(tops)) as u32)
}

/// Replaces each value with `e^(value - top)`, and gives their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, values: &mut [f32], top: f32) -> f32 {
    update!(simd, |x in values| exps(simd, simd.add(x, simd.splat(-top))));
    sum(simd, values)
}

#[inline(always)]
pub fn softmax<S: Simd>(simd: S, values: &mut [f32]) {
    let total = exponentiate(simd, values, largest(simd, values));
    scale(simd, values, total.recip());
}

#[inline(always)]
pub fn scale<S: Simd>(simd: S, values: &mut [f32], factor: f32) {
    update!(simd, |x in values| simd.mul(x, simd.splat(factor)));
}

/// Like every slice of operands here, `addends` may be longer than the values.
#[inline(always)]
pub fn add<S: Simd>(simd: S, values: &mut [f32], addends: &[f32]) {
    update!(simd, |x in values, addend in addends| simd.add(x, addend));
}

#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, values: &mut [f32], addends: &[f32], factor: f32) {
    update!(simd, |x in values, addend in addends| simd.mul_add(addend, simd.splat(factor), x));
}

#[inline(always)]
pub fn add_products<S: Simd>(simd: S, values: &mut [f32], lefts: &[f32], rights: &[f32]) {
    update!(simd, |x in values, left in lefts, right in rights| simd.mul_add(left, right, x));
}

/// Multiplies each value by its gain and the factor.
#[inline(always)]
pub fn apply_gains<S: Simd>(simd: S, values: &mut [f32], gains: &[f32], factor: f32) {
    update!(simd, |x in values, gain in gains| simd.mul(x, simd.mul(gain, simd.splat(factor))));
}

#[inline(always)]
pub fn inverse_rms<S: Simd>(simd: S, values: &[f32], epsilon: f32) -> f32 {
    (sum_of_squares(simd, values) / values.len() as f32 + epsilon).sqrt().recip()
}

/// Over each run of as many values as there are gains.
#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, row: &mut [f32], norm: &Norm) {
    for run in row.chunks_exact_mut(norm.gains.len()) {
        apply_gains(simd, run, &norm.gains, inverse_rms(simd, run, norm.epsilon));
    }
}

/// NaN unless every logit is finite.
#[inline(always)]
pub fn log_probability<S: Simd>(simd: S, logits: &[f32], token: usize) -> f32 {
    let (top, mut total, mut terms) = (largest(simd, logits), 0.0, [0.0; 1024]);
    for logits in logits.chunks(terms.len()) {
        let terms = &mut terms[..logits.len()];
        terms.copy_from_slice(logits);
        // The product is NaN for minus infinity, which `exp` would hide.
        update!(simd, |x in terms| simd.mul_add(x, simd.splat(0.0), exps(simd, simd.add(x, simd.splat(-top)))));
        total += sum(simd, terms);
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
