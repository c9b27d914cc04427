//! What each architecture offers.

use std::fmt;

use castiron_graph::{Error, Result};

/// Vega, the first with arithmetic on pairs of f16.
const OLDEST: u32 = 0x900;
/// Later ones are not RDNA, and have other matrix instructions.
const AFTER_RDNA4: u32 = 0x1210;

/// A family of matrix instructions. Kernels see its number as `AMD_MATRIX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Matrix {
    None = 0,
    /// CDNA's.
    Mfma = 9,
    /// RDNA3's, where both halves of a wave hold the operands.
    Wmma11 = 11,
    /// RDNA4's.
    Wmma12 = 12,
}

/// An architecture, and the features of it that may be used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The digits of its name, read as hexadecimal: `0x90a`.
    number: u32,
    pub(crate) matrix: Matrix,
}

impl Target {
    /// A device's name has features after it, as in `gfx90a:sramecc+:xnack-`. Code compiled with none suits them all.
    pub(crate) fn new(name: &str, tier: Option<&str>) -> Result<Self> {
        let (name, tier) = (name.to_ascii_lowercase(), tier.map(str::to_ascii_lowercase));
        let digits = name.split(':').next().and_then(|name| name.strip_prefix("gfx"));
        let number = digits.filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let number = number.and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let number = number.filter(|number| (OLDEST..0x10000).contains(number)).ok_or_else(|| {
            Error::Unsupported(format!("`{name}` is not an AMD architecture from gfx900 on, such as gfx942 or gfx1100"))
        })?;
        let matrix = match (tier.as_deref(), number) {
            (Some("portable"), _) => Matrix::None,
            (Some(tier), _) => {
                return Err(Error::Unsupported(format!("an AMD GPU has no tier `{tier}`; its only one is `portable`")));
            }
            (None, 0x908 | 0x90a | 0x940..=0x950) => Matrix::Mfma,
            (None, 0x1100..0x1160) => Matrix::Wmma11,
            (None, 0x1200..AFTER_RDNA4) => Matrix::Wmma12,
            (None, _) => Matrix::None,
        };
        Ok(Self { number, matrix })
    }

    /// Threads that run in step.
    pub(crate) fn wave(self) -> usize {
        if self.number < 0x1000 { 64 } else { 32 }
    }

    /// Whether it has `v_dot2_f32_f16`.
    pub(crate) fn has_dot(self) -> bool {
        matches!(self.number, 0x906 | 0x908 | 0x90a | 0x940..=0x950 | 0x1011 | 0x1012 | 0x1030..AFTER_RDNA4)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gfx{:x}", self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_has_its_wave_and_instructions() {
        for (name, expected) in [
            ("gfx900", (64, false, Matrix::None)),
            ("gfx906", (64, true, Matrix::None)),
            ("gfx90a", (64, true, Matrix::Mfma)),
            ("gfx90c", (64, false, Matrix::None)),
            ("gfx942", (64, true, Matrix::Mfma)),
            ("gfx1010", (32, false, Matrix::None)),
            ("gfx1030", (32, true, Matrix::None)),
            ("gfx1151", (32, true, Matrix::Wmma11)),
            ("gfx1201", (32, true, Matrix::Wmma12)),
            ("gfx1250", (32, false, Matrix::None)),
        ] {
            let target = Target::new(name, None).unwrap();
            assert_eq!((target.wave(), target.has_dot(), target.matrix), expected, "{name}");
            assert_eq!(target.to_string(), name);
            assert_eq!(Target::new(name, Some("portable")).unwrap().matrix, Matrix::None);
        }
    }

    #[test]
    fn features_are_dropped_and_other_names_refused() {
        assert_eq!(Target::new("gfx90a:sramecc+:xnack-", None).unwrap().to_string(), "gfx90a");
        assert_eq!(Target::new("GFX90A", Some("Portable")).unwrap().to_string(), "gfx90a");
        for name in ["gfx803", "gfx", "gfx+942", "gfx1100 -g", "gfx11-generic", "sm_90", ""] {
            assert!(Target::new(name, None).is_err(), "{name}");
        }
        assert!(Target::new("gfx1100", Some("sm_80")).is_err());
    }
}
