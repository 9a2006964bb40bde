//! The device getters. Each constant is either an H100's value or distinct, so that tests detect
//! swapped values.

use std::time::UNIX_EPOCH;

use gpuwarden_backends::sim::{ApplicationClockSupport, SimGpu, SimLoad};
use gpuwarden_device::{DeviceLimits, SettingKind, SettingValues};
use nvml_wrapper_sys::bindings as sys;

use crate::{call::*, occupancy::find_mig_device};

/// The utilization sampling interval of an H100.
const SAMPLE_INTERVAL_MICROSECONDS: u64 = 200_000;
/// Measured on an H100.
const POWER_SAMPLE_INTERVAL_MICROSECONDS: u64 = 20_000;
/// The capacity of the sample ring buffer. No source specifies the real value.
const SAMPLE_BUFFER_LENGTH: u32 = 100;

/// NVML's clock types are graphics, SM, memory and video.
fn select_clock(values: SettingValues, kind: u32, video: Option<u32>) -> NvmlResult<u32> {
    [values.sm, values.sm, values.memory, values.sm.and(video)][kind as usize].ok_or(NOT_SUPPORTED)
}

fn get_application_clock(call: &CallContext, values: SettingValues, kind: u32) -> NvmlResult<u32> {
    if call.gpu.model.quirks.application_clocks == ApplicationClockSupport::Gone {
        return Err(call.gpu.application_clock_error_code);
    }
    select_clock(values, kind, None).map(|mhz| call.override_u32(mhz))
}

fn get_power_limit_milliwatts(
    call: &CallContext,
    select_values: fn(DeviceLimits) -> SettingValues,
) -> NvmlResult<u32> {
    select_values(call.gpu.model.get_limits())
        .power_limit
        .map(|limit| call.override_u32(limit))
        .ok_or(NOT_SUPPORTED)
}

fn get_event_reasons(call: &CallContext) -> u64 {
    call.override_u64(
        call.gpu.model.sample_activity().reasons.unwrap().0 & call.driver.release.supported_reasons,
    )
}

fn get_utilization_percent(call: &CallContext, value: u32) -> NvmlResult<u32> {
    call.gpu
        .model
        .sample_activity()
        .utilization
        .map(|_| call.override_u32(value))
        .ok_or(NOT_SUPPORTED)
}

fn is_in_idle_level(call: &CallContext) -> bool {
    call.gpu.has_idle_level && call.gpu.model.load == SimLoad::Idle
}

const IDLE_LEVEL: &str =
    "nvclock=210, nvclockmin=210, nvclockmax=420, memclock=405, memclockmin=405, memclockmax=405";

