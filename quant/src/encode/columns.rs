//! How much each column of a matrix matters, judged from the matrix alone.
//!
//! A few of a transformer's activations are tens or hundreds of times the rest, so their columns make most of a matmul's
//! error. Training leaves two marks on such a column. Most rows keep their weights in it small, while the few that read
//! it have large ones. Or all rows lean the same way in it, so that it serves as a bias.

use super::lanes::widest;

/// The factor on a column whose weights all have one sign.
const LEAN_IMPORTANCE: f64 = 100.0;
/// Over the number of rows, the squared lean that chance seldom exceeds: twice its standard deviation.
const CHANCE_LEAN: f64 = 6.0;
/// Bounds what a column that is misjudged can cost its group.
const MOST_IMPORTANCE: f64 = 1000.0;

/// Adding this leaves a weight in the low bits, in units of 2^-30.
const TO_FIXED: f64 = 1.5 * (1 << 22) as f64;

/// Totals over some rows of a matrix. They are integers, so the rows' order does not change them.
///
/// ```
/// use castiron_quant::Columns;
///
/// let mut columns = Columns::new(3);
/// columns.add(&[1.0, -1.0, 0.25, -1.0, 1.0, -0.25]);
/// assert_eq!(columns.importance(), [1.0, 1.0, 16.0]);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Columns {
    rows: usize,
    sums: Vec<i64>,
    magnitudes: Vec<i64>,
    /// The bits of the largest magnitudes.
    peaks: Vec<u32>,
}

impl Columns {
    /// For rows of `width` weights, with none added.
    pub fn new(width: usize) -> Self {
        Self { rows: 0, sums: vec![0; width], magnitudes: vec![0; width], peaks: vec![0; width] }
    }

    /// Adds whole rows.
    pub fn add(&mut self, rows: &[f32]) {
        for row in rows.chunks_exact(self.sums.len().max(1)) {
            self.rows += 1;
            widest(
                #[inline(always)]
                || {
                    for (&weight, (sum, magnitude, peak)) in row.iter().zip(self.totals()) {
                        let fixed = (f64::from(weight) + TO_FIXED).to_bits().wrapping_sub(TO_FIXED.to_bits()) as i64;
                        (*sum, *magnitude) = (sum.wrapping_add(fixed), magnitude.wrapping_add(fixed.wrapping_abs()));
                        *peak = weight.abs().to_bits().max(*peak);
                    }
                },
            );
        }
    }

    /// Adds the rows that were added to `other`, which has the same width.
    pub fn merge(&mut self, mut other: Self) {
        self.rows += other.rows;
        for (own, other) in self.totals().zip(other.totals()) {
            (*own.0, *own.1) = (own.0.wrapping_add(*other.0), own.1.wrapping_add(*other.1));
            *own.2 = *other.2.max(own.2);
        }
    }

    /// Each column's factor for [`encode_by_importance`](crate::WeightType::encode_by_importance), from 1 to 1,000.
    pub fn importance(&self) -> Vec<f32> {
        // One power of the magnitude makes the peak relative to its column, and the other favours small columns.
        let spike = |(&peak, &total): (&u32, &i64)| f64::from(f32::from_bits(peak)) / square(total as f64);
        let spikes = self.peaks.iter().zip(&self.magnitudes).map(spike);
        let usual = median(spikes.clone().filter(|spike| spike.is_finite()).collect());
        let leans = self.sums.iter().zip(&self.magnitudes).map(|(&sum, &total)| sum as f64 / total as f64);
        // `max` turns the NaN of a column of zeros into its bound.
        let importance = |(spike, lean): (f64, f64)| {
            let beyond_chance = (square(lean) - CHANCE_LEAN / self.rows as f64).max(0.0);
            (square(spike / usual).max(1.0) + LEAN_IMPORTANCE * beyond_chance).min(MOST_IMPORTANCE) as f32
        };
        spikes.zip(leans).map(importance).collect()
    }

    #[inline(always)]
    fn totals(&mut self) -> impl Iterator<Item = (&mut i64, &mut i64, &mut u32)> {
        let totals = self.sums.iter_mut().zip(&mut self.magnitudes).zip(&mut self.peaks);
        totals.map(|((sum, magnitude), peak)| (sum, magnitude, peak))
    }
}

fn square(x: f64) -> f64 {
    x * x
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    if values.is_empty() { f64::NAN } else { *values.select_nth_unstable_by(middle, f64::total_cmp).1 }
}
