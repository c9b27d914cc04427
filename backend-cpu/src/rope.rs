//! Rotary position embedding.

use castiron_graph::{Error, Pairing, Result, Rope, Row};

use crate::{
    buffer::{reserve, size},
    cores::Cores,
    simd::Simd,
};

/// A sine or a cosine costs about as much as light arithmetic on this many values.
const ANGLE_COST: usize = 64;

/// The sines and cosines of a step's rows for each of a graph's RoPEs, which its layers share.
#[derive(Default)]
pub struct Angles(Vec<Table>);

struct Table {
    rope: Rope,
    /// For each row, the cosines and then the sines. Empty until a step needs them.
    values: Vec<f32>,
}

/// Turns the heads of a step's rows.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    table: &'a [f32],
    pairs: usize,
    pairing: Pairing,
}

impl Angles {
    /// Makes room for a RoPE, unless there is already.
    pub fn add(&mut self, rope: &Rope, rows: usize) -> Result<()> {
        if !(rope.gain.is_finite()
            && [false, true].iter().all(|&long| rope.frequencies_for(long).iter().all(|x| x.is_finite())))
        {
            return Err(Error::Shape("rope: a frequency or the gain is not finite".into()));
        }
        if self.index(rope).is_none() {
            self.0.push(Table { rope: rope.clone(), values: reserve(size([rows, 2, rope.frequencies.len()]))? });
        }
        Ok(())
    }

    fn index(&self, rope: &Rope) -> Option<usize> {
        self.0.iter().position(|table| table.rope == *rope)
    }

    /// Must be called between steps.
    pub fn forget(&mut self) {
        self.0.iter_mut().for_each(|table| table.values.clear());
    }

    pub fn rotation<S: Simd>(&mut self, cores: Cores<S>, rope: &Rope, rows: &[Row]) -> Rotation<'_> {
        let index = self.index(rope).expect("the plan added every RoPE");
        let (Table { rope, values }, pairs) = (&mut self.0[index], rope.frequencies.len());
        if values.len() != rows.len() * 2 * pairs {
            values.resize(rows.len() * 2 * pairs, 0.0);
            cores.rows(values, 2 * pairs, 2 * pairs * ANGLE_COST, |index, values| {
                let row = rows[index];
                let ((cosines, sines), gain) = (values.split_at_mut(pairs), f64::from(rope.gain));
                for ((cosine, sine), frequency) in
                    cosines.iter_mut().zip(sines).zip(&**rope.frequencies_for(row.span.long))
                {
                    // In f32, the angle itself would be wrong at long contexts.
                    let (exact_sine, exact_cosine) = (row.position as f64 * frequency).sin_cos();
                    (*cosine, *sine) = ((gain * exact_cosine) as f32, (gain * exact_sine) as f32);
                }
            });
        }
        Rotation { table: values, pairs, pairing: rope.pairing }
    }
}

impl Rotation<'_> {
    #[inline(always)]
    pub fn turn(self, row: usize, head: &mut [f32]) {
        let (cosines, sines) = self.table[row * 2 * self.pairs..][..2 * self.pairs].split_at(self.pairs);
        let turn =
            |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        let angles = cosines.iter().zip(sines);
        match self.pairing {
            Pairing::Adjacent => {
                head.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| turn(a, b, angle))
            }
            Pairing::Halves => {
                let (first, second) = head.split_at_mut(self.pairs);
                first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
            }
        }
    }
}
