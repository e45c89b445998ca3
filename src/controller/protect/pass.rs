//! One reconcile pass over a node and its pods, which finds the writes that they need.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::attempts::{Attempt, Attempts};
use super::marks::{self, Pods};
use super::readiness::{Turn, released_at, turn};
use super::tolerations::{Step, Terms};
use super::writes::{Write, WriteError};
use crate::controller::events::Severity;
use crate::controller::history::History;
use crate::controller::node::Node;
use crate::controller::pod::Pod;
use crate::controller::standing::{Standing, after, granted, granted_to, standing, standing_with};
use crate::controller::{Context, verdict};
use crate::policy::{Autonomy, POD_DURATION, REASON_AGENT_GONE};

/// How long the evictor is given to notice that a pod's seconds were cleared.
const CANCELLATION: Duration = Duration::from_secs(3);
/// Deadlines are on the wall clock, which may be stepped.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// The API server forgets an event after an hour.
const WARN_AGAIN: Duration = Duration::from_secs(50 * 60);
/// The deadline of a write that cannot bring an eviction on, and so yields to those that are near.
const SOON: Duration = Duration::from_secs(30);

/// What one pass hands to the next. Losing it costs a little time, and nothing else.
#[derive(Default)]
pub struct Memory {
    pub attempts: Attempts,
    /// By UID: since when a pod's seconds have been clear.
    cleared: HashMap<Box<str>, Instant>,
    /// By reason: the last event about a trouble that lasts.
    warned: HashMap<&'static str, (String, Instant)>,
    /// The last event about readiness, until the node is heard from as Ready.
    announced: Option<Turn>,
}

impl Memory {
    pub fn is_blank(&self) -> bool {
        self.attempts.is_empty()
            && self.cleared.is_empty()
            && self.warned.is_empty()
            && self.announced.is_none()
    }
}

#[derive(Default)]
pub struct Findings {
    /// Those that can be sent now, each with the time by which it matters, if it is urgent.
    pub writes: Vec<(Write, Option<Timestamp>)>,
    /// When another pass is due even if nothing changes.
    pub due: Option<Instant>,
    pub pods_not_updated: usize,
}

struct Pass<'a> {
    context: &'a Context,
    node: Arc<Node>,
    memory: &'a mut Memory,
    findings: Findings,
    now: Timestamp,
    /// Why each pod that cannot be updated cannot.
    refusals: HashMap<String, String>,
}

pub fn pass(context: &Context, name: &str, memory: &mut Memory) -> Findings {
    let pods = context.cache.pods_on(name);
    let mut pass = Pass {
        context,
        // The pods of a Node that does not exist are those of an ordinary one.
        node: context.cache.node(name).unwrap_or_default(),
        memory,
        findings: Findings::default(),
        now: Timestamp::now(),
        refusals: HashMap::new(),
    };
    let turned = pass.readiness(&pods);
    let tolerating = pass.tolerations(&pods);
    if turned || !marks::is_being_withdrawn(&pass.node) {
        pass.marks(tolerating);
    }
    pass.warn_of_troubles(&pods);
    pass.memory.attempts.forget_unwanted();
    pass.findings
}

/// Takes note of how a write has ended.
pub fn conclude(
    context: &Context,
    name: &str,
    memory: &mut Memory,
    write: &Write,
    outcome: Result<(), WriteError>,
) {
    let node = context.cache.node(name).unwrap_or_default();
    match (write, &outcome) {
        (_, Err(cause)) if cause.is_stale() => {}
        (_, Err(cause)) => match write.pod() {
            Some(pod) => warn!("cannot update pod {}/{}: {cause}", pod.namespace, pod.name),
            None => warn!("cannot update node {name}: {cause}"),
        },
        (Write::Readiness(_, turn), Ok(())) => {
            if turn.is_for_node() && memory.announced.replace(*turn) != Some(*turn) {
                let (severity, state) = match turn.takes_out() {
                    true => (Severity::Warning, "NotReady"),
                    false => (Severity::Normal, "Ready again"),
                };
                let message = format!("{}: marking its pods {state}", turn.message());
                context
                    .events
                    .announce(&node, severity, turn.reason(), &message);
            }
        }
        (Write::Tolerations(pod, edit), Ok(())) => {
            debug!("pod {}/{}: {edit:?}", pod.namespace, pod.name);
            memory.cleared.remove(&pod.uid);
        }
        (Write::Marks(before, patch), Ok(())) => {
            debug!("node {name}: {patch}");
            // The record on the Node makes it once for each outage, whoever leads.
            if let Standing::Held { until } =
                standing(before, context.require_grant, Timestamp::now())
                && !History::has_recorded_silence(before)
            {
                let end = until.map_or("for ever".into(), |end| format!("until {end}"));
                let message = format!("The node is silent, and its pods are held {end}");
                context
                    .events
                    .announce(before, Severity::Normal, "AutonomyStarted", &message);
            }
        }
        (Write::Lapse(..), Ok(())) => {
            let message = "kubelet reports without the holdfast agent, so the node's pods would \
                           not come back after a reboot without the cloud";
            context
                .events
                .announce(&node, Severity::Warning, REASON_AGENT_GONE, message);
        }
    }
    memory.attempts.end(write, outcome);
}

