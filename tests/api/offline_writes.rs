//! No 200 for a write that did nothing, and that nobody will repeat.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::http::{Client, JSON, PROTOBUF};
use crate::harness::objects::{condition, lease};
use crate::harness::site::{LEASES, Site};
use crate::harness::wait::eventually;
use crate::operator::await_condition;

const STRATEGIC: &str = "application/strategic-merge-patch+json";

fn kubelet(site: &Site) -> Client {
    site.local.with("user-agent", "kubelet/v1.34.3")
}

/// With the pod `web` at 10.0.0.5, and the path of its status.
fn site_with_pod() -> (Site, String) {
    let site = Site::stock();
    site.add_pod("web", json!({}));
    let path = site.path("pods/web/status");
    site.admin.patch(&path, &moved_to("10.0.0.5")).ok();
    await_condition(&site, "False", "autonomy disabled");
    site.local.get(&site.pods()).ok();
    site.local.get(&site.node()).ok();
    (site, path)
}

fn moved_to(address: &str) -> Value {
    json!({"status": {"podIP": address, "podIPs": [{"ip": address}, {"$patch": "replace"}]}})
}

#[test]
fn another_clients_status_patch_is_refused_and_undoes_nothing_of_kubelets() {
    let (site, path) = site_with_pod();
    site.cut();
    kubelet(&site).patch(&path, &moved_to("10.0.0.9")).ok();

    let gate = json!({"status": {"conditions": [{"type": "Gate", "status": "True"}]}});
    site.local.patch(&path, &gate).refused(503);
    let node = format!("{}/status", site.node());
    site.local.patch(&node, &gate).refused(503);
    let pod = site.local.get(&site.path("pods/web")).ok();
    assert_eq!(pod["status"]["podIP"], "10.0.0.9");
    assert_eq!(*condition(&pod, "Gate"), Value::Null);
}

#[test]
fn kubelets_status_patch_is_applied_as_the_server_would_or_refused() {
    let (site, path) = site_with_pod();
    let (kubelet, node) = (kubelet(&site), format!("{}/status", site.node()));
    site.cut();

    let status = json!({"phase": "Running"});
    let with = |metadata: Value| json!({"metadata": metadata, "status": status});
    let replace = json!([{"op": "replace", "path": "/status/phase", "value": "Running"}]);
    for path in [&path, &node] {
        let before = site.local.get(path.trim_end_matches("/status")).ok();
        for (method, kind, body) in [
            ("PATCH", "application/json-patch+json", replace.clone()),
            ("PATCH", "application/apply-patch+yaml", with(json!({}))),
            ("PATCH", STRATEGIC, with(json!({"uid": "another"}))),
            ("PATCH", STRATEGIC, with(json!({"resourceVersion": "1"}))),
            // As a CSI driver registers, which kubelet does not repeat.
            ("PATCH", STRATEGIC, with(json!({"annotations": {"a": "b"}}))),
            ("PATCH", STRATEGIC, json!({"status": "Running"})),
            ("PATCH", STRATEGIC, json!("nonsense")),
            ("PUT", JSON, with(json!({"resourceVersion": "1"}))),
        ] {
            let reply = kubelet.send(method, path, kind, body.to_string().as_bytes());
            assert_eq!(reply.status, 503, "{method} {path} {kind} {body}");
        }
        assert_eq!(
            site.local.get(path.trim_end_matches("/status")).ok(),
            before
        );
    }
    // A driver that registers again after a reboot has nothing to add.
    kubelet.patch(&node, &json!({})).ok();

    let mut patch = moved_to("10.0.0.9");
    patch["metadata"] = json!({"uid": site.admin.get(&path).ok()["metadata"]["uid"]});
    kubelet.patch(&path, &patch).ok();
    assert_eq!(
        site.local.get(&site.path("pods/web")).ok()["status"],
        site.admin.patch(&path, &patch).ok()["status"]
    );
}

#[test]
fn a_lease_is_the_nodes_own_by_its_name_and_not_by_its_holder() {
    let site = Site::stock();
    let own = site.add_lease();
    let other = format!("{}-other", site.name);
    site.admin.post(LEASES, &lease(&other, &site.name)).ok();
    let other = format!("{LEASES}/{other}");
    site.cut();

    let kubelet = kubelet(&site);
    for form in [JSON, PROTOBUF] {
        let encoded = |path: &str| site.admin.with("accept", form).get(path).body;
        for (method, path) in [("POST", LEASES), ("PUT", &own), ("PUT", &other)] {
            kubelet
                .send(method, path, form, &encoded(&other))
                .refused(503);
        }
        kubelet
            .send("POST", LEASES, form, &encoded(&own))
            .expect(201);
        kubelet.send("PUT", &own, form, &encoded(&own)).expect(200);
    }
}

#[test]
fn kubelet_is_not_told_200_for_a_write_that_a_live_server_is_slow_to_refuse() {
    let (site, path) = site_with_pod();
    let own = site.add_lease();
    let label = json!({"metadata": {"labels": {"slow": site.name}}});
    for object in [&site.path("pods/web"), &site.node(), &own] {
        site.admin.patch(object, &label).ok();
    }
    // It takes connections, and never answers.
    let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
    let rule = json!({"operations": ["UPDATE"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["pods/status", "nodes/status", "leases"]});
    let hook = json!({"metadata": {"name": site.name}, "webhooks": [{
            "name": "slow.holdfast.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": format!("https://{}", webhook.local_addr().unwrap())},
            "rules": [rule], "objectSelector": {"matchLabels": {"slow": site.name}}, "timeoutSeconds": 10,
    }]});
    let hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    site.admin.post(hooks, &hook).ok();
    webhook.set_nonblocking(true).unwrap();
    eventually("the webhook is called", || {
        let probe = site.admin.with("content-type", STRATEGIC);
        let probe = probe.timeout(std::time::Duration::from_millis(200));
        let _ = probe.try_send("PATCH", &format!("{path}?dryRun=All"), b"{}");
        webhook.accept().is_ok()
    });

    let (kubelet, renewal) = (kubelet(&site), site.admin.get(&own).ok());
    let status = json!({"status": {"phase": "Running"}});
    let codes = std::thread::scope(|scope| {
        [
            scope.spawn(|| kubelet.patch(&path, &status)),
            scope.spawn(|| kubelet.patch(&format!("{}/status", site.node()), &status)),
            scope.spawn(|| kubelet.put(&own, &renewal)),
        ]
        .map(|write| write.join().unwrap().status)
    });
    site.admin.delete(&format!("{hooks}/{}", site.name)).ok();
    assert!(codes.iter().all(|code| *code >= 500), "{codes:?}");
}
