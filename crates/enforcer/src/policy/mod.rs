//! The types and parsing of the `[enforce]` configuration section.

pub(crate) mod hold;
pub(crate) mod users;

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use gpuwarden_device::{GpuId, GpuIdentity, PciAddress, SettingKind, Vendor};
use serde::{Deserialize, Deserializer, de::Error as _};
use time::{
    OffsetDateTime,
    format_description::well_known::{Iso8601, Rfc3339},
};
use wildmatch::WildMatch;

use crate::{BudgetDivision, GpuUsers, TargetInputs, impl_deserialize_for_enums};

/// The largest accepted `at_most`. A higher value exceeds any GPU's power draw, so it is probably a
/// typo that would disable the active cap.
const MAX_CAP_MILLIWATTS: u32 = 4_000_000;

/// The parsed `[enforce]` configuration section.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Whether the policy is ignored, only reported, or applied.
    pub mode: Mode,
    /// Whether to restore the originals when enforcement ends.
    pub on_exit: ExitAction,
    /// The maximum number of corrections per GPU in one `window`. The power cap has a separate
    /// budget of the same size.
    pub max_corrections: u32,
    /// The sliding window for `max_corrections`. Retry delays scale with it.
    #[serde(with = "humantime_serde")]
    pub window: Duration,
    /// The rules in priority order. The first match applies.
    pub rules: Vec<Rule>,
    /// Upper bounds on the power limit. The lowest matching cap applies.
    pub power_caps: Vec<PowerCap>,
    /// Whether a setting that no rule specifies is kept at its original value.
    pub keep_originals: bool,
    /// Whether a Slurm job recorded by the prolog may change the clocks of its GPUs.
    pub jobs_set_clocks: bool,
    /// Whether the config file was empty, which can mean that it is partially written.
    #[serde(skip)]
    pub is_from_empty_file: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::Off,
            on_exit: ExitAction::KeepCaps,
            max_corrections: 5,
            window: Duration::from_mins(10),
            rules: Vec::new(),
            power_caps: Vec::new(),
            keep_originals: true,
            jobs_set_clocks: false,
            is_from_empty_file: false,
        }
    }
}

impl Policy {
    /// Whether the policy has neither rules nor power caps.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.power_caps.is_empty()
    }

    /// Returns the 1-based numbers of the rules that match none of `gpus`.
    pub fn find_unmatched_rules(&self, gpus: &[&GpuIdentity]) -> Vec<usize> {
        let is_unmatched = |rule: &Rule| !gpus.iter().any(|gpu| rule.selector.matches(gpu));
        (1..)
            .zip(&self.rules)
            .filter(|(_, rule)| is_unmatched(rule))
            .map(|(number, _)| number)
            .collect()
    }

    /// Returns the candidate rules for `gpu` with their 1-based numbers: the matching rules up to
    /// and including the first without a workload condition.
    pub fn find_matching_rules(&self, gpu: &GpuIdentity) -> Vec<(usize, &Rule)> {
        let mut rules = Vec::new();
        for (number, rule) in (1..).zip(&self.rules).filter(|(_, rule)| rule.selector.matches(gpu))
        {
            rules.push((number, rule));
            if !rule.selector.has_workload_condition() {
                break;
            }
        }
        rules
    }

    /// Returns this policy with each cap's `node_max_milliwatts` and `node_min_milliwatts`
    /// computed from `gpus`.
    pub fn with_node_limits(mut self, gpus: &[Arc<TargetInputs>]) -> Self {
        for cap in &mut self.power_caps {
            let matching_gpus = gpus.iter().filter(|inputs| cap.selector.matches(&inputs.gpu));
            let all_limits = matching_gpus.map(|inputs| &inputs.limits);
            cap.node_max_milliwatts =
                all_limits.clone().filter_map(|limits| limits.max.power_limit).max();
            cap.node_min_milliwatts =
                all_limits.filter_map(|limits| limits.min.power_limit).map(u64::from).sum();
        }
        self
    }

    /// Returns the caps that match `gpu` and have not expired at `now`, in Unix seconds.
    pub(crate) fn find_active_caps(
        &self,
        gpu: &GpuIdentity,
        now: u64,
    ) -> impl Iterator<Item = &PowerCap> {
        let caps = self.power_caps.iter().filter(|cap| cap.selector.matches(gpu));
        caps.filter(move |cap| cap.is_active(now))
    }
}

