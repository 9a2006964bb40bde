//! Flags and subcommands. The help, the man page and the completions are generated from this file.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{
    Args, Parser, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use gpuwarden_code_targets::GpuTarget;
use gpuwarden_device::GpuId;
use gpuwarden_enforcer::{ClockValue, HoldScope, Rule};

const SETTINGS_HELP_TEXT: &str = "\
Every setting can also be set by a GPUWARDEN_* variable, such as GPUWARDEN_POLL__INTERVAL=5s, or
in the config file. Flags override variables, and variables override the file.

Examples:
  gpuwarden --demo                           serve eight simulated GPUs on port 9400
  gpuwarden --enforce                        restore any clock that drifts from its original value
  sudo gpuwarden run --sm 1410 -- ./bench    pin the SM clock while ./bench runs";

/// A Prometheus exporter for GPUs that monitors their clock settings and can enforce them
#[derive(Parser)]
#[command(name = "gpuwarden", version, after_help = SETTINGS_HELP_TEXT)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) settings: SettingsArgs,
    /// From the service's SIGABRT handler: state_dir, nvidia.library, sysfs and procfs
    #[arg(long, hide = true, num_args = 4)]
    pub(crate) after_abort: Vec<PathBuf>,
    /// From `diagnose`: the task of its child process
    #[arg(long, hide = true)]
    pub(crate) diagnose_worker: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Settings")]
pub(crate) struct SettingsArgs {
    /// A TOML file, or YAML if it is named *.yaml or *.yml [default: $GPUWARDEN_CONFIG, or /etc/gpuwarden/config.toml if present]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,

    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    /// HOST:PORT, [IPV6]:PORT, or :PORT for every interface [default: 0.0.0.0:9400]
    #[arg(
        long,
        global = true,
        value_name = "ADDR",
        visible_alias = "web.listen-address",
        verbatim_doc_comment
    )]
    listen: Option<String>,

    /// TLS and basic authentication, in the format of Prometheus's exporter-toolkit
    #[arg(long = "web.config.file", global = true, value_name = "FILE")]
    web_config_file: Option<String>,

    /// Use this many simulated GPUs instead of the node's GPUs; 8 if no count is given
    #[arg(long, global = true, value_name = "GPUS", num_args = 0..=1, require_equals = true, default_missing_value = "8", value_parser = value_parser!(u32).range(1..=2048))]
    pub(crate) demo: Option<u32>,

    /// Correct clocks that drift; dry-run only reports what it would write [default: off]
    #[arg(long, global = true, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "on", value_parser = ["on", "dry-run", "off"], ignore_case = true)]
    enforce: Option<String>,

    /// The minimum severity of log messages [default: info]
    #[arg(long = "log.level", global = true, value_name = "LEVEL", value_parser = ["error", "warn", "info", "debug"], ignore_case = true)]
    log_level: Option<String>,

    /// The format of the log [default: text]
    #[arg(long = "log.format", global = true, value_name = "FORMAT", value_parser = ["text", "json"], ignore_case = true)]
    log_format: Option<String>,
}

impl SettingsArgs {
    /// Returns `--config`, or else `GPUWARDEN_CONFIG`. An empty variable counts as unset.
    pub(crate) fn get_config_path(&self) -> Option<PathBuf> {
        let variable = std::env::var_os("GPUWARDEN_CONFIG").filter(|path| !path.is_empty());
        self.config.clone().or(variable.map(PathBuf::from))
    }

