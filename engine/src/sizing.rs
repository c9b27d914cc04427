//! Turns a model's options and the device's free memory into the limits of its plan.

use castiron_graph::{EXACT_ROWS, Footprint, Graph, Limits, Op, PAGE_POSITIONS};

use crate::{Device, DeviceChoice, Error, Options, Result, WeightType, graph::Weight, scheduler::Layers};

/// A default context is never cut below this to save memory.
const SHORTEST_DEFAULT_CONTEXT: usize = 4096;
const GPU_BATCH: usize = 2048;
/// With less than this beside the weights, experts do without their larger steps.
const ROOM_FOR_LARGE_STEPS: u64 = 4 << 30;

/// The device memory that a model takes for one sequence, in bytes. A step's working memory comes on top.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryNeeded {
    /// The matrices.
    pub weights: u64,
    /// Keys and values, also of layers with a window, and recurrent state.
    pub cache: u64,
}

impl MemoryNeeded {
    /// For a graph from [`load_graph`](crate::load_graph) at this context. Nothing is loaded or allocated.
    /// Of the options, only the cache's type and the batch matter.
    pub fn of(graph: &Graph, context: usize, device: &Device, options: &Options) -> Result<Self> {
        let room = Room { spare_bytes: 0, ..Room::on(device, graph, context, options)? };
        let options = Options { context: Some(context), max_sequences: 1, cache_bytes: None, ..options.clone() };
        Ok(Self { weights: weight_bytes(graph, device), cache: room.footprint.total(&limits(&options, &room)?) })
    }

    /// The bytes of one matrix on a device. A GPU rounds F32 to two bytes a weight.
    pub fn of_weight(weight: &Weight, device: &Device) -> u64 {
        let is_halved = weight.weight_type() == WeightType::F32 && device.id() != DeviceChoice::Cpu;
        weight.bytes().len() as u64 / if is_halved { 2 } else { 1 }
    }

    /// The weights and the cache.
    pub fn total(&self) -> u64 {
        self.weights.saturating_add(self.cache)
    }
}

fn weight_bytes(graph: &Graph, device: &Device) -> u64 {
    graph.weights().map(|weight| MemoryNeeded::of_weight(weight, device)).sum()
}

/// The default batch on a GPU, if memory allows. Each expert gets only a few of a step's rows.
pub(crate) fn largest_batch(graph: &Graph) -> usize {
    if graph.nodes().iter().any(|node| matches!(node.op, Op::Experts(..))) { 2 * GPU_BATCH } else { GPU_BATCH }
}

/// What the model and the device bring to the choice.
pub(crate) struct Room {
    pub trained_context: usize,
    pub layers: Layers,
    pub footprint: Footprint,
    /// Device memory that the weights leave free.
    pub spare_bytes: u64,
    pub default_batch: usize,
}

impl Room {
    pub fn on(device: &Device, graph: &Graph, trained_context: usize, options: &Options) -> Result<Self> {
        Self::among(std::slice::from_ref(device), graph, trained_context, options)
    }

    /// For layers spread over devices, which are all GPUs if there are several.
    pub fn among(devices: &[Device], graph: &Graph, trained_context: usize, options: &Options) -> Result<Self> {
        let (device, free) = (&devices[0], devices.iter().map(Device::free_bytes).sum::<Result<u64>>()?);
        let spare_bytes = free.saturating_sub(weight_bytes(graph, device));
        let default_batch = match device.id() {
            // A step's working memory would be a large share of so small a model's.
            DeviceChoice::Cpu if weight_bytes(graph, device) < 256 << 20 => 192,
            DeviceChoice::Cpu => 512,
            _ if spare_bytes >= ROOM_FOR_LARGE_STEPS => largest_batch(graph),
            _ => GPU_BATCH,
        };
        let footprint = device.backend().footprint(graph, options.cache_type);
        Ok(Self { trained_context, layers: Layers::of(graph), footprint, spare_bytes, default_batch })
    }

    /// The limits that give `seats` sequences their windows and states, with no other pages.
    pub fn seated(&self, seats: usize, context: usize, rows: usize) -> Limits {
        let whole = context.div_ceil(PAGE_POSITIONS);
        // A step of decoding may straddle two pages. One prompt is read at a time, so all share the room for a chunk.
        let sliding = (self.layers.pages_behind() + 2).saturating_mul(seats) + rows.div_ceil(PAGE_POSITIONS);
        Limits {
            context,
            pages: 0,
            window_pages: self.layers.window.map_or(0, |_| sliding.min(whole.saturating_mul(seats))),
            states: if self.layers.recurrent { seats } else { 0 },
            ..Limits::for_rows(rows)
        }
    }

    fn page_bytes(&self, positions: usize) -> u64 {
        self.footprint.page.saturating_mul(positions.div_ceil(PAGE_POSITIONS) as u64)
    }
}

