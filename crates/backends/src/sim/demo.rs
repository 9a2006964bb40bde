//! The scenarios of the GPUs in `--demo`. They repeat every eight GPU indices.

use std::time::Duration;

use super::{SimGpu, SimLoad, SimMigDevice, SimProcess};

const GIB: u64 = 1 << 30;
/// A simulated PID is the GPU index multiplied by this, plus the process number on that GPU.
pub const PIDS_PER_GPU: u32 = 10;
/// Long enough for the default correction budget, so that `--enforce` corrects every drift.
const DRIFT_PERIOD_SECONDS: u64 = 150;
const DRIFTED_SM_MHZ: u32 = 1410;
const XID_PERIOD_SECONDS: u64 = 3600;
const PAGE_FAULT_XID: u64 = 31;

/// The workload and faults of one demo GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum DemoScenario {
    /// One process at full load, throttled by the power cap.
    Training,
    /// Two processes, with one XID 31 per hour.
    Shared,
    /// Busy, with a periodic external change of the SM application clock.
    Drifting,
    /// Allocated to a workload, but with no processes.
    AllocatedIdle,
    /// One process at full load, thermally throttled.
    Overheating,
    /// Three MIG devices, two of which have a process.
    Partitioned,
    /// A Slurm job that hangs in a collective.
    SlurmJob,
}

/// Returns the scenario of the GPU at `index`.
pub fn get_scenario(index: u32) -> DemoScenario {
    use DemoScenario::*;
    [Training, Training, Shared, Drifting, AllocatedIdle, Overheating, SlurmJob, Partitioned]
        [index as usize % 8]
}

/// Builds the GPU at `index` in the initial state of its scenario.
pub fn build_gpu(index: u32) -> SimGpu {
    let mut gpu = SimGpu::new(index);
    let build_process = |process_number, gibibytes, utilization_percent, instance_id| SimProcess {
        pid: index * PIDS_PER_GPU + process_number,
        memory_bytes: gibibytes * GIB,
        utilization_percent,
        instance_id,
    };
    (gpu.load, gpu.processes) = match get_scenario(index) {
        DemoScenario::Training => (SimLoad::PowerCapped, vec![build_process(1, 71, 100, None)]),
        DemoScenario::Shared => {
            (SimLoad::Busy, vec![build_process(1, 30, 55, None), build_process(2, 12, 30, None)])
        }
        DemoScenario::Drifting => (SimLoad::Busy, vec![build_process(1, 48, 90, None)]),
        DemoScenario::SlurmJob => (SimLoad::Stalled, vec![build_process(1, 48, 100, None)]),
        DemoScenario::AllocatedIdle => (SimLoad::Idle, Vec::new()),
        DemoScenario::Overheating => (SimLoad::Hot, vec![build_process(1, 71, 100, None)]),
        DemoScenario::Partitioned => {
            (SimLoad::Busy, vec![build_process(1, 22, 0, Some(1)), build_process(2, 9, 0, Some(2))])
        }
    };
    if get_scenario(index) == DemoScenario::Partitioned {
        let build_mig_device = |id: u32, profile: &str, gibibytes: u64| SimMigDevice {
            id,
            uuid: format!("MIG-5133a7ed-{id:04x}-4000-8000-{index:012x}"),
            profile: profile.into(),
            memory_bytes: gibibytes * GIB,
        };
        gpu.mig_devices = Some(vec![
            build_mig_device(1, "4g.40gb", 39),
            build_mig_device(2, "2g.20gb", 19),
            build_mig_device(3, "1g.10gb", 9),
        ]);
    }
    gpu
}

/// Applies the scenario events between `previous_uptime` and `uptime` to `gpu`.
pub(crate) fn advance_scenario(
    gpu: &mut SimGpu,
    index: u32,
    previous_uptime: Duration,
    uptime: Duration,
) {
    let is_event_due = |offset_seconds: u64, period_seconds: u64| {
        let count_events = |elapsed: Duration| {
            (elapsed.as_secs() + period_seconds - offset_seconds) / period_seconds
        };
        count_events(uptime) > count_events(previous_uptime)
    };
    let phase = uptime.as_secs_f64() + f64::from(index) * 7.0;
    gpu.noise = 0.5 + 0.3 * (phase / 11.0).sin() + 0.2 * (phase * 1.7).sin();
    match get_scenario(index) {
        DemoScenario::Drifting if is_event_due(2, DRIFT_PERIOD_SECONDS) => {
            gpu.direct_values.sm = Some(DRIFTED_SM_MHZ)
        }
        DemoScenario::Shared if is_event_due(1, XID_PERIOD_SECONDS) => {
            gpu.xids.push(PAGE_FAULT_XID)
        }
        _ => {}
    }
}
