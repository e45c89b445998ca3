//! A node's life on a link that is far and loses packets: it joins, runs pods, reboots offline and returns.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::harness::lab::{AGENT_URL, API_SERVER, Lab, turn};
use crate::harness::wait::{PATIENCE, eventually};
use crate::outage::{PODS_RETURN, start_demo};

#[test]
fn a_node_joins_runs_its_pods_and_reboots_offline_through_300_ms_and_1_percent_loss() {
    let mut lab = Lab::new(None, &[]);
    let turn = turn();
    lab.run(&["up"]);
    drop(turn);
    lab.run(&["link", "300", "10000", "1"]);
    join(&mut lab);
    let mut pages = BTreeSet::from([start_demo(&lab)]);
    lab.await_condition("pod/demo", "Ready", "True");
    let address = |lab: &Lab| lab.kubectl("get pod demo -o jsonpath={.status.podIP}");
    let old_address = address(&lab);

    lab.run(&["cut"]);
    lab.power_off();
    lab.power_on(&pages, PODS_RETURN);
    lab.await_link("down", PATIENCE);
    let heartbeat =
        || lab.kubectl("get lease -n kube-node-lease edge-1 -o jsonpath={.spec.renewTime}");
    let last_heartbeat = heartbeat();
    lab.apply("node/manifests/newcomer.yaml");

    lab.run(&["heal"]);
    pages.insert("newcomer".into());
    lab.await_pages(&pages);
    eventually("the cloud hears heartbeats", || {
        heartbeat() > last_heartbeat
    });
    eventually("the cloud has the pod's new address", || {
        ![old_address.as_str(), ""].contains(&address(&lab).as_str())
    });
    assert!(!lab.log("kubelet").contains("lab: kubelet exited"));
    assert!(round_trip(&lab) > Duration::from_millis(290));
}

/// The node has a bootstrap token and the CA's hash, and nothing else.
fn join(lab: &mut Lab) {
    fs::remove_file(lab.dir.join("node.kubeconfig")).unwrap();
    let [token, hash] =
        ["bootstrap-token", "ca-hash"].map(|file| fs::read_to_string(lab.dir.join(file)).unwrap());
    lab.flags = vec![
        format!("--server-addr=https://{API_SERVER}"),
        format!("--join-token={}", token.trim()),
        format!("--discovery-token-ca-cert-hash={}", hash.trim()),
    ];
    lab.start_agent("edge", &[]);
    let turn = turn();
    lab.run(&["node-up", AGENT_URL]);
    drop(turn);
    lab.await_condition("node/edge-1", "Ready", "True");
    let requesters = lab.kubectl("get csr -o jsonpath={.items[*].spec.username}");
    assert!(requesters.starts_with("system:bootstrap:"), "{requesters}");
}

fn round_trip(lab: &Lab) -> Duration {
    lab.inside("edge", || {
        let start = Instant::now();
        TcpStream::connect(API_SERVER).unwrap();
        start.elapsed()
    })
}
