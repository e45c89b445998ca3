//! Who is a peer, and how peers find each other.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use super::{CLOUD, site};
use crate::harness::agent::BINARY;
use crate::harness::objects::names;
use crate::harness::site_node::{SITE, SiteNode, await_all_heard};
use crate::harness::wait::{PATIENCE, eventually};

const KEY: &str = "holdfast/site-key";

fn listens(node: &SiteNode) -> bool {
    TcpStream::connect(node.address).is_ok()
}

fn warnings(node: &SiteNode) -> Vec<String> {
    let check: Value = serde_json::from_str(&node.holdfast(&["check", "--output=json"])).unwrap();
    let all = check["warnings"].as_array().unwrap().iter();
    all.filter(|it| it["kind"] == "site")
        .map(|it| it["problem"].to_string())
        .collect()
}

#[test]
fn a_node_listens_and_publishes_a_key_only_while_it_has_the_label() {
    let mut node = SiteNode::prepare(&CLOUD.plane.cluster, "labelled");
    node.agent.start();
    let annotations = || node.node.get()["metadata"]["annotations"].to_string();
    let has_roster = || {
        let all = CLOUD
            .plane
            .admin
            .get("/api/v1/namespaces/kube-node-lease/configmaps")
            .ok();
        names(&all)
            .iter()
            .any(|name| name.starts_with("holdfast-site-odd-name-"))
    };
    eventually("the agent has read its Node", || {
        annotations().contains("holdfast/version")
    });
    assert!(
        !listens(&node)
            && !annotations().contains("holdfast/site")
            && node.status()["site"].is_null()
    );

    node.node.label(SITE, Some("Odd_Name"));
    eventually("it listens", || listens(&node));
    assert!(has_roster() && annotations().contains(KEY) && warnings(&node).is_empty());

    node.node.label(SITE, None);
    eventually("all is taken back", || {
        !listens(&node) && !has_roster() && !annotations().contains("holdfast/site")
    });
    assert!(node.status()["site"].is_null());
}

#[test]
fn a_node_that_leaves_or_is_deleted_is_shut_out_though_it_does_not_know() {
    let [stays, leaves, deleted] = site("shut");
    leaves.cut();
    deleted.cut();
    leaves.node.label(SITE, Some("elsewhere"));
    CLOUD.plane.admin.delete(&deleted.node.path).ok();
    stays.await_peers(&[]);
    leaves.await_peers(&[("shut-0", false), ("shut-2", true)]);
    deleted.await_peers(&[("shut-0", false), ("shut-1", true)]);
}

#[test]
fn peers_meet_after_a_power_cut_with_wrong_clocks_and_new_addresses() {
    let mut site = site::<3>("moved");
    // The roster has two of them at an address where nothing listens, as after DHCP has moved them.
    for node in &site[1..] {
        node.advertise("127.0.0.9");
    }
    let knows = |node: &SiteNode| {
        let path = "/api/v1/namespaces/kube-node-lease/configmaps";
        let all = CLOUD.plane.admin.get(path).ok();
        let name = names(&all)
            .into_iter()
            .find(|name| name.contains("-moved-"))
            .unwrap();
        let roster = node.agent.client().get(&format!(
            "{path}?fieldSelector=metadata.name%3D{name}&resourceVersion=0"
        ));
        roster.text().matches("127.0.0.9").count() == 2
    };
    eventually("each has that roster", || site.iter().all(knows));
    for node in &mut site {
        node.switch_off();
        node.link.reset();
    }
    for (node, time) in site
        .iter_mut()
        .rev()
        .zip(["@1970-01-02 00:00:00", "+31d", "+0"])
    {
        node.agent.program = vec![BINARY.into()];
        node.agent.fake_clock().set(time);
        node.agent.start();
    }
    await_all_heard(&site.each_ref());
}

