//! `gpuwarden run`: samples the GPUs while a command runs, optionally with their settings pinned.

mod acquisition;
mod child;
mod runner;
mod sampler;
mod selection;
mod statistics;
pub(crate) mod sudo;

use anyhow::ensure;
pub(super) use child::EXIT_CODE_INTERRUPTED;
use gpuwarden_enforcer::Mode;
pub(super) use runner::Runner;
pub(crate) use runner::has_setting;
pub(super) use statistics::StabilityResult;

use crate::{cli::args::RunArgs, log::print_message, service::AppContext};

const EXIT_CODE_UNSTABLE: i32 = 3;

pub(crate) fn run_command(context: &AppContext, args: &RunArgs) -> anyhow::Result<i32> {
    let rule = args.to_rule();
    // Unless `--enforce=dry-run` was passed, fail, so that a benchmark does not run unpinned.
    ensure!(
        !has_setting(&rule)
            || context.config.enforce.mode != Mode::DryRun
            || context.sources.has_flag("enforce.mode"),
        "cannot pin settings while enforce.mode is dry-run; add --enforce=off to pin"
    );
    let mut runner = Runner::open(context, &args.options, has_setting(&rule))?;
    let result = runner.execute_run(rule, args.require_stable || args.options.json.is_some())?;
    for (gpu, stats) in runner.gpus.iter().zip(&result.gpu_stats) {
        print_message(&format!("{gpu}: {stats}"));
    }
    let report = args.options.json.as_ref().map_or_default(|_| runner.build_json_report(&result));
    runner.finish_session(&report, result.child_exit.is_interrupted)?;
    Ok(match result.child_exit.exit_code {
        0 if !result.is_restored => 1,
        0 if args.require_stable && result.get_stability() != Some(StabilityResult::Held) => {
            EXIT_CODE_UNSTABLE
        }
        exit_code => exit_code,
    })
}
