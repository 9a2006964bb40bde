//! The values that a backend reads from a GPU, typed and in base units. Each [`ReadingGroup`] is
//! one struct.
//!
//! `series.rs` maps every value to its metric. No other file in this module refers to a metric or a
//! label.

mod keys;
mod series;

use std::{collections::BTreeMap, mem::swap};

use enum_map::EnumMap;
pub use keys::*;
use serde::{Deserialize, Serialize};

use crate::{ClockEventReasons, MigDevice};

/// One measurement. `None` if the GPU does not provide it, or the read failed.
pub type Reading = Option<f64>;

/// One measurement for each value of the key `K`.
pub type ReadingMap<K> = EnumMap<K, Reading>;

/// The readings of one GPU. A group that has not been read has its default value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    /// The values of `ReadingGroup::Properties`.
    pub properties: DeviceProperties,
    /// The values of `ReadingGroup::Activity`.
    pub fast: FastReadings,
    /// The values of `ReadingGroup::Modes`.
    pub modes: DeviceModes,
    /// The values of `ReadingGroup::Energy`.
    pub energy: EnergyReadings,
    /// Throttled seconds, for the reasons whose counters are slow to read.
    pub throttled_seconds: ReadingMap<ThrottleCounter>,
    /// Read with `throttled_seconds`, in `ReadingGroup::Throttling`.
    pub thermal_margin: ThermalMargin,
    /// The values of `ReadingGroup::Pcie`.
    pub pcie: PcieReadings,
    /// The values of `ReadingGroup::Memory`.
    pub memory: MemoryHealth,
    /// The values of `ReadingGroup::Nvlink`.
    pub links: LinkStatus,
    /// The values of `ReadingGroup::Traffic`.
    pub traffic: LinkTraffic,
    /// The fan speeds, by fan index.
    pub fans: Vec<FanReadings>,
    /// Each MIG device, with the memory usage of its GPU instance.
    pub mig_devices: Vec<(MigDevice, MemoryUsage)>,
    /// The number of processes on the GPU. `None` if the driver does not list them.
    pub process_count: Reading,
    /// The values of `ReadingGroup::Profiling`.
    pub profiling: ProfilingReadings,
    /// The value of `ReadingGroup::PeakPower`. A backend gives the highest of the driver's samples
    /// since the previous read, and the collector extends that to its window.
    pub peak_power_watts: Reading,
}

impl Readings {
    /// Returns the value of `counter`, from whichever group has it.
    pub fn get_throttled_seconds(&self, counter: ThrottleCounter) -> Reading {
        self.fast.throttled_seconds[counter].or(self.throttled_seconds[counter])
    }

    /// Moves `group` out of `source` and into `self`.
    pub fn replace_group(&mut self, group: ReadingGroup, source: &mut Self) {
        match group {
            ReadingGroup::Properties => swap(&mut self.properties, &mut source.properties),
            ReadingGroup::Activity => swap(&mut self.fast, &mut source.fast),
            ReadingGroup::Modes => swap(&mut self.modes, &mut source.modes),
            ReadingGroup::Energy => swap(&mut self.energy, &mut source.energy),
            ReadingGroup::Throttling => {
                swap(&mut self.throttled_seconds, &mut source.throttled_seconds);
                swap(&mut self.thermal_margin, &mut source.thermal_margin);
            }
            ReadingGroup::Pcie => swap(&mut self.pcie, &mut source.pcie),
            ReadingGroup::Memory => swap(&mut self.memory, &mut source.memory),
            ReadingGroup::Nvlink => swap(&mut self.links, &mut source.links),
            ReadingGroup::Traffic => swap(&mut self.traffic, &mut source.traffic),
            ReadingGroup::Fans => swap(&mut self.fans, &mut source.fans),
            ReadingGroup::Workloads => {
                swap(&mut self.mig_devices, &mut source.mig_devices);
                swap(&mut self.process_count, &mut source.process_count);
            }
            ReadingGroup::Profiling => swap(&mut self.profiling, &mut source.profiling),
            ReadingGroup::PeakPower => {
                swap(&mut self.peak_power_watts, &mut source.peak_power_watts)
            }
            // The enforcer reads the settings, and publishes them in its report.
            ReadingGroup::Clocks => {}
        }
    }
}

