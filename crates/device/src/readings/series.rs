//! The metric and labels of each reading. One traversal serves both validation and exposition.

use std::collections::BTreeSet;

use enum_map::Enum;

use super::*;
use crate::{DeviceLimits, Label, Metric, Samples, SettingKind};

impl Readings {
    /// Discards the values that are outside their metric's valid range or that exceed `limits`.
    /// Returns the metric of each discarded value.
    pub fn discard_out_of_range_values(&mut self, limits: &DeviceLimits) -> Vec<Metric> {
        let total_memory_bytes = self.fast.memory.total_bytes;
        let mut discarded = Vec::new();
        let memory_clock = &mut self.fast.clock_hertz[ClockDomain::Memory];
        let memory_clock_limit = limits.get_max_valid_value(SettingKind::Memory);
        if memory_clock
            .take_if(|hertz| memory_clock_limit.is_some_and(|max| *hertz > max))
            .is_some()
        {
            discarded.push(Metric::ClockCurrent);
        }
        // The other domains share the SM clock's limit, which the memory clock may exceed.
        let memory_clock = memory_clock.take();
        self.visit_readings(&mut ReadingVisitor(&mut |metric, _, reading| {
            let limit = match metric {
                Metric::ClockCurrent | Metric::DieClock => {
                    limits.get_max_valid_value(SettingKind::Sm)
                }
                Metric::Power | Metric::PowerInstant | Metric::PowerPeak | Metric::PowerLimit => {
                    limits.get_max_valid_value(SettingKind::PowerLimit)
                }
                Metric::MemoryUsed | Metric::MemoryFree | Metric::MemoryReserved => {
                    total_memory_bytes
                }
                _ => None,
            };
            let is_out_of_range = |value: &mut f64| {
                !metric.get_declaration().valid_range.contains(value)
                    || limit.is_some_and(|limit| *value > limit)
            };
            discarded.extend(reading.take_if(is_out_of_range).map(|_| metric));
        }));
        self.fast.clock_hertz[ClockDomain::Memory] = memory_clock;
        discarded
    }

    /// Appends a sample for each value that is present.
    pub fn append_samples(&self, output: &mut Samples) {
        self.clone().visit_readings(&mut ReadingVisitor(&mut |metric, labels, reading| {
            output.push_sample(metric, labels.iter().cloned().collect(), *reading);
        }));
    }

    fn visit_readings(&mut self, visitor: &mut ReadingVisitor) {
        self.properties.visit_readings(visitor);
        self.fast.visit_readings(visitor);
        self.modes.visit_readings(visitor);
        visitor.visit_reading(Metric::PowerPeak, &mut self.peak_power_watts);
        visitor.visit_reading(Metric::Energy, &mut self.energy.joules);
        visitor.visit_reading(Metric::ModulePower, &mut self.energy.module_power_watts);
        visitor.visit_reading(Metric::ModulePowerLimit, &mut self.energy.module_limit_watts);
        visitor.visit_map(Metric::ClockEventSeconds, &mut self.throttled_seconds);
        visitor.visit_reading(Metric::TemperatureMargin, &mut self.thermal_margin.celsius);
        visitor.visit_reading(Metric::PcieGeneration, &mut self.pcie.generation);
        visitor.visit_reading(Metric::PcieWidth, &mut self.pcie.width);
        visitor.visit_map(Metric::PcieErrors, &mut self.pcie.errors);
        self.memory.visit_readings(visitor);
        self.links.visit_readings(visitor);
        self.profiling.visit_readings(visitor);
        visitor.visit_map(Metric::NvlinkBytes, &mut self.traffic.nvlink_bytes);
        visitor.visit_map(Metric::NvlinkDataRate, &mut self.traffic.nvlink_bytes_per_second);
        visitor.visit_map(Metric::NvlinkThroughput, &mut self.traffic.nvlink_throughput);
        visitor.visit_map(Metric::XgmiBytes, &mut self.traffic.xgmi_bytes);
        for (index, fan) in self.fans.iter_mut().enumerate() {
            visitor.visit_labeled_reading(
                Metric::FanSpeed,
                [index.to_string()],
                &mut fan.speed_ratio,
            );
            visitor.visit_labeled_reading(Metric::FanRpm, [index.to_string()], &mut fan.rpm);
        }
        visitor.visit_reading(Metric::Processes, &mut self.process_count);
        let mut visited_ids = BTreeSet::new();
        for (MigDevice { id, uuid, profile, .. }, memory) in &mut self.mig_devices {
            visitor.visit_info(Metric::MigInfo, [id.to_string(), uuid.clone(), profile.clone()]);
            // MIG devices that share a GPU instance share its memory.
            if visited_ids.insert(*id) {
                for (metric, bytes) in [
                    (Metric::MigMemoryTotal, &mut memory.total_bytes),
                    (Metric::MigMemoryUsed, &mut memory.used_bytes),
                    (Metric::MigMemoryFree, &mut memory.free_bytes),
                ] {
                    visitor.visit_labeled_reading(metric, [id.to_string()], bytes);
                }
            }
        }
    }
}

