//! A fleet that falls silent together, and returns together.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::fleet::{self, DURATION_SECONDS, NODES, PODS, for_each, node_name, pod_name};
use crate::harness::controller::Controller;
use crate::harness::fake_node::renew_time;
use crate::harness::fake_pod::UNREACHABLE;
use crate::harness::objects::{DURATION, condition, lease, taints, toleration_seconds};
use crate::harness::process::cpu_seconds;
use crate::harness::settings::setting;
use crate::harness::site::LEASES;
use crate::harness::wait::within;
use crate::informer::Informer;
use crate::plane::{Options, Plane};

/// The nodes send no heartbeats, which two cores could not take. So the first and the last phase must each fit in this.
const GRACE: Duration = Duration::from_secs(300);
const LONGEST_PHASE: Duration = Duration::from_secs(1800);
const HELD_REVIEWS: &str = r#"holdfast_controller_webhook_reviews_total{verdict="held"}"#;

/// One node in ten has no autonomy, so its pods must leave their Services.
fn is_autonomous(node: usize) -> bool {
    !node.is_multiple_of(10)
}

#[derive(Default)]
struct Node {
    is_autonomous: bool,
    is_unknown: bool,
    is_tainted: bool,
    is_in_outage: bool,
}

#[derive(Default)]
struct Pod {
    is_autonomous: bool,
    is_ready: bool,
    is_protected: bool,
    /// It was out of its Service, or evicted, at some time.
    was_lost: bool,
}

impl Node {
    fn update(&mut self, node: &Value) {
        let annotations = &node["metadata"]["annotations"];
        *self = Self {
            is_autonomous: annotations[DURATION].is_string(),
            is_unknown: condition(node, "Ready")["status"] == "Unknown",
            is_tainted: !taints(node).is_empty(),
            is_in_outage: annotations["holdfast/outage"].is_string(),
        };
    }

    fn is_healthy(&self) -> bool {
        !self.is_unknown && !self.is_tainted && !self.is_in_outage
    }
}

impl Pod {
    fn update(&mut self, pod: &Value) {
        let node = pod["spec"]["nodeName"].as_str().unwrap();
        self.is_autonomous = is_autonomous(node.rsplit('-').next().unwrap().parse().unwrap());
        self.is_ready = condition(pod, "Ready")["status"] == "True";
        self.is_protected = toleration_seconds(pod, UNREACHABLE) == Some(DURATION_SECONDS);
        self.was_lost |= !self.is_ready || pod["metadata"]["deletionTimestamp"].is_string();
    }

    fn is_right(&self, in_outage: bool) -> bool {
        self.is_protected == self.is_autonomous
            && self.is_ready == (self.is_autonomous || !in_outage)
    }
}

/// What the controller has used so far.
struct Meter {
    audit_log: BufReader<File>,
    began: Instant,
    cpu: f64,
}

