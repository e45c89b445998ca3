//! Figures and tables, for a terminal.

use std::io::{self, Write};

use super::ask::AskError;
use crate::telemetry::text::plain;

pub fn print(text: &str) -> Result<(), AskError> {
    let mut out = io::stdout().lock();
    (out.write_all(text.as_bytes()).and_then(|()| out.flush())).map_err(AskError::Output)
}

/// For the person, and not for a program that reads the output.
pub fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(text));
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

/// Rows of one length, in aligned columns.
pub fn table(rows: &[Vec<String>]) -> String {
    let mut lines = vec![String::new(); rows.len()];
    for column in 0..rows.first().map_or(0, Vec::len) {
        let cells: Vec<_> = rows.iter().map(|row| plain(&row[column])).collect();
        let widest = cells.iter().map(|cell| cell.chars().count()).max();
        let width = widest.unwrap_or(0).min(200);
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line += &format!("{cell:width$}  ");
        }
    }
    let lines = lines.iter().flat_map(|line| [line.trim_end(), "\n"]);
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_control_characters_are_shown() {
        assert_eq!(
            [0, 1536, 512 << 20].map(size),
            ["0 B", "1.5 KiB", "512 MiB"]
        );
        assert_eq!(
            table(&[["a", "b"], ["\x1b[2Jé", "c\n"]].map(|row| row.map(String::from).into())),
            "a           b\n\\u{1b}[2Jé  c\\n\n"
        );
    }
}
