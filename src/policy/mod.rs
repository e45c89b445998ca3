//! What a Node's annotations ask for, and the names that the agent and the controller share. Pure.

mod labels;
pub mod site;

use std::time::Duration;

pub use labels::{LabelSelector, label_key};

/// How long the node may be silent, in Go's grammar, or [`OFF`]. Zero or less is for ever.
pub const DURATION: &str = "node.openyurt.io/autonomy-duration";
/// The same, as the controller writes it for a policy. The Node's own outranks it.
pub const POLICY_DURATION: &str = "holdfast/policy-duration";
/// The same on a pod, which may only ask for less.
pub const POD_DURATION: &str = "holdfast/autonomy-duration";
pub const OFF: &str = "off";
/// Either, set to `true`, means for ever and beats a duration.
pub const DEPRECATED: [&str; 2] = ["node.beta.openyurt.io/autonomy", "apps.openyurt.io/binding"];
/// A node with this label set to `false` is never autonomous.
pub const EDGE_WORKER: &str = "openyurt.io/is-edge-worker";

/// The label by which the controller answers a request.
pub const GRANT: &str = "node.autonomy.openyurt.io/status";

/// The Node condition that the agent keeps, and its reasons. They are yurthub's.
pub const CONDITION: &str = "Autonomy";
pub const REASON_ENABLED: &str = "autonomy enabled successfully";
pub const REASON_DISABLED: &str = "autonomy disabled";
pub const REASON_CACHE_FAILED: &str = "cache failed";
/// The controller sets this one, with the status Unknown, once kubelet reports without its agent.
pub const REASON_AGENT_GONE: &str = "AgentGone";

/// In the message of the Node's Ready condition while kubelet ends its pods for a graceful shutdown.
pub const SHUTTING_DOWN: &str = "node is shutting down";

/// Node annotations by which an agent behind NAT reports to the controller's metrics.
pub const AGENT_VERSION: &str = "holdfast/version";
/// RFC 3339; absent if the node has no client certificate.
pub const CERTIFICATE_EXPIRY: &str = "holdfast/certificate-expiry";
/// What `holdfast check` says: [`CHECK_PASS`] or [`CHECK_FAIL`].
pub const CHECK: &str = "holdfast/check";
pub const CHECK_PASS: &str = "pass";
pub const CHECK_FAIL: &str = "fail";
/// The first mistakes in the agent's config files, as a JSON array of objects with `file`, `line`
/// and `key`; absent if there are none. It never holds a value, which may be a token.
pub const CONFIG_MISTAKES: &str = "holdfast/config-mistakes";

/// On a pod: a Service of its namespace, whose only endpoint it is on its own node.
pub const LOCAL_ENDPOINT_FOR: &str = "holdfast/local-endpoint-for";

/// On a pod, set to `true`: it is the only candidate for its Leases, and so may keep them offline.
pub const OFFLINE_LEASES: &str = "holdfast/offline-leases";

/// The label of a pod that only pulls the images of a DaemonSet's revision.
pub const PULL_FOR: &str = "holdfast/pull-for";
/// A pod's conditions in an OTA upgrade, and what comes before the revision in their messages.
pub const NEEDS_UPGRADE: &str = "PodNeedUpgrade";
pub const IMAGE_READY: &str = "PodImageReady";
pub const REVISION_PREFIX: &str = "controllerrevision: ";

/// From the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Autonomy {
    #[default]
    No,
    /// In whole seconds, and at least one: a toleration of 0 would evict at once.
    For(Duration),
    Forever,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{DURATION} is {0:?}, which is not a duration; write it like 30s, 90m or 1h30m, a day as 24h, and for ever as 0"
)]
pub struct BadDuration(String);

/// [`autonomy`] for a Node's `metadata`.
pub fn autonomy_in(metadata: &serde_json::Value) -> Result<Autonomy, BadDuration> {
    let edge_worker = metadata["labels"][EDGE_WORKER].as_str();
    autonomy(|key| metadata["annotations"][key].as_str(), edge_worker)
}

/// Whether a graceful shutdown leaves a Node its pods. A cordoned one is being drained, which waits for their ends.
pub fn keeps_pods_at_shutdown(node: &serde_json::Value) -> bool {
    autonomy_in(&node["metadata"]).unwrap_or_default() != Autonomy::No
        && node["spec"]["unschedulable"] != true
}

/// Reads a Node's request, given its annotations and the value of its [`EDGE_WORKER`] label.
/// A node whose duration is bad is not autonomous.
pub fn autonomy<'a>(
    annotation: impl Fn(&str) -> Option<&'a str>,
    edge_worker: Option<&str>,
) -> Result<Autonomy, BadDuration> {
    if edge_worker == Some("false") {
        return Ok(Autonomy::No);
    }
    if DEPRECATED.iter().any(|key| annotation(key) == Some("true")) {
        return Ok(Autonomy::Forever);
    }
    let given = |key| annotation(key).filter(|text| !text.is_empty());
    match given(DURATION).or(given(POLICY_DURATION)) {
        Some(text) => parse(text).ok_or_else(|| BadDuration(text.chars().take(40).collect())),
        None => Ok(Autonomy::No),
    }
}

