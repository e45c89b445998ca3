//! A real node that is left alone: kubelet, kube-proxy, CoreDNS and pods that mount things.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::lab::{AGENT_URL, Lab};
use crate::harness::wait::{eventually, within};

pub const PACKETS: &str = "link.pcap";
pub const AUDIT: &str = "audit.log";
pub const SECONDS: &str = "seconds";

const PODS: usize = 20;
/// From when the last pod is ready, for the events and status reports of the start to end.
const SETTLING: Duration = Duration::from_secs(60);

pub fn record(recording: &Path, agent: Option<&Path>, duration: Duration) {
    fs::create_dir(recording).unwrap_or_else(|error| panic!("{}: {error}", recording.display()));
    let lab = start_node(agent);
    sleep(SETTLING);

    let packets = recording.join(PACKETS);
    let tcpdump = "cloud tcpdump -i wan -s 96 -Z root --packet-buffered -w".split(' ');
    let mut audit = File::open(lab.dir.join("log/audit.log")).unwrap();
    audit.seek(SeekFrom::End(0)).unwrap();
    let mut capture = lab.spawn(&Vec::from_iter(tcpdump.chain(packets.to_str())));
    eventually("tcpdump listens", || capture.log().contains("listening"));
    sleep(duration);
    capture.terminate();
    assert!(capture.log().contains("\n0 packets dropped by kernel"));

    let mut copy = File::create(recording.join(AUDIT)).unwrap();
    io::copy(audit.by_ref(), &mut copy).unwrap();
    fs::write(recording.join(SECONDS), duration.as_secs().to_string()).unwrap();
    assert!(all_ready(&lab), "the node did not stay well");
}

fn start_node(agent: Option<&Path>) -> Lab {
    let mut lab = Lab::new(None, &[]);
    lab.run(&["up"]);
    lab.run(&["link", "300", "10000"]);
    // Its forwarder never gets an answer, and must not ask across the link.
    let dns =
        "replicas=0,dns.enabled=true,dns.image=localhost/coredns:lab,dns.upstream=127.0.0.1:5353";
    lab.add_dns(&[dns]);
    if let Some(agent) = agent {
        lab.program = agent.into();
        lab.start_agent("service", &[]);
        lab.run(&["node-up", AGENT_URL]);
    } else {
        lab.run(&["node-up"]);
    }
    lab.run(&["image", "coredns"]);
    lab.run(&["kube-proxy-pod"]);
    lab.await_condition("node/edge-1", "Ready", "True");
    lab.kubectl("annotate node edge-1 node.openyurt.io/autonomy-duration=24h");

    let items = Vec::from_iter((0..PODS).flat_map(workload));
    let manifest = lab.dir.join("workloads.json");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    fs::write(&manifest, list.to_string()).unwrap();
    lab.kubectl(&format!("create -f {}", manifest.display()));
    within(Duration::from_secs(600), "every pod is ready", || {
        sleep(Duration::from_secs(2));
        all_ready(&lab)
    });
    lab
}

/// The workloads, kube-proxy and CoreDNS, which is ready once it has its lists.
fn all_ready(lab: &Lab) -> bool {
    let ready = "{.items[*].status.conditions[?(@.type=='Ready')].status}";
    let ready = lab.kubectl(&format!("get pods -A -o jsonpath={ready}"));
    ready.matches("True").count() == PODS + 2
}

/// A pod, with a ConfigMap and a Secret of its own.
fn workload(index: usize) -> [Value; 3] {
    let name = format!("app-{index}");
    let metadata = json!({"name": name});
    let content = json!({"settings": "x".repeat(1000)});
    let spec = json!({
        "containers": [{
            "name": "main",
            "image": "localhost/busybox:lab",
            "volumeMounts": [
                {"name": "config", "mountPath": "/config"},
                {"name": "secret", "mountPath": "/secret"},
            ],
        }],
        "volumes": [
            {"name": "config", "configMap": {"name": name}},
            {"name": "secret", "secret": {"secretName": name}},
        ],
    });
    [
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": content}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": content}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
    ]
}
