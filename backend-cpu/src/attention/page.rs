//! How one head's page of keys and values is stored, for each cache type.
//!
//! Both are laid out as the right side of the f32 micro-kernel: keys with a line for each dimension, so that lanes are
//! positions, and values with a line for each position. Heads are padded to a multiple of 32.

use castiron_graph::PAGE_POSITIONS;
use half::{bf16, f16};

use crate::{
    math::largest_magnitude,
    product::{Element, Pair},
    simd::{MOST_LANES, Simd},
};

/// The dimensions that share a scale in a q8_0 cache, and that heads are padded to.
pub const GROUP: usize = 32;

/// Which matrix of a page.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Keys,
    Values,
}

impl Side {
    /// Where an element lies among those of `width` dimensions.
    #[inline(always)]
    fn index(self, position: usize, dimension: usize, width: usize) -> usize {
        match self {
            Self::Keys => dimension * PAGE_POSITIONS + position,
            Self::Values => position * width + dimension,
        }
    }

    /// Writes a group of a position's dimensions.
    #[inline(always)]
    fn put<T: Copy>(self, elements: &mut [T], position: usize, group: usize, width: usize, values: [T; GROUP]) {
        let elements = &mut elements[self.index(position, group * GROUP, width)..];
        match self {
            Self::Keys => (0..GROUP).for_each(|dimension| elements[dimension * PAGE_POSITIONS] = values[dimension]),
            Self::Values => elements[..GROUP].copy_from_slice(&values),
        }
    }
}

/// A cache type. `width` is a padded head's, and `bytes` is one side of a page.
pub trait Stored {
    /// The size of [`GROUP`] elements.
    const GROUP_BYTES: usize;

    /// Writes a padded head, and says whether the type can hold it.
    fn store<S: Simd>(simd: S, bytes: &mut [u8], side: Side, position: usize, head: &[f32]) -> bool;

    /// Loads from an element on, along its line.
    fn load<S: Simd>(simd: S, bytes: &[u8], side: Side, position: usize, dimension: usize, width: usize) -> Pair<S>;
}

macro_rules! stored_floats {
    ($($type:ty => $narrow:ident),*) => {$(
        impl Stored for $type {
            const GROUP_BYTES: usize = 2 * GROUP;

            #[inline(always)]
            fn store<S: Simd>(simd: S, bytes: &mut [u8], side: Side, position: usize, head: &[f32]) -> bool {
                for (group, values) in head.as_chunks().0.iter().enumerate() {
                    side.put(bytes.as_chunks_mut().0, position, group, head.len(), $narrow(simd, values));
                }
                Self::from_f32(largest_magnitude(simd, head)).is_finite()
            }

            #[inline(always)]
            fn load<S: Simd>(
                simd: S, bytes: &[u8], side: Side, position: usize, dimension: usize, width: usize,
            ) -> Pair<S> {
                Self::load_pair(simd, bytes, side.index(position, dimension, width))
            }
        }
    )*};
}

stored_floats!(f16 => narrow_to_f16, bf16 => narrow_to_bf16);

#[inline(always)]
fn narrow_to_f16<S: Simd>(simd: S, values: &[f32; GROUP]) -> [[u8; 2]; GROUP] {
    let mut elements = [[0; 2]; GROUP];
    for start in (0..GROUP).step_by(S::LANES) {
        simd.store_f16(simd.load(&values[start..]), elements[start..].as_flattened_mut());
    }
    elements
}

#[inline(always)]
fn narrow_to_bf16<S: Simd>(_: S, values: &[f32; GROUP]) -> [[u8; 2]; GROUP] {
    let mut elements = [[0; 2]; GROUP];
    for (element, &value) in elements.iter_mut().zip(values) {
        *element = bf16::from_f32(value).to_le_bytes();
    }
    elements
}

/// The codes, and then for each group of dimensions the f16 scale of every position.
impl Stored for i8 {
    const GROUP_BYTES: usize = GROUP + 2;

    #[inline(always)]
    fn store<S: Simd>(simd: S, bytes: &mut [u8], side: Side, position: usize, head: &[f32]) -> bool {
        let (codes, scales) = bytes.split_at_mut(head.len() * PAGE_POSITIONS);
        let mut holds = true;
        for (group, values) in head.chunks_exact(GROUP).enumerate() {
            let scale = f16::from_f32(largest_magnitude(simd, values) / 127.0);
            holds &= scale.is_finite();
            scales.as_chunks_mut().0[group * PAGE_POSITIONS + position] = scale.to_le_bytes();
            let inverse = scale.to_f32().recip();
            let mut rounded = [0; GROUP];
            for (code, value) in rounded.iter_mut().zip(values) {
                *code = (value * inverse).round_ties_even() as i8 as u8;
            }
            side.put(codes, position, group, head.len(), rounded);
        }
        holds
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8], side: Side, position: usize, dimension: usize, width: usize) -> Pair<S> {
        let codes = i8::load_pair(simd, bytes, side.index(position, dimension, width));
        let (scales, index) = (&bytes[width * PAGE_POSITIONS..], dimension / GROUP * PAGE_POSITIONS + position);
        let scales = match side {
            Side::Keys => f16::load_pair(simd, scales, index),
            Side::Values => [simd.load_f16([scales.as_chunks::<2>().0[index]; MOST_LANES].as_flattened()); 2],
        };
        [simd.mul(codes[0], scales[0]), simd.mul(codes[1], scales[1])]
    }
}
