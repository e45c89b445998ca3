//! Config files.

use super::{Path, decode_text, parse};
use crate::fuzz::Check;

impl Check {
    pub fn settings(input: &[u8]) {
        let (text, file) = (decode_text(input), Path::new("f"));
        let settings = parse(file, &text);
        // No line is passed over in silence.
        let lines = text.split(['\n', '\r']).map(str::trim);
        let meant = lines.filter(|line| !line.is_empty() && !line.starts_with(['#', ';']));
        assert_eq!(settings.len(), meant.count());

        for setting in settings {
            if let Ok(value) = &setting.value
                && !value.contains(['"', '\'', '“', '”', '‘', '’'])
            {
                let line = format!("--{} = \"{value}\" # why", setting.key);
                let again = parse(file, &line).pop();
                let again = again.map(|again| (again.key, again.value));
                assert_eq!(again, Some((setting.key, setting.value)));
            }
        }
        let units = [0xfeff].into_iter().chain(text.encode_utf16());
        let utf16: Vec<u8> = units.flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode_text(&utf16), text);
    }
}
