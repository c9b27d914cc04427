//! The reference decoder, against which every kernel is checked.

use crate::{WeightType, formats::Decoder};

/// Consecutive weights, each `scale * code + offset`. Sixteen is the shortest run that any type scales on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    /// The factor on each code.
    pub scale: f32,
    /// Added to each product. Zero in the types that store no offset or minimum.
    pub offset: f32,
    /// The codes, with any zero point, sign and code book applied.
    pub codes: [i8; Self::LEN],
}

impl Group {
    /// Weights in a group.
    pub const LEN: usize = 16;

    /// The weights.
    pub fn weights(&self) -> [f32; Self::LEN] {
        self.codes.map(|code| self.scale * f32::from(code) + self.offset)
    }
}

impl WeightType {
    /// Decodes `blocks`, which may have any alignment and any contents.
    ///
    /// # Panics
    ///
    /// If `out` is not exactly as long as the blocks' weights.
    pub fn decode(self, blocks: &[u8], out: &mut [f32]) {
        self.assert_sizes(blocks, out.len());
        match self.format().decoder {
            Decoder::Floats(decode) => decode(blocks, out),
            Decoder::Groups(group) => self.each_group(blocks, out.as_chunks_mut().0, |block, index, weights| {
                *weights = group(block, index).weights();
            }),
        }
    }

    /// Whether each weight is a float of its own, with no scale: F32, F16, BF16 and F8_E4M3.
    pub const fn is_float(self) -> bool {
        matches!(self.format().decoder, Decoder::Floats(_))
    }

    /// Splits `blocks` into integer codes and their scales, from which [`Group::weights`] gives the same bits as
    /// [`decode`](Self::decode).
    ///
    /// # Panics
    ///
    /// If the type [`is_float`](Self::is_float), or `out` is not exactly as long as the blocks' groups.
    pub fn unpack(self, blocks: &[u8], out: &mut [Group]) {
        self.assert_sizes(blocks, out.len() * Group::LEN);
        let Decoder::Groups(group) = self.format().decoder else { panic!("{self} has no integer codes") };
        self.each_group(blocks, out, |block, index, out| *out = group(block, index));
    }

    fn each_group<T>(self, blocks: &[u8], out: &mut [T], write: impl Fn(&[u8], usize, &mut T)) {
        let groups = self.block_len() / Group::LEN;
        for (block, out) in blocks.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(groups)) {
            out.iter_mut().enumerate().for_each(|(index, out)| write(block, index, out));
        }
    }

    fn assert_sizes(self, blocks: &[u8], weights: usize) {
        let bytes = blocks.len();
        assert!(self.row_bytes(weights) == Some(bytes), "{bytes} bytes of {self} blocks are not {weights} weights");
    }
}
