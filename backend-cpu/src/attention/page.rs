//! How one head's page of keys and values is stored, for each cache type.
//!
//! Both are laid out as the right side of the f32 micro-kernel: keys with a line for each dimension, so that lanes are
//! positions, and values with a line for each position. Heads are padded to a multiple of 32.

use castiron_graph::PAGE_POSITIONS;
use half::{bf16, f16};

use crate::{
    math::largest_magnitude,
    product::{Element, Pair},
    simd::Simd,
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
}

/// A cache type. `width` is a padded head's, and `bytes` is one side of a page.
pub trait Stored {
    /// The size of [`GROUP`] elements.
    const GROUP_BYTES: usize;

    /// Writes a padded head, and says whether the type can hold it.
    fn store(bytes: &mut [u8], side: Side, position: usize, head: &[f32]) -> bool;

    /// Loads from an element on, along its line.
    fn load<S: Simd>(simd: S, bytes: &[u8], side: Side, position: usize, dimension: usize, width: usize) -> Pair<S>;
}

macro_rules! stored_floats {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            const GROUP_BYTES: usize = 2 * GROUP;

            #[inline(always)]
            fn store(bytes: &mut [u8], side: Side, position: usize, head: &[f32]) -> bool {
                let elements = bytes.as_chunks_mut().0;
                for (dimension, &value) in head.iter().enumerate() {
                    elements[side.index(position, dimension, head.len())] = Self::from_f32(value).to_le_bytes();
                }
                Self::from_f32(largest_magnitude(head)).is_finite()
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

stored_floats!(f16, bf16);

/// The codes, and then for each group of dimensions the f16 scale of every position.
impl Stored for i8 {
    const GROUP_BYTES: usize = GROUP + 2;

    #[inline(always)]
    fn store(bytes: &mut [u8], side: Side, position: usize, head: &[f32]) -> bool {
        let (codes, scales) = bytes.split_at_mut(head.len() * PAGE_POSITIONS);
        let mut holds = true;
        for (group, values) in head.chunks_exact(GROUP).enumerate() {
            let scale = f16::from_f32(largest_magnitude(values) / 127.0);
            holds &= scale.is_finite();
            scales.as_chunks_mut().0[group * PAGE_POSITIONS + position] = scale.to_le_bytes();
            let inverse = scale.to_f32().recip();
            for (dimension, value) in (group * GROUP..).zip(values) {
                codes[side.index(position, dimension, head.len())] = (value * inverse).round_ties_even() as i8 as u8;
            }
        }
        holds
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8], side: Side, position: usize, dimension: usize, width: usize) -> Pair<S> {
        let codes = i8::load_pair(simd, bytes, side.index(position, dimension, width));
        let (scales, index) = (&bytes[width * PAGE_POSITIONS..], dimension / GROUP * PAGE_POSITIONS + position);
        let scales = match side {
            Side::Keys => f16::load_pair(simd, scales, index),
            Side::Values => [simd.load_f16([scales.as_chunks::<2>().0[index]; 16].as_flattened()); 2],
        };
        [simd.mul(codes[0], scales[0]), simd.mul(codes[1], scales[1])]
    }
}
