//! Which nodes are silent, and whose turn it is to be tainted NoExecute. Pure.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Flags;
use super::edits::is_evicting;
use super::zone::{Disruption, Throttle, ZoneStats};
use crate::controller::node::{Node, Truth};

const EXCLUDED: &str = "node.kubernetes.io/exclude-disruption";

/// Each node's `renewTime`. Only a change matters, so the node's clock may be anything.
pub type Leases = HashMap<String, String>;

pub struct Monitor {
    flags: Flags,
    /// How long we have been watching. Silence is measured by this, so time in which we could not
    /// have heard a node is not held against it.
    watched: Duration,
    last_pass: Option<Instant>,
    /// By UID.
    records: HashMap<String, Record>,
    zones: BTreeMap<String, Zone>,
    /// No node is Ready, which more likely means that the control plane is cut off.
    all_down: bool,
}

struct Record {
    node: Arc<Node>,
    lease: Option<String>,
    heard: Duration,
    silent: bool,
    /// Its last own report was Ready=False. Kubernetes leaves the pods of such a node as they are.
    faulty: bool,
    /// Its place in the queue for a NoExecute taint.
    down_since: Option<Duration>,
}

struct Zone {
    stats: ZoneStats,
    throttle: Throttle,
}

/// What a pass has found.
#[derive(Default)]
pub struct Findings {
    pub added: Vec<Arc<Node>>,
    pub removed: Vec<Arc<Node>>,
    /// Silent, and yet to be marked Unknown.
    pub overdue: Vec<Arc<Node>>,
    pub zones: BTreeMap<String, ZoneStats>,
    pub disruptions: Vec<(String, Disruption)>,
    pub emptied_zones: Vec<String>,
    /// The new value, if it has changed.
    pub all_down: Option<bool>,
}

/// `REGION/ZONE`, or nothing if it has neither label.
pub fn zone_of(node: &Node) -> String {
    let label = |old, new| node.label(old).or(node.label(new)).unwrap_or_default();
    let region = label(
        "failure-domain.beta.kubernetes.io/region",
        "topology.kubernetes.io/region",
    );
    let zone = label(
        "failure-domain.beta.kubernetes.io/zone",
        "topology.kubernetes.io/zone",
    );
    match (region, zone) {
        ("", "") => String::new(),
        _ => format!("{region}/{zone}"),
    }
}

fn heartbeat(node: &Node) -> Option<&Option<String>> {
    Some(&node.condition("Ready")?.last_heartbeat_time)
}

fn is_down(node: &Node) -> bool {
    matches!(node.ready(), Some(Truth::False | Truth::Unknown))
}

impl Record {
    fn new(node: Arc<Node>, watched: Duration) -> Self {
        Self {
            node,
            lease: None,
            heard: watched,
            silent: false,
            faulty: false,
            down_since: None,
        }
    }

    fn see(&mut self, node: &Arc<Node>, lease: Option<&String>, watched: Duration, flags: &Flags) {
        let renewed = lease.is_some() && lease != self.lease.as_ref();
        // An Unknown that appears from nowhere is our own.
        let ours = self.node.ready().is_none() && node.ready() == Some(Truth::Unknown);
        if renewed || (heartbeat(node) != heartbeat(&self.node) && !ours) {
            self.heard = watched;
        }
        if renewed {
            self.lease = lease.cloned();
        }
        let grace = match node.ready() {
            Some(_) => flags.node_monitor_grace_period,
            None => flags.node_startup_grace_period,
        };
        self.silent = watched - self.heard > grace;
        if node.ready() != Some(Truth::Unknown) {
            self.faulty = node.ready() == Some(Truth::False);
        }
        // A silent node queues at once, and has its turn when its status says Unknown.
        self.down_since =
            (self.silent || is_down(node)).then(|| self.down_since.unwrap_or(watched));
        self.node = node.clone();
    }
}

impl Monitor {
    pub fn new(flags: Flags) -> Self {
        Self {
            flags,
            watched: Duration::ZERO,
            last_pass: None,
            records: HashMap::new(),
            zones: BTreeMap::new(),
            all_down: false,
        }
    }

    /// The Leases could not be read. The clock stops until they can.
    pub fn go_blind(&mut self) {
        self.last_pass = None;
    }

