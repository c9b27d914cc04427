//! The reference decoder, against which every kernel is checked.

use crate::{
    WeightType,
    formats::{Decoder, GROUP},
};

impl WeightType {
    /// Decodes `blocks`, which may have any alignment and any contents.
    ///
    /// # Panics
    ///
    /// If `out` is not exactly as long as the blocks' weights.
    pub fn decode(self, blocks: &[u8], out: &mut [f32]) {
        let (bytes, weights) = (blocks.len(), out.len());
        assert!(self.row_bytes(weights) == Some(bytes), "{bytes} bytes of {self} blocks are not {weights} weights");
        match self.format().decoder {
            Decoder::Floats(decode) => decode(blocks, out),
            Decoder::Groups(group) => {
                for (block, out) in blocks.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_len()))
                {
                    for (index, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
                        *out = group(block, index);
                    }
                }
            }
        }
    }

    /// Whether each weight is a float of 8 bits or more. Of these types, only F8_G32 and F8_G128 have scales.
    pub const fn is_float(self) -> bool {
        matches!(self.format().decoder, Decoder::Floats(_)) || matches!(self, Self::F8_G32 | Self::F8_G128)
    }
}
