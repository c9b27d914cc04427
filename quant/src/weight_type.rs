//! The list of types, with their names, ids and sizes.

use std::{fmt, str::FromStr};

use crate::{Error, Result, formats, formats::Format};

/// Declares each type once: its name, its id in GGUF files, and the module that holds its layout.
macro_rules! weight_types {
    ($($(#[$doc:meta])* $name:ident = $id:literal in $family:ident,)*) => {
        /// How a matrix's weights are stored. The names are GGUF's, but for those that end in a group's size.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum WeightType {
            $($(#[$doc])* $name = $id,)*
        }

        impl WeightType {
            /// Every type.
            pub const ALL: [Self; [$($id),*].len()] = [$(Self::$name),*];

            /// The name as GGUF spells it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }

            pub(crate) const fn format(self) -> &'static Format {
                match self {
                    $(Self::$name => &formats::$family::$name,)*
                }
            }
        }
    };
}

weight_types! {
    /// IEEE 754 binary32.
    F32 = 0 in float,
    /// IEEE 754 binary16.
    F16 = 1 in float,
    /// The upper half of a binary32.
    BF16 = 30 in float,
    /// 8-bit floats, up to 448.
    F8_E4M3 = 43 in float,
    /// 4-bit floats with a power of two for every 32.
    MXFP4 = 39 in float,
    /// 4-bit floats with an 8-bit float scale for every 16.
    NVFP4 = 40 in float,
    /// Signs with a scale for every 128.
    Q1_0 = 41 in linear,
    /// 2-bit codes with a scale for every 64.
    Q2_0 = 42 in linear,
    /// 4-bit codes with a scale for every 32.
    Q4_0 = 2 in linear,
    /// 4-bit codes with a scale and an offset for every 32.
    Q4_1 = 3 in linear,
    /// 5-bit codes with a scale for every 32.
    Q5_0 = 6 in linear,
    /// 5-bit codes with a scale and an offset for every 32.
    Q5_1 = 7 in linear,
    /// 8-bit codes with a scale for every 32.
    Q8_0 = 8 in linear,
    /// Ternary codes, five to a byte, with a scale for every 256.
    TQ1_0 = 34 in linear,
    /// Ternary codes, four to a byte, with a scale for every 256.
    TQ2_0 = 35 in linear,
    /// 2-bit codes with a 4-bit scale and minimum for every 16.
    Q2_K = 10 in nested,
    /// 3-bit codes with a 6-bit scale for every 16.
    Q3_K = 11 in nested,
    /// 4-bit codes with a 6-bit scale and minimum for every 32.
    Q4_K = 12 in nested,
    /// 5-bit codes with a 6-bit scale and minimum for every 32.
    Q5_K = 13 in nested,
    /// 6-bit codes with an 8-bit scale for every 16.
    Q6_K = 14 in nested,
    /// One of 2,048 ternary points for every 8 weights, and a 3-bit scale for every 32.
    IQ1_S = 19 in indexed,
    /// One of 2,048 ternary points for every 8 weights, and a 3-bit scale for every 16.
    IQ1_M = 29 in indexed,
    /// One of 256 points for every 8 magnitudes, and a 4-bit scale for every 32.
    IQ2_XXS = 16 in indexed,
    /// One of 512 points for every 8 magnitudes, and a 4-bit scale for every 16.
    IQ2_XS = 17 in indexed,
    /// One of 1,024 points for every 8 magnitudes, and a 4-bit scale for every 16.
    IQ2_S = 22 in indexed,
    /// One of 256 points for every 4 magnitudes, and a 4-bit scale for every 32.
    IQ3_XXS = 18 in indexed,
    /// One of 512 points for every 4 magnitudes, and a 4-bit scale for every 32.
    IQ3_S = 21 in indexed,
    /// 16 uneven levels with a scale for every 32.
    IQ4_NL = 20 in indexed,
    /// 16 uneven levels with a 6-bit scale for every 32.
    IQ4_XS = 23 in indexed,
    /// 4-bit codes with an f32 scale and a zero point for every 32. Not in GGUF.
    U4_G32 = 1000 in grouped,
    /// 4-bit codes with an f32 scale and a zero point for every 128. Not in GGUF.
    U4_G128 = 1001 in grouped,
    /// 8-bit codes with an f32 scale and a zero point for every 32. Not in GGUF.
    U8_G32 = 1002 in grouped,
    /// 8-bit codes with an f32 scale and a zero point for every 128. Not in GGUF.
    U8_G128 = 1003 in grouped,
    /// 8-bit floats with an f32 scale for every 32. Not in GGUF.
    F8_G32 = 1004 in grouped,
    /// 8-bit floats with an f32 scale for every 128. Not in GGUF.
    F8_G128 = 1005 in grouped,
}

/// Numbers from here on are not GGUF's ids.
const FIRST_OWN_ID: u32 = 1000;

impl WeightType {
    /// The type that has this id in GGUF files.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|each| each.ggml_id() == Some(id))
    }

    /// The type's id in GGUF files, if they can hold it.
    pub fn ggml_id(self) -> Option<u32> {
        Some(self as u32).filter(|&id| id < FIRST_OWN_ID)
    }

    /// Weights in a block.
    pub const fn block_len(self) -> usize {
        self.format().block_len
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.format().block_bytes
    }

    /// The size of a row of `inputs` weights, or `None` if they do not fill whole blocks.
    pub fn row_bytes(self, inputs: usize) -> Option<usize> {
        inputs.is_multiple_of(self.block_len()).then(|| (inputs / self.block_len()).checked_mul(self.block_bytes()))?
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for WeightType {
    type Err = Error;

    /// Reads a name in either case.
    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|each| each.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::UnknownType(name.into()))
    }
}
