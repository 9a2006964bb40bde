//! Runs a command one or more times on the same GPUs, each time with a rule that is then undone.

use std::{fs::File, io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context as _, ensure};
use gpuwarden_device::{GpuIdentity, SettingKind, SettingValues};
use gpuwarden_enforcer::{
    DesiredState, EnforcerCommand, EnforcerTask, Mode, Policy, RestoreTrigger, Rule, TargetInputs,
};
use signal_hook::{consts::SIGINT, low_level::emulate_default_handler};

use super::{
    acquisition,
    child::{self, ChildExit},
    sampler, selection,
    statistics::{GpuRunStats, StabilityResult},
    sudo::{self, Environment, SudoUser},
};
use crate::{
    cli::{
        args::RunOptions,
        commands::detach::ensure_node_attached,
        pin::{Signals, register_signal_handlers},
        session::{
            AccessMode, Discovery, GpuSession, build_enforcer_command, execute_on_all,
            map_in_parallel,
        },
    },
    log::{self, print_message},
    service::AppContext,
    state::{Lease, StateDirectory},
    time::read_timestamp,
};

/// The exit status of the child process, and the measurements taken while it ran.
pub(crate) struct RunResult {
    pub(crate) child_exit: ChildExit,
    pub(crate) duration: Duration,
    /// One entry for each selected GPU, in the same order. Empty if the child never started.
    pub(crate) gpu_stats: Vec<GpuRunStats>,
    pub(crate) is_restored: bool,
}

impl RunResult {
    pub(crate) fn get_stability(&self) -> Option<StabilityResult> {
        self.gpu_stats.iter().map(GpuRunStats::get_stability).max()
    }
}

pub(crate) struct Runner<'a> {
    pub(crate) gpus: Vec<Arc<GpuIdentity>>,
    options: &'a RunOptions,
    sessions: Vec<GpuSession>,
    /// Its power caps apply to every run.
    pin_policy: Arc<Policy>,
    restore_command: EnforcerCommand,
    environment: Environment,
    sudo_user: Option<SudoUser>,
    report_file: Option<File>,
    /// Held between the runs too, so that the service changes nothing in between.
    leases: Vec<Lease>,
    signals: Signals,
    /// Whether every run obeys the power caps, even one whose rule has no setting.
    may_write: bool,
}

pub(crate) fn has_setting(rule: &Rule) -> bool {
    SettingKind::ALL.iter().any(|kind| rule.get_value(*kind).is_some())
}

impl<'a> Runner<'a> {
    /// Selects the GPUs and, if a run `may_write`, acquires their leases.
    pub(crate) fn open(
        context: &AppContext,
        options: &'a RunOptions,
        may_write: bool,
    ) -> anyhow::Result<Self> {
        let should_write = may_write && context.config.enforce.mode != Mode::DryRun;
        if should_write && context.demo_gpu_count.is_none() {
            let state_path = &context.config.state_dir;
            ensure!(
                StateDirectory::open(state_path)?.has_write_permission(),
                "cannot write in state_dir {}; changing a setting requires sudo",
                state_path.display()
            );
        }
        let sudo_user =
            SudoUser::from_environment().context("cannot identify the user who invoked sudo")?;
        if may_write {
            ensure_node_attached(context)?;
        }
        let create_report_file = |path: &PathBuf| {
            // A previous report is kept until there is a new one to replace it.
            let open_file = || File::options().write(true).create(true).truncate(false).open(path);
            let file = sudo_user
                .as_ref()
                .map_or_else(open_file, |sudo_user| sudo_user.run_as_user(open_file));
            file.with_context(|| format!("cannot write {} for --json", path.display()))
        };
        let report_file = options.json.as_ref().map(create_report_file).transpose()?;

        let (mut environment, is_environment_complete) =
            sudo::build_child_environment(sudo_user.as_ref());
        let access = if may_write { AccessMode::Write } else { AccessMode::Read };
        let discovery = Discovery::discover_gpus(context, access)?;
        let gpus = selection::select_run_gpus(
            &discovery,
            &options.ids,
            &environment,
            may_write && !is_environment_complete,
        )?;
        if !options.ids.is_empty() {
            selection::restrict_visible_devices(&mut environment, &gpus, &discovery)?;
        }
        let mut sessions = discovery.open_sessions(&gpus);
        let restore_command =
            build_enforcer_command(context, EnforcerTask::Restore(RestoreTrigger::Run));
        let configured_policy =
            context.config.enforce.clone().with_node_limits(&discovery.target_inputs);
        let power_caps = configured_policy.with_divided_totals(&discovery.power_states).power_caps;
        let pin_policy = Arc::new(Policy { power_caps, ..Policy::clone(&restore_command.policy) });
        let leases = if should_write {
            acquisition::acquire_leases(context, &discovery, &mut sessions, options)?
        } else {
            Vec::new()
        };
        // From here on, termination signals are forwarded to the child, so that this process can
        // still restore the settings.
        let signals = register_signal_handlers()?;
        Ok(Self {
            gpus,
            options,
            sessions,
            pin_policy,
            restore_command,
            environment,
            sudo_user,
            report_file,
            leases,
            signals,
            may_write,
        })
    }

