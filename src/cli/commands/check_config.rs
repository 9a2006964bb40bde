//! `gpuwarden check-config`: validates the already parsed configuration against the node's GPUs.

use anyhow::ensure;
use gpuwarden_device::GpuIdentity;
use gpuwarden_enforcer::{EnforcementState, Mode, Policy};

use crate::{
    cli::{
        escape_control_characters, output::write_stdout, snapshot_source,
        snapshot_source::DetailLevel,
    },
    http::WebSecurity,
    metrics::{FieldStatus, MetricsEncoder, otlp::OtlpSettings},
    service::AppContext,
    snapshot::PERSISTENCE_MODE_WARNING,
    state::StateDirectory,
    time::read_timestamp,
};

/// Fails if a rule has a value that a GPU does not support, or if a GPU cannot be checked.
pub(crate) fn run_check_config(context: &AppContext) -> anyhow::Result<()> {
    let config = &context.config;
    let policy = &context.config.enforce;
    let web_config = WebSecurity::load_config(config.web.config_file.as_deref())?.get_config();
    if context.demo_gpu_count.is_none() {
        StateDirectory::open_read_only(&config.state_dir)?.check_permissions()?;
    }
    let encoder = MetricsEncoder::new(config)?;
    let otlp_settings = OtlpSettings::from_config(&config.otlp)?;
    let detail_level = if policy.is_empty() && config.dcgm.counters.is_none() {
        DetailLevel::Basic
    } else {
        DetailLevel::Full
    };
    let snapshot = snapshot_source::poll_devices_once(context, Mode::DryRun, detail_level)?;

    let source = context
        .sources
        .file_path
        .as_ref()
        .map_or("no file".into(), |file| file.display().to_string());
    let mut lines = Vec::new();
    let overrides = config.health.overrides.0.iter();
    lines.extend(overrides.map(|entry| {
        format!("Health override: {}, severity {}.", entry.format_match(), entry.severity)
    }));
    lines.extend(web_config.get_warning().map(|warning| format!("Warning: {warning}.")));
    lines.extend(encoder.selection.warnings.iter().map(|warning| format!("Warning: {warning}.")));
    lines.extend(
        otlp_settings.map(|settings| format!("OTLP pushes to {}.", settings.format_endpoint())),
    );
    lines.extend(describe_dcgm_fields(&encoder.check_dcgm_fields(&snapshot)));
    lines.extend(snapshot.devices.get_no_gpus_reason());
    let gpus = snapshot.devices.list_gpus();
    let mut rejected_count = 0;
    let mut unreadable_count = 0;
    for (_, gpu) in &gpus {
        if let Some(reason) =
            gpu.enforcement_report.as_ref().and_then(|report| report.get_unreadable_reason())
        {
            lines.push(format!("{} {}: not checked: {reason}", gpu.identity, gpu.identity.name));
            unreadable_count += 1;
            continue;
        }
        let rules = policy.find_matching_rules(&gpu.identity);
        let has_workload_rules =
            rules.iter().any(|(_, rule)| rule.selector.has_workload_condition());
        let rule = match gpu
            .enforcement_report
            .as_ref()
            .map_or(rules.last().map(|(number, _)| *number), |report| report.rule_number)
        {
            Some(number) => format!("rule {number}"),
            None if policy.keep_originals => {
                "no rule, so enforcing keeps its original settings".into()
            }
            None if has_workload_rules => "no rule for its current pods, so only monitored".into(),
            None => "no rule, so only monitored".into(),
        };
        lines.push(format!("{} {}: {rule}", gpu.identity, gpu.identity.name));
        let Some(report) = &gpu.enforcement_report else {
            lines.push("  not read, since it is down or suspended".into());
            continue;
        };
        lines.extend(report.resolved_targets.iter().map(|target| format!("  {target}")));
        lines
            .extend(report.planned_writes.iter().map(|write| format!("  enforcing would {write}")));
        let is_blocked = matches!(
            report.state,
            EnforcementState::Held
                | EnforcementState::Contested
                | EnforcementState::Failed
                | EnforcementState::Unsupported
        );
        if let Some(reason) = &report.reason
            && is_blocked
            && !report.validation_errors.contains(reason)
            && !report.resolved_targets.contains(reason)
        {
            lines.push(format!("  {}: {reason}", report.state));
        }
        lines.extend(
            report
                .validation_errors
                .iter()
                .filter(|error| !report.resolved_targets.contains(&format!("refused {error}")))
                .map(|error| format!("  refused {error}")),
        );
        for (number, _) in rules.iter().filter(|(number, _)| Some(*number) != report.rule_number) {
            lines.push(format!("  with other pods, rule {number} can apply"));
        }
        if gpu.lacks_persistence() && !report.resolved_targets.is_empty() {
            lines.push(format!("  warning: {PERSISTENCE_MODE_WARNING}"));
        }
        rejected_count += usize::from(!report.validation_errors.is_empty());
    }
    if unreadable_count == 0 {
        let identities: Vec<_> = gpus.iter().map(|(_, gpu)| &*gpu.identity).collect();
        lines.extend(describe_unused_entries(policy, &identities));
    }
    let is_valid = rejected_count == 0 && (unreadable_count == 0 || policy.is_empty());
    let result = match (is_valid, rejected_count) {
        (true, _) => "are valid",
        (false, 0) => "cannot be fully checked",
        (false, _) => "are not valid for this node",
    };
    let heading = format!(
        "The settings {result} ({source}). Enforcement is {}; rules: {}; power caps: {}.",
        policy.mode,
        policy.rules.len(),
        policy.power_caps.len()
    );
    lines.insert(0, heading);
    write_stdout(
        lines.iter().map(|line| escape_control_characters(line) + "\n").collect::<String>(),
    )?;
    ensure!(
        rejected_count == 0,
        "the policy has unsupported values for {rejected_count} of {} GPUs",
        gpus.len()
    );
    ensure!(is_valid, "cannot check the policy on {unreadable_count} of {} GPUs", gpus.len());
    Ok(())
}

