//! The arguments of NVIDIA's own kernels.

use castiron_gpu::args::{Address, MatmulArgs, Preparation};

/// The most slots in a ring of shared memory.
pub const RING_SLOTS: usize = 8;

castiron_gpu::device_structs! {
    /// For `matmul_stream.cu`. A part's units are its blocks.
    struct StreamArgs {
        matmul: MatmulArgs,
        how: Preparation,
        /// For each block, set while it has weights left to ask for.
        loading: Address<u32>,
        previous_loading: Address<u32>,
        /// With experts, the passes over the tiles that one group takes.
        group_passes: i32,
        strip_lanes: i32,
        tile_lanes: i32,
        slots: i32,
        slots_in_flight: i32,
        /// Shared memory holds the tile lanes' sums, then the operand if the block makes it, then the ring.
        ring_offset: i32,
        slot_bytes: i32,
        /// Within shared memory, or else within a slot.
        operand_offset: i32,
    }

    /// For `matmul_tiled.cu`. A part's units are its patches within one patch of rows.
    struct TiledArgs {
        matmul: MatmulArgs,
        partial_sums: Address<f32>,
        flags: Address<u32>,
        row_patches: i32,
        /// The patches of rows in a band, and all of a band's patches.
        band_rows: i32,
        band_patches: i32,
        /// The first patches are computed whole. The rest are cut into equal shares for `sharers` workers.
        whole_patches: i32,
        cut_patches: i32,
        sharers: i32,
        operand_slots: i32,
        weight_slots: i32,
        weight_slot_bytes: i32,
    }
}
