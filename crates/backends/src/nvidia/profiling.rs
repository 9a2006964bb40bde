//! GPM, the profiling counters of Hopper and later GPUs: activity averaged between two samples.
//!
//! For a GPU they yield `gpu_activity_ratio`, `gpu_activity_seconds_total`, `gpu_sm_occupancy_ratio`,
//! the PCIe and NVLink throughput, and the busy time. For a GPU instance they yield the `gpu_mig_`
//! equivalents.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use gpuwarden_device::{
    MigDevice,
    readings::{BusyTime, Direction, ProfilingReadings, Reading, ReadingMap, Unit, UnitActivity},
};

use super::{calls::NvmlCaller, raw::GpmSample};

/// NVML needs its two samples to be more than 100 ms apart.
const MIN_WINDOW: Duration = Duration::from_millis(101);

/// The IDs of the GPM metrics that are percentages.
const UNIT_IDS: [(u32, Unit); 11] = [
    (1, Unit::Graphics),
    (2, Unit::Sm),
    (4, Unit::Integer),
    (5, Unit::Tensor),
    (6, Unit::TensorDfma),
    (7, Unit::TensorHmma),
    (9, Unit::TensorImma),
    (10, Unit::Dram),
    (11, Unit::Fp64),
    (12, Unit::Fp32),
    (13, Unit::Fp16),
];
const OCCUPANCY_ID: u32 = 3;
/// The IDs of the GPM metrics that are in MiB/s.
const PCIE_IDS: [(u32, Direction); 2] = [(20, Direction::Tx), (21, Direction::Rx)];
const NVLINK_IDS: [(u32, Direction); 2] = [(61, Direction::Tx), (60, Direction::Rx)];
const BYTES_PER_MIB: f64 = 1_048_576.0;
/// A ratio above this is invalid. One between 1 and this is a sampling artefact, and counts as 1.
const MAX_VALID_RATIO: f64 = 2.0;

/// The interval since the latest sample of one GPU or GPU instance.
struct SamplingWindow {
    first_sample: GpmSample,
    start_time: Instant,
    /// The result of the previous window, which is returned until this one is `MIN_WINDOW` long.
    previous_result: Option<UnitActivity>,
    /// Each unit's activity, integrated over all previous windows.
    total_seconds: ReadingMap<Unit>,
}

#[derive(Default)]
pub(crate) struct Profiler {
    pub(crate) is_supported: bool,
    /// By GPU instance ID. `None` is the whole GPU.
    windows: BTreeMap<Option<u32>, SamplingWindow>,
}

pub(crate) fn is_supported(caller: &mut NvmlCaller) -> bool {
    caller.query_value(|gpu| gpu.as_device().gpm_support()) == Some(true)
}

impl Profiler {
    /// Opens the first window immediately, so that it overlaps with reading the properties.
    pub(crate) fn start_sampling(caller: &mut NvmlCaller) -> Self {
        let mut profiler = Self { is_supported: is_supported(caller), ..Self::default() };
        if profiler.is_supported {
            profiler.read_counters(caller, &[], &mut ProfilingReadings::default());
        }
        profiler
    }

    /// Returns the time until the first result for the whole GPU is available.
    pub(crate) fn get_remaining_warmup(&self) -> Duration {
        let first_window =
            self.windows.get(&None).filter(|window| window.previous_result.is_none());
        first_window.map_or_default(|window| MIN_WINDOW.saturating_sub(window.start_time.elapsed()))
    }

    pub(crate) fn restart_counters(&mut self) {
        for window in self.windows.values_mut() {
            window.total_seconds.clear();
            let previous_seconds =
                window.previous_result.iter_mut().flat_map(|result| result.seconds.values_mut());
            previous_seconds.flatten().for_each(|seconds| *seconds = 0.0);
        }
    }

