//! Reads the fast group and the stateless slow groups from NVML.
//!
//! The results are the clock, clock event, utilization, memory, power, temperature, energy, ECC,
//! row remapping, PCIe and fan metrics, and `gpu_mode_info`.

use gpuwarden_device::{
    ActivitySample, ClockEventReasons, Error, Result, SettingValues, filter_16_bit_sentinel,
    filter_sentinel, readings::*,
};
use nvml_wrapper::{
    enum_wrappers::device::{Clock, Sampling, TemperatureSensor},
    enums::device::SampleValue,
    error::NvmlError,
};
use nvml_wrapper_sys::bindings::{
    field_id::*,
    {self as sys},
};
use strum::VariantArray;

use super::{
    calls::{DEPRECATED, DriverVersion, NvmlCaller},
    properties::get_enum_name,
    raw::NvmlHandle,
};

const NANOSECONDS_PER_SECOND: f64 = 1e9;
const MAX_FAN_COUNT: u32 = 16;
const SLOWEST_PERFORMANCE_STATE: u32 = 15;
const MIN_DRIVER_WITH_ALL_REASONS: DriverVersion = (615, 0);

fn convert_percent(percent: u32) -> Reading {
    filter_16_bit_sentinel(percent).map(|percent| f64::from(percent) / 100.0)
}

fn convert_count(raw: u64) -> Reading {
    filter_16_bit_sentinel(raw).map(|count| count as f64)
}

fn convert_bytes(raw: u64) -> Reading {
    filter_sentinel(raw).map(|bytes| bytes as f64)
}

pub(crate) fn convert_memory(total: u64, used: u64, free: u64) -> MemoryUsage {
    let [total_bytes, used_bytes, free_bytes] = [total, used, free].map(convert_bytes);
    MemoryUsage { total_bytes, used_bytes, free_bytes }
}

fn convert_to_watts(milliwatts: impl Into<f64>) -> f64 {
    milliwatts.into() / 1e3
}

fn convert_to_hertz(mhz: u32) -> f64 {
    f64::from(mhz) * 1e6
}

fn read_temperature(caller: &mut NvmlCaller) -> Option<u32> {
    caller.query_value(|gpu| match gpu.as_device().temperature(TemperatureSensor::Gpu) {
        Err(
            NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound
            | NvmlError::UnexpectedVariant(DEPRECATED),
        ) => gpu.read_temperature_v1(),
        result => result,
    })
}

/// Reads the part of the fast group that an `ActivitySample` needs. Each call takes about 10 µs.
///
/// Fails if all supported calls for the SM clock, power and temperature fail. Succeeds on a GPU
/// that supports none of them.
pub(crate) fn read_activity(
    caller: &mut NvmlCaller,
    out: &mut FastReadings,
) -> Result<ActivitySample> {
    let milliwatts = caller.query_value(|gpu| gpu.as_device().power_usage());
    let sm = caller.query_value(|gpu| gpu.as_device().clock_info(Clock::SM));
    if milliwatts.or(sm).or_else(|| read_temperature(caller)).is_none()
        && let Some(error) = caller.get_last_error()
    {
        return Err(Error::Other(format!("cannot read clock, temperature or power: {error}")));
    }
    let sm = sm.and_then(filter_16_bit_sentinel);
    let memory = caller.query_integer(0, |gpu| gpu.as_device().clock_info(Clock::Memory));
    out.clock_hertz[ClockDomain::Sm] = sm.map(convert_to_hertz);
    out.clock_hertz[ClockDomain::Memory] = memory.map(convert_to_hertz);

    let bits = caller
        .query_value(NvmlHandle::read_event_reasons)
        .or_else(|| caller.query_value(NvmlHandle::read_throttle_reasons));
    let reasons = bits.and_then(filter_16_bit_sentinel).map(ClockEventReasons);
    if let Some(reasons) = reasons {
        let has_all_reasons = caller.driver_version >= MIN_DRIVER_WITH_ALL_REASONS;
        out.active_reasons = reasons;
        out.known_reasons = if has_all_reasons {
            ClockEventReasons::ALL
        } else {
            ClockEventReasons(ClockEventReasons::COMMON.0 | reasons.0)
        };
    }
    if let Some(rates) = caller.query_value(|gpu| gpu.as_device().utilization_rates()) {
        out.utilization = convert_percent(rates.gpu);
        out.memory_utilization = convert_percent(rates.memory);
    }

    let [instant_milliwatts, limit_milliwatts, board_limit_ns, reliability_limit_ns] = caller
        .read_field_array([
            NVML_FI_DEV_POWER_INSTANT,
            NVML_FI_DEV_POWER_REQUESTED_LIMIT,
            NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT,
            NVML_FI_DEV_PERF_POLICY_RELIABILITY,
        ]);
    out.power_watts = milliwatts.and_then(filter_sentinel).map(convert_to_watts);
    out.instant_power_watts = instant_milliwatts.map(convert_to_watts);
    for (counter, nanoseconds) in [
        (ThrottleCounter::BoardLimit, board_limit_ns),
        (ThrottleCounter::Reliability, reliability_limit_ns),
    ] {
        out.throttled_seconds[counter] = nanoseconds.map(|time| time / NANOSECONDS_PER_SECOND);
    }
    Ok(ActivitySample {
        current: SettingValues {
            sm,
            memory,
            power_limit: limit_milliwatts.map(|limit| limit as u32),
        },
        utilization: out.utilization,
        reasons,
        power_watts: out.power_watts,
        instant_power_watts: out.instant_power_watts,
        ..ActivitySample::default()
    })
}

