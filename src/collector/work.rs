//! Derives one GPU's stalled time and tensor work from its profiling counters. They yield
//! `gpu_stalled_seconds_total` and `gpu_tensor_peak_seconds_total`.

use gpuwarden_device::readings::{Reading, ReadingMap, Unit, UnitActivity, sum_readings};

use crate::{
    accounting::{WorkTotals, compute_counter_delta},
    snapshot::BusyTotals,
};

/// A stalled kernel leaves no gap. Each threshold here is tested against `tests/data/gpu-loads.csv`.
const MIN_STALLED_GRAPHICS_RATIO: f64 = 0.995;
/// About 200 MB/s on an H100.
const MAX_STALLED_DRAM_RATIO: f64 = 0.000_05;
/// A polling loop uses the integer pipe, for up to 9% of the time in which its SM is active. Light
/// integer work uses it for 13% or more.
const MAX_STALLED_INTEGER_SHARE: f64 = 0.11;
/// The same share, for each of `FLOAT_UNITS`.
const MAX_STALLED_FLOAT_SHARE: f64 = 0.001;
const FLOAT_UNITS: [Unit; 4] = [Unit::Tensor, Unit::Fp64, Unit::Fp32, Unit::Fp16];
/// A loop that polls the host's or a peer's memory reads about 35 MB/s for each of up to 64 blocks.
const MAX_STALLED_LINK_BYTES_PER_SECOND: f64 = 2.5e9;

/// Whether a kernel ran throughout the window with no memory, arithmetic or transfer activity. `None`
/// if the GPU lacks one of the counters. A pipe or a link that a GPU does not have counts as idle.
fn is_stalled(activity: &UnitActivity) -> Option<bool> {
    let ratios = &activity.ratios;
    let sm_ratio = ratios[Unit::Sm]?;
    let links = [&activity.pcie_bytes_per_second, &activity.nvlink_bytes_per_second];
    let conditions = [
        ratios[Unit::Graphics]? >= MIN_STALLED_GRAPHICS_RATIO,
        ratios[Unit::Dram]? < MAX_STALLED_DRAM_RATIO,
        ratios[Unit::Integer]? < sm_ratio * MAX_STALLED_INTEGER_SHARE,
        FLOAT_UNITS.iter().all(|unit| ratios[*unit] < Some(sm_ratio * MAX_STALLED_FLOAT_SHARE)),
        sum_readings(links.into_iter().flat_map(ReadingMap::values))
            < Some(MAX_STALLED_LINK_BYTES_PER_SECOND),
    ];
    Some(!conditions.contains(&false))
}

#[derive(Default)]
pub(crate) struct WorkCounter {
    totals: WorkTotals,
    last_tensor_seconds: Reading,
    last_busy_totals: BusyTotals,
}

impl WorkCounter {
    pub(crate) fn get_totals(&self) -> WorkTotals {
        self.totals
    }

    /// Adds the profiling window that ends with `activity`. `busy_totals` must include that window.
    pub(crate) fn add_window(
        &mut self,
        activity: &UnitActivity,
        busy_totals: BusyTotals,
        max_sm_hertz: Reading,
    ) {
        // The stalled time is a part of the busy time, so it is taken from the same counter.
        let busy_seconds = (busy_totals.seconds - self.last_busy_totals.seconds).max(0.0);
        let busy_cycles = busy_totals.cycles - self.last_busy_totals.cycles;
        self.last_busy_totals = busy_totals;
        let is_stalled = is_stalled(activity);
        self.totals.is_stalled = is_stalled == Some(true);
        if let Some(is_stalled) = is_stalled {
            *self.totals.stalled_seconds.get_or_insert(0.0) +=
                if is_stalled { busy_seconds } else { 0.0 };
        }
        let total_seconds = activity.seconds[Unit::Tensor];
        let tensor_seconds = compute_counter_delta(self.last_tensor_seconds, total_seconds);
        self.last_tensor_seconds = total_seconds.or(self.last_tensor_seconds);
        if let Some((tensor_seconds, max_hertz)) = tensor_seconds.zip(max_sm_hertz) {
            let clock_ratio =
                if busy_seconds > 0.0 { busy_cycles / busy_seconds / max_hertz } else { 0.0 };
            *self.totals.tensor_peak_seconds.get_or_insert(0.0) += tensor_seconds * clock_ratio;
        }
    }

    /// Restarts the totals from zero, along with the counters from which they are derived.
    pub(crate) fn restart_totals(&mut self) {
        let WorkTotals { stalled_seconds, tensor_peak_seconds, .. } = &mut self.totals;
        for total in [stalled_seconds, tensor_peak_seconds, &mut self.last_tensor_seconds] {
            *total = total.and(Some(0.0));
        }
        self.last_busy_totals = BusyTotals::default();
    }
}