/// The value of `enforce.mode`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// Report drift without enforcing.
    #[default]
    Off,
    /// Report the planned writes without applying them.
    DryRun,
    /// Apply the policy and correct drift.
    On,
}

/// The value of `enforce.on_exit`, which applies at shutdown and when the mode changes from `on`.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum ExitAction {
    /// Like `Restore`, but a shutdown leaves an active power cap in force, because it
    /// cannot be distinguished from the first half of a restart.
    KeepCaps,
    /// Undo gpuwarden's changes.
    Restore,
    /// Leave gpuwarden's changes applied.
    Keep,
}

/// The driver interface through which a rule sets clocks.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum ClockMechanism {
    /// Use application clocks, and fall back to a lock if they are missing, rejected or ignored.
    #[default]
    Auto,
    /// Use application clocks only.
    Application,
    /// Use a clock lock or range only.
    Lock,
}

impl_deserialize_for_enums!(Mode, ExitAction, ClockMechanism);

/// One entry of `enforce.rules`: the target settings of the matching GPUs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// The GPUs to which the rule applies.
    #[serde(rename = "match")]
    pub selector: GpuSelector,
    /// The target SM clock.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub sm: Option<ClockValue>,
    /// A ceiling for the SM clock, in place of `sm`. The clock can fall below it, as when idle.
    #[serde(deserialize_with = "deserialize_ceiling")]
    pub sm_at_most: Option<ClockValue>,
    /// The target memory clock.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub memory: Option<ClockValue>,
    /// The target power limit, configured in watts and stored in milliwatts.
    #[serde(deserialize_with = "deserialize_watts")]
    pub power_limit_watts: Option<ClockValue>,
    /// The driver interface for `sm` and `memory`.
    pub mechanism: ClockMechanism,
    /// Whether the rule may write to a GPU that is in MIG mode.
    pub mig: bool,
}

impl Rule {
    /// Returns an error message if two keys contradict each other.
    pub fn validate_keys(&self) -> Result<(), &'static str> {
        match self.sm_at_most {
            Some(_) if self.sm.is_some() => Err("set sm or sm_at_most, not both"),
            Some(_) if self.mechanism == ClockMechanism::Application => {
                Err("sm_at_most is a lock, so mechanism cannot be application")
            }
            _ => Ok(()),
        }
    }

    /// Returns the rule's value for the setting `kind`, if it has one.
    pub fn get_value(&self, kind: SettingKind) -> Option<ClockValue> {
        match kind {
            SettingKind::Sm => self.sm.or(self.sm_at_most),
            SettingKind::Memory => self.memory,
            SettingKind::PowerLimit => self.power_limit_watts,
        }
    }
}

/// One entry of `enforce.power_caps`: an upper bound on the power limit of the matching GPUs.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "PowerCapKeys")]
pub struct PowerCap {
    /// The GPUs to which the cap applies.
    pub selector: GpuSelector,
    /// The maximum power limit.
    pub at_most: CapValue,
    /// The expiry time in Unix seconds. `None` if the cap does not expire.
    pub until: Option<u64>,
    /// The highest maximum power limit of the node's matching GPUs, against which `at_most` is
    /// validated. `None` until those GPUs have been read.
    pub(crate) node_max_milliwatts: Option<u32>,
    /// The sum of their minimum power limits, against which a total is validated.
    pub(crate) node_min_milliwatts: u64,
    pub(crate) division: BudgetDivision,
}

impl PowerCap {
    /// Creates a cap that has not been resolved against any GPU.
    pub fn new(selector: GpuSelector, at_most: CapValue, until: Option<u64>) -> Self {
        let division = BudgetDivision::default();
        Self {
            selector,
            at_most,
            until,
            node_max_milliwatts: None,
            node_min_milliwatts: 0,
            division,
        }
    }

    /// Whether the cap has not expired at `now`, in Unix seconds.
    pub fn is_active(&self, now: u64) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PowerCapKeys {
    #[serde(rename = "match")]
    selector: GpuSelector,
    #[serde(deserialize_with = "deserialize_cap_value")]
    at_most: Option<CapValue>,
    #[serde(deserialize_with = "deserialize_total")]
    total_at_most: Option<CapValue>,
    #[serde(deserialize_with = "deserialize_timestamp")]
    until: Option<u64>,
}

impl TryFrom<PowerCapKeys> for PowerCap {
    type Error = &'static str;