    pub(crate) fn get_overrides(&self) -> Vec<(&'static str, String)> {
        let flags = [
            ("listen", &self.listen),
            ("web.config_file", &self.web_config_file),
            ("enforce.mode", &self.enforce),
            ("log.level", &self.log_level),
            ("log.format", &self.log_format),
        ];
        flags.into_iter().filter_map(|(key, value)| Some((key, value.clone()?))).collect()
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Poll the GPUs and serve their metrics (the default)
    Serve,
    /// Show the GPUs, their health and their workloads; needs no running service
    Status(StatusArgs),
    /// Print a one-line health summary; exits 0 if the GPUs are usable, 1 if one has failed, 2 if unknown
    Health(HealthArgs),
    /// Run kernels that check idle NVIDIA GPUs; exits 0 if they pass, 1 if one fails, 2 if one cannot be checked
    Diagnose(DiagnoseArgs),
    /// Write the evidence for a vendor or a bug report, as JSON; has no secret and no workload's name
    Report(ReportArgs),
    /// Validate the configuration and show each GPU's resolved targets; writes nothing
    CheckConfig,
    /// Run a command and report clock stability; optionally pins the clocks first and restores them afterwards
    Run(RunArgs),
    /// Repeat a command at several SM clocks, and recommend the one that uses the least energy; writes to the GPU
    Tune(TuneArgs),
    /// Suspend enforcement on GPUs for a duration
    Hold(HoldArgs),
    /// Release one owner's holds before they expire
    Unhold {
        #[command(flatten)]
        gpus: GpuSelectionArgs,
        #[command(flatten)]
        owner: HoldOwnerArgs,
    },
    /// Record a Slurm job's GPUs; set gpuwarden as both Prolog and Epilog in slurm.conf
    Slurm,
    /// Restore the original value of every setting that gpuwarden has changed
    Restore {
        #[command(flatten)]
        gpus: GpuSelectionArgs,
    },
    /// Test each clock and power control of one idle GPU, restore it, and report the results; writes to the GPU
    Selftest {
        /// An index, a UUID or a PCI address
        #[arg(long, value_name = "ID")]
        gpu: GpuId,
        /// Print the results as JSON
        #[arg(long)]
        json: bool,
    },
    /// Make the running service close its driver handles, for a GPU reset, a MIG change or an upgrade
    Detach,
    /// Make the service reopen its driver handles
    Attach,
    /// Show each GPU's code target, or whether programs, libraries and wheels will run on it
    Targets(TargetsArgs),
    /// Print a shell's completion script
    Completions {
        /// The shell to generate completions for
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
}

#[derive(Args)]
pub(crate) struct GpuSelectionArgs {
    /// An index, a UUID or a PCI address; repeat it or use commas [default: every GPU]
    #[arg(long = "gpu", value_name = "ID", value_delimiter = ',')]
    pub(crate) ids: Vec<GpuId>,
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    pub(crate) gpus: GpuSelectionArgs,
    /// Show only the GPUs of this running Slurm or PBS job, and its usage so far
    #[arg(long, value_name = "ID", conflicts_with = "ids")]
    pub(crate) job: Option<String>,
    /// Refresh the output every second; q quits
    #[arg(long)]
    pub(crate) watch: bool,
    /// Print all data as JSON, in the format of /api/v1/gpus
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct TargetsArgs {
    /// Directories, wheels, executables, libraries, objects, cubins, code objects or PTX
    #[arg(value_name = "PATH")]
    pub(crate) paths: Vec<PathBuf>,
    /// Check against this target, such as sm_120 or gfx942:xnack-, instead of the node's GPUs; repeat it or use commas
    #[arg(long, value_name = "TARGET", value_delimiter = ',')]
    pub(crate) arch: Vec<GpuTarget>,
    /// Print the results as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct HoldArgs {
    #[command(flatten)]
    pub(crate) gpus: GpuSelectionArgs,
    /// The duration of the hold, such as 90m or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(crate) duration: Duration,
    /// Hold only these settings, and continue to enforce the others
    #[arg(long, value_name = "SETTINGS", value_parser = PossibleValuesParser::new(["clocks", "power"]).try_map(|text| text.parse::<HoldScope>()))]
    pub(crate) only: Option<HoldScope>,
    #[command(flatten)]
    pub(crate) owner: HoldOwnerArgs,
}

#[derive(Args)]
pub(crate) struct HoldOwnerArgs {
    /// The owner of the hold; unhold releases only the holds with the same owner [default: none]
    #[arg(long = "owner", value_name = "NAME", value_parser = parse_owner_name)]
    pub(crate) name: Option<String>,
}

fn parse_owner_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._@-".contains(c);
    if (1..=64).contains(&text.len()) && text.chars().all(is_allowed) {
        Ok(text.into())
    } else {
        Err("--owner must have 1 to 64 letters, digits, dots, hyphens, underscores or @ signs")
    }
}

#[derive(Args)]
#[command(mut_arg("ids", |ids| ids.help("An index, a UUID or a PCI address; repeat it or use commas [default: CUDA_VISIBLE_DEVICES, or every GPU]")))]
pub(crate) struct DiagnoseArgs {
    #[command(flatten)]
    pub(crate) gpus: GpuSelectionArgs,
    /// Repeat the check under full load for this long, such as 60s; at most 24h
    #[arg(long, value_name = "DURATION", value_parser = parse_load_duration)]
    pub(crate) duration: Option<Duration>,
    /// Exit with 1 for a warning too
    #[arg(long)]
    pub(crate) strict: bool,
    /// Print the results as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

fn parse_load_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    anyhow::ensure!(duration <= Duration::from_hours(24), "--duration must be at most 24h");
    Ok(duration)
}

#[derive(Args)]
pub(crate) struct ReportArgs {
    #[command(flatten)]
    pub(crate) gpus: GpuSelectionArgs,
    /// The file to write [default: standard output]
    pub(crate) file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct HealthArgs {
    /// Fail if the node has fewer GPUs than this
    #[arg(long, value_name = "N")]
    pub(crate) expect: Option<usize>,
    /// Also fail if a GPU is degraded
    #[arg(long)]
    pub(crate) strict: bool,
    /// Print every GPU's health status and faults as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Clear the active faults after a repair; a fault whose cause persists is set again
    #[arg(long)]
    pub(crate) clear: bool,
    /// With --clear, also accept the current PCIe link and NVLinks as the baseline, until the next boot
    #[arg(long, requires = "ids")]
    pub(crate) accept_links: bool,
    /// The GPU to clear: an index, a UUID or a PCI address [default: every GPU]
    #[arg(long = "gpu", value_name = "ID", value_delimiter = ',', requires = "clear")]
    pub(crate) ids: Vec<GpuId>,
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// The SM clock: MHz, max, default or original
    #[arg(long, value_name = "CLOCK")]
    sm: Option<ClockValue>,
    /// A ceiling for the SM clock in MHz, below which an idle GPU can still clock down
    #[arg(long, value_name = "MHZ", conflicts_with = "sm", value_parser = ClockValue::parse_ceiling)]
    sm_at_most: Option<ClockValue>,
    /// The memory clock: MHz, max, default or original
    #[arg(long, value_name = "CLOCK")]
    memory: Option<ClockValue>,
    /// The power limit: watts, max, default or original
    #[arg(long, value_name = "WATTS", value_parser = ClockValue::parse_watts)]
    power_limit: Option<ClockValue>,
    /// Exit with status 3 if the command succeeds, but a clock was unstable or a GPU stayed idle
    #[arg(long)]
    pub(crate) require_stable: bool,
    #[command(flatten)]
    pub(crate) options: RunOptions,
}

impl RunArgs {
    pub(crate) fn to_rule(&self) -> Rule {
        let Self { sm, sm_at_most, memory, power_limit, .. } = *self;
        let mig = self.options.mig;
        Rule { sm, sm_at_most, memory, power_limit_watts: power_limit, mig, ..Rule::default() }
    }
}

#[derive(Args)]
#[command(mut_arg("ids", |ids| ids.required(true).help("An index, a UUID or a PCI address; repeat it or use commas")))]
pub(crate) struct TuneArgs {
    /// How much longer the command may take than at the current settings
    #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = parse_slowdown)]
    pub(crate) max_slowdown: f64,
    /// How often the command may run, including the warm-up and the two baseline runs
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = value_parser!(u8).range(4..=100))]
    pub(crate) max_runs: u8,
    #[command(flatten)]
    pub(crate) options: RunOptions,
}

/// Returns a ratio. The percent sign is required, since 0.05 could mean either.
fn parse_slowdown(text: &str) -> Result<f64, &'static str> {
    match text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok()) {
        Some(percent @ 0.0..=1000.0) => Ok(percent / 100.0),
        _ => Err("expected a percentage from 0% to 1000%, such as 5%"),
    }
}

#[derive(Args)]
pub(crate) struct RunOptions {
    /// An index, a UUID or a PCI address; repeat it or use commas [default: CUDA_VISIBLE_DEVICES, or every GPU]
    #[arg(long = "gpu", value_name = "ID", value_delimiter = ',')]
    pub(crate) ids: Vec<GpuId>,
    /// Wait until no other workload uses the GPUs to be changed, indefinitely or with a timeout such as --wait=10m
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, value_parser = humantime::parse_duration)]
    pub(crate) wait: Option<Option<Duration>>,
    /// Change a GPU even if another workload is using it
    #[arg(long)]
    pub(crate) force: bool,
    /// Write the results, the measurements and the clock trace to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
    /// Allow a GPU in MIG mode; all of its MIG instances share its clocks
    #[arg(long)]
    pub(crate) mig: bool,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
}
