//! AMD's target IDs and their compatibility rules, from LLVM's AMDGPUUsage document.

use std::{fmt, str::FromStr};

const SPIR_V: &str = "amdgcnspirv";
const GENERIC_TARGETS: [(&str, &[&str]); 9] = [
    ("gfx9-generic", &["900", "902", "904", "906", "909", "90c"]),
    ("gfx9-4-generic", &["942", "950"]),
    ("gfx10-1-generic", &["1010", "1011", "1012", "1013"]),
    ("gfx10-3-generic", &["1030", "1031", "1032", "1033", "1034", "1035", "1036"]),
    ("gfx11-generic", &["1100", "1101", "1102", "1103", "1150", "1151", "1152", "1153", "1154"]),
    ("gfx11-7-generic", &["1170", "1171", "1172"]),
    ("gfx12-generic", &["1200", "1201"]),
    ("gfx12-5-generic", &["1250", "1251"]),
    ("gfx13-generic", &["1310"]),
];

/// The target ID of a code object or a GPU. Code that omits a feature runs with either setting.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AmdTarget {
    /// The LLVM processor name, such as `gfx90a` or `gfx11-generic`, or `amdgcnspirv`.
    pub processor: String,
    /// Whether SRAM ECC is enabled. `None` if unspecified.
    pub sramecc: Option<bool>,
    /// Whether XNACK (retry after a page fault) is enabled. `None` if unspecified.
    pub xnack: Option<bool>,
}

impl AmdTarget {
    /// Parses an `id` such as `hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-`. The triple's environment is
    /// omitted, empty or `unknown`, depending on the compiler's version.
    pub(super) fn from_id(id: &str) -> Option<Self> {
        id.split_once("amdhsa-")?
            .1
            .trim_start_matches("unknown")
            .trim_start_matches('-')
            .parse()
            .ok()
    }

    /// Returns true for a generic target whose processors are not in `GENERIC_TARGETS`.
    pub(super) fn is_unknown_generic(&self) -> bool {
        self.processor.ends_with("-generic")
            && GENERIC_TARGETS.iter().all(|(name, _)| *name != self.processor)
    }

    /// Returns true for SPIR-V, which the runtime compiles at load time.
    pub fn is_compiled_at_load(&self) -> bool {
        self.processor == SPIR_V
    }

    /// Returns the priority of `code` on this GPU, where the highest is selected, or `None` if it
    /// is incompatible.
    pub(super) fn rank_code(&self, code: &Self) -> Option<u8> {
        let number = self.processor.trim_start_matches("gfx");
        let is_covered = GENERIC_TARGETS
            .iter()
            .any(|(name, processors)| *name == code.processor && processors.contains(&number));
        // Unspecified GPU features have their factory defaults: `sramecc` on and `xnack` off.
        let has_matching_features =
            code.sramecc.is_none_or(|is_enabled| is_enabled == self.sramecc.unwrap_or(true))
                && code.xnack.is_none_or(|is_enabled| is_enabled == self.xnack.unwrap_or(false));
        if code.is_compiled_at_load() {
            Some(0)
        } else if has_matching_features && is_covered {
            Some(1)
        } else {
            (has_matching_features && code.processor == self.processor).then_some(2)
        }
    }
}

impl FromStr for AmdTarget {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut parts = text.split(':');
        let processor = parts.next().unwrap_or_default();
        let is_gfx_name = processor.strip_prefix("gfx").is_some_and(|rest| {
            rest.len() >= 3
                && rest.starts_with(|c: char| c.is_ascii_digit())
                && rest.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        });
        if !is_gfx_name && processor != SPIR_V {
            return Err(());
        }
        let mut target = Self { processor: processor.into(), sramecc: None, xnack: None };
        for feature in parts {
            match feature {
                "sramecc+" | "sramecc-" => target.sramecc = Some(feature.ends_with('+')),
                "xnack+" | "xnack-" => target.xnack = Some(feature.ends_with('+')),
                _ => return Err(()),
            }
        }
        Ok(target)
    }
}

impl fmt::Display for AmdTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.processor)?;
        for (name, is_enabled) in [("sramecc", self.sramecc), ("xnack", self.xnack)] {
            if let Some(is_enabled) = is_enabled {
                write!(f, ":{name}{}", if is_enabled { '+' } else { '-' })?;
            }
        }
        Ok(())
    }
}
