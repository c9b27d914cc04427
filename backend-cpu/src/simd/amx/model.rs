//! The tile instructions in software, after Intel's descriptions, so that tests run their callers on any processor with
//! AVX-512's bf16 conversions. What would fault there panics here.

use std::cell::RefCell;

use super::Configuration;

type Tile = [[u8; 64]; 16];

thread_local! {
    /// Nothing unless this thread has configured its tiles.
    static TILES: RefCell<Option<[Tile; 8]>> = const { RefCell::new(None) };
}

fn with_tiles(work: impl FnOnce(&mut [Tile; 8])) {
    TILES.with_borrow_mut(|tiles| work(tiles.as_mut().expect("the tiles are not configured")));
}

pub fn permitted() -> bool {
    true
}

pub unsafe fn configure(configuration: &Configuration) {
    // SAFETY: it has no padding, as the transmutation's check of its size shows.
    let bytes: [u8; 64] = unsafe { std::mem::transmute(std::ptr::read(configuration)) };
    // Only whole tiles are modelled.
    let expected = |at| match at {
        0 => 1,
        16..32 if at % 2 == 0 => 64,
        48..56 => 16,
        _ => 0,
    };
    assert_eq!(bytes, std::array::from_fn(expected));
    TILES.set(Some([[[0; 64]; 16]; 8]));
}

pub unsafe fn release() {
    TILES.set(None);
}

pub unsafe fn zero<const TILE: usize>() {
    with_tiles(|tiles| tiles[TILE] = [[0; 64]; 16]);
}

pub unsafe fn load<const TILE: usize>(start: *const u8, stride: usize) {
    // SAFETY: the instruction reads the same bytes.
    with_tiles(|tiles| tiles[TILE] = std::array::from_fn(|line| unsafe { *start.add(line * stride).cast() }));
}

pub use load as stream;

pub unsafe fn store<const TILE: usize>(start: *mut u8, stride: usize) {
    // SAFETY: the instruction writes the same bytes.
    with_tiles(|tiles| (0..16).for_each(|line| unsafe { *start.add(line * stride).cast() = tiles[TILE][line] }));
}

pub unsafe fn dot<const SUMS: usize, const LEFT: usize, const RIGHT: usize>() {
    assert!(SUMS != LEFT && SUMS != RIGHT && LEFT != RIGHT);
    let widen = |tile: Tile| {
        bytemuck::cast::<_, [[u16; 32]; 16]>(tile).map(|line| line.map(|bits| f32::from_bits(u32::from(bits) << 16)))
    };
    with_tiles(|tiles| {
        let (left, right) = (widen(tiles[LEFT]), widen(tiles[RIGHT]));
        let mut sums: [[f32; 16]; 16] = bytemuck::cast(tiles[SUMS]);
        for (sums, left) in sums.iter_mut().zip(left) {
            // Even and odd terms are summed apart.
            let mut partial = [[0.0; 2]; 16];
            for (left, right) in left.as_chunks::<2>().0.iter().zip(&right) {
                for (partial, right) in partial.iter_mut().zip(right.as_chunks::<2>().0) {
                    *partial = [partial[0] + left[0] * right[0], partial[1] + left[1] * right[1]];
                }
            }
            sums.iter_mut().zip(partial).for_each(|(sum, [even, odd])| *sum += even + odd);
        }
        tiles[SUMS] = bytemuck::cast(sums);
    });
}
