//! How the value of each DCGM field is computed from the native ones.

use gpuwarden_device::{ClockEventReasons, Metric, readings::DeviceModes};

use super::entity::DcgmEntity;

#[derive(Clone, Copy)]
pub(super) struct Conversion {
    /// Computes the value in base units, if it is not that of one native series.
    pub(super) compute: Option<fn(&DcgmEntity) -> Option<f64>>,
    pub(super) scale: Scale,
}

#[derive(Clone, Copy)]
pub(super) enum Scale {
    Identity,
    /// Multiplies by the factor, and rounds to the nearest integer.
    Multiply(f64),
    /// Divides by the divisor, and rounds down.
    Divide(f64),
}

impl Scale {
    pub(super) fn convert_value(self, value: f64) -> f64 {
        match self {
            Self::Identity => value,
            Self::Multiply(factor) => (value * factor).round(),
            Self::Divide(divisor) => (value / divisor).floor(),
        }
    }
}

impl Conversion {
    const fn from_scale(scale: Scale) -> Self {
        Self { compute: None, scale }
    }

    const fn with_source(self, compute: fn(&DcgmEntity) -> Option<f64>) -> Self {
        Self { compute: Some(compute), ..self }
    }
}

pub(super) const IDENTITY: Conversion = Conversion::from_scale(Scale::Identity);
pub(super) const MHZ: Conversion = Conversion::from_scale(Scale::Divide(1e6));
pub(super) const MIB: Conversion = Conversion::from_scale(Scale::Divide(1_048_576.0));
pub(super) const KILO_KIB: Conversion = Conversion::from_scale(Scale::Divide(1_024_000.0));
pub(super) const FLOOR: Conversion = Conversion::from_scale(Scale::Divide(1.0));
pub(super) const PERCENT: Conversion = Conversion::from_scale(Scale::Multiply(100.0));
pub(super) const MILLI: Conversion = Conversion::from_scale(Scale::Multiply(1e3));
pub(super) const NANO: Conversion = Conversion::from_scale(Scale::Multiply(1e9));

pub(super) const LATEST_XID: Conversion =
    IDENTITY.with_source(|entity| entity.get_latest_xid().map(|code| code as f64));
pub(super) const VGPU_LICENSE_STATUS: Conversion = IDENTITY.with_source(|entity| {
    let is_guest = entity.gpu.state.identity.virtualization == "vgpu";
    if is_guest { entity.get_value(Metric::VgpuLicensed, None) } else { Some(0.0) }
});
pub(super) const TX_RX_SUM: Conversion = KILO_KIB.with_source(|entity| {
    entity.iter_samples(Metric::NvlinkDataRate).map(|sample| sample.value).reduce(|tx, rx| tx + rx)
});
pub(super) const USED_RATIO: Conversion = IDENTITY.with_source(|entity| {
    let used = entity.get_value(Metric::MemoryUsed, None)?;
    let free = entity.get_value(Metric::MemoryFree, None)?;
    Some(used / (used + free)).filter(|ratio| ratio.is_finite())
});
pub(super) const CLOCK_EVENT_MASK: Conversion = IDENTITY.with_source(|entity| {
    let get_bit = |(reason, name): (ClockEventReasons, &str)| {
        Some(entity.get_value(Metric::ClockEventActive, Some(name))? * reason.0 as f64)
    };
    ClockEventReasons::ALL.iter_names().filter_map(get_bit).reduce(|mask, bit| mask + bit)
});
pub(super) const GRAPHICS_ACTIVITY: Conversion = IDENTITY.with_source(|entity| {
    let busy_ratio = entity.gpu.state.work_totals.busy_ratio;
    entity.get_value(Metric::Activity, Some("graphics")).or(busy_ratio)
});
pub(super) const BAR1_FREE: Conversion = MIB.with_source(|entity| {
    Some(entity.get_value(Metric::Bar1Total, None)? - entity.get_value(Metric::Bar1Used, None)?)
});
pub(super) const APPLICATION_SM: Conversion =
    MHZ.with_source(|entity| get_application_clock(entity, "sm"));