/// Passes each reading that is present to a callback, with its metric and label values.
struct ReadingVisitor<'a>(&'a mut dyn FnMut(Metric, &[Label], &mut Reading));

impl ReadingVisitor<'_> {
    fn visit_reading(&mut self, metric: Metric, reading: &mut Reading) {
        self.visit_labeled_reading::<Label, 0>(metric, [], reading);
    }

    fn visit_labeled_reading<L: Into<Label>, const N: usize>(
        &mut self,
        metric: Metric,
        labels: [L; N],
        reading: &mut Reading,
    ) {
        if reading.is_some() {
            self.0(metric, &labels.map(Into::into), reading);
        }
    }

    fn visit_map<K: Enum + Into<&'static str>>(&mut self, metric: Metric, map: &mut ReadingMap<K>) {
        for (key, reading) in map {
            self.visit_labeled_reading(metric, [key.into()], reading);
        }
    }

    fn visit_list(&mut self, metric: Metric, list: &mut [Reading]) {
        for (index, reading) in list.iter_mut().enumerate() {
            self.visit_labeled_reading(metric, [index.to_string()], reading);
        }
    }

    /// An `_info` series is omitted if all of its labels are empty.
    fn visit_info<const N: usize>(&mut self, metric: Metric, labels: [String; N]) {
        let has_content = labels.iter().any(|label| !label.is_empty());
        self.visit_labeled_reading(metric, labels, &mut has_content.then_some(1.0));
    }
}

/// `names` are the label values for true and for false.
fn format_flag(flag: Option<bool>, names: [&str; 2]) -> String {
    flag.map_or_default(|is_set| names[usize::from(!is_set)].into())
}

impl DeviceProperties {
    fn visit_readings(&mut self, visitor: &mut ReadingVisitor) {
        if let Some(target) = &self.code_target {
            visitor.visit_info(Metric::TargetInfo, target.to_labels());
        }
        visitor.visit_reading(Metric::Cores, &mut self.core_count);
        visitor.visit_reading(Metric::MemoryBusWidth, &mut self.memory_bus_bytes);
        visitor.visit_reading(Metric::PcieMaxGeneration, &mut self.max_pcie_generation);
        visitor.visit_reading(Metric::PcieMaxWidth, &mut self.max_pcie_width);
        visitor
            .visit_reading(Metric::ClockRestricted, &mut self.are_clocks_restricted.map(f64::from));
        visitor.visit_map(Metric::ClockMax, &mut self.max_clock_hertz);
        for (sensor, thresholds) in &mut self.threshold_celsius {
            for (threshold, celsius) in thresholds {
                let labels: [&str; 2] = [sensor.into(), threshold.into()];
                visitor.visit_labeled_reading(Metric::TemperatureThreshold, labels, celsius);
            }
        }
    }
}