/// Reads the rest of the fast group.
pub(crate) fn read_remaining_fast_metrics(caller: &mut NvmlCaller, out: &mut FastReadings) {
    for (domain, clock) in
        [(ClockDomain::Graphics, Clock::Graphics), (ClockDomain::Video, Clock::Video)]
    {
        let mhz = caller.query_integer(clock.as_c(), |gpu| gpu.as_device().clock_info(clock));
        out.clock_hertz[domain] = mhz.map(convert_to_hertz);
    }
    for (engine, percent) in [
        (
            Engine::Encoder,
            caller.query_value(|gpu| Ok(gpu.as_device().encoder_utilization()?.utilization)),
        ),
        (
            Engine::Decoder,
            caller.query_value(|gpu| Ok(gpu.as_device().decoder_utilization()?.utilization)),
        ),
        (Engine::Jpeg, caller.query_value(|gpu| Ok(gpu.read_jpeg_utilization()?.0))),
        (Engine::Ofa, caller.query_value(|gpu| Ok(gpu.read_ofa_utilization()?.0))),
    ] {
        out.engine_utilization[engine] = percent.and_then(convert_percent);
    }
    read_memory_usage(caller, out);
    out.enforced_limit_watts =
        caller.query_milliwatts(|gpu| gpu.as_device().enforced_power_limit()).map(convert_to_watts);
    out.temperature_celsius[Sensor::Gpu] =
        read_temperature(caller).and_then(filter_16_bit_sentinel).map(f64::from);
    // Cards with no memory sensor return 0.
    out.temperature_celsius[Sensor::Memory] =
        caller.read_field(NVML_FI_DEV_MEMORY_TEMP).filter(|celsius| *celsius > 0.0);
    let state = caller.query_value(NvmlHandle::read_performance_state);
    out.performance_state =
        state.filter(|state| *state <= SLOWEST_PERFORMANCE_STATE).map(f64::from);

    let throttle_fields = [
        (NVML_FI_DEV_PERF_POLICY_POWER, ThrottleCounter::SwPowerCap),
        (NVML_FI_DEV_PERF_POLICY_SYNC_BOOST, ThrottleCounter::SyncBoost),
        (NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION, ThrottleCounter::LowUtilization),
        (NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN, ThrottleCounter::SwThermal),
    ];
    caller.read_fields_into(&throttle_fields, NANOSECONDS_PER_SECOND, &mut out.throttled_seconds);
    let reference_fields = [
        (NVML_FI_DEV_PERF_POLICY_TOTAL_APP_CLOCKS, ReferenceClock::Application),
        (NVML_FI_DEV_PERF_POLICY_TOTAL_BASE_CLOCKS, ReferenceClock::Base),
    ];
    caller.read_fields_into(
        &reference_fields,
        NANOSECONDS_PER_SECOND,
        &mut out.seconds_below_clock,
    );
}

fn read_memory_usage(caller: &mut NvmlCaller, out: &mut FastReadings) {
    match caller.try_read(|caller| caller.query_value(|gpu| gpu.as_device().memory_info())) {
        Some(Some(memory)) => {
            out.memory = convert_memory(memory.total, memory.used, memory.free);
            out.reserved_memory_bytes = convert_bytes(memory.reserved);
        }
        Some(None) => {
            out.memory = caller
                .query_value(NvmlHandle::read_memory_info_v1)
                .map_or_default(|memory| convert_memory(memory.total, memory.used, memory.free));
        }
        // The older call counts reserved memory as used, so it is no fallback for a failed call.
        None => {}
    }
}

/// Reads the throttle counters that take about 1 ms each.
pub(crate) fn read_slow_throttling(caller: &mut NvmlCaller, out: &mut ReadingMap<ThrottleCounter>) {
    let fields = [
        (NVML_FI_DEV_PERF_POLICY_THERMAL, ThrottleCounter::Thermal),
        (NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN, ThrottleCounter::HwThermal),
        (NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN, ThrottleCounter::HwPowerBrake),
    ];
    caller.read_fields_into(&fields, NANOSECONDS_PER_SECOND, out);
}

