//! The contract between the engine and a device.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use crate::{Attention, Bytes, Error, Graph, Result, Step, StepOutput, Weight};

/// Positions in one page of the attention cache.
pub const PAGE_POSITIONS: usize = 64;

/// The most rows in a step of decoding that gives each row the bits that it would have alone.
pub const EXACT_ROWS: usize = 16;

/// Told the bytes of weights loaded so far, and their total.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// A device that compiles graphs.
pub trait Backend: Send + Sync {
    /// The hardware's name, such as `NVIDIA H100 80GB HBM3`.
    fn name(&self) -> String;

    /// The memory that plans may use.
    fn memory(&self) -> Result<Memory>;

    /// The sizes of what a sequence keeps between steps.
    fn footprint(&self, graph: &Graph, cache_type: CacheType) -> Footprint;

    /// The size of the caches and states of the nodes that no guest runs.
    fn cache_bytes(&self, graph: &Graph, limits: &Limits) -> u64 {
        let of = |graph: &Graph| self.footprint(graph, limits.cache_type).total(limits);
        let lent = graph.guests().iter().flat_map(|guest| &guest.outputs).map(|(_, part)| of(part));
        lent.fold(of(graph), u64::saturating_sub)
    }

    /// How much of this device's memory [`compile`](Self::compile) takes. Nothing is loaded or allocated.
    fn needs(&self, graph: &Graph, limits: &Limits) -> Result<u64> {
        Ok(graph.own_weight_bytes().saturating_add(self.cache_bytes(graph, limits)))
    }

    /// Loads the weights, readies every kernel and allocates all the memory that steps within `limits` need.
    fn compile(&self, graph: &Graph, limits: &Limits, progress: Progress<'_>) -> Result<Box<dyn Plan>>;

    /// Measures the device's bandwidth and matrix rate, in about a second.
    fn measure_ceilings(&self) -> Result<Ceilings>;

    /// The relative rms error that a row of results may have against exact arithmetic.
    fn tolerance(&self, graph: &Graph, cache_type: CacheType) -> f64;
}

/// A compiled graph with its cache.
pub trait Plan: Send {
    /// Queues a step. At most two may be waiting, so that the next is queued before the last is read.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// Awaits the oldest step that was submitted.
    fn wait(&mut self) -> Result<StepOutput>;

    /// Runs one step to its end.
    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        self.submit(step)?;
        self.wait()
    }

    /// Runs a step `repeats` times and gives the mean time of its ops, leaving out the transfer of its input and
    /// results, and the input's conversion to the backend's operand type.
    fn time(&mut self, step: &Step, repeats: usize) -> Result<Duration>;

    /// Its copy of one of its graph's matrices, if that is in the host's memory.
    fn stored(&self, _weight: &Arc<Weight>) -> Option<Interleaved> {
        None
    }
}

/// A matrix whose rows lie in sets. A set holds the first unit of each of its rows, then their second, and so on.
#[derive(Clone, Debug)]
pub struct Interleaved {
    /// The whole allocation, which starts on a page and holds other matrices too.
    pub memory: Bytes,
    /// Where this one starts.
    pub start: usize,
    /// Rows in a set. The last set is padded.
    pub lanes: usize,
    /// The size of each of a row's units: 1, 2 or 4.
    pub units: Vec<u8>,
}

/// The most that a plan's steps may ask for.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// Rows in a step.
    pub rows: usize,
    /// Rows of a step whose results are wanted.
    pub outputs: usize,
    /// Spans in a step.
    pub sequences: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages in the cache, which all sequences share.
    pub pages: usize,
    /// Pages in the cache of the attention nodes that have a window.
    pub window_pages: usize,
    /// Slots of recurrent state.
    pub states: usize,
    /// How keys and values are stored.
    pub cache_type: CacheType,
    /// Fills working memory with NaN before each step and fails a step that writes outside its buffers. Slow.
    pub guarded: bool,
}

