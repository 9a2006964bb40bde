//! `gpuwarden tune`: repeats a command under several SM clock ceilings, and recommends the one that
//! uses the least energy.

mod output;
mod search;

use anyhow::{Context, ensure};
use gpuwarden_enforcer::{ClockValue, Mode, Rule};
use search::{ClockSearch, Measurement};
use serde_json::{Value, json};

use super::run::{Runner, StabilityResult};
use crate::{
    cli::{args::TuneArgs, output::write_stdout},
    log::print_message,
    service::AppContext,
};

const EXIT_CODE_NO_RECOMMENDATION: i32 = 3;
/// The distance between the clocks of a GPU that accepts any value in its range.
const DEFAULT_CLOCK_STEP_MHZ: usize = 15;

struct Tuner<'a> {
    runner: Runner<'a>,
    args: &'a TuneArgs,
    /// The report of each run so far, as `run --json` writes it.
    run_reports: Vec<Value>,
    /// The exit status of the last run, if a signal has ended it.
    signal_exit_code: Option<i32>,
}

impl Tuner<'_> {
    /// Runs the command once, and returns its measurement and its mean clock.
    fn measure_run(
        &mut self,
        purpose: &str,
        sm_mhz: Option<u32>,
    ) -> anyhow::Result<(Measurement, f64)> {
        let description = sm_mhz.map_or(purpose.into(), |mhz| format!("{mhz} MHz"));
        let run_number = self.run_reports.len() + 1;
        print_message(&format!(
            "run {run_number} of at most {}: {description}",
            self.args.max_runs
        ));
        let rule = Rule {
            sm_at_most: sm_mhz.map(ClockValue::Exact),
            mig: self.args.options.mig,
            ..Rule::default()
        };
        let result = self.runner.execute_run(rule, true)?;
        let mut report = self.runner.build_json_report(&result);
        report["purpose"] = purpose.into();
        self.run_reports.push(report);
        self.signal_exit_code = result.child_exit.get_signal_exit_code();
        ensure!(result.is_restored, "the settings could not be restored after run {run_number}");
        ensure!(self.signal_exit_code.is_none(), "a signal ended run {run_number}");
        let exit_code = result.child_exit.exit_code;
        ensure!(exit_code == 0, "the command failed with status {exit_code} in run {run_number}");

        let seconds = result.duration.as_secs_f64();
        let all_stats = &result.gpu_stats;
        let joules =
            all_stats.iter().map(|stats| stats.estimate_joules(seconds)).sum::<Option<f64>>();
        let joules = joules
            .filter(|joules| *joules > 0.0)
            .context("the GPU reports neither energy nor power")?;
        let mean_clocks =
            all_stats.iter().map(|stats| stats.get_mean_sm_mhz()).collect::<Option<Vec<_>>>();
        let mean_clocks = mean_clocks
            .with_context(|| format!("a selected GPU had no load in run {run_number}"))?;
        let is_clock_stable = result.get_stability() == Some(StabilityResult::Held);
        print_message(&format!("  {seconds:.2} s, {joules:.0} J"));
        Ok((
            Measurement { sm_mhz, seconds, joules, is_clock_stable },
            mean_clocks.into_iter().fold(0.0, f64::max),
        ))
    }

    fn search_clocks(&mut self) -> anyhow::Result<ClockSearch> {
        let clocks = self.list_clocks()?;
        self.measure_run("warm-up", None)?;
        let (baseline, baseline_mhz) = self.measure_run("baseline", None)?;
        let mut search = ClockSearch::new(&clocks, baseline, baseline_mhz, self.args.max_slowdown);
        while self.run_reports.len() + 1 < self.args.max_runs.into()
            && let Some(sm_mhz) = search.choose_next_clock()
        {
            search.measurements.push(self.measure_run("search", Some(sm_mhz))?.0);
        }
        search.measurements.push(self.measure_run("baseline", None)?.0);
        Ok(search)
    }

    /// Returns the SM clocks that the GPUs support at their current memory clock.
    fn list_clocks(&self) -> anyhow::Result<Vec<u32>> {
        let gpu = &self.runner.gpus[0];
        ensure!(
            self.runner.gpus.iter().all(|other| other.name == gpu.name),
            "the selected GPUs must be of one model, since they get the same clock"
        );
        let inputs = self.runner.get_target_inputs();
        let limits = &inputs.limits;
        if let Some(reason) = limits.read_only_reason.or(limits.unsupported_reasons.sm) {
            anyhow::bail!("{gpu}: {reason}");
        }
        let (min_mhz, max_mhz) = inputs
            .get_sm_range()
            .with_context(|| format!("{gpu}: the driver reports no SM clock range"))?;
        let clocks = limits.list_sm_clocks(inputs.settings.direct_values.memory);
        Ok(match clocks {
            [] => (min_mhz..=max_mhz).step_by(DEFAULT_CLOCK_STEP_MHZ).collect(),
            clocks => clocks.into(),
        })
    }
}

/// Returns 0 with a recommendation, and `EXIT_CODE_NO_RECOMMENDATION` after a complete search
/// without one.
pub(crate) fn run_tune(context: &AppContext, args: &TuneArgs) -> anyhow::Result<i32> {
    ensure!(
        context.config.enforce.mode != Mode::DryRun,
        "cannot tune while enforce.mode is dry-run; add --enforce=off to tune"
    );
    let runner = Runner::open(context, &args.options, true)?;
    let mut tuner = Tuner { runner, args, run_reports: Vec::new(), signal_exit_code: None };
    let search_result = tuner.search_clocks();
    let Tuner { runner, run_reports, signal_exit_code, .. } = tuner;

    let mut report =
        json!({"max_slowdown": args.max_slowdown, "runs": run_reports, "recommendation": null});
    let mut exit_code = EXIT_CODE_NO_RECOMMENDATION;
    let text = match &search_result {
        Ok(search) => {
            report["clocks"] = json!(search.list_results());
            report["noise"] = search.estimate_noise().into();
            let recommendation = search.recommend_clock();
            let table = output::format_results(search, recommendation.ok().map(|best| best.sm_mhz));
            let noise_percent = search.estimate_noise() * 100.0;
            match recommendation {
                Ok(best) => {
                    let rule = output::format_rule(&runner.gpus[0], best.sm_mhz);
                    report["recommendation"] = json!(best);
                    report["recommendation"]["rule"] = rule.as_str().into();
                    exit_code = 0;
                    format!(
                        "{table}\nA ceiling of {} MHz used {:.1}% less energy, with {:+.1}% time. The noise is {noise_percent:.1}%. To apply it, put this before your other rules, since only the first match applies:\n\n{rule}",
                        best.sm_mhz,
                        best.saving * 100.0,
                        best.slowdown * 100.0,
                    )
                }
                Err(reason) => {
                    report["reason"] = reason.into();
                    format!(
                        "{table}\nNo clock is recommended: {reason}. The noise is {noise_percent:.1}%.\n"
                    )
                }
            }
        }
        Err(error) => {
            report["reason"] = format!("{error:#}").into();
            String::new()
        }
    };
    write_stdout(text)?;
    runner.finish_session(&report, signal_exit_code == Some(super::run::EXIT_CODE_INTERRUPTED))?;
    match (search_result, signal_exit_code) {
        (_, Some(exit_code)) => Ok(exit_code),
        (result, None) => result.context("no clock is recommended").map(|_| exit_code),
    }
}
