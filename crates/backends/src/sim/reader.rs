//! The `DeviceReader` and `DeviceWriter` of a simulated GPU.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use enum_map::{EnumMap, enum_map};
use gpuwarden_device::{
    ActivitySample, ClockEventReasons, DeviceLimits, DeviceOccupancy, DeviceReader, DeviceSettings,
    DeviceWriter, EventSource, GpuEvent, GpuIdentity, GpuProcess, MigDevice, ReadingGroup,
    Readings, Result, Vendor, WriteOperation, Xid, readings::*,
};
use parking_lot::Mutex;

use super::{SimGpu, SimLoad};

/// Updates a GPU, given its index, its previous uptime and its current uptime.
type ScenarioCallback = fn(&mut SimGpu, u32, Duration, Duration);

const NVLINK_COUNT: usize = 18;
const MIG_SLICE_COUNT: u32 = 7;
const MAX_VIDEO_CLOCK_MHZ: u32 = 1545;
const BAR1_BYTES: f64 = 137_438_953_472.0;
/// The clock event reasons that have a duration counter.
const THROTTLE_COUNTERS: [(ClockEventReasons, ThrottleCounter); 5] = [
    (ClockEventReasons::SW_POWER_CAP, ThrottleCounter::SwPowerCap),
    (ClockEventReasons::SYNC_BOOST, ThrottleCounter::SyncBoost),
    (ClockEventReasons::SW_THERMAL, ThrottleCounter::SwThermal),
    (ClockEventReasons::HW_THERMAL, ThrottleCounter::HwThermal),
    (ClockEventReasons::HW_POWER_BRAKE, ThrottleCounter::HwPowerBrake),
];

pub(crate) struct SimDevice {
    gpu: Arc<Mutex<SimGpu>>,
    identity: GpuIdentity,
    limits: DeviceLimits,
    properties: DeviceProperties,
    scenario: ScenarioCallback,
    start_time: Instant,
    uptime: Duration,
    joules: f64,
    busy_seconds: f64,
    link_bytes: f64,
    throttled_seconds: ReadingMap<ThrottleCounter>,
}

impl SimDevice {
    pub(crate) fn new(gpu: Arc<Mutex<SimGpu>>, index: u32) -> Self {
        let model = gpu.lock().clone();
        let identity = GpuIdentity {
            vendor: Vendor::Nvidia,
            index,
            uuid: model.uuid.clone(),
            pci_bus_id: Some(model.pci_address),
            minor: Some(index),
            aliases: Vec::new(),
            name: format!("Simulated {}", SimGpu::NAME),
            serial: format!("{index:013}"),
            architecture: "Hopper".into(),
            driver_version: "580.178.04".into(),
            cuda_version: "13.0".into(),
            vbios_version: "96.00.DA.00.0C".into(),
            numa_node: Some(index / 4 % 2),
            virtualization: "none".into(),
            is_simulated: true,
        };
        Self {
            gpu,
            identity,
            limits: model.get_limits(),
            properties: build_properties(),
            scenario: |_, _, _, _| {},
            start_time: Instant::now(),
            uptime: Duration::ZERO,
            joules: 0.0,
            busy_seconds: 0.0,
            link_bytes: 0.0,
            throttled_seconds: ReadingMap::default(),
        }
    }

    pub(crate) fn with_scenario(self, scenario: ScenarioCallback) -> Self {
        Self { scenario, ..self }
    }
}

fn build_properties() -> DeviceProperties {
    let mut properties = DeviceProperties {
        code_target: Some(CodeTarget::Cuda { major: 9, minor: 0 }),
        core_count: Some(16_896.0),
        memory_bus_bytes: Some(640.0),
        max_pcie_generation: Some(5.0),
        max_pcie_width: Some(16.0),
        ..DeviceProperties::default()
    };
    properties.threshold_celsius[Sensor::Gpu] = enum_map! {
        TemperatureThreshold::MaxOperating => Some(87.0),
        TemperatureThreshold::Slowdown => Some(89.0),
        TemperatureThreshold::Shutdown => Some(95.0),
    };
    properties
}

fn build_zero_counters<K: enum_map::Enum>() -> ReadingMap<K> {
    EnumMap::from_fn(|_| Some(0.0))
}

/// Each unit's activity under full load, and during a stall.
const UNIT_ACTIVITY: [(Unit, f64, f64); 8] = [
    (Unit::Graphics, 1.0, 1.0),
    (Unit::Sm, 0.96, 0.12),
    (Unit::Tensor, 0.85, 0.0),
    (Unit::Dram, 0.3, 0.0),
    (Unit::Integer, 0.03, 0.005),
    (Unit::Fp64, 0.0, 0.0),
    (Unit::Fp32, 0.06, 0.0),
    (Unit::Fp16, 0.01, 0.0),
];

