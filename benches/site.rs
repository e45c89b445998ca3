//! What ten peers, with 30 pods each, cost the static agent, and how soon it has a peer's change. It fails at
//! 1 MiB of memory, at any idle write to flash, or at more idle uplink. After `cross/build`:
//! `cargo bench --profile dev --bench site`

#![allow(clippy::unwrap_used)]

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::env::consts::ARCH;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use harness::chart::Release;
use harness::cluster::Cluster;
use harness::controller::Controller;
use harness::objects::{after, named};
use harness::site_node::{SITE, SLICES, SiteNode, await_all_heard, ready_addresses};
use harness::wait::eventually;

const PEERS: usize = 10;
const PODS: usize = 30;
/// Over the flush interval, so that what waits to be written is no longer waiting.
const SETTLING: Duration = Duration::from_secs(65);
const IDLE: Duration = Duration::from_secs(120);
/// The two nodes' pings of the API server do not keep step.
const ONE_PING: u64 = 200;
const CHANGES: usize = 21;

fn start(cluster: &Cluster, name: &str) -> SiteNode {
    let mut node = SiteNode::prepare(cluster, name);
    let root = env!("CARGO_MANIFEST_DIR");
    node.agent.program = vec![format!(
        "{root}/target/{ARCH}-unknown-linux-musl/release/holdfast"
    )];
    for n in 0..PODS {
        let labels = json!({"app.kubernetes.io/name": format!("app-{n}"), "pod-template-hash": "7d9f8c6b5d"});
        node.node.pod_with(
            &format!("{name}-app-{n}"),
            &json!({"metadata": {"labels": labels}}),
        );
    }
    node.agent.start();
    node
}

/// With both offline: from kubelet's report of a pod's new address on `peer`, until kube-proxy on `node` has it.
fn print_delay(cluster: &Cluster, node: &SiteNode, peer: &SiteNode) {
    let spec = json!({"selector": {"app": "db"}, "ports": [{"port": 5432}]});
    let service = json!({"metadata": {"name": "db"}, "spec": spec});
    let services = "/api/v1/namespaces/default/services";
    cluster.admin.post(services, &service).ok();
    // As kube-controller-manager, which does not run here, makes it for a Service with no pod.
    let labels = json!({
        "kubernetes.io/service-name": "db",
        "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
    });
    let slice = json!({"metadata": {"name": "db", "labels": labels}, "addressType": "IPv4"});
    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    cluster.admin.post(slices, &slice).ok();
    (peer.node).pod_with("db", &json!({"metadata": {"labels": {"app": "db"}}}));
    peer.report("db", "10.0.1.1", true);
    eventually("its roster has the pod", || {
        (node.holdfast(&["cache", "configmaps", "--output=json"])).contains("default/db")
    });
    assert!(node.endpoints("db").is_empty());
    let proxy = node.agent.client().with("user-agent", "kube-proxy");
    proxy.get("/api/v1/services").ok();
    node.cut();
    peer.cut();
    let mut watch = proxy.watch(SLICES, &after(&proxy.get(SLICES).ok()));
    let mut delays = Vec::from_iter((0..CHANGES).map(|n| {
        sleep(Duration::from_secs(1));
        let (address, began) = (format!("10.0.2.{}", n + 1), Instant::now());
        peer.report("db", &address, true);
        while !ready_addresses(&watch.change()["object"]).contains(&address) {}
        began.elapsed()
    }));
    delays.sort();
    let (median, longest) = (delays[CHANGES / 2], delays[CHANGES - 1]);
    println!("a peer's change arrives after {median:.1?}, and at most {longest:.1?}");
}

fn main() -> ExitCode {
    let cluster = Cluster::start(&[]);
    let release = Release::on(&cluster);
    release.install(&[]);
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    cluster.admin.post(accounts, &named("default")).ok();
    let mut controller = Controller::new(&release.account_kubeconfig());
    controller.start();

    let site = Vec::from_iter((0..=PEERS).map(|n| start(&cluster, &format!("shop-{n:02}"))));
    let alone = start(&cluster, "shop-99");
    for node in &site {
        node.node.label(SITE, Some("shop"));
    }
    await_all_heard(&Vec::from_iter(&site));
    // `status` has read the others' files through.
    eventually("it has no site", || alone.status()["site"].is_null());
    sleep(SETTLING);

    let nodes = [&alone, &site[0]];
    let uplink = |node: &SiteNode| node.link.bytes_up() + node.link.bytes_down();
    let before = nodes.map(|node| (uplink(node), node.agent.last_write()));
    sleep(IDLE);
    let [alone, member] = [0, 1].map(|n| {
        let (memory, bytes) = (nodes[n].agent.memory("VmRSS"), uplink(nodes[n]) - before[n].0);
        let has_written = nodes[n].agent.last_write() != before[n].1;
        let name = ["in no site", "with ten peers"][n];
        println!("{name:<16}{memory:>7} KiB; in {IDLE:?}: {bytes} bytes of uplink, wrote to flash: {has_written}");
        (memory, bytes, has_written)
    });
    print_delay(&cluster, &site[0], &site[1]);
    match member.0 < alone.0 + 1024 && member.1 <= alone.1 + ONE_PING && !member.2 {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    }
}
