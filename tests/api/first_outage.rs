//! What `holdfast check` says of pods that an offline reboot would surprise.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::objects::{config_map, now};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::named_by;
use crate::services::{SLICES, addresses, prepare, reader};

fn add_pod(site: &Site, name: &str, account: &str, started: &str) {
    let mount = json!({"name": "t", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
    let spec = json!({
        "serviceAccountName": account, "volumes": [{"name": "t", "emptyDir": {}}],
        "containers": [{"name": "main", "image": "pause:1", "volumeMounts": [mount]}],
    });
    site.add_pod(name, spec);
    start(site, name, started);
}

fn start(site: &Site, pod: &str, at: &str) {
    let state = json!({"running": {"startedAt": at}});
    let container = json!({"name": "main", "image": "pause:1", "imageID": "", "ready": true, "restartCount": 0, "state": state});
    let status = json!({"status": {"containerStatuses": [container]}});
    site.admin
        .patch(&site.path(&format!("pods/{pod}/status")), &status)
        .ok();
}

#[test]
fn containers_from_before_the_agent_are_named_and_not_redirected_until_the_last_has_gone() {
    let site = prepare(Cluster::start(&[]));
    let proxy = reader(&site, "kube-proxy");
    add_pod(&site, "proxy", "kube-proxy", "2020-01-01T00:00:00Z");
    add_pod(&site, "plain", "default", "2020-01-01T00:00:00Z");
    let slice = json!({
        "metadata": {"name": "kubernetes"}, "addressType": "IPv4",
        "endpoints": [{"addresses": ["192.0.2.1"]}], "ports": [{"name": "https", "port": 6443}],
    });
    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    site.admin.post(slices, &slice).ok();
    let mut site = site.started();
    site.local
        .with("user-agent", "kubelet")
        .get(&site.pods())
        .ok();
    eventually("they are named", || {
        named_by(&site, "obstacles", "bypass") == Some(vec!["proxy".into()])
    });
    assert_eq!(named_by(&site, "warnings", "bypass").unwrap(), ["plain"]);

    // A call counts once the pod listener is known, and is stored in the background.
    let kubelet = site.local.with("user-agent", "kubelet");
    kubelet.get(&site.pods()).ok();
    assert!(site.agent.terminate().success());
    site.agent.start();
    let mut watch = proxy.watch(SLICES, "");
    assert_eq!(
        addresses(&watch.expect("ADDED", "kubernetes")),
        ["192.0.2.1"]
    );
    start(&site, "proxy", &now());
    eventually("one is left", || {
        named_by(&site, "obstacles", "bypass").is_none()
    });
    assert_eq!(
        addresses(&proxy.get(SLICES).ok()["items"][0]),
        ["192.0.2.1"]
    );
    start(&site, "plain", &now());
    let forwarded = watch.expect("MODIFIED", "kubernetes");
    assert_eq!(addresses(&forwarded), ["127.0.0.1"]);
    assert_ne!(forwarded["ports"][0]["port"], 6443);
    assert_eq!(named_by(&site, "warnings", "bypass"), None);
}

#[test]
fn a_pod_that_writes_as_it_starts_is_named_and_one_that_writes_later_is_not() {
    let mut site = Site::stock();
    for name in ["early", "late"] {
        site.grant(&site.add_account(name));
    }
    add_pod(&site, "late", "late", "2020-01-01T00:00:00Z");
    add_pod(&site, "early", "early", &now());
    for name in ["late", "early"] {
        let client = site.local.bearer(&site.token(name));
        client
            .post(&site.path("configmaps"), &config_map(name, ""))
            .ok();
    }
    eventually("it is named", || {
        named_by(&site, "warnings", "writes").is_some()
    });
    site.restart_offline();
    assert_eq!(named_by(&site, "warnings", "writes").unwrap(), ["early"]);
}

#[test]
fn cluster_dns_is_missed_until_one_of_its_pods_is_on_the_node() {
    let site = Site::prepare(Cluster::start(&[])).started();
    let create = |resource: &str, object: Value| {
        let path = format!("/api/v1/namespaces/kube-system/{resource}");
        site.admin.post(&path, &object).ok();
    };
    let labels = json!({"k8s-app": "kube-dns"});
    assert_eq!(named_by(&site, "obstacles", "dns"), None);
    let spec = json!({"selector": labels, "ports": [{"port": 53}]});
    create(
        "services",
        json!({"metadata": {"name": "kube-dns"}, "spec": spec}),
    );
    site.add_pod("web", json!({}));
    eventually("it is an obstacle", || {
        named_by(&site, "obstacles", "dns").is_some()
    });
    create("serviceaccounts", json!({"metadata": {"name": "default"}}));
    let spec =
        json!({"nodeName": site.name, "containers": [{"name": "dns", "image": "coredns:1"}]});
    create(
        "pods",
        json!({"metadata": {"name": "dns", "labels": labels}, "spec": spec}),
    );
    eventually("it is content", || {
        named_by(&site, "obstacles", "dns").is_none()
    });
}
