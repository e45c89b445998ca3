//! One side of the comparison: a control plane, what its nodes should look like, and what they did.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::FakePod;
use crate::harness::objects::{condition, items, name, taints};
use crate::harness::wait::{PATIENCE, throughout, within};
use crate::plane::Plane;

/// A node's Ready, its taints without their prefix, and its pod's Ready.
pub type State = (&'static str, &'static [&'static str], &'static str);

pub struct Side {
    pub plane: Plane,
    nodes: BTreeMap<&'static str, (FakeNode, FakePod)>,
    expected: BTreeMap<&'static str, State>,
    /// Each step's name, and all that either controller may have written by then.
    pub history: Vec<(String, Value)>,
}

/// Without the times, which differ.
fn conditions(object: &Value) -> Value {
    let all = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    all.map(|c| {
        let timed = ["lastHeartbeatTime", "lastTransitionTime"].map(|key| c[key].is_string());
        let kind = c["type"].as_str().unwrap();
        (kind, json!([c["status"], c["reason"], c["message"], timed]))
    })
    .collect()
}

impl Side {
    pub fn new(plane: Plane) -> Self {
        Self {
            plane,
            nodes: BTreeMap::new(),
            expected: BTreeMap::new(),
            history: Vec::new(),
        }
    }

    /// A node with a pod of the same name. Its zone is its name's first word.
    pub fn add(&mut self, name: &'static str) {
        let labels = json!({
            "topology.kubernetes.io/zone": name.split('-').next(),
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": "arm64",
            "beta.kubernetes.io/arch": "amd64",
        });
        let node = FakeNode::register(&self.plane.admin, name, &labels);
        let pod = node.pod(name);
        self.nodes.insert(name, (node, pod));
    }

    pub fn node(&self, name: &str) -> &FakeNode {
        &self.nodes[name].0
    }

    pub fn silence(&self, names: &[&str]) {
        names.iter().for_each(|name| self.node(name).fall_silent());
    }

    pub fn revive(&self, names: &[&str]) {
        for (node, pod) in names.iter().map(|name| &self.nodes[name]) {
            node.resume();
            pod.report_ready(true);
        }
    }

    pub fn expect(&mut self, names: &[&'static str], state: State) {
        self.expected
            .extend(names.iter().map(|name| (*name, state)));
    }

    /// Leaves a node out until it is expected again.
    pub fn ignore(&mut self, name: &str) {
        self.expected.remove(name);
    }

    /// Waits until every node is as expected, requires it to stay so for `steady`, and records it.
    pub fn step(&mut self, step: &str, steady: Duration) {
        let start = Instant::now();
        within(2 * PATIENCE, step, || {
            let (wrong, _) = self.look();
            assert!(
                wrong.is_empty() || start.elapsed() < PATIENCE,
                "{step}: {wrong:#?}"
            );
            wrong.is_empty()
        });
        throughout(steady, step, || self.look().0.is_empty());
        self.history.push((step.to_owned(), self.look().1));
    }

    /// What is not as expected, and everything in detail.
    fn look(&self) -> (Vec<String>, Value) {
        let [nodes, pods] =
            ["/api/v1/nodes", "/api/v1/pods"].map(|path| self.plane.admin.get(path).ok());
        let (mut wrong, mut detail) = (Vec::new(), json!({}));
        for (&wanted, expected) in &self.expected {
            let [node, pod] = [&nodes, &pods].map(|list| {
                items(list)
                    .iter()
                    .find(|o| name(o) == wanted)
                    .unwrap_or(&Value::Null)
            });
            let keys: Vec<_> = taints(node)
                .iter()
                .map(|t| t.replace("node.kubernetes.io/", ""))
                .collect();
            let ready = |object| {
                condition(object, "Ready")["status"]
                    .as_str()
                    .unwrap_or_default()
            };
            let state = json!([ready(node), keys, ready(pod)]);
            if state != json!(expected) {
                wrong.push(format!("{wanted} is {state}, not {expected:?}"));
            }
            let mut all = node["spec"]["taints"].as_array().into_iter().flatten();
            detail[wanted] = json!({
                "conditions": conditions(node),
                "taints": keys,
                "taints are timed": all.all(|taint| taint["timeAdded"].is_string()),
                "labels": node["metadata"]["labels"],
                "pod": conditions(pod),
                "pod is evicted": pod["metadata"]["deletionTimestamp"].is_string(),
            });
        }
        (wrong, detail)
    }
}
