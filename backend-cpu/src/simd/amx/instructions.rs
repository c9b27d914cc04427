//! The tile instructions, which have no intrinsics in stable Rust. The compiler never uses a tile, and keeps these in
//! their order.
//!
//! Each needs [`permitted`] to have said so, and all but the first two need configured tiles. A load or a store
//! touches 16 lines of 64 bytes, `stride` apart.

use std::arch::{asm, x86_64::__cpuid_count};

use super::Configuration;

/// Whether the processor has tiles of bf16, and the system has agreed to keep them for every thread of this process.
pub fn permitted() -> bool {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES && request()
}

#[cfg(target_os = "linux")]
fn request() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer. It fails if a signal stack is too small for the tiles.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn request() -> bool {
    false
}

macro_rules! instructions {
    ($(fn $name:ident $(<$($tile:ident),*>)? ($($argument:ident: $type:ty),*) { $($assembly:tt)* })*) => {$(
        #[inline(always)]
        pub unsafe fn $name $(<$(const $tile: usize),*>)? ($($argument: $type),*) {
            // SAFETY: the caller meets the needs at the top of this file.
            unsafe { asm!($($assembly)*, options(nostack, preserves_flags)) }
        }
    )*};
}

instructions! {
    fn configure(configuration: &Configuration) { "ldtilecfg [{}]", in(reg) configuration }
    fn release() { "tilerelease" }
    fn zero<TILE>() { "tilezero tmm{}", const TILE }
    fn load<TILE>(start: *const u8, stride: usize) {
        "tileloadd tmm{}, [{} + {}*1]", const TILE, in(reg) start, in(reg) stride
    }
    fn stream<TILE>(start: *const u8, stride: usize) {
        "tileloaddt1 tmm{}, [{} + {}*1]", const TILE, in(reg) start, in(reg) stride
    }
    fn store<TILE>(start: *mut u8, stride: usize) {
        "tilestored [{} + {}*1], tmm{}", in(reg) start, in(reg) stride, const TILE
    }
    fn dot<SUMS, LEFT, RIGHT>() { "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT }
}
