//! What each architecture offers.

use castiron_graph::{Error, Result};

/// The oldest architecture with the matrix instructions that the kernels use.
pub(crate) const OLDEST: u32 = 75;
/// The driver's share of an SM's shared memory, for each block.
const RESERVED_SHARED_BYTES: usize = 1 << 10;

/// More than the slack in any bound on the shared memory that a kernel declares.
const UNEVENNESS: usize = 2 << 10;

/// An architecture, and the features of it that may be used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Such as 90.
    pub(crate) architecture: u32,
    /// The level of `pipeline.cuh`: 75, 80 or 90.
    pub(crate) tier: u32,
    pub(crate) has_wgmma: bool,
    pub(crate) portable: bool,
    /// The most that one block may have.
    pub(crate) shared_bytes: usize,
}

/// The name under which code is compiled for an architecture. Only Hopper's own instructions are needed.
pub(crate) fn architecture_name(architecture: u32) -> String {
    format!("sm_{architecture}{}", if architecture == 90 { "a" } else { "" })
}

fn parse(name: &str) -> Result<u32> {
    let lower = name.to_ascii_lowercase();
    let number = lower.strip_prefix("sm_").and_then(|rest| rest.strip_suffix('a').unwrap_or(rest).parse().ok());
    number.filter(|number| (OLDEST..1000).contains(number)).ok_or_else(|| {
        Error::Unsupported(format!(
            "`{name}` is not an NVIDIA architecture from sm_{OLDEST} on, such as sm_89 or sm_90a"
        ))
    })
}

fn shared_bytes(architecture: u32) -> usize {
    let kibibytes = match architecture {
        ..80 => 64,
        80 | 87 => 163,
        90..120 => 227,
        _ => 99,
    };
    kibibytes << 10
}

impl Target {
    pub(crate) fn new(name: &str, cap: Option<&str>) -> Result<Self> {
        let (architecture, portable) = (parse(name)?, cap.is_some_and(|cap| cap.eq_ignore_ascii_case("portable")));
        let cap = if portable { OLDEST } else { cap.map_or(Ok(architecture), parse)? };
        Ok(Self {
            architecture,
            tier: [90, 80].into_iter().find(|tier| architecture.min(cap) >= *tier).unwrap_or(OLDEST),
            has_wgmma: architecture == 90 && cap == 90,
            portable,
            shared_bytes: shared_bytes(architecture).min(shared_bytes(cap)),
        })
    }

    /// Whether a kernel can start before the one ahead of it ends.
    pub(crate) fn starts_early(&self) -> bool {
        self.tier >= 90
    }

    /// Shared memory for a block that shares its SM with one of the next launch or the last.
    ///
    /// If two blocks of one launch land on an SM, another SM idles, and every later launch lands the same way. So some
    /// launches take the `larger` half, of which two do not fit, and set those that follow them right.
    pub(crate) fn half_shared_bytes(&self, larger: bool) -> usize {
        let half = (self.shared_bytes - RESERVED_SHARED_BYTES) / 2;
        if larger { half + UNEVENNESS } else { half - UNEVENNESS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_takes_features_and_memory_away_but_adds_none() {
        let features =
            |name, cap| Target::new(name, cap).map(|to| (to.tier, to.has_wgmma, to.shared_bytes >> 10)).unwrap();
        assert_eq!(features("sm_90a", None), (90, true, 227));
        assert_eq!(features("sm_90", Some("sm_89")), (80, false, 99));
        assert_eq!(features("sm_90a", Some("sm_120")), (90, false, 99));
        assert_eq!(features("sm_75", Some("sm_90a")), (75, false, 64));
    }

    #[test]
    fn names_have_any_letter_case() {
        assert_eq!(Target::new("SM_90A", Some("SM_80")).unwrap().tier, 80);
        assert!(Target::new("sm_90a", Some("Portable")).unwrap().portable);
    }

    #[test]
    fn other_names_are_refused() {
        for name in ["sm_70", "90", "gfx1100", "sm_90 -G", ""] {
            assert!(Target::new(name, None).is_err(), "{name}");
        }
    }
}
