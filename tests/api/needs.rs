//! What the node's pods need is kept without anybody asking, and only while they need it.

use serde_json::{Value, json};

use crate::harness::objects::{after, items, named, names, secret};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

fn mounting(secret: &str) -> Value {
    json!({"volumes": [{"name": "v", "secret": {"secretName": secret}}]})
}

#[test]
fn everything_that_a_pod_refers_to_is_fetched_unasked() {
    let mut site = Site::stock();
    let name = site.name.clone();
    let mut lists = Vec::new();
    for (resource, uses) in [
        (
            "configmaps",
            &["volume", "projected", "env", "env-from"][..],
        ),
        (
            "secrets",
            &["volume", "projected", "env", "env-from", "pull", "csi"],
        ),
    ] {
        for object in uses {
            site.create(resource, &named(object));
            lists.push(site.only(resource, object));
        }
    }
    let volume = json!({"metadata": {"name": name}, "spec": {
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/data"},
        "claimRef": {"namespace": name, "name": "claim"},
    }});
    site.admin.post("/api/v1/persistentvolumes", &volume).ok();
    let claim = json!({"metadata": {"name": "claim"}, "spec": {
        "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name,
    }});
    site.create("persistentvolumeclaims", &claim);
    let (classes, drivers) = (
        "/apis/node.k8s.io/v1/runtimeclasses",
        "/apis/storage.k8s.io/v1/csidrivers",
    );
    site.admin
        .post(
            classes,
            &json!({"metadata": {"name": name}, "handler": "runc"}),
        )
        .ok();
    site.admin
        .post(drivers, &json!({"metadata": {"name": name}, "spec": {}}))
        .ok();
    site.add_pod("web", json!({
        "runtimeClassName": name,
        "imagePullSecrets": [{"name": "pull"}],
        "initContainers": [{"name": "init", "image": "pause", "envFrom": [
            {"configMapRef": {"name": "env-from"}}, {"secretRef": {"name": "env-from"}},
        ]}],
        "containers": [{"name": "main", "image": "pause", "env": [
            {"name": "A", "valueFrom": {"configMapKeyRef": {"name": "env", "key": "k"}}},
            {"name": "B", "valueFrom": {"secretKeyRef": {"name": "env", "key": "k"}}},
        ]}],
        "volumes": [
            {"name": "a", "configMap": {"name": "volume"}},
            {"name": "b", "secret": {"secretName": "volume"}},
            {"name": "c", "projected": {"sources": [{"configMap": {"name": "projected"}}, {"secret": {"name": "projected"}}]}},
            {"name": "d", "csi": {"driver": name, "nodePublishSecretRef": {"name": "csi"}}},
            {"name": "e", "persistentVolumeClaim": {"claimName": "claim"}},
            {"name": "f", "configMap": {"name": "optional", "optional": true}},
        ],
    }));

    let gets = [
        site.path("persistentvolumeclaims/claim"),
        format!("/api/v1/persistentvolumes/{name}"),
        format!("{classes}/{name}"),
        format!("{drivers}/{name}"),
        site.only("configmaps", "optional"),
    ];
    site.await_stored(PATIENCE, |offline| {
        lists.iter().chain(&gets).all(|path| offline.answers(path))
    });
    site.reboot_offline();
    for path in &lists {
        assert_eq!(items(&site.local.get(path).ok()).len(), 1, "{path}");
    }
    assert!(items(&site.local.get(&gets[4]).ok()).is_empty());
}

#[test]
fn a_needed_secret_stays_current_after_kubelet_stops_watching_it() {
    let site = Site::stock();
    site.create("secrets", &secret("password", "old"));
    site.add_pod("web", mounting("password"));
    let path = site.only("secrets", "password");
    site.await_right(&path);
    drop(site.local.watch(&path, &after(&site.local.get(&path).ok())));

    let new = site
        .admin
        .put(
            &site.path("secrets/password"),
            &secret("password", "a new password"),
        )
        .ok();
    site.await_stored(PATIENCE, |offline| {
        offline
            .get(&path)
            .text()
            .contains(new["data"]["value"].as_str().unwrap())
    });
}

#[test]
fn what_kubelet_was_shown_survives_a_kill_at_that_moment() {
    let mut site = Site::stock();
    site.set("settings", "first");
    site.add_pod(
        "web",
        json!({"volumes": [{"name": "v", "configMap": {"name": "settings"}}]}),
    );
    let settings = site.only("configmaps", "settings");
    site.await_right(&settings);

    for round in ["a", "b", "c"] {
        let mut watch = site
            .local
            .watch(&site.pods(), &after(&site.local.get(&site.pods()).ok()));
        site.add_pod(round, json!({}));
        watch.expect("ADDED", round);
        site.reboot_offline();
        assert!(names(&site.local.get(&site.pods()).ok()).contains(&round));
        site.heal();

        let mut watch = site
            .local
            .watch(&settings, &after(&site.local.get(&settings).ok()));
        site.set("settings", round);
        watch.expect("MODIFIED", "settings");
        site.reboot_offline();
        assert_eq!(
            site.local.get(&settings).ok()["items"][0]["data"]["value"],
            round
        );
        site.heal();
    }
}

#[test]
fn a_secret_leaves_with_its_last_pod() {
    let mut site = Site::stock();
    site.create("secrets", &secret("password", "x"));
    site.add_pod("first", mounting("password"));
    site.add_pod("last", mounting("password"));
    let path = site.only("secrets", "password");
    site.await_stored(PATIENCE, |offline| offline.answers(&path));
    site.local.get(&path).ok();
    site.local.get(&site.path("secrets/password")).ok();

    site.remove_pod("first");
    site.local.get(&site.pods()).ok();
    site.restart_offline();
    assert_eq!(names(&site.local.get(&path).ok()), ["password"]);

    site.heal();
    site.remove_pod("last");
    eventually("the pod is gone", || {
        items(&site.local.get(&site.pods()).ok()).is_empty()
    });
    site.cut();
    eventually("the Secret is gone", || !site.local.answers(&path));
    site.restart_offline();
    site.local.get(&path).refused(503);
    site.local.get(&site.path("secrets/password")).refused(503);
}

#[test]
fn a_secret_leaves_with_a_pod_that_lived_only_a_moment() {
    let site = Site::privileged();
    site.create("secrets", &secret("password", "x"));
    let path = site.only("secrets", "password");
    site.local.get(&path).ok();
    site.local.get(&site.pods()).ok();

    site.add_pod("first", json!({}));
    site.add_pod("brief", mounting("password"));
    site.remove_pod("brief");
    assert_eq!(names(&site.local.get(&site.pods()).ok()), ["first"]);
    site.cut();
    eventually("the Secret is gone", || !site.local.answers(&path));
}

#[test]
fn a_token_leaves_with_its_pod() {
    let mut site = Site::stock();
    let pod = add_pod_with_tokens(&site, "web");
    let app = site.local.bearer(token_in(&request_token(&site, &pod, "")));
    app.get("/version").ok();
    let authority = site.only("configmaps", "kube-root-ca.crt");
    site.await_stored(PATIENCE, |offline| offline.answers(&authority));

    site.remove_pod("web");
    site.local.get(&site.pods()).ok();
    site.cut();
    eventually("the token is forgotten", || !app.answers("/version"));
    site.restart_offline();
    app.get("/version").refused(503);
}
