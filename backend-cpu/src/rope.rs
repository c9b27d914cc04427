//! Rotary position embedding.

use castiron_graph::{Pairing, Result, Rope, Row};
use rayon::prelude::*;

use crate::buffer::{reserve, size};

/// The sines and cosines of a step's rows, which all layers with the same RoPE share.
pub struct Angles {
    /// What `table` was computed for in this step.
    rope: Option<Rope>,
    /// For each row, a head's worth: the cosines and then the sines.
    table: Vec<f32>,
}

/// Turns the heads of a step's rows.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    table: &'a [f32],
    pairing: Pairing,
}

impl Angles {
    pub fn new(rows: usize, head_dim: usize) -> Result<Self> {
        Ok(Self { rope: None, table: reserve(size([rows, head_dim]))? })
    }

    /// Must be called between steps.
    pub fn forget(&mut self) {
        self.rope = None;
    }

    pub fn rotation(&mut self, rope: &Rope, rows: &[Row]) -> Rotation<'_> {
        if self.rope.as_ref() != Some(rope) {
            self.table.resize(rows.len() * rope.head_dim, 0.0);
            self.table.par_chunks_mut(rope.head_dim).zip(rows).for_each(|(table, row)| {
                let (cosines, sines) = table.split_at_mut(rope.head_dim / 2);
                for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(rope.frequencies.iter()) {
                    // In f32, the angle itself would be wrong at long contexts.
                    let (exact_sine, exact_cosine) = (row.position as f64 * frequency).sin_cos();
                    (*cosine, *sine) = (exact_cosine as f32, exact_sine as f32);
                }
            });
            self.rope = Some(rope.clone());
        }
        Rotation { table: &self.table, pairing: rope.pairing }
    }
}

impl Rotation<'_> {
    #[inline(always)]
    pub fn turn(self, row: usize, head: &mut [f32]) {
        let (cosines, sines) = self.table[row * head.len()..][..head.len()].split_at(head.len() / 2);
        let turn =
            |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        let angles = cosines.iter().zip(sines);
        match self.pairing {
            Pairing::Adjacent => {
                head.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| turn(a, b, angle))
            }
            Pairing::Halves => {
                let (first, second) = head.split_at_mut(cosines.len());
                first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
            }
        }
    }
}
