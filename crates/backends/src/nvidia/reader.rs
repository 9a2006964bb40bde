//! The `DeviceReader` of one NVIDIA GPU. Dispatches each reading group to the module that reads it.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use gpuwarden_device::{
    ActivitySample, ClockEventReasons, DeviceLimits, DeviceOccupancy, DeviceReader, DeviceSettings,
    Error, EventSource, GpuEvent, GpuIdentity, MigDevice, ReadingGroup, Readings, Result, readings,
    readings::{DeviceModes, FastReadings, RecoveryAction, ThrottleCounter, sum_readings},
};
use nvml_wrapper::error::NvmlError;

use super::{
    busy_time::BusyTimeSource,
    calls::{NvmlCaller, convert_error},
    clocks,
    nvlink::NvlinkReader,
    occupancy, profiling,
    profiling::Profiler,
    properties,
    properties::DeviceInfo,
    raw::{EventSet, NvmlHandle},
    telemetry,
};

/// A validation reads the GPU's flash memory.
const INFOROM_VALIDATION_INTERVAL: Duration = Duration::from_hours(1);

pub(crate) struct NvidiaReader {
    caller: NvmlCaller,
    identity: GpuIdentity,
    limits: DeviceLimits,
    properties: readings::DeviceProperties,
    events: Option<EventSet>,
    profiler: Profiler,
    busy_time: BusyTimeSource,
    nvlink_reader: NvlinkReader,
    is_ecc_enabled: Option<bool>,
    is_mig_parent: bool,
    mig_devices: Vec<MigDevice>,
    last_process_sample_us: u64,
    last_power_sample_us: u64,
    seconds_at_board_limit: Option<f64>,
    inforom_validation_time: Option<Instant>,
    sysfs: PathBuf,
}

impl NvidiaReader {
    pub(crate) fn attach_device(handle: NvmlHandle, index: u32, sysfs: &Path) -> Result<Self> {
        if let Err(NvmlError::NoPermission) = handle.read_uuid() {
            return Err(Error::PermissionDenied);
        }
        let mut caller = NvmlCaller::new(handle);
        // A transient failure here would register the GPU under the wrong identity or MIG mode,
        // so fail the attach and let it be retried.
        let uuid_and_address = properties::read_uuid_and_address(&mut caller);
        let is_mig_parent = telemetry::is_mig_parent(&mut caller) == Some(true);
        caller.finish_strict_batch()?;

        let profiler = Profiler::start_sampling(&mut caller);
        let DeviceInfo { identity, limits, mut properties, events } =
            properties::read_device_info(&mut caller, index, uuid_and_address, sysfs);
        caller.finish_batch()?;
        properties.has_nvswitch = identity.name.contains("SXM") && crate::bus::has_nvswitch(sysfs);
        Ok(Self {
            sysfs: sysfs.into(),
            caller,
            identity,
            limits,
            properties,
            events,
            profiler,
            busy_time: BusyTimeSource::default(),
            nvlink_reader: NvlinkReader::default(),
            is_ecc_enabled: None,
            is_mig_parent,
            mig_devices: Vec::new(),
            last_process_sample_us: 0,
            last_power_sample_us: 0,
            seconds_at_board_limit: None,
            inforom_validation_time: None,
        })
    }

    /// Whether a property or the XID event set that was unavailable at attach time is available
    /// now.
    fn should_reattach(&mut self) -> bool {
        self.caller.advance_round();
        if self.limits.is_partial {
            return properties::can_read_all_properties(&mut self.caller);
        }
        self.caller.probe_support(|caller| {
            profiling::is_supported(caller);
            let uuid_and_address = (self.identity.uuid.clone(), self.identity.pci_bus_id);
            properties::read_device_info(
                caller,
                self.identity.index,
                uuid_and_address,
                &self.sysfs,
            );
        })
    }

