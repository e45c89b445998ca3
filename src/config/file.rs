//! Config files: lines of `key = value`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::decode_text;

/// A line that is meant to set something, or a file that cannot be read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub file: PathBuf,
    /// The line number, or 0 for the whole file.
    pub line: usize,
    /// The line's first word, which may be a token pasted in the wrong place.
    pub key: String,
    /// The value, or an error message that quotes nothing of the line.
    pub value: Result<String, String>,
}

/// What `file` sets, and then each `FILE.d/*.conf` in the order of their names.
pub fn read_settings(file: &Path, must_exist: bool) -> Vec<Setting> {
    let unreadable = |path: &Path, cause| Setting {
        file: path.into(),
        line: 0,
        key: String::new(),
        value: Err(format!("cannot read it: {cause}")),
    };
    let read = |path: &Path| match fs::read(path) {
        Ok(bytes) => parse(path, &decode_text(&bytes)),
        Err(cause) if cause.kind() == ErrorKind::NotFound && path == file && !must_exist => vec![],
        Err(cause) => vec![unreadable(path, cause)],
    };
    let (mut settings, directory) = (read(file), file.with_added_extension("d"));
    match drop_ins(&directory) {
        Ok(paths) => settings.extend(paths.iter().flat_map(|path| read(path))),
        Err(cause) => settings.push(unreadable(&directory, cause)),
    }
    settings
}

fn drop_ins(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = match fs::read_dir(directory) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        entries => entries?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<_>>()?,
    };
    // Hidden ones are editors' locks, and what macOS leaves on an SD card.
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.ends_with(b".conf") && !name.starts_with(b".")
    });
    paths.sort();
    Ok(paths)
}

fn parse(file: &Path, text: &str) -> Vec<Setting> {
    let mut settings: Vec<Setting> = Vec::new();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (line, number) in lines.map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let line = line.trim_start_matches("--");
        let rest = line.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-_".contains(c));
        let key = &line[..line.len() - rest.len()];
        let earlier = (settings.iter()).find(|other| other.key == key && other.value.is_ok());
        let value = rest.trim_start().strip_prefix('=');
        let value = match (value.filter(|_| !key.is_empty()).map(unquote), earlier) {
            (None, _) => Err("write it as `key = value`".into()),
            (Some(None), _) => Err("quotes must enclose the whole value".into()),
            (Some(Some(value)), Some(earlier)) if earlier.value.as_deref() != Ok(value) => {
                Err(format!("line {} sets it too", earlier.line))
            }
            (Some(Some(value)), _) => Ok(value.into()),
        };
        settings.push(Setting {
            file: file.into(),
            line: number,
            key: key.into(),
            value,
        });
    }
    settings
}

/// A value without its quotes, and without a comment after it.
fn unquote(text: &str) -> Option<&str> {
    const QUOTES: [char; 6] = ['"', '\'', '“', '”', '‘', '’'];
    if let Some(quoted) = text.trim().strip_prefix(QUOTES) {
        let (value, rest) = quoted.split_once(QUOTES)?;
        return (rest.is_empty() || rest.trim().starts_with('#')).then_some(value);
    }
    let mut marks = text.match_indices('#').map(|(at, _)| at);
    let comment = marks.find(|&at| text[..at].ends_with(char::is_whitespace));
    Some(text[..comment.unwrap_or(text.len())].trim())
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/settings.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::*;

    fn read(content: &[u8]) -> (Vec<(String, String)>, Vec<String>) {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("a.conf");
        fs::write(&file, content).unwrap();
        let (mut pairs, mut faults) = (Vec::new(), Vec::new());
        for setting in read_settings(&file, true) {
            match setting.value {
                Ok(value) => pairs.push((setting.key, value)),
                Err(fault) => faults.push(format!("line {}: {fault}", setting.line)),
            }
        }
        (pairs, faults)
    }

    #[test]
    fn a_file_as_people_type_or_save_it_reads_as_a_clean_one() {
        let clean = read(b"a = 1 h\nb = x#y\n");
        assert_eq!(
            clean.0,
            [("a", "1 h"), ("b", "x#y")].map(|(key, value)| (key.into(), value.into()))
        );
        let utf16 = "\u{feff}a = 1 h\r\nb = x#y".encode_utf16();
        for content in [
            "\u{feff}a = 1 h\r\nb = x#y\r\n".into(),
            "a=1 h\rb=x#y".into(),
            "\n \n\t a\t=\u{a0}1 h  \n\n# c = 2\n; d\n  --b=x#y # why\n".into(),
            "a = \"1 h\"  # why\nb = 'x#y'".into(),
            "a = “1 h”\nb = x#y".into(),
            b"# caf\xe9\na = 1 h\nb = x#y".to_vec(),
            utf16.flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        ] {
            assert_eq!(read(&content), clean, "{content:?}");
        }
    }

    #[test]
    fn every_fault_is_named_with_its_line_and_without_its_text() {
        let (_, faults) = read(b"a = 1\r\n\r\nhunter2\r\na = 2\r\nb = \"open\r\nc: d = e\r\n");
        assert_eq!(
            faults,
            [
                "line 3: write it as `key = value`",
                "line 4: line 1 sets it too",
                "line 5: quotes must enclose the whole value",
                "line 6: write it as `key = value`"
            ]
        );
    }
}