/// Builds the profiling counters of a GPU that has been stalled for `seconds`.
fn build_stalled_activity(seconds: f64) -> UnitActivity {
    let mut activity = build_unit_activity(0.0, 0.0);
    for (unit, _, ratio) in UNIT_ACTIVITY {
        activity.ratios[unit] = Some(ratio);
        activity.seconds[unit] = Some((seconds * ratio * 1e3).floor() / 1e3);
    }
    activity
}

/// Builds the profiling counters for `load` (from 0 to 1), whose time integral is `load_seconds`.
fn build_unit_activity(load: f64, load_seconds: f64) -> UnitActivity {
    let scale_by_load = |full_load_value: f64| (full_load_value * load * 1e3).round() / 1e3;
    let mut activity = UnitActivity {
        sm_occupancy: Some(scale_by_load(0.4)),
        pcie_bytes_per_second: enum_map! {
            Direction::Tx => Some(scale_by_load(4e8).floor()),
            Direction::Rx => Some(scale_by_load(3e9).floor()),
        },
        ..UnitActivity::default()
    };
    for (unit, full_load_value, _) in UNIT_ACTIVITY {
        activity.ratios[unit] = Some(scale_by_load(full_load_value));
        activity.seconds[unit] = Some((load_seconds * full_load_value * 1e3).floor() / 1e3);
    }
    activity
}

fn build_memory_usage(total_bytes: u64, reserved_bytes: u64, used_bytes: u64) -> MemoryUsage {
    MemoryUsage {
        total_bytes: Some(total_bytes as f64),
        used_bytes: Some(used_bytes as f64),
        free_bytes: Some((total_bytes - reserved_bytes).saturating_sub(used_bytes) as f64),
    }
}

fn compute_link_rate(gpu: &SimGpu) -> f64 {
    if gpu.load == SimLoad::Stalled { 0.0 } else { (9e10 * gpu.get_utilization()).floor() }
}

impl DeviceReader for SimDevice {
    fn identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn limits(&self) -> &DeviceLimits {
        &self.limits
    }

    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn read_fast_group(&mut self, out: &mut FastReadings) -> Result<ActivitySample> {
        let mut gpu = self.gpu.lock();
        let uptime = self.start_time.elapsed();
        (self.scenario)(&mut gpu, self.identity.index, self.uptime, uptime);
        let elapsed_seconds = (uptime - std::mem::replace(&mut self.uptime, uptime)).as_secs_f64();
        let activity = gpu.sample_activity();
        let watts = f64::from(gpu.get_power_milliwatts()) / 1e3;
        self.busy_seconds += gpu.get_utilization() * elapsed_seconds;
        self.joules += watts * elapsed_seconds;
        self.link_bytes += (compute_link_rate(&gpu) * elapsed_seconds).floor();

        let reasons = activity.reasons.unwrap_or_default();
        for (reason, counter) in THROTTLE_COUNTERS {
            *self.throttled_seconds[counter].get_or_insert(0.0) +=
                elapsed_seconds * f64::from(reasons.contains(reason));
        }
        let current = activity.current;
        let clock_mhz = enum_map! {
            ClockDomain::Sm | ClockDomain::Graphics => current.sm,
            ClockDomain::Memory => current.memory,
            ClockDomain::Video => current.sm.min(Some(MAX_VIDEO_CLOCK_MHZ)),
        };
        *out = FastReadings {
            clock_hertz: clock_mhz.map(|_, mhz| mhz.map(|mhz| f64::from(mhz) * 1e6)),
            active_reasons: reasons,
            known_reasons: ClockEventReasons::COMMON,
            throttled_seconds: self.throttled_seconds,
            utilization: activity.utilization,
            memory_utilization: activity
                .utilization
                .map(|_| (31.0 * gpu.get_utilization()).round() / 100.0),
            engine_utilization: enum_map! {
                Engine::Video => None,
                _ => activity.utilization.map(|_| 0.0),
            },
            memory: build_memory_usage(
                SimGpu::MEMORY_BYTES,
                SimGpu::RESERVED_BYTES,
                gpu.get_used_memory_bytes(None),
            ),
            reserved_memory_bytes: Some(SimGpu::RESERVED_BYTES as f64),
            power_watts: Some(watts),
            instant_power_watts: Some(watts),
            enforced_limit_watts: current.power_limit.map(|milliwatts| f64::from(milliwatts) / 1e3),
            temperature_celsius: enum_map! {
                Sensor::Gpu => Some(gpu.get_temperature_celsius().into()),
                Sensor::Memory => Some((gpu.get_temperature_celsius() + 5).into()),
                Sensor::Hotspot => None,
            },
            performance_state: Some(0.0),
            ..FastReadings::default()
        };
        Ok(activity)
    }

    fn read_settings(&mut self, with_range: bool) -> Result<DeviceSettings> {
        Ok(self.gpu.lock().get_settings(with_range))
    }