pub(crate) fn limits(options: &Options, room: &Room) -> Result<Limits> {
    let (most, batch) = (options.max_sequences, options.batch.unwrap_or(room.default_batch));
    for (name, value) in [("context", options.context), ("batch", Some(batch)), ("max_sequences", Some(most))] {
        if value.is_some_and(|value| value == 0 || value > i32::MAX as usize) {
            return Err(Error::Option(format!("{name} must be between 1 and {}", i32::MAX)));
        }
    }
    let budget = options.cache_bytes.unwrap_or(room.spare_bytes / 2);
    let longest = options.context.unwrap_or(room.trained_context);
    let shortest = options.context.unwrap_or(longest.min(SHORTEST_DEFAULT_CONTEXT));
    let rows = |context: usize| batch.min(context).max(most);
    let seat_bytes = |seats, context| room.footprint.total(&room.seated(seats, context, rows(context)));

    // Windows and states take what pages leave, and pages have a right to half. Seats beyond the sequences that run
    // hold points to go back to.
    let for_pages = room.page_bytes(longest).saturating_mul(most as u64).min(budget / 2).max(room.page_bytes(shortest));
    let seats = largest(1, 2 * most + 2, |seats| seat_bytes(seats, longest) <= budget.saturating_sub(for_pages));
    let needed = |context| room.page_bytes(context).saturating_add(seat_bytes(seats, context));
    let context = largest(shortest, longest, |context| needed(context) <= budget);
    // Whether the device itself has room is for the backend to say, which knows the whole sum.
    if let Some(available) = options.cache_bytes.filter(|&bytes| bytes < needed(context)) {
        let needed = needed(context);
        return Err(Error::Option(format!(
            "a context of {context} needs {needed} bytes, but cache_bytes is {available}"
        )));
    }
    let (sequences, whole) = (seats.min(most), context.div_ceil(PAGE_POSITIONS));
    let affordable = budget.saturating_sub(seat_bytes(seats, context)).checked_div(room.footprint.page);
    Ok(Limits {
        outputs: options.logit_rows.max(EXACT_ROWS).clamp(sequences, rows(context)),
        sequences,
        pages: affordable.map_or(0, |pages| (pages as usize).clamp(whole, whole.saturating_mul(sequences))),
        cache_type: options.cache_type,
        ..room.seated(seats, context, rows(context))
    })
}

/// The largest number up to `most` that fits, or else `least`. If one fits, so do all below it.
fn largest(mut least: usize, mut most: usize, fits: impl Fn(usize) -> bool) -> usize {
    while least < most {
        let middle = most - (most - least) / 2;
        if fits(middle) { least = middle } else { most = middle - 1 }
    }
    least
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// Llama 3 8B, whose positions take 128 KiB each.
    fn size(spare_bytes: u64, options: Options) -> Result<Limits> {
        let layers = Layers { paged: true, ..Layers::default() };
        size_of(layers, Footprint { page: 8 << 20, ..Footprint::default() }, spare_bytes, options)
    }

    fn size_of(layers: Layers, footprint: Footprint, spare_bytes: u64, options: Options) -> Result<Limits> {
        limits(&options, &Room { trained_context: 131_072, layers, footprint, spare_bytes, default_batch: 2048 })
    }

    #[test]
    fn a_window_bounds_its_memory_at_any_context() {
        let layers = Layers { window: Some(1024), ..Layers::default() };
        let footprint = Footprint { window_page: 8 << 20, ..Footprint::default() };
        let one = Options { max_sequences: 1, ..Options::default() };
        let limits = size_of(layers, footprint, GIB, one.clone()).unwrap();
        assert_eq!((limits.context, limits.pages, limits.window_pages), (131_072, 0, 18 + 32));
        let short = size_of(layers, footprint, 0, Options { context: Some(100), ..one }).unwrap();
        assert_eq!(short.window_pages, 2);
    }

    #[test]
    fn states_count_against_the_pool_and_fewer_sequences_run_if_it_is_small() {
        let layers = Layers { paged: true, recurrent: true, ..Layers::default() };
        let footprint = Footprint { page: 4 << 20, window_page: 0, state: 128 << 20 };
        for (spare, sequences, states, context) in [(64, 16, 34, 131_072), (4, 8, 8, 16_384), (0, 1, 1, 4096)] {
            let limits = size_of(layers, footprint, spare * GIB, Options::default()).unwrap();
            assert_eq!((limits.sequences, limits.states, limits.context), (sequences, states, context));
            assert!(spare == 0 || footprint.total(&limits) <= spare * GIB / 2);
        }
        let options = Options { cache_bytes: Some(100 << 20), context: Some(64), ..Options::default() };
        assert!(size_of(layers, footprint, 64 * GIB, options).is_err());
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
