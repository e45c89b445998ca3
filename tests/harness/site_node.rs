//! A node of a site: a fake Node, with a real agent and a link of its own.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::agent::{Agent, BINARY};
use super::cluster::Cluster;
use super::fake_node::FakeNode;
use super::link::Link;
use super::objects::items;
use super::ports::free_address;
use super::process::command;
use super::wait::{PATIENCE, eventually};

pub const SITE: &str = "holdfast.node-restriction.kubernetes.io/site";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";

pub struct SiteNode {
    pub node: FakeNode,
    pub agent: Agent,
    pub link: Link,
    /// Where it listens for peers.
    pub address: SocketAddr,
}

impl SiteNode {
    /// It has no label, and its agent has not been started.
    pub fn prepare(cluster: &Cluster, name: &str) -> Self {
        let credential =
            (cluster.authority).issue(&format!("/O=system:nodes/CN=system:node:{name}"));
        let (link, address) = (Link::to(cluster.address), free_address());
        let mut agent = Agent::new(name, &credential.kubeconfig(&link.url()));
        agent.flag("--bind-site-address", &address.ip().to_string());
        agent.flag("--site-port", &address.port().to_string());
        let node = FakeNode::register(&cluster.admin, name, &json!({}));
        let this = Self {
            node,
            agent,
            link,
            address,
        };
        this.advertise(&address.ip().to_string());
        this
    }

    /// Running, and labelled.
    pub fn join(cluster: &Cluster, site: &str, name: &str) -> Self {
        let mut this = Self::prepare(cluster, name);
        this.node.label(SITE, Some(site));
        this.agent.start();
        this
    }

    /// Gives the Node this InternalIP, wherever the agent listens.
    pub fn advertise(&self, address: &str) {
        let addresses =
            json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        let path = format!("{}/status", self.node.path);
        self.node.kubelet().patch(&path, &addresses).ok();
    }

    #[track_caller]
    pub fn cut(&self) {
        self.node.fall_silent();
        self.link.reset();
        self.agent.await_link("down", PATIENCE);
    }

    #[track_caller]
    pub fn heal(&self) {
        self.link.heal();
        self.node.resume();
        self.agent.await_link("up", PATIENCE);
    }

    pub fn switch_off(&mut self) {
        self.agent.kill();
        self.node.fall_silent();
    }

    /// What `holdfast ARGUMENTS` prints.
    pub fn holdfast(&self, arguments: &[&str]) -> String {
        let mut holdfast = command(BINARY);
        holdfast
            .args(arguments)
            .arg("--root-dir")
            .arg(&self.agent.root);
        String::from_utf8(holdfast.output().unwrap().stdout).unwrap()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.holdfast(&["status", "--output=json"])).unwrap()
    }

    /// Waits until it has exactly these peers, and hears or does not hear each.
    #[track_caller]
    pub fn await_peers(&self, expected: &[(&str, bool)]) {
        eventually(
            &format!("{} has the peers {expected:?}", self.node.name),
            || {
                let status = self.status();
                let peers = status["site"]["peers"].as_array().into_iter().flatten();
                Value::from_iter(peers.map(|peer| json!([peer["node"], peer["heard"]])))
                    == json!(expected)
            },
        );
    }

    /// What kubelet reports of a pod in the namespace `default`.
    pub fn report(&self, pod: &str, address: &str, ready: bool) {
        let ready = json!({"type": "Ready", "status": if ready { "True" } else { "False" }});
        let addresses = json!([{"ip": address}, {"$patch": "replace"}]);
        let status = json!({"status": {"phase": "Running", "podIP": address, "podIPs": addresses, "conditions": [ready]}});
        let (path, kind) = (
            format!("/api/v1/namespaces/default/pods/{pod}/status"),
            "application/strategic-merge-patch+json",
        );
        let kubelet = self.agent.client().with("user-agent", "kubelet/v1.34.3");
        kubelet
            .send("PATCH", &path, kind, status.to_string().as_bytes())
            .ok();
    }

    /// The addresses of a Service's ready endpoints, as its kube-proxy gets them.
    pub fn endpoints(&self, service: &str) -> Vec<String> {
        let slices = self
            .agent
            .client()
            .with("user-agent", "kube-proxy")
            .get(SLICES)
            .ok();
        let is_its =
            |slice: &&Value| slice["metadata"]["labels"]["kubernetes.io/service-name"] == service;
        let mut all = Vec::from_iter(
            items(&slices)
                .iter()
                .filter(is_its)
                .flat_map(ready_addresses),
        );
        all.sort();
        all
    }
}

pub fn ready_addresses(slice: &Value) -> Vec<String> {
    let endpoints = slice["endpoints"].as_array().into_iter().flatten();
    let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
    ready
        .map(|endpoint| endpoint["addresses"][0].as_str().unwrap().to_owned())
        .collect()
}

/// Waits until each hears all the others.
#[track_caller]
pub fn await_all_heard(site: &[&SiteNode]) {
    for node in site {
        let others = site.iter().map(|it| (&*it.node.name, true));
        node.await_peers(&Vec::from_iter(
            others.filter(|(name, _)| *name != node.node.name),
        ));
    }
}
