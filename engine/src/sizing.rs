//! Turns a model's options and the device's free memory into the limits of its plan.

use castiron_graph::{Limits, PAGE_POSITIONS};

use crate::{Error, Options, Result};

/// A default context is never cut below this to save memory.
const SHORTEST_DEFAULT_CONTEXT: usize = 4096;

/// What the model and the device bring to the choice.
pub(crate) struct Room {
    pub trained_context: usize,
    pub page_bytes: u64,
    /// Device memory that the weights leave free.
    pub spare_bytes: u64,
    pub default_batch: usize,
}

pub(crate) fn limits(options: &Options, room: &Room) -> Result<Limits> {
    let sequences = options.max_sequences;
    let batch = options.batch.unwrap_or(room.default_batch);
    for (name, value) in [("context", options.context), ("batch", Some(batch)), ("max_sequences", Some(sequences))] {
        if value.is_some_and(|value| value == 0 || value > i32::MAX as usize) {
            return Err(Error::Option(format!("{name} must be between 1 and {}", i32::MAX)));
        }
    }
    let budget = options.cache_bytes.unwrap_or(room.spare_bytes / 2);
    let affordable = (budget / room.page_bytes.max(1)) as usize;
    let context = options.context.unwrap_or_else(|| {
        affordable.saturating_mul(PAGE_POSITIONS).max(SHORTEST_DEFAULT_CONTEXT).min(room.trained_context)
    });
    let per_sequence = context.div_ceil(PAGE_POSITIONS);
    let needed = room.page_bytes.saturating_mul(per_sequence as u64);
    // Whether the device itself has room is for the backend to say, which knows the whole sum.
    if let Some(available) = options.cache_bytes.filter(|&bytes| bytes < needed) {
        return Err(Error::Option(format!(
            "a context of {context} needs {needed} bytes, but cache_bytes is {available}"
        )));
    }
    let rows = batch.min(context).max(sequences);
    Ok(Limits {
        outputs: options.logit_rows.clamp(sequences, rows),
        sequences,
        context,
        pages: affordable.clamp(per_sequence, per_sequence.saturating_mul(sequences)),
        cache_type: options.cache_type,
        ..Limits::for_rows(rows)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// Llama 3 8B, whose positions take 128 KiB each.
    fn size(spare_bytes: u64, options: Options) -> Result<Limits> {
        limits(&options, &Room { trained_context: 131_072, page_bytes: 8 << 20, spare_bytes, default_batch: 2048 })
    }

    fn context_and_positions(spare_bytes: u64, options: Options) -> (usize, usize) {
        let limits = size(spare_bytes, options).unwrap();
        (limits.context, limits.pages * PAGE_POSITIONS)
    }

    #[test]
    fn the_pool_takes_half_of_the_spare_memory_or_what_its_sequences_could_use() {
        assert_eq!(context_and_positions(64 * GIB, Options::default()), (131_072, 262_144));
        let one = Options { max_sequences: 1, ..Options::default() };
        assert_eq!(context_and_positions(64 * GIB, one), (131_072, 131_072));
        let short = Options { context: Some(100), max_sequences: 3, ..Options::default() };
        assert_eq!(context_and_positions(64 * GIB, short), (100, 384));
    }

    #[test]
    fn a_default_context_shrinks_as_far_as_4096() {
        assert_eq!(context_and_positions(4 * GIB, Options::default()), (16_384, 16_384));
        assert_eq!(context_and_positions(GIB * 3 / 4, Options::default()), (4096, 4096));
    }

    #[test]
    fn a_chosen_context_may_take_more_than_half() {
        let options = Options { context: Some(24_576), ..Options::default() };
        assert_eq!(context_and_positions(4 * GIB, options), (24_576, 24_576));
    }

    #[test]
    fn cache_bytes_sets_the_pool() {
        let options = Options { cache_bytes: Some(GIB), context: Some(1024), ..Options::default() };
        assert_eq!(context_and_positions(64 * GIB, options.clone()), (1024, 8192));
        assert!(size(64 * GIB, Options { cache_bytes: Some(1), ..options }).is_err());
    }

    #[test]
    fn logits_get_room_only_when_asked_for() {
        assert_eq!(size(64 * GIB, Options::default()).unwrap().outputs, 16);
        assert_eq!(size(64 * GIB, Options { logit_rows: 512, ..Options::default() }).unwrap().outputs, 512);
    }
}