    /// `leases` must have come from the API server just now.
    pub fn pass(&mut self, nodes: &[Arc<Node>], leases: &Leases, now: Instant) -> Findings {
        if let Some(last) = self.last_pass.replace(now) {
            // A longer gap means that we, or the API server, stalled.
            self.watched += (now - last).min(2 * self.flags.node_monitor_period);
        }
        let mut findings = Findings::default();
        let mut earlier = mem::take(&mut self.records);
        for node in nodes {
            let mut record = earlier.remove(&node.uid).unwrap_or_else(|| {
                findings.added.push(node.clone());
                Record::new(node.clone(), self.watched)
            });
            record.see(node, leases.get(&node.name), self.watched, &self.flags);
            if record.silent && node.ready() != Some(Truth::Unknown) {
                findings.overdue.push(node.clone());
            }
            let stats = findings.zones.entry(zone_of(node)).or_default();
            if node.label(EXCLUDED).is_none() {
                stats.size += 1;
                stats.unhealthy += usize::from(record.silent || node.ready() != Some(Truth::True));
            }
            self.records.insert(node.uid.clone(), record);
        }
        findings.removed = earlier.into_values().map(|record| record.node).collect();
        self.set_rates(&mut findings, now);
        findings
    }

    fn set_rates(&mut self, findings: &mut Findings, now: Instant) {
        let counts = || findings.zones.values();
        let all_down = counts().any(|c| c.size > 0) && counts().all(|c| c.unhealthy == c.size);
        if mem::replace(&mut self.all_down, all_down) != all_down {
            findings.all_down = Some(all_down);
            if !all_down {
                // The first node is back; the rest deserve as long to follow.
                for record in self.records.values_mut() {
                    record.heard = self.watched;
                }
            }
        }
        let emptied = (self.zones).extract_if(.., |name, _| !findings.zones.contains_key(name));
        findings.emptied_zones = emptied.map(|(name, _)| name).collect();
        for (name, &stats) in &findings.zones {
            let rate = if all_down {
                0.0
            } else {
                stats.rate(&self.flags)
            };
            let zone = self.zones.entry(name.clone()).or_insert_with(|| Zone {
                stats: ZoneStats::default(),
                throttle: Throttle::new(rate),
            });
            zone.throttle.set_rate(rate, now);
            let disruption = stats.disruption(&self.flags);
            if mem::replace(&mut zone.stats, stats).disruption(&self.flags) != disruption {
                findings.disruptions.push((name.clone(), disruption));
            }
        }
    }

    /// Whether a NoExecute taint that it already has may stay, whoever put it there.
    pub fn keeps_evicting(&self, node: &Node) -> bool {
        !self.all_down && is_evicting(node)
    }

