//! Reads the clock and power settings and their limits from `pp_od_clk_voltage`, `pp_dpm_*` and
//! hwmon's `power1_cap*`.
//!
//! They are exported as the applied, default, minimum and maximum values in `gpu_clock_*_hertz` and
//! `gpu_power_limit_*`.

use std::collections::BTreeMap;

use gpuwarden_device::{
    BoostMode, ClockRange, DeviceLimits, DeviceSettings, PerSetting, SettingKind, SettingValues,
};

use super::sysfs::SysfsAttributes;

pub(crate) const PERFORMANCE_LEVEL_FILE: &str = "power_dpm_force_performance_level";
pub(crate) const OVERDRIVE_FILE: &str = "pp_od_clk_voltage";
/// The minimum shader clock of the MI200 and MI300.
const INSTINCT_MIN_SM_MHZ: u32 = 500;

/// How the shader clock is controlled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ClockInterface {
    /// MI200 and MI300: bounds under the `manual` level, or `perf_determinism`.
    Instinct,
    /// Discrete RDNA 1 to 3 with overdrive: absolute bounds.
    Bounds,
    /// The clock cannot be set. Contains the reason.
    Unsettable(&'static str),
}

impl ClockInterface {
    pub(crate) fn is_settable(self) -> bool {
        !matches!(self, Self::Unsettable(_))
    }
}

/// The parsed `pp_od_clk_voltage`: values in MHz, keyed by section and row.
#[derive(Default)]
pub(crate) struct OverdriveTable(BTreeMap<String, BTreeMap<String, Vec<u32>>>);

fn parse_megahertz(row: &str) -> Vec<u32> {
    row.split_whitespace()
        .filter_map(|token| token.to_ascii_lowercase().strip_suffix("mhz")?.parse().ok())
        .collect()
}

impl OverdriveTable {
    pub(crate) fn from_files(files: &dyn SysfsAttributes) -> Self {
        Self::parse(&files.read_text(OVERDRIVE_FILE).unwrap_or_default())
    }

    fn parse(text: &str) -> Self {
        let mut table = Self::default();
        let mut section = "";
        for (key, row) in text.lines().filter_map(|line| line.trim().split_once(':')) {
            let is_heading = row.trim().is_empty();
            section = if is_heading { key } else { section };
            let rows = table.0.entry(section.into()).or_default();
            if !is_heading {
                rows.insert(key.into(), parse_megahertz(row));
            }
        }
        // Before Linux 6.10 an Instinct GPU lists its bounds as levels, with the current clock
        // between them.
        if let Some(levels) = table.0.remove("GFXCLK") {
            let endpoints = [("0", levels.values().next()), ("1", levels.values().last())];
            let bounds =
                endpoints.into_iter().filter_map(|(row, mhz)| Some((row.into(), mhz?.clone())));
            table.0.insert("OD_SCLK".into(), bounds.collect());
        }
        table
    }

    fn get_value(&self, section: &str, row: &str) -> Option<u32> {
        self.0.get(section)?.get(row)?.first().copied()
    }

    /// Returns the minimum and maximum bound that the driver accepts for `clock`, if it reports
    /// them.
    pub(crate) fn get_allowed_range(&self, clock: SettingKind) -> Option<(u32, u32)> {
        let row =
            self.0.get("OD_RANGE")?.get(if clock == SettingKind::Sm { "SCLK" } else { "MCLK" })?;
        Some((*row.first()?, *row.get(1)?))
    }

    fn is_offset_only(&self) -> bool {
        self.0.contains_key("OD_SCLK_OFFSET")
    }

    pub(crate) fn detect_interface(&self) -> ClockInterface {
        let has_section = |section| self.0.contains_key(section);
        match self.0.get("OD_SCLK").map(BTreeMap::len) {
            _ if self.is_offset_only() => ClockInterface::Unsettable(
                "this GPU supports only a clock offset, which gpuwarden never sets",
            ),
            None => ClockInterface::Unsettable(
                "pp_od_clk_voltage has no clock bounds; on Radeon cards, enable overdrive in amdgpu.ppfeaturemask",
            ),
            Some(2) if !has_section("OD_RANGE") => ClockInterface::Instinct,
            Some(2) if has_section("OD_MCLK") => ClockInterface::Bounds,
            Some(2) => {
                ClockInterface::Unsettable("setting clocks is unsupported on integrated GPUs")
            }
            Some(_) => ClockInterface::Unsettable(
                "setting this GPU's clock levels requires writing voltages, which is unsupported",
            ),
        }
    }

