//! The GPU table of `status`: one row for each GPU, and as many columns as fit the terminal width.

use std::time::{Duration, SystemTime};

use anstyle::{AnsiColor, Style};
use gpuwarden_device::{
    ClockEventReasons,
    readings::{ClockDomain, Reading},
};
use gpuwarden_enforcer::EnforcementReport;

use super::{GpuStatus, table};
use crate::{
    health::HealthState,
    snapshot::{Availability, GpuState},
};

const GIB: f64 = (1 << 30) as f64;
/// The highest `priority` value in `COLUMNS`.
const MAX_COLUMN_PRIORITY: u8 = 10;

struct Column {
    header: &'static str,
    /// Columns with the highest value are omitted first. Columns with 0 are always shown.
    priority: u8,
    format_cell: fn(&GpuStatus) -> Option<String>,
}

const fn create_column(
    header: &'static str,
    priority: u8,
    format_cell: fn(&GpuStatus) -> Option<String>,
) -> Column {
    Column { header, priority, format_cell }
}

const COLUMNS: &[Column] = &[
    create_column("GPU", 0, |gpu| Some(gpu.label.clone())),
    create_column("NAME", 1, |gpu| Some(abbreviate_gpu_name(&gpu.state.identity.name))),
    create_column("HEALTH", 0, |gpu| Some(gpu.health.state.to_string())),
    create_column("UTIL", 0, |gpu| {
        Some(format!("{:.0}%", gpu.state.readings.fast.utilization? * 100.0))
    }),
    create_column("MEM GiB", 0, |gpu| {
        let memory = gpu.state.readings.fast.memory;
        format_fraction(memory.used_bytes, memory.total_bytes, GIB)
    }),
    create_column("TEMP", 2, |gpu| {
        Some(format!("{:.0} C", gpu.state.readings.fast.get_main_temperature()?))
    }),
    create_column("WATTS", 1, |gpu| {
        let fast = &gpu.state.readings.fast;
        format_fraction(fast.power_watts, fast.enforced_limit_watts, 1.0)
    }),
    create_column("SM MHz", 0, |gpu| {
        format_megahertz(gpu.state.readings.fast.clock_hertz[ClockDomain::Sm])
    }),
    create_column("SLOWED BY", 0, |gpu| get_throttle_cause(gpu.state).map(String::from)),
    create_column("APPLIED", 3, |gpu| {
        format_megahertz(gpu.state.enforcement_report.as_ref()?.settings.sm.applied)
    }),
    create_column("TARGET", 5, |gpu| {
        format_megahertz(gpu.state.enforcement_report.as_ref()?.settings.sm.target)
    }),
    create_column("ORIGINAL", 7, |gpu| {
        format_megahertz(gpu.state.enforcement_report.as_ref()?.settings.sm.original)
    }),
    create_column("MEM MHz", 8, |gpu| {
        format_megahertz(gpu.state.readings.fast.clock_hertz[ClockDomain::Memory])
    }),
    create_column("POLICY", 4, |gpu| {
        gpu.state.enforcement_report.as_deref().map(format_enforcement_state)
    }),
    create_column("PCI", 6, |gpu| gpu.state.identity.pci_bus_id.map(String::from)),
    create_column("WRITES", 9, |gpu| {
        gpu.state.enforcement_report.as_deref().map(format_write_counts)
    }),
    create_column("LAST DRIFT", 10, |gpu| {
        let since_epoch =
            Duration::from_secs(gpu.state.enforcement_report.as_ref()?.last_drift_unix_seconds?);
        Some(humantime::format_rfc3339(SystemTime::UNIX_EPOCH + since_epoch).to_string())
    }),
];

pub(crate) fn format_gpu_table(gpus: &[GpuStatus], width: usize, has_color: bool) -> String {
    let format_up_to_priority = |max_priority: u8| {
        let columns = || COLUMNS.iter().filter(|column| column.priority <= max_priority);
        let format_row = |gpu| {
            columns()
                .map(|column| (column.format_cell)(gpu).unwrap_or("-".into()))
                .collect::<Vec<_>>()
        };
        table::format_table(columns().map(|column| column.header), gpus.iter().map(format_row))
    };
    let fits_width = |text: &String| text.lines().all(|line| line.chars().count() <= width);
    let text = (1..=MAX_COLUMN_PRIORITY)
        .map(format_up_to_priority)
        .take_while(fits_width)
        .last()
        .unwrap_or_else(|| format_up_to_priority(0));
    if has_color { colorize_table(&text, gpus) } else { text }
}