impl CodeTarget {
    fn to_labels(&self) -> [String; 6] {
        match self {
            Self::Cuda { major, minor } => {
                let mut labels: [String; 6] = Default::default();
                labels[0] = format!("sm_{major}{minor}");
                labels[1] = format!("{major}.{minor}");
                labels
            }
            Self::Amd { processor, xnack, assumed_sramecc, reported_sramecc } => {
                let suffix = if *xnack == Some(true) { "_xnack" } else { "" };
                let [xnack, assumed, reported] = [xnack, assumed_sramecc, reported_sramecc]
                    .map(|flag| format_flag(*flag, ["true", "false"]));
                let database_id = format!("{processor}{suffix}");
                [processor.clone(), String::new(), database_id, xnack, assumed, reported]
            }
        }
    }
}

impl FastReadings {
    fn visit_readings(&mut self, visitor: &mut ReadingVisitor) {
        visitor.visit_map(Metric::ClockCurrent, &mut self.clock_hertz);
        visitor.visit_list(Metric::DieClock, &mut self.die_clock_hertz);
        for (reason, name) in self.known_reasons.iter_names() {
            let flag = f64::from(self.active_reasons.contains(reason));
            visitor.visit_labeled_reading(Metric::ClockEventActive, [name], &mut Some(flag));
        }
        visitor.visit_map(Metric::ClockEventSeconds, &mut self.throttled_seconds);
        visitor.visit_map(Metric::ClockBelowSeconds, &mut self.seconds_below_clock);
        visitor.visit_reading(Metric::Utilization, &mut self.utilization);
        visitor.visit_reading(Metric::MemoryUtilization, &mut self.memory_utilization);
        visitor.visit_map(Metric::EngineUtilization, &mut self.engine_utilization);
        visitor.visit_reading(Metric::MemoryTotal, &mut self.memory.total_bytes);
        visitor.visit_reading(Metric::MemoryUsed, &mut self.memory.used_bytes);
        visitor.visit_reading(Metric::MemoryFree, &mut self.memory.free_bytes);
        visitor.visit_reading(Metric::MemoryReserved, &mut self.reserved_memory_bytes);
        visitor.visit_reading(Metric::Power, &mut self.power_watts);
        visitor.visit_reading(Metric::PowerInstant, &mut self.instant_power_watts);
        visitor.visit_reading(Metric::PowerLimit, &mut self.enforced_limit_watts);
        visitor.visit_map(Metric::Temperature, &mut self.temperature_celsius);
        visitor.visit_reading(Metric::PerformanceState, &mut self.performance_state);
    }
}

impl DeviceModes {
    fn visit_readings(&self, visitor: &mut ReadingVisitor) {
        let [persistence, ecc, mig] =
            [self.is_persistent, self.is_ecc_enabled, self.is_mig_enabled]
                .map(|flag| format_flag(flag, ["enabled", "disabled"]));
        visitor.visit_info(Metric::ModeInfo, [persistence, self.compute_mode.clone(), ecc, mig]);
        visitor.visit_reading(Metric::VgpuLicensed, &mut self.is_vgpu_licensed.map(f64::from));
        let partitions = [self.compute_partition.clone(), self.memory_partition.clone()];
        visitor.visit_info(Metric::PartitionInfo, partitions);
        visitor.visit_info(Metric::PerformanceLevelInfo, [self.performance_level.clone()]);
    }
}