#[test]
fn check_warns_of_a_peer_out_of_reach_while_there_is_a_cloud_and_status_shows_it() {
    let [one, mut other] = site("warned");
    assert_eq!(warnings(&one), [""; 0]);
    let heard = format!("warned-1 at {} is heard, and has the cloud", other.address);
    eventually("status shows it", || {
        one.holdfast(&["status"]).contains(&heard)
    });

    other.agent.kill();
    one.await_peers(&[("warned-1", false)]);
    let [warning] = &warnings(&one)[..] else {
        panic!("{:?}", warnings(&one))
    };
    assert!(
        warning.contains(&format!(
            "warned-1 cannot be reached at {} (Connection refused",
            other.address
        )),
        "{warning}"
    );
    one.cut();
    assert_eq!(warnings(&one), [""; 0]);
    assert!(
        one.holdfast(&["status"])
            .contains("warned, 0 of 1 peers heard")
    );
}

#[test]
fn strangers_get_nothing_and_do_not_keep_peers_apart() {
    let [one, mut other] = site("strangers");
    other.advertise("127.0.0.9");
    let _idle = Vec::from_iter((0..40).map(|_| TcpStream::connect(one.address).unwrap()));
    let mut plain = TcpStream::connect(one.address).unwrap();
    plain.set_read_timeout(Some(PATIENCE)).unwrap();
    plain.write_all(b"\0\0\0\x02{}").unwrap();
    other.agent.start();
    let mut answer = Vec::new();
    plain.read_to_end(&mut answer).unwrap();
    assert!(answer.len() <= 7, "more than a TLS alert: {answer:?}");
    await_all_heard(&[&one, &other]);
}

#[test]
fn a_node_that_publishes_anothers_key_is_not_taken_for_it() {
    let [one, other] = site("posed");
    let poser = SiteNode::prepare(&CLOUD.plane.cluster, "posed");
    let mut annotations = other.node.get()["metadata"]["annotations"].take();
    annotations
        .as_object_mut()
        .unwrap()
        .retain(|key, _| [KEY, "holdfast/site-port"].contains(&&**key));
    let patch = json!({"metadata": {"annotations": annotations}});
    poser.node.kubelet().patch(&poser.node.path, &patch).ok();
    poser.node.label(SITE, Some("posed"));
    one.await_peers(&[("posed", false), ("posed-1", true)]);
}

#[test]
fn only_an_administrator_sets_the_label_and_only_the_node_its_key() {
    let (admin, node) = (&CLOUD.plane.admin, CLOUD.plane.node("guarded"));
    let (whole, status) = (&node.path, &format!("{}/status", node.path));
    let label = json!({"metadata": {"labels": {SITE: "guarded"}}});
    let annotation = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
    let (key, no_key) = (annotation(KEY, "a".into()), annotation(KEY, Value::Null));
    let testimony = annotation("holdfast/site-peers", "{}".into());
    let end = annotation("holdfast/early-end", "2030-01-01T00:00:00Z".into());
    let dry = format!("{status}?dryRun=All");
    eventually("the policy is in force", || {
        admin.patch(&dry, &label).status == 403
    });
    // The administrator stands for a network plugin too, which may patch only the status.
    for (client, path, patch, code) in [
        (&node.kubelet(), whole, &label, 403),
        (&node.kubelet(), status, &label, 403),
        (admin, status, &label, 403),
        (admin, status, &key, 403),
        (admin, whole, &key, 403),
        (admin, status, &testimony, 403),
        (admin, status, &end, 403),
        (&node.kubelet(), whole, &end, 403),
        (&node.kubelet(), status, &key, 200),
        (admin, status, &no_key, 403),
        (admin, whole, &no_key, 200),
        (admin, whole, &label, 200),
    ] {
        assert_eq!(client.patch(path, patch).status, code, "{path} {patch}");
    }
    let roster = json!({"metadata": {"name": "holdfast-site-forged"}});
    node.kubelet()
        .post("/api/v1/namespaces/kube-node-lease/configmaps", &roster)
        .expect(403);
}

#[test]
fn a_node_whose_port_is_taken_says_so_and_still_dials() {
    let [one] = site("taken");
    let mut other = SiteNode::prepare(&CLOUD.plane.cluster, "taken-1");
    let holder = TcpListener::bind(other.address).unwrap();
    other.node.label(SITE, Some("taken"));
    other.agent.start();
    await_all_heard(&[&one, &other]);
    assert!(
        warnings(&other)
            .concat()
            .contains("cannot listen for peers")
    );
    drop(holder);
    eventually("it listens", || {
        listens(&other) && warnings(&other).is_empty()
    });
}
