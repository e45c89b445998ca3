//! When an agent's verdict on its node lapses. Pure.
//!
//! The agent copies the heartbeat of each of kubelet's reports to the Autonomy condition, so a
//! report without it did not pass through the agent.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::node::{Node, Truth};
use crate::policy::{self, CONDITION, REASON_AGENT_GONE, REASON_CACHE_FAILED};

const REPORTS_TO_LAPSE: u8 = 2;
const FIRST_TO_RENEW: [u64; 3] = [0, 2, 0];
const GONE: &str = "kubelet reports without the holdfast agent";
const GONE_AFTER_FAILURE: &str =
    "kubelet reports without the holdfast agent, whose cache had failed";

fn heartbeat<'a>(node: &'a Node, condition: &str) -> Option<&'a str> {
    node.condition(condition)?.last_heartbeat_time.as_deref()
}

fn renews(version: &str) -> bool {
    let numbers = version.split(['.', '-', '+']).take(3);
    let numbers: Vec<u64> = numbers.map_while(|number| number.parse().ok()).collect();
    numbers.len() == 3 && numbers[..] >= FIRST_TO_RENEW[..]
}

pub fn reports_without_agent(node: &Node, previous: Option<&Node>) -> u8 {
    let (kubelet, agent) = (heartbeat(node, "Ready"), heartbeat(node, CONDITION));
    let version = node.annotation(policy::AGENT_VERSION);
    if kubelet == agent || node.condition(CONDITION).is_none() || !version.is_some_and(renews) {
        return 0;
    }
    let Some(previous) = previous else {
        // Both are by the node's clock, in a form that sorts.
        return u8::from(kubelet > agent);
    };
    if agent != heartbeat(previous, CONDITION)
        || version != previous.annotation(policy::AGENT_VERSION)
    {
        return 0;
    }
    let reported = kubelet != heartbeat(previous, "Ready");
    (previous.history.reports_without_agent).saturating_add(reported.into())
}

pub fn has_lapsed(node: &Node) -> bool {
    (node.condition(CONDITION)).is_some_and(|condition| condition.reason == REASON_AGENT_GONE)
}

/// By the agent's last word, which a lapse does not take back.
pub fn cache_failed(node: &Node) -> bool {
    node.condition(CONDITION).is_some_and(|condition| {
        condition.reason == REASON_CACHE_FAILED || condition.message == GONE_AFTER_FAILURE
    })
}

/// A strategic patch for the Node's status, if the verdict must lapse.
pub fn lapse(node: &Node, now: Timestamp) -> Option<Value> {
    let due = node.history.reports_without_agent >= REPORTS_TO_LAPSE
        && node.ready() != Some(Truth::Unknown);
    due.then(|| {
        json!({
            "metadata": {
                "resourceVersion": node.resource_version,
                // Without the version, whatever takes the condition over, as yurthub does, keeps it.
                "annotations": {
                    policy::AGENT_VERSION: null,
                    policy::CHECK: null,
                    policy::CERTIFICATE_EXPIRY: null,
                    policy::CONFIG_MISTAKES: null,
                },
            },
            "status": {"conditions": [{
                "type": CONDITION,
                "status": "Unknown",
                "reason": REASON_AGENT_GONE,
                "message": if cache_failed(node) { GONE_AFTER_FAILURE } else { GONE },
                "lastTransitionTime": Time(now),
            }]},
        })
    })
}
