//! Bootstrap tokens, pins, and the signature of `cluster-info`.

use super::{JoinToken, Pin};
use crate::fuzz::Check;

impl Check {
    pub fn join(input: &[u8]) {
        let text = String::from_utf8_lossy(input);
        let ours = JoinToken::parse("abcdef.0123456789abcdef").expect("a token");
        for line in text.lines().take(3) {
            if let Ok(token) = JoinToken::parse(line) {
                assert_eq!(
                    (token.whole().as_str(), 23),
                    (line.trim(), line.trim().len())
                );
            }
            if let Ok(Pin(hash)) = Pin::parse(line) {
                assert!(line.eq_ignore_ascii_case(&format!("sha256:{hash}")) && hash.len() == 64);
            }
            assert!(!ours.signed("never signed", line));
        }
    }
}
