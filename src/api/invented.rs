//! Versions for objects that are not shown as the server wrote them.
//!
//! client-go takes an update whose version is unchanged for a resync, and does not hand it on. So
//! other content needs another version, and one that can be told from a real one if it comes back.

/// No real version begins with a zero.
const MARK: &str = "00";
const DIGEST_DIGITS: usize = 6;

/// The result is still a number, and is the same for the same content in every run.
pub fn version(real: &str, content: &[u8]) -> String {
    let digest = crc32fast::hash(content) % 1_000_000;
    format!("{MARK}{digest:0DIGEST_DIGITS$}{real}")
}

pub fn is_invented(version: &str) -> bool {
    version.starts_with(MARK) && version.len() > MARK.len() + DIGEST_DIGITS
}
