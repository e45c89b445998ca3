//! Versions for objects that are not shown as the server wrote them.
//!
//! client-go takes an update whose version is unchanged for a resync, and does not hand it on. So
//! other content needs another version, and one that can be told from a real one if it comes back.

/// The mark and the digits make 19. That is a well-formed version and fits an `int64`, yet is far
/// above any real one, even where those are nanoseconds since 1970.
const MARK: &str = "90";
const DIGITS: usize = 17;

/// The result is the same for the same content in every run, and grows with the real version.
pub fn version(real: &str, content: &[u8]) -> String {
    let digest = crc32fast::hash(content) % 1_000_000;
    let real = real.parse::<u64>().unwrap_or(0) % 100_000_000_000;
    format!("{MARK}{real:011}{digest:06}")
}

pub fn is_invented(version: &str) -> bool {
    version.starts_with(MARK) && version.len() == MARK.len() + DIGITS
}
