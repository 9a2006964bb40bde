//! The declaration of every metric. The exposition and `docs/metrics.md` are generated from it.

use std::ops::RangeInclusive;

/// The Prometheus metric type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum MetricKind {
    /// A value that can increase or decrease.
    Gauge,
    /// A cumulative value that only increases, except on a reset.
    Counter,
}

/// Whether a metric's series carry the `gpu` and `uuid` labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricScope {
    /// Per-GPU series, with both labels.
    Gpu,
    /// Service-wide series, with neither label.
    Service,
}

/// The static metadata of a metric.
#[derive(Debug)]
pub struct MetricDeclaration {
    /// The exported metric name.
    pub name: &'static str,
    /// The heading under which `docs/metrics.md` lists the metric.
    pub section: &'static str,
    /// Whether the series are per GPU or service-wide.
    pub scope: MetricScope,
    /// The type on the `# TYPE` line.
    pub kind: MetricKind,
    /// The label names, excluding `gpu` and `uuid`.
    pub labels: &'static [&'static str],
    /// A value outside this range is a driver sentinel or invalid data, and is not exported.
    pub(crate) valid_range: RangeInclusive<f64>,
    /// The text of the `# HELP` line.
    pub help: &'static str,
}

const NON_NEGATIVE: RangeInclusive<f64> = 0.0..=1e19;
const BYTES: RangeInclusive<f64> = 0.0..=1e15;
const CELSIUS: RangeInclusive<f64> = -60.0..=200.0;
const FLAG: RangeInclusive<f64> = 0.0..=1.0;
const HERTZ: RangeInclusive<f64> = 0.0..=3e10;
const RATIO: RangeInclusive<f64> = 0.0..=1.0;
/// Fans can exceed their nominal speed, and sums of sampled ratios can exceed 1.
const EXTENDED_RATIO: RangeInclusive<f64> = 0.0..=2.0;
const SMALL_INTEGER: RangeInclusive<f64> = 0.0..=64.0;
const WATTS: RangeInclusive<f64> = 0.0..=2e4;

