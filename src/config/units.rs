//! Quantities as people type them.

/// A size in bytes: `Ki`, `Mi` and `Gi` are powers of 1024, `K`, `M` and `G` of 1000.
///
/// Case and a final `B` do not matter, so `100m` is megabytes, and not Kubernetes' millibytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    if text.contains(',') {
        return Err("a comma is ambiguous in a size; write 1.5GiB or 1500MB".to_owned());
    }
    parse_size::parse_size(text.trim()).map_err(|error| match error {
        parse_size::Error::PosOverflow => "the size is too large".to_owned(),
        _ => "expected a size such as 512MiB, 1.5GB or a number of bytes".to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_mean_them() {
        for (text, bytes) in [
            ("512MiB", 512 << 20),
            ("512Mi", 512 << 20),
            (" 2 gib\n", 2 << 30),
            ("1G", 1_000_000_000),
            ("1.5 GB", 1_500_000_000),
            ("100m", 100_000_000),
            ("4096", 4096),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_size_is_refused_for_its_cause() {
        for text in ["", "MiB", "-1", "ten", "5 parsecs", "1.2.3G", "10%"] {
            assert!(parse_size(text).unwrap_err().contains("512MiB"), "{text}");
        }
        assert!(parse_size("1,5G").unwrap_err().contains("comma"));
        assert!(parse_size("99EiB").unwrap_err().contains("too large"));
    }
}
