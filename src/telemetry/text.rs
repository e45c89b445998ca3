//! Escapes untrusted text. Names and messages come from the cluster, from pods and from files, and must not
//! be able to begin a line, move the cursor, or reorder or hide what a person reads.

use std::fmt::Write;
use std::time::SystemTime;

/// What `events.k8s.io` allows an event to say.
pub const MAX_EVENT_BYTES: usize = 1024;

/// Whether a character is invisible or changes the text around it. Joiners are allowed, since some scripts
/// need them.
pub fn is_hidden(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
}

/// Escapes line breaks and hidden characters. Backslashes stay, so a second pass changes nothing.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match is_hidden(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// Truncates to at most `bytes`, ending in `...` if anything was cut.
pub fn cut(mut text: String, bytes: usize) -> String {
    const MARK: &str = "...";
    if text.len() > bytes {
        text.truncate(text.floor_char_boundary(bytes - MARK.len()));
        text.push_str(MARK);
    }
    text
}

/// The same JSON value, with escapes for the hidden characters that serde_json leaves as they are.
pub fn plain_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if character < ' ' || !is_hidden(character) {
            shown.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            let _ = write!(shown, "\\u{unit:04x}");
        }
    }
    shown
}

/// The two largest units, as Go writes them. So it can be typed into an annotation, and any flag.
pub fn duration(seconds: u64) -> String {
    let units = [
        (seconds / 3600, 'h'),
        (seconds / 60 % 60, 'm'),
        (seconds % 60, 's'),
    ];
    let largest = units.into_iter().filter(|(count, _)| *count > 0).take(2);
    let text: String = largest
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect();
    if text.is_empty() { "0s".into() } else { text }
}

/// Formats as RFC 3339, clamped to the years 1970 to 9999.
pub fn timestamp(time: SystemTime) -> String {
    let year_9999 = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, year_9999)).to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_duration_is_short_and_has_no_unit_that_go_lacks() {
        assert_eq!(
            [0, 61, 3601, 90_061, 259_200].map(duration),
            ["0s", "1m1s", "1h1s", "25h1m", "72h"]
        );
    }

    #[test]
    fn hidden_characters_are_shown_and_json_keeps_its_value() {
        let text = "é \"\\ \n\r\x1b[2J\x7f\u{9b}\u{202e}\u{2028}\u{e0041}";
        let shown = r#"é "\ \n\r\u{1b}[2J\u{7f}\u{9b}\u{202e}\u{2028}\u{e0041}"#;
        assert_eq!([plain(text), plain(shown)], [shown; 2]);

        let value = json!({text: [text]});
        let json = plain_json(&format!("{value:#}"));
        assert!(!json.contains(|c| c != '\n' && is_hidden(c)), "{json:?}");
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);

        assert_eq!(
            [8, 7, 6].map(|n| cut("éééé".into(), n)),
            ["éééé", "éé...", "é..."]
        );
    }
}
