//! The command line under the name `dcgm-exporter`: that program's flags and variables, mapped to
//! gpuwarden's settings.

use std::{ffi::OsString, path::Path};

use clap::{Arg, ArgAction, ArgMatches, Command, builder::FalseyValueParser};

use super::commands::check_config::run_check_config;
use crate::{
    config::ConfigSources,
    log,
    metrics::DEFAULT_COUNTERS_PATH,
    service::{AppContext, run_service},
};

const PROGRAM_NAME: &str = "dcgm-exporter";

/// What an option of dcgm-exporter does here.
#[derive(Clone, Copy)]
enum OptionEffect {
    /// Its value is that of this setting.
    Value(&'static str),
    /// A switch that gives the setting this value.
    Switch(&'static str, &'static str),
    /// A switch that `build_settings` reads.
    CustomSwitch,
    /// A list that `build_settings` reads.
    CustomList,
    /// It would change the series, so a warning is logged, unless it has this default value.
    Unsupported(&'static str),
    /// It has no meaning without DCGM, or gpuwarden always does it.
    Ignored,
}

/// The long flag, the short flag and the variable of each option.
#[rustfmt::skip]
const OPTIONS: &[(&str, Option<char>, &str, OptionEffect)] = {
    use OptionEffect::*;
    &[
        ("collectors", Some('f'), "DCGM_EXPORTER_COLLECTORS", Value("dcgm.counters")),
        ("address", Some('a'), "DCGM_EXPORTER_LISTEN", Value("listen")),
        ("web-config-file", None, "DCGM_EXPORTER_WEB_CONFIG_FILE", Value("web.config_file")),
        ("web-read-timeout", None, "DCGM_EXPORTER_WEB_READ_TIMEOUT", Value("web.read_timeout")),
        ("log-format", None, "DCGM_EXPORTER_LOG_FORMAT", Value("log.format")),
        ("pod-resources-kubelet-socket", None, "DCGM_POD_RESOURCES_KUBELET_SOCKET", Value("workloads.kubelet_socket")),
        ("hpc-job-mapping-dir", None, "DCGM_HPC_JOB_MAPPING_DIR", Value("dcgm.job_mapping_dir")),
        ("no-hostname", Some('n'), "DCGM_EXPORTER_NO_HOSTNAME", Switch("dcgm.host_label", "")),
        ("replace-blanks-in-model-name", None, "DCGM_EXPORTER_REPLACE_BLANKS_IN_MODEL_NAME", Switch("dcgm.replace_blanks", "true")),
        ("debug", None, "DCGM_EXPORTER_DEBUG", Switch("log.level", "debug")),
        ("kubernetes-enable-pod-uid", None, "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID", Switch("dcgm.pod_uid", "true")),
        ("kubernetes", Some('k'), "DCGM_EXPORTER_KUBERNETES", CustomSwitch),
        ("kubernetes-enable-pod-labels", None, "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS", CustomSwitch),
        ("kubernetes-pod-label-allowlist-regex", None, "DCGM_EXPORTER_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", CustomList),
        ("config-file", None, "DCGM_EXPORTER_CONFIG_FILE", Unsupported("")),
        ("configmap-data", Some('m'), "DCGM_EXPORTER_CONFIGMAP_DATA", Unsupported("none")),
        ("devices", Some('d'), "DCGM_EXPORTER_DEVICES_STR", Unsupported("f")),
        ("use-old-namespace", Some('o'), "DCGM_EXPORTER_USE_OLD_NAMESPACE", Unsupported("false")),
        ("kubernetes-virtual-gpus", None, "KUBERNETES_VIRTUAL_GPUS", Unsupported("false")),
        ("container-labels", None, "DCGM_EXPORTER_CONTAINER_LABELS", Unsupported("false")),
        ("web-systemd-socket", None, "DCGM_EXPORTER_SYSTEMD_SOCKET", Unsupported("false")),
        ("fake-gpus", None, "DCGM_EXPORTER_USE_FAKE_GPUS", Ignored),
        ("enable-pprof", None, "DCGM_EXPORTER_ENABLE_PPROF", Ignored),
        ("dump-enabled", None, "DCGM_EXPORTER_DUMP_ENABLED", Ignored),
        ("remote-hostengine-info", Some('r'), "DCGM_REMOTE_HOSTENGINE_INFO", Ignored),
        ("collect-interval", Some('c'), "DCGM_EXPORTER_INTERVAL", Ignored),
        ("switch-devices", Some('s'), "DCGM_EXPORTER_OTHER_DEVICES_STR", Ignored),
        ("cpu-devices", Some('p'), "DCGM_EXPORTER_CPU_DEVICES_STR", Ignored),
        ("xid-count-window-size", Some('x'), "DCGM_EXPORTER_XID_COUNT_WINDOW_SIZE", Ignored),
        ("clock-events-count-window-size", None, "DCGM_EXPORTER_CLOCK_EVENTS_COUNT_WINDOW_SIZE", Ignored),
        ("kubernetes-gpu-id-type", None, "DCGM_EXPORTER_KUBERNETES_GPU_ID_TYPE", Ignored),
        ("kubernetes-enable-dra", None, "KUBERNETES_ENABLE_DRA", Ignored),
        ("nvidia-resource-names", None, "NVIDIA_RESOURCE_NAMES", Ignored),
        ("web-write-timeout", None, "DCGM_EXPORTER_WEB_WRITE_TIMEOUT", Ignored),
        ("enable-dcgm-log", None, "DCGM_EXPORTER_ENABLE_DCGM_LOG", Ignored),
        ("dcgm-log-level", None, "DCGM_EXPORTER_DCGM_LOG_LEVEL", Ignored),
        ("disable-startup-validate", None, "DISABLE_STARTUP_VALIDATE", Ignored),
        ("enable-gpu-bind-unbind-watch", None, "DCGM_EXPORTER_ENABLE_GPU_BIND_UNBIND_WATCH", Ignored),
    ]
};

/// Whether the binary was started under dcgm-exporter's name.
pub(super) fn is_invoked_as_dcgm_exporter() -> bool {
    let program_path = std::env::args_os().next().unwrap_or_default();
    Path::new(&program_path).file_name().is_some_and(|name| name == PROGRAM_NAME)
}

fn build_command() -> Command {
    let build_argument = |&(long, short, variable, effect): &(&'static str, _, &'static str, _)| {
        let argument =
            Arg::new(long).long(long).short(short as Option<char>).env(variable).global(true);
        let argument = argument.value_name("VALUE").hide_env_values(true);
        let optional_value = argument.clone().num_args(0..=1).default_missing_value("true");
        let switch =
            optional_value.clone().require_equals(true).value_parser(FalseyValueParser::new());
        match effect {
            OptionEffect::Value(key) => argument.help(format!("Sets {key}")),
            OptionEffect::Switch(key, value) => switch.help(format!("Sets {key} to {value:?}")),
            OptionEffect::CustomSwitch => switch,
            OptionEffect::CustomList => argument.action(ArgAction::Append).value_delimiter(','),
            OptionEffect::Unsupported(_) | OptionEffect::Ignored => optional_value.hide(true),
        }
    };
    Command::new(PROGRAM_NAME)
        .about("gpuwarden, with the flags, variables and metrics of dcgm-exporter; it never writes to a GPU")
        .version(concat!("(gpuwarden) ", env!("CARGO_PKG_VERSION")))
        .args_override_self(true)
        .args(OPTIONS.iter().map(build_argument))
        .subcommand(Command::new("check-config").about("List which lines of the counters file are served"))
}

/// Returns the settings, and a warning for each option that has no effect.
fn build_settings(matches: &ArgMatches) -> (ConfigSources, Vec<String>) {
    let is_on = |long| matches.get_one::<bool>(long) == Some(&true);
    let get_text = |long| matches.get_one::<String>(long).filter(|text| !text.is_empty());
    let mut flags = Vec::new();
    let mut warnings = Vec::new();
    for &(long, _, variable, effect) in OPTIONS {
        match effect {
            OptionEffect::Value(key) => {
                flags.extend(get_text(long).map(|text| (key, text.clone().into())))
            }
            OptionEffect::Switch(key, value) if is_on(long) => flags.push((key, value.into())),
            OptionEffect::Unsupported(default)
                if get_text(long).is_some_and(|text| text != default) =>
            {
                warnings.push(format!("--{long} ({variable}) is not supported, and has no effect"));
            }
            _ => {}
        }
    }
    if is_on("kubernetes-enable-pod-labels") {
        let patterns = matches.get_many::<String>("kubernetes-pod-label-allowlist-regex");
        let mut patterns: Vec<_> = patterns.into_iter().flatten().map(|text| text.trim()).collect();
        patterns.retain(|pattern| !pattern.is_empty());
        flags.push((
            "dcgm.pod_labels",
            if patterns.is_empty() { vec!["."] } else { patterns }.into(),
        ));
    }
    if !is_on("kubernetes") {
        flags.retain(|(key, _)| !key.starts_with("dcgm.pod_"));
        flags.push(("workloads.kubelet_socket", "".into()));
    }
    let defaults = vec![
        ("listen", ":9400".into()),
        // The image's root filesystem may be read-only.
        ("state_dir", "/dev/shm/gpuwarden".into()),
        ("metrics.include", vec!["DCGM_*"].into()),
        ("dcgm.counters", DEFAULT_COUNTERS_PATH.into()),
        // Releases after 4.8.2 have changed the spelling, and the replaced one may be either.
        ("dcgm.host_label", "both".into()),
    ];
    (ConfigSources::new_read_only(defaults, flags), warnings)
}

/// Go also accepts a long flag with one hyphen, which would otherwise parse as a short flag.
fn normalize_flag(argument: OsString) -> OsString {
    let text = argument.to_string_lossy();
    let name = text.split('=').next().and_then(|flag| flag.strip_prefix('-'));
    let is_long = OPTIONS.iter().any(|(long, ..)| Some(*long) == name);
    if is_long { ["-".as_ref(), argument.as_os_str()].into_iter().collect() } else { argument }
}

/// Runs the service or `check-config`, and returns the exit status.
pub(super) fn execute_command() -> anyhow::Result<i32> {
    let matches = build_command().get_matches_from(std::env::args_os().map(normalize_flag));
    let (sources, warnings) = build_settings(&matches);
    let config = sources.parse("")?;
    let is_check = matches.subcommand().is_some();
    log::init_logging(&config.log, is_check);
    let context = AppContext { sources, config_text: String::new(), config, demo_gpu_count: None };
    if is_check {
        warnings.iter().for_each(|warning| log::print_message(warning));
        run_check_config(&context)?;
    } else {
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        run_service(context)?;
    }
    Ok(0)
}
