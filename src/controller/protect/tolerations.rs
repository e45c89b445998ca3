//! What a pod's `tolerationSeconds` should be, and the next write that gets it there. Pure.
//!
//! Once Kubernetes' evictor has started a pod's timer it ignores a change from one finite value to
//! another. So a running timer is first cancelled, by clearing the seconds, and then set again.
//! Each write leaves on the pod all that the next one needs.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::marks::{is_outage_taint, tainted_since};
use crate::controller::node::{NO_EXECUTE, NOT_READY, Node, Truth, UNREACHABLE};
use crate::controller::pod::{Effect, Pod};
use crate::controller::standing::{after, granted};
use crate::policy::Autonomy;

/// The pod's own seconds, as JSON: for each key, those of its NoExecute entries in order.
const ORIGINALS: &str = "holdfast/original-tolerations";
/// Present while the seconds are a remainder, and says of what.
const EVICT_AT: &str = "holdfast/evict-at";
/// Read, to take over from OpenYurt, and written, so that it can take over from us.
const OPENYURT: [(&str, &str); 2] = [
    (
        NOT_READY,
        "apps.openyurt.io/original-not-ready-toleration-duration",
    ),
    (
        UNREACHABLE,
        "apps.openyurt.io/original-unreachable-toleration-duration",
    ),
];
const WILDCARD: &str = "";
/// A pod that is still there this long after its deadline has had its timer started over, as
/// happens whenever kube-controller-manager restarts.
const OVERDUE: Duration = Duration::from_secs(10);

type Seconds = Option<i64>;
type Originals = BTreeMap<String, Vec<Seconds>>;

/// What a node means for its pods.
pub struct Terms<'a> {
    autonomy: Autonomy,
    /// Known once a silent node has been tainted.
    deadline: Option<Timestamp>,
    /// A taint may be on, or about to be.
    in_outage: bool,
    /// The keys of NoExecute taints that have nothing to do with an outage.
    other_taints: Vec<&'a str>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Write(Edit),
    /// The edit sets a timer, and must wait until the evictor has seen the last one cancelled.
    WriteOnceCancelled(Edit),
}

#[derive(Debug, PartialEq)]
pub struct Edit {
    /// By index among the pod's tolerations.
    pub seconds: Vec<(usize, Seconds)>,
    pub annotations: Vec<(&'static str, Option<String>)>,
}

/// A toleration whose seconds we may change.
struct Entry<'a> {
    index: usize,
    key: &'a str,
    present: Seconds,
    original: Seconds,
    /// A wildcard that also decides how long the pod bears somebody else's taint.
    shared: bool,
}

impl<'a> Terms<'a> {
    pub fn of(node: &'a Node, require_grant: bool) -> Self {
        let autonomy = match node.ready() {
            Some(Truth::False) => Autonomy::No,
            _ => granted(node, require_grant),
        };
        Self {
            autonomy,
            deadline: match autonomy {
                Autonomy::For(duration) => tainted_since(node).map(|since| after(since, duration)),
                _ => None,
            },
            in_outage: node.ready().is_some_and(|ready| ready != Truth::True)
                || node.taints.iter().any(is_outage_taint),
            other_taints: (node.taints.iter())
                .filter(|taint| taint.effect == NO_EXECUTE && !is_outage_taint(taint))
                .map(|taint| taint.key.as_str())
                .collect(),
        }
    }

    /// When [`Self::step`] will answer differently though nothing else has changed.
    pub fn overdue_at(&self) -> Option<Timestamp> {
        self.deadline.map(|deadline| after(deadline, OVERDUE))
    }

    /// `None` when the pod is as it should be.
    pub fn step(&self, pod: &Pod, now: Timestamp) -> Option<Step> {
        if pod.terminating {
            return None;
        }
        let (originals, entries) = self.entries(pod);
        let protected = self.autonomy != Autonomy::No && !pod.pinned && !entries.is_empty();
        let ruled = |entry: &Entry| protected && !entry.shared;
        let present = entries.iter().filter(|e| ruled(e)).map(|e| e.present);
        let (seconds, evict_at) = self.ruling(present.collect(), pod.annotation(EVICT_AT), now);
        let wanted = |entry: &Entry| {
            if ruled(entry) {
                seconds
            } else {
                entry.original
            }
        };

        let sets_timer = (self.in_outage || entries.iter().any(|entry| entry.shared))
            && entries.iter().any(|entry| wanted(entry).is_some())
            && (entries.iter().any(|entry| wanted(entry) != entry.present)
                || pod.annotation(EVICT_AT) != evict_at.as_deref());
        if sets_timer && entries.iter().any(|entry| entry.present.is_some()) {
            return edit(pod, &entries, |_| None, Some(&originals), None).map(Step::Write);
        }
        let edit = edit(
            pod,
            &entries,
            wanted,
            protected.then_some(&originals),
            evict_at,
        )?;
        Some(if sets_timer {
            Step::WriteOnceCancelled(edit)
        } else {
            Step::Write(edit)
        })
    }