pub(crate) fn read_thermal_margin(caller: &mut NvmlCaller) -> ThermalMargin {
    let margin = caller.query_value(NvmlHandle::read_temperature_margin);
    let read_threshold =
        |gpu: &NvmlHandle| gpu.read_signed_field(NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT);
    let threshold =
        margin.filter(|margin| *margin < 0).and_then(|_| caller.query_value(read_threshold));
    ThermalMargin { celsius: margin.map(f64::from), slowdown_celsius: threshold.map(f64::from) }
}

pub(crate) fn read_energy(caller: &mut NvmlCaller) -> EnergyReadings {
    let millijoules = caller.read_field(NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION);
    let mut energy =
        EnergyReadings { joules: millijoules.map(|energy| energy / 1e3), ..Default::default() };
    // A Grace superchip limits the power of its CPU and GPUs together.
    let scope = sys::NVML_POWER_SCOPE_MODULE;
    let milliwatts = caller.read_fields([
        (NVML_FI_DEV_POWER_AVERAGE, scope),
        (NVML_FI_DEV_POWER_CURRENT_LIMIT, scope),
    ]);
    if let [Some(power), Some(limit)] = milliwatts[..]
        && power > 0.0
    {
        energy.module_power_watts = Some(convert_to_watts(power));
        energy.module_limit_watts = Some(convert_to_watts(limit));
    }
    energy
}

/// Returns the highest of the driver's power samples after `since_us`, and advances `since_us` to the
/// newest. The driver takes one every 20 ms, and keeps them for about 2.4 s.
pub(crate) fn read_peak_power(caller: &mut NvmlCaller, since_us: &mut u64) -> Reading {
    let previous_us = *since_us;
    let samples =
        caller.query_value(|gpu| match gpu.as_device().samples(Sampling::Power, previous_us) {
            Err(NvmlError::NotFound) => Ok(Vec::new()),
            samples => samples,
        })?;
    let mut peak_milliwatts = None;
    for sample in samples.iter().filter(|sample| sample.timestamp > previous_us) {
        *since_us = sample.timestamp.max(*since_us);
        if let SampleValue::U32(milliwatts) = sample.value {
            peak_milliwatts = peak_milliwatts.max(filter_sentinel(milliwatts));
        }
    }
    peak_milliwatts.map(convert_to_watts)
}

pub(crate) fn read_recovery_action(caller: &mut NvmlCaller) -> Option<RecoveryAction> {
    let code = caller.read_field(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)?;
    Some(*RecoveryAction::VARIANTS.get(code as usize).unwrap_or(&RecoveryAction::Unknown))
}

pub(crate) fn is_mig_parent(caller: &mut NvmlCaller) -> Option<bool> {
    caller
        .query_value(|gpu| gpu.as_device().mig_mode())
        .map(|mode| mode.current == sys::NVML_DEVICE_MIG_ENABLE)
}

pub(crate) fn read_modes(caller: &mut NvmlCaller) -> DeviceModes {
    DeviceModes {
        is_persistent: caller.query_value(|gpu| gpu.as_device().is_in_persistent_mode()),
        compute_mode: caller
            .query_value(NvmlHandle::read_compute_mode)
            .map_or_default(|code| get_enum_name(DeviceModes::COMPUTE_MODES, code)),
        is_ecc_enabled: caller
            .query_value(|gpu| gpu.as_device().is_ecc_enabled())
            .map(|mode| mode.currently_enabled),
        is_mig_enabled: is_mig_parent(caller),
        ..DeviceModes::default()
    }
}

pub(crate) fn read_pcie(caller: &mut NvmlCaller, out: &mut PcieReadings) {
    out.generation =
        caller.query_integer(0, |gpu| gpu.as_device().current_pcie_link_gen()).map(f64::from);
    out.width =
        caller.query_integer(0, |gpu| gpu.as_device().current_pcie_link_width()).map(f64::from);
    let fields = [
        (NVML_FI_DEV_PCIE_REPLAY_COUNTER, PcieError::Replay),
        (NVML_FI_DEV_PCIE_L0_TO_RECOVERY_COUNTER, PcieError::Recovery),
        (NVML_FI_DEV_PCIE_COUNT_NON_FATAL_ERROR, PcieError::NonFatal),
        (NVML_FI_DEV_PCIE_COUNT_FATAL_ERROR, PcieError::Fatal),
    ];
    caller.read_fields_into(&fields, 1.0, &mut out.errors);
    // The driver's total has been observed to be 0 while each kind had hundreds of errors.
    let correctable_counts = caller.read_field_array([
        NVML_FI_DEV_PCIE_COUNT_RECEIVER_ERROR,
        NVML_FI_DEV_PCIE_COUNT_BAD_TLP,
        NVML_FI_DEV_PCIE_COUNT_BAD_DLLP,
    ]);
    out.errors[PcieError::Correctable] = correctable_counts.into_iter().sum();
}