/// Readings that do not change while the GPU is attached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceProperties {
    /// The GPU's instruction set, if the driver reports it.
    pub code_target: Option<CodeTarget>,
    /// The number of CUDA cores or stream processors.
    pub core_count: Reading,
    /// The width of the memory bus.
    pub memory_bus_bytes: Reading,
    /// The highest supported PCIe generation.
    pub max_pcie_generation: Reading,
    /// The maximum PCIe lane count for this GPU in this slot.
    pub max_pcie_width: Reading,
    /// Whether this is an SXM module on a node whose PCI bus has an NVSwitch.
    pub has_nvswitch: bool,
    /// Whether setting the application clocks needs privileges.
    pub are_clocks_restricted: Option<bool>,
    /// The maximum clock of each domain that has no setting. [`DeviceLimits`](crate::DeviceLimits)
    /// has the other domains.
    pub max_clock_hertz: ReadingMap<ClockDomain>,
    /// The temperature limits of each sensor.
    pub threshold_celsius: EnumMap<Sensor, ReadingMap<TemperatureThreshold>>,
}

/// The instruction set that code must be compiled for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CodeTarget {
    /// A CUDA compute capability.
    Cuda {
        /// The major version, such as 9 for `sm_90`.
        major: u32,
        /// The minor version, such as 0 for `sm_90`.
        minor: u32,
    },
    /// An AMD processor such as `gfx90a`. A feature is `None` if the processor lacks it.
    Amd {
        /// The LLVM processor name.
        processor: String,
        /// The system's default, which a process can override.
        xnack: Option<bool>,
        /// The value that ROCm's libraries assume for this processor.
        assumed_sramecc: Option<bool>,
        /// The SRAM ECC state that the driver reports.
        reported_sramecc: Option<bool>,
    },
}

/// The low-latency readings: about 0.3 ms together on an H100.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FastReadings {
    /// The current frequency of each clock.
    pub clock_hertz: ReadingMap<ClockDomain>,
    /// The current shader clock, by compute die index.
    pub die_clock_hertz: Vec<Reading>,
    /// The clock event reasons that are currently active.
    pub active_reasons: ClockEventReasons,
    /// The reasons for which `active_reasons` is meaningful.
    pub known_reasons: ClockEventReasons,
    /// Cumulative throttled time, for the reasons whose counters are fast to read.
    pub throttled_seconds: ReadingMap<ThrottleCounter>,
    /// Cumulative time spent below each reference clock.
    pub seconds_below_clock: ReadingMap<ReferenceClock>,
    /// The fraction of the driver's last sample period in which a kernel ran.
    pub utilization: Reading,
    /// The fraction of the driver's last sample period in which memory was read or written.
    pub memory_utilization: Reading,
    /// The utilization of each fixed-function engine, from 0 to 1.
    pub engine_utilization: ReadingMap<Engine>,
    /// The device memory usage of the whole GPU.
    pub memory: MemoryUsage,
    /// The device memory reserved by the driver and firmware.
    pub reserved_memory_bytes: Reading,
    /// The board power. Some GPUs average it over one second.
    pub power_watts: Reading,
    /// The board power, not averaged.
    pub instant_power_watts: Reading,
    /// The effective power limit. It includes out-of-band limits, so it can be below the setting.
    pub enforced_limit_watts: Reading,
    /// The current temperature at each sensor.
    pub temperature_celsius: ReadingMap<Sensor>,
    /// The P-state, from 0 (fastest) to 15.
    pub performance_state: Reading,
}

impl FastReadings {
    /// The temperature at the first sensor that the GPU has, in the order of [`Sensor`].
    pub fn get_main_temperature(&self) -> Reading {
        self.temperature_celsius.values().find_map(|celsius| *celsius)
    }
}

/// The memory of a GPU or of a GPU instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryUsage {
    /// The capacity.
    pub total_bytes: Reading,
    /// The allocated memory.
    pub used_bytes: Reading,
    /// The memory available for allocation.
    pub free_bytes: Reading,
}

