//! The ops that no fusion took, each of which works a row at a time.

use castiron_graph::{Node, Op, Rows};

use crate::{cores::Cores, math, plan::Batch, rope::Angles, simd::Simd, workspace::Inputs};

pub fn run<S: Simd>(
    cores: Cores<S>,
    node: &Node,
    batch: &Batch,
    inputs: &Inputs,
    result: &mut [f32],
    angles: &mut Angles,
) {
    let (simd, width, spans) = (cores.simd, node.width, &batch.step.spans);
    // Copies each row of a value to the result, and then changes it there.
    macro_rules! each_row {
        ($source:expr, |$index:pat_param, $row:ident| $change:expr) => {{
            let source = inputs.get(*$source);
            cores.rows(
                result,
                width,
                width,
                #[inline(always)]
                |index, $row| {
                    $row.copy_from_slice(&source[index * width..][..width]);
                    let $index = index;
                    $change
                },
            )
        }};
    }
    match &node.op {
        Op::Input => copy_rows(spans.iter().flat_map(|span| span.input.values().chunks(width)), result, width),
        Op::SelectOutputs(x) => {
            let outputs = batch.signature.output_rows(batch.step, inputs.get(*x), Rows::All, width);
            copy_rows(outputs.map(|(_, row)| row), result, width);
        }
        Op::Embed(table) => embed(cores, batch, result, |token, row| {
            table.decode_row(token, row);
            row.iter_mut().for_each(|value| *value *= table.scale());
        }),
        Op::RmsNorm(x, norm) => each_row!(x, |_, row| math::rms_norm(simd, row, norm)),
        Op::Bias(x, bias) => each_row!(x, |_, row| math::add(simd, row, bias)),
        Op::Add(a, b) => each_row!(a, |index, row| math::add(simd, row, &inputs.get(*b)[index * width..])),
        Op::Mul(a, b) => each_row!(a, |index, row| math::apply_gains(simd, row, &inputs.get(*b)[index * width..], 1.0)),
        Op::Activate(x, activation) => each_row!(x, |_, row| math::activate(simd, *activation, row)),
        Op::Scale(x, factor) => each_row!(x, |_, row| math::scale(simd, row, *factor)),
        Op::SoftCap(x, cap) => each_row!(x, |_, row| math::soft_cap(simd, row, *cap)),
        Op::Columns(x, columns) => {
            let (source, source_width) = (inputs.get(*x), inputs.get(*x).len() / (result.len() / width));
            cores.rows(result, width, 4 * width, |index, row| {
                let source = &source[index * source_width..];
                row.iter_mut().zip(&**columns).for_each(|(value, &column)| *value = source[column as usize]);
            });
        }
        Op::Softmax(x) => each_row!(x, |_, row| math::softmax(simd, row)),
        Op::Rope(x, rope) => {
            let rotation = angles.rotation(cores, rope, &batch.rows);
            each_row!(x, |index, row| {
                for head in row.chunks_exact_mut(rope.head_dim) {
                    rotation.turn(index, head);
                }
            })
        }
        _ => unreachable!("the other ops have stages of their own"),
    }
}

/// Fills each row from its token.
pub fn embed<S: Simd>(cores: Cores<S>, batch: &Batch, result: &mut [f32], decode: impl Fn(usize, &mut [f32]) + Sync) {
    let tokens: Vec<u32> = batch.step.spans.iter().flat_map(|span| span.input.tokens()).copied().collect();
    let width = result.len() / tokens.len();
    cores.rows(result, width, 4 * width, |index, row| decode(tokens[index] as usize, row));
}

fn copy_rows<'a>(rows: impl Iterator<Item = &'a [f32]>, result: &mut [f32], width: usize) {
    result.chunks_mut(width).zip(rows).for_each(|(result, row)| result.copy_from_slice(row));
}
