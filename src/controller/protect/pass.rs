//! One pass over a node and its pods.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::marks;
use super::readiness::{Turn, released_at, turn};
use super::tolerations::{Step, Terms};
use super::writes::Writer;
use crate::controller::Context;
use crate::controller::api::Error;
use crate::controller::events::Severity;
use crate::controller::node::Node;
use crate::controller::pod::Pod;
use crate::controller::standing::{Standing, standing};

/// How long the evictor is given to notice that a pod's seconds were cleared.
const CANCELLATION: Duration = Duration::from_secs(3);
/// Deadlines are on the wall clock, which may be stepped.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// The API server forgets an event after an hour.
const WARN_AGAIN: Duration = Duration::from_secs(50 * 60);

/// What one pass hands to the next. Losing it costs a little time, and nothing else.
#[derive(Default)]
pub struct Memory {
    /// When another pass is due even if nothing changes.
    pub due: Option<Instant>,
    /// By UID: since when a pod's seconds have been clear.
    cleared: HashMap<Box<str>, Instant>,
    /// Versions of pods that we have written over, and that the cache may still show.
    superseded: HashSet<Box<str>>,
    /// The last event about a bad duration.
    warned: Option<(String, Instant)>,
    /// The last event about readiness, until the node is heard from as Ready.
    announced: Option<Turn>,
    failures: u32,
}

impl Memory {
    pub fn is_blank(&self) -> bool {
        self.due.is_none()
            && self.superseded.is_empty()
            && self.warned.is_none()
            && self.announced.is_none()
    }

    fn wake_by(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}

struct Pass<'a> {
    context: &'a Context,
    writer: &'a Writer,
    node: &'a Node,
    memory: Memory,
    /// The first error that the watch will not clear up.
    failure: Option<Error>,
}

pub async fn pass(context: &Context, writer: &Writer, name: &str, memory: Memory) -> Memory {
    // The pods of a Node that does not exist are those of an ordinary one.
    let node = context.cache.node(name).unwrap_or_default();
    let cached = context.cache.pods_on(name);
    let mut pass = Pass {
        context,
        writer,
        node: &node,
        memory: Memory {
            due: None,
            ..memory
        },
        failure: None,
    };
    let (behind, mut pods): (Vec<_>, Vec<_>) = (cached.iter())
        .map(|pod| Pod::clone(pod))
        .partition(|pod| pass.memory.superseded.contains(&pod.resource_version));
    if behind.is_empty() {
        pass.memory.superseded = HashSet::new();
    }

    pass.warn_of_bad_duration();
    let turned = pass.readiness(&mut pods).await && behind.is_empty();
    pass.tolerations(&pods).await;
    if turned || !marks::is_being_withdrawn(&node) {
        pass.marks().await;
    }

    let mut memory = pass.memory;
    match pass.failure {
        None => memory.failures = 0,
        Some(cause) => {
            warn!("cannot bring node {name} and its pods up to date: {cause}");
            let pause = Duration::from_millis(500 << memory.failures.min(5));
            memory.wake_by(Instant::now() + crate::controller::jittered(2 * pause));
            memory.failures = memory.failures.saturating_add(1);
        }
    }
    memory
}

impl Pass<'_> {
    fn warn_of_bad_duration(&mut self) {
        let Err(bad) = self.node.request() else {
            self.memory.warned = None;
            return;
        };
        let message = format!("{bad}. Until then this node is not autonomous");
        let said = |(last, at): &(String, Instant)| *last == message && at.elapsed() < WARN_AGAIN;
        if !self.memory.warned.as_ref().is_some_and(said) {
            self.announce(Severity::Warning, "InvalidAutonomyDuration", &message);
            self.memory.warned = Some((message, Instant::now()));
        }
    }

    /// Whether every pod is now as it should be.
    async fn readiness(&mut self, pods: &mut [Pod]) -> bool {
        let now = Timestamp::now();
        let mut standing = standing(self.node, self.context.require_grant, now);
        if standing == Standing::Ordinary {
            match released_at(self.node) {
                Some(end) if end <= now => standing = Standing::Lapsed,
                Some(end) => self.wake_at(end),
                None => {}
            }
        }
        match standing {
            Standing::Held { until: Some(end) } => self.wake_at(end),
            Standing::Healthy | Standing::Ordinary => self.memory.announced = None,
            _ => {}
        }
        let mut complete = true;
        for pod in pods {
            let Some(turn) = turn(pod, standing) else {
                continue;
            };
            let outcome = self.writer.readiness(pod, turn).await;
            let Some(written) = self.wrote(pod, outcome) else {
                complete = false;
                continue;
            };
            *pod = written;
            if self.memory.announced.replace(turn) != Some(turn) {
                let (severity, state) = match turn {
                    Turn::Restore => (Severity::Normal, "Ready again"),
                    _ => (Severity::Warning, "NotReady"),
                };
                let message = format!("{}: marking its pods {state}", turn.message());
                self.announce(severity, turn.reason(), &message);
            }
        }
        complete
    }

    async fn tolerations(&mut self, pods: &[Pod]) {
        let terms = Terms::of(self.node, self.context.require_grant);
        if let Some(overdue) = terms.overdue_at().filter(|at| *at > Timestamp::now()) {
            self.wake_at(overdue);
        }
        let cleared = std::mem::take(&mut self.memory.cleared);
        for pod in pods {
            let edit = match terms.step(pod, Timestamp::now()) {
                None => continue,
                Some(Step::Write(edit)) => edit,
                Some(Step::WriteOnceCancelled(edit)) => {
                    let since = cleared.get(&pod.uid).copied().unwrap_or_else(Instant::now);
                    self.memory.cleared.insert(pod.uid.clone(), since);
                    if since.elapsed() < CANCELLATION {
                        self.memory.wake_by(since + CANCELLATION);
                        continue;
                    }
                    edit
                }
            };
            let outcome = self.writer.tolerations(pod, &edit).await;
            if self.wrote(pod, outcome).is_some() {
                debug!("pod {}/{}: {edit:?}", pod.namespace, pod.name);
                self.memory.cleared.remove(&pod.uid);
            }
        }
    }

    async fn marks(&mut self) {
        if let Some(patch) = marks::patch(self.node) {
            let outcome = self.writer.marks(self.node, &patch).await;
            if self.succeeded(outcome).is_some() {
                debug!("node {}: {patch}", self.node.name);
            }
        }
    }

    fn wrote(&mut self, pod: &Pod, outcome: Result<Pod, Error>) -> Option<Pod> {
        let written = self.succeeded(outcome)?;
        if written.resource_version != pod.resource_version {
            self.memory.superseded.insert(pod.resource_version.clone());
        }
        Some(written)
    }

    fn succeeded<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        match outcome {
            Ok(written) => return Some(written),
            Err(cause) if cause.is_stale() => {}
            Err(cause) => drop(self.failure.get_or_insert(cause)),
        }
        None
    }

    fn wake_at(&mut self, time: Timestamp) {
        let wait = Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default();
        self.memory.wake_by(Instant::now() + wait.min(LONGEST_WAIT));
    }

    fn announce(&self, severity: Severity, reason: &str, message: &str) {
        info!("node {}: {message}", self.node.name);
        (self.context.events).node(self.node, severity, reason, message);
    }
}
