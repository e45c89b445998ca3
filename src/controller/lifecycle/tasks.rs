//! The loops that carry out the monitor's decisions. A write that fails is worked out afresh on a
//! later round, so none of them keeps a queue.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::metrics::Metrics;
use super::monitor::{Findings, Monitor, zone_of};
use super::{edits, leases};
use crate::controller::Context;
use crate::controller::api::{Api, Patch};
use crate::controller::events::Severity::{Normal, Warning};
use crate::controller::node::{Node, Truth};
use crate::controller::pod::Pod;
use crate::controller::standing::holds;

/// Requests in flight, for each loop.
const WRITERS: usize = 8;
/// A zone has one turn in each round, so this caps its rate at 10 a second, as in Kubernetes.
const TAINT_ROUND: Duration = Duration::from_millis(100);
const POD_ROUND: Duration = Duration::from_millis(500);
/// A pod's mark that takes longer goes on by itself, among at most so many.
const PATIENCE: Duration = Duration::from_millis(500);
const MAX_MARKING: usize = 64;
/// The reconciler ends a hold on time and says why on each pod, so it gets a head start.
const HOLD_SLACK: Duration = Duration::from_secs(5);

pub struct Tasks {
    pub context: Context,
    pub monitor: Mutex<Monitor>,
    pub metrics: Metrics,
    pub period: Duration,
    /// The UIDs of the pods that are being marked.
    pub marking: Arc<Mutex<HashSet<Box<str>>>>,
}

impl Tasks {
    pub async fn watch_heartbeats(&self) {
        loop {
            let start = Instant::now();
            match leases::list(&self.context.api).await {
                Ok(leases) => {
                    let nodes = self.context.cache.nodes();
                    let findings = self.monitor.lock().pass(&nodes, &leases, Instant::now());
                    self.report(&findings);
                    // What is left after a period waits for fresh Leases.
                    let listed = Instant::now();
                    let overdue = findings.overdue.iter();
                    stream::iter(overdue.take_while(|_| listed.elapsed() < self.period))
                        .for_each_concurrent(WRITERS, |node| self.mark_unknown(node))
                        .await;
                    self.metrics
                        .all_nodes
                        .observe(start.elapsed().as_secs_f64());
                }
                Err(cause) => {
                    self.monitor.lock().go_blind();
                    warn!("cannot list the nodes' Leases, so no node is marked Unknown: {cause}");
                }
            }
            sleep(self.period).await;
        }
    }

    fn report(&self, findings: &Findings) {
        let events = &self.context.events;
        for node in &findings.removed {
            let message = format!("Removing Node {} from Controller", node.name);
            events.node(node, Normal, "RemovingNode", &message);
        }
        for node in &findings.added {
            let message = format!("Registered Node {} in Controller", node.name);
            events.node(node, Normal, "RegisteredNode", &message);
        }
        for (zone, stats) in &findings.zones {
            self.metrics.show(zone, *stats);
        }
        for zone in &findings.emptied_zones {
            self.metrics.forget(zone);
        }
        for (zone, disruption) in &findings.disruptions {
            info!("disruption of zone {zone:?}: {disruption:?}");
        }
        match findings.all_down {
            Some(true) => warn!("no node is Ready, so nothing is evicted until one is"),
            Some(false) => info!("eviction resumes"),
            None => {}
        }
    }

    async fn mark_unknown(&self, node: &Node) {
        let start = Instant::now();
        let patch = edits::unknown(node, Timestamp::now());
        let path = format!("{}/status", node.path());
        if write(&self.context.api, &path, Patch::Strategic, &patch).await {
            info!("node {} is silent", node.name);
            if node.ready() == Some(Truth::True) {
                let message = format!("Node {} status is now: NodeNotReady", node.name);
                self.context
                    .events
                    .node(node, Normal, "NodeNotReady", &message);
            }
        }
        self.metrics.one_node.observe(start.elapsed().as_secs_f64());
    }