    fn get_slow_groups(&self) -> &'static [ReadingGroup] {
        use ReadingGroup::*;
        &[Modes, Energy, Pcie, Memory, Nvlink, Traffic, Workloads, Profiling, PeakPower]
    }

    fn read_group(&mut self, group: ReadingGroup, out: &mut Readings) -> Result<()> {
        let gpu = self.gpu.lock();
        let link_rates = EnumMap::from_fn(|_| Some(compute_link_rate(&gpu)));
        match group {
            ReadingGroup::Modes => {
                out.modes = DeviceModes {
                    is_persistent: Some(true),
                    compute_mode: "default".into(),
                    is_ecc_enabled: Some(true),
                    is_mig_enabled: Some(gpu.mig_devices.is_some()),
                    ..DeviceModes::default()
                }
            }
            ReadingGroup::Energy => out.energy.joules = Some(self.joules.floor()),
            ReadingGroup::PeakPower => out.peak_power_watts = gpu.sample_activity().power_watts,
            ReadingGroup::Pcie => {
                out.pcie = PcieReadings {
                    generation: Some(5.0),
                    width: Some(16.0),
                    errors: build_zero_counters(),
                }
            }
            ReadingGroup::Memory => {
                out.memory = MemoryHealth {
                    bar1_total_bytes: Some(BAR1_BYTES),
                    bar1_used_bytes: Some((gpu.get_used_memory_bytes(None) / 64) as f64),
                    ecc_errors: build_zero_counters(),
                    lifetime_ecc_errors: build_zero_counters(),
                    remapped_rows: build_zero_counters(),
                    remap_pending_flag: Some(0.0),
                    remap_failed_flag: Some(0.0),
                    recovery_action: Some(RecoveryAction::None),
                    ..MemoryHealth::default()
                }
            }
            ReadingGroup::Nvlink => {
                out.links.nvlink_states = vec![Some(true); NVLINK_COUNT];
                for kind in [NvlinkError::Replay, NvlinkError::Recovery, NvlinkError::Crc] {
                    out.links.nvlink_errors[kind] = Some(0.0);
                }
            }
            ReadingGroup::Traffic => {
                out.traffic.nvlink_bytes = EnumMap::from_fn(|_| Some(self.link_bytes));
                out.traffic.nvlink_bytes_per_second = link_rates;
            }
            ReadingGroup::Profiling => {
                out.profiling.gpu = match gpu.load {
                    SimLoad::Stalled => build_stalled_activity(self.uptime.as_secs_f64()),
                    _ => build_unit_activity(gpu.get_utilization(), self.busy_seconds),
                };
                out.profiling.gpu.nvlink_bytes_per_second = link_rates;
                for mig_device in gpu.mig_devices.iter().flatten() {
                    let activity_factor =
                        f64::from(gpu.get_used_memory_bytes(Some(mig_device.id)) > 0);
                    let activity = build_unit_activity(
                        gpu.get_utilization() * activity_factor,
                        self.busy_seconds * activity_factor,
                    );
                    out.profiling.instances.insert(mig_device.id, activity);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_occupancy(&mut self, out: &mut Readings) -> Result<DeviceOccupancy> {
        let gpu = self.gpu.lock();
        let mut occupancy = DeviceOccupancy::default();
        for mig_device in gpu.mig_devices.iter().flatten() {
            let instance = MigDevice::new(
                mig_device.id,
                mig_device.uuid.clone(),
                mig_device.profile.clone(),
                MIG_SLICE_COUNT,
            );
            let memory = build_memory_usage(
                mig_device.memory_bytes,
                0,
                gpu.get_used_memory_bytes(Some(mig_device.id)),
            );
            out.mig_devices.push((instance.clone(), memory));
            occupancy.mig_devices.push(instance);
        }
        let processes = gpu.processes.iter().map(|process| GpuProcess {
            pid: process.pid,
            memory_bytes: Some(process.memory_bytes),
            instance_id: process.instance_id,
        });
        Ok(DeviceOccupancy { processes: Some(processes.collect()), ..occupancy })
    }

    fn read_process_utilization(&mut self) -> Option<HashMap<u32, f64>> {
        let gpu = self.gpu.lock();
        let activity_factor = f64::from(gpu.sample_activity().utilization? > 0.0);
        Some(
            gpu.processes
                .iter()
                .map(|process| {
                    (process.pid, activity_factor * f64::from(process.utilization_percent) / 100.0)
                })
                .collect(),
        )
    }

    fn take_events(&mut self) -> Option<Box<dyn EventSource>> {
        Some(Box::new(SimEventSource(self.gpu.clone())))
    }
}

struct SimEventSource(Arc<Mutex<SimGpu>>);

impl EventSource for SimEventSource {
    fn wait_for_next_event(&mut self, timeout: Duration) -> Result<Option<GpuEvent>> {
        // As in NVML, a signal ends the wait.
        let _ = nix::poll::poll(&mut [], u16::try_from(timeout.as_millis()).unwrap_or(u16::MAX));
        Ok(self.0.lock().xids.pop().map(|code| GpuEvent::Xid(Xid { code, instance_id: None })))
    }
}

impl DeviceWriter for SimDevice {
    fn apply_write(&mut self, write: &WriteOperation) -> Result<()> {
        self.gpu.lock().apply_write(write)
    }
}