    /// Returns the lower and upper bound of `clock`, or `None` if the table contains levels
    /// instead.
    pub(crate) fn get_bounds(&self, clock: SettingKind) -> Option<(u32, u32)> {
        let section = if clock == SettingKind::Sm { "OD_SCLK" } else { "OD_MCLK" };
        let max = self.get_value(section, "1")?;
        if self.0[section].len() > 2 {
            return None;
        }
        Some((self.get_value(section, "0").unwrap_or(max), max))
    }
}

/// Returns the range from the first to the last level in `pp_dpm_*`. A line between them may be the
/// current clock.
fn read_level_range(files: &dyn SysfsAttributes, clock: SettingKind) -> Option<(u32, u32)> {
    let text =
        files.read_text(if clock == SettingKind::Sm { "pp_dpm_sclk" } else { "pp_dpm_mclk" })?;
    let is_level = |line: &&str| !(line.starts_with("S:") && line.contains('*'));
    let levels: Vec<u32> = text.lines().filter(is_level).flat_map(parse_megahertz).collect();
    let first = *levels.first()?;
    let last = *levels.last()?;
    // Some APUs list the levels in descending order.
    Some((first.min(last), first.max(last))).filter(|(_, max)| *max > 0)
}

pub(crate) fn has_only_zero_levels(files: &dyn SysfsAttributes) -> bool {
    files.read_text("pp_dpm_sclk").is_some() && read_level_range(files, SettingKind::Sm).is_none()
}

pub(crate) fn read_power_cap(files: &dyn SysfsAttributes, name: &str) -> Option<u32> {
    let microwatts: u64 =
        files.read_text(&format!("{}/{name}", files.find_hwmon_path()?))?.parse().ok()?;
    (gpuwarden_device::filter_sentinel(microwatts)? / 1000)
        .try_into()
        .ok()
        .filter(|milliwatts| *milliwatts > 0)
}

/// Reads the current clock bounds, performance level and power cap.
pub fn read_settings(files: &dyn SysfsAttributes) -> DeviceSettings {
    build_settings(
        files,
        &OverdriveTable::from_files(files),
        files.read_text(PERFORMANCE_LEVEL_FILE),
    )
}

pub(crate) fn build_settings(
    files: &dyn SysfsAttributes,
    overdrive: &OverdriveTable,
    level: Option<String>,
) -> DeviceSettings {
    let read_range = |clock| {
        let (min, max) = overdrive.get_bounds(clock).or_else(|| read_level_range(files, clock))?;
        let level = if clock == SettingKind::Sm { level.clone() } else { None };
        let is_forced =
            !matches!(level.as_deref(), None | Some("auto" | "manual" | "perf_determinism"));
        let is_pinned_to_min = matches!(level.as_deref(), Some("low" | "profile_min_sclk"));
        Some(ClockRange { min, max, level, is_forced, is_pinned_to_min })
    };
    let is_memory_pinned = matches!(level.as_deref(), Some("low" | "profile_min_mclk"));
    let pinned_memory_mhz = if is_memory_pinned {
        read_level_range(files, SettingKind::Memory).map(|(min, _)| min)
    } else {
        None
    };
    DeviceSettings {
        direct_values: SettingValues {
            power_limit: read_power_cap(files, "power1_cap"),
            ..SettingValues::default()
        },
        // On a card with a clock offset, the highest level is not an upper bound.
        range: PerSetting {
            sm: if overdrive.is_offset_only() { None } else { read_range(SettingKind::Sm) },
            memory: read_range(SettingKind::Memory),
            power_limit: None,
        },
        pinned_values: SettingValues { memory: pinned_memory_mhz, ..SettingValues::default() },
    }
}

