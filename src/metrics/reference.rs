//! Generates `docs/metrics.md` from the metric declarations.

use std::fmt::{self, Write};

use gpuwarden_device::{Metric, MetricScope};
use strum::VariantArray;

use super::dcgm::{
    field::{EXPORTER_FIELDS, TEXT_FIELDS},
    names::{BASE_UNIT_FIELDS, RENAMED_FIELDS},
    table::{COMPAT_TABLE, MetricMapping, OPTIONAL_TABLE},
};

const INTRODUCTION: &str = "\
# Metrics

<!-- Generated from crates/device/src/catalog.rs and src/metrics/dcgm. UPDATE_GOLDEN=1 cargo test rewrites it. -->

Values are in Prometheus's base units. A reading that is unsupported, invalid or stale has no series; it is never 0.
A label with no value is omitted.

`gpu` is the driver's index, counted separately for each vendor. `uuid` is the GPU's UUID, or `pci-<address>` where
that is missing, all zeros or shared. Join on `uuid`.

Clocks, event reasons, utilisation, memory use, power and temperatures are at most about `poll.interval` old when
they are scraped, and properties are read once. [Performance](performance.md) lists when the other metrics are read.
";

/// Renders the Markdown of `docs/metrics.md`: a table for each section, then the DCGM mapping.
pub fn render_reference_page() -> Result<String, fmt::Error> {
    let mut page = String::from(INTRODUCTION);
    let declarations: Vec<_> =
        Metric::VARIANTS.iter().map(|metric| metric.get_declaration()).collect();
    for section in declarations.chunk_by(|a, b| a.section == b.section) {
        writeln!(page, "\n## {}\n", section[0].section)?;
        let labels = if section[0].scope == MetricScope::Gpu {
            "labels besides `gpu`, `uuid`"
        } else {
            "labels"
        };
        writeln!(page, "| metric | type | {labels} | meaning |\n|---|---|---|---|")?;
        for declaration in section {
            let labels: Vec<_> =
                declaration.labels.iter().map(|label| format!("`{label}`")).collect();
            writeln!(
                page,
                "| `{}` | {} | {} | {} |",
                declaration.name,
                declaration.kind,
                labels.join(", "),
                declaration.help
            )?;
        }
    }
    render_dcgm_sections(&mut page)?;
    Ok(page)
}

fn render_dcgm_sections(page: &mut String) -> fmt::Result {
    const HEADER: &str = "| metric | type | made from | unit |\n|---|---|---|---|";
    let write_rows = |page: &mut String, rows: &[MetricMapping]| {
        rows.iter().try_for_each(|row| {
            let source = row.format_source_selector();
            writeln!(page, "| `{}` | {} | `{source}` | {} |", row.name, row.kind, row.unit)
        })
    };
    writeln!(
        page,
        "\n## dcgm-exporter's names\n\nServed with `compat = [\"dcgm\"]`; see [dcgm.md](dcgm.md).\n\n{HEADER}"
    )?;
    write_rows(page, COMPAT_TABLE)?;
    for field in EXPORTER_FIELDS {
        let source = field.metric.get_declaration().name;
        writeln!(page, "| `{}` | {} | `{source}` | {} |", field.name, field.kind, field.unit)?;
    }
    writeln!(page, "\n## Fields that only a counters file selects\n\n{HEADER}")?;
    write_rows(page, OPTIONAL_TABLE)?;
    let label_names = TEXT_FIELDS.map(|(name, _)| format!("`{name}`"));
    writeln!(page, "\nThese can only have the type `label`: {}.", label_names.join(", "))?;
    writeln!(page, "\n| newer name | has the value of |\n|---|---|")?;
    for (pairs, suffix) in [(RENAMED_FIELDS, ""), (BASE_UNIT_FIELDS, ", in base units")] {
        for (new_name, old_name) in pairs {
            writeln!(page, "| `DCGM_FI_{new_name}` | `DCGM_FI_{old_name}`{suffix} |")?;
        }
    }
    Ok(())
}
