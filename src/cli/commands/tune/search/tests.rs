//! Runs the search on workloads whose optimum is known. Their time is a roofline: the compute time
//! scales with the clock, and the memory time does not. Their dynamic power scales with the clock and
//! the square of a voltage that is linear in it above a floor.

use super::*;

const MAX_MHZ: u32 = 1980;
/// The default of `--max-runs`, less the warm-up and the two baseline runs.
const SEARCH_RUN_COUNT: usize = 9;

#[derive(Clone, Copy, Debug, Default)]
struct Workload {
    /// At the highest clock. The longer of these two is the overlapped time.
    compute_seconds: f64,
    memory_seconds: f64,
    /// Compute time that no memory access overlaps.
    serial_seconds: f64,
    /// The bound of a uniform relative error in each time and energy.
    noise: f64,
    /// The relative rise in power that the GPU approaches as it warms.
    warming: f64,
    /// The clock does not hold above this.
    max_held_mhz: Option<u32>,
}

impl Workload {
    fn compute_seconds_and_joules(&self, mhz: u32) -> (f64, f64) {
        let ratio = f64::from(mhz) / f64::from(MAX_MHZ);
        let seconds =
            (self.compute_seconds / ratio).max(self.memory_seconds) + self.serial_seconds / ratio;
        let voltage = (0.35 + 0.65 * ratio).max(0.7);
        (seconds, seconds * (150.0 + 450.0 * ratio * voltage * voltage))
    }

    fn run_search(&self, max_slowdown: f64, seed: u64) -> ClockSearch {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut measure = |sm_mhz: Option<u32>, run_index: usize| {
            let (seconds, joules) = self.compute_seconds_and_joules(sm_mhz.unwrap_or(MAX_MHZ));
            let mut add_noise = |value: f64| value * (1.0 + self.noise * (rng.f64() * 2.0 - 1.0));
            let warmth = 1.0 + self.warming * (1.0 - (-(run_index as f64) / 4.0).exp());
            let is_clock_stable = self.max_held_mhz.is_none_or(|max_mhz| sm_mhz <= Some(max_mhz));
            Measurement {
                sm_mhz,
                seconds: add_noise(seconds),
                joules: add_noise(joules * warmth),
                is_clock_stable,
            }
        };
        let clocks: Vec<_> = list_clocks().collect();
        let mut search = ClockSearch::new(&clocks, measure(None, 1), MAX_MHZ.into(), max_slowdown);
        for run_index in 2..2 + SEARCH_RUN_COUNT {
            let Some(mhz) = search.choose_next_clock() else { break };
            search.measurements.push(measure(Some(mhz), run_index));
        }
        search.measurements.push(measure(None, search.measurements.len() + 1));
        search
    }

    /// Asserts that the result is within 2% of the least energy, and within the noise of the limit.
    fn assert_near_optimum(&self, max_slowdown: f64, seed: u64) {
        let max_seconds = self.compute_seconds_and_joules(MAX_MHZ).0 * (1.0 + max_slowdown);
        let best_joules = list_clocks()
            .filter(|mhz| self.max_held_mhz.is_none_or(|max_mhz| *mhz <= max_mhz))
            .map(|mhz| self.compute_seconds_and_joules(mhz))
            .filter(|(seconds, _)| *seconds <= max_seconds)
            .fold(f64::MAX, |best, (_, joules)| best.min(joules));
        let search = self.run_search(max_slowdown, seed);
        let mhz = search.recommend_clock().map_or(MAX_MHZ, |result| result.sm_mhz);
        let (seconds, joules) = self.compute_seconds_and_joules(mhz);
        assert!(
            joules <= best_joules * 1.02
                && seconds <= max_seconds * (1.0 + 2.0 * self.noise) + 1e-9,
            "{self:?} at {max_slowdown}, seed {seed}: {mhz} MHz uses {:.3} of the best energy: {:?}",
            joules / best_joules,
            search.list_results()
        );
    }
}

fn list_clocks() -> impl Iterator<Item = u32> {
    (345..=MAX_MHZ).step_by(15)
}

fn build_workload(compute_seconds: f64, memory_seconds: f64, serial_seconds: f64) -> Workload {
    Workload { compute_seconds, memory_seconds, serial_seconds, ..Workload::default() }
}

#[test]
fn compute_bound_search_finds_optimum() {
    for max_slowdown in [0.0, 0.02, 0.05, 0.1, 0.3, 1.0] {
        build_workload(10.0, 0.0, 0.0).assert_near_optimum(max_slowdown, 0);
    }
}

#[test]
fn memory_bound_search_finds_optimum() {
    for compute_percent in 0..100 {
        build_workload(f64::from(compute_percent) / 10.0, 10.0, 0.0).assert_near_optimum(0.05, 0);
    }
}

#[test]
fn mixed_search_finds_optimum() {
    let mut rng = fastrand::Rng::with_seed(30);
    for _ in 0..1000 {
        let workload = build_workload(rng.f64() * 10.0, rng.f64() * 10.0, rng.f64() * 3.0);
        workload.assert_near_optimum(rng.choice([0.02, 0.05, 0.1, 0.2]).unwrap(), 0);
    }
}

#[test]
fn noisy_search_finds_optimum() {
    for seed in 0..200 {
        Workload { noise: 0.005, ..build_workload(6.0, 10.0, 0.0) }.assert_near_optimum(0.05, seed);
        Workload { noise: 0.002, ..build_workload(0.0, 7.0, 3.0) }.assert_near_optimum(0.05, seed);
    }
}

#[test]
fn warming_search_finds_optimum() {
    for workload in [build_workload(6.0, 10.0, 0.0), build_workload(0.0, 7.0, 3.0)] {
        Workload { warming: 0.05, ..workload }.assert_near_optimum(0.05, 0);
    }
}

#[test]
fn search_continues_below_unheld_clock() {
    Workload { max_held_mhz: Some(1400), ..build_workload(6.0, 10.0, 0.0) }
        .assert_near_optimum(0.05, 0);
}

#[test]
fn nothing_is_recommended_without_evidence() {
    let compute_bound = build_workload(10.0, 0.0, 0.0);
    for (workload, max_slowdown, reason) in [
        (compute_bound, 0.0, "every lower clock exceeds --max-slowdown"),
        (Workload { warming: 0.2, ..compute_bound }, 0.02, "the saving is within the noise"),
        (
            Workload { max_held_mhz: Some(0), ..compute_bound },
            0.5,
            "no clock within --max-slowdown held",
        ),
    ] {
        assert_eq!(workload.run_search(max_slowdown, 0).recommend_clock().unwrap_err(), reason);
    }
}
