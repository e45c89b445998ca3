//! Three real nodes on one LAN, each with kubelet and kube-proxy, behind a link with a real round trip.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::cloud::{Cloud, QUICK_CLOUD};
use crate::harness::lab::{AGENT_URL, Lab, turn};
use crate::harness::process::{Daemon, command, output};
use crate::harness::scratch;
use crate::harness::site_node::SITE;
use crate::harness::wait::{PATIENCE, eventually, throughout, within};
use crate::services::DNS_VALUES;

const SERVICES_RETURN: Duration = Duration::from_secs(30);
const EVICT_DEAD_AFTER: Duration = Duration::from_secs(5);

#[test]
fn a_sites_services_outlast_a_power_cut_and_only_a_dead_nodes_pods_move() {
    let lab = Lab::new(None, &QUICK_CLOUD);
    let mut site = ["edge-1", "edge-2", "edge-3"].map(|name| Node {
        lab: &lab,
        name,
        agent: None,
    });
    let turn_to_start = turn();
    lab.run(&["up"]);
    let values = [&DNS_VALUES[..], &["dns.nodeSelector.dns=here"]].concat();
    lab.inside("cloud", || lab.release().install(&values));
    site.iter_mut().for_each(Node::install);
    drop(turn_to_start);
    let flags = [
        &format!("--evict-dead-after={EVICT_DEAD_AFTER:?}"),
        &format!("--policy={SITE}:0"),
        "--dns-namespace=kube-system",
    ];
    let _cloud = lab.inside("cloud", || Cloud::start(&lab, &flags));
    start_workloads(&lab, &site);
    lab.run(&["link", "300", "10000"]);
    for node in &site {
        eventually("it hears both peers", || node.peers_heard() == 2);
    }
    let before = server_address(&lab).unwrap();
    let mover = movers(&lab);
    assert!(mover.ends_with("edge-3"), "{mover}");

    lab.run(&["cut"]);
    for node in &site {
        node.await_silence("silent_site");
    }
    throughout(3 * EVICT_DEAD_AFTER, "nothing moves", || {
        movers(&lab) == mover
    });
    power_cycle(&lab, &mut site[..2], &before);
    assert_eq!(movers(&lab), mover);

    lab.run(&["heal"]);
    for node in &site {
        lab.await_condition(&format!("node/{}", node.name), "Ready", "True");
    }
    assert_eq!(movers(&lab), mover);
    site[2].switch_off();
    let off = Instant::now();
    site[2].await_silence("dead");
    eventually("its pod runs on another node", || {
        movers(&lab)
            .lines()
            .any(|line| line.starts_with("Running") && !line.ends_with("edge-3"))
    });
    println!(
        "a dead node's pod ran elsewhere after {:.1?}",
        off.elapsed()
    );
    assert!(server_address(&lab).is_some());
}

fn start_workloads(lab: &Lab, site: &[Node]) {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools");
    let coredns = Path::new(output(command(tools).arg("coredns")).trim()).join("coredns");
    lab.run(&["image", coredns.to_str().unwrap()]);
    for node in site {
        lab.await_condition(&format!("node/{}", node.name), "Ready", "True");
        lab.kubectl(&format!("label node {} {SITE}=shop", node.name));
    }
    lab.kubectl("label node edge-1 dns=here");
    lab.apply("node/manifests/cluster-dns.yaml");
    lab.apply("node/manifests/site.yaml");
    within(2 * PATIENCE, "the client reaches the server", || {
        server_address(lab).is_some()
    });
    eventually("the third pod runs", || movers(lab).starts_with("Running"));
}

fn power_cycle(lab: &Lab, nodes: &mut [Node], before: &str) {
    nodes.iter_mut().for_each(Node::switch_off);
    let _turn = turn();
    let start = Instant::now();
    thread::scope(|scope| {
        for node in nodes {
            scope.spawn(|| node.switch_on());
        }
    });
    eventually("the client reaches the server at its new address", || {
        server_address(lab).is_some_and(|now| now != before)
    });
    let took = start.elapsed();
    println!("after power-on a client reached a server on another node in {took:.1?}");
    assert!(took < SERVICES_RETURN, "it took {took:?}");
}

/// As the server tells it to the client, through the Service and also by its headless name.
fn server_address(lab: &Lab) -> Option<String> {
    let get = |url: &str| {
        lab.exec("client", &format!("timeout 2 wget -qO- {url}"))
            .ok()
    };
    get("http://server").filter(|page| get("http://server-itself:8080").as_ref() == Some(page))
}

/// A line for each pod of the Deployment.
fn movers(lab: &Lab) -> String {
    let columns = "A:.status.phase,B:.metadata.name,C:.metadata.deletionTimestamp,D:.spec.nodeName";
    let lines = lab.kubectl(&format!(
        "get pods -l app=mover --no-headers -o custom-columns={columns}"
    ));
    lines.trim().to_owned()
}

struct Node<'a> {
    lab: &'a Lab,
    name: &'static str,
    agent: Option<Daemon>,
}

impl Node<'_> {
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.lab.command(arguments);
        command.env("LAB_NODE", self.name.trim_end_matches("-1"));
        command
    }

    /// Its disk in the lab's directory.
    fn disk(&self) -> String {
        let name = format!("{}-node", self.name).replace("edge-1-", "");
        self.lab.dir.join(name).display().to_string()
    }

    fn install(&mut self) {
        if self.name != "edge-1" {
            output(&mut self.command(&["add"]));
        }
        output(&mut self.command(&["kube-proxy", AGENT_URL]));
        self.switch_on();
    }

    fn switch_on(&mut self) {
        let disk = self.disk();
        let mut agent = self.command(&["service", self.lab.program.to_str().unwrap()]);
        agent.args([
            format!("--kubeconfig={disk}.kubeconfig"),
            format!("--root-dir={disk}/holdfast"),
            format!("--kubelet-root-dir={disk}/lib/kubelet"),
            format!("--container-runtime-endpoint={disk}/lib/containerd.sock"),
            format!("--cni-conf-dir={disk}/cni"),
            format!("--pod-logs-dir={disk}/log/pods"),
        ]);
        let agent = self.agent.insert(Daemon::start(
            agent,
            scratch::directory().join("holdfast.log"),
        ));
        eventually("the agent serves", || agent.log().contains("serves node"));
        output(&mut self.command(&["node-up", AGENT_URL]));
    }

    fn switch_off(&mut self) {
        self.agent = None;
        output(&mut self.command(&["node-off"]));
    }

    fn peers_heard(&self) -> usize {
        let root = format!("--root-dir={}/holdfast", self.disk());
        let status = output(command(&self.lab.program).args(["status", "--output=json", &root]));
        let status: Value = serde_json::from_str(&status).unwrap();
        let peers = status["site"]["peers"].as_array().into_iter().flatten();
        peers.filter(|peer| peer["heard"] == true).count()
    }

    #[track_caller]
    fn await_silence(&self, state: &str) {
        let get = format!(
            "get node {} -o jsonpath={{.metadata.annotations.holdfast/silence}}",
            self.name
        );
        eventually(&format!("{} is shown as {state}", self.name), || {
            self.lab.kubectl(&get) == state
        });
    }
}