    /// Adds the fields that depend on previous reads to `activity`. `fast_readings` must contain at
    /// least the values that `telemetry::read_activity` sets.
    fn complete_activity(
        &mut self,
        activity: ActivitySample,
        fast_readings: &FastReadings,
    ) -> ActivitySample {
        let counters = [ThrottleCounter::BoardLimit, ThrottleCounter::Reliability];
        let seconds =
            sum_readings(&counters.map(|counter| fast_readings.throttled_seconds[counter]));
        let has_counter_increased =
            self.seconds_at_board_limit.is_some() && seconds > self.seconds_at_board_limit;
        self.seconds_at_board_limit = seconds;
        self.busy_time.record_throttling(fast_readings);
        let is_reason_active =
            fast_readings.active_reasons.0 & ClockEventReasons::CARD_LIMITS.0 != 0;
        ActivitySample {
            is_mig_parent: self.is_mig_parent,
            is_at_board_limit: has_counter_increased || is_reason_active,
            ..activity
        }
    }

    fn read_modes(&mut self, out: &mut DeviceModes) {
        *out = telemetry::read_modes(&mut self.caller);
        if self.identity.virtualization == "vgpu" {
            out.is_vgpu_licensed = telemetry::read_vgpu_license(&mut self.caller);
        }
        let is_ecc_enabled = out.is_ecc_enabled.or(self.is_ecc_enabled);
        let is_mig_parent = out.is_mig_enabled.unwrap_or(self.is_mig_parent);
        if is_mig_parent != self.is_mig_parent
            || (self.is_ecc_enabled.is_some() && is_ecc_enabled != self.is_ecc_enabled)
        {
            self.caller.reset_support_cache();
        }
        self.is_ecc_enabled = is_ecc_enabled;
        self.is_mig_parent = is_mig_parent;
    }
}

impl EventSource for EventSet {
    fn wait_for_next_event(&mut self, timeout: Duration) -> Result<Option<GpuEvent>> {
        self.wait_for_event(timeout).map_err(convert_error)
    }
}

impl DeviceReader for NvidiaReader {
    fn identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn limits(&self) -> &DeviceLimits {
        &self.limits
    }

    fn properties(&self) -> &readings::DeviceProperties {
        &self.properties
    }

    fn read_fast_group(&mut self, out: &mut FastReadings) -> Result<ActivitySample> {
        let activity = telemetry::read_activity(&mut self.caller, out);
        if activity.is_ok() {
            telemetry::read_remaining_fast_metrics(&mut self.caller, out);
        }
        self.caller.finish_batch()?;
        Ok(self.complete_activity(activity?, out))
    }

    fn read_activity(&mut self) -> Result<ActivitySample> {
        let mut fast_readings = FastReadings::default();
        let activity = telemetry::read_activity(&mut self.caller, &mut fast_readings);
        self.caller.finish_batch()?;
        Ok(self.complete_activity(activity?, &fast_readings))
    }

    fn read_settings(&mut self, with_range: bool) -> Result<DeviceSettings> {
        clocks::read_settings(&mut self.caller, &self.limits, with_range)
    }

