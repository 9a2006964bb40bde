//! Reads dcgm-exporter's counters file. Each line is `field, type, help`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use gpuwarden_device::MetricKind;

use super::field::{DcgmField, list_default_fields};
use crate::config::read_text;

pub(crate) const DEFAULT_COUNTERS_PATH: &str = "/etc/dcgm-exporter/default-counters.csv";
/// The files of dcgm-exporter's image that select its default fields.
const DEFAULT_FILE_PATHS: [&str; 2] =
    [DEFAULT_COUNTERS_PATH, "/etc/dcgm-exporter/dcp-metrics-included.csv"];

pub(crate) fn read_counters_file(path: &Path) -> anyhow::Result<Vec<DcgmField>> {
    if DEFAULT_FILE_PATHS.iter().any(|default_path| path == *default_path) && !path.exists() {
        return Ok(list_default_fields());
    }
    parse_counters(&read_text(path)?)
        .with_context(|| format!("invalid counters file {}", path.display()))
}

/// Only the help can have a comma, so a line is split twice, and a spreadsheet's quotes are removed.
/// A CSV parser would let an unmatched quote in a help text hide the lines after it.
fn parse_counters(text: &str) -> anyhow::Result<Vec<DcgmField>> {
    let mut fields = Vec::<DcgmField>::new();
    for (line_number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let mut columns = line
            .splitn(3, ',')
            .map(|column| column.trim_matches(|c: char| c.is_whitespace() || c == '"'));
        let [name, type_name, help] = [(); 3].map(|()| columns.next().unwrap_or_default());
        if name.starts_with('#') || (name.is_empty() && type_name.is_empty()) {
            continue;
        }
        let kind = match type_name.to_ascii_lowercase().as_str() {
            "gauge" | "untyped" => Some(MetricKind::Gauge),
            "counter" => Some(MetricKind::Counter),
            "label" => None,
            _ => bail!(
                "line {line_number}: expected a field, a comma and the type gauge, counter or label, got {:?}",
                line.chars().take(80).collect::<String>()
            ),
        };
        // Public files repeat a field, even with another type. A response can have only one.
        if fields.iter().any(|earlier| earlier.name == name) {
            continue;
        }
        ensure!(fields.len() < MAX_FIELD_COUNT, "it has over {MAX_FIELD_COUNT} fields");
        let mut field = DcgmField::from_name(name);
        field.kind = kind;
        field.line_number = line_number;
        if !help.is_empty() {
            field.help = help.replace("\"\"", "\"");
        }
        fields.push(field);
    }
    ensure!(!fields.is_empty(), "it has no fields");
    Ok(fields)
}

/// More than DCGM has.
const MAX_FIELD_COUNT: usize = 2000;

#[cfg(test)]
mod tests {
    use super::*;

    fn describe_fields(text: &str) -> Vec<(String, Option<MetricKind>, String)> {
        let fields = parse_counters(text).unwrap().into_iter();
        fields.map(|field| (field.name, field.kind, field.help)).collect()
    }

    #[test]
    fn saved_variants_equal_clean_file() {
        let rows = [
            ["DCGM_FI_DEV_SM_CLOCK", "gauge", "SM, in MHz"],
            ["DCGM_FI_DEV_SERIAL", "label", "Serial"],
        ];
        let expected = describe_fields(&rows.map(|row| row.join(",")).join("\n"));
        let mut rng = fastrand::Rng::with_seed(29);
        for _ in 0..1000 {
            let line_end = rng.choice(["\n", "\r\n", "\r"]).unwrap();
            let mut text = String::new();
            for row in rows.iter().chain(&rows[..rng.usize(..2)]) {
                text += rng.choice(["", ",,", "  # a, \"b", "\"# c\",,", "\t"]).unwrap();
                text += line_end;
                let columns = row.map(|column| {
                    let quote = rng.choice(["", "\""]).unwrap();
                    let space = rng.choice(["", " ", "\t", "\u{a0}"]).unwrap();
                    format!("{space}{quote}{column}{quote}{space}")
                });
                text += &(columns.join(",") + line_end);
            }
            assert_eq!(describe_fields(&text), expected, "{text:?}");
        }
    }

    #[test]
    fn first_line_of_repeated_field_is_used() {
        assert_eq!(describe_fields("A,gauge,a\nA,counter,b"), describe_fields("A,gauge,a"));
    }

    #[test]
    fn invalid_line_is_named() {
        for (text, expected) in [
            ("# a\nDCGM_FI_DEV_SM_CLOCK gauge", "line 2: expected a field"),
            ("# a\n", "it has no fields"),
        ] {
            let error = parse_counters(text).err().unwrap().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