pub(crate) fn read_memory_health(caller: &mut NvmlCaller, out: &mut MemoryHealth) {
    use EccSeverity::{Correctable, Uncorrectable};
    if let Some(bar1) = caller.query_value(|gpu| gpu.as_device().bar1_memory_info()) {
        out.bar1_total_bytes = convert_bytes(bar1.total);
        out.bar1_used_bytes = convert_bytes(bar1.used);
    }
    out.ecc_errors[Correctable] = caller.read_field(NVML_FI_DEV_ECC_SBE_VOL_TOTAL);
    for (correctable_id, uncorrectable_id, counts) in [
        (
            NVML_FI_DEV_ECC_SBE_AGG_TOTAL,
            NVML_FI_DEV_ECC_DBE_AGG_TOTAL,
            &mut out.lifetime_ecc_errors,
        ),
        (NVML_FI_DEV_REMAPPED_COR, NVML_FI_DEV_REMAPPED_UNC, &mut out.remapped_rows),
        (NVML_FI_DEV_RETIRED_SBE, NVML_FI_DEV_RETIRED_DBE, &mut out.retired_pages),
    ] {
        let fields = [(correctable_id, Correctable), (uncorrectable_id, Uncorrectable)];
        caller.read_fields_into(&fields, 1.0, counts);
    }
    for (location, name) in [
        (sys::nvmlMemoryLocation_enum_NVML_MEMORY_LOCATION_DRAM, "dram"),
        (sys::nvmlMemoryLocation_enum_NVML_MEMORY_LOCATION_SRAM, "sram"),
    ] {
        let counts = out.ecc_errors_by_location.entry(name.into()).or_default();
        for (code, severity) in (0..).zip([Correctable, Uncorrectable]) {
            let count = caller.query_with_argument(location * 2 + code, |gpu| {
                gpu.read_ecc_errors(code, location)
            });
            counts[severity] = count.and_then(convert_count);
        }
    }
    if let Some(banks) = caller.query_value(NvmlHandle::read_remap_histogram) {
        let counts = [banks.max, banks.high, banks.partial, banks.low, banks.none];
        out.bank_counts = ReadingMap::from_array(counts.map(|count| convert_count(count.into())));
    }
    if let Some(repairs) = caller.query_value(NvmlHandle::read_repair_status) {
        let flags = &mut out.repair_pending_flags;
        flags[RepairUnit::Channel] = convert_count(repairs.bChannelRepairPending.into());
        flags[RepairUnit::Tpc] = convert_count(repairs.bTpcRepairPending.into());
    }
    let convert_flag = |flag: Option<u32>| convert_count(flag?.into());
    out.sram_threshold_flag =
        convert_flag(caller.query_value(NvmlHandle::read_sram_threshold_flag));
    out.unrepairable_flag = convert_flag(caller.query_value(NvmlHandle::read_unrepairable_flag));
    // If one of these fields is supported but cannot be read, the GPU must not be reported as
    // healthy.
    let result = caller.try_read(|caller| {
        [
            out.ecc_errors[Uncorrectable],
            out.remap_pending_flag,
            out.remap_failed_flag,
            out.retirement_pending_flag,
        ] = caller.read_field_array([
            NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
            NVML_FI_DEV_REMAPPED_PENDING,
            NVML_FI_DEV_REMAPPED_FAILURE,
            NVML_FI_DEV_RETIRED_PENDING,
        ]);
        out.recovery_action = read_recovery_action(caller);
    });
    out.is_incomplete = result.is_none();
}

pub(crate) fn read_fans(caller: &mut NvmlCaller) -> Vec<FanReadings> {
    let convert_speed = |percent: Option<u32>| FanReadings {
        speed_ratio: percent.and_then(convert_percent),
        rpm: None,
    };
    let Some(fan_count) = caller.query_integer(0, |gpu| gpu.as_device().num_fans()) else {
        // Drivers before 510 do not report the fan count.
        return vec![convert_speed(caller.query_value(NvmlHandle::read_first_fan_speed))];
    };
    (0..fan_count.min(MAX_FAN_COUNT))
        .map(|fan| {
            convert_speed(caller.query_with_argument(fan, |gpu| gpu.as_device().fan_speed(fan)))
        })
        .collect()
}

pub(crate) fn read_vgpu_license(caller: &mut NvmlCaller) -> Option<bool> {
    let license_info = caller
        .query_value(NvmlHandle::read_licensable_features)
        .filter(|license_info| license_info.isGridLicenseSupported != 0)?;
    let mut features = license_info
        .gridLicensableFeatures
        .iter()
        .take(license_info.licensableFeaturesCount as usize);
    Some(features.any(|feature| feature.featureState != 0))
}
