//! Chooses the clocks to measure, and the one to recommend. Has no side effects.
//!
//! The energy of a fixed amount of work has one minimum over the clock, and the time only rises as
//! the clock falls. So a coarse descent brackets the best clock, and a fine search narrows the bracket.

use serde::Serialize;

/// The distance between coarse clocks, as a fraction of the highest clock.
const COARSE_STEP_RATIO: f64 = 0.18;
/// How much more a gap counts if the limit on the slowdown lies in it. The energy is steepest there.
const LIMIT_GAP_WEIGHT: f64 = 6.0;
/// A smaller saving is within the noise, however close the repeated runs are.
const MIN_NOISE_RATIO: f64 = 0.01;
/// The saving must exceed this multiple of the largest difference between repeated runs.
const NOISE_FACTOR: f64 = 2.0;

/// One run of the command, after the warm-up.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Measurement {
    /// The ceiling, or `None` for a baseline run.
    pub(super) sm_mhz: Option<u32>,
    pub(super) seconds: f64,
    pub(super) joules: f64,
    #[serde(rename = "held")]
    pub(super) is_clock_stable: bool,
}

/// The mean of one clock's runs, relative to the baseline.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct ClockResult {
    pub(super) sm_mhz: u32,
    pub(super) slowdown: f64,
    pub(super) saving: f64,
    #[serde(rename = "held")]
    pub(super) is_clock_stable: bool,
}

pub(super) struct ClockSearch {
    /// The supported clocks below the baseline's, in ascending order.
    candidates: Vec<u32>,
    /// The mean clock of the first baseline run.
    baseline_mhz: f64,
    max_slowdown: f64,
    /// In the order of the runs. The first is a baseline, and so is the last of a complete search.
    pub(super) measurements: Vec<Measurement>,
}

impl ClockSearch {
    pub(super) fn new(
        clocks: &[u32],
        baseline: Measurement,
        baseline_mhz: f64,
        max_slowdown: f64,
    ) -> Self {
        let mut candidates = Vec::from(clocks);
        candidates.retain(|mhz| f64::from(*mhz) < baseline_mhz);
        candidates.sort();
        Self { candidates, baseline_mhz, max_slowdown, measurements: vec![baseline] }
    }

    /// Returns the slowdown and the saving of the run at `index`. The baseline is interpolated between
    /// its two runs, which cancels a steady drift such as that of a warming GPU.
    fn compare_run(&self, index: usize) -> (f64, f64) {
        let first = self.measurements[0];
        let last = self.measurements.last().filter(|last| last.sm_mhz.is_none()).unwrap_or(&first);
        let position = index as f64 / (self.measurements.len() - 1) as f64;
        let interpolate = |start: f64, end: f64| start + (end - start) * position;
        let run = self.measurements[index];
        (
            run.seconds / interpolate(first.seconds, last.seconds) - 1.0,
            1.0 - run.joules / interpolate(first.joules, last.joules),
        )
    }

    fn list_run_indices(&self, sm_mhz: Option<u32>) -> Vec<usize> {
        (0..self.measurements.len())
            .filter(|index| self.measurements[*index].sm_mhz == sm_mhz)
            .collect()
    }

    /// Returns the result of each measured clock, in ascending order.
    pub(super) fn list_results(&self) -> Vec<ClockResult> {
        let summarize_clock = |sm_mhz: &u32| {
            let indices = self.list_run_indices(Some(*sm_mhz));
            let compute_mean = |select: fn((f64, f64)) -> f64| {
                indices.iter().map(|index| select(self.compare_run(*index))).sum::<f64>()
                    / indices.len() as f64
            };
            (!indices.is_empty()).then(|| ClockResult {
                sm_mhz: *sm_mhz,
                slowdown: compute_mean(|(slowdown, _)| slowdown),
                saving: compute_mean(|(_, saving)| saving),
                is_clock_stable: indices
                    .iter()
                    .all(|index| self.measurements[*index].is_clock_stable),
            })
        };
        self.candidates.iter().filter_map(summarize_clock).collect()
    }

    pub(super) fn is_too_slow(&self, result: &ClockResult) -> bool {
        result.slowdown > self.max_slowdown
    }

    fn find_best_result(&self, results: &[ClockResult]) -> Option<ClockResult> {
        let eligible =
            results.iter().filter(|result| result.is_clock_stable && !self.is_too_slow(result));
        eligible.max_by(|left, right| left.saving.total_cmp(&right.saving)).copied()
    }

