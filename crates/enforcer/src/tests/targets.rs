//! How a policy resolves to one GPU's targets.

use std::assert_matches;

use gpuwarden_device::{ControlKind, DeviceLimits, SettingKind};
use serde_json::{Value, json};

use super::fixture::{build_default_settings, build_limits, parse_policy};
use crate::{DesiredState, TargetInputs, TargetMode, ValidationError};

/// 2027-01-01T00:00:00Z.
const NOW_UNIX_SECONDS: u64 = 1_798_761_600;

/// A GPU whose original SM clock is 1500 MHz.
fn build_inputs() -> TargetInputs {
    let mut original = build_default_settings();
    original.direct_values.sm = Some(1500);
    TargetInputs {
        limits: build_limits().into(),
        settings: original.clone(),
        original,
        ..TargetInputs::default()
    }
}

fn resolve_policy(section: Value, inputs: &TargetInputs) -> DesiredState {
    DesiredState::from_policy(&parse_policy(section), inputs, NOW_UNIX_SECONDS)
}

#[test]
fn rule_value_resolves_to_target() {
    for (rule, expected_mhz, expected_mode) in [
        (json!({"sm": "1410"}), 1410, TargetMode::Pinned),
        (json!({"sm": "1400"}), 1395, TargetMode::Pinned),
        (json!({"sm": "max"}), 1980, TargetMode::Pinned),
        (json!({"sm": "default"}), 1980, TargetMode::Default),
        (json!({"sm": "original"}), 1500, TargetMode::Original),
        (json!({"power_limit_watts": "500"}), 1500, TargetMode::Original),
        (json!({"match": {"index": "1"}, "sm": "1410"}), 1500, TargetMode::Original),
    ] {
        let target = resolve_policy(json!({"rules": [rule]}), &build_inputs()).targets.sm;
        assert_eq!((target.value, target.mode), (Some(expected_mhz), expected_mode), "{rule}");
    }
}

#[test]
fn mechanism_selects_controls() {
    for (mechanism, expected) in [
        ("auto", &[ControlKind::Value, ControlKind::WriteOnlyLock][..]),
        ("application", &[ControlKind::Value]),
        ("lock", &[ControlKind::WriteOnlyLock]),
    ] {
        let section = json!({"rules": [{"sm": "1410", "mechanism": mechanism}]});
        assert_eq!(resolve_policy(section, &build_inputs()).targets.sm.controls, expected);
    }
}

#[test]
fn out_of_range_value_keeps_every_setting() {
    for (rule, invalid_kind) in [
        (json!({"sm": "14100", "power_limit_watts": "500"}), SettingKind::Sm),
        (json!({"sm": "1410", "power_limit_watts": "50"}), SettingKind::PowerLimit),
        (json!({"sm": "1410", "memory": "100"}), SettingKind::Memory),
    ] {
        let targets = resolve_policy(json!({"rules": [rule]}), &build_inputs()).targets;
        assert_matches!(
            targets[invalid_kind].validation_error,
            Some(ValidationError::OutOfRange(_))
        );
        assert_eq!(
            SettingKind::ALL.map(|kind| targets[kind].mode),
            [TargetMode::Keep; 3],
            "{rule}"
        );
    }
}

#[test]
fn uncertain_inputs_give_no_pinned_target() {
    let partial_limits = DeviceLimits { is_partial: true, ..build_limits() }.into();
    for (description, inputs, selector, expected) in [
        (
            "partial limits",
            TargetInputs { limits: partial_limits, ..build_inputs() },
            json!({}),
            TargetMode::Keep,
        ),
        (
            "MIG mode",
            TargetInputs { is_mig_parent: true, ..build_inputs() },
            json!({}),
            TargetMode::Monitor,
        ),
        ("unknown pods", build_inputs(), json!({"namespace": "batch"}), TargetMode::Keep),
    ] {
        let section = json!({"rules": [{"match": selector, "sm": "1410"}]});
        assert_eq!(resolve_policy(section, &inputs).targets.sm.mode, expected, "{description}");
    }
}

#[test]
fn lowest_active_cap_limits_power_target() {
    for (caps, expected_watts) in [
        (json!([]), 600),
        (json!([{"at_most": "650"}]), 600),
        (json!([{"at_most": "500"}]), 500),
        (json!([{"at_most": "500"}, {"at_most": "50%"}]), 350),
        (json!([{"at_most": "500", "until": "2027-01-01T00:00:01Z"}]), 500),
        (json!([{"at_most": "500", "until": "2027-01-01T00:00:00Z"}]), 600),
        (json!([{"at_most": "500", "match": {"index": "1"}}]), 600),
    ] {
        let section = json!({"rules": [{"power_limit_watts": "600"}], "power_caps": caps});
        let target = resolve_policy(section, &build_inputs()).targets.power_limit;
        assert_eq!(target.value, Some(expected_watts * 1000), "{caps}");
    }
}

#[test]
fn keep_originals_applies_beside_rules_and_caps() {
    for (keep_originals, expected) in [(true, TargetMode::Original), (false, TargetMode::Monitor)] {
        for mut section in [
            json!({}),
            json!({"rules": [{"power_limit_watts": "500"}]}),
            json!({"power_caps": [{"at_most": "500"}]}),
        ] {
            section["keep_originals"] = keep_originals.into();
            assert_eq!(
                resolve_policy(section.clone(), &build_inputs()).targets.sm.mode,
                expected,
                "{section}"
            );
        }
    }
}

#[test]
fn original_sm_clock_is_not_kept_if_memory_clock_excludes_it() {
    let mut limits = build_limits();
    limits.supported_clocks.push((405, vec![345, 600]));
    let inputs = TargetInputs { limits: limits.into(), ..build_inputs() };
    let desired = resolve_policy(json!({"rules": [{"memory": "405"}]}), &inputs);
    assert_eq!(desired.targets.sm.mode, TargetMode::Monitor);
}

#[test]
fn memory_clock_is_rounded_only_slightly() {
    let mut limits = build_limits();
    limits.supported_clocks.push((1593, vec![1980]));
    let inputs = TargetInputs { limits: limits.into(), ..build_inputs() };
    let resolve_memory =
        |mhz| resolve_policy(json!({"rules": [{"memory": mhz}]}), &inputs).targets.memory;
    assert_eq!(resolve_memory("1600").value, Some(1593));
    assert!(
        resolve_memory("2000").validation_error.unwrap().to_string().contains("2619, 1593 MHz")
    );
}

#[test]
fn cap_end_is_parsed_and_formatted() {
    for (until, expected) in [
        ("2027-03-01T18:00:00+0000", "2027-03-01T18:00:00Z"),
        ("2027-03-01T18:00:00-05:00", "2027-03-01T23:00:00Z"),
        ("9999-12-31T23:59:59-05:00", "9999-12-31T23:59:59Z"),
    ] {
        let section = json!({"power_caps": [{"at_most": "500", "until": until}]});
        let cap = resolve_policy(section, &build_inputs()).cap.unwrap();
        assert_eq!(cap.to_string(), format!("power capped at 500 W until {expected}"));
    }
}

#[test]
fn unsupported_memory_clock_keeps_cap() {
    let mut limits = build_limits();
    limits.supported_clocks.push((1593, vec![1980]));
    let inputs = TargetInputs { limits: limits.into(), ..build_inputs() };
    let section = json!({"rules": [{"memory": "2500"}], "power_caps": [{"at_most": "500"}]});
    assert_eq!(resolve_policy(section, &inputs).targets.power_limit.value, Some(500_000));
}
