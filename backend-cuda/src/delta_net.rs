//! Runs a delta net's long spans on tensor cores, with `delta_chunks.cu` and `delta_scan.cu`.

use castiron_gpu::{
    KernelId, KernelSet, Launch,
    delta_net::{self, CHUNK_ROWS, DeltaKernels, args::DeltaPromptArgs},
};
use castiron_graph::{DeltaShape, Result};

use crate::{args::RING_SLOTS, kernels::DECLARED_SHARED_BYTES, target::Target};

/// The only width of keys and of values that the kernels take.
const HEAD_DIM: usize = 128;
/// Each value head of a group takes shared memory.
const MOST_GROUP_HEADS: usize = 32;
/// In a block of either kernel.
const THREADS: usize = 256;
/// The blocks that scan one head.
const SHARES: usize = 2;

// The sizes of the kernels' structs, which they assert.
const SLAB_BYTES: usize = CHUNK_ROWS * CHUNK_ROWS * size_of::<u16>();
/// An f32 for each row of a chunk.
const FACTOR_BYTES: usize = CHUNK_ROWS * size_of::<f32>();
const KEY_RECORD_BYTES: usize = 4 * SLAB_BYTES;
const HEAD_RECORD_BYTES: usize = 5 * SLAB_BYTES + 4 * FACTOR_BYTES + 128;
const SLOT_BYTES: usize = 4 * SLAB_BYTES + 4 * FACTOR_BYTES;

pub(crate) fn kernels(target: Target, shape: DeltaShape, set: &mut KernelSet) -> Result<Box<dyn DeltaKernels>> {
    let group_heads = shape.value_heads / shape.key_heads;
    let fits = [shape.key_dim, shape.value_dim] == [HEAD_DIM; 2] && group_heads <= MOST_GROUP_HEADS;
    if target.tier < 80 || !fits {
        return delta_net::portable(shape, set);
    }
    let kernel = |file| {
        delta_net::kernel(file, shape)
            .constant("KEY_RECORD_BYTES", KEY_RECORD_BYTES)
            .constant("HEAD_RECORD_BYTES", HEAD_RECORD_BYTES)
    };
    let chunks_shared_bytes = KEY_RECORD_BYTES + 2 * SLAB_BYTES + (16 + 3 + 4 * group_heads) * FACTOR_BYTES;
    let slots = ((target.shared_bytes - DECLARED_SHARED_BYTES) / SLOT_BYTES).min(RING_SLOTS);
    Ok(Box::new(Chunked {
        shape,
        chunks: set.add(kernel("delta_chunks").constant("SHARED_BYTES", chunks_shared_bytes)),
        chunks_shared_bytes,
        scan: set.add(kernel("delta_scan").constant("SLOTS", slots).constant("SLOT_BYTES", SLOT_BYTES)),
        scan_shared_bytes: slots * SLOT_BYTES,
    }))
}

struct Chunked {
    shape: DeltaShape,
    chunks: KernelId,
    chunks_shared_bytes: usize,
    scan: KernelId,
    scan_shared_bytes: usize,
}

impl DeltaKernels for Chunked {
    fn chunk_bytes(&self) -> usize {
        self.shape.key_heads * KEY_RECORD_BYTES + self.shape.value_heads * HEAD_RECORD_BYTES
    }

    fn launches(&self, args: DeltaPromptArgs) -> Vec<Launch> {
        let launch =
            |kernel, blocks, shared_bytes| Launch { shared_bytes, ..Launch::new(kernel, blocks, THREADS, args) };
        vec![
            launch(self.chunks, [self.shape.key_heads, args.chunks as usize], self.chunks_shared_bytes),
            launch(self.scan, [self.shape.value_heads * SHARES, args.span_count as usize], self.scan_shared_bytes),
        ]
    }
}