    /// Returns the candidate nearest to `target_mhz` that lies strictly between the two bounds.
    fn find_candidate(&self, target_mhz: f64, lower_mhz: f64, upper_mhz: f64) -> Option<u32> {
        let inner = self
            .candidates
            .iter()
            .filter(|mhz| lower_mhz < f64::from(**mhz) && f64::from(**mhz) < upper_mhz);
        inner.min_by_key(|mhz| mhz.abs_diff(target_mhz as u32)).copied()
    }

    /// Returns the next clock to measure, or `None` if the search is complete.
    pub(super) fn choose_next_clock(&self) -> Option<u32> {
        let baseline = ClockResult {
            sm_mhz: self.baseline_mhz.ceil() as u32,
            slowdown: 0.0,
            saving: 0.0,
            is_clock_stable: true,
        };
        let mut results = self.list_results();
        results.push(baseline);
        // A clock that did not hold was too high, so the search continues below it.
        let first_unstable =
            results.iter().find(|result| !result.is_clock_stable && !self.is_too_slow(result));
        let max_mhz = first_unstable.map_or(u32::MAX, |result| result.sm_mhz);
        results.retain(|result| result.sm_mhz <= max_mhz);
        let best = self.find_best_result(&results).unwrap_or(*results.last()?);
        let best_mhz = f64::from(best.sm_mhz);

        let upper = results.iter().find(|result| result.sm_mhz > best.sm_mhz);
        let upper_mhz = upper.map_or(best_mhz, |result| result.sm_mhz.into());
        let higher_clock = self.find_candidate(best_mhz.midpoint(upper_mhz), best_mhz, upper_mhz);
        let Some(lower) = results.iter().rfind(|result| result.sm_mhz < best.sm_mhz) else {
            let coarse_mhz = best_mhz - self.baseline_mhz * COARSE_STEP_RATIO;
            let lower_clock = self.find_candidate(coarse_mhz, 0.0, best_mhz);
            return lower_clock.or(higher_clock).or(self.get_clock_to_repeat(best));
        };
        let lower_mhz = f64::from(lower.sm_mhz);
        let (weight, fraction) = if self.is_too_slow(lower) {
            // Interpolate where the slowdown reaches its limit, but always shrink the gap.
            let fraction = (self.max_slowdown - best.slowdown) / (lower.slowdown - best.slowdown);
            (LIMIT_GAP_WEIGHT, fraction.clamp(0.25, 0.75))
        } else {
            (1.0, 0.5)
        };
        let lower_clock =
            self.find_candidate(best_mhz - (best_mhz - lower_mhz) * fraction, lower_mhz, best_mhz);
        let is_lower_first = (best_mhz - lower_mhz) * weight >= upper_mhz - best_mhz;
        (if is_lower_first { lower_clock.or(higher_clock) } else { higher_clock.or(lower_clock) })
            .or(self.get_clock_to_repeat(best))
    }

    /// Returns the clock of `result` if it has been measured exactly once.
    fn get_clock_to_repeat(&self, result: ClockResult) -> Option<u32> {
        (self.list_run_indices(Some(result.sm_mhz)).len() == 1).then_some(result.sm_mhz)
    }

    /// Returns the smallest saving that the runs can show, from those that had the same clock.
    pub(super) fn estimate_noise(&self) -> f64 {
        let mut max_difference = 0.0_f64;
        for run in &self.measurements {
            let first = self.measurements[self.list_run_indices(run.sm_mhz)[0]];
            max_difference = max_difference.max((run.joules / first.joules - 1.0).abs());
        }
        (max_difference * NOISE_FACTOR).max(MIN_NOISE_RATIO)
    }

    /// Returns the clock to recommend, or the reason that there is none.
    pub(super) fn recommend_clock(&self) -> Result<ClockResult, &'static str> {
        let results = self.list_results();
        match self.find_best_result(&results) {
            Some(best) if best.saving > self.estimate_noise() => Ok(best),
            Some(_) => Err("the saving is within the noise"),
            None if results.is_empty() => Err("the GPU has no clock below the baseline's"),
            None if results.iter().all(|result| self.is_too_slow(result)) => {
                Err("every lower clock exceeds --max-slowdown")
            }
            None => Err("no clock within --max-slowdown held"),
        }
    }
}

#[cfg(test)]
mod tests;
