//! The table, the plot and the rule that `tune` prints.

use gpuwarden_device::GpuIdentity;

use super::search::{ClockResult, ClockSearch};
use crate::cli::output::table::format_table;

/// The length of the longest bar, in characters.
const BAR_WIDTH: f64 = 14.0;

pub(super) fn format_rule(gpu: &GpuIdentity, sm_mhz: u32) -> String {
    let name = serde_json::Value::from(gpu.name.as_str());
    format!("[[enforce.rules]]\nmatch = {{ name = {name} }}\nsm_at_most = {sm_mhz}\n")
}

/// Formats one row for each clock, from the highest. Each bar starts at zero.
pub(super) fn format_results(search: &ClockSearch, recommended_mhz: Option<u32>) -> String {
    let baselines: Vec<_> = search.measurements.iter().filter(|run| run.sm_mhz.is_none()).collect();
    let run_count = baselines.len() as f64;
    let baseline_seconds = baselines.iter().map(|run| run.seconds).sum::<f64>() / run_count;
    let baseline_joules = baselines.iter().map(|run| run.joules).sum::<f64>() / run_count;
    let is_clock_stable = baselines.iter().all(|run| run.is_clock_stable);
    let mut results = search.list_results();
    results.push(ClockResult { sm_mhz: 0, slowdown: 0.0, saving: 0.0, is_clock_stable });
    let max_time_ratio =
        results.iter().fold(0.0, |max, result| f64::max(max, 1.0 + result.slowdown));
    let max_energy_ratio =
        results.iter().fold(0.0, |max, result| f64::max(max, 1.0 - result.saving));
    let format_bar = |fraction: f64| "#".repeat((fraction * BAR_WIDTH).round() as usize);
    let rows = results.iter().rev().map(|result| {
        let time_ratio = 1.0 + result.slowdown;
        let energy_ratio = 1.0 - result.saving;
        let note = match Some(result.sm_mhz) == recommended_mhz {
            true => "best",
            false if search.is_too_slow(result) => "too slow",
            false => "",
        };
        [
            if result.sm_mhz == 0 { "baseline".into() } else { result.sm_mhz.to_string() },
            format!("{:.2} s {:+.1}%", baseline_seconds * time_ratio, result.slowdown * 100.0),
            format_bar(time_ratio / max_time_ratio),
            format!(
                "{:.0} J {:+.1}%",
                baseline_joules * energy_ratio,
                (energy_ratio - 1.0) * 100.0
            ),
            format_bar(energy_ratio / max_energy_ratio),
            if result.is_clock_stable { "yes" } else { "no" }.into(),
            note.into(),
        ]
    });
    format_table(["SM MHz", "TIME", "", "ENERGY", "", "HELD", ""], rows)
}