    pub async fn keep_taints(&self) {
        // The version of each node that was last written to, and when. Until the cache has a newer
        // one, a second write could only conflict or be refused again.
        let mut tried: HashMap<String, (String, Instant)> = HashMap::new();
        loop {
            sleep(TAINT_ROUND).await;
            let (now, stamp) = (Instant::now(), Timestamp::now());
            tried.retain(|_, (_, when)| now - *when < self.period);
            let mut nodes = self.context.cache.nodes();
            nodes.retain(|node| {
                (tried.get(&node.uid)).is_none_or(|(version, _)| *version != node.resource_version)
            });
            let turns = self.monitor.lock().turns(&nodes, now);
            let writes = nodes.iter().filter_map(|node| {
                let its_turn = turns.contains(node.uid.as_str());
                let evict = its_turn || self.monitor.lock().keeps_evicting(node);
                let patch = edits::taints_and_labels(node, evict, stamp)?;
                tried.insert(node.uid.clone(), (node.resource_version.clone(), now));
                Some(self.taint(node, patch, its_turn))
            });
            stream::iter(writes)
                .for_each_concurrent(WRITERS, |write| write)
                .await;
        }
    }

    async fn taint(&self, node: &Node, patch: Value, its_turn: bool) {
        if write(&self.context.api, &node.path(), Patch::Merge, &patch).await && its_turn {
            info!("tainted node {} NoExecute", node.name);
            let zone = zone_of(node);
            self.monitor.lock().tainted(&zone, Instant::now());
            self.metrics.count_eviction(&zone);
        }
    }

    pub async fn mark_pods(&self) {
        loop {
            sleep(POD_ROUND).await;
            let nodes = self.context.cache.nodes();
            let lost = nodes.iter().filter(|node| self.may_have_to_mark(node));
            stream::iter(lost)
                .for_each_concurrent(WRITERS, |node| self.mark_pods_on(&node.name))
                .await;
        }
    }

    /// A held node's pods are gone through only if one has asked for less.
    fn may_have_to_mark(&self, node: &Node) -> bool {
        let has_lost_pods = self.monitor.lock().has_lost_pods(node);
        has_lost_pods
            && (self.must_mark(&Pod::default(), node)
                || (self.context.cache.pods_on(&node.name).iter())
                    .any(|pod| pod.request().is_some()))
    }

    fn must_mark(&self, pod: &Pod, node: &Node) -> bool {
        self.monitor.lock().has_lost_pods(node)
            && !holds(
                pod,
                node,
                self.context.require_grant,
                Timestamp::now() - HOLD_SLACK,
            )
    }

    async fn mark_pods_on(&self, name: &str) {
        let cache = &self.context.cache;
        for pod in cache.pods_on(name) {
            // A round over thousands of pods lasts long enough for a node to return.
            if !cache
                .node(name)
                .is_some_and(|node| self.must_mark(&pod, &node))
            {
                continue;
            }
            let Some(patch) = edits::not_ready(&pod, Timestamp::now()) else {
                continue;
            };
            let (context, marking) = (self.context.clone(), self.marking.clone());
            if marking.lock().len() >= MAX_MARKING || !marking.lock().insert(pod.uid.clone()) {
                continue;
            }
            let mark = tokio::spawn(async move {
                let path = format!("{}/status", pod.path());
                if write(&context.api, &path, Patch::Strategic, &patch).await {
                    (context.events).pod(&pod, Warning, "NodeNotReady", "Node is not ready");
                }
                marking.lock().remove(&pod.uid);
            });
            let _ = timeout(PATIENCE, mark).await;
        }
    }
}

async fn write(api: &Api, path: &str, kind: Patch, patch: &Value) -> bool {
    let outcome = api.patch::<IgnoredAny>(path, kind, patch).await;
    match &outcome {
        Ok(_) => {}
        Err(cause) if cause.is_stale() => debug!("{path} has changed meanwhile"),
        Err(cause) => warn!("cannot patch {path}: {cause}"),
    }
    outcome.is_ok()
}