/// Where a Node's request comes from, even if that is for no autonomy.
pub fn source_in(metadata: &serde_json::Value) -> Option<&'static str> {
    let annotation = |key: &str| metadata["annotations"][key].as_str().unwrap_or_default();
    if metadata["labels"][EDGE_WORKER] == "false" {
        Some("label")
    } else if !annotation(DURATION).is_empty() || DEPRECATED.map(annotation).contains(&"true") {
        Some("annotation")
    } else {
        (!annotation(POLICY_DURATION).is_empty()).then_some("policy")
    }
}

/// The value of any of the annotations for a duration.
pub fn parse(text: &str) -> Option<Autonomy> {
    if text == OFF {
        return Some(Autonomy::No);
    }
    Some(match u64::try_from(go_duration(text)?) {
        Ok(0) | Err(_) => Autonomy::Forever,
        Ok(positive) => Autonomy::For(Duration::from_secs((positive / 1_000_000_000).max(1))),
    })
}

/// Go's `time.ParseDuration`, in nanoseconds. humantime takes `1d` and `1h 30m`, and not `.5h`.
pub fn go_duration(text: &str) -> Option<i64> {
    let negative = text.starts_with('-');
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let mut total: i128 = 0;
    loop {
        let numeric = |c: char| c.is_ascii_digit() || c == '.';
        let (number, after) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, after) = after.split_at(after.find(numeric).unwrap_or(after.len()));
        let unit: i128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return None;
        }
        let value = |digits: &str| match digits {
            "" => Some(0),
            _ => digits.parse::<u64>().ok().map(i128::from),
        };
        let fraction = &fraction[..fraction.len().min(18)];
        total = total.checked_add(
            value(whole)? * unit + value(fraction)? * unit / 10_i128.pow(fraction.len() as u32),
        )?;
        rest = after;
        if rest.is_empty() {
            return i64::try_from(if negative { -total } else { total }).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(
        annotations: &[(&str, &'static str)],
        edge_worker: Option<&str>,
    ) -> Result<Autonomy, BadDuration> {
        let find = |key: &str| annotations.iter().find(|(name, _)| *name == key);
        autonomy(|key| find(key).map(|(_, value)| *value), edge_worker)
    }

    fn duration(text: &'static str) -> Result<Autonomy, BadDuration> {
        read(&[(DURATION, text)], None)
    }

    #[test]
    fn durations_follow_gos_grammar() {
        for (text, seconds) in [
            ("30s", 30),
            ("30m1h", 5400),
            ("1.5h", 5400),
            (".5h", 1800),
            ("1.h", 3600),
            ("+5s", 5),
            ("1.9s", 1),
            ("500ms", 1),
            ("1µs", 1),
            ("2562047h", 9_223_369_200),
        ] {
            let expected = Autonomy::For(Duration::from_secs(seconds));
            assert_eq!(duration(text), Ok(expected), "{text}");
        }
        for text in [
            "0",
            "-0",
            "+0",
            "0s",
            "-5s",
            "0.1ns",
            "-9223372036854775808ns",
        ] {
            assert_eq!(duration(text), Ok(Autonomy::Forever), "{text}");
        }
        for text in [
            "1d", "1w", "1M", "1h 30m", "30 s", " 30s", "5min", "30", "00", "1H", "true", "-",
            ".s", "h", "1..s", "1.2.3s", "1h-5m", "1h0", "2562048h",
        ] {
            let refusal = duration(text).unwrap_err().to_string();
            assert!(refusal.contains("24h"), "{text}");
        }
    }

    #[test]
    fn a_nodes_own_annotation_beats_its_policy() {
        let second = Ok(Autonomy::For(Duration::from_secs(1)));
        for (own, expected) in [
            ("", second),
            ("off", Ok(Autonomy::No)),
            ("0", Ok(Autonomy::Forever)),
        ] {
            assert_eq!(
                read(&[(POLICY_DURATION, "1s"), (DURATION, own)], None),
                expected
            );
        }
    }

    #[test]
    fn the_label_beats_the_deprecated_annotations_and_they_beat_the_duration() {
        assert_eq!(read(&[(DURATION, "")], Some("true")), Ok(Autonomy::No));
        for key in DEPRECATED {
            assert_eq!(
                read(&[(key, "true"), (DURATION, "1d")], None),
                Ok(Autonomy::Forever)
            );
            assert_eq!(
                read(&[(key, "false"), (DURATION, "1s")], None),
                Ok(Autonomy::For(Duration::from_secs(1)))
            );
            assert_eq!(read(&[(key, "True")], None), Ok(Autonomy::No));
            assert_eq!(read(&[(key, "true")], Some("false")), Ok(Autonomy::No));
        }
    }
}
