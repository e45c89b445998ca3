//! Durations, sizes, names and addresses, one on each line.

use crate::config::{namespace_name, node_name, parse_size};
use crate::policy::{self, Autonomy, go_duration};
use crate::upstream::{Endpoint, Proxies};

/// In the units that Go prints.
fn written(nanoseconds: i64) -> String {
    let sign = if nanoseconds < 0 { "-" } else { "" };
    let all = nanoseconds.unsigned_abs();
    let (seconds, fraction) = (all / 1_000_000_000, all % 1_000_000_000);
    let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    format!("{sign}{hours}h{minutes}m{seconds}.{fraction:09}s")
}

pub fn values(input: &[u8]) {
    if let Some(&bytes) = input.first_chunk() {
        let nanoseconds = i64::from_le_bytes(bytes);
        assert_eq!(go_duration(&written(nanoseconds)), Some(nanoseconds));
    }
    for line in String::from_utf8_lossy(input).lines().take(8) {
        if let Some(nanoseconds) = go_duration(line) {
            assert_eq!(go_duration(&written(nanoseconds)), Some(nanoseconds));
            let autonomy = policy::autonomy(|key| (key == policy::DURATION).then_some(line), None);
            assert_eq!(autonomy == Ok(Autonomy::Forever), nanoseconds <= 0);
        }
        if let Ok(size) = parse_size(line) {
            assert_eq!(parse_size(&size.to_string()), Ok(size));
        }
        if let Ok(name) = node_name(line) {
            assert_eq!(namespace_name(&name).is_ok(), !name.contains('.'));
            assert_eq!(node_name(&name), Ok(name));
        }
        let _ = Endpoint::new(line, None, &Proxies::new(Some("")));
        let _ = Endpoint::new("cloud:6443", Some(line), &Proxies::new(Some(line)));
    }
}
