//! The work queue: which node is reconciled when, and whose write is sent next.
//!
//! A node's writes go one after the other, but one that is slow, as behind an admission webhook
//! that hangs, is not waited for.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;

use super::pass::{Memory, conclude, pass};
use super::writes::{Target, Write, WriteError};
use crate::controller::Context;

/// Writes that are waited for at once.
const WRITERS: usize = 8;
/// A write that takes longer is slow.
const PATIENCE: Duration = Duration::from_millis(500);
/// Writes in flight for each rank, slow ones too. No rank can take another's room.
const ROOM: [usize; 4] = [96, 32, 48, 16];
/// With this many slow writes, a node's other pods are likely to be slow too.
const MANY_SLOW: usize = 3;
/// A pass serves for this long, so that each write of a hundred does not cost one.
const FRESH: Duration = Duration::from_millis(100);

/// The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    /// Urgent before routine; and in each, those that are likely to succeed first.
    rank: usize,
    deadline: Option<Timestamp>,
}

#[derive(Default)]
struct Entry {
    memory: Memory,
    /// From the last pass.
    writes: Vec<(Write, Option<Timestamp>)>,
    passed: Option<Instant>,
    next_due: Option<Instant>,
    /// Its place in the queue.
    queued: Option<Priority>,
}

pub struct WorkQueue<'a> {
    context: &'a Context,
    nodes: HashMap<String, Entry>,
    due_times: BTreeSet<(Instant, String)>,
    queue: BTreeSet<(Priority, String)>,
    /// By node: the write that is waited for, and until when.
    awaited: HashMap<String, (Target, Instant)>,
    /// By rank.
    in_flight: [HashSet<Target>; ROOM.len()],
    pods_not_updated: Family<[(&'static str, String); 1], Gauge>,
}

impl Entry {
    /// The index of the write to send next.
    fn next(&self) -> Option<(Priority, usize)> {
        let attempts = &self.memory.attempts;
        let priorities = self.writes.iter().map(|(write, deadline)| {
            let behind_slow = write.pod().is_some() && attempts.under_way() >= MANY_SLOW;
            let doubtful = behind_slow || attempts.has_failed(write);
            Priority {
                rank: 2 * usize::from(deadline.is_none()) + usize::from(doubtful),
                deadline: *deadline,
            }
        });
        // Within a node, one that has failed goes after those that are only doubted.
        let failed = |index: &usize| attempts.has_failed(&self.writes[*index].0);
        (priorities.zip(0..))
            .min_by_key(|(priority, index)| (priority.rank, failed(index), *priority))
    }
}

impl<'a> WorkQueue<'a> {
    pub fn new(context: &'a Context) -> Self {
        let pods_not_updated = context.register_metric(
            "holdfast_node_pods_not_updated",
            "Pods whose tolerations or readiness the controller keeps failing to write",
        );
        Self {
            context,
            nodes: HashMap::new(),
            due_times: BTreeSet::new(),
            queue: BTreeSet::new(),
            awaited: HashMap::new(),
            in_flight: Default::default(),
            pods_not_updated,
        }
    }

    /// The node, or a pod of it, has changed.
    pub fn reconcile(&mut self, name: &str) {
        let entry = self.nodes.entry(name.into()).or_default();
        let due = entry.passed.map_or_else(Instant::now, |last| last + FRESH);
        if entry.next_due.is_none_or(|next_due| due < next_due) {
            self.set_alarm(name, Some(due));
        }
    }

    /// When to call [`Self::reconcile_due`].
    pub fn next_due(&self) -> Option<Instant> {
        let patience = self.awaited.values().map(|(_, until)| *until);
        patience
            .chain(self.due_times.first().map(|(at, _)| *at))
            .min()
    }

    pub fn reconcile_due(&mut self) {
        let now = Instant::now();
        let slow = self.awaited.extract_if(|_, (_, until)| *until <= now);
        for (name, _) in Vec::from_iter(slow) {
            self.requeue(&name);
        }
        // The webhook shares this thread, so a fleet's passes are not made in one go.
        while now.elapsed() < FRESH
            && let Some((_, name)) = self.due_times.first().filter(|(at, _)| *at <= now).cloned()
        {
            self.pass(&name);
        }
    }

    /// A write to send now, and its node.
    pub fn begin(&mut self) -> Option<(String, Write)> {
        loop {
            if self.awaited.len() >= WRITERS {
                return None;
            }
            let (priority, name) = self.first_with_room()?.clone();
            if (self.nodes.get(&name)?.passed).is_none_or(|last| last.elapsed() >= FRESH) {
                self.pass(&name);
            }
            let Some(entry) = self.nodes.get_mut(&name) else {
                continue;
            };
            let Some((_, index)) = entry.next().filter(|(next, _)| next.rank == priority.rank)
            else {
                continue;
            };
            let (write, _) = entry.writes.remove(index);
            entry.memory.attempts.begin(&write);
            self.in_flight[priority.rank].insert(write.target());
            let until = Instant::now() + PATIENCE;
            self.awaited.insert(name.clone(), (write.target(), until));
            self.requeue(&name);
            return Some((name, write));
        }
    }

    fn first_with_room(&self) -> Option<&(Priority, String)> {
        let mut ranks = (0..ROOM.len()).filter(|rank| self.in_flight[*rank].len() < ROOM[*rank]);
        ranks.find_map(|rank| {
            let deadline = None;
            let mut from_rank = self
                .queue
                .range((Priority { rank, deadline }, String::new())..);
            from_rank.next().filter(|(first, _)| first.rank == rank)
        })
    }

    pub fn end(&mut self, name: &str, write: &Write, outcome: Result<(), WriteError>) {
        for targets in &mut self.in_flight {
            targets.remove(&write.target());
        }
        if (self.awaited.get(name)).is_some_and(|(target, _)| *target == write.target()) {
            self.awaited.remove(name);
        }
        let Entry { memory, writes, .. } = self.nodes.entry(name.into()).or_default();
        conclude(self.context, name, memory, write, outcome);
        writes.retain(|(write, _)| !memory.attempts.is_superseded(write));
        self.requeue(name);
        self.reconcile(name);
    }

    fn pass(&mut self, name: &str) {
        let entry = self.nodes.entry(name.into()).or_default();
        let findings = pass(self.context, name, &mut entry.memory);
        (entry.writes, entry.passed) = (findings.writes, Some(Instant::now()));
        let idle = entry.writes.is_empty() && entry.memory.is_blank() && findings.due.is_none();
        let labels = [("node", name.to_owned())];
        match findings.pods_not_updated.try_into() {
            Ok(count @ 1..) => drop(self.pods_not_updated.get_or_create(&labels).set(count)),
            _ => drop(self.pods_not_updated.remove(&labels)),
        }
        self.set_alarm(name, findings.due);
        self.requeue(name);
        if idle {
            self.nodes.remove(name);
        }
    }

    fn set_alarm(&mut self, name: &str, time: Option<Instant>) {
        let entry = self.nodes.entry(name.into()).or_default();
        if let Some(old) = std::mem::replace(&mut entry.next_due, time) {
            self.due_times.remove(&(old, name.into()));
        }
        self.due_times.extend(time.map(|time| (time, name.into())));
    }

    fn requeue(&mut self, name: &str) {
        let entry = self.nodes.entry(name.into()).or_default();
        let next = entry.next().filter(|_| !self.awaited.contains_key(name));
        let priority = next.map(|(priority, _)| priority);
        if let Some(old) = std::mem::replace(&mut entry.queued, priority) {
            self.queue.remove(&(old, name.into()));
        }
        self.queue.extend(priority.map(|new| (new, name.into())));
    }
}
