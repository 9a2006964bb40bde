//! Generates `docs/faults.md` from the fault declarations.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
};

use strum::VariantArray;

use super::{
    Fault, Severity,
    faults::ClearCondition,
    rules::codes::{CodeRule, SXID_RULES, XID_RULES},
};

const INTRODUCTION: &str = "\
# Faults

<!-- Generated from src/health/faults.rs and rules/. UPDATE_GOLDEN=1 cargo test rewrites it. -->

These are the values of the `fault` label of `gpu_fault_info`. [Health](health.md) explains the health states and each action.

A reset, a driver reload, a reboot or `gpuwarden health --clear` clears any fault whose cause is no longer present, but only
`--clear` ends a `replace` fault with no other condition, `overheated`, or a fault that has returned after two resets or reboots in a week.
The column \"also ends\" gives any additional clear condition. Its durations assume the default `poll.slow_interval`, and scale
with that setting.

[`src/health/rules`](../src/health/rules) has the source of every XID, SXid and kernel log pattern. The text of a log record
can change the fault of XIDs 64, 74, 94, 144 to 150 and 154. An unknown XID is an `engine_error`, and an unknown SXid `switch_errors`.
";

fn format_codes(rules: &BTreeMap<u64, CodeRule>, fault: Option<Fault>) -> String {
    let codes = rules.iter().filter(|(_, rule)| rule.fault == fault).map(|(code, _)| code);
    codes.map(|code| code.to_string()).collect::<Vec<_>>().join(", ")
}

/// Returns the Markdown text of `docs/faults.md`, with its times for `slow_interval`.
pub fn render_reference_page(slow_interval: std::time::Duration) -> Result<String, fmt::Error> {
    let mut page = String::from(INTRODUCTION);
    for (severity, title) in [(Severity::Failed, "Failed"), (Severity::Degraded, "Degraded")] {
        writeln!(
            page,
            "\n## {title}\n\n| fault | meaning | action | also ends | XIDs | source |\n|---|---|---|---|---|---|"
        )?;
        for &fault in
            Fault::VARIANTS.iter().filter(|fault| fault.get_declaration().severity == severity)
        {
            let declaration = fault.get_declaration();
            let clear_condition = match declaration.clear_condition {
                ClearCondition::Manual => String::new(),
                ClearCondition::OnRecovery => "on recovery".into(),
                ClearCondition::AfterIntervals(count) => {
                    format!(
                        "{} min after the last occurrence",
                        (slow_interval * count).as_secs() / 60
                    )
                }
            };
            let xids = if fault == Fault::EngineError {
                "any other".into()
            } else {
                format_codes(&XID_RULES, Some(fault))
            };
            writeln!(
                page,
                "| `{fault}` | {} | `{}` | {clear_condition} | {xids} | {} |",
                declaration.description, declaration.action, declaration.source
            )?;
        }
    }
    writeln!(
        page,
        "\nThese SXids are a `switch_failure`: {}.",
        format_codes(&SXID_RULES, Some(Fault::SwitchFailure))
    )?;
    writeln!(
        page,
        "\n## XIDs that are no fault\n\nThese are counted, but are harmless or indicate an application error:\n{}.",
        format_codes(&XID_RULES, None)
    )?;
    Ok(page)
}