impl Pass<'_> {
    /// Whether every pod is as it should be.
    fn readiness(&mut self, pods: &[Arc<Pod>]) -> bool {
        let (node, require_grant) = (self.node.clone(), self.context.require_grant);
        let of_node = self.standing(granted(&node, require_grant));
        if matches!(of_node, Standing::Healthy | Standing::Ordinary) {
            self.memory.announced = None;
        }
        let mut complete = true;
        for pod in pods {
            let standing = self.standing(granted_to(pod, &node, require_grant));
            if let Some(turn) = turn(pod, standing) {
                let turn = if turn == Turn::HoldEnded && standing != of_node {
                    Turn::OwnHoldEnded
                } else {
                    turn
                };
                let soon = after(self.now, SOON);
                self.want(Write::Readiness(pod.clone(), turn), Some(soon));
                complete = false;
            }
        }
        complete
    }

    /// For readiness. Another pass is made when it ends.
    fn standing(&mut self, autonomy: Autonomy) -> Standing {
        let was_faulty = (self.node.history.outage.as_ref()).is_some_and(|o| o.was_faulty);
        let standing = standing_with(autonomy, &self.node, self.now);
        let end = match standing {
            Standing::Ordinary => released_at(&self.node),
            Standing::Held { until } => until,
            _ => None,
        };
        match end {
            Some(end) if end <= self.now => return Standing::Lapsed,
            Some(end) => self.wake_at(end),
            None => {}
        }
        match standing {
            Standing::Held { .. } if was_faulty => Standing::Faulty,
            standing => standing,
        }
    }

    /// Whether every pod is as it should be.
    fn tolerations(&mut self, pods: &[Arc<Pod>]) -> bool {
        let (node, cleared) = (self.node.clone(), std::mem::take(&mut self.memory.cleared));
        let mut complete = true;
        for pod in pods {
            let terms = Terms::of(&node, pod, self.context.require_grant);
            if let Some(overdue) = terms.overdue_at().filter(|at| *at > self.now) {
                self.wake_at(overdue);
            }
            let Some(step) = terms.step(self.now) else {
                continue;
            };
            complete = false;
            let edit = match step {
                Step::Write(edit) => edit,
                Step::WriteOnceCancelled(edit) => {
                    let since = cleared.get(&pod.uid).copied().unwrap_or_else(Instant::now);
                    self.memory.cleared.insert(pod.uid.clone(), since);
                    if since.elapsed() < CANCELLATION {
                        self.wake_by(since + CANCELLATION);
                        continue;
                    }
                    edit
                }
            };
            let deadline = terms.nearest_deadline().or(self.soon_if_in_outage());
            self.want(Write::Tolerations(pod.clone(), edit), deadline);
        }
        complete
    }

    fn marks(&mut self, tolerating: bool) {
        let node = self.node.clone();
        let pods = match tolerating {
            _ if !self.refusals.is_empty() => Pods::CannotBeUpdated,
            true => Pods::UpToDate,
            false => Pods::BeingUpdated,
        };
        if let Some(patch) = verdict::lapse(&node, self.now) {
            self.want(Write::Lapse(node.clone(), patch), None);
        }
        if let Some(patch) = marks::patch(&node, pods) {
            self.want(Write::Marks(node, patch), self.soon_if_in_outage());
        }
    }

    fn soon_if_in_outage(&self) -> Option<Timestamp> {
        (self.node.history.outage.is_some()).then(|| after(self.now, SOON))
    }

    fn want(&mut self, write: Write, deadline: Option<Timestamp>) {
        let attempt = self.memory.attempts.consider(&write, deadline.is_some());
        if let Some((pod, cause)) = write.pod().zip(self.memory.attempts.refusal(&write)) {
            let name = format!("{}/{}", pod.namespace, pod.name);
            self.refusals.insert(name, cause.to_string());
        }
        match attempt {
            Attempt::Now => self.findings.writes.push((write, deadline)),
            Attempt::At(time) => self.wake_by(time),
            Attempt::Made => {}
        }
    }

    fn warn_of_troubles(&mut self, pods: &[Arc<Pod>]) {
        let bad = (self.node.request().err())
            .map(|bad| format!("{bad}. Until then this node is not autonomous"));
        self.warn("InvalidAutonomyDuration", bad);
        let is_unreadable =
            |pod: &&Arc<Pod>| pod.annotation(POD_DURATION).is_some() && pod.request().is_none();
        let bad = pods.iter().find(is_unreadable).map(|pod| {
            format!("{POD_DURATION} of pod {}/{} is not a duration, and is ignored: write it like 90m, or as off", pod.namespace, pod.name)
        });
        self.warn("InvalidPodAutonomyDuration", bad);
        let refused = self.refusals.iter().min().map(|(pod, cause)| {
            format!(
                "Pod {pod} cannot be updated, so it does not follow the node's autonomy: {cause}"
            )
        });
        self.warn("FailedPodUpdate", refused);
        self.findings.pods_not_updated = self.refusals.len();
    }

    fn warn(&mut self, reason: &'static str, message: Option<String>) {
        let last = self.memory.warned.remove(reason);
        let Some(message) = message else { return };
        // The next failure of a write may be worded otherwise, and is no news.
        let subject = message.split(": ").next().unwrap_or_default().to_owned();
        let said = last.filter(|(said, at)| *said == subject && at.elapsed() < WARN_AGAIN);
        let at = said.map(|(_, at)| at).unwrap_or_else(|| {
            self.context
                .events
                .announce(&self.node, Severity::Warning, reason, &message);
            Instant::now()
        });
        self.memory.warned.insert(reason, (subject, at));
    }

    fn wake_at(&mut self, time: Timestamp) {
        let wait = Duration::try_from(time.duration_since(self.now)).unwrap_or_default();
        self.wake_by(Instant::now() + wait.min(LONGEST_WAIT));
    }

    fn wake_by(&mut self, time: Instant) {
        self.findings.due = Some(self.findings.due.map_or(time, |due| due.min(time)));
    }
}
