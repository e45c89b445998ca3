//! Whom a certificate names, and when it holds. An X.509 parser would add more to the binary than all
//! of `certs`.

use std::ops::Range;
use std::time::SystemTime;

use super::der::Attribute;

/// The tag and content of the DER value at the front, which is then skipped.
fn take<'a>(der: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&[tag, first], rest) = der.split_first_chunk()?;
    let (length, rest) = match first {
        ..=0x7f => (usize::from(first), rest),
        0x80..=0x83 => {
            let (digits, rest) = rest.split_at_checked(usize::from(first - 0x80))?;
            (
                digits
                    .iter()
                    .fold(0, |length, &digit| length << 8 | usize::from(digit)),
                rest,
            )
        }
        _ => return None,
    };
    let (content, rest) = rest.split_at_checked(length)?;
    *der = rest;
    Some((tag, content))
}

/// The fields from `validity` on, as RFC 5280 section 4.1 lays them out.
fn from_validity(mut certificate: &[u8]) -> Option<&[u8]> {
    const VERSION: u8 = 0xa0;
    let mut fields = take(&mut take(&mut certificate)?.1)?.1;
    // The serial number, the signature's algorithm and the issuer, after a version unless it is 1.
    for _ in 0..3 + usize::from(fields.first() == Some(&VERSION)) {
        take(&mut fields)?;
    }
    Some(fields)
}

/// What the issuer signed, and the signature.
pub fn signed_part(mut certificate: &[u8]) -> Option<(&[u8], &[u8])> {
    let whole = take(&mut certificate)?.1;
    let mut rest = whole;
    take(&mut rest)?;
    let signed = whole.get(..whole.len() - rest.len())?;
    take(&mut rest)?;
    Some((signed, take(&mut rest)?.1.get(1..)?))
}

/// The values of one attribute of the subject.
pub fn attributes(certificate: &[u8], wanted: Attribute) -> Vec<&str> {
    let mut found = Vec::new();
    let mut read = || -> Option<()> {
        let mut fields = from_validity(certificate)?;
        take(&mut fields)?;
        let mut subject = take(&mut fields)?.1;
        loop {
            let mut attributes = take(&mut subject)?.1;
            while let Some((_, mut attribute)) = take(&mut attributes) {
                if take(&mut attribute)?.1 == wanted.id() {
                    found.extend(str::from_utf8(take(&mut attribute)?.1));
                }
            }
        }
    };
    read();
    found
}

/// The whole SubjectPublicKeyInfo, and the extensions that follow it.
pub fn key_and_rest(certificate: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut fields = from_validity(certificate)?;
    take(&mut fields)?;
    take(&mut fields)?;
    let mut rest = fields;
    take(&mut rest)?;
    Some((fields.get(..fields.len() - rest.len())?, rest))
}

pub fn validity(certificate: &[u8]) -> Option<Range<SystemTime>> {
    let mut validity = take(&mut from_validity(certificate)?)?.1;
    Some(time(&mut validity)?..time(&mut validity)?)
}

fn time(der: &mut &[u8]) -> Option<SystemTime> {
    const UTC_TIME: u8 = 0x17;
    let (tag, time) = take(der)?;
    let time = str::from_utf8(time).ok()?;
    let century = match tag {
        UTC_TIME if time < "50" => "20",
        UTC_TIME => "19",
        _ => "",
    };
    let time = format!("{century}{time}");
    // humantime, like Linux, has no time before 1970.
    if time.as_str() < "1970" {
        return Some(SystemTime::UNIX_EPOCH);
    }
    let [year, month, day, hour, minute, second] =
        [0..4, 4..6, 6..8, 8..10, 10..12, 12..14].map(|part| time.get(part));
    humantime::parse_rfc3339(&format!(
        "{}-{}-{}T{}:{}:{}Z",
        year?, month?, day?, hour?, minute?, second?
    ))
    .ok()
}

#[cfg(test)]
mod tests {
    fn value(tag: u8, content: &[u8]) -> Vec<u8> {
        [
            &[tag, 0x82],
            &(content.len() as u16).to_be_bytes()[..],
            content,
        ]
        .concat()
    }

    #[test]
    fn both_versions_and_both_forms_of_time_are_read_and_no_truncation_is() {
        for (version, tag, time, expected) in [
            (
                &[0xa0, 0][..],
                0x17,
                "491231235959Z",
                "2049-12-31T23:59:59Z",
            ),
            (&[], 0x17, "990101000000Z", "1999-01-01T00:00:00Z"),
            (&[], 0x18, "21260102030405Z", "2126-01-02T03:04:05Z"),
        ] {
            let not_after = |der: &[u8]| super::validity(der).map(|validity| validity.end);
            let validity = [value(0x17, b"700101000000Z"), value(tag, time.as_bytes())].concat();
            let fields = [
                version,
                &[2, 1, 7, 0x30, 0, 0x30, 0],
                &value(0x30, &validity),
            ]
            .concat();
            let certificate = value(0x30, &value(0x30, &fields));
            assert_eq!(
                not_after(&certificate),
                humantime::parse_rfc3339(expected).ok()
            );
            assert!((0..certificate.len()).all(|cut| not_after(&certificate[..cut]).is_none()));
        }
    }
}
