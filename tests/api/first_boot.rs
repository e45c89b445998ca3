//! A box that nobody logs in to: before it has joined, and when its files change under it.

use std::fs;

use crate::harness::cluster::Cluster;
use crate::harness::objects::names;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::operator::{json, text};
use crate::unattended::{Supervisor, configured};

#[test]
fn it_waits_for_the_join_and_then_serves_the_node_that_the_certificate_names() {
    let site = Site::prepare(Cluster::shared());
    let agent = &site.agent;
    let joined = fs::read(&agent.kubeconfig).unwrap();
    fs::remove_file(&agent.kubeconfig).unwrap();
    let supervisor = Supervisor::new();
    let mut daemon = supervisor.start(configured(agent));
    supervisor.await_message("READY=1\nSTATUS=waiting for this node to join");
    supervisor.await_message("WATCHDOG=1");
    agent.health().get("/v1/healthz").expect(200);
    agent.health().get("/v1/readyz").expect(500);
    site.local.get(&site.pods()).expect(503);
    assert_eq!(json(&site, "status")["workingMode"], "waiting");
    let (code, report) = text(&site, "check");
    assert!(code == 1 && report.contains("kubeadm join"), "{report}");
    assert!(!agent.root.join("store").exists());

    // kubelet writes its kubeconfig before it has the certificate.
    let mut early: serde_json::Value = serde_json::from_slice(&joined).unwrap();
    early["users"][0]["user"] =
        serde_json::json!({"client-certificate": "absent.pem", "client-key": "absent.pem"});
    agent.configure(&early);
    daemon.terminate();
    let mut daemon = supervisor.start(configured(agent));
    supervisor.await_message("absent.pem");

    fs::write(&agent.kubeconfig, joined).unwrap();
    supervisor.await_message("STATUS=online");
    assert_eq!(json(&site, "status")["node"], site.name);
    site.local.get(&site.pods()).ok();
    daemon.assert_running();
}

#[test]
fn a_lost_or_torn_kubeconfig_does_not_cost_the_node_its_store() {
    let mut site = Site::stock();
    site.add_pod("web", serde_json::json!({}));
    site.local.get(&site.pods()).ok();
    site.agent.terminate();
    let (agent, supervisor) = (&site.agent, Supervisor::new());
    let joined = fs::read(&agent.kubeconfig).unwrap();
    let serves = || {
        let daemon = supervisor.start(configured(agent));
        supervisor.await_message("STATUS=offline; the node has no usable kubeconfig");
        assert_eq!(names(&site.local.get(&site.pods()).ok()), ["web"]);
        daemon
    };
    fs::write(&agent.kubeconfig, &joined[..joined.len() / 2]).unwrap();
    serves().terminate();
    fs::remove_file(&agent.kubeconfig).unwrap();
    let _daemon = serves();
    fs::write(&agent.kubeconfig, joined).unwrap();
    supervisor.await_message("STATUS=online");
}

#[test]
fn a_moved_server_is_followed_without_a_restart_by_hand() {
    let site = Site::stock();
    site.cut();
    let moved = format!("https://{}", site.cluster.address);
    site.agent.configure(&site.credential.kubeconfig(&moved));
    site.agent.await_link("up", PATIENCE);
    eventually("it serves", || site.local.answers(&site.pods()));
}