/// Reads the setting limits. `rated_mhz` is KFD's maximum clock, which is independent of the
/// configured bounds. The overdrive upper limit is an overclock, and is never used as the maximum.
pub fn read_limits(files: &dyn SysfsAttributes, rated_mhz: Option<u32>) -> DeviceLimits {
    let overdrive = OverdriveTable::from_files(files);
    let interface = overdrive.detect_interface();
    // An Instinct GPU reports the configured bounds, which equal the factory bounds only under
    // `auto`.
    let are_factory_bounds_hidden = interface == ClockInterface::Instinct
        && files.read_text(PERFORMANCE_LEVEL_FILE).as_deref() != Some("auto");
    let sm = if are_factory_bounds_hidden || overdrive.is_offset_only() {
        None
    } else {
        read_level_range(files, SettingKind::Sm)
    };
    let memory = read_level_range(files, SettingKind::Memory);
    let get_min_mhz = |clock, range: Option<(u32, u32)>| {
        overdrive.get_allowed_range(clock).or(range).map(|range| range.0)
    };
    let [cap, min_cap, max_cap] =
        ["power1_cap", "power1_cap_min", "power1_cap_max"].map(|file| read_power_cap(files, file));
    let get_unrestorable_reason = |current: Option<u32>, allowed: Option<(u32, u32)>| {
        let (current, (min, max)) = current.zip(allowed)?;
        (!(min..=max).contains(&current)).then_some(
            "the current value is outside the driver's allowed range and could not be restored",
        )
    };
    let get_unrestorable_bound_reason = |clock| {
        get_unrestorable_reason(
            overdrive.get_bounds(clock).map(|bounds| bounds.1),
            overdrive.get_allowed_range(clock),
        )
    };
    // Without the factory bounds, a fallback minimum is needed to reject out-of-range clocks.
    let fallback_min_mhz = if are_factory_bounds_hidden {
        overdrive.get_bounds(SettingKind::Sm).map(|(min, _)| min.min(INSTINCT_MIN_SM_MHZ))
    } else {
        None
    };
    let max_sm = rated_mhz.or(sm.map(|range| range.1));
    let (sm_unsupported_reason, memory_unsupported_reason) = match interface {
        ClockInterface::Instinct => {
            (None, Some("setting the memory clock is unsupported on Instinct GPUs"))
        }
        ClockInterface::Bounds => (
            get_unrestorable_bound_reason(SettingKind::Sm),
            get_unrestorable_bound_reason(SettingKind::Memory),
        ),
        ClockInterface::Unsettable(reason) => (Some(reason), Some(reason)),
    };
    DeviceLimits {
        min: SettingValues {
            sm: get_min_mhz(SettingKind::Sm, sm).or(fallback_min_mhz),
            memory: get_min_mhz(SettingKind::Memory, memory),
            power_limit: min_cap,
        },
        max: SettingValues {
            sm: max_sm,
            memory: memory.map(|range| range.1),
            power_limit: max_cap,
        },
        default: SettingValues {
            sm: if interface == ClockInterface::Instinct { max_sm } else { None },
            memory: None,
            power_limit: read_power_cap(files, "power1_cap_default"),
        },
        supported_clocks: Vec::new(),
        unsupported_reasons: PerSetting {
            sm: sm_unsupported_reason,
            memory: memory_unsupported_reason,
            power_limit: get_unrestorable_reason(
                cap,
                max_cap.map(|max| (min_cap.unwrap_or(0), max)),
            ),
        },
        controls: PerSetting {
            sm: &[gpuwarden_device::ControlKind::Range],
            memory: &[gpuwarden_device::ControlKind::Range],
            power_limit: &[gpuwarden_device::ControlKind::Value],
        },
        read_only_reason: None,
        boost: BoostMode::Variable,
        has_integer_watts: true,
        is_partial: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `sclk_section` followed by the other sections of an RDNA2 table.
    fn parse_table(sclk_section: &str, padding: &str, unit: &str) -> OverdriveTable {
        OverdriveTable::parse(&format!(
            "{sclk_section}OD_MCLK:\n1: 875{unit}\nOD_VDDGFX_OFFSET:\n-10mV\nOD_RANGE:\nSCLK:{padding}500{unit}{padding}5000{unit}\n"
        ))
    }

    /// Returns a random padding and a random capitalization of the unit.
    fn generate_format(rng: &mut fastrand::Rng) -> (String, &'static str) {
        (" ".repeat(rng.usize(1..9)), rng.choice(["Mhz", "MHz", "mhz"]).unwrap())
    }

    #[test]
    fn bounds_parse_with_any_spacing_and_case() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..1000 {
            let min = rng.u32(1..900);
            let max = rng.u32(900..3000);
            let (padding, unit) = generate_format(&mut rng);
            let section =
                format!("OD_SCLK:\n0:{padding}{min}{unit}{padding}\n1:{padding}{max}{unit}\n");
            let table = parse_table(&section, &padding, unit);
            assert_eq!(table.detect_interface(), ClockInterface::Bounds);
            assert_eq!(table.get_bounds(SettingKind::Sm), Some((min, max)));
        }
    }

    #[test]
    fn clock_offset_is_not_parsed_as_bound() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..1000 {
            let offset_mhz = rng.u32(1..900);
            let (padding, unit) = generate_format(&mut rng);
            let table =
                parse_table(&format!("OD_SCLK_OFFSET:\n{offset_mhz}{unit}\n"), &padding, unit);
            assert_eq!(table.get_bounds(SettingKind::Sm), None);
            assert!(matches!(table.detect_interface(), ClockInterface::Unsettable(_)));
        }
    }
}
