//! Config files: lines of `key = value`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::decode_text;

#[derive(Debug, PartialEq)]
pub struct Setting {
    pub file: PathBuf,
    pub line: usize,
    pub key: String,
    pub value: String,
}

impl Setting {
    pub fn fault(&self, what: &str) -> String {
        format!("{}, line {}: {what}", self.file.display(), self.line)
    }
}

/// What `file` sets, and then each `FILE.d/*.conf` in the order of their names. Every fault is named.
pub fn read_settings(file: &Path, must_exist: bool) -> (Vec<Setting>, Vec<String>) {
    let (mut settings, mut faults) = (Vec::new(), Vec::new());
    let unreadable = |path: &Path, cause| format!("cannot read {}: {cause}", path.display());
    let directory = file.with_added_extension("d");
    let drop_ins = drop_ins(&directory).unwrap_or_else(|cause| {
        faults.push(unreadable(&directory, cause));
        Vec::new()
    });
    for path in [file.to_owned()].into_iter().chain(drop_ins) {
        match fs::read(&path) {
            Ok(bytes) => settings.extend(parse(&path, &decode_text(&bytes), &mut faults)),
            Err(cause) if cause.kind() == ErrorKind::NotFound && path == file && !must_exist => {}
            Err(cause) => faults.push(unreadable(&path, cause)),
        }
    }
    (settings, faults)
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

fn parse(file: &Path, text: &str, faults: &mut Vec<String>) -> Vec<Setting> {
    let mut settings: Vec<Setting> = Vec::new();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (line, number) in lines.map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let (key, value) = line.split_once('=').unwrap_or_default();
        let mut setting = Setting {
            file: file.into(),
            line: number,
            key: key.trim().trim_start_matches("--").into(),
            value: String::new(),
        };
        let earlier = settings.iter().find(|other| other.key == setting.key);
        match (unquote(value), earlier) {
            // The line is not quoted, since it may be a token pasted in the wrong place.
            _ if setting.key.is_empty() || setting.key.contains(char::is_whitespace) => {
                faults.push(setting.fault("write it as `key = value`"))
            }
            (None, _) => faults.push(setting.fault("quotes must enclose the whole value")),
            (Some(value), Some(earlier)) if earlier.value != value => faults
                .push(setting.fault(&format!("line {} sets {} too", earlier.line, setting.key))),
            (Some(value), _) => {
                setting.value = value.into();
                settings.push(setting);
            }
        }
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

    fn read(content: &[u8]) -> (Vec<(String, String)>, String) {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("a.conf");
        fs::write(&file, content).unwrap();
        let (settings, faults) = read_settings(&file, true);
        let pairs = settings.into_iter().map(|each| (each.key, each.value));
        (pairs.collect(), faults.join("\n"))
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
        let lines: Vec<_> = faults
            .lines()
            .map(|fault| fault.split_once("a.conf, ").unwrap().1)
            .collect();
        assert_eq!(
            lines,
            [
                "line 3: write it as `key = value`",
                "line 4: line 1 sets a too",
                "line 5: quotes must enclose the whole value",
                "line 6: write it as `key = value`"
            ]
        );
    }
}
