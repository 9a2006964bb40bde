//! The command line: parses the arguments, loads the configuration and runs a subcommand.

mod args;
mod commands;
mod dcgm_exporter;
mod output;
mod pin;
mod process;
mod select;
mod session;
mod snapshot_source;
mod users;

use anyhow::bail;
use args::{Cli, Command, SettingsArgs};
use clap::Parser;
use gpuwarden_enforcer::Mode;

use crate::{
    config::ConfigSources, log, log::escape_control_characters, service, service::AppContext,
};

/// Runs the command, and returns the exit status.
pub fn main() -> i32 {
    if dcgm_exporter::is_invoked_as_dcgm_exporter() {
        return finish_command(dcgm_exporter::execute_command(), 1);
    }
    let mut cli = Cli::parse();
    if std::env::args_os().len() == 1 && commands::slurm::is_hook() {
        cli.command = Some(Command::Slurm);
    }
    let error_exit_code = match cli.command {
        Some(Command::Health(_)) => commands::health::EXIT_CODE_UNKNOWN,
        Some(Command::Diagnose(_)) => commands::diagnose::EXIT_CODE_NOT_RUN,
        // Slurm drains a node whose prolog exits with a non-zero status.
        Some(Command::Slurm) if commands::slurm::is_hook() => 0,
        _ => 1,
    };
    finish_command(execute_command(cli), error_exit_code)
}

fn finish_command(result: anyhow::Result<i32>, error_exit_code: i32) -> i32 {
    let exit_code = result.unwrap_or_else(|error| {
        log::report_fatal_error(&error);
        error_exit_code
    });
    log::flush_logs();
    exit_code
}

fn execute_command(cli: Cli) -> anyhow::Result<i32> {
    if let Ok(paths) = cli.after_abort.try_into() {
        return commands::restore::restore_after_abort(paths);
    }
    if let Some(task) = &cli.diagnose_worker {
        return commands::diagnose::worker::execute_task(task);
    }
    let command = cli.command.as_ref().unwrap_or(&Command::Serve);
    let load = || load_context(&cli.settings, command);
    match command {
        Command::Serve => service::run_service(load()?)?,
        Command::Status(args) => return commands::status::run_status(&load()?, args),
        Command::Health(args) => return commands::health::run_health_check(&load()?, args),
        Command::Diagnose(args) => return commands::diagnose::run_diagnostic(&load()?, args),
        Command::Report(args) => commands::report::write_report(&load()?, args)?,
        Command::CheckConfig => commands::check_config::run_check_config(&load()?)?,
        Command::Run(args) => return commands::run::run_command(&load()?, args),
        Command::Tune(args) => return commands::tune::run_tune(&load()?, args),
        Command::Hold(args) => commands::hold::create_holds(&load()?, args)?,
        Command::Unhold { gpus, owner } => {
            commands::hold::release_holds(&load()?, &gpus.ids, owner.name.as_deref())?
        }
        Command::Slurm => commands::slurm::run_hook(&load()?)?,
        Command::Restore { gpus } => commands::restore::run_restore(&load()?, &gpus.ids)?,
        Command::Selftest { gpu, json } => commands::selftest::run_selftest(&load()?, gpu, *json)?,
        Command::Detach => commands::detach::set_detached_and_wait(&load()?, true)?,
        Command::Attach => commands::detach::set_detached_and_wait(&load()?, false)?,
        Command::Targets(args) => return commands::targets::run_targets(&load()?, args),
        Command::Completions { shell } => commands::manual::print_completions(*shell)?,
        Command::Man => commands::manual::print_man_page()?,
    }
    Ok(0)
}

/// An error in these top-level keys of the config file prevents neither a restore (invariant 4), nor
/// the record of a job, nor `status`.
const NONESSENTIAL_KEYS: &[&str] = &[
    "compat",
    "dcgm",
    "health",
    "listen",
    "log",
    "metrics",
    "otlp",
    "poll",
    "standby",
    "web",
    "workloads",
];

fn load_context(flags: &SettingsArgs, command: &Command) -> anyhow::Result<AppContext> {
    let mut config_path = flags.get_config_path();
    if let (Command::Run(_) | Command::Tune(_), Some(path)) = (command, &config_path)
        && let Some(sudo_user) = commands::run::sudo::SudoUser::from_environment()?
    {
        config_path = Some(sudo_user.resolve_trusted_config(path)?);
    }
    let sources = ConfigSources::new(config_path, flags.get_overrides());
    let config_text = sources.read_file()?;
    let config = match sources.parse(&config_text) {
        Err(error) if !matches!(command, Command::Serve | Command::CheckConfig) => {
            let is_tolerant =
                matches!(command, Command::Restore { .. } | Command::Slurm | Command::Status(_));
            let ignored_keys = if is_tolerant { NONESSENTIAL_KEYS } else { &[] };
            // Ignore no valid key, unless several are invalid.
            let parse_without = |keys| sources.parse_without_policy(&config_text, keys);
            let mut key_sets = std::iter::once(&[][..]).chain(ignored_keys.chunks(1));
            let config = key_sets.find_map(|keys| parse_without(keys).ok());
            let config = config.map_or_else(|| parse_without(ignored_keys), Ok)?;
            // Invariant 10: the invalid part of the policy may set `enforce.mode` to `dry-run`.
            let is_writer = match command {
                Command::Run(args) => commands::run::has_setting(&args.to_rule()),
                command => matches!(command, Command::Selftest { .. } | Command::Tune(_)),
            };
            let has_mode_flag = sources.has_flag("enforce.mode") && config.enforce.mode != Mode::On;
            if is_writer && !has_mode_flag {
                bail!("{error:#}; correct the policy, or add --enforce=off to write without it");
            }
            log::print_message(&format!(
                "ignoring the invalid part of the configuration: {error:#}"
            ));
            config
        }
        parsed => parsed?,
    };
    log::init_logging(
        &config.log,
        !matches!(command, Command::Serve | Command::Run(_) | Command::Restore { .. }),
    );
    Ok(AppContext { sources, config_text, config, demo_gpu_count: flags.demo })
}
