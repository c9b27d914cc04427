//! Decides which devices a model runs on, and says what each holds.

use std::{fmt, sync::Arc};

use castiron_graph::{
    self as graph, Backend, Graph, Limits, Op, Part,
    placement::{self, Allowance},
};

use crate::{
    Device, DeviceChoice, Options, Result,
    sizing::{self, Room},
};

/// What each device holds of a model. It prints as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// The model's own [device](crate::Model::device) first, and the CPU last if it holds anything.
    pub shares: Vec<Share>,
}

/// What one device holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The device.
    pub device: DeviceChoice,
    /// Bytes of matrices.
    pub weights: u64,
    /// Bytes of cache and recurrent state.
    pub cache: u64,
    /// The layers whose cache or state it keeps.
    pub layers: usize,
    /// How many of each kind of part it has taken from a GPU that keeps the cache.
    pub parts: Vec<(Part, usize)>,
}

/// A model that is ready for its first device to compile.
pub(crate) struct Placed {
    pub graph: Graph,
    pub limits: Limits,
    pub placement: Placement,
}

/// Tries, in turn: the devices that were named, any others that `auto` may use, the smallest cache, and the CPU's help.
pub(crate) fn place(graph: &Graph, first: &Device, trained_context: usize, options: &Options) -> Result<Placed> {
    let mut devices = vec![first.clone()];
    devices.extend(first.companions(options)?);
    let room = |devices: &[Device]| Room::among(devices, graph, trained_context, options);
    if first.id() == DeviceChoice::Cpu {
        return Ok(Placed::new(graph.clone(), sizing::limits(options, &room(&devices)?)?, &devices));
    }
    let attempt = |devices: &[Device], room: Room, cpu: Option<Device>| -> Result<_> {
        let allowance =
            |device: &Device| Ok(Allowance { backend: device.shared_backend(), bytes: device.free_bytes()? });
        let (limits, gpus) =
            (sizing::limits(options, &room)?, devices.iter().map(allowance).collect::<Result<Vec<_>>>()?);
        let overflow = cpu.as_ref().map(Device::shared_backend);
        match placement::place(graph, &limits, &gpus[0], &gpus[1..], overflow.as_ref()) {
            Err(graph::Error::OutOfMemory { .. }) if cpu.is_none() => Ok(None),
            placed => Ok(Some(Placed::new(placed?, limits, &Vec::from_iter(devices.iter().cloned().chain(cpu))))),
        }
    };
    let mut placed = attempt(&devices, room(&devices)?, None)?;
    if placed.is_none() && options.device == DeviceChoice::Auto && devices.len() == 1 {
        devices.extend(first.peers(options));
        placed = if devices.len() > 1 { attempt(&devices, room(&devices)?, None)? } else { None };
    }
    if placed.is_none() {
        placed = attempt(&devices, Room { spare_bytes: 0, ..room(&devices)? }, None)?;
    }
    if placed.is_none() {
        let cpu = Device::open(&Options { device: DeviceChoice::Cpu, ..options.clone() })?;
        // Each step of a prompt carries the weights over the bus once, however many rows it has.
        let room = Room { spare_bytes: 0, default_batch: sizing::largest_batch(graph), ..room(&devices)? };
        let installed = cpu.backend().memory()?.total;
        placed = attempt(&devices, room, Some(cpu))?;
        // The system would grant the parts one by one, and then end the process.
        let on_cpu =
            placed.iter().flat_map(|placed| &placed.placement.shares).find(|share| share.device == DeviceChoice::Cpu);
        if let Some(needed) = on_cpu.map(|share| share.weights + share.cache).filter(|&needed| needed > installed) {
            return Err(graph::Error::OutOfMemory { needed, free: installed }.into());
        }
    }
    Ok(placed.expect("the last attempt places it or fails"))
}

impl Placed {
    fn new(graph: Graph, limits: Limits, devices: &[Device]) -> Self {
        let empty = |device: &Device| Share { device: device.id(), weights: 0, cache: 0, layers: 0, parts: Vec::new() };
        let mut shares = Vec::from_iter(devices.iter().map(empty));
        count(&graph, &devices[0].shared_backend(), &limits, devices, &mut shares);
        shares.retain(|share| share.weights > 0 || share.device == devices[0].id());
        Self { graph, limits, placement: Placement { shares } }
    }
}

/// Adds a graph to the share of its backend, and its guests' graphs to theirs.
fn count(graph: &Graph, backend: &Arc<dyn Backend>, limits: &Limits, devices: &[Device], shares: &mut [Share]) {
    let index = |backend| devices.iter().position(|device| Arc::ptr_eq(&device.shared_backend(), backend)).unwrap_or(0);
    let own = graph.nodes().iter().filter(|node| node.guest.is_none());
    let share = &mut shares[index(backend)];
    share.weights += graph.own_weight_bytes();
    share.cache += backend.cache_bytes(graph, limits);
    share.layers += own
        .filter(|node| matches!(node.op, Op::Attention { .. } | Op::SharedAttention { .. } | Op::DeltaNet { .. }))
        .count();
    for guest in graph.guests() {
        let parts = &mut shares[index(&guest.backend)].parts;
        match parts.binary_search_by_key(&guest.part, |&(part, _)| part) {
            _ if guest.part == Part::Layers => (),
            Ok(at) => parts[at].1 += 1,
            Err(at) => parts.insert(at, (guest.part, 1)),
        }
        guest.outputs.iter().for_each(|(_, graph)| count(graph, &guest.backend, limits, devices, shares));
    }
}

impl Placement {
    /// Whether some of the model is on the CPU because the GPUs have no room for it.
    pub fn spills(&self) -> bool {
        self.shares.iter().skip(1).any(|share| share.device == DeviceChoice::Cpu)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shares = Vec::from_iter(self.shares.iter().map(Share::to_string)).join("; ");
        write!(f, "{}{shares}", if self.spills() { "the model does not fit in GPU memory: " } else { "" })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: usize, thing: &str| format!("{count} {thing}{}", if count == 1 { "" } else { "s" });
        let parts = self.parts.iter().map(|&(part, count)| match part {
            Part::Embedding => "the embedding".into(),
            Part::Experts => format!("the experts of {}", counted(count, "layer")),
            Part::FeedForward => counted(count, "feed-forward network"),
            Part::Projection => counted(count, "projection"),
            _ => "the output matrix".into(),
        });
        let held = Vec::from_iter(parts.chain((self.layers > 0).then(|| counted(self.layers, "layer"))));
        let gibibytes = (self.weights + self.cache) as f64 / f64::from(1 << 30);
        write!(f, "{} holds {gibibytes:.1} GiB", self.device)?;
        if held.is_empty() { Ok(()) } else { write!(f, " ({})", held.join(", ")) }
    }
}
