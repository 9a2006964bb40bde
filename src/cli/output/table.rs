//! Formats borderless tables for the terminal.

use comfy_table::{ContentArrangement, Table, presets};

use crate::cli::escape_control_characters;

pub(crate) fn format_table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    build_table(header, rows).trim_fmt() + "\n"
}

/// Wraps the longest cells if the table would be wider than `width`.
pub(crate) fn format_wrapped_table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
    width: usize,
) -> String {
    let mut table = build_table(header, rows);
    table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width as u16);
    table.trim_fmt() + "\n"
}

fn build_table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(
        rows.into_iter().map(|row| row.into_iter().map(|cell| escape_control_characters(&cell))),
    );
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table
}
