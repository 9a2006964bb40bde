//! The configuration. In order of precedence: flags, `GPUWARDEN_*` variables, a file and defaults.

mod document;
mod listen;
mod sources;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, ensure};
pub use document::deserialize_config;
pub(crate) use document::{can_be_reread, read_text, read_text_with_limit};
use gpuwarden_enforcer::{Policy, impl_deserialize_for_enums};
pub(crate) use listen::ListenAddress;
use regex_lite::Regex;
use serde::Deserialize;
pub(crate) use sources::ConfigSources;

use crate::{accounting::sanitize_label_name, health::HealthOverrides};

/// The default of `poll.slow_interval`.
pub const DEFAULT_SLOW_INTERVAL: Duration = Duration::from_secs(10);

impl_deserialize_for_enums!(CompatMode, LogLevel, LogFormat);

/// The complete configuration. Each field is a key that `docs/configuration.md` describes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: ListenAddress,
    pub(crate) state_dir: PathBuf,
    /// The directory for what must outlast a reboot.
    pub(crate) data_dir: PathBuf,
    pub(crate) sysfs: PathBuf,
    pub(crate) procfs: PathBuf,
    pub(crate) compat: Vec<CompatMode>,
    /// Whether to omit the GPU series while an older service with the same `state_dir` exports
    /// them.
    pub(crate) standby: bool,
    pub(crate) log: LogConfig,
    pub(crate) web: WebConfig,
    pub(crate) nvidia: NvidiaConfig,
    pub(crate) poll: PollConfig,
    pub(crate) enforce: Policy,
    pub(crate) health: HealthConfig,
    pub(crate) workloads: WorkloadsConfig,
    pub(crate) dcgm: DcgmConfig,
    pub(crate) metrics: MetricsConfig,
    pub(crate) otlp: OtlpConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ListenAddress::default(),
            state_dir: "/run/gpuwarden".into(),
            data_dir: "/var/lib/gpuwarden".into(),
            sysfs: "/sys".into(),
            procfs: "/proc".into(),
            compat: Vec::new(),
            standby: false,
            log: LogConfig::default(),
            web: WebConfig::default(),
            nvidia: NvidiaConfig::default(),
            poll: PollConfig::default(),
            enforce: Policy::default(),
            health: HealthConfig::default(),
            workloads: WorkloadsConfig::default(),
            dcgm: DcgmConfig::default(),
            metrics: MetricsConfig::default(),
            otlp: OtlpConfig::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum CompatMode {
    Dcgm,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LogConfig {
    pub(crate) level: LogLevel,
    pub(crate) format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WebConfig {
    /// The TLS and basic authentication file, in the format of Prometheus's exporter-toolkit.
    pub(crate) config_file: Option<PathBuf>,
    pub(crate) max_connections: usize,
    #[serde(with = "humantime_serde")]
    pub(crate) read_timeout: Duration,
}

impl Default for WebConfig {
    fn default() -> Self {
        Self { config_file: None, max_connections: 256, read_timeout: Duration::from_secs(10) }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NvidiaConfig {
    pub(crate) library: PathBuf,
}

impl Default for NvidiaConfig {
    fn default() -> Self {
        Self { library: "libnvidia-ml.so.1".into() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PollConfig {
    #[serde(with = "humantime_serde")]
    pub(crate) interval: Duration,
    #[serde(with = "humantime_serde")]
    pub(crate) slow_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub(crate) hang_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub(crate) exit_after_down: Option<Duration>,
}

impl Default for PollConfig {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(1),
            slow_interval: DEFAULT_SLOW_INTERVAL,
            hang_timeout: Duration::from_secs(7),
            exit_after_down: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HealthConfig {
    pub(crate) kernel_log: PathBuf,
    pub(crate) expect_gpus: usize,
    /// Whether to maintain a condition on the Kubernetes Node named by `NODE_NAME`.
    pub(crate) node_condition: bool,
    /// The directory with the service account token and the cluster's CA certificate.
    pub(crate) credentials_dir: PathBuf,
    pub(crate) overrides: HealthOverrides,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            kernel_log: "/dev/kmsg".into(),
            expect_gpus: 0,
            node_condition: false,
            overrides: HealthOverrides::default(),
            credentials_dir: "/var/run/secrets/kubernetes.io/serviceaccount".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WorkloadsConfig {
    pub(crate) kubelet_socket: PathBuf,
    /// The directory whose log file names map container IDs to pods.
    pub(crate) container_logs: PathBuf,
    /// Per-process series for at most this many processes on each GPU.
    pub(crate) max_processes: usize,
    /// Claims of pods in these namespaces are not allocations, and their processes' usage is not
    /// attributed to those pods.
    pub(crate) system_namespaces: Vec<String>,
    /// The keys of the pod labels to export.
    pub(crate) pod_labels: Vec<String>,
    /// Whether to watch the pods for HAMi's allocations, even if no label is exported.
    pub(crate) hami: bool,
}

impl Default for WorkloadsConfig {
    fn default() -> Self {
        Self {
            kubelet_socket: "/var/lib/kubelet/pod-resources/kubelet.sock".into(),
            container_logs: "/var/log/containers".into(),
            max_processes: 0,
            system_namespaces: ["gpu-operator", "nvidia-gpu-operator", "nvidia-device-plugin"]
                .map(String::from)
                .into(),
            pod_labels: Vec::new(),
            hami: false,
        }
    }
}

impl WorkloadsConfig {
    fn validate_pod_labels(&self) -> anyhow::Result<()> {
        let mut keys_by_name = BTreeMap::new();
        for key in &self.pod_labels {
            let is_valid = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
            ensure!(
                !key.is_empty() && key.chars().all(is_valid),
                "workloads.pod_labels must list label keys such as team or app.kubernetes.io/name, got {key:?}"
            );
            let other_key = *keys_by_name.entry(sanitize_label_name(key)).or_insert(key);
            ensure!(
                other_key == key,
                "workloads.pod_labels has {other_key:?} and {key:?}, which give the same label name"
            );
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DcgmConfig {
    /// `Hostname`, `hostname`, `both`, or empty for no host label.
    pub(crate) host_label: String,
    /// A counters file of dcgm-exporter, which selects the fields.
    pub(crate) counters: Option<PathBuf>,
    /// Regular expressions for the keys of the pod labels to add to each series.
    pub(crate) pod_labels: Vec<String>,
    pub(crate) pod_uid: bool,
    /// Whether `modelName` has hyphens for spaces.
    pub(crate) replace_blanks: bool,
    /// The directory whose files name the jobs for `hpc_job`.
    pub(crate) job_mapping_dir: Option<PathBuf>,
}

impl Default for DcgmConfig {
    fn default() -> Self {
        Self {
            host_label: "Hostname".into(),
            counters: None,
            pod_labels: Vec::new(),
            pod_uid: false,
            replace_blanks: false,
            job_mapping_dir: None,
        }
    }
}

impl DcgmConfig {
    pub(crate) fn compile_label_patterns(&self) -> anyhow::Result<Vec<Regex>> {
        let compile_pattern = |pattern: &String| {
            Regex::new(pattern)
                .with_context(|| format!("dcgm.pod_labels has an invalid pattern {pattern:?}"))
        };
        self.pod_labels.iter().map(compile_pattern).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MetricsConfig {
    /// Wildcards for metric names. An empty list includes every metric.
    pub(crate) include: Vec<String>,
    pub(crate) exclude: Vec<String>,
    #[serde(with = "humantime_serde")]
    pub(crate) peak_power_window: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct OtlpConfig {
    pub(crate) endpoint: String,
    #[serde(with = "humantime_serde")]
    pub(crate) interval: Option<Duration>,
}

impl Config {
    /// Whether any series has dcgm-exporter's names.
    pub(crate) fn has_dcgm_fields(&self) -> bool {
        self.compat.contains(&CompatMode::Dcgm) || self.dcgm.counters.is_some()
    }

    /// Whether any setting needs this node's pods from the API server.
    pub(crate) fn needs_pod_watch(&self) -> bool {
        let Self { workloads, dcgm, .. } = self;
        workloads.hami
            || dcgm.pod_uid
            || !workloads.pod_labels.is_empty()
            || !dcgm.pod_labels.is_empty()
    }

    fn validate_values(&self) -> anyhow::Result<()> {
        const MAX_DURATION: Duration = Duration::from_hours(24);
        for (key, duration) in [
            ("poll.interval", self.poll.interval),
            ("poll.slow_interval", self.poll.slow_interval),
            ("poll.hang_timeout", self.poll.hang_timeout),
            ("poll.exit_after_down", self.poll.exit_after_down.unwrap_or(MAX_DURATION)),
            ("metrics.peak_power_window", self.metrics.peak_power_window.unwrap_or(MAX_DURATION)),
            ("otlp.interval", self.otlp.interval.unwrap_or(MAX_DURATION)),
            ("enforce.window", self.enforce.window),
            ("web.read_timeout", self.web.read_timeout),
        ] {
            ensure!(
                (Duration::from_millis(1)..=MAX_DURATION).contains(&duration),
                "{key} must be from 1ms to 24h, got {duration:?}"
            );
        }
        for (key, count, allowed_range) in [
            ("enforce.max_corrections", self.enforce.max_corrections as usize, 1..=1000),
            ("health.expect_gpus", self.health.expect_gpus, 0..=1000),
            ("web.max_connections", self.web.max_connections, 1..=10_000),
            ("workloads.max_processes", self.workloads.max_processes, 0..=1000),
        ] {
            ensure!(
                allowed_range.contains(&count),
                "{key} must be from {} to {}, got {count}",
                allowed_range.start(),
                allowed_range.end()
            );
        }
        // With a relative path, the journal that a command finds would depend on its working
        // directory.
        for (key, path) in [("state_dir", &self.state_dir), ("data_dir", &self.data_dir)] {
            ensure!(path.is_absolute(), "{key} must be an absolute path, got {path:?}");
        }
        self.health.overrides.validate_entries()?;
        for (number, rule) in (1..).zip(&self.enforce.rules) {
            rule.validate_keys()
                .map_err(|error| anyhow!("rule {number} of enforce.rules: {error}"))?;
        }
        self.workloads.validate_pod_labels()?;
        self.dcgm.compile_label_patterns()?;
        ensure!(
            !self.enforce.power_caps.iter().any(|cap| cap.selector.has_workload_condition()),
            "enforce.power_caps cannot match by namespace or pod; a rule with power_limit_watts can"
        );
        let host_label = self.dcgm.host_label.as_str();
        ensure!(
            ["Hostname", "hostname", "both", ""].contains(&host_label),
            "dcgm.host_label must be Hostname, hostname, both or empty, got {host_label:?}"
        );
        Ok(())
    }
}

/// Returns `NODE_NAME`, or else the host name. The chart sets the variable, since a pod's host name
/// differs from the node's.
pub(crate) fn get_node_name() -> String {
    let name = std::env::var_os("NODE_NAME").or_else(|| nix::unistd::gethostname().ok());
    name.unwrap_or_default().to_string_lossy().into()
}