fn colorize_table(table: &str, gpus: &[GpuStatus]) -> String {
    let mut lines = table.lines();
    let bold = Style::new().bold();
    let mut text = format!("{bold}{}{bold:#}\n", lines.next().unwrap_or_default());
    for (line, GpuStatus { health, .. }) in lines.zip(gpus) {
        let style = match health.state {
            HealthState::Ok => AnsiColor::Green.on_default(),
            HealthState::Degraded | HealthState::Unknown => AnsiColor::Yellow.on_default(),
            HealthState::Failed => AnsiColor::Red.on_default().bold(),
        };
        let state_name = health.state.to_string();
        text += &line.replacen(
            &format!("  {state_name}"),
            &format!("  {style}{state_name}{style:#}"),
            1,
        );
        text.push('\n');
    }
    text
}

fn abbreviate_gpu_name(name: &str) -> String {
    const MAX_NAME_LENGTH: usize = 18;
    let brand_prefixes = ["Simulated", "NVIDIA", "AMD", "GeForce", "Radeon", "Instinct"];
    let words: Vec<_> =
        name.split_whitespace().skip_while(|word| brand_prefixes.contains(word)).collect();
    words.join(" ").chars().take(MAX_NAME_LENGTH).collect()
}

fn format_megahertz(hertz: Option<f64>) -> Option<String> {
    Some(format!("{:.0}", hertz? / 1e6))
}

fn format_fraction(numerator: Reading, denominator: Reading, unit: f64) -> Option<String> {
    let denominator = denominator.map(|denominator| format!("/{:.0}", denominator / unit));
    let numerator = numerator? / unit;
    // One decimal place for values that round to less than 10.
    let digits = usize::from(numerator > 0.0 && numerator < 9.95);
    Some(format!("{numerator:.digits$}{}", denominator.unwrap_or_default()))
}

/// Returns the most severe reason why the SM clock is below its maximum.
fn get_throttle_cause(gpu: &GpuState) -> Option<&'static str> {
    const THROTTLE_CAUSES: [(ClockEventReasons, &str); 10] = [
        (ClockEventReasons::HW_POWER_BRAKE, "brake"),
        (ClockEventReasons::HW_THERMAL, "heat"),
        (ClockEventReasons::HW_SLOWDOWN, "hardware"),
        (ClockEventReasons::SW_THERMAL, "heat"),
        (ClockEventReasons::SW_POWER_CAP, "power"),
        (ClockEventReasons::SYNC_BOOST, "sync"),
        (ClockEventReasons::DISPLAY_CLOCK, "display"),
        (ClockEventReasons::BOARD_LIMIT, "board"),
        (ClockEventReasons::RELIABILITY, "voltage"),
        (ClockEventReasons::IDLE, "idle"),
    ];
    match gpu.availability {
        Availability::Up => {}
        Availability::Suspended => return Some("asleep"),
        Availability::Down(..) | Availability::NotEnumerated => return Some("down"),
    }
    let is_active = |reason: ClockEventReasons| gpu.readings.fast.active_reasons.contains(reason);
    let cause =
        THROTTLE_CAUSES.into_iter().find(|(reason, _)| is_active(*reason)).map(|(_, cause)| cause);
    let sm = gpu.enforcement_report.as_ref().map(|report| report.settings.sm).unwrap_or_default();
    cause.or((sm.applied.is_some() && sm.applied < sm.default).then_some("setting"))
}

fn format_enforcement_state(report: &EnforcementReport) -> String {
    if report.state == gpuwarden_enforcer::EnforcementState::Off {
        "not enforced".into()
    } else {
        report.state.to_string()
    }
}

fn format_write_counts(report: &EnforcementReport) -> String {
    match report.failed_write_count {
        0 => report.successful_write_count.to_string(),
        failed_count => format!("{}, {failed_count} failed", report.successful_write_count),
    }
}
