//! The Node condition `Autonomy`, with yurthub's statuses, reasons and good-weather messages. Pure.

use serde::{Deserialize, Serialize};

use super::audit::Missing;
use crate::policy::{REASON_CACHE_FAILED, REASON_DISABLED, REASON_ENABLED};
use crate::telemetry::text::plain;

/// How many audits in a row must fail. A new pod, or one slow commit, fails one.
pub const FAILURE_THRESHOLD: u32 = 3;
const MAX_MESSAGE_BYTES: usize = 1000;
const MAX_LINE_BYTES: usize = 300;
const DISABLED: &str = "The autonomy is disabled or this node is not edge node";
const ENABLED: &str = "The autonomy is enabled and it works fine";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn is_bad(&self) -> bool {
        self.reason == REASON_CACHE_FAILED
    }

    /// What the condition should be after so many `failures` of the audit, the last of which found `missing`.
    /// Until they are enough, it claims nothing that it did not claim before.
    pub fn next(
        current: Option<&Self>,
        requested: bool,
        failures: u32,
        missing: &[Missing],
    ) -> Option<Self> {
        let bad =
            failures >= FAILURE_THRESHOLD || (failures > 0 && current.is_some_and(Self::is_bad));
        let (status, reason, message) = match (bad, requested) {
            (true, true) => ("Unknown", REASON_CACHE_FAILED, message(missing)),
            (true, false) => ("False", REASON_CACHE_FAILED, message(missing)),
            (false, false) => ("False", REASON_DISABLED, DISABLED.into()),
            (false, true) if failures > 0 => return current.cloned(),
            (false, true) => ("True", REASON_ENABLED, ENABLED.into()),
        };
        Some(Self {
            status: status.into(),
            reason: reason.into(),
            message,
        })
    }
}

fn message(missing: &[Missing]) -> String {
    let mut lines = Vec::new();
    let mut bytes = 0;
    for item in missing {
        let mut line = item.describe();
        if let Some(pod) = item.pods.first().filter(|pod| !line.contains(*pod)) {
            line = format!("pod {pod}: {line}");
        }
        line = plain(&line);
        line.truncate(line.floor_char_boundary(MAX_LINE_BYTES));
        bytes += line.len() + 1;
        if bytes > MAX_MESSAGE_BYTES - 50 {
            let left = missing.len() - lines.len();
            lines.push(format!("and {left} more; see `holdfast check`"));
            break;
        }
        lines.push(line);
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::super::audit::Cause;
    use super::*;

    fn missing(count: usize) -> Vec<Missing> {
        let item = |n| Missing {
            what: format!("Secret a/{n}"),
            reference: None,
            pods: ["a/web".into()].into(),
            has_run: true,
            cause: Cause::Failed("é".repeat(400)),
        };
        (0..count).map(item).collect()
    }

    #[test]
    fn it_turns_bad_on_the_third_failure_and_good_only_on_a_clean_audit() {
        let mut current = None;
        for (requested, failures, expected) in [
            (true, 1, None),
            (false, 2, Some(("False", REASON_DISABLED))),
            (true, 2, Some(("False", REASON_DISABLED))),
            (true, 0, Some(("True", REASON_ENABLED))),
            (true, 2, Some(("True", REASON_ENABLED))),
            (true, 3, Some(("Unknown", REASON_CACHE_FAILED))),
            // The agent has restarted.
            (true, 1, Some(("Unknown", REASON_CACHE_FAILED))),
            (false, 2, Some(("False", REASON_CACHE_FAILED))),
            (false, 0, Some(("False", REASON_DISABLED))),
        ] {
            let missing = missing(failures.min(1) as usize);
            current = Condition::next(current.as_ref(), requested, failures, &missing);
            let shown = current.as_ref().map(|now| (&*now.status, &*now.reason));
            assert_eq!(shown, expected, "{requested} {failures}");
        }
    }

    #[test]
    fn the_message_is_bounded_and_counts_what_it_leaves_out() {
        let message = message(&missing(500));
        assert!(message.len() <= MAX_MESSAGE_BYTES);
        assert!(message.starts_with("pod a/web: Secret a/0 is not stored"));
        assert!(message.contains(&format!("and {} more", 501 - message.lines().count())));
    }
}