/// The GPU's operating modes. Text that the driver does not provide is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceModes {
    /// Whether persistence mode is enabled (NVIDIA).
    pub is_persistent: Option<bool>,
    /// The compute mode, which controls how processes share the GPU (NVIDIA).
    pub compute_mode: String,
    /// Whether ECC is currently enabled (NVIDIA).
    pub is_ecc_enabled: Option<bool>,
    /// Whether MIG mode is currently enabled (NVIDIA).
    pub is_mig_enabled: Option<bool>,
    /// Whether a vGPU guest has a license. `None` on other GPUs.
    pub is_vgpu_licensed: Option<bool>,
    /// The compute partition mode (AMD).
    pub compute_partition: String,
    /// The memory partition mode (AMD).
    pub memory_partition: String,
    /// The forced performance level (AMD).
    pub performance_level: String,
}

impl DeviceModes {
    /// The names of the compute modes, in the order of NVML's codes.
    pub const COMPUTE_MODES: &[&str] =
        &["default", "exclusive_thread", "prohibited", "exclusive_process"];
}

/// The energy counter, and the power of the module that contains the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EnergyReadings {
    /// The energy used since the driver was loaded.
    pub joules: Reading,
    /// The power of the whole module, on a Grace superchip.
    pub module_power_watts: Reading,
    /// The enforced power limit of that module.
    pub module_limit_watts: Reading,
}

/// The distance from the GPU's temperature to its thermal slowdown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThermalMargin {
    /// The degrees left before the driver slows the GPU down. Negative above that temperature.
    pub celsius: Reading,
    /// The margin at which the hardware slows the GPU down. Read only while `celsius` is negative.
    pub slowdown_celsius: Reading,
}

/// The state of the PCIe link, and its error counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PcieReadings {
    /// The current PCIe generation. It may be lower while the GPU is idle.
    pub generation: Reading,
    /// The number of lanes in use.
    pub width: Reading,
    /// The cumulative error count of each kind.
    pub errors: ReadingMap<PcieError>,
}

/// Memory errors and repairs, and the sizes of the host's mappings. A flag is 0 or 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryHealth {
    /// The size of the BAR1 aperture, through which the host and peers access device memory.
    pub bar1_total_bytes: Reading,
    /// The allocated part of the BAR1 aperture.
    pub bar1_used_bytes: Reading,
    /// The system memory that the GPU may map (AMD).
    pub gtt_total_bytes: Reading,
    /// The system memory that the GPU has mapped (AMD).
    pub gtt_used_bytes: Reading,
    /// The ECC error counts since the driver was loaded.
    pub ecc_errors: ReadingMap<EccSeverity>,
    /// The part of the uncorrectable errors that has only poisoned memory (AMD).
    pub deferred_errors: Reading,
    /// The ECC error counts over the lifetime of the GPU.
    pub lifetime_ecc_errors: ReadingMap<EccSeverity>,
    /// The ECC error counts by memory type, or by AMD RAS block.
    pub ecc_errors_by_location: BTreeMap<String, ReadingMap<EccSeverity>>,
    /// The number of remapped rows, by the severity of the error that caused the remapping.
    pub remapped_rows: ReadingMap<EccSeverity>,
    /// 1 if a row remapping is pending until a GPU reset.
    pub remap_pending_flag: Reading,
    /// 1 if a row remapping has ever failed.
    pub remap_failed_flag: Reading,
    /// 1 if the uncorrectable SRAM errors exceed the vendor's limit.
    pub sram_threshold_flag: Reading,
    /// 1 if the GPU has memory that it cannot repair.
    pub unrepairable_flag: Reading,
    /// 1 if the InfoROM's checksum is wrong. Validated once an hour, and absent in between.
    pub inforom_corrupt_flag: Reading,
    /// The number of memory banks at each level of spare row availability.
    pub bank_counts: ReadingMap<SpareRows>,
    /// The number of retired pages, by the severity of the error that caused the retirement.
    pub retired_pages: ReadingMap<EccSeverity>,
    /// 1 if a page retirement is pending until a driver reload.
    pub retirement_pending_flag: Reading,
    /// 1 for each unit whose repair is pending until a GPU reset.
    pub repair_pending_flags: ReadingMap<RepairUnit>,
    /// The number of bad memory pages in each state (AMD).
    pub bad_pages: ReadingMap<BadPageState>,
    /// The RAS event counts since the driver was loaded (AMD).
    pub ras_events: ReadingMap<RasEvent>,
    /// The recovery action that the driver recommends.
    pub recovery_action: Option<RecoveryAction>,
    /// True if a read that would reveal a memory fault has failed.
    pub is_incomplete: bool,
}

