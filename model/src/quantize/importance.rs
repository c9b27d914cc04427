//! The importance of a matrix's columns, which is worked out when the matrix is first read.

use std::sync::{
    Mutex, OnceLock, PoisonError,
    atomic::{AtomicUsize, Ordering},
};

use castiron_graph::{Bytes, WeightType};
use castiron_quant::Columns;

use crate::tensor::Tensor;

/// The rows that a thread adds up at a time.
const BAND: usize = 128;

/// For a float matrix, or for each of a stack.
pub(super) struct Importance {
    stored: WeightType,
    bytes: Bytes,
    rows: usize,
    width: usize,
    surveys: Vec<Survey>,
}

/// One pass over a matrix. All its readers need the result, so they share the work. A thread pool could not: a worker
/// that waits in it may take up another read of the same matrix, and so wait for itself.
#[derive(Default)]
struct Survey {
    next_band: AtomicUsize,
    bands: Vec<OnceLock<()>>,
    totals: Mutex<Option<Columns>>,
    factors: OnceLock<Vec<f32>>,
}

impl Importance {
    /// `None` unless the tensor has rows and columns.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let &[ref outer @ .., rows @ (1..), width @ (1..)] = &tensor.shape[..] else { return None };
        let survey = |_| Survey { bands: vec![OnceLock::new(); rows.div_ceil(BAND)], ..Survey::default() };
        let surveys = (0..outer.iter().product()).map(survey).collect();
        Some(Self { stored: tensor.weight_type, bytes: tensor.bytes.clone(), rows, width, surveys })
    }

    /// Gives the factors of the weights from `place` on.
    pub fn fill(&self, mut place: usize, mut out: &mut [f32]) {
        while !out.is_empty() {
            let factors = &self.factors(place / self.width / self.rows)[place % self.width..];
            let (run, rest) = out.split_at_mut(factors.len().min(out.len()));
            run.copy_from_slice(&factors[..run.len()]);
            (place, out) = (place + run.len(), rest);
        }
    }

    fn factors(&self, matrix: usize) -> &[f32] {
        let Survey { next_band, bands, totals, factors } = &self.surveys[matrix];
        let totals = || totals.lock().unwrap_or_else(PoisonError::into_inner);
        let finish = |band: usize| {
            bands[band].get_or_init(|| {
                let columns = self.band(matrix, band);
                totals().get_or_insert_with(|| Columns::new(self.width)).merge(columns);
            });
        };
        if factors.get().is_none() {
            let claims = std::iter::repeat_with(|| next_band.fetch_add(1, Ordering::Relaxed));
            claims.take_while(|&band| band < bands.len()).for_each(finish);
        }
        factors.get_or_init(|| {
            (0..bands.len()).for_each(finish);
            totals().take().expect("a matrix has a band").importance()
        })
    }

    fn band(&self, matrix: usize, band: usize) -> Columns {
        let (mut columns, mut values) = (Columns::new(self.width), vec![0.0; self.width]);
        let row_bytes = self.width * self.stored.block_bytes();
        let [start, end] = [band, band + 1].map(|band| (matrix * self.rows + self.rows.min(band * BAND)) * row_bytes);
        // Rows that cannot be read are reported when they are encoded.
        for row in self.bytes.read(start..end).unwrap_or_default().chunks_exact(row_bytes) {
            self.stored.decode(row, &mut values);
            columns.add(&values);
        }
        columns
    }
}
