//! What an exec plugin prints.

use super::{Duration, SystemTime, parse, time};
use crate::fuzz::Check;

impl Check {
    pub fn plugin(input: &[u8]) {
        if let Ok((credentials, _)) = parse(input, SystemTime::UNIX_EPOCH) {
            assert!(credentials.client.is_some() || credentials.token.is_some());
            if let Some(token) = credentials.token {
                assert!(token.is_sensitive() && token.to_str().is_ok());
            }
        }
        let _ = time::parse(&String::from_utf8_lossy(input));

        // One moment, told in any zone.
        if let Some(&[a, b, c, d, hours, minutes]) = input.first_chunk() {
            let (hours, minutes) = (u64::from(hours % 24), u64::from(minutes % 60));
            let offset = Duration::from_secs(hours * 3600 + minutes * 60);
            let seconds = 86_400 + u64::from(u32::from_le_bytes([a, b, c, d]));
            let meant = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            for (sign, local) in [('+', meant + offset), ('-', meant - offset)] {
                let local = humantime::format_rfc3339_seconds(local).to_string();
                let text = local.replace('Z', &format!("{sign}{hours:02}:{minutes:02}"));
                assert_eq!(time::parse(&text), Some(meant));
            }
        }
    }
}