macro_rules! catalog {
    ($($scope:ident $section:literal {
        $($id:ident $kind:ident $name:literal [$($label:ident)*] $valid_range:ident $help:literal;)*
    })*) => {
        /// An exported metric. Each variant's documentation is its help text.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::VariantArray)]
        pub enum Metric { $($(#[doc = $help] $id,)*)* }

        static DECLARATIONS: &[MetricDeclaration] = &[$($(MetricDeclaration {
            name: $name,
            section: $section,
            scope: MetricScope::$scope,
            kind: MetricKind::$kind,
            labels: &[$(stringify!($label)),*],
            valid_range: $valid_range,
            help: $help,
        },)*)*];
    };
}

impl Metric {
    /// Returns the metric's name, type, labels and help text.
    pub fn get_declaration(self) -> &'static MetricDeclaration {
        &DECLARATIONS[self as usize]
    }
}

catalog! {
    Gpu "Identity and state" {
        Up Gauge "gpu_up" [] FLAG "1 while the GPU responds or is suspended; 0 while it is lost or hung, or its driver is down.";
        ReadingTimestamp Gauge "gpu_reading_timestamp_seconds" [] NON_NEGATIVE "Time of the oldest reading that a scrape refreshes. It equals the scrape time, unless the GPU was slow to respond or refreshes were rate-limited.";
        Suspended Gauge "gpu_asleep" [] FLAG "1 while the GPU is runtime-suspended and so is not read. Absent where it cannot suspend.";
        Info Gauge "gpu_info" [vendor name pci_bus_id serial architecture driver_version cuda_version vbios_version numa_node virtualization simulated] FLAG "Identity and versions of the GPU.";
        TargetInfo Gauge "gpu_target_info" [arch compute_capability db_id xnack sramecc sramecc_reported] FLAG "The code target. xnack is the system default; a process can override it.";
        ModeInfo Gauge "gpu_mode_info" [persistence compute ecc mig] FLAG "The current operating modes (NVIDIA).";
        PartitionInfo Gauge "gpu_partition_info" [compute memory] FLAG "The compute and memory partitioning (AMD).";
        PerformanceLevelInfo Gauge "gpu_performance_level_info" [level] FLAG "The forced performance level (AMD).";
        VgpuLicensed Gauge "gpu_vgpu_licensed" [] FLAG "1 if a vGPU guest has a licence. Absent on other GPUs.";
        Cores Gauge "gpu_cores" [] NON_NEGATIVE "CUDA cores or stream processors.";
        PerformanceState Gauge "gpu_performance_state" [] SMALL_INTEGER "P-state, from 0 (fastest) to 15.";
    }
    Gpu "Clocks" {
        ClockCurrent Gauge "gpu_clock_current_hertz" [clock] HERTZ "Current frequency of the clock: sm, graphics, memory or video.";
        DieClock Gauge "gpu_die_clock_hertz" [die] HERTZ "The shader clock of each compute die (AMD Instinct). The sm clock is their mean.";
        ClockApplied Gauge "gpu_clock_applied_hertz" [clock] HERTZ "The current clock setting, regardless of which process wrote it.";
        ClockAppliedInfo Gauge "gpu_clock_applied_info" [clock source] FLAG "Source of the applied value: application (read back), range (the driver's reported ceiling), written (a lock written by gpuwarden, which has no getter) or inferred (the clock at which the busy GPU is observed to be locked).";
        ClockOriginal Gauge "gpu_clock_original_hertz" [clock] HERTZ "The setting read in this boot before any write by gpuwarden. A value that a job may have set is read again after the job ends.";
        ClockTarget Gauge "gpu_clock_target_hertz" [clock] HERTZ "The policy's target; the original if no rule sets the clock.";
        ClockTargetInfo Gauge "gpu_clock_target_info" [setting rule] FLAG "The 1-based index of the rule that gives a setting a target other than its original.";
        ClockDefault Gauge "gpu_clock_default_hertz" [clock] HERTZ "The factory default setting.";
        ClockMin Gauge "gpu_clock_min_hertz" [clock] HERTZ "The lowest supported setting.";
        ClockMax Gauge "gpu_clock_max_hertz" [clock] HERTZ "The hardware maximum.";
        ClockChanged Gauge "gpu_clock_changed" [] FLAG "1 while a write by gpuwarden has not been reverted.";
        ClockUnattended Gauge "gpu_clock_change_unattended" [] FLAG "1 while a write by gpuwarden has not been reverted and neither an enforcer nor a run will revert it.";
        ClockRestricted Gauge "gpu_clock_restricted" [] FLAG "1 if the driver reports that setting application clocks needs privileges.";
        ClockDrifted Gauge "gpu_clock_drifted" [] FLAG "1 while a clock setting or the power limit differs from its target.";
        ClockDriftInfo Gauge "gpu_clock_drift_info" [setting cause] FLAG "The setting that has drifted, and the cause: changed, lock_lost or foreign_lock.";
        ClockLastDrift Gauge "gpu_clock_last_drift_timestamp_seconds" [] NON_NEGATIVE "Time at which the latest drift was first detected.";
        ClockEventActive Gauge "gpu_clock_event_active" [reason] FLAG "1 while the reason limits the clock: idle, application_clocks, sw_power_cap, hw_slowdown, sync_boost, sw_thermal, hw_thermal, hw_power_brake, display_clock or, from driver 615, board_limit or reliability.";
        ClockEventSeconds Counter "gpu_clock_event_seconds_total" [reason] NON_NEGATIVE "Time for which the reason limited the clock, from the driver's counter: sw_power_cap, sync_boost, sw_thermal, hw_thermal, hw_power_brake, thermal, board_limit, low_utilization or reliability. Reasons overlap.";
        ClockBelowSeconds Counter "gpu_clock_below_seconds_total" [mark] NON_NEGATIVE "Time for which the clock was throttled below the application clock, or below the base clock, for any reason, from the driver's counter.";
        BusySeconds Counter "gpu_busy_seconds_total" [] NON_NEGATIVE "Time in which a kernel ran, from the driver's counter if it has one.";
        BusyCycles Counter "gpu_busy_cycles_total" [] NON_NEGATIVE "SM clock integrated over busy time. Its rate divided by the rate of gpu_busy_seconds_total is the mean clock while busy.";
    }
    Gpu "Activity" {
        Utilization Gauge "gpu_utilization_ratio" [] RATIO "Fraction of the driver's last sample period in which a kernel ran.";
        MemoryUtilization Gauge "gpu_memory_utilization_ratio" [] RATIO "Fraction of the driver's last sample period in which memory was read or written.";
        EngineUtilization Gauge "gpu_engine_utilization_ratio" [engine] RATIO "Utilisation of a fixed-function engine: encoder, decoder, jpeg, ofa or (AMD) video.";
        Activity Gauge "gpu_activity_ratio" [unit] EXTENDED_RATIO "Mean activity between the last two readings (Hopper and later): graphics, sm, dram, or a pipe: tensor, tensor_hmma, tensor_imma, tensor_dfma, integer, fp64, fp32, fp16.";
        ActivitySeconds Counter "gpu_activity_seconds_total" [unit] NON_NEGATIVE "gpu_activity_ratio integrated over time, so that its rate includes all activity between scrapes.";
        StalledSeconds Counter "gpu_stalled_seconds_total" [] NON_NEGATIVE "The part of gpu_busy_seconds_total with no memory, arithmetic or transfer activity, as in a hung collective. Absent in MIG mode.";
        TensorPeakSeconds Counter "gpu_tensor_peak_seconds_total" [] NON_NEGATIVE "Tensor work, as seconds at the maximum SM clock. Its rate is an estimate of the FLOP efficiency. Absent in MIG mode.";
        SmOccupancy Gauge "gpu_sm_occupancy_ratio" [] EXTENDED_RATIO "Resident warps as a fraction of the maximum, between the last two readings (Hopper and later).";
        PcieThroughput Gauge "gpu_pcie_throughput_bytes_per_second" [direction] BYTES "Mean PCIe traffic between the last two readings, tx or rx (Hopper and later).";
        NvlinkThroughput Gauge "gpu_nvlink_throughput_bytes_per_second" [direction] BYTES "Mean traffic on all NVLinks between the last two readings; before Hopper, payload only.";
    }
    Gpu "Memory" {
        MemoryTotal Gauge "gpu_memory_total_bytes" [] BYTES "Device memory.";
        MemoryUsed Gauge "gpu_memory_used_bytes" [] BYTES "Device memory that is allocated. Drivers that report no reserved memory count it here.";
        MemoryFree Gauge "gpu_memory_free_bytes" [] BYTES "Device memory that can be allocated.";
        MemoryReserved Gauge "gpu_memory_reserved_bytes" [] BYTES "Device memory reserved by the driver and firmware.";
        GttTotal Gauge "gpu_gtt_total_bytes" [] BYTES "System memory that the GPU may map (AMD). An integrated GPU uses mostly this memory.";
        GttUsed Gauge "gpu_gtt_used_bytes" [] BYTES "System memory that the GPU has mapped (AMD).";
        MemoryBusWidth Gauge "gpu_memory_bus_width_bytes" [] BYTES "Width of the memory bus.";
        Bar1Total Gauge "gpu_bar1_total_bytes" [] BYTES "Size of the BAR1 aperture, through which the host and peers access device memory.";
        Bar1Used Gauge "gpu_bar1_used_bytes" [] BYTES "Part of the BAR1 aperture in use.";
    }
    Gpu "Power and cooling" {
        Power Gauge "gpu_power_watts" [] WATTS "Board power; on Ampere (except GA100) and later, the mean over a second.";
        PowerInstant Gauge "gpu_power_instant_watts" [] WATTS "Board power, not averaged.";
        PowerPeak Gauge "gpu_power_peak_watts" [] WATTS "The highest of the driver's 20 ms power samples in a trailing window (NVIDIA). Needs metrics.peak_power_window.";
        PowerLimit Gauge "gpu_power_limit_watts" [] WATTS "The limit being enforced, out-of-band limits included.";
        PowerLimitApplied Gauge "gpu_power_limit_applied_watts" [] WATTS "The current power limit setting, regardless of which process wrote it.";
        PowerLimitOriginal Gauge "gpu_power_limit_original_watts" [] WATTS "The power limit setting first read in this boot.";
        PowerLimitTarget Gauge "gpu_power_limit_target_watts" [] WATTS "The policy's target power limit, with any cap applied.";
        PowerLimitDefault Gauge "gpu_power_limit_default_watts" [] WATTS "The factory default power limit.";
        PowerLimitMin Gauge "gpu_power_limit_min_watts" [] WATTS "The lowest power limit that can be set.";
        PowerLimitMax Gauge "gpu_power_limit_max_watts" [] WATTS "The highest power limit that can be set.";
        PowerCap Gauge "gpu_power_cap_watts" [] WATTS "The lowest active power cap in the policy.";
        PowerCapEnd Gauge "gpu_power_cap_end_timestamp_seconds" [] NON_NEGATIVE "Time at which the active power cap expires. Absent if it does not expire.";
        ModulePower Gauge "gpu_module_power_watts" [] WATTS "Power of the whole module, on a Grace superchip.";
        ModulePowerLimit Gauge "gpu_module_power_limit_watts" [] WATTS "The enforced power limit of the whole module.";
        Energy Counter "gpu_energy_joules_total" [] NON_NEGATIVE "Energy used since the driver was loaded.";
        Temperature Gauge "gpu_temperature_celsius" [sensor] CELSIUS "Temperature at a sensor: gpu, memory or (AMD) hotspot.";
        TemperatureMargin Gauge "gpu_temperature_margin_celsius" [] CELSIUS "Degrees left before a thermal slowdown, read once a minute. Negative during one.";
        TemperatureThreshold Gauge "gpu_temperature_threshold_celsius" [sensor threshold] CELSIUS "A temperature limit: max_operating, slowdown or shutdown.";
        FanSpeed Gauge "gpu_fan_speed_ratio" [fan] EXTENDED_RATIO "Requested speed of a fan, as a fraction of its nominal maximum.";
        FanRpm Gauge "gpu_fan_speed_rpm" [fan] NON_NEGATIVE "Measured speed of a fan (AMD).";
    }
    Gpu "Links" {
        PcieGeneration Gauge "gpu_pcie_link_generation" [] SMALL_INTEGER "Current PCIe generation; it may be lower while the GPU is idle.";
        PcieMaxGeneration Gauge "gpu_pcie_link_max_generation" [] SMALL_INTEGER "Highest PCIe generation possible.";
        PcieWidth Gauge "gpu_pcie_link_width" [] SMALL_INTEGER "PCIe lanes in use.";
        PcieMaxWidth Gauge "gpu_pcie_link_max_width" [] SMALL_INTEGER "Maximum PCIe lane count for this GPU in this slot.";
        PcieErrors Counter "gpu_pcie_errors_total" [kind] NON_NEGATIVE "PCIe link errors: replay, recovery, correctable, non_fatal or fatal.";
        NvlinkUp Gauge "gpu_nvlink_up" [link] FLAG "1 while the NVLink is active or in its sleep state. Links are 0 on a healthy card with no bridge, and in MIG mode.";
        NvlinkBytes Counter "gpu_nvlink_data_bytes_total" [direction] NON_NEGATIVE "Payload carried by all NVLinks, tx or rx.";
        NvlinkDataRate Gauge "gpu_nvlink_data_bytes_per_second" [direction] BYTES "Mean payload on all NVLinks between the last two readings.";
        NvlinkErrors Counter "gpu_nvlink_errors_total" [kind] NON_NEGATIVE "Errors summed over the NVLinks: replay, recovery, crc, or (Blackwell) recovery, failed_recovery, receive, link_integrity, symbol.";
        FabricInfo Gauge "gpu_fabric_info" [state status cluster_uuid clique_id] FLAG "Registration with the NVLink fabric: not_started, in_progress or completed; once completed, status is ok or failed.";
        FabricProblem Gauge "gpu_fabric_problem" [problem] FLAG "1 while the fabric reports the problem for this GPU: degraded_bandwidth, route_recovering, route_unhealthy, access_timeout or misconfigured.";
        XgmiUp Gauge "gpu_xgmi_link_up" [link] FLAG "1 while the XGMI link is up (AMD). A slot with no link has no series.";
        XgmiBytes Counter "gpu_xgmi_data_bytes_total" [direction] NON_NEGATIVE "Data read (rx) and written (tx) over all XGMI links (AMD).";
    }
    Gpu "Faults" {
        HealthState Gauge "gpu_health_state" [state] FLAG "1 for the GPU's health state and 0 for the others: ok, degraded, failed, unknown.";
        FaultInfo Gauge "gpu_fault_info" [fault severity action] FLAG "One series for each active fault.";
        FaultSourceUp Gauge "gpu_fault_source_up" [source] FLAG "1 while the source is monitored for this GPU: events (NVIDIA) or kernel_log.";
        DiagnosticPassed Gauge "gpu_diagnostic_passed" [] FLAG "0 if the GPU failed the last gpuwarden diagnose that could run on it in this boot, and otherwise 1. Absent if there was none.";
        DiagnosticTime Gauge "gpu_diagnostic_timestamp_seconds" [] NON_NEGATIVE "Time at which that gpuwarden diagnose ended.";
        DownSince Gauge "gpu_down_timestamp_seconds" [] NON_NEGATIVE "Time at which gpu_up changed to 0. Absent while the GPU is up.";
        XidErrors Counter "gpu_xid_errors_total" [xid] NON_NEGATIVE "XIDs since the service started, and earlier ones that are still in the kernel's log. A code's series appears with its first event.";
        XidLast Gauge "gpu_xid_last_timestamp_seconds" [xid] NON_NEGATIVE "Time of the latest XID with this code.";
        RecoveryAction Gauge "gpu_recovery_action_info" [action] FLAG "The recovery action that the driver recommends: none, gpu_reset, node_reboot, drain_p2p, drain_and_reset, recover_imex_domain, bus_reset or system_reboot.";
        EccErrors Counter "gpu_ecc_errors_total" [severity] NON_NEGATIVE "ECC errors since the driver was loaded: correctable or uncorrectable. On AMD, poisoned memory counts as uncorrectable.";
        EccLifetimeErrors Counter "gpu_ecc_lifetime_errors_total" [severity] NON_NEGATIVE "ECC errors over the lifetime of the GPU.";
        EccLocationErrors Counter "gpu_ecc_location_errors_total" [severity location] NON_NEGATIVE "ECC errors since the driver was loaded, by location: dram or sram, or an AMD RAS block.";
        RemappedRows Counter "gpu_remapped_rows_total" [cause] NON_NEGATIVE "Memory rows remapped after correctable or uncorrectable errors.";
        RemapPending Gauge "gpu_row_remap_pending" [] FLAG "1 if a row remapping is pending until a GPU reset.";
        RemapFailed Gauge "gpu_row_remap_failed" [] FLAG "1 if a remapping has ever failed.";
        RemapBanks Gauge "gpu_row_remap_banks" [spare_rows] NON_NEGATIVE "Memory banks by spare row availability: max, high, partial, low or none.";
        RetiredPages Counter "gpu_retired_pages_total" [cause] NON_NEGATIVE "Memory pages retired after correctable or uncorrectable errors (before Ampere).";
        RetirePending Gauge "gpu_page_retirement_pending" [] FLAG "1 if a page retirement is pending until a driver reload.";
        RepairPending Gauge "gpu_repair_pending" [unit] FLAG "1 if the repair of a memory channel or a tpc is pending until a GPU reset.";
        BadPages Gauge "gpu_bad_pages" [state] NON_NEGATIVE "Bad memory pages (AMD): retired, pending, or failed if they could not be retired.";
        RasEvents Counter "gpu_ras_events_total" [kind] NON_NEGATIVE "RAS events since the driver was loaded (AMD): fatal_error, poison_creation or poison_consumption. The GPUs of an XGMI hive share these counts, so aggregate them with max.";
    }
    Gpu "Workloads and MIG" {
        Processes Gauge "gpu_processes" [] NON_NEGATIVE "Processes that the driver lists on the GPU.";
        AllocationInfo Gauge "gpu_allocation_info" [namespace pod container job_id user account partition resource mig_instance] FLAG "One series for each container or Slurm job that is allocated the GPU, or a slice of it.";
        WorkloadAllocated Counter "gpu_workload_allocated_seconds_total" [namespace pod container job_id user account partition] NON_NEGATIVE "Time for which the GPU was allocated to the container or job, multiplied by its share of the GPU.";
        WorkloadBusy Counter "gpu_workload_busy_seconds_total" [namespace pod container job_id user account partition] NON_NEGATIVE "The part of gpu_busy_seconds_total that is attributed to the container or job.";
        WorkloadEnergy Counter "gpu_workload_energy_joules_total" [namespace pod container job_id user account partition] NON_NEGATIVE "The part of gpu_energy_joules_total that is attributed to the container or job.";
        WorkloadStalled Counter "gpu_workload_stalled_seconds_total" [namespace pod container job_id user account partition] NON_NEGATIVE "The part of gpu_stalled_seconds_total that is attributed to the container or job.";
        WorkloadTensorPeak Counter "gpu_workload_tensor_peak_seconds_total" [namespace pod container job_id user account partition] NON_NEGATIVE "The part of gpu_tensor_peak_seconds_total that is attributed to the container or job.";
        Unallocated Counter "gpu_unallocated_seconds_total" [] NON_NEGATIVE "The part of the GPU's time that was allocated to no workload.";
        UnallocatedBusy Counter "gpu_unallocated_busy_seconds_total" [] NON_NEGATIVE "The part of gpu_busy_seconds_total that is attributed to no workload.";
        UnallocatedEnergy Counter "gpu_unallocated_energy_joules_total" [] NON_NEGATIVE "The part of gpu_energy_joules_total that is attributed to no workload.";
        WorkloadMemory Gauge "gpu_workload_memory_used_bytes" [namespace pod container job_id] BYTES "Device memory of the container's or job's processes.";
        WorkloadUtilization Gauge "gpu_workload_utilization_ratio" [namespace pod container job_id] EXTENDED_RATIO "SM utilisation of the container's or job's processes, as the driver samples it.";
        ProcessMemory Gauge "gpu_process_memory_used_bytes" [pid namespace pod container job_id] BYTES "Device memory of a process. Needs workloads.max_processes.";
        ProcessUtilization Gauge "gpu_process_utilization_ratio" [pid namespace pod container job_id] RATIO "SM utilisation of a process. Needs workloads.max_processes.";
        MigInfo Gauge "gpu_mig_info" [mig_instance mig_uuid profile] FLAG "A MIG device. mig_instance is its GPU instance ID.";
        MigMemoryTotal Gauge "gpu_mig_memory_total_bytes" [mig_instance] BYTES "Memory of a GPU instance.";
        MigMemoryUsed Gauge "gpu_mig_memory_used_bytes" [mig_instance] BYTES "Allocated memory of a GPU instance.";
        MigMemoryFree Gauge "gpu_mig_memory_free_bytes" [mig_instance] BYTES "Memory of a GPU instance that can be allocated.";
        MigActivity Gauge "gpu_mig_activity_ratio" [mig_instance unit] EXTENDED_RATIO "gpu_activity_ratio of a GPU instance.";
        MigBusySeconds Counter "gpu_mig_busy_seconds_total" [mig_instance] NON_NEGATIVE "gpu_busy_seconds_total of a GPU instance (Hopper and later).";
        MigSmOccupancy Gauge "gpu_mig_sm_occupancy_ratio" [mig_instance] EXTENDED_RATIO "gpu_sm_occupancy_ratio of a GPU instance.";
    }
    Gpu "Enforcement" {
        EnforcementState Gauge "gpuwarden_enforcement_state" [state] FLAG "1 for the GPU's state and 0 for the others: off, in_policy, drifted, held, contested, failed, unsupported. While the state is off, the others are absent.";
        EnforcementReason Gauge "gpuwarden_enforcement_reason_info" [code reason] FLAG "The reason that the state is not in_policy, or a journal error. Match the code label, since the reason text can change.";
        HoldInfo Gauge "gpu_hold_info" [owner scope] FLAG "One series for each hold. Its scope is all, clocks or power.";
        Corrections Counter "gpuwarden_corrections_total" [setting cause] NON_NEGATIVE "Drifts that gpuwarden has corrected in this boot. Applying a new policy is not a correction. Absent while enforcement is off.";
        ClockWrites Counter "gpuwarden_clock_writes_total" [result] NON_NEGATIVE "Writes to the GPU in this boot: ok or failed.";
        PlannedWrite Gauge "gpuwarden_clock_planned_write_info" [write] FLAG "A write that a dry run would make now.";
    }
    Service "Service" {
        WorkloadLabels Gauge "gpu_workload_labels_info" [namespace pod] FLAG "One series for each pod that has usage series, with each label in workloads.pod_labels under the prefix label_.";
        BuildInfo Gauge "gpuwarden_build_info" [version] FLAG "The version that is running.";
        BackendUp Gauge "gpuwarden_backend_up" [backend] FLAG "1 while the vendor's driver is open. A vendor with no GPU on the node has no series, unless the node has no GPU at all.";
        BackendReason Gauge "gpuwarden_backend_reason_info" [backend reason] FLAG "The reason that the backend is down.";
        Detached Gauge "gpuwarden_detached" [] FLAG "1 between gpuwarden detach and gpuwarden attach.";
        HealthOverride Gauge "gpuwarden_health_override_info" [subject severity] FLAG "One series for each entry of health.overrides: the XID, SXID or fault, and its severity.";
        UnmatchedRule Gauge "gpuwarden_unmatched_rule_info" [rule] FLAG "The number of a rule that matches no GPU on this node. Absent while enforcement is off, or while any GPU cannot be identified.";
        Standby Gauge "gpuwarden_standby" [] FLAG "1 while the standby setting suppresses the GPU series because an older service exports them. Absent otherwise.";
        ConfigOk Gauge "gpuwarden_config_last_reload_successful" [] FLAG "0 while the config file on disk is invalid and the last valid policy remains in effect.";
        Polls Counter "gpuwarden_polls_total" [group] NON_NEGATIVE "Reads of a reading group, over all GPUs.";
        PollSeconds Counter "gpuwarden_poll_seconds_total" [group] NON_NEGATIVE "Wall time spent on a reading group, over all GPUs.";
        PollErrors Counter "gpuwarden_poll_errors_total" [group] NON_NEGATIVE "Failed driver calls in a reading group. An unsupported call is not a failure.";
        OutOfRangeReadings Counter "gpuwarden_impossible_readings_total" [metric] NON_NEGATIVE "Readings that were dropped because they are out of range for this GPU. A metric's series appears with its first dropped reading.";
        LogDropped Counter "gpuwarden_log_lines_dropped_total" [] NON_NEGATIVE "Log lines that were dropped because standard error was not being read.";
        NodeConditionUp Gauge "gpuwarden_node_condition_up" [] FLAG "1 if the last update of the Node's GpuUnhealthy condition succeeded. Absent if the service does not maintain the condition.";
        KubeletUp Gauge "gpuwarden_kubelet_up" [] FLAG "1 if the last pod-resources request to the kubelet succeeded. Absent if no kubelet has been detected.";
        OtlpUp Gauge "gpuwarden_otlp_up" [] FLAG "1 if the last OTLP push succeeded. Absent while OTLP is off.";
        PodWatchUp Gauge "gpuwarden_pod_watch_up" [] FLAG "1 while the pods of this node are being watched on the API server. Absent if no setting needs them.";
        UnmatchedDevices Gauge "gpuwarden_kubelet_unmatched_devices" [] NON_NEGATIVE "GPU device IDs in the kubelet's response that match no GPU on this node.";
        ProcessCpu Counter "process_cpu_seconds_total" [] NON_NEGATIVE "CPU time of this process, including time spent in the driver.";
        ProcessResident Gauge "process_resident_memory_bytes" [] BYTES "Resident memory of this process.";
        ProcessFds Gauge "process_open_fds" [] NON_NEGATIVE "Open file descriptors of this process.";
        ProcessStart Gauge "process_start_time_seconds" [] NON_NEGATIVE "Start time of this process.";
    }
}