/// Returns a heading and a line for each field of the counters file, if there is one.
fn describe_dcgm_fields(fields: &[(usize, &str, FieldStatus)]) -> Vec<String> {
    let served_count = fields.iter().filter(|(.., status)| *status == FieldStatus::Served).count();
    let heading = (!fields.is_empty())
        .then(|| format!("Counters file: {served_count} of {} fields are served.", fields.len()));
    let lines =
        fields.iter().map(|(line, name, status)| format!("  line {line}, {name}: {status}"));
    heading.into_iter().chain(lines).collect()
}

/// Returns a message for each rule or power cap that has no effect on `gpus`.
fn describe_unused_entries(policy: &Policy, gpus: &[&GpuIdentity]) -> Vec<String> {
    let mut lines = Vec::new();
    let unmatched_numbers = policy.find_unmatched_rules(gpus);
    for number in 1..=policy.rules.len() {
        let can_apply = |gpu: &GpuIdentity| {
            policy.find_matching_rules(gpu).iter().any(|(other, _)| *other == number)
        };
        if unmatched_numbers.contains(&number) {
            lines.push(format!("Rule {number} matches no GPU on this node."));
        } else if !gpus.iter().any(|gpu| can_apply(gpu)) {
            lines
                .push(format!("Rule {number} matches only GPUs that earlier rules already match."));
        }
    }
    for (number, cap) in (1..).zip(&policy.power_caps) {
        if !cap.is_active(read_timestamp().unix_seconds) {
            lines.push(format!("Power cap {number} has ended."));
        } else if !gpus.iter().any(|gpu| cap.selector.matches(gpu)) {
            lines.push(format!("Power cap {number} matches no GPU on this node."));
        }
    }
    lines
}