    /// The UIDs of those to taint NoExecute now: in each zone that has a token, the one that has
    /// waited longest. [`Self::tainted`] spends the token.
    pub fn turns<'a>(&self, nodes: &'a [Arc<Node>], now: Instant) -> HashSet<&'a str> {
        let mut first = HashMap::new();
        for node in nodes
            .iter()
            .filter(|node| is_down(node) && !is_evicting(node))
        {
            let Some(since) = self.records.get(&node.uid).and_then(|r| r.down_since) else {
                continue;
            };
            let zone = zone_of(node);
            if self
                .zones
                .get(&zone)
                .is_some_and(|zone| zone.throttle.allows(now))
            {
                let place = (since, node.uid.as_str());
                let best = first.entry(zone).or_insert(place);
                *best = place.min(*best);
            }
        }
        first.into_values().map(|(_, uid)| uid).collect()
    }

    pub fn tainted(&mut self, zone: &str, now: Instant) {
        if let Some(zone) = self.zones.get_mut(zone) {
            zone.throttle.spend(now);
        }
    }

    /// Whether its pods' readiness is out of date. A node that is heard again speaks for them
    /// itself, even before its Ready condition says so.
    pub fn has_lost_pods(&self, node: &Node) -> bool {
        node.ready() == Some(Truth::Unknown)
            && (self.records.get(&node.uid)).is_some_and(|record| record.silent && !record.faulty)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A cluster with the default flags. A node's zone is the first letter of its name.
    struct World {
        monitor: Monitor,
        nodes: Vec<Arc<Node>>,
        leases: Leases,
        now: Instant,
    }

    fn node(name: &str, ready: Option<&str>) -> Arc<Node> {
        let ready = ready.map(|status| json!({"type": "Ready", "status": status}));
        let labels = json!({"topology.kubernetes.io/zone": name[..1]});
        serde_json::from_value(json!({
            "metadata": {"name": name, "uid": name, "labels": labels},
            "status": {"conditions": Vec::from_iter(ready)},
        }))
        .unwrap()
    }

    impl World {
        fn of(nodes: &[(&str, &str)]) -> Self {
            let mut world = Self {
                monitor: Monitor::new(Flags::parse(&[]).unwrap()),
                nodes: nodes
                    .iter()
                    .map(|(name, ready)| node(name, Some(ready)))
                    .collect(),
                leases: Leases::new(),
                now: Instant::now(),
            };
            world.run(1, &[]);
            world
        }

        /// Passes 5 s apart, before each of which `alive` renew. Returns who is overdue at the end.
        fn run(&mut self, passes: u32, alive: &[&str]) -> Vec<String> {
            let mut overdue = Vec::new();
            for _ in 0..passes {
                self.now += Duration::from_secs(5);
                for name in alive {
                    // Each sorts before the last, as from a clock that runs backwards.
                    self.leases
                        .entry(name.to_string())
                        .or_default()
                        .insert(0, '0');
                }
                overdue = self
                    .monitor
                    .pass(&self.nodes, &self.leases, self.now)
                    .overdue;
            }
            overdue.iter().map(|node| node.name.clone()).collect()
        }

        fn turns(&self) -> Vec<&str> {
            let mut turns = Vec::from_iter(self.monitor.turns(&self.nodes, self.now));
            turns.sort_unstable();
            turns
        }
    }

    #[test]
    fn a_lease_or_a_status_keeps_a_node_alive_and_a_new_node_has_longer() {
        let mut world = World::of(&[("a1", "True"), ("a2", "True"), ("a3", "True")]);
        world.nodes.push(node("a4", None));
        assert!(world.run(10, &["a1"]).is_empty());
        Arc::make_mut(&mut world.nodes[1]).conditions[0].last_heartbeat_time =
            Some("1970-01-01T00:00:00Z".into());
        assert_eq!(world.run(1, &["a1"]), ["a3"]);
        assert_eq!(world.run(2, &["a1"]), ["a3"]);
        assert_eq!(world.run(1, &["a1"]), ["a3", "a4"]);
    }

    #[test]
    fn time_without_the_api_server_is_not_silence() {
        let mut world = World::of(&[("a1", "True")]);
        world.monitor.go_blind();
        world.now += Duration::from_secs(600);
        assert!(world.run(1, &[]).is_empty());
        // A stall without an error counts as two periods.
        world.now += Duration::from_secs(600);
        assert!(world.run(9, &[]).is_empty());
        assert_eq!(world.run(1, &[]), ["a1"]);
    }

    #[test]
    fn each_zone_taints_its_longest_waiting_node_at_its_own_pace() {
        let mut world = World::of(&[
            ("a1", "True"),
            ("a2", "False"),
            ("b1", "Unknown"),
            ("c1", "True"),
        ]);
        world.nodes[0] = node("a1", Some("False"));
        world.run(1, &[]);
        assert_eq!(world.turns(), ["a2", "b1"]);
        world.monitor.tainted("/a", world.now);
        world.nodes.remove(1);
        world.run(1, &[]);
        assert_eq!(world.turns(), ["b1"]);
        world.run(1, &[]);
        assert_eq!(world.turns(), ["a1", "b1"]);
    }

    #[test]
    fn a_queued_node_may_lose_its_ready_condition_or_be_deleted() {
        let mut world = World::of(&[("a1", "False"), ("b1", "False"), ("c1", "True")]);
        assert_eq!(world.turns(), ["a1", "b1"]);
        world.nodes = vec![node("a1", None), node("c1", Some("True"))];
        assert!(world.turns().is_empty());
        world.run(1, &[]);
        assert_eq!(
            (world.monitor.records.len(), world.monitor.zones.len()),
            (2, 2)
        );
    }

    #[test]
    fn nothing_is_tainted_while_every_counted_node_is_down() {
        let mut world = World::of(&[("a1", "Unknown"), ("b1", "True")]);
        Arc::make_mut(&mut world.nodes[1])
            .labels
            .insert(EXCLUDED.into(), String::new());
        world.run(5, &["b1"]);
        assert!(world.turns().is_empty());
        world.nodes[1] = node("b1", Some("True"));
        world.run(2, &["b1"]);
        assert!(world.turns().is_empty());
        world.run(1, &["b1"]);
        assert_eq!(world.turns(), ["a1"]);
    }

    #[test]
    fn pods_are_lost_only_while_a_node_that_was_not_faulty_stays_silent() {
        let mut world = World::of(&[("a1", "True"), ("a2", "False"), ("b1", "True")]);
        assert_eq!(world.run(11, &["b1"]), ["a1", "a2"]);
        world.nodes[0] = node("a1", Some("Unknown"));
        world.nodes[1] = node("a2", Some("Unknown"));
        world.run(1, &["b1"]);
        assert!(world.monitor.has_lost_pods(&world.nodes[0]));
        assert!(!world.monitor.has_lost_pods(&world.nodes[1]));
        world.run(1, &["a1", "b1"]);
        assert!(!world.monitor.has_lost_pods(&world.nodes[0]));
    }
}
