//! Spreads a graph over devices of limited memory, by giving parts of it to [guests](crate::Guest).

mod parts;

use std::sync::Arc;

use parts::Piece;

use crate::{Backend, Error, Graph, Limits, Part, Result};

/// A device, and how many bytes of it a graph may take.
#[derive(Clone)]
pub struct Allowance {
    /// The device.
    pub backend: Arc<dyn Backend>,
    /// What [`Backend::needs`] may come to.
    pub bytes: u64,
}

/// Annotates a graph that has no guests, for the `first` device to compile.
///
/// The `others` take runs of layers, so that all devices are about equally full. The first keeps the embedding and the
/// last layers. What a device then has no room for goes to the `overflow`, in the order of [`Part`], or is an
/// [`Error::OutOfMemory`].
pub fn place(
    graph: &Graph,
    limits: &Limits,
    first: &Allowance,
    others: &[Allowance],
    overflow: Option<&Arc<dyn Backend>>,
) -> Result<Graph> {
    let mut placed = graph.clone();
    for (device, run) in others.iter().zip(runs_of_layers(graph, limits, first, others)?) {
        let Some(run) = run else { continue };
        let mut guest = run.guest(graph, &device.backend, limits)?;
        let limits = guest.limits(graph, limits, false);
        guest.outputs[0].1 = fit(&guest.outputs[0].1, &limits, device, overflow)?;
        placed.add_guest(guest);
    }
    fit(&placed, limits, first, overflow)
}

/// The layers of each of the `others`.
fn runs_of_layers(
    graph: &Graph,
    limits: &Limits,
    first: &Allowance,
    others: &[Allowance],
) -> Result<Vec<Option<Piece>>> {
    if others.is_empty() {
        return Ok(Vec::new());
    }
    let held = |graph: &Graph| graph.weight_bytes() + first.backend.footprint(graph, limits.cache_type).total(limits);
    let blocks = parts::blocks(graph);
    let size = |block: &Piece| Ok(held(&graph.extract(&block.inputs, block.outputs[0])?));
    let sizes = blocks.iter().map(size).collect::<Result<Vec<_>>>()?;
    let Some(layers) = Piece::of_blocks(&blocks) else { return Ok(Vec::new()) };
    let guest = layers.guest(graph, &first.backend, limits)?;
    let room = |device: &Allowance, graph: &Graph, limits: &Limits| {
        let working = device.backend.needs(graph, limits)?.saturating_sub(held(graph));
        Ok(device.bytes.saturating_sub(working))
    };
    let guest_room = |device| room(device, &guest.outputs[0].1, &guest.limits(graph, limits, false));
    let (first_room, rooms) = (room(first, graph, limits)?, others.iter().map(guest_room).collect::<Result<Vec<_>>>()?);
    let all = held(graph);

    // The blocks that each takes if none may be fuller than so many 1,024ths, and whether the first has room for the rest.
    let fill = |fullness: usize| {
        let part = |room: u64| (room >> 10).saturating_mul(fullness as u64);
        let (mut end, mut left) = (0, all);
        let runs = Vec::from_iter(rooms.iter().map(|&room| {
            let (start, mut taken) = (end, 0);
            while end < sizes.len() && taken + sizes[end] <= part(room) {
                (taken, end) = (taken + sizes[end], end + 1);
            }
            left = left.saturating_sub(taken);
            Piece::of_blocks(&blocks[start..end])
        }));
        (runs, left <= part(first_room) || end == sizes.len())
    };
    Ok(fill(least(1 << 20, |fullness| Ok(fill(fullness).1))?).0)
}

/// Moves as little to the `overflow` as leaves the rest within the device's allowance.
fn fit(graph: &Graph, limits: &Limits, device: &Allowance, overflow: Option<&Arc<dyn Backend>>) -> Result<Graph> {
    let checked = |graph: Graph| match device.backend.needs(&graph, limits)? {
        needed if needed > device.bytes => Err(Error::OutOfMemory { needed, free: device.bytes }),
        _ => Ok(graph),
    };
    let overflow = match (checked(graph.clone()), overflow) {
        (Err(Error::OutOfMemory { .. }), Some(overflow)) => overflow,
        (result, _) => return result,
    };
    let (mut pieces, blocks) = (parts::stateless(graph), parts::blocks(graph));
    // Caches move only once every matrix has.
    let spilled = |pieces: &[Piece], count: usize| {
        let mut spilled = graph.clone();
        let layers = Piece::of_blocks(&blocks[..count.saturating_sub(pieces.len())]);
        for piece in layers.iter().chain(pieces.iter().take(count)) {
            if spilled.node(piece.outputs[0]).guest.is_none() {
                spilled.add_guest(piece.guest(graph, overflow, limits)?);
            }
        }
        Ok::<_, Error>(spilled)
    };
    let fits = |pieces: &[Piece], count| Ok(device.backend.needs(&spilled(pieces, count)?, limits)? <= device.bytes);
    let up_to = |pieces: &[Piece], part| pieces.partition_point(|piece| piece.part <= part);
    // Streaming has a cost of its own, which an embedding alone does not bring.
    let (lookups, outputs) = (up_to(&pieces, Part::Embedding), up_to(&pieces, Part::Output));
    let most = if fits(&pieces, lookups)? { lookups } else { pieces.len() + blocks.len() };
    // The output matrix is large, and stays where moving it would free more than is needed.
    if fits(&pieces, outputs)? {
        pieces.sort_by_key(|piece| piece.part == Part::Output);
    }
    checked(spilled(&pieces, least(most, |count| fits(&pieces, count))?)?)
}

/// The least number that is enough, or else `most`. If one is enough, so are all above it.
fn least(mut most: usize, is_enough: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let mut fewest = 0;
    while fewest < most {
        let middle = fewest.midpoint(most);
        if is_enough(middle)? { most = middle } else { fewest = middle + 1 }
    }
    Ok(most)
}
