//! What a pod's `tolerationSeconds` should be, and the next write that gets it there. Pure.
//!
//! Kubernetes' evictor keeps one timer for a pod, and once that runs it ignores other taints and
//! other seconds. So a wrong timer is first cancelled, by clearing the seconds, and then set to what
//! remains. Each write leaves on the pod all that the next one needs.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::controller::node::{NOT_READY, Node, Truth, UNREACHABLE};
use crate::controller::pod::{Effect, Pod};
use crate::controller::standing::{after, granted_to};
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
/// The empty one matches every taint.
const OUTAGE_KEYS: [&str; 3] = [NOT_READY, UNREACHABLE, ""];
/// What Kubernetes gives a pod that says nothing. More than this was its author's choice.
const DEFAULT_SECONDS: i64 = 300;
/// Not much more overflows the evictor's timer.
const ENDLESS_SECONDS: i64 = 9_000_000_000;
/// A pod that is still there this long after its deadline has had its timer started over, as
/// happens whenever kube-controller-manager restarts.
const OVERDUE: Duration = Duration::from_secs(10);

/// `None` is for ever.
type Seconds = Option<i64>;
type Originals = BTreeMap<String, Vec<Seconds>>;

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

/// What a node means for one of its pods.
pub struct Terms<'a> {
    node: &'a Node,
    pod: &'a Pod,
    autonomy: Autonomy,
    entries: Vec<Entry<'a>>,
}

/// A NoExecute toleration.
struct Entry<'a> {
    index: usize,
    key: &'a str,
    present: Seconds,
    own: Seconds,
    /// What it should be for a timer that starts with its taint.
    whole: Seconds,
    /// The evictor goes by it, or may be about to.
    in_use: bool,
    outage_deadline: Option<Timestamp>,
    /// For somebody else's taint.
    other_deadline: Option<Timestamp>,
}

impl Entry<'_> {
    fn is_for_outage(&self) -> bool {
        OUTAGE_KEYS.contains(&self.key)
    }

    fn deadline(&self) -> Option<Timestamp> {
        (self.outage_deadline.into_iter().chain(self.other_deadline)).min()
    }
}

impl<'a> Terms<'a> {
    pub fn of(node: &'a Node, pod: &'a Pod, require_grant: bool) -> Self {
        let mut terms = Self {
            node,
            pod,
            autonomy: match pod.pinned {
                true => Autonomy::No,
                false => granted_to(pod, node, require_grant),
            },
            entries: entries(pod),
        };
        terms.weigh_outage();
        terms.weigh_other_taints();
        terms
    }

    fn weigh_outage(&mut self) {
        let (node, pod) = (self.node, self.pod);
        let outage = node.history.outage.as_ref();
        let (faulty, reports) = (node.is_faulty(), node.ready() == Some(Truth::False));
        let used = pod.toleration_of(if reports { NOT_READY } else { UNREACHABLE }, "");
        let (autonomy, has_chosen) = (self.autonomy, pod.request().is_some());
        // Seconds of the author's own are kept, unless the pod's annotation outranks them.
        let own_choice = |own: Seconds| !has_chosen && own.is_none_or(|own| own > DEFAULT_SECONDS);
        let used = self.entries.iter().find(|entry| Some(entry.index) == used);
        let deadline = outage.zip(used).and_then(|(outage, &Entry { own, .. })| {
            let own_end = |since: Timestamp| end(since.max(pod.created), own?);
            match autonomy {
                // From the fault, not from a silence before it: each boot begins as not Ready.
                _ if faulty => own_end(outage.tainted_as_faulty?),
                Autonomy::For(duration) if own_choice(own) => {
                    Some(end(outage.tainted?, seconds(duration))?.max(own_end(outage.tainted?)?))
                }
                Autonomy::For(duration) => end(outage.tainted?, seconds(duration)),
                Autonomy::No | Autonomy::Forever => None,
            }
        });
        for entry in self.entries.iter_mut().filter(|e| e.is_for_outage()) {
            entry.in_use = outage.is_some() || node.outage_taints().next().is_some();
            entry.whole = match autonomy {
                _ if faulty => entry.own,
                Autonomy::No => entry.own,
                Autonomy::For(duration) if own_choice(entry.own) => {
                    entry.own.map(|own| own.max(seconds(duration)))
                }
                Autonomy::For(duration) => Some(seconds(duration)),
                Autonomy::Forever => None,
            };
            entry.outage_deadline = entry.whole.and(deadline);
        }
    }

