//! Parts of weights. Codes and scales stay as they are, and nothing is read until a backend asks.

use std::{ops::Range, sync::Arc};

use crate::{Bytes, Error, Result, Vector, Weight};

/// The ranges, counted in things that are `size` times smaller.
pub(super) fn scaled(ranges: &[Range<usize>], size: usize) -> Vec<Range<usize>> {
    ranges.iter().map(|range| range.start * size..range.end * size).collect()
}

pub(super) fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}

pub(super) fn elements(vector: &[f32], ranges: &[Range<usize>]) -> Vector {
    ranges.iter().flat_map(|range| &vector[range.clone()]).copied().collect()
}

pub(super) fn rows(weight: &Weight, ranges: &[Range<usize>]) -> Result<Arc<Weight>> {
    let (size, outside) = (weight.row_bytes(), || Error::Shape(format!("{}: has no rows {ranges:?}", weight.name())));
    let parts = scaled(ranges, size).into_iter().map(|range| weight.bytes().slice(range));
    let parts: Vec<Bytes> = parts.collect::<Option<_>>().ok_or_else(outside)?;
    let bytes = match &parts[..] {
        [only] => only.clone(),
        _ => Bytes::deferred(total(ranges) * size, size, parts.clone(), move |first, mut out| {
            let mut skipped = first * size;
            for part in &parts {
                let start = skipped.min(part.len());
                let (here, rest) = out.split_at_mut(out.len().min(part.len() - start));
                if !here.is_empty() {
                    here.copy_from_slice(&part.read(start..start + here.len())?);
                }
                (skipped, out) = (skipped - start, rest);
            }
            Ok(())
        }),
    };
    part_of(weight, total(ranges), weight.inputs(), bytes)
}

/// The ranges must hold whole blocks.
pub(super) fn columns(weight: &Arc<Weight>, ranges: &[Range<usize>]) -> Result<Arc<Weight>> {
    let (block_len, block_bytes) = (weight.weight_type().block_len(), weight.weight_type().block_bytes());
    let blocks: Vec<_> = ranges.iter().map(|range| range.start / block_len..range.end / block_len).collect();
    let (kept, whole) = (scaled(&blocks, block_bytes), weight.clone());
    let size = total(&kept);
    let bytes = Bytes::deferred(weight.outputs() * size, size, vec![weight.bytes().clone()], move |first, mut out| {
        for row in whole.rows(first..first + out.len() / size)?.chunks_exact(whole.row_bytes()) {
            for range in &kept {
                let here;
                (here, out) = out.split_at_mut(range.len());
                here.copy_from_slice(&row[range.clone()]);
            }
        }
        Ok(())
    });
    part_of(weight, weight.outputs(), total(ranges), bytes)
}

fn part_of(whole: &Weight, outputs: usize, inputs: usize, bytes: Bytes) -> Result<Arc<Weight>> {
    Ok(Weight::new(whole.name(), whole.weight_type(), outputs, inputs, bytes)?.scaled(whole.scale()).into())
}
