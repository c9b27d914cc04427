//! The formats and the sizes of their blocks.

use std::fmt;

/// How a matrix's weights are stored. The names are GGUF's.
#[allow(missing_docs, non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WeightType {
    F32,
    F16,
    BF16,
    Q4_0,
    Q5_0,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

impl WeightType {
    /// Weights in a block.
    pub const fn block_len(self) -> usize {
        self.block().0
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.block().1
    }

    /// The size of a row of `inputs` weights, or `None` if they do not fill whole blocks.
    pub fn row_bytes(self, inputs: usize) -> Option<usize> {
        inputs.is_multiple_of(self.block_len()).then(|| (inputs / self.block_len()).checked_mul(self.block_bytes()))?
    }

    const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 => (32, 18),
            Self::Q5_0 => (32, 22),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