    fn get_slow_groups(&self) -> &'static [ReadingGroup] {
        use ReadingGroup::*;
        &[
            Modes, Energy, Memory, Throttling, Fans, Pcie, Nvlink, Traffic, Workloads, Profiling,
            PeakPower,
        ]
    }

    fn get_remaining_warmup(&self) -> Duration {
        self.profiler.get_remaining_warmup()
    }

    fn read_group(&mut self, group: ReadingGroup, out: &mut Readings) -> Result<()> {
        if group == ReadingGroup::Modes && self.should_reattach() {
            return Err(Error::PropertiesChanged);
        }
        let caller = &mut self.caller;
        match group {
            ReadingGroup::Modes => self.read_modes(&mut out.modes),
            ReadingGroup::Energy => out.energy = telemetry::read_energy(caller),
            ReadingGroup::Throttling => {
                telemetry::read_slow_throttling(caller, &mut out.throttled_seconds);
                out.thermal_margin = telemetry::read_thermal_margin(caller);
            }
            ReadingGroup::Pcie => telemetry::read_pcie(caller, &mut out.pcie),
            ReadingGroup::Memory => {
                telemetry::read_memory_health(caller, &mut out.memory);
                if self
                    .inforom_validation_time
                    .is_none_or(|time| time.elapsed() > INFOROM_VALIDATION_INTERVAL)
                {
                    self.inforom_validation_time = Some(Instant::now());
                    out.memory.inforom_corrupt_flag =
                        caller.query_value(NvmlHandle::is_inforom_corrupt).map(f64::from);
                }
            }
            ReadingGroup::Nvlink => self.nvlink_reader.read_status(caller, &mut out.links),
            ReadingGroup::Traffic => {
                self.nvlink_reader.read_traffic(caller, &mut out.traffic);
                if !self.profiler.is_supported {
                    out.traffic.nvlink_throughput = out.traffic.nvlink_bytes_per_second;
                }
            }
            ReadingGroup::PeakPower => {
                out.peak_power_watts =
                    telemetry::read_peak_power(caller, &mut self.last_power_sample_us)
            }
            ReadingGroup::Fans => out.fans = telemetry::read_fans(caller),
            ReadingGroup::Profiling if self.profiler.is_supported => {
                self.profiler.read_counters(caller, &self.mig_devices, &mut out.profiling);
                let window = out.profiling.busy_time;
                out.profiling.busy_time =
                    window.and_then(|window| self.busy_time.correct_window(window, caller));
            }
            ReadingGroup::Profiling => out.profiling.busy_time = self.busy_time.drain_ring(caller),
            ReadingGroup::Properties
            | ReadingGroup::Activity
            | ReadingGroup::Clocks
            | ReadingGroup::Workloads => {}
        }
        self.caller.finish_batch()
    }

    fn restart_counters(&mut self) {
        self.profiler.restart_counters();
    }

    fn read_occupancy(&mut self, out: &mut Readings) -> Result<DeviceOccupancy> {
        let devices = if self.is_mig_parent {
            self.caller.try_read(occupancy::list_mig_devices)
        } else {
            Some(Vec::new())
        };
        let mig_devices = match &devices {
            Some(devices) => devices.iter().map(|(instance, _)| instance.clone()).collect(),
            // A failed call does not mean that the GPU was repartitioned.
            None => self.mig_devices.clone(),
        };
        out.mig_devices = devices.unwrap_or_default();
        if mig_devices != self.mig_devices {
            let is_unchanged = |id| {
                mig_devices
                    .iter()
                    .any(|instance| instance.id == id && self.mig_devices.contains(instance))
            };
            self.profiler.retain_instances(is_unchanged);
            self.caller.reset_support_cache();
            self.mig_devices = mig_devices.clone();
        }
        let processes =
            self.caller.try_read(|caller| occupancy::list_processes(caller, self.is_mig_parent));
        let has_list_failed = processes.is_none();
        let processes = processes.flatten();
        self.caller.finish_batch().map(|()| DeviceOccupancy {
            mig_devices,
            processes,
            has_list_failed,
        })
    }

    fn read_process_utilization(&mut self) -> Option<HashMap<u32, f64>> {
        let utilization =
            occupancy::read_process_utilization(&mut self.caller, &mut self.last_process_sample_us);
        self.caller.finish_batch().ok().and(utilization)
    }

    fn take_events(&mut self) -> Option<Box<dyn EventSource>> {
        Some(Box::new(self.events.take()?))
    }

    fn read_recovery_action(&mut self) -> Option<RecoveryAction> {
        let action = telemetry::read_recovery_action(&mut self.caller);
        self.caller.finish_batch().ok().and(action)
    }

    fn take_error_count(&mut self) -> u64 {
        std::mem::take(&mut self.caller.error_count)
    }
}
