//! Text as Go's `encoding/json` writes it.

use std::io::Write;

/// The ASCII that stands for itself in a string.
static PLAIN_IN_STRINGS: [bool; 256] = ascii_but(b"<>&\"\\");
/// And in JSON that is passed on.
static PLAIN_IN_JSON: [bool; 256] = ascii_but(b"<>& ");

const fn ascii_but(special: &[u8]) -> [bool; 256] {
    let (mut table, mut at) = ([false; 256], b' ' as usize);
    while at < 0x80 {
        table[at] = true;
        at += 1;
    }
    at = 0;
    while at < special.len() {
        table[special[at] as usize] = false;
        at += 1;
    }
    table
}

/// Most bytes pass through here, and a build for size would not inline an iterator's closure.
fn plain_length(text: &[u8], plain: &[bool; 256]) -> usize {
    let mut length = 0;
    while length < text.len() && plain[text[length] as usize] {
        length += 1;
    }
    length
}

pub fn write_string(out: &mut Vec<u8>, mut text: &[u8]) {
    out.push(b'"');
    loop {
        let (plain, rest) = text.split_at(plain_length(text, &PLAIN_IN_STRINGS));
        out.extend_from_slice(plain);
        let [first, ..] = *rest else { break };
        let (escape, length): (&[u8], _) = match first {
            b'"' => (br#"\""#, 1),
            b'\\' => (br"\\", 1),
            b'\n' => (br"\n", 1),
            b'\r' => (br"\r", 1),
            b'\t' => (br"\t", 1),
            0x08 => (br"\b", 1),
            0x0c => (br"\f", 1),
            _ => match first_character(rest) {
                Some(character) => {
                    write_character(out, character);
                    (b"", character.len_utf8())
                }
                None => (br"\ufffd", 1),
            },
        };
        out.extend_from_slice(escape);
        text = &rest[length..];
    }
    out.push(b'"');
}

/// Passes valid JSON on, without white space and with Go's escapes.
pub fn write_compact(out: &mut Vec<u8>, json: &str) {
    if plain_length(json.as_bytes(), &PLAIN_IN_JSON) == json.len() {
        return out.extend_from_slice(json.as_bytes());
    }
    let (mut in_string, mut escaped) = (false, false);
    for character in json.chars() {
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        if in_string || !character.is_ascii_whitespace() {
            write_character(out, character);
        }
    }
}

fn first_character(text: &[u8]) -> Option<char> {
    let longest = &text[..text.len().min(4)];
    longest.utf8_chunks().next()?.valid().chars().next()
}

fn write_character(out: &mut Vec<u8>, character: char) {
    if let ..' ' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' = character {
        let _ = write!(out, "\\u{:04x}", u32::from(character));
    } else {
        out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
}
