//! Timestamps in RFC 3339, as objects and exec plugins have them.

use std::time::{Duration, SystemTime};

/// Drops any fraction of a second. humantime takes no offset, and on armv7 no time past 2038.
pub fn parse(text: &str) -> Option<SystemTime> {
    let (local, rest) = text.split_at_checked("2006-01-02T15:04:05".len())?;
    let local: der::DateTime = format!("{local}Z").parse().ok()?;
    let is_digit = |it: char| it.is_ascii_digit();
    let zone = match rest.strip_prefix('.') {
        Some(fraction) => (fraction.strip_prefix(is_digit)?).trim_start_matches(is_digit),
        None => rest,
    };
    let local = local.to_system_time();
    match zone.split_at_checked(1)? {
        ("Z", "") => Some(local),
        ("+", ahead) => local.checked_sub(offset(ahead)?),
        ("-", behind) => local.checked_add(offset(behind)?),
        _ => None,
    }
}

/// `hh:mm`, read as that time on the first day of 1970.
fn offset(text: &str) -> Option<Duration> {
    let time: der::DateTime = format!("1970-01-01T{text}:00Z").parse().ok()?;
    Some(time.unix_duration())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_any_zone_and_year_and_nothing_else_is() {
        for (text, seconds) in [
            ("2030-01-01T12:00:00Z", Some(1_893_499_200)),
            ("2030-01-01T12:00:00.999999Z", Some(1_893_499_200)),
            ("2030-01-01T13:30:00.5+01:30", Some(1_893_499_200)),
            ("2030-01-01T07:00:00-05:00", Some(1_893_499_200)),
            ("2038-01-19T03:14:08Z", Some(1 << 31)),
            ("9999-12-31T23:59:59Z", Some(253_402_300_799)),
            ("2030-02-30T12:00:00Z", None),
            ("2030-01-01T12:00:00", None),
            ("2030-01-01T12:00:00.Z", None),
            ("2030-01-01T12:00:00Z ", None),
            ("2030-01-01T12:00:00+1:30", None),
            ("2030-01-01T12:00:00+01:60", None),
            ("2030-01-01T12:00:0é", None),
            ("", None),
        ] {
            let time = seconds.map(|it| SystemTime::UNIX_EPOCH + Duration::from_secs(it));
            assert_eq!(parse(text), time, "{text}");
        }
    }
}
