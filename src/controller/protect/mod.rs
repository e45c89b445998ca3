//! Keeps each node's pods and label in step with its autonomy. This file decides which node is
//! looked at when; what is done depends only on what is seen then, and never on what changed.

mod marks;
mod pass;
mod readiness;
#[cfg(test)]
mod tests;
mod tolerations;
mod writes;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::convert::Infallible;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::Context;
use super::cache::Change;
use super::node::Truth;
use pass::{Memory, pass};
use writes::Writer;

/// Nodes worked on at once, and so writes in flight.
const WORKERS: usize = 8;

pub async fn run(context: &Context) -> Infallible {
    let writer = &Writer::new(context);
    let changes = context.cache.subscribe();
    let mut agenda = Agenda::default();
    let mut passes = FuturesUnordered::new();
    loop {
        while passes.len() < WORKERS
            && let Some((name, memory)) = agenda.begin()
        {
            passes.push(async move { (pass(context, writer, &name, memory).await, name) });
        }
        let alarm = agenda.alarms.first().map(|(due, _)| *due);
        let name = tokio::select! {
            change = changes.next() => match change {
                Change::Node(name) | Change::Pods(name) => name,
            },
            Some((memory, name)) = passes.next() => {
                agenda.end(name, memory);
                continue;
            }
            () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {
                agenda.alarms.pop_first().map(|(_, name)| name).unwrap_or_default()
            }
        };
        // Annotating a whole fleet takes minutes, and a node in an outage cannot wait for that.
        let node = context.cache.node(&name);
        agenda.add(
            name,
            node.is_some_and(|node| node.ready() != Some(Truth::True)),
        );
    }
}

/// Which nodes need a pass. No node has two at once.
#[derive(Default)]
struct Agenda {
    urgent: VecDeque<String>,
    routine: VecDeque<String>,
    /// Whether each waiting node is urgent. A name in the queues and not here has had its pass.
    waiting: HashMap<String, bool>,
    busy: HashSet<String>,
    alarms: BTreeSet<(Instant, String)>,
    memories: HashMap<String, Memory>,
}

impl Agenda {
    fn add(&mut self, name: String, urgent: bool) {
        if self.waiting.get(&name).is_none_or(|was| urgent && !was) {
            self.waiting.insert(name.clone(), urgent);
            let queue = if urgent {
                &mut self.urgent
            } else {
                &mut self.routine
            };
            queue.push_back(name);
        }
    }

    fn begin(&mut self) -> Option<(String, Memory)> {
        let name = loop {
            let name = (self.urgent.pop_front()).or_else(|| self.routine.pop_front())?;
            if !self.busy.contains(&name) && self.waiting.remove(&name).is_some() {
                break name;
            }
        };
        let memory = self.memories.remove(&name).unwrap_or_default();
        if let Some(due) = memory.due {
            self.alarms.remove(&(due, name.clone()));
        }
        self.busy.insert(name.clone());
        Some((name, memory))
    }

    fn end(&mut self, name: String, memory: Memory) {
        self.busy.remove(&name);
        if let Some(urgent) = self.waiting.remove(&name) {
            self.add(name.clone(), urgent);
        }
        if let Some(due) = memory.due {
            self.alarms.insert((due, name.clone()));
        }
        if !memory.is_blank() {
            self.memories.insert(name, memory);
        }
    }
}