impl MemoryHealth {
    fn visit_readings(&mut self, visitor: &mut ReadingVisitor) {
        visitor.visit_reading(Metric::Bar1Total, &mut self.bar1_total_bytes);
        visitor.visit_reading(Metric::Bar1Used, &mut self.bar1_used_bytes);
        visitor.visit_reading(Metric::GttTotal, &mut self.gtt_total_bytes);
        visitor.visit_reading(Metric::GttUsed, &mut self.gtt_used_bytes);
        visitor.visit_map(Metric::EccErrors, &mut self.ecc_errors);
        visitor.visit_map(Metric::EccLifetimeErrors, &mut self.lifetime_ecc_errors);
        for (location, errors) in &mut self.ecc_errors_by_location {
            for (severity, count) in errors {
                let labels = [<&str>::from(severity).to_owned(), location.clone()];
                visitor.visit_labeled_reading(Metric::EccLocationErrors, labels, count);
            }
        }
        visitor.visit_map(Metric::RemappedRows, &mut self.remapped_rows);
        visitor.visit_reading(Metric::RemapPending, &mut self.remap_pending_flag);
        visitor.visit_reading(Metric::RemapFailed, &mut self.remap_failed_flag);
        visitor.visit_map(Metric::RemapBanks, &mut self.bank_counts);
        visitor.visit_map(Metric::RetiredPages, &mut self.retired_pages);
        visitor.visit_reading(Metric::RetirePending, &mut self.retirement_pending_flag);
        visitor.visit_map(Metric::RepairPending, &mut self.repair_pending_flags);
        visitor.visit_map(Metric::BadPages, &mut self.bad_pages);
        visitor.visit_map(Metric::RasEvents, &mut self.ras_events);
        if let Some(action) = self.recovery_action {
            visitor.visit_info(Metric::RecoveryAction, [<&str>::from(action).into()]);
        }
    }
}

impl LinkStatus {
    fn visit_readings(&mut self, visitor: &mut ReadingVisitor) {
        let states = self.nvlink_states.iter().map(|is_up| is_up.map(f64::from));
        visitor.visit_list(Metric::NvlinkUp, &mut states.collect::<Vec<_>>());
        visitor.visit_map(Metric::NvlinkErrors, &mut self.nvlink_errors);
        visitor.visit_list(Metric::XgmiUp, &mut self.xgmi_states);
        let Some(FabricStatus { state, problems }) = &self.fabric else { return };
        let pad_labels = |state: String| [state, String::new(), String::new(), String::new()];
        let labels = match state {
            FabricState::NotStarted => pad_labels("not_started".into()),
            FabricState::InProgress => pad_labels("in_progress".into()),
            FabricState::Unknown(code) => pad_labels(format!("unknown_{code}")),
            FabricState::Completed { has_succeeded, cluster_uuid, clique_id } => {
                let status = format_flag(Some(*has_succeeded), ["ok", "failed"]);
                ["completed".into(), status, cluster_uuid.clone(), clique_id.to_string()]
            }
        };
        visitor.visit_info(Metric::FabricInfo, labels);
        visitor.visit_map(Metric::FabricProblem, &mut problems.map(|_, flag| flag.map(f64::from)));
    }
}

impl ProfilingReadings {
    fn visit_readings(&mut self, visitor: &mut ReadingVisitor) {
        visitor.visit_map(Metric::Activity, &mut self.gpu.ratios);
        visitor.visit_map(Metric::ActivitySeconds, &mut self.gpu.seconds);
        visitor.visit_reading(Metric::SmOccupancy, &mut self.gpu.sm_occupancy);
        visitor.visit_map(Metric::PcieThroughput, &mut self.gpu.pcie_bytes_per_second);
        visitor.visit_map(Metric::NvlinkThroughput, &mut self.gpu.nvlink_bytes_per_second);
        for (id, activity) in &mut self.instances {
            for (unit, ratio) in &mut activity.ratios {
                let labels = [id.to_string(), <&str>::from(unit).into()];
                visitor.visit_labeled_reading(Metric::MigActivity, labels, ratio);
            }
            let busy_seconds = &mut activity.seconds[Unit::Graphics];
            visitor.visit_labeled_reading(Metric::MigBusySeconds, [id.to_string()], busy_seconds);
            let occupancy = &mut activity.sm_occupancy;
            visitor.visit_labeled_reading(Metric::MigSmOccupancy, [id.to_string()], occupancy);
        }
    }
}