    /// The seconds and the [`EVICT_AT`] for the entries that the node rules, given their present ones.
    fn ruling(
        &self,
        mut present: Vec<Seconds>,
        evict_at: Option<&str>,
        now: Timestamp,
    ) -> (Seconds, Option<String>) {
        let (Autonomy::For(duration), false) = (self.autonomy, present.is_empty()) else {
            return (None, None);
        };
        let whole = i64::try_from(duration.as_secs()).unwrap_or(i64::MAX);
        let Some(deadline) = self.deadline else {
            return (Some(whole), None);
        };
        let stamp = deadline.to_string();
        if self.overdue_at().is_some_and(|overdue| now >= overdue) {
            return (Some(0), Some(stamp));
        }
        present.dedup();
        match (&present[..], evict_at) {
            // The timer that the taint started is the right one.
            (&[Some(seconds)], None) if seconds == whole => (Some(whole), None),
            (&[Some(remainder)], Some(at)) if at == stamp => (Some(remainder), Some(stamp)),
            _ => {
                let remainder = deadline.as_second() - now.as_second();
                (Some(remainder.clamp(0, whole)), Some(stamp))
            }
        }
    }

    fn entries<'p>(&self, pod: &'p Pod) -> (Originals, Vec<Entry<'p>>) {
        let recorded: Option<Originals> =
            (pod.annotation(ORIGINALS)).and_then(|text| serde_json::from_str(text).ok());
        let mut originals = Originals::new();
        let mut entries = Vec::new();
        for (index, toleration) in pod.tolerations.iter().enumerate() {
            let (key, present) = (&*toleration.key, toleration.seconds);
            if toleration.effect != Effect::NoExecute
                || ![NOT_READY, UNREACHABLE, WILDCARD].contains(&key)
            {
                continue;
            }
            let of_key = originals.entry(key.into()).or_default();
            let original = match &recorded {
                // An entry that was appended since has no record, and has not been touched.
                Some(recorded) => recorded
                    .get(key)
                    .and_then(|all| all.get(of_key.len()).copied()),
                None => left_by_openyurt(pod, key).map(Some),
            }
            .unwrap_or(present);
            of_key.push(original);
            // Seconds on this one would put an end to bearing every other taint too.
            if key == WILDCARD && original.is_none() {
                continue;
            }
            // For each taint the evictor takes the first toleration that matches.
            let answered_earlier = |taint: &&str| {
                (pod.tolerations[..index].iter())
                    .any(|earlier| *earlier.key == **taint && earlier.effect != Effect::Scheduling)
            };
            entries.push(Entry {
                index,
                key,
                present,
                original,
                shared: key == WILDCARD && !self.other_taints.iter().all(answered_earlier),
            });
        }
        (originals, entries)
    }
}

fn left_by_openyurt(pod: &Pod, key: &str) -> Option<i64> {
    let (_, annotation) = OPENYURT.iter().find(|(taint, _)| *taint == key)?;
    pod.annotation(annotation)?.parse().ok()
}

/// The difference between the pod and this state, if there is any.
fn edit(
    pod: &Pod,
    entries: &[Entry],
    wanted: impl Fn(&Entry) -> Seconds,
    originals: Option<&Originals>,
    evict_at: Option<String>,
) -> Option<Edit> {
    let seconds: Vec<_> = (entries.iter())
        .filter(|entry| wanted(entry) != entry.present)
        .map(|entry| (entry.index, wanted(entry)))
        .collect();
    let record = originals.and_then(|originals| serde_json::to_string(originals).ok());
    let mut annotations = vec![(ORIGINALS, record), (EVICT_AT, evict_at)];
    annotations.extend(OPENYURT.map(|(key, annotation)| {
        let first = originals.and(entries.iter().find(|entry| entry.key == key));
        (
            annotation,
            first.and_then(|entry| Some(entry.original?.to_string())),
        )
    }));
    annotations.retain(|(key, value)| pod.annotation(key) != value.as_deref());
    (!seconds.is_empty() || !annotations.is_empty()).then_some(Edit {
        seconds,
        annotations,
    })
}