impl Limits {
    /// Room for one sequence of `rows` rows in a single step, all of them outputs.
    pub fn for_rows(rows: usize) -> Self {
        let pages = rows.div_ceil(PAGE_POSITIONS);
        Self {
            rows,
            outputs: rows,
            sequences: 1,
            context: rows,
            pages,
            window_pages: pages,
            states: 1,
            cache_type: CacheType::F16,
            guarded: false,
        }
    }

    /// The most outputs of a step in which some span has a [`Shaping`](crate::Shaping).
    pub fn shaped_outputs(&self) -> usize {
        self.outputs.min(self.sequences.max(EXACT_ROWS))
    }

    /// Fails unless some step fits, and every row, position and cache slot has an index that an `i32` holds.
    pub fn check(&self) -> Result<()> {
        const MOST: usize = i32::MAX as usize;
        for (name, count, allowed) in [
            ("rows", self.rows, 1..=MOST),
            ("outputs", self.outputs, 1..=MOST),
            ("sequences", self.sequences, 1..=MOST),
            ("context", self.context, 1..=MOST),
            ("cache pages", self.pages, 0..=MOST / PAGE_POSITIONS),
            ("window pages", self.window_pages, 0..=MOST / PAGE_POSITIONS),
            ("states", self.states, 0..=MOST),
        ] {
            if !allowed.contains(&count) {
                let (least, most) = allowed.into_inner();
                return Err(Error::Shape(format!("the limit on {name} is {count}, but must be {least} to {most}")));
            }
        }
        Ok(())
    }
}

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CacheType {
    /// IEEE 754 binary16.
    #[default]
    F16,
    /// Three bits less exact than f16, with the range of f32.
    Bf16,
    /// Eight bits a value, with an f16 scale for every 32.
    Q8_0,
}

impl CacheType {
    /// Every cache type.
    pub const ALL: [Self; 3] = [Self::F16, Self::Bf16, Self::Q8_0];
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|cache_type| cache_type.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::Unsupported(format!("unknown cache type `{name}`; use f16, bf16 or q8_0")))
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8_0 => "q8_0",
        })
    }
}

/// The bytes of each thing that [`Limits`] counts, over all of a graph's nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// A page of the attention nodes that have no window.
    pub page: u64,
    /// A page of those that have one.
    pub window_page: u64,
    /// A slot of recurrent state.
    pub state: u64,
}

impl Footprint {
    /// For a backend whose states are f32, from the size of one node's page.
    pub fn of(graph: &Graph, page_bytes: impl Fn(Attention) -> usize) -> Self {
        let pages = |windowed: bool| {
            let shapes = graph.attentions().filter(|shape| shape.window.is_some() == windowed);
            shapes.map(|shape| page_bytes(shape) as u64).sum()
        };
        let state = graph.delta_nets().map(|shape| (shape.state_len() * size_of::<f32>()) as u64).sum();
        Self { page: pages(false), window_page: pages(true), state }
    }

    /// The size of all that the limits allow.
    pub fn total(&self, limits: &Limits) -> u64 {
        let parts = [(self.page, limits.pages), (self.window_page, limits.window_pages), (self.state, limits.states)];
        parts.iter().fold(0, |sum, &(bytes, count)| sum.saturating_add(bytes.saturating_mul(count as u64)))
    }
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Not in use.
    pub free: u64,
    /// Installed.
    pub total: u64,
}

/// The rates that bound every kernel on a device.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Bytes read from memory in a second.
    pub bytes_per_second: f64,
    /// Multiplications and additions in a second, in the operand type of the backend's matmul.
    pub operations_per_second: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_types_parse_from_their_names() {
        for cache_type in CacheType::ALL {
            assert_eq!(cache_type.to_string().to_uppercase().parse::<CacheType>().unwrap(), cache_type);
        }
        assert!("q4_0".parse::<CacheType>().unwrap_err().to_string().contains("`q4_0`"));
    }

    #[test]
    fn limits_must_admit_a_step_and_fit_32_bits() {
        assert!(Limits::for_rows(1).check().is_ok());
        assert!(Limits::for_rows(0).check().is_err());
        assert!(Limits { sequences: 0, ..Limits::for_rows(1) }.check().is_err());
        assert!(Limits { pages: 1 << 25, ..Limits::for_rows(1) }.check().is_err());
    }
}