fn format_highest_level(call: &CallContext) -> String {
    let range = call.gpu.model.get_settings(true).range;
    let pairs =
        [("nvclock", SettingKind::Sm), ("memclock", SettingKind::Memory)].map(|(name, kind)| {
            let range = range[kind].as_ref()?;
            Some(format!(
                "{name}={0}, {name}min={0}, {name}max={1}, {name}editable=0",
                range.min, range.max
            ))
        });
    pairs.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

device_calls! { call;
    nvmlDeviceGetName(text: OutputArray<u8>, length: u32) {
        let suffix = find_mig_device(&call)?.map_or_default(|mig_device| format!(" MIG {}", mig_device.profile));
        text.write_text(length, [&call.gpu.name, suffix.as_bytes()].concat())?
    }
    nvmlDeviceGetUUID(text: OutputArray<u8>, length: u32) {
        text.write_text(length, find_mig_device(&call)?.map_or(&call.gpu.model.uuid, |mig_device| &mig_device.uuid))?
    }
    nvmlDeviceGetSerial(text: OutputArray<u8>, length: u32) { text.write_text(length, format!("{:013}", call.gpu_number))? }
    nvmlDeviceGetVbiosVersion(text: OutputArray<u8>, length: u32) { text.write_text(length, "96.00.DA.00.0C")? }
    nvmlDeviceGetPciInfo_v3(pci: &mut sys::nvmlPciInfo_t) { write_c_string(&mut pci.busId, &call.gpu.model.pci_address.to_nvml_string()) }
    nvmlDeviceGetMinorNumber(minor: &mut u32) { *minor = call.override_u32(call.gpu_number) }
    nvmlDeviceGetArchitecture(code: &mut u32) { *code = call.override_u32(call.gpu.architecture) }
    nvmlDeviceGetBrand(code: &mut u32) { *code = call.gpu.brand }
    nvmlDeviceGetVirtualizationMode(code: &mut u32) { *code = call.gpu.virtualization }
    nvmlDeviceGetCudaComputeCapability(major: &mut i32, minor: &mut i32) { (*major, *minor) = call.gpu.capability }
    nvmlDeviceGetNumGpuCores(cores: &mut u32) { *cores = call.override_u32(16_896) }
    nvmlDeviceGetMemoryBusWidth(bits: &mut u32) { *bits = call.override_u32(5120) }
    nvmlDeviceGetGridLicensableFeatures_v4(licenses: &mut sys::nvmlGridLicensableFeatures_t) {
        licenses.isGridLicenseSupported = 1;
        licenses.licensableFeaturesCount = 1;
        licenses.gridLicensableFeatures[0].featureState = 1;
    }

    nvmlDeviceGetPersistenceMode(mode: &mut u32) { *mode = call.override_u32((!call.gpu.is_persistence_disabled).into()) }
    nvmlDeviceGetComputeMode(mode: &mut u32) { *mode = call.override_u32(0) }
    nvmlDeviceGetEccMode(current: &mut u32, pending: &mut u32) {
        *current = 1;
        *pending = 1;
    }
    nvmlDeviceGetMigMode(current: &mut u32, pending: &mut u32) {
        *current = call.gpu.model.mig_devices.is_some().into();
        *pending = *current;
    }
    nvmlDeviceGetAPIRestriction(_api: u32, restricted: &mut u32) { *restricted = 1 }

    nvmlDeviceGetClockInfo(kind: u32, mhz: &mut u32) {
        *mhz = call.override_u32(select_clock(call.gpu.model.sample_activity().current, kind, Some(765))?)
    }
    nvmlDeviceGetMaxClockInfo(kind: u32, mhz: &mut u32) { *mhz = call.override_u32(select_clock(call.gpu.model.card.get_max_settings(), kind, Some(1545))?) }
    nvmlDeviceGetApplicationsClock(kind: u32, mhz: &mut u32) { *mhz = get_application_clock(&call, call.gpu.model.direct_values, kind)? }
    nvmlDeviceGetDefaultApplicationsClock(kind: u32, mhz: &mut u32) {
        *mhz = get_application_clock(&call, call.gpu.model.card.get_default_settings(), kind)?
    }
    nvmlDeviceGetSupportedMemoryClocks(count: &mut u32, clocks: OutputArray<u32>) {
        clocks.write_items(count, &call.gpu.model.get_limits().supported_clocks.iter().map(|entry| entry.0).collect::<Vec<_>>())?
    }
    nvmlDeviceGetSupportedGraphicsClocks(memory: u32, count: &mut u32, clocks: OutputArray<u32>) {
        let sm_clocks = call.gpu.model.get_limits().supported_clocks.into_iter().find(|entry| entry.0 == memory).ok_or(NOT_FOUND)?.1;
        // Each clock is listed twice, since real lists exceed the wrapper's 128-entry buffer.
        clocks.write_items(count, &sm_clocks.into_iter().flat_map(|mhz| [mhz, mhz]).collect::<Vec<_>>())?
    }
    nvmlDeviceGetCurrentClockFreqs(output: &mut sys::nvmlDeviceCurrentClockFreqs_t) {
        check_version::<sys::nvmlDeviceCurrentClockFreqs_t>(output.version, 1)?;
        write_c_string(&mut output.str_, &if is_in_idle_level(&call) { IDLE_LEVEL.into() } else { format_highest_level(&call) });
    }
    nvmlDeviceGetPerformanceModes(output: &mut sys::nvmlDevicePerfModes_t) {
        check_version::<sys::nvmlDevicePerfModes_t>(output.version, 1)?;
        write_c_string(&mut output.str_, &format!("perf=0, {IDLE_LEVEL} ; perf=1, {}", format_highest_level(&call)));
    }
    nvmlDeviceGetCurrentClocksEventReasons(bits: &mut u64) { *bits = get_event_reasons(&call) }
    nvmlDeviceGetCurrentClocksThrottleReasons(bits: &mut u64) { *bits = get_event_reasons(&call) }
    nvmlDeviceGetPerformanceState(state: &mut u32) { *state = call.override_u32(if is_in_idle_level(&call) { 8 } else { 0 }) }

    nvmlDeviceGetUtilizationRates(rates: &mut sys::nvmlUtilization_t) {
        let model = &call.gpu.model;
        rates.gpu = get_utilization_percent(&call, (model.sample_activity().utilization.unwrap_or(0.0) * 100.0).round() as u32)?;
        rates.memory = get_utilization_percent(&call, (model.get_utilization() * 31.0).round() as u32)?;
    }
    nvmlDeviceGetSamples(kind: u32, last_timestamp: u64, value_type: &mut u32, count: &mut u32, samples: OutputArray<sys::nvmlSample_t>) {
        let (value, interval) = if kind == sys::nvmlSamplingType_enum_NVML_TOTAL_POWER_SAMPLES {
            (call.override_u32(call.gpu.model.get_power_milliwatts()), POWER_SAMPLE_INTERVAL_MICROSECONDS)
        } else {
            (get_utilization_percent(&call, (call.gpu.model.sample_activity().utilization.unwrap_or(0.0) * 100.0).round() as u32)?, SAMPLE_INTERVAL_MICROSECONDS)
        };
        let latest_tick = UNIX_EPOCH.elapsed().unwrap().as_micros() as u64 / interval;
        let timestamps = (latest_tick - u64::from(SAMPLE_BUFFER_LENGTH - 1)..=latest_tick).map(|tick| tick * interval).filter(|timestamp| *timestamp > last_timestamp);
        let new_samples: Vec<_> = timestamps.map(|timestamp| sys::nvmlSample_t { timeStamp: timestamp, sampleValue: sys::nvmlValue_t { uiVal: value } }).collect();
        *value_type = sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
        if samples.is_null() {
            *count = SAMPLE_BUFFER_LENGTH;
        } else if new_samples.is_empty() {
            return Err(NOT_FOUND);
        } else {
            samples.write_items(count, &new_samples)?;
        }
    }
    nvmlDeviceGetEncoderUtilization(percent: &mut u32, _period: &mut u32) { *percent = get_utilization_percent(&call, 1)? }
    nvmlDeviceGetDecoderUtilization(percent: &mut u32, _period: &mut u32) { *percent = get_utilization_percent(&call, 2)? }
    nvmlDeviceGetJpgUtilization(percent: &mut u32, _period: &mut u32) { *percent = get_utilization_percent(&call, 3)? }
    nvmlDeviceGetOfaUtilization(percent: &mut u32, _period: &mut u32) { *percent = get_utilization_percent(&call, 4)? }
    nvmlGpmQueryDeviceSupport(support: &mut sys::nvmlGpmSupport_t) { support.isSupportedDevice = call.override_u32(1) }

    nvmlDeviceGetMemoryInfo_v2(memory: &mut sys::nvmlMemory_v2_t) {
        check_version::<sys::nvmlMemory_v2_t>(memory.version, 2)?;
        let mig_device = find_mig_device(&call)?;
        (memory.total, memory.reserved) = mig_device.map_or((SimGpu::MEMORY_BYTES, SimGpu::RESERVED_BYTES), |mig_device| (mig_device.memory_bytes, 0));
        let used = call.gpu.model.get_used_memory_bytes(mig_device.map(|mig_device| mig_device.id));
        memory.used = call.override_u64(used);
        memory.free = call.override_u64((memory.total - memory.reserved).saturating_sub(used));
    }
    nvmlDeviceGetMemoryInfo(memory: &mut sys::nvmlMemory_t) {
        memory.total = SimGpu::MEMORY_BYTES;
        memory.used = SimGpu::RESERVED_BYTES.saturating_add(call.gpu.model.get_used_memory_bytes(None));
        memory.free = memory.total.saturating_sub(memory.used);
    }
    nvmlDeviceGetBAR1MemoryInfo(bar1: &mut sys::nvmlBAR1Memory_t) {
        bar1.bar1Total = call.override_u64(1 << 37);
        bar1.bar1Used = call.override_u64(1_703_936);
    }
    nvmlDeviceGetMemoryErrorCounter(severity: u32, _counter: u32, location: u32, errors: &mut u64) {
        *errors = call.override_u64(call.get_error_counter(location * 10 + severity))
    }
    nvmlDeviceGetRepairStatus(repairs: &mut sys::nvmlRepairStatus_v1_t) {
        check_version::<sys::nvmlRepairStatus_v1_t>(repairs.version, 1)?;
        repairs.bChannelRepairPending = call.override_u32(0);
        repairs.bTpcRepairPending = call.override_u32(0);
    }
    nvmlDeviceGetSramEccErrorStatus(status: &mut sys::nvmlEccSramErrorStatus_v1_t) {
        check_version::<sys::nvmlEccSramErrorStatus_v1_t>(status.version, 1)?;
        status.bThresholdExceeded = call.override_u32(0);
    }
    nvmlDeviceGetUnrepairableMemoryFlag_v1(flag: &mut u32) { *flag = call.override_u32(0) }
    nvmlDeviceValidateInforom() {}
    nvmlDeviceGetRowRemapperHistogram(banks: &mut sys::nvmlRowRemapperHistogramValues_t) {
        [banks.max, banks.high, banks.partial, banks.low, banks.none] = [2550, 4, 3, 2, call.get_error_counter(1) as u32].map(|count| call.override_u32(count))
    }

    nvmlDeviceGetPowerUsage(milliwatts: &mut u32) { *milliwatts = call.override_u32(call.gpu.model.get_power_milliwatts()) }
    nvmlDeviceGetEnforcedPowerLimit(milliwatts: &mut u32) { *milliwatts = call.override_u32(call.gpu.model.direct_values.power_limit.ok_or(NOT_SUPPORTED)?) }
    nvmlDeviceGetPowerManagementLimit(milliwatts: &mut u32) { *milliwatts = call.override_u32(call.gpu.model.direct_values.power_limit.ok_or(NOT_SUPPORTED)?) }
    nvmlDeviceGetPowerManagementDefaultLimit(limit: &mut u32) { *limit = get_power_limit_milliwatts(&call, |limits| limits.default)? }
    nvmlDeviceGetPowerManagementLimitConstraints(min: &mut u32, max: &mut u32) {
        *min = get_power_limit_milliwatts(&call, |limits| limits.min)?;
        *max = get_power_limit_milliwatts(&call, |limits| limits.max)?;
    }
    nvmlDeviceGetTemperature(_sensor: u32, celsius: &mut u32) { *celsius = call.override_u32(call.gpu.model.get_temperature_celsius()) }
    nvmlDeviceGetTemperatureV(output: &mut sys::nvmlTemperature_v1_t) {
        check_version::<sys::nvmlTemperature_v1_t>(output.version, 1)?;
        output.temperature = call.override_u32(call.gpu.model.get_temperature_celsius()) as i32;
    }
    nvmlDeviceGetMarginTemperature(output: &mut sys::nvmlMarginTemperature_v1_t) {
        check_version::<sys::nvmlMarginTemperature_v1_t>(output.version, 1)?;
        output.marginTemperature = call.override_u32(87 - call.gpu.model.get_temperature_celsius()).cast_signed();
    }
    nvmlDeviceGetFanSpeed(speed: &mut u32) { *speed = call.override_u32((call.gpu.fan_count > 0).then_some(40).ok_or(NOT_SUPPORTED)?) }
    nvmlDeviceGetTemperatureThreshold(kind: u32, celsius: &mut u32) {
        *celsius = call.override_u32(*[95, 89, 94, 87].get(kind as usize).ok_or(NOT_SUPPORTED)?)
    }
    nvmlDeviceGetNumFans(count: &mut u32) { *count = call.override_u32(call.gpu.fan_count) }
    nvmlDeviceGetFanSpeed_v2(fan: u32, speed: &mut u32) {
        *speed = call.override_u32((fan < call.gpu.fan_count).then_some(40 + fan).ok_or(INVALID_ARGUMENT)?)
    }

    nvmlDeviceGetCurrPcieLinkGeneration(generation: &mut u32) { *generation = call.override_u32(call.gpu.pcie.generation) }
    nvmlDeviceGetMaxPcieLinkGeneration(generation: &mut u32) { *generation = call.override_u32(call.gpu.pcie.max_generation) }
    nvmlDeviceGetCurrPcieLinkWidth(lanes: &mut u32) { *lanes = call.override_u32(call.gpu.pcie.width) }
    nvmlDeviceGetMaxPcieLinkWidth(lanes: &mut u32) { *lanes = call.override_u32(call.gpu.pcie.max_width) }
    nvmlDeviceGetNvLinkState(link: u32, state: &mut u32) {
        *state = (link < call.gpu.nvlink_count).then(|| call.get_nvlink_state(link) != 0).ok_or(NOT_SUPPORTED)?.into()
    }
    nvmlDeviceGetNvLinkRemoteDeviceType(_link: u32, kind: &mut u32) { *kind = if call.gpu.has_switch_links { 2 } else { 0 } }
    nvmlDeviceGetGpuFabricInfo(fabric: &mut sys::nvmlGpuFabricInfo_t) {
        (fabric.state, fabric.status, _) = call.gpu.fabric;
        fabric.clusterUuid = [0xab; 16];
        fabric.cliqueId = 7;
    }
    nvmlDeviceGetGpuFabricInfoV(fabric: &mut sys::nvmlGpuFabricInfo_v2_t) {
        check_version::<sys::nvmlGpuFabricInfo_v2_t>(fabric.version, 2)?;
        (fabric.state, fabric.status, fabric.healthMask) = call.gpu.fabric;
        fabric.clusterUuid = [0xab; 16];
        fabric.cliqueId = 7;
    }
    // Clients detect the layout of the process list entries from the presence of these symbols.
    nvmlDeviceGetConfComputeMemSizeInfo() { Err(NOT_SUPPORTED)? }
    nvmlDeviceGetRunningProcessDetailList() { Err(NOT_SUPPORTED)? }
}
