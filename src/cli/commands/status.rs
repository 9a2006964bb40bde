//! `gpuwarden status`.

use std::{
    collections::BTreeSet,
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::ensure;
use gpuwarden_device::GpuIdentity;

use crate::{
    accounting::Allocation,
    cli::{
        args::StatusArgs,
        escape_control_characters,
        output::{GpuStatus, screen::Screen, write_stdout},
        select,
        snapshot_source::{DetailLevel, SnapshotSource},
    },
    config::get_node_name,
    health::HealthState,
    http::encode_node_json,
    service::{AppContext, SummaryLog},
    snapshot::Snapshot,
    state::StateDirectory,
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_TERMINAL_WIDTH: usize = 80;
const MIN_TERMINAL_WIDTH: usize = 40;
const MAX_TERMINAL_WIDTH: usize = 1000;

/// Returns exit code 1 if there are no GPUs, or if a selected GPU has failed or is down.
pub(crate) fn run_status(context: &AppContext, args: &StatusArgs) -> anyhow::Result<i32> {
    let mut source = SnapshotSource::new(context, DetailLevel::Full);
    let is_full_screen = args.watch && !args.json && std::io::stdout().is_terminal();
    let mut screen = is_full_screen.then(Screen::open).transpose()?;
    loop {
        let snapshot = source.get_snapshot()?;
        if !args.json {
            snapshot.devices.ensure_gpus()?;
        }
        let selected_gpus = select::select_gpus(&snapshot, &args.gpus.ids)?;
        let mut gpus = list_gpu_statuses(&snapshot);
        gpus.retain(|gpu| selected_gpus.iter().any(|selected| **selected == *gpu.state.identity));
        let mut job_summary = None;
        if let Some(job_id) = &args.job {
            let is_of_job = |allocation: &Allocation| allocation.owner.job_id == *job_id;
            gpus.retain(|gpu| gpu.state.list_allocations().iter().any(is_of_job));
            ensure!(
                !gpus.is_empty() && !job_id.is_empty(),
                "job {job_id:?} has no GPU on this node"
            );
            job_summary = Some(format_job_summary(context, &snapshot, job_id)?);
        }
        let is_selected =
            |gpu: &GpuIdentity| gpus.iter().any(|other| *other.state.identity == *gpu);
        let text = if args.json {
            String::from_utf8(encode_node_json(&snapshot, is_selected))? + "\n"
        } else {
            format_overview(context, &snapshot, &gpus, job_summary, is_full_screen)
        };
        if !args.watch {
            write_stdout(text)?;
            let is_failed_or_down = |gpu: &GpuStatus| {
                gpu.health.state == HealthState::Failed
                    || (gpu.state.is_down() && !snapshot.devices.is_detached)
            };
            return Ok((gpus.is_empty() || gpus.iter().any(is_failed_or_down)).into());
        }
        if let Some(screen) = &mut screen {
            if !screen.show_text(&text, REFRESH_INTERVAL)? {
                return Ok(0);
            }
        } else if write!(std::io::stdout(), "{text}").is_ok() {
            std::thread::sleep(REFRESH_INTERVAL);
        } else {
            return Ok(0);
        }
    }
}

fn format_job_summary(
    context: &AppContext,
    snapshot: &Snapshot,
    job_id: &str,
) -> anyhow::Result<String> {
    let log = SummaryLog::load_from(&StateDirectory::open_read_only(&context.config.state_dir)?);
    let summary = log.summarize_job(&snapshot.devices, job_id);
    Ok(match summary {
        Some(summary) if snapshot.service.is_running => summary.format_message(),
        _ => format!("job {job_id}: no usage has been recorded, which needs the service"),
    })
}

fn list_gpu_statuses(snapshot: &Snapshot) -> Vec<GpuStatus<'_>> {
    let vendors: BTreeSet<_> =
        snapshot.devices.gpus.values().map(|gpu| gpu.identity.vendor).collect();
    let mut gpus = Vec::new();
    for (_, state, health) in snapshot.evaluate_gpu_health() {
        let GpuIdentity { vendor, index, .. } = *state.identity;
        let label = if vendors.len() > 1 { format!("{vendor} {index}") } else { index.to_string() };
        gpus.push(GpuStatus { label, state, health });
    }
    gpus
}

/// With `are_messages_first`, the messages precede the workloads, which may not fit the screen.
fn format_overview(
    context: &AppContext,
    snapshot: &Snapshot,
    gpus: &[GpuStatus],
    job_summary: Option<String>,
    are_messages_first: bool,
) -> String {
    let columns = std::env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
    let terminal_width =
        terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0.into());
    let width = columns
        .or(terminal_width)
        .unwrap_or(DEFAULT_TERMINAL_WIDTH)
        .clamp(MIN_TERMINAL_WIDTH, MAX_TERMINAL_WIDTH);
    let wrap = |text: &str| {
        let options = textwrap::Options::new(width).subsequent_indent("  ");
        textwrap::fill(
            &escape_control_characters(text),
            options.word_splitter(textwrap::WordSplitter::NoHyphenation),
        ) + "\n"
    };
    let mut parts = [
        wrap(&format_heading(gpus)),
        crate::cli::output::gpu_table::format_gpu_table(gpus, width, should_use_color()),
        crate::cli::output::workload_tables::format_mig_table(gpus),
        crate::cli::output::workload_tables::format_process_table(
            gpus,
            &context.config.procfs,
            width,
        ),
        crate::cli::output::notes::collect_messages(snapshot, gpus)
            .iter()
            .chain(&job_summary)
            .map(|message| wrap(message))
            .collect(),
    ];
    if are_messages_first {
        parts[2..].rotate_right(1);
    }
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn should_use_color() -> bool {
    anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never
}

fn format_heading(gpus: &[GpuStatus]) -> String {
    let mut parts = Vec::new();
    for GpuIdentity { driver_version, cuda_version, .. } in
        gpus.iter().map(|gpu| &*gpu.state.identity)
    {
        for (name, version) in [("driver", driver_version), ("CUDA", cuda_version)] {
            let part = format!("{name} {version}");
            if !version.is_empty() && !parts.contains(&part) {
                parts.push(part);
            }
        }
    }
    let states: Vec<_> =
        gpus.iter().filter_map(|gpu| Some(gpu.state.enforcement_report.as_ref()?.state)).collect();
    for state in <gpuwarden_enforcer::EnforcementState as strum::VariantArray>::VARIANTS {
        match states.iter().filter(|other| *other == state).count() {
            0 => {}
            count
                if count == states.len() && *state == gpuwarden_enforcer::EnforcementState::Off =>
            {
                parts.push("clocks not enforced".into())
            }
            _ if *state == gpuwarden_enforcer::EnforcementState::Off => {}
            count => parts.push(format!("{count} {}", state.to_string().replace('_', " "))),
        }
    }
    format!("{}: {}", get_node_name(), parts.join(", "))
}