/// The state and error counters of the links between GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkStatus {
    /// Whether each NVLink is up, by link index.
    pub nvlink_states: Vec<Option<bool>>,
    /// Whether an active NVLink leads to an NVSwitch.
    pub has_switch_link: bool,
    /// The error counts, summed over all NVLinks.
    pub nvlink_errors: ReadingMap<NvlinkError>,
    /// The state of each XGMI link, by link index: 1 if up, and 0 if down.
    pub xgmi_states: Vec<Reading>,
    /// The NVLink fabric status, or `None` if the GPU reports no fabric.
    pub fabric: Option<FabricStatus>,
}

/// The GPU's registration with an NVLink fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FabricStatus {
    /// The progress of the registration.
    pub state: FabricState,
    /// Whether the fabric reports each problem. `None` if its status is unknown.
    pub problems: EnumMap<FabricProblem, Option<bool>>,
}

/// The progress of a fabric registration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FabricState {
    /// Registration has not started.
    NotStarted,
    /// Registration has started but has no result yet.
    InProgress,
    /// Registration has finished, successfully or not.
    Completed {
        /// False if registration finished with an error.
        has_succeeded: bool,
        /// The UUID of the NVLink cluster that contains the GPU.
        cluster_uuid: String,
        /// The ID of the group of GPUs in the cluster that can communicate with each other.
        clique_id: u32,
    },
    /// A code from a newer driver.
    Unknown(u32),
}

/// The traffic over all of the links between GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkTraffic {
    /// The cumulative NVLink payload.
    pub nvlink_bytes: ReadingMap<Direction>,
    /// The mean NVLink payload rate since the previous read.
    pub nvlink_bytes_per_second: ReadingMap<Direction>,
    /// The same rate, on GPUs whose profiling counters do not provide the throughput.
    pub nvlink_throughput: ReadingMap<Direction>,
    /// The cumulative XGMI traffic (AMD).
    pub xgmi_bytes: ReadingMap<Direction>,
}

/// The speed of one fan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FanReadings {
    /// The requested speed as a fraction of the nominal maximum. It can exceed 1.
    pub speed_ratio: Reading,
    /// The measured speed, in revolutions per minute (AMD).
    pub rpm: Reading,
}

/// The profiling counters of the GPU and of its instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProfilingReadings {
    /// The activity of the whole GPU.
    pub gpu: UnitActivity,
    /// The activity of each GPU instance, by instance ID.
    pub instances: BTreeMap<u32, UnitActivity>,
    /// The driver's busy-time integral since the previous read, if it has one.
    #[serde(skip)]
    pub busy_time: Option<BusyTime>,
}

impl ProfilingReadings {
    /// Removes everything but the integrated counters.
    pub fn clear_gauges(&mut self) {
        for activity in self.instances.values_mut().chain([&mut self.gpu]) {
            *activity = UnitActivity { seconds: activity.seconds, ..UnitActivity::default() };
        }
    }

    /// Sets each integrated counter that is present to zero.
    pub fn reset_counters(&mut self) {
        for activity in self.instances.values_mut().chain([&mut self.gpu]) {
            activity.seconds.values_mut().flatten().for_each(|seconds| *seconds = 0.0);
        }
    }
}

/// The activity of one GPU or GPU instance. Ratios and rates are means since the previous read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnitActivity {
    /// The fraction of time for which each unit was active.
    pub ratios: ReadingMap<Unit>,
    /// Each ratio, integrated since the GPU was attached.
    pub seconds: ReadingMap<Unit>,
    /// Resident warps as a fraction of the maximum.
    pub sm_occupancy: Reading,
    /// The PCIe throughput.
    pub pcie_bytes_per_second: ReadingMap<Direction>,
    /// The throughput over all NVLinks.
    pub nvlink_bytes_per_second: ReadingMap<Direction>,
}

/// The busy part of an interval that has just ended, as the driver measured it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BusyTime {
    /// The length of the measured interval.
    pub covered_seconds: f64,
    /// The time within that interval in which a kernel ran.
    pub busy_seconds: f64,
}

/// The sum of the readings that are present, or `None` if none is.
pub fn sum_readings<'a>(readings: impl IntoIterator<Item = &'a Reading>) -> Reading {
    readings.into_iter().flatten().copied().reduce(|sum, value| sum + value)
}