pub(super) const APPLICATION_MEMORY: Conversion =
    MHZ.with_source(|entity| get_application_clock(entity, "memory"));
pub(super) const MAX_GPU_TEMPERATURE: Conversion = IDENTITY.with_source(|entity| {
    find_value(entity, Metric::TemperatureThreshold, ["gpu", "max_operating"])
});
pub(super) const MAX_MEMORY_TEMPERATURE: Conversion = IDENTITY.with_source(|entity| {
    find_value(entity, Metric::TemperatureThreshold, ["memory", "max_operating"])
});
pub(super) const CORRECTABLE_DRAM: Conversion = IDENTITY
    .with_source(|entity| find_value(entity, Metric::EccLocationErrors, ["correctable", "dram"]));
pub(super) const UNCORRECTABLE_DRAM: Conversion = IDENTITY
    .with_source(|entity| find_value(entity, Metric::EccLocationErrors, ["uncorrectable", "dram"]));
pub(super) const CORRECTABLE_SRAM: Conversion = IDENTITY
    .with_source(|entity| find_value(entity, Metric::EccLocationErrors, ["correctable", "sram"]));
pub(super) const UNCORRECTABLE_SRAM: Conversion = IDENTITY
    .with_source(|entity| find_value(entity, Metric::EccLocationErrors, ["uncorrectable", "sram"]));
pub(super) const SRAM_THRESHOLD: Conversion =
    IDENTITY.with_source(|entity| entity.gpu.state.readings.memory.sram_threshold_flag);
pub(super) const UNREPAIRABLE: Conversion =
    IDENTITY.with_source(|entity| entity.gpu.state.readings.memory.unrepairable_flag);
pub(super) const RECOVERY_ACTION: Conversion = IDENTITY
    .with_source(|entity| Some((entity.gpu.state.readings.memory.recovery_action? as u8).into()));
pub(super) const GPU_COUNT: Conversion =
    IDENTITY.with_source(|entity| Some(entity.gpu_count as f64));
pub(super) const GPU_INDEX: Conversion =
    IDENTITY.with_source(|entity| Some(entity.gpu.state.identity.index.into()));
pub(super) const MINOR_NUMBER: Conversion =
    IDENTITY.with_source(|entity| entity.gpu.state.identity.minor.map(f64::from));
pub(super) const CUDA_VERSION: Conversion = IDENTITY.with_source(|entity| {
    let (major, minor) = entity.gpu.state.identity.cuda_version.split_once('.')?;
    Some(major.parse::<f64>().ok()? * 1000.0 + minor.parse::<f64>().ok()? * 10.0)
});
pub(super) const PERSISTENCE_MODE: Conversion =
    IDENTITY.with_source(|entity| get_modes(entity).is_persistent.map(f64::from));
pub(super) const MIG_MODE: Conversion =
    IDENTITY.with_source(|entity| get_modes(entity).is_mig_enabled.map(f64::from));
pub(super) const ECC_MODE: Conversion =
    IDENTITY.with_source(|entity| get_modes(entity).is_ecc_enabled.map(f64::from));
pub(super) const COMPUTE_MODE: Conversion = IDENTITY.with_source(|entity| {
    let mut names = DeviceModes::COMPUTE_MODES.iter();
    Some(names.position(|name| *name == get_modes(entity).compute_mode)? as f64)
});

fn get_modes<'a>(entity: &'a DcgmEntity) -> &'a DeviceModes {
    &entity.gpu.state.readings.modes
}

fn find_value(entity: &DcgmEntity, metric: Metric, labels: [&str; 2]) -> Option<f64> {
    Some(entity.iter_samples(metric).find(|sample| *sample.labels == labels)?.value)
}

/// Returns the applied value of `clock`, only if its source is `application` and not a lock or a
/// ceiling.
fn get_application_clock(entity: &DcgmEntity, clock: &str) -> Option<f64> {
    find_value(entity, Metric::ClockAppliedInfo, [clock, "application"])?;
    entity.get_value(Metric::ClockApplied, Some(clock))
}
