//! Maps a GPU's faults to the values of `DCGM_EXP_GPU_HEALTH_STATUS`.

use strum::VariantArray;

use crate::health::{FaultReport, HealthStatus, Severity, Subsystem};

const HEALTH_PASS: f64 = 0.0;
const HEALTH_WARN: f64 = 10.0;
const HEALTH_FAIL: f64 = 20.0;

/// Returns the DCGM health code of each subsystem. A subsystem with no fault passes only while the
/// GPU is readable; otherwise it is omitted.
pub(super) fn compute_subsystem_health(
    health_status: &HealthStatus,
    is_down: bool,
) -> impl Iterator<Item = (&'static str, f64)> {
    let is_readable = health_status.unreadable_reason.is_none() && !is_down;
    let subsystems = Subsystem::VARIANTS
        .iter()
        .map(|subsystem| (subsystem.into(), Some(*subsystem)))
        .chain([("ALL", None)]);
    subsystems.filter_map(move |(name, subsystem)| {
        let is_in_subsystem = |report: &&FaultReport| {
            subsystem.is_none_or(|subsystem| report.fault.get_declaration().subsystem == subsystem)
        };
        match health_status
            .faults
            .iter()
            .find(is_in_subsystem)
            .map(|worst_fault| worst_fault.severity)
        {
            Some(Severity::Failed) => Some((name, HEALTH_FAIL)),
            Some(Severity::Degraded) => Some((name, HEALTH_WARN)),
            None => is_readable.then_some((name, HEALTH_PASS)),
        }
    })
}
