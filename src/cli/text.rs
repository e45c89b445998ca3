//! Figures and tables, for a terminal.

use std::time::Duration;

use crate::telemetry::text::plain;

/// The two largest units.
pub fn duration(seconds: u64) -> String {
    let exact = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub fn size(bytes: u64) -> String {
    let (unit, name) = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|(unit, _)| bytes >= *unit)
        .unwrap_or((1, "B"));
    match bytes * 10 / unit {
        tenths if tenths % 10 == 0 || tenths >= 1000 => format!("{} {name}", tenths / 10),
        tenths => format!("{}.{} {name}", tenths / 10, tenths % 10),
    }
}

/// Rows in aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let rows: Vec<_> = rows
        .iter()
        .map(|row| row.each_ref().map(|cell| plain(cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(200)
    });
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
            + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_control_characters_are_shown() {
        assert_eq!([0, 61, 90_061].map(duration), ["0s", "1m 1s", "1day 1h"]);
        assert_eq!(
            [0, 1536, 512 << 20].map(size),
            ["0 B", "1.5 KiB", "512 MiB"]
        );
        assert_eq!(
            table(&[["a", "b"], ["\x1b[2Jé", "c\n"]].map(|row| row.map(String::from))),
            "a           b\n\\u{1b}[2Jé  c\\n\n"
        );
    }
}