    fn try_from(keys: PowerCapKeys) -> Result<Self, Self::Error> {
        let at_most = keys.at_most.xor(keys.total_at_most);
        let at_most =
            at_most.ok_or("a power cap needs exactly one of at_most and total_at_most")?;
        Ok(Self::new(keys.selector, at_most, keys.until))
    }
}

/// The absolute or relative value of a power cap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CapValue {
    /// An absolute limit, at most 4000 W.
    Milliwatts(u32),
    /// A percentage of the default power limit, from 1 to 100.
    Percent(f64),
    /// The sum of the matching GPUs' limits, in milliwatts.
    Total(u32),
}

/// Matches a GPU that meets every condition given.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuSelector {
    /// A case-insensitive glob for the product name.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub name: Option<String>,
    /// The GPU's UUID.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub uuid: Option<String>,
    /// The GPU's PCI address.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub pci_bus_id: Option<PciAddress>,
    /// The GPU's device index.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub index: Option<u32>,
    /// The GPU's vendor.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub vendor: Option<Vendor>,
    /// A case-insensitive glob that the namespace of every pod on the GPU must match.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub namespace: Option<String>,
    /// A case-insensitive glob that the name of every pod on the GPU must match.
    #[serde(deserialize_with = "deserialize_from_str")]
    pub pod: Option<String>,
}

impl GpuSelector {
    /// Whether the selector depends on the GPU's pods, through `namespace` or `pod`.
    pub fn has_workload_condition(&self) -> bool {
        self.namespace.is_some() || self.pod.is_some()
    }

    /// Evaluates the workload condition: `users` must have at least one pod and no job, and every
    /// pod must match. Returns `None` if the pods are unknown.
    pub(crate) fn matches_users(&self, users: &GpuUsers) -> Option<bool> {
        if !self.has_workload_condition() {
            return Some(true);
        }
        let matches_pod = |pod: &gpuwarden_device::WorkloadOwner| {
            matches_glob(&self.namespace, &pod.namespace) && matches_glob(&self.pod, &pod.pod)
        };
        let pods = users.pods.as_ref()?;
        Some(!pods.is_empty() && users.job_ids.is_empty() && pods.iter().all(matches_pod))
    }

    /// Whether `gpu` meets every condition except `namespace` and `pod`.
    pub fn matches(&self, gpu: &GpuIdentity) -> bool {
        matches_glob(&self.name, &gpu.name)
            && self.uuid.as_ref().is_none_or(|uuid| GpuId::Uuid(uuid.clone()).matches(gpu))
            && self.pci_bus_id.is_none_or(|address| gpu.pci_bus_id == Some(address))
            && self.index.is_none_or(|index| gpu.index == index)
            && self.vendor.is_none_or(|vendor| gpu.vendor == vendor)
    }
}

fn matches_glob(glob: &Option<String>, text: &str) -> bool {
    glob.as_ref().is_none_or(|glob| WildMatch::new_case_insensitive(glob).matches(text))
}

/// A rule's value for a clock or the power limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClockValue {
    /// An explicit value: MHz for a clock, milliwatts for the power limit.
    Exact(u32),
    /// The highest supported value.
    Max,
    /// The factory default.
    Default,
    /// The original value recorded in the journal.
    Original,
}

impl ClockValue {
    /// Parses a power limit: a number of watts with an optional `W` suffix, `max`, `default` or
    /// `original`.
    pub fn parse_watts(text: &str) -> Result<Self, &'static str> {
        Self::parse(text, &[("w", 1e3), ("", 1e3)])
            .ok_or("expected a power limit in watts, or max, default or original")
    }

    /// Parses a clock that must be a number.
    pub fn parse_ceiling(text: &str) -> Result<Self, &'static str> {
        let value = text.parse().ok().filter(|value| matches!(value, Self::Exact(_)));
        value.ok_or("expected a clock in MHz such as 1410 or \"1410MHz\"")
    }

    /// Parses a keyword or a number. `units` maps each suffix to its multiplier, and must list the
    /// empty suffix last.
    fn parse(text: &str, units: &[(&str, f64)]) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        match text.as_str() {
            "max" => return Some(Self::Max),
            "default" => return Some(Self::Default),
            "original" => return Some(Self::Original),
            _ => {}
        }
        let (number, multiplier) = units
            .iter()
            .find_map(|(suffix, multiplier)| Some((text.strip_suffix(suffix)?, multiplier)))?;
        let value = (number.trim().parse::<f64>().ok()? * multiplier).round();
        (1.0..=f64::from(u32::MAX)).contains(&value).then_some(Self::Exact(value as u32))
    }
}

