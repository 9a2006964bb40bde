//! Samples the GPUs of a run.

use std::{
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::statistics::{GpuRunStats, StabilityResult};
use crate::cli::{
    pin::wait_until_settled,
    session::{GpuSession, map_in_parallel},
};

/// Only the fast group is read, so sampling does not disturb the command.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// The driver's utilization lags the load by up to two of its sample periods.
const UTILIZATION_LAG: Duration = Duration::from_millis(400);

/// Waits until no clock is above its pin, or the settling timeout expires. `gpu_stats` has one
/// entry for each of `sessions`.
pub(crate) fn wait_for_clocks(sessions: &mut [GpuSession], gpu_stats: &[GpuRunStats]) {
    map_in_parallel(sessions.iter_mut().zip(gpu_stats), |(session, stats)| {
        wait_until_settled(session, |activity| !stats.is_above_pin(activity))
    });
}

/// Adds samples to `gpu_stats` while `workload` runs, and returns its result and duration. With
/// `should_await_load`, a GPU that has been idle in every sample is sampled for up to
/// `UTILIZATION_LAG` longer.
pub(crate) fn sample_gpus_during<T>(
    sessions: &mut [GpuSession],
    gpu_stats: &mut [GpuRunStats],
    should_await_load: bool,
    workload: impl FnOnce() -> T,
) -> (T, Duration) {
    let start_joules = map_in_parallel(&mut *sessions, GpuSession::read_energy_joules);
    let start_time = Instant::now();
    let has_ended = Mutex::new(false);
    let end_signal = Condvar::new();
    let sample_gpu = |session: &mut GpuSession,
                      stats: &mut GpuRunStats,
                      start_joules: Option<f64>| {
        let mut is_last = false;
        loop {
            // The last sample also reveals a GPU that has stopped responding.
            stats.add_sample(session.read_sample().ok(), start_time.elapsed());
            if is_last {
                break;
            }
            let has_ended = &mut has_ended.lock();
            end_signal.wait_while_for(has_ended, |has_ended| !*has_ended, SAMPLE_INTERVAL);
            is_last = **has_ended;
        }
        let joules = session.read_energy_joules().zip(start_joules).map(|(end, start)| end - start);
        stats.energy_joules = joules.filter(|joules| *joules >= 0.0);
        let deadline = Instant::now() + UTILIZATION_LAG;
        while should_await_load
            && stats.get_stability() == StabilityResult::NeverWorked
            && Instant::now() < deadline
        {
            thread::sleep(SAMPLE_INTERVAL);
            stats.add_sample(session.read_sample().ok(), start_time.elapsed());
        }
    };
    thread::scope(|scope| {
        for ((session, stats), joules) in sessions.iter_mut().zip(gpu_stats).zip(start_joules) {
            scope.spawn(move || sample_gpu(session, stats, joules));
        }
        let result = workload();
        let duration = start_time.elapsed();
        *has_ended.lock() = true;
        end_signal.notify_all();
        (result, duration)
    })
}
