//! Merges the config file, the environment variables and the flags.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use config::{
    ConfigBuilder, Environment, File, FileFormat, FileSourceString, Source, Value, ValueKind,
    builder::DefaultState,
};
use gpuwarden_enforcer::Mode;

use super::{Config, deserialize_config, read_text};

const DEFAULT_CONFIG_PATH: &str = "/etc/gpuwarden/config.toml";
/// The keys whose variable is a list with commas.
const LIST_KEYS: [&str; 6] = [
    "compat",
    "dcgm.pod_labels",
    "metrics.exclude",
    "metrics.include",
    "workloads.pod_labels",
    "workloads.system_namespaces",
];

#[derive(Clone, Debug)]
pub(crate) struct ConfigSources {
    pub(crate) file_path: Option<PathBuf>,
    /// Keys and values from the command line.
    flags: Vec<(&'static str, Value)>,
    /// Keys and values that replace the built-in defaults.
    defaults: Vec<(&'static str, Value)>,
    /// Whether the service writes to no GPU, not even to complete a pending restore.
    pub(crate) is_read_only: bool,
}

impl ConfigSources {
    pub(crate) fn new(file_path: Option<PathBuf>, flags: Vec<(&'static str, String)>) -> Self {
        let file_path = file_path.or_else(|| {
            Path::new(DEFAULT_CONFIG_PATH).exists().then(|| DEFAULT_CONFIG_PATH.into())
        });
        let flags = flags.into_iter().map(|(key, text)| (key, text.into())).collect();
        Self { file_path, flags, defaults: Vec::new(), is_read_only: false }
    }

    /// For a service that has no config file and never enforces.
    pub(crate) fn new_read_only(
        defaults: Vec<(&'static str, Value)>,
        mut flags: Vec<(&'static str, Value)>,
    ) -> Self {
        flags.push(("enforce.mode", "off".into()));
        Self { file_path: None, flags, defaults, is_read_only: true }
    }

    /// Returns the contents of the config file, or an empty string if there is none.
    pub(crate) fn read_file(&self) -> anyhow::Result<String> {
        self.file_path.as_deref().map_or(Ok(String::new()), read_text)
    }

    pub(crate) fn parse(&self, text: &str) -> anyhow::Result<Config> {
        let mut config = self.merge_layers(
            config::Config::builder().add_source(self.create_file_source(text)),
            read_environment_variables(),
        )?;
        let keys = self.create_file_source(text).collect()?;
        // A variable or flag for any `enforce.*` key would silently replace a non-table value.
        let policy = keys.get("enforce").map(|policy| &policy.kind);
        ensure!(
            matches!(policy, None | Some(ValueKind::Table(_) | ValueKind::Nil)),
            "enforce must be a section of the config file; set the mode with enforce.mode"
        );
        config.enforce.is_from_empty_file = self.file_path.is_some() && keys.is_empty();
        Ok(config)
    }

    /// Invariant 4: for the commands that need no policy, and must work while it is invalid. Only
    /// `enforce.mode` is kept, from a flag, a variable, or a file whose syntax is valid. The
    /// file's top-level `ignored_keys` are not validated either.
    pub(crate) fn parse_without_policy(
        &self,
        text: &str,
        ignored_keys: &[&str],
    ) -> anyhow::Result<Config> {
        let mut variables = read_environment_variables();
        variables.retain(|name, _| {
            !name.starts_with("GPUWARDEN_ENFORCE__") || name == "GPUWARDEN_ENFORCE__MODE"
        });
        let mut file = config::Config::builder();
        let Ok(mut keys) = self.create_file_source(text).collect() else {
            let remaining_text = remove_policy_lines(text, self.is_yaml());
            return self.merge_layers(
                file.add_source(self.create_file_source(&remaining_text)),
                variables,
            );
        };
        let mode =
            keys.remove("enforce").and_then(|policy| policy.into_table().ok()?.remove("mode"));
        // Invariant 10.
        if mode.is_some_and(|mode| mode.try_deserialize().ok() == Some(Mode::DryRun)) {
            file = file.set_default("enforce.mode", "dry-run")?;
        }
        keys.retain(|key, _| !ignored_keys.contains(&key.as_str()));
        for (key, value) in keys {
            file = file.set_default(key, value)?;
        }
        self.merge_layers(file, variables)
    }

    /// Whether a command-line flag sets `key`.
    pub(crate) fn has_flag(&self, key: &str) -> bool {
        self.flags.iter().any(|(flag, _)| *flag == key)
    }

    fn is_yaml(&self) -> bool {
        let extension = self.file_path.as_ref().and_then(|file| file.extension());
        extension.is_some_and(|name| {
            name.eq_ignore_ascii_case("yaml") || name.eq_ignore_ascii_case("yml")
        })
    }

    fn create_file_source(&self, text: &str) -> File<FileSourceString, FileFormat> {
        File::from_str(text, if self.is_yaml() { FileFormat::Yaml } else { FileFormat::Toml })
    }

    fn merge_layers(
        &self,
        file: ConfigBuilder<DefaultState>,
        variables: config::Map<String, String>,
    ) -> anyhow::Result<Config> {
        let origin = match (&self.file_path, variables.is_empty()) {
            (Some(file), true) => file.display().to_string(),
            (Some(file), false) => format!("{} or GPUWARDEN_* variables", file.display()),
            (None, _) => "flags or GPUWARDEN_* variables".into(),
        };
        let environment = Environment::with_prefix("GPUWARDEN")
            .prefix_separator("_")
            .separator("__")
            .try_parsing(true)
            .list_separator(",")
            .source(Some(variables));
        let environment = LIST_KEYS.into_iter().fold(environment, Environment::with_list_parse_key);
        let mut layers = file.add_source(environment);
        for (key, value) in &self.flags {
            layers = layers.set_override(key, value.clone())?;
        }
        for (key, value) in &self.defaults {
            layers = layers.set_default(key, value.clone())?;
        }
        deserialize_config::<Config>(layers)
            .and_then(|mut config| {
                config.validate_values()?;
                config.poll.slow_interval = config.poll.slow_interval.max(config.poll.interval);
                Ok(config)
            })
            .with_context(|| format!("invalid configuration in {origin}"))
    }
}

/// Blanks the lines of the `enforce` section, in a file that has a syntax error. The other lines
/// keep their numbers, for error messages.
fn remove_policy_lines(text: &str, is_yaml: bool) -> String {
    let mut remaining_text = String::new();
    let mut is_inside_policy = false;
    for line in text.lines() {
        let has_policy_key =
            line.trim_start_matches([' ', '\t', '[', '"', '\'']).starts_with("enforce");
        let starts_section = if is_yaml {
            line.starts_with(|first: char| first.is_alphabetic() || first == '"' || first == '\'')
        } else {
            line.trim_start().starts_with('[')
        };
        if starts_section {
            is_inside_policy = has_policy_key;
        }
        if !is_inside_policy && !has_policy_key {
            remaining_text += line;
        }
        remaining_text.push('\n');
    }
    remaining_text
}

fn read_environment_variables() -> config::Map<String, String> {
    // Kubernetes injects such variables into each pod, for every Service named `gpuwarden*`.
    let is_service_link =
        |name: &str| name.split('_').any(|segment| segment == "PORT" || segment == "SERVICE");
    std::env::vars_os()
        .map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        })
        .filter(|(name, value)| name.starts_with("GPUWARDEN_") && !value.is_empty())
        .filter(|(name, _)| name != "GPUWARDEN_CONFIG" && !is_service_link(name))
        .collect()
}
