//! The ops that no fusion took, each of which works a row at a time.

use castiron_graph::{Node, Op, Row, Rows, Signature, Step};
use rayon::prelude::*;

use crate::{math, rope::Angles, simd::Simd, workspace::Inputs};

/// The values that a thread takes at least, which is about the cost of handing it the work.
const LEAST_TASK: usize = 1 << 13;

/// The step in hand.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub signature: Signature,
    pub step: &'a Step,
    pub rows: &'a [Row<'a>],
}

/// Copies each row of `$source` to `$result`, and then changes it there.
macro_rules! each_row {
    ($simd:expr, $source:expr, $result:expr, $width:expr, |$index:pat_param, $row:ident| $change:expr) => {{
        let rows = $result.par_chunks_mut($width).zip($source.par_chunks($width)).enumerate();
        rows.with_min_len(LEAST_TASK.div_ceil($width)).for_each(|($index, ($row, source))| {
            $row.copy_from_slice(source);
            $simd.enable(
                #[inline(always)]
                || $change,
            )
        })
    }};
}

pub fn run<S: Simd>(simd: S, node: &Node, batch: Batch, inputs: &Inputs, result: &mut [f32], angles: &mut Angles) {
    let (width, spans) = (node.width, &batch.step.spans);
    match &node.op {
        Op::Input => copy_rows(spans.iter().flat_map(|span| span.input.values().chunks(width)), result, width),
        Op::SelectOutputs(x) => {
            let outputs = batch.signature.output_rows(batch.step, inputs.get(*x), Rows::All, width);
            copy_rows(outputs.map(|(_, row)| row), result, width);
        }
        Op::Embed(table) => {
            let tokens: Vec<u32> = spans.iter().flat_map(|span| span.input.tokens()).copied().collect();
            result.par_chunks_mut(width).zip(tokens).for_each(|(row, token)| {
                table.decode_row(token as usize, row);
                math::scale(row, table.scale());
            });
        }
        Op::RmsNorm(x, norm) => each_row!(simd, inputs.get(*x), result, width, |_, row| math::rms_norm(row, norm)),
        Op::Bias(x, bias) => each_row!(simd, inputs.get(*x), result, width, |_, row| math::add(row, bias)),
        Op::Add(a, b) => each_row!(simd, inputs.get(*a), result, width, |index, row| {
            math::add(row, &inputs.get(*b)[index * width..])
        }),
        Op::Mul(a, b) => each_row!(simd, inputs.get(*a), result, width, |index, row| {
            row.iter_mut().zip(&inputs.get(*b)[index * width..]).for_each(|(a, b)| *a *= b)
        }),
        Op::Activate(x, activation) => each_row!(simd, inputs.get(*x), result, width, |_, row| {
            for value in row {
                *value = math::activate(simd, *activation, *value);
            }
        }),
        Op::Scale(x, factor) => each_row!(simd, inputs.get(*x), result, width, |_, row| math::scale(row, *factor)),
        Op::SoftCap(x, cap) => each_row!(simd, inputs.get(*x), result, width, |_, row| math::soft_cap(simd, row, *cap)),
        Op::Columns(x, columns) => {
            let source = inputs.get(*x);
            let sources = source.par_chunks(source.len() / (result.len() / width));
            result.par_chunks_mut(width).zip(sources).with_min_len(LEAST_TASK.div_ceil(width)).for_each(
                |(row, source)| {
                    row.iter_mut().zip(&**columns).for_each(|(value, &column)| *value = source[column as usize]);
                },
            );
        }
        Op::Softmax(x) => each_row!(simd, inputs.get(*x), result, width, |_, row| math::softmax(simd, row)),
        Op::Rope(x, rope) => {
            let rotation = angles.rotation(rope, batch.rows);
            each_row!(simd, inputs.get(*x), result, width, |index, row| {
                row.chunks_exact_mut(rope.head_dim).for_each(|head| rotation.turn(index, head))
            })
        }
        _ => unreachable!("the other ops have stages of their own"),
    }
}

fn copy_rows<'a>(rows: impl Iterator<Item = &'a [f32]>, result: &mut [f32], width: usize) {
    result.chunks_mut(width).zip(rows).for_each(|(result, row)| result.copy_from_slice(row));
}
