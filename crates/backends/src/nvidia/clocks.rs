//! Reads the application clocks, clock ranges and power limit from NVML. They are exported as
//! `gpu_clock_applied_hertz` and `gpu_power_limit_applied_watts`, and are the input to drift
//! detection.

use gpuwarden_device::{
    ClockRange, ControlKind, DeviceLimits, DeviceSettings, PerSetting, Result, SettingKind,
    filter_16_bit_sentinel,
};
use nvml_wrapper::{enum_wrappers::device::Clock, error::NvmlError};
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_POWER_REQUESTED_LIMIT;

use super::{calls::NvmlCaller, raw::NvmlHandle};

/// NVML's setters call the SM clock the graphics clock. Both are the same clock domain.
pub(crate) const SETTABLE_CLOCKS: [(SettingKind, Clock); 2] =
    [(SettingKind::Sm, Clock::SM), (SettingKind::Memory, Clock::Memory)];

/// Each clock has two controls: an application clock, on drivers that still support it, and a lock.
pub(crate) const CONTROLS: PerSetting<&[ControlKind]> = PerSetting {
    sm: &[ControlKind::Value, ControlKind::WriteOnlyLock],
    memory: &[ControlKind::Value, ControlKind::WriteOnlyLock],
    power_limit: &[ControlKind::Value],
};

/// Reads the power limit setting in milliwatts, if the driver has the low-latency field for it.
pub(crate) fn read_requested_power_limit(caller: &mut NvmlCaller) -> Option<u32> {
    caller.read_field(NVML_FI_DEV_POWER_REQUESTED_LIMIT).map(|milliwatts| milliwatts as u32)
}

pub(crate) fn read_settings(
    caller: &mut NvmlCaller,
    limits: &DeviceLimits,
    with_range: bool,
) -> Result<DeviceSettings> {
    let mut settings = DeviceSettings::default();
    let mut has_application_clocks = false;
    for (kind, clock) in SETTABLE_CLOCKS {
        let mhz = caller
            .query_with_argument(clock.as_c(), |gpu| gpu.as_device().applications_clock(clock));
        has_application_clocks |= mhz.is_some();
        settings.direct_values[kind] = mhz.and_then(filter_16_bit_sentinel).filter(|mhz| *mhz > 0);
    }
    settings.direct_values.power_limit = read_requested_power_limit(caller)
        .or_else(|| caller.query_milliwatts(|gpu| gpu.as_device().power_management_limit()));
    caller.finish_strict_batch()?;

    if with_range || !has_application_clocks {
        let levels = read_top_level_ranges(caller).unwrap_or_default();
        for (kind, name) in [(SettingKind::Sm, "nvclock"), (SettingKind::Memory, "memclock")] {
            // Drivers before 570 report only the range of the supported clocks.
            let supported_range = limits.max[kind].map(|max| ClockRange {
                min: limits.min[kind].unwrap_or(0),
                max,
                ..ClockRange::default()
            });
            settings.range[kind] = parse_highest_clock_range(&levels, name).or(supported_range);
        }
        caller.finish_strict_batch()?;
    }
    Ok(settings)
}

/// Returns the name and the verbatim result of each getter of a clock setting.
pub(crate) fn describe_getters(gpu: &NvmlHandle) -> Vec<(String, String)> {
    fn format_result<T: std::fmt::Display>(result: std::result::Result<T, NvmlError>) -> String {
        result.map_or_else(|error| format!("{error:?}"), |value| value.to_string())
    }
    let mut results = Vec::new();
    for (kind, clock) in SETTABLE_CLOCKS {
        results.push((
            format!("GetApplicationsClock({kind})"),
            format_result(gpu.as_device().applications_clock(clock)),
        ));
        results.push((
            format!("GetDefaultApplicationsClock({kind})"),
            format_result(gpu.as_device().default_applications_clock(clock)),
        ));
        results.push((
            format!("GetMaxClockInfo({kind})"),
            format_result(gpu.as_device().max_clock_info(clock)),
        ));
    }
    results.push(("GetCurrentClockFreqs".into(), format_result(gpu.read_current_clock_ranges())));
    results.push(("GetPerformanceModes".into(), format_result(gpu.read_all_clock_ranges())));
    results.push((
        "GetPowerManagementLimit".into(),
        format_result(gpu.as_device().power_management_limit()),
    ));
    results.push(("GetBrand".into(), format_result(gpu.read_brand())));
    results
}

/// The lower-latency call describes only the current performance level, whose maximum clocks
/// decrease when a consumer GPU is idle. That is not drift, so its result is used only in P0.
fn read_top_level_ranges(caller: &mut NvmlCaller) -> Option<String> {
    let is_in_p0 =
        |caller: &mut NvmlCaller| caller.query_value(NvmlHandle::read_performance_state) == Some(0);
    if is_in_p0(caller)
        && let Some(ranges) = caller.query_value(NvmlHandle::read_current_clock_ranges)
        && is_in_p0(caller)
    {
        return Some(ranges);
    }
    caller.query_value(NvmlHandle::read_all_clock_ranges)
}

/// Parses the range with the highest maximum from text such as
/// `perf=0, nvclockmin=345, nvclockmax=1980 ; …`.
fn parse_highest_clock_range(levels: &str, clock: &str) -> Option<ClockRange> {
    let parse_range = |level: &str| {
        let parse_bound = |suffix| {
            let mut pairs = level.split(',').filter_map(|pair| pair.trim().split_once('='));
            pairs
                .find(|(key, _)| key.strip_prefix(clock) == Some(suffix))?
                .1
                .parse::<u32>()
                .ok()
                .and_then(filter_16_bit_sentinel)
        };
        Some(ClockRange {
            min: parse_bound("min")?,
            max: parse_bound("max")?,
            ..ClockRange::default()
        })
    };
    levels.split(';').filter_map(parse_range).max_by_key(|range| range.max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parser_selects_highest_valid_level() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..1000 {
            let max_clocks: Vec<u32> = (0..rng.usize(1..6)).map(|_| rng.u32(300..4000)).collect();
            let format_level = |max| {
                format!("perf=1, nvclock=9, memclockmax=9999, nvclockmin=210, nvclockmax={max} ")
            };
            let mut levels: Vec<String> = max_clocks.iter().map(format_level).collect();
            levels.push(
                (0..rng.usize(..40))
                    .map(|_| rng.choice("nvclockmax=,; 9é".chars().collect::<Vec<_>>()).unwrap())
                    .collect(),
            );
            rng.shuffle(&mut levels);
            assert_eq!(
                parse_highest_clock_range(&levels.join(";"), "nvclock").map(|range| range.max),
                max_clocks.into_iter().max()
            );
        }
    }
}
