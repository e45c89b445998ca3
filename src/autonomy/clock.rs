//! Whether this box's clock can be believed.

use std::time::{Duration, SystemTime};

use super::Finding;
use crate::telemetry::text::timestamp;

/// Signers date a certificate back by this much.
const TOLERANCE: Duration = Duration::from_secs(300);

/// `server` is its time now, if it can be heard. `passed` is a time that is known to be over.
pub fn warning(
    now: SystemTime,
    server: Option<SystemTime>,
    passed: Option<SystemTime>,
) -> Option<Finding> {
    let problem = match (server, passed) {
        (Some(server), _) if now + TOLERANCE < server || server + TOLERANCE < now => {
            format!("but the API server's says {}", timestamp(server))
        }
        (None, Some(passed)) if now + TOLERANCE < passed => format!(
            "but {} has passed, so the API server's certificate may seem not valid yet",
            timestamp(passed)
        ),
        _ => return None,
    };
    let problem = format!("the clock says {}, {problem}", timestamp(now));
    let fix = "set the time, or let NTP through; the agent needs no restart";
    Some(Finding::new("clock", problem, fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_is_believed_before_the_past_and_small_differences_pass() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        for (server, passed, warned) in [
            (Some(1300), Some(9000), false),
            (Some(1301), None, true),
            (Some(699), None, true),
            (None, Some(1301), true),
            (None, Some(0), false),
            (None, None, false),
        ] {
            let warning = warning(at(1000), server.map(at), passed.map(at));
            assert_eq!(warning.is_some(), warned, "{server:?} {passed:?}");
        }
    }
}
