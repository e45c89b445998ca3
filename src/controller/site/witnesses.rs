//! What the nodes that have the cloud say of those that are silent, and when that ends a node's autonomy. Pure.
//!
//! An annotation may be old: its agent may be stuck, or the API server may have been away. So before a node
//! is given up there is a roll call, which every witness must answer by testifying afresh.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::controller::node::{Node, Truth};
use crate::controller::standing::{Standing, after, early_end, silent_since, standing};
use crate::controller::verdict::has_lapsed;
use crate::policy::site::{KEY, TESTIMONY, Testimony};

/// The nodes of a site that is cut off are found silent up to one heartbeat and one look apart.
const SPREAD: Duration = Duration::from_secs(15);
/// Later answers are too old themselves, and the roll is called again.
const ROLL_CALL_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Silence {
    /// A witness hears it.
    CutOff,
    /// There are witnesses, and none hears it.
    Dead,
    /// The cloud hears no node of its site.
    SilentSite,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Finding {
    pub silence: Option<Silence>,
    /// How many witnesses do not hear it.
    pub unheard_by: usize,
    pub early_end: Option<Timestamp>,
}

/// What one look at a site hands to the next. Losing it only starts the time over.
#[derive(Default)]
pub struct Witnesses {
    /// By the Node's UID: since when it has been silent, and unheard by a majority.
    unheard: HashMap<String, Timestamp>,
    called: Option<Timestamp>,
}

impl Witnesses {
    /// For the roster. `None` if this leader has not called one.
    pub fn roll_call(&self) -> Option<String> {
        self.called.map(|at| at.to_string())
    }

    /// One finding for each node. Without `patience`, no node is given up.
    pub fn review(
        &mut self,
        nodes: &[Arc<Node>],
        patience: Option<Duration>,
        now: Timestamp,
    ) -> Vec<Finding> {
        let testimonies = Vec::from_iter(nodes.iter().filter_map(|node| testimony(node)));
        let is_all_silent = nodes.iter().all(|node| silent_since(node).is_some());
        let unheard = std::mem::take(&mut self.unheard);
        let mut review = |node: &Arc<Node>| {
            let silent = silent_since(node).filter(|_| node.annotation(KEY).is_some())?;
            let said = |is_heard| {
                testimonies
                    .iter()
                    .filter(|it| it.hears.get(&node.name) == Some(&is_heard))
                    .count()
            };
            let (heard_by, unheard_by) = (said(true), said(false));
            let silence = match (heard_by, unheard_by) {
                (0, 0) => is_all_silent.then_some(Silence::SilentSite),
                (0, _) => Some(Silence::Dead),
                _ => (after(silent, SPREAD) <= now).then_some(Silence::CutOff),
            };
            let has_majority = heard_by == 0 && 2 * unheard_by > nodes.len();
            let is_held = matches!(standing(node, false, now), Standing::Held { .. });
            let may_end = has_majority && (is_held || early_end(node).is_some());
            let early_end = patience.filter(|_| may_end).and_then(|patience| {
                let since = unheard
                    .get(&node.uid)
                    .map_or(now, |&since| since.max(silent));
                self.unheard.insert(node.uid.clone(), since);
                early_end(node).or_else(|| {
                    self.is_confirmed(after(since, patience), &testimonies, now)
                        .then_some(now)
                })
            });
            Some(Finding {
                silence,
                unheard_by,
                early_end,
            })
        };
        nodes
            .iter()
            .map(|node| review(node).unwrap_or_default())
            .collect()
    }

    /// Whether every witness has testified since `due`. Calls the roll if that is needed.
    fn is_confirmed(&mut self, due: Timestamp, testimonies: &[Testimony], now: Timestamp) -> bool {
        if now < due {
            return false;
        }
        let is_answered =
            |at: Timestamp| testimonies.iter().all(|it| it.roll_call == at.to_string());
        match self.called.filter(|at| due <= *at) {
            // Calling again would only spend the others' uplink.
            Some(at) if !is_answered(at) => false,
            Some(at) if now < after(at, ROLL_CALL_TIME) => true,
            _ => {
                self.called = Some(now);
                false
            }
        }
    }
}

/// Of a node that the cloud hears, and whose agent runs.
fn testimony(node: &Node) -> Option<Testimony> {
    node.ready()
        .filter(|ready| *ready != Truth::Unknown && !has_lapsed(node))?;
    serde_json::from_str(node.annotation(TESTIMONY)?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::controller::history::History;
    use crate::controller::standing::EARLY_END;
    use crate::policy::DURATION;

    const PATIENCE: i64 = 60;
    /// How long the cloud takes to find a node silent.
    const GRACE: i64 = 50;

    /// A site second by second, with links that may fail in one direction only.
    struct Model {
        now: i64,
        uplinks: Vec<bool>,
        hears: Vec<Vec<bool>>,
        /// An agent that cannot write, though its kubelet does.
        is_stuck: Vec<bool>,
        last_contact: Vec<i64>,
        published: Vec<Testimony>,
        findings: Vec<Finding>,
        witnesses: Witnesses,
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    impl Model {
        fn new(size: usize) -> Self {
            Self {
                now: 0,
                uplinks: vec![true; size],
                hears: vec![vec![true; size]; size],
                is_stuck: vec![false; size],
                last_contact: vec![0; size],
                published: vec![Testimony::default(); size],
                findings: vec![Finding::default(); size],
                witnesses: Witnesses::default(),
            }
        }

        fn node(&self, n: usize) -> Arc<Node> {
            let silent = self.last_contact[n] + GRACE;
            let ready = if silent <= self.now {
                "Unknown"
            } else {
                "True"
            };
            let end = self.findings[n]
                .early_end
                .map(|it| it.to_string())
                .unwrap_or_default();
            let annotations = json!({
                DURATION: "0", KEY: "key", TESTIMONY: json!(self.published[n]).to_string(), EARLY_END: end,
            });
            let mut node: Node = serde_json::from_value(json!({
                "metadata": {"name": n.to_string(), "uid": n.to_string(), "annotations": annotations},
                "status": {"conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": at(silent)}]},
            }))
            .unwrap();
            node.history = History::of(&node, None, false, at(self.now));
            node.into()
        }

        fn step(&mut self, patience: Option<i64>) {
            self.now += 1;
            let size = self.uplinks.len();
            for n in (0..size).filter(|&n| self.uplinks[n]) {
                self.last_contact[n] = self.now;
                if !self.is_stuck[n] {
                    let peers = (0..size).filter(|&peer| peer != n);
                    self.published[n] = Testimony {
                        hears: peers
                            .map(|peer| (peer.to_string(), self.hears[n][peer]))
                            .collect(),
                        roll_call: self.witnesses.roll_call().unwrap_or_default(),
                    };
                }
            }
            let nodes = Vec::from_iter((0..size).map(|n| self.node(n)));
            let patience = patience.map(|it| Duration::from_secs(it.unsigned_abs()));
            self.findings = self.witnesses.review(&nodes, patience, at(self.now));
        }

        fn run(&mut self, seconds: i64, patience: Option<i64>) -> Finding {
            (0..seconds).for_each(|_| self.step(patience));
            self.findings[0]
        }

        fn switch_off(&mut self, n: usize) {
            self.uplinks[n] = false;
            self.hears.iter_mut().for_each(|hears| hears[n] = false);
        }
    }

    #[test]
    fn no_partition_gives_up_a_node_that_a_reporting_peer_hears() {
        let (mut random, mut given_up) = (fastrand::Rng::with_seed(22), 0);
        for case in 0..120 {
            let size = random.usize(2..=6);
            let (mut site, mut doubted) = (Model::new(size), vec![0; size]);
            for _ in 0..400 {
                let (one, other) = (random.usize(..size), random.usize(..size));
                match random.u32(..300) {
                    0 | 1 => site.switch_off(one),
                    2 => site.uplinks[one] ^= true,
                    3 => site.uplinks.fill(random.bool()),
                    4..8 => site.hears[one][other] ^= true,
                    8 => site.is_stuck[one] ^= true,
                    _ => {}
                }
                let before = site.findings.clone();
                site.step(Some(PATIENCE));
                for n in 0..size {
                    let reports = |peer: &usize| *peer != n && site.uplinks[*peer];
                    let is_heard = (0..size)
                        .filter(reports)
                        .any(|peer| site.hears[peer][n] && !site.is_stuck[peer]);
                    if is_heard || site.now < site.last_contact[n] + GRACE {
                        doubted[n] = site.now;
                    }
                    if site.findings[n].early_end.is_none() {
                        continue;
                    }
                    assert!(site.now - doubted[n] > PATIENCE, "case {case}");
                    if before[n].early_end.is_none() {
                        given_up += 1;
                        let answered = (0..size)
                            .filter(reports)
                            .filter(|&peer| !site.is_stuck[peer]);
                        assert!(2 * answered.count() > size, "case {case}");
                    }
                }
            }
        }
        assert!(given_up > 20, "only {given_up} were given up");
    }

    #[test]
    fn a_dead_node_is_given_up_only_by_a_majority_and_only_if_that_is_asked_for() {
        for (size, patience, is_given_up) in [
            (3, Some(PATIENCE), true),
            (3, None, false),
            (2, Some(PATIENCE), false),
        ] {
            let mut site = Model::new(size);
            site.switch_off(0);
            let early = site.run(GRACE + PATIENCE - 1, patience);
            assert_eq!(
                (early.silence, early.early_end),
                (Some(Silence::Dead), None)
            );
            assert_eq!(site.run(2, patience).early_end.is_some(), is_given_up);
        }
    }

    #[test]
    fn a_witness_that_cannot_answer_the_roll_call_holds_it_up() {
        let mut site = Model::new(5);
        site.switch_off(0);
        site.run(1, None);
        (site.is_stuck[1], site.hears[1][0]) = (true, true);
        site.run(200, Some(PATIENCE));
        let called = site.witnesses.roll_call().unwrap();
        assert_eq!(site.run(1000, Some(PATIENCE)).early_end, None);
        assert_eq!(site.witnesses.roll_call(), Some(called));
    }

    #[test]
    fn a_site_that_is_cut_off_is_never_shown_as_anything_else() {
        let mut site = Model::new(3);
        site.uplinks[0] = false;
        site.run(10, None);
        site.uplinks.fill(false);
        let mut shown = Vec::from_iter((0..200).map(|_| site.run(1, Some(PATIENCE)).silence));
        shown.dedup();
        assert_eq!(shown, [None, Some(Silence::SilentSite)]);
        site.uplinks[1] = true;
        assert_eq!(site.run(1, Some(PATIENCE)).silence, Some(Silence::CutOff));
    }
}