impl Meter {
    /// Prints what was used since the last row.
    fn row(&mut self, phase: &str, controller: &mut Controller) {
        let (time, daemon) = (self.began.elapsed(), controller.daemon());
        let cpu = cpu_seconds(daemon.pid()) - self.cpu;
        let [resident, peak] = ["VmRSS", "VmHWM"].map(|it| daemon.memory(it) as f64 / 1024.0);
        let marks = [r#""stage":"RequestReceived""#, r#":holdfast-controller","#];
        let lines = (&mut self.audit_log).lines().map(Result::unwrap);
        let requests = lines
            .filter(|line| marks.iter().all(|it| line.contains(it)))
            .count();
        println!(
            "| {phase} | {time:.0?} | {cpu:.1} s | {requests} | {resident:.1} MiB | {peak:.1} MiB |"
        );
        (self.began, self.cpu) = (Instant::now(), self.cpu + cpu);
    }
}

/// Returns whether every autonomous node's pods stayed Ready throughout.
pub fn run(program: &str, options: Options) -> bool {
    let (nodes, pods) = (setting("NODES", 5000), setting("PODS", 10_000));
    let has_webhook = !options.node_lifecycle;
    let plane = Plane::start(Options {
        lifecycle_flags: vec![
            format!("--node-monitor-grace-period={}s", GRACE.as_secs()),
            "--node-monitor-period=5s".into(),
            "--node-eviction-rate=0.1".into(),
        ],
        // At its default of 20 a second, this limit is all that would be measured.
        manager_flags: vec!["--kube-api-qps=1000", "--kube-api-burst=1000"],
        server_flags: vec!["--audit-log-maxsize=10000"],
        ..options
    });
    plane.stop_manager();
    let admin = &plane.admin;
    let report_ready = |pod: usize| {
        let mut status = fleet::ready();
        status["phase"] = "Running".into();
        admin
            .patch(
                &format!("{PODS}/{}/status", pod_name(pod)),
                &json!({"status": status}),
            )
            .ok();
    };
    for_each(nodes, |index| {
        admin
            .post(NODES, &fleet::node(index, is_autonomous(index)))
            .ok();
        let mut lease = lease(&node_name(index), &node_name(index));
        lease["spec"]["renewTime"] = renew_time();
        admin.post(LEASES, &lease).ok();
    });
    for_each(pods, |index| {
        admin.post(PODS, &fleet::pod(index, nodes)).expect(201);
        report_ready(index);
    });
    // Kubernetes stands still while no node at all is Ready.
    let _alive = plane.node("cloud");
    let (seen_nodes, seen_pods) = (
        Informer::start(admin, NODES, Node::update),
        Informer::start(admin, PODS, Pod::update),
    );

    let mode = if has_webhook {
        "The webhook"
    } else {
        "nodeLifecycle"
    };
    println!(
        "\n| {mode}: {nodes} nodes, {pods} pods | Time | CPU | API requests | Resident | Peak |"
    );
    println!("|---|---|---|---|---|---|");
    plane.restart_manager();
    let mut meter = Meter {
        audit_log: BufReader::new(File::open(plane.cluster.audit_log()).unwrap()),
        began: Instant::now(),
        cpu: 0.0,
    };
    let mut controller = plane.replica();
    controller.program = program.into();
    controller.spawn();
    let is_well = || seen_nodes.all(Node::is_healthy) && seen_pods.all(|pod| pod.is_right(false));
    within(GRACE, "every pod is protected", is_well);
    meter.row("A first start", &mut controller);

    within(2 * GRACE, "a node is Unknown", || {
        seen_nodes.count(|node| node.is_unknown) > 0
    });
    meter.row("At rest", &mut controller);
    let held = seen_pods.count(|pod| pod.is_autonomous) as f64;
    within(
        LONGEST_PHASE,
        "every node is silent, and every pod right",
        || {
            let is_done =
                |it: &Node| it.is_unknown && it.is_tainted && it.is_in_outage == it.is_autonomous;
            seen_nodes.count(is_done) == nodes
                && seen_pods.all(|pod| pod.is_right(true))
                && (!has_webhook || controller.metric(HELD_REVIEWS) >= Some(held))
        },
    );
    meter.row("All fall silent", &mut controller);

    for_each(nodes, |node| {
        let path = format!("{NODES}/{}/status", node_name(node));
        admin
            .patch(&path, &json!({"status": fleet::heartbeat()}))
            .ok();
        if !is_autonomous(node) {
            (node..pods).step_by(nodes).for_each(report_ready);
        }
    });
    within(GRACE, "every node is back, and every pod right", is_well);
    meter.row("All return", &mut controller);

    let lost = seen_pods.count(|pod| pod.is_autonomous && pod.was_lost);
    println!("\nOf {held} pods on autonomous nodes, {lost} were ever NotReady or evicted.");
    seen_nodes.stop();
    seen_pods.stop();
    lost == 0
}