    /// Returns the limits and settings of the first GPU.
    pub(crate) fn get_target_inputs(&self) -> Arc<TargetInputs> {
        get_target_inputs(&self.sessions[0])
    }

    /// Applies `rule`, runs the command and undoes `rule`. With `should_await_load`, a GPU that has
    /// been idle is sampled a little longer.
    pub(crate) fn execute_run(
        &mut self,
        rule: Rule,
        should_await_load: bool,
    ) -> anyhow::Result<RunResult> {
        let rule = Arc::new(rule);
        let pin_command = EnforcerCommand {
            policy: self.pin_policy.clone(),
            task: EnforcerTask::Pin(rule.clone()),
        };
        let pin_result =
            if self.may_write { self.apply_settings(&rule, &pin_command) } else { Ok(()) };
        // A dry run has pinned nothing.
        let applied_rule = if pin_command.can_write() { &*rule } else { &Rule::default() };
        let run_result =
            pin_result.and_then(|()| self.sample_command(applied_rule, should_await_load));
        let mut is_restored = true;
        if self.may_write
            && let Err(error) = execute_on_all(&mut self.sessions, &self.restore_command)
        {
            print_message(&format!(
                "cannot restore the settings; run gpuwarden restore: {error:#}"
            ));
            is_restored = false;
        }
        run_result.map(|result| RunResult { is_restored, ..result })
    }

    fn apply_settings(&mut self, rule: &Rule, pin_command: &EnforcerCommand) -> anyhow::Result<()> {
        let sessions = &mut self.sessions;
        // A killed run may have left changes, which this run must not record as the originals.
        execute_on_all(sessions, &self.restore_command)?;
        map_in_parallel(&mut *sessions, |session| {
            acquisition::ensure_no_foreign_lock(session, rule)
        })
        .into_iter()
        .collect::<anyhow::Result<()>>()?;
        execute_on_all(sessions, pin_command)?;
        for session in sessions {
            for write in session.get_planned_writes() {
                print_message(&format!("{}: a dry run would {write}", session.identity));
            }
        }
        Ok(())
    }

    fn sample_command(
        &mut self,
        rule: &Rule,
        should_await_load: bool,
    ) -> anyhow::Result<RunResult> {
        let create_stats = |session| create_gpu_stats(session, rule, &self.pin_policy);
        let mut gpu_stats: Vec<_> = self.sessions.iter().map(create_stats).collect();
        if has_setting(rule) {
            sampler::wait_for_clocks(&mut self.sessions, &gpu_stats);
        }
        let run_child = || {
            let sudo_user = self.sudo_user.clone();
            child::run_child_process(
                &self.options.command,
                &self.environment,
                sudo_user,
                &mut self.signals,
            )
        };
        let (child_exit, duration) = sampler::sample_gpus_during(
            &mut self.sessions,
            &mut gpu_stats,
            should_await_load,
            run_child,
        );
        let child_exit = child_exit?;
        if !child_exit.has_run {
            gpu_stats.clear();
        }
        Ok(RunResult { child_exit, duration, gpu_stats, is_restored: false })
    }

    pub(crate) fn build_json_report(&self, result: &RunResult) -> serde_json::Value {
        let gpus = self.gpus.iter().zip(&result.gpu_stats).map(|(gpu, stats)| stats.to_json(gpu));
        serde_json::json!({
            "command": self.options.command.iter().map(|argument| argument.to_string_lossy()).collect::<Vec<_>>(),
            "exit_status": result.child_exit.exit_code,
            "verdict": result.get_stability(),
            "duration_seconds": result.duration.as_secs_f64(),
            "restored": result.is_restored,
            "gpus": gpus.collect::<Vec<_>>(),
        })
    }

    /// Releases the GPUs, and writes `report` if `--json` names a file. With `is_interrupted` it does
    /// not return, since a shell aborts a loop only if the command was terminated by SIGINT itself.
    pub(crate) fn finish_session(
        self,
        report: &serde_json::Value,
        is_interrupted: bool,
    ) -> anyhow::Result<()> {
        drop(self.leases);
        if let Some((mut file, path)) = self.report_file.zip(self.options.json.as_ref()) {
            if let Some(sudo_user) = &self.sudo_user {
                sudo_user.drop_privileges()?;
            }
            // A pipe or a terminal cannot be truncated.
            let _ = file.set_len(0);
            file.write_all(format!("{report}\n").as_bytes())
                .with_context(|| format!("cannot write the --json report to {}", path.display()))?;
        }
        if is_interrupted {
            log::flush_logs();
            emulate_default_handler(SIGINT)?;
        }
        Ok(())
    }
}

fn get_target_inputs(session: &GpuSession) -> Arc<TargetInputs> {
    session.last_pass.as_ref().map_or_default(|(pass, _)| pass.target_inputs.clone())
}

fn create_gpu_stats(session: &GpuSession, rule: &Rule, policy: &Policy) -> GpuRunStats {
    let inputs = get_target_inputs(session);
    let targets =
        DesiredState::from_run_rule(rule, policy, &inputs, read_timestamp().unix_seconds).targets;
    GpuRunStats::new(
        SettingValues::from_fn(|kind| rule.get_value(kind).and(targets[kind].value)),
        inputs.limits.clone(),
    )
}
