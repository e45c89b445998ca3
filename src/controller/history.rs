//! What can be learnt only by comparing successive versions of a Node. Pure.
//!
//! A node's clock may be anything, so the times that it writes are only compared with each other.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::node::{NOT_READY, Node, Truth};
use super::verdict;

/// The [`Outage`], as JSON, for the next leader.
pub const OUTAGE: &str = "holdfast/outage";
pub const TAINTED_SINCE: &str = "holdfast/tainted-since";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub outage: Option<Outage>,
    /// By key: since when it has had each NoExecute taint that is not for an outage.
    pub other_taints: BTreeMap<String, Timestamp>,
    /// kubelet's reports in a row that lacked the agent's heartbeat.
    pub reports_without_agent: u8,
}

/// The time since the node was last Ready.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outage {
    pub began: Timestamp,
    /// The first NoExecute taint. A lifecycle controller swaps them, and renews them as it restarts.
    pub tainted: Option<Timestamp>,
    /// When it first had one while it reported as not Ready.
    pub tainted_as_faulty: Option<Timestamp>,
    pub was_silent: bool,
    /// If so, its last word was that it is not Ready.
    pub was_faulty: bool,
    /// The Ready condition's times. While either stays, the node has not been Ready.
    transition: Option<String>,
    heartbeat: Option<String>,
}

/// The value of [`OUTAGE`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    #[serde(flatten)]
    outage: Outage,
    other_taints: BTreeMap<String, Timestamp>,
}

impl History {
    /// `previous` is the last version that we saw, and `unbroken` that we missed none since.
    pub fn of(node: &Node, previous: Option<&Node>, unbroken: bool, now: Timestamp) -> Self {
        let previous = previous.filter(|previous| previous.uid == node.uid);
        let unbroken = unbroken && previous.is_some();
        // Taints have whole seconds, and rounding down would evict early.
        let rounded = now.as_second() + i64::from(now.subsec_nanosecond() > 0);
        let now = Timestamp::from_second(rounded).unwrap_or(now);

        let (recorded, recorded_taints) = (node.annotation(OUTAGE))
            .and_then(|text| serde_json::from_str::<Record>(text).ok())
            .filter(|record| !unbroken && record.outage.goes_on(node))
            .map(|record| (record.outage, record.other_taints))
            .unzip();
        // If the node may have been Ready unseen, time starts over: late is better than early.
        let earlier = (previous.and_then(|previous| previous.history.outage.clone()))
            .filter(|outage| unbroken || outage.goes_on(node))
            .or(recorded);
        let known =
            (previous.map(|previous| &previous.history.other_taints)).or(recorded_taints.as_ref());
        let other_taints = node.other_taints().map(|taint| {
            let seen = known.and_then(|known| known.get(&taint.key).copied());
            // The evictor counts from when it saw the taint, and `kubectl taint` gives no time.
            let added = taint.added().filter(|added| !unbroken && *added <= now);
            (taint.key.clone(), seen.or(added).unwrap_or(now))
        });
        Self {
            outage: Outage::of(node, earlier, unbroken, now),
            other_taints: other_taints.collect(),
            reports_without_agent: verdict::reports_without_agent(node, previous),
        }
    }

    /// Whether a Node's annotation already tells of a silence.
    pub fn has_recorded_silence(node: &Node) -> bool {
        let record = node
            .annotation(OUTAGE)
            .and_then(|text| serde_json::from_str::<Record>(text).ok());
        record.is_some_and(|record| record.outage.was_silent)
    }

    /// For [`OUTAGE`].
    pub fn record(&self) -> Option<String> {
        let record = Record {
            outage: self.outage.clone()?,
            other_taints: self.other_taints.clone(),
        };
        serde_json::to_string(&record).ok()
    }
}

impl Outage {
    fn of(node: &Node, earlier: Option<Self>, unbroken: bool, now: Timestamp) -> Option<Self> {
        let ready = (node.condition("Ready")).filter(|ready| ready.status != Truth::True)?;
        let faulty = ready.status == Truth::False;
        let added = |key: Option<&str>| {
            (node.outage_taints())
                .filter(|taint| key.is_none_or(|key| taint.key == key))
                .map(|taint| taint.added().map_or(now, |added| added.min(now)))
                .min()
        };
        let mut outage = earlier.unwrap_or_else(|| {
            let began = match faulty {
                false => (ready.last_transition_time.as_ref()).and_then(|time| time.parse().ok()),
                // If it has only now failed, any taint is left from the last outage.
                true => added(Some(NOT_READY)).filter(|_| !unbroken),
            };
            let began = began.map_or(now, |began| began.min(now));
            let tainted = (node.annotation(TAINTED_SINCE)).and_then(|text| text.parse().ok());
            Self {
                began,
                tainted: tainted.filter(|since| (began..=now).contains(since)),
                ..Self::default()
            }
        });
        let began = outage.began;
        outage.tainted = outage.tainted.or(added(None).map(|added| added.max(began)));
        if node.is_faulty() && outage.tainted.is_some() {
            let since = added(Some(NOT_READY)).map_or(now, |added| added.max(began));
            outage.tainted_as_faulty.get_or_insert(since);
        }
        outage.was_faulty |= faulty;
        outage.was_silent |= !faulty;
        outage.transition = ready.last_transition_time.clone();
        outage.heartbeat = ready.last_heartbeat_time.clone();
        Some(outage)
    }

    fn goes_on(&self, node: &Node) -> bool {
        let same = |then: &Option<String>, now: &Option<String>| then.is_some() && then == now;
        node.condition("Ready").is_some_and(|ready| {
            same(&self.transition, &ready.last_transition_time)
                || same(&self.heartbeat, &ready.last_heartbeat_time)
        })
    }
}