    /// Autonomy shields no pod from these, even if one toleration answers them and an outage alike.
    fn weigh_other_taints(&mut self) {
        for taint in self.node.other_taints() {
            let used = self.pod.toleration_of(&taint.key, &taint.value);
            let Some(entry) = self.entries.iter_mut().find(|e| Some(e.index) == used) else {
                continue;
            };
            let since = self.node.history.other_taints.get(&taint.key);
            let deadline = (since.zip(entry.own))
                .and_then(|(since, own)| end(self.pod.created.max(*since), own));
            entry.other_deadline = entry.other_deadline.into_iter().chain(deadline).min();
            (entry.in_use, entry.whole) = (true, entry.own);
        }
    }

    /// When the pod is to be evicted. That of an ordinary pod is Kubernetes' business.
    fn deadline(&self) -> Option<Timestamp> {
        let deadlines = self.entries.iter().filter_map(Entry::deadline);
        deadlines.min().filter(|_| self.autonomy != Autonomy::No)
    }

    /// When the pod is to be evicted, or will be as its seconds stand, whichever is sooner.
    pub fn nearest_deadline(&self) -> Option<Timestamp> {
        let set = (self.pod.annotation(EVICT_AT)).and_then(|text| text.parse().ok());
        let running = set.or_else(|| {
            let in_use = self.entries.iter().filter(|entry| entry.in_use);
            let tainted = self.node.history.outage.as_ref()?.tainted?;
            end(tainted, in_use.filter_map(|entry| entry.present).min()?)
        });
        running.into_iter().chain(self.deadline()).min()
    }

    /// When [`Self::step`] may answer differently though nothing else has changed.
    pub fn overdue_at(&self) -> Option<Timestamp> {
        self.deadline().map(|deadline| after(deadline, OVERDUE))
    }

    /// `None` when the pod is as it should be.
    pub fn step(&self, now: Timestamp) -> Option<Step> {
        if self.pod.terminating {
            return None;
        }
        let overdue = self.overdue_at().is_some_and(|overdue| now >= overdue);
        let disturbed = self.pod.annotation(EVICT_AT).is_some()
            || (self.entries.iter()).any(|entry| entry.in_use && entry.present != entry.whole);
        match self.deadline() {
            Some(deadline) if disturbed || overdue || self.outage_misleads_evictor() => {
                self.count_down(deadline, overdue, now)
            }
            _ if disturbed => self.set_timer(|entry| entry.whole, None),
            _ => self.edit(|entry| entry.whole, None).map(Step::Write),
        }
    }

    /// Whether the timer that the first taint started may be the wrong one.
    fn outage_misleads_evictor(&self) -> bool {
        let swapped = (self.node.history.outage.as_ref())
            .is_some_and(|outage| outage.was_silent && outage.was_faulty);
        self.entries.iter().any(|e| e.outage_deadline.is_some())
            && (swapped || self.entries.iter().any(|e| e.other_deadline.is_some()))
    }

    fn count_down(&self, deadline: Timestamp, overdue: bool, now: Timestamp) -> Option<Step> {
        let stamp = deadline.to_string();
        let runs = |entry: &Entry| {
            entry.deadline() == Some(deadline) && entry.present.is_some_and(|s| s == 0 || !overdue)
        };
        if self.pod.annotation(EVICT_AT) == Some(&stamp) && self.entries.iter().any(runs) {
            return None;
        }
        let remainder = |entry: &Entry| match entry.deadline() {
            Some(deadline) => Some((deadline.as_second() - now.as_second()).max(0)),
            // A taint that is about to go must not set the timer.
            None if entry.in_use => None,
            None => entry.whole,
        };
        self.set_timer(remainder, Some(stamp))
    }

