//! Kubernetes' quantities, such as `100m`, `1.5Gi` and `1e3`.

/// In thousandths, rounded up as Kubernetes does. `None` if it is no quantity, or is negative.
pub fn thousandths(text: &str) -> Option<u128> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (number, suffix) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let power = |letter: &str, letters: &str| letters.find(letter).filter(|_| letter.len() == 1);
    let (twos, tens): (usize, i32) = match (suffix, suffix.strip_suffix('i')) {
        ("", _) => (0, 0),
        (_, Some(letter)) => (10 * (1 + power(letter, "KMGTPE")?), 0),
        _ if suffix.len() == 1 => (0, 3 * power(suffix, "num kMGTPE")? as i32 - 9),
        _ => (
            0,
            suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into(),
        ),
    };
    let tens = tens + 3 - i32::try_from(fraction.len()).ok()?;
    let (value, scale) = (
        digits.checked_mul(1 << twos)?,
        10_u128.checked_pow(tens.unsigned_abs())?,
    );
    match tens {
        0.. => value.checked_mul(scale),
        _ => Some(value.div_ceil(scale)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_that_the_server_writes_is_read() {
        for (text, expected) in [
            ("2", Some(2000)),
            ("100m", Some(100)),
            ("1500u", Some(2)),
            ("0.5", Some(500)),
            ("1k", Some(1_000_000)),
            ("1.5Ki", Some(1_536_000)),
            ("1Gi", Some(1000 << 30)),
            ("1E", Some(10_u128.pow(21))),
            ("12e3", Some(12_000_000)),
            ("1e999", None),
            ("-1", None),
            ("1i", None),
            ("", None),
        ] {
            assert_eq!(thousandths(text), expected, "{text}");
        }
    }
}
