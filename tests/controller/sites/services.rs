//! What one node's readers see of another's pods.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{CLOUD, site};
use crate::harness::objects::{after, named};
use crate::harness::site_node::{SLICES, SiteNode, await_all_heard, ready_addresses};
use crate::harness::wait::{eventually, throughout, within};

const FOLLOWS: Duration = Duration::from_secs(2);
const DROPS: Duration = Duration::from_secs(10);

fn add_service(name: &str, app: &str, cluster_ip: &str) {
    let mut service = named(name);
    service["spec"] = json!({"selector": {"app": app}, "clusterIP": cluster_ip, "ports": [{"port": 80, "targetPort": "sql"}]});
    CLOUD
        .plane
        .admin
        .post("/api/v1/namespaces/default/services", &service)
        .ok();
}

/// It has no address yet.
fn add_pod(name: &str, app: &str, node: &str) {
    let container =
        json!({"name": "main", "image": "none", "ports": [{"name": "sql", "containerPort": 5432}]});
    let pod = json!({
        "metadata": {"name": name, "labels": {"app": app}},
        "spec": {"nodeName": node, "automountServiceAccountToken": false, "containers": [container]},
    });
    CLOUD
        .plane
        .admin
        .post("/api/v1/namespaces/default/pods", &pod)
        .ok();
}

#[track_caller]
fn await_endpoints(limit: Duration, node: &SiteNode, service: &str, expected: &[&str]) {
    within(limit, &format!("{service} has {expected:?}"), || {
        node.endpoints(service) == expected
    });
}

/// Until it has these endpoints from the cloud, and its roster has the pod.
#[track_caller]
fn await_known(node: &SiteNode, service: &str, expected: &[&str], pod: &str) {
    eventually("it has the cloud's endpoints", || {
        node.endpoints(service) == expected
    });
    eventually("its roster has the pod", || {
        node.holdfast(&["cache", "configmaps", "--output=json"])
            .contains(&format!("default/{pod}"))
    });
}

#[test]
fn offline_a_node_follows_its_peers_pods_and_drops_those_of_a_silent_one() {
    let [mut till, mut back] = site("shop");
    let far = CLOUD.plane.node("shop-far");
    far.pod_with("db-far", &json!({"metadata": {"labels": {"app": "db"}}}));
    for (name, cluster_ip) in [("db", ""), ("db-names", "None")] {
        let spec =
            json!({"selector": {"app": "db"}, "clusterIP": cluster_ip, "ports": [{"port": 5432}]});
        let service = json!({"metadata": {"name": name}, "spec": spec});
        CLOUD
            .plane
            .admin
            .post("/api/v1/namespaces/default/services", &service)
            .ok();
    }
    add_service("late", "late", "");
    add_pod("db", "db", "shop-1");
    add_pod("late", "late", "shop-1");
    back.report("db", "10.0.1.5", true);
    eventually("the cloud has both endpoints", || {
        till.endpoints("db").len() == 2
    });
    let far = till.endpoints("db").pop().unwrap();
    await_known(&till, "db-names", &["10.0.1.5", &far], "late");

    for node in [&mut till, &mut back] {
        node.cut();
        assert!(node.agent.terminate().success());
    }
    till.agent.start();
    await_endpoints(DROPS, &till, "db", &[&far]);
    back.agent.start();
    back.report("db", "10.0.1.9", true);
    await_endpoints(FOLLOWS, &till, "db", &["10.0.1.9"]);
    assert_eq!(till.endpoints("db-names"), ["10.0.1.9", &far]);

    let proxy = till.agent.client().with("user-agent", "kube-proxy");
    let query = format!("{SLICES}?labelSelector=kubernetes.io/service-name%3Dlate");
    let mut watch = proxy.watch(&query, &after(&proxy.get(&query).ok()));
    let mut shown = |limit: Duration, expected: &[&str]| -> Value {
        let start = Instant::now();
        let slice = std::iter::repeat_with(|| watch.change()["object"].take())
            .find(|it| ready_addresses(it) == expected);
        assert!(
            start.elapsed() < limit,
            "{expected:?} took {:?}",
            start.elapsed()
        );
        slice.unwrap()
    };
    back.report("late", "10.0.1.10", true);
    let slice = shown(FOLLOWS, &["10.0.1.10"]);
    assert_eq!(
        (
            &slice["ports"][0]["port"],
            &slice["endpoints"][0]["nodeName"]
        ),
        (&json!(5432), &json!("shop-1"))
    );
    back.report("late", "10.0.1.10", false);
    shown(FOLLOWS, &[]);
    back.report("late", "10.0.1.11", true);
    shown(FOLLOWS, &["10.0.1.11"]);
    back.switch_off();
    shown(DROPS, &[]);
    assert_eq!(
        [till.endpoints("db"), till.endpoints("db-names")],
        [[far.clone()], [far]]
    );
}

#[test]
fn a_node_with_the_cloud_and_one_without_follow_each_other() {
    let [online, mut offline] = site("half");
    for (node, name, address) in [(&online, "up", "10.0.2.1"), (&offline, "down", "10.0.3.1")] {
        add_service(name, name, "");
        add_pod(name, name, &node.node.name);
        node.report(name, address, true);
    }
    await_known(&online, "down", &["10.0.3.1"], "down");
    await_known(&offline, "up", &["10.0.2.1"], "up");
    offline.cut();

    offline.report("down", "10.0.3.2", true);
    await_endpoints(FOLLOWS, &online, "down", &["10.0.3.2"]);
    online.report("up", "10.0.2.2", true);
    await_endpoints(FOLLOWS, &offline, "up", &["10.0.2.2"]);
    add_service("down-too", "down", "");
    eventually("a new Service is corrected too", || {
        online.endpoints("down-too") == ["10.0.3.2"]
    });
    CLOUD
        .plane
        .admin
        .delete("/api/v1/namespaces/default/pods/up?gracePeriodSeconds=0")
        .ok();
    await_endpoints(FOLLOWS, &offline, "up", &[]);

    offline.agent.kill();
    await_endpoints(DROPS, &online, "down", &[]);
    offline.agent.start();
    await_endpoints(FOLLOWS, &online, "down", &["10.0.3.2"]);

    offline.heal();
    offline.report("down", "10.0.3.2", true);
    let query = format!("{SLICES}?labelSelector=kubernetes.io/service-name%3Ddown");
    eventually("it is the cloud's slice again", || {
        online.agent.client().get(&query).ok()["items"]
            == CLOUD.plane.admin.get(&query).ok()["items"]
    });
}

#[test]
fn online_a_peer_that_only_the_lan_has_lost_stays_in_its_services_until_the_cloud_finds_it_dead() {
    let [one, mut other] = site("wall");
    add_service("walled", "walled", "");
    add_pod("walled", "walled", "wall-1");
    other.report("walled", "10.0.4.1", true);
    await_known(&one, "walled", &["10.0.4.1"], "walled");
    await_all_heard(&[&one, &other]);

    other.agent.kill();
    one.await_peers(&[("wall-1", false)]);
    throughout(FOLLOWS, "it stays", || {
        one.endpoints("walled") == ["10.0.4.1"]
    });
    other.switch_off();
    eventually("it is dropped", || one.endpoints("walled").is_empty());
    let pod = CLOUD
        .plane
        .admin
        .get("/api/v1/namespaces/default/pods/walled")
        .ok();
    assert!(pod["metadata"]["deletionTimestamp"].is_null());
}