impl FromStr for ClockValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, &[("mhz", 1.0), ("ghz", 1e3), ("", 1.0)]).ok_or_else(|| {
            "expected a clock in MHz such as 1410 or \"1410MHz\", or max, default or original"
                .into()
        })
    }
}

/// Parses a string value. An empty one is an error, so that a blank `uuid:` cannot match every GPU.
fn deserialize_from_str<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    let text = String::deserialize(deserializer)?;
    match text.trim() {
        "" => Err(D::Error::custom(format!(
            "the value is empty: expected a non-blank string, got {text:?}"
        ))),
        text => text
            .parse()
            .map(Some)
            .map_err(|error| D::Error::custom(format!("invalid value {text:?}: {error}"))),
    }
}

fn deserialize_watts<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<ClockValue>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let value = ClockValue::parse_watts(&text);
    value.map(Some).map_err(|error| D::Error::custom(format!("invalid value {text:?}: {error}")))
}

fn deserialize_cap_value<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<CapValue>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
    match (percent, ClockValue::parse_watts(&text)) {
        (Some(percent @ 1.0..=100.0), _) => Ok(Some(CapValue::Percent(percent))),
        (_, Ok(ClockValue::Exact(milliwatts @ ..=MAX_CAP_MILLIWATTS))) => {
            Ok(Some(CapValue::Milliwatts(milliwatts)))
        }
        _ => Err(D::Error::custom(format!(
            "invalid value {text:?}: expected at most 4000 watts, or from \"1%\" to \"100%\" of the default limit"
        ))),
    }
}

/// A larger total is probably in milliwatts.
const MAX_TOTAL_MILLIWATTS: u32 = 100_000_000;

fn deserialize_total<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<CapValue>, D::Error> {
    let text = String::deserialize(deserializer)?;
    match ClockValue::parse(&text, &[("kw", 1e6), ("w", 1e3), ("", 1e3)]) {
        Some(ClockValue::Exact(milliwatts @ ..=MAX_TOTAL_MILLIWATTS)) => {
            Ok(Some(CapValue::Total(milliwatts)))
        }
        _ => Err(D::Error::custom(format!(
            "invalid value {text:?}: expected watts up to 100000, such as 4000 or \"4kW\""
        ))),
    }
}

fn deserialize_ceiling<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<ClockValue>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let value = ClockValue::parse_ceiling(&text);
    value.map(Some).map_err(|error| D::Error::custom(format!("invalid value {text:?}: {error}")))
}

/// 9999-12-31T23:59:59Z, the latest time that RFC 3339 can express in UTC.
const MAX_UNIX_SECONDS: i64 = 253_402_300_799;

fn deserialize_timestamp<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    let text = String::deserialize(deserializer)?;
    // ISO 8601 allows an offset with no colon, which `date +%FT%T%z` prints.
    let parsed = OffsetDateTime::parse(text.trim(), &Rfc3339)
        .or_else(|_| OffsetDateTime::parse(text.trim(), &Iso8601::DEFAULT));
    let time = parsed.map_err(|_| {
        D::Error::custom(format!(
            "invalid value {text:?}: expected an RFC 3339 timestamp with seconds and time zone, such as 2027-03-01T18:00:00Z"
        ))
    })?;
    Ok(Some(time.unix_timestamp().clamp(0, MAX_UNIX_SECONDS).unsigned_abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clock_value_parses_every_unit_suffix() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let mhz = rng.u32(1..30_000);
            let unit = rng.choice(["", "MHz", " MHz", "mhz", " Mhz "]).unwrap();
            assert_eq!(format!("{mhz}{unit}").parse(), Ok(ClockValue::Exact(mhz)));
            let gigahertz_text = format!("{}GHz", f64::from(mhz) / 1e3);
            assert_eq!(gigahertz_text.parse(), Ok(ClockValue::Exact(mhz)));
        }
    }

    #[test]
    fn clock_value_rejects_invalid_text() {
        for text in ["", "0", "-5", "fast", "1410Hz", "NaN", "inf", "1e99", "MHz", "1,410"] {
            assert!(text.parse::<ClockValue>().is_err(), "expected a parse error for {text:?}");
        }
    }
}