    fn set_timer(&self, wanted: impl Fn(&Entry) -> Seconds, stamp: Option<String>) -> Option<Step> {
        let in_use = || self.entries.iter().filter(|entry| entry.in_use);
        if in_use().all(|entry| wanted(entry).is_none()) {
            self.edit(wanted, stamp).map(Step::Write)
        } else if in_use().any(|entry| entry.present.is_some()) {
            let cleared = |entry: &Entry| entry.present.filter(|_| !entry.in_use);
            self.edit(cleared, None).map(Step::Write)
        } else {
            self.edit(wanted, stamp).map(Step::WriteOnceCancelled)
        }
    }

    /// The difference between the pod and this state, if there is any.
    fn edit(&self, wanted: impl Fn(&Entry) -> Seconds, evict_at: Option<String>) -> Option<Edit> {
        let entries = || self.entries.iter();
        let seconds: Vec<_> = (entries().filter(|entry| wanted(entry) != entry.present))
            .map(|entry| (entry.index, wanted(entry)))
            .collect();
        let changed: Vec<_> = (entries().filter(|entry| wanted(entry) != entry.own))
            .map(|entry| entry.key)
            .collect();
        let recorded =
            |e: &&Entry| !changed.is_empty() && (e.is_for_outage() || changed.contains(&e.key));
        let mut originals = Originals::new();
        for entry in entries().filter(recorded) {
            (originals.entry(entry.key.into()).or_default()).push(entry.own);
        }
        let record = (serde_json::to_string(&originals).ok()).filter(|_| !originals.is_empty());
        let mut annotations = vec![(ORIGINALS, record), (EVICT_AT, evict_at)];
        annotations.extend(OPENYURT.map(|(key, annotation)| {
            let first = originals.get(key).and_then(|all| *all.first()?);
            (annotation, first.map(|seconds| seconds.to_string()))
        }));
        annotations.retain(|(key, value)| self.pod.annotation(key) != value.as_deref());
        (!seconds.is_empty() || !annotations.is_empty()).then_some(Edit {
            seconds,
            annotations,
        })
    }
}

/// Whether it has yet to get its own seconds back.
pub fn has_changed_pod(pod: &Pod) -> bool {
    !pod.terminating
        && [ORIGINALS, EVICT_AT]
            .iter()
            .any(|key| pod.annotation(key).is_some())
}

/// Each as if no taint were near.
fn entries(pod: &Pod) -> Vec<Entry<'_>> {
    let recorded: Option<Originals> =
        (pod.annotation(ORIGINALS)).and_then(|text| serde_json::from_str(text).ok());
    let mut entries: Vec<Entry> = Vec::new();
    for (index, toleration) in pod.tolerations.iter().enumerate() {
        if toleration.effect != Effect::NoExecute {
            continue;
        }
        let (key, present) = (&*toleration.key, toleration.seconds);
        let place = entries.iter().filter(|earlier| earlier.key == key).count();
        let own = match &recorded {
            // An entry with no record has not been touched.
            Some(recorded) => recorded.get(key).and_then(|all| all.get(place).copied()),
            None => left_by_openyurt(pod, key).map(Some),
        }
        .unwrap_or(present);
        entries.push(Entry {
            index,
            key,
            present,
            own,
            whole: own,
            in_use: false,
            outage_deadline: None,
            other_deadline: None,
        });
    }
    entries
}

fn left_by_openyurt(pod: &Pod, key: &str) -> Option<i64> {
    let (_, annotation) = OPENYURT.iter().find(|(taint, _)| *taint == key)?;
    pod.annotation(annotation)?.parse().ok()
}

fn seconds(duration: Duration) -> i64 {
    i64::try_from(duration.as_secs()).unwrap_or(i64::MAX)
}

fn end(start: Timestamp, seconds: i64) -> Option<Timestamp> {
    let length = Duration::from_secs(seconds.try_into().unwrap_or(0));
    (seconds < ENDLESS_SECONDS).then(|| after(start, length))
}