    /// Discards the windows of the instances that no longer exist, or whose ID has been reused.
    pub(crate) fn retain_instances(&mut self, should_keep: impl Fn(u32) -> bool) {
        self.windows.retain(|instance, _| instance.is_none_or(&should_keep));
    }

    /// Reads the whole GPU and each of `instances`.
    pub(crate) fn read_counters(
        &mut self,
        caller: &mut NvmlCaller,
        instances: &[MigDevice],
        out: &mut ProfilingReadings,
    ) {
        (out.gpu, out.busy_time) = self.advance_window(caller, None);
        for id in instances.iter().map(|instance| instance.id).collect::<BTreeSet<_>>() {
            out.instances.insert(id, self.advance_window(caller, Some(id)).0);
        }
    }

    /// Closes the current window and opens the next. The busy time is that of the closed window.
    fn advance_window(
        &mut self,
        caller: &mut NvmlCaller,
        instance_id: Option<u32>,
    ) -> (UnitActivity, Option<BusyTime>) {
        let window = self.windows.get(&instance_id);
        if let Some(window) = window.filter(|window| window.start_time.elapsed() < MIN_WINDOW) {
            return (window.previous_result.clone().unwrap_or_default(), None);
        }
        let call_site = instance_id.map_or(0, |id| id + 1);
        // After a failure the window stays open, so that its time is not lost.
        let Some(sample) =
            caller.query_with_argument(call_site, |gpu| GpmSample::take_sample(gpu, instance_id))
        else {
            return Default::default();
        };
        let mut next_window = SamplingWindow {
            first_sample: sample,
            start_time: Instant::now(),
            previous_result: None,
            total_seconds: window.map_or_default(|window| window.total_seconds),
        };
        let mut busy_time = None;
        if let Some(window) = window {
            let ids = UNIT_IDS.map(|(id, _)| id).into_iter().chain([OCCUPANCY_ID]);
            let ids = ids.chain(PCIE_IDS.into_iter().chain(NVLINK_IDS).map(|(id, _)| id));
            let values = caller.query_with_argument(call_site, |_| {
                next_window.first_sample.compute_metrics_since(&window.first_sample, ids)
            });
            let mut activity = convert_values(values.unwrap_or_default());
            let covered_seconds = (next_window.start_time - window.start_time).as_secs_f64();
            let active_seconds = activity.ratios.map(|_, ratio| {
                let ratio = ratio.filter(|ratio| (0.0..=MAX_VALID_RATIO).contains(ratio))?;
                Some(covered_seconds * ratio.min(1.0))
            });
            for (unit, total) in &mut next_window.total_seconds {
                if let Some(seconds) = active_seconds[unit] {
                    *total.get_or_insert(0.0) += seconds;
                }
                activity.seconds[unit] = total.map(|seconds| (seconds * 1e3).floor() / 1e3);
            }
            busy_time = active_seconds[Unit::Graphics]
                .map(|busy_seconds| BusyTime { covered_seconds, busy_seconds });
            next_window.previous_result = Some(activity);
        }
        let activity = next_window.previous_result.clone().unwrap_or_default();
        self.windows.insert(instance_id, next_window);
        (activity, busy_time)
    }
}

/// `values` are in the order of the IDs that `advance_window` requests.
fn convert_values(values: Vec<Reading>) -> UnitActivity {
    let mut values = values.into_iter();
    let mut take_value = || values.next().flatten();
    let mut activity = UnitActivity::default();
    for (_, unit) in UNIT_IDS {
        activity.ratios[unit] = take_value().map(|percent| percent / 100.0);
    }
    activity.sm_occupancy = take_value().map(|percent| percent / 100.0);
    for (ids, rates) in [
        (PCIE_IDS, &mut activity.pcie_bytes_per_second),
        (NVLINK_IDS, &mut activity.nvlink_bytes_per_second),
    ] {
        for (_, direction) in ids {
            rates[direction] = take_value().map(|mebibytes| (mebibytes * BYTES_PER_MIB).floor());
        }
    }
    activity
}
