//! Writes the shaping of a step's outputs for the kernels to read.

use castiron_graph::{Input, Limits, MOST_BIASES, MOST_LIKELIEST, Step};

use super::args::{Rules, Scored, Seen};
use crate::{
    args::{Address, Choice},
    step_info::{CHUNK_BYTES, Writer},
};

/// A bound on what [`write`] takes for any step with rows of this width.
pub(crate) fn most_bytes(limits: &Limits, width: usize) -> usize {
    let lists = width.div_ceil(32) * size_of::<u32>()
        + MOST_BIASES.min(width) * size_of::<Scored>()
        + limits.context.min(width) * size_of::<Seen>();
    let spans = limits.sequences.min(limits.outputs);
    (limits.shaped_outputs() * size_of::<Rules>() + spans * (lists + 3 * CHUNK_BYTES)).next_multiple_of(CHUNK_BYTES)
        + CHUNK_BYTES
}

/// Lays out the rules of a checked step, filled up to `outputs`, and then their lists. Gives the size of it all.
///
/// Each output has [`MOST_LIKELIEST`] places from `likeliest` on.
pub(crate) fn write(step: &Step, outputs: usize, width: usize, likeliest: Address<Choice>, mut to: Writer) -> usize {
    to.used = (outputs * size_of::<Rules>()).next_multiple_of(CHUNK_BYTES);
    let mut rules = Vec::with_capacity(outputs);
    for span in step.spans.iter().filter(|span| span.outputs > 0) {
        let Some(shaping) = &span.shaping else {
            rules.resize(rules.len() + span.outputs, Rules::default());
            continue;
        };
        let biases: Vec<_> = shaping.biases.iter().map(|&(token, score)| Scored { score, token }).collect();
        let seen = shaping.seen.iter().map(|&(token, times)| Seen { token, times: times.min(1 << 30) as i32 });
        let seen: Vec<_> = seen.collect();
        let common = Rules {
            mask: shaping.mask.as_ref().map(|mask| to.append(mask)).unwrap_or_default(),
            biases: to.append(&biases),
            seen: to.append(&seen),
            is_shaped: 1,
            bias_count: biases.len() as i32,
            seen_count: seen.len() as i32,
            repetition: shaping.repetition,
            presence: shaping.presence,
            frequency: shaping.frequency,
            top_k: shaping.top_k as f32,
            top_p: shaping.top_p,
            min_p_nats: -shaping.min_p.ln(),
            likeliest_count: shaping.likeliest.min(width) as i32,
            ..Rules::default()
        };
        for output in 0..span.outputs {
            let fresh_rows = if matches!(span.input, Input::Values(_)) { 0 } else { output };
            rules.push(Rules {
                likeliest: likeliest.offset(rules.len() * MOST_LIKELIEST * size_of::<Choice>()),
                fresh_rows: fresh_rows as i32 + i32::from(matches!(span.input, Input::Chosen(_))),
                ..common
            });
        }
    }
    rules.resize(outputs, Rules::default());
    let used = std::mem::take(&mut to.used);
    to.append(&rules);
    used
}
