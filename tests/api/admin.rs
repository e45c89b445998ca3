//! The admin listener: yurthub's routes, with its replies.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::{JSON, Reply};
use crate::harness::objects::{condition, name, named, names};
use crate::harness::scratch;
use crate::harness::site::Site;
use crate::harness::wait::eventually;

fn order(site: &Site, pod: &str, action: &str) -> Reply {
    let path = format!(
        "/openyurt.io/v1/namespaces/{}/pods/{pod}/{action}",
        site.name
    );
    site.agent.health().send("POST", &path, JSON, &[])
}

fn pod(site: &Site, name: &str) -> Value {
    site.admin.get(&site.path(&format!("pods/{name}"))).ok()
}

fn set_conditions(site: &Site, pod: &str, conditions: &[Value]) {
    let path = site.path(&format!("pods/{pod}/status"));
    let patch = json!({"status": {"conditions": conditions}});
    site.admin.patch(&path, &patch).ok();
}

fn at_revision(kind: &str, hash: &str) -> Value {
    json!({"type": kind, "status": "True", "message": format!("controllerrevision: {hash}")})
}

/// As yurt-manager leaves a pod whose owner has a new revision.
fn add_outdated(site: &Site, name: &str, node: &str, owner: Option<&str>) {
    site.add_pod(name, json!({"nodeName": node}));
    let owners =
        owner.map(|kind| json!([{"apiVersion": "v1", "kind": kind, "name": node, "uid": "1"}]));
    let patch = json!({"metadata": {"ownerReferences": owners}});
    let path = site.path(&format!("pods/{name}"));
    site.admin.patch(&path, &patch).ok();
    set_conditions(site, name, &[at_revision("PodNeedUpgrade", "v2")]);
}

#[test]
fn pods_are_listed_online_and_offline_but_never_guessed() {
    let mut site = Site::prepare(Cluster::shared());
    site.add_pod("ours", json!({}));
    site.add_pod("theirs", json!({"nodeName": "elsewhere"}));
    site.reboot_offline();
    let admin = site.agent.health();
    assert_eq!(admin.get("/pods").expect(500).text(), "Get pod list failed");

    let check = || {
        let reply = admin.get("/pods");
        assert_eq!(reply.headers["content-type"], JSON);
        let list = reply.ok();
        assert!(list["kind"] == "PodList" && list["apiVersion"] == "v1");
        assert_eq!(names(&list), ["ours"]);
    };
    site.heal();
    check();
    site.reboot_offline();
    check();

    site.agent.flag("--working-mode", "cloud");
    site.link.heal();
    site = site.started();
    check();
    site.cut();
    admin.get("/pods").expect(500);
}

#[test]
fn wrong_methods_and_paths_are_told_apart() {
    let site = Site::stock();
    let pods = "/openyurt.io/v1/namespaces/a/pods";
    for (method, path, code) in [
        ("POST", "/v1/healthz", 405),
        ("PUT", "/v1/readyz", 405),
        ("DELETE", "/pods", 405),
        ("GET", &format!("{pods}/b/upgrade"), 405),
        ("PUT", &format!("{pods}/b/imagepull"), 405),
        ("POST", "/metrics", 200),
        ("GET", "/", 404),
        ("POST", &format!("{pods}/b/eviction"), 404),
        ("POST", &format!("{pods}/../upgrade"), 404),
        ("POST", &format!("{pods}/..%2Fb/upgrade"), 404),
        ("POST", &format!("{pods}//upgrade"), 404),
    ] {
        site.agent
            .health()
            .send(method, path, JSON, &[])
            .expect(code);
    }
    let profile = site.agent.health().get("/debug/pprof/heap").expect(404);
    assert!(profile.text().contains("no Go profiles"));
}

#[test]
fn a_daemon_pod_is_deleted_once_its_image_is_there() {
    let site = Site::stock();
    let key = format!("{}/agent", site.name);
    add_outdated(&site, "agent", &site.name, Some("DaemonSet"));
    assert_eq!(
        order(&site, "agent", "imagepull").expect(200).text(),
        format!("Image pre-pull requested for pod {key}")
    );
    let asked = pod(&site, "agent");
    let image = condition(&asked, "PodImageReady");
    assert!(image["status"] == "False" && image["message"] == "controllerrevision: v2");
    assert_eq!(condition(&asked, "PodNeedUpgrade")["status"], "True");
    assert!(
        asked["metadata"]["managedFields"]
            .to_string()
            .contains("yurthub-ota")
    );

    let pulled = |hash| {
        let conditions = [
            at_revision("PodNeedUpgrade", "v2"),
            at_revision("PodImageReady", hash),
        ];
        set_conditions(&site, "agent", &conditions);
    };
    let refusal = || order(&site, "agent", "upgrade").expect(403).text();
    assert!(refusal().contains("image is not ready"));
    pulled("v1");
    assert!(refusal().contains("image is not ready"));
    pulled("v2");
    site.cut();
    for action in ["upgrade", "imagepull"] {
        order(&site, "agent", action).expect(503);
    }
    assert!(pod(&site, "agent")["metadata"]["deletionTimestamp"].is_null());

    site.heal();
    let done = order(&site, "agent", "upgrade").expect(200);
    assert_eq!(done.text(), format!("Start updating pod {key}"));
    assert_eq!(done.headers["content-type"], JSON);
    assert!(pod(&site, "agent")["metadata"]["deletionTimestamp"].is_string());
    assert!(refusal().contains("is deleting"));
}

#[test]
fn no_other_pod_is_touched() {
    let site = Site::privileged();
    site.add_pod("current", json!({}));
    add_outdated(&site, "foreign", "elsewhere", Some("DaemonSet"));
    add_outdated(&site, "orphan", &site.name, None);
    add_outdated(&site, "replica", &site.name, Some("ReplicaSet"));
    add_outdated(&site, "misnamed", &site.name, Some("Node"));
    let before = site.admin.get(&site.path("pods")).ok();
    for (pod, action, code, words) in [
        (
            "absent",
            "upgrade",
            500,
            r#"Get pod failed, pods "absent" not found"#,
        ),
        ("absent", "imagepull", 500, "Get pod failed"),
        ("current", "upgrade", 403, "update status is False"),
        ("current", "imagepull", 403, "update status is False"),
        ("foreign", "upgrade", 403, "is running on elsewhere"),
        ("foreign", "imagepull", 403, "is running on elsewhere"),
        ("orphan", "upgrade", 400, "Pod has no owner references"),
        (
            "replica",
            "upgrade",
            400,
            "Not support ota upgrade pod type ReplicaSet",
        ),
        ("misnamed", "upgrade", 500, "Static pod pre-check failed"),
    ] {
        let reply = order(&site, pod, action).expect(code);
        assert!(reply.text().contains(words), "{}", reply.text());
        assert!(reply.headers["content-type"].starts_with("text/plain"));
    }
    assert_eq!(
        site.admin.get(&site.path("pods")).ok()["items"],
        before["items"]
    );
}

fn contents(directory: &Path) -> Vec<String> {
    let describe = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry.unwrap();
        let content = fs::read_to_string(entry.path()).unwrap();
        format!("{}: {content}", entry.file_name().display())
    };
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(describe).collect();
    files.sort();
    files
}

#[test]
fn a_static_pods_manifest_is_replaced_and_kubelet_finds_no_second_one() {
    let manifests = scratch::directory();
    fs::write(manifests.join("web.yaml"), "old").unwrap();
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    site.agent
        .flag("--pod-manifest-path", manifests.to_str().unwrap());
    site = site.started();
    let mirror = format!("web-{}", site.name);
    add_outdated(&site, &mirror, &site.name, Some("Node"));
    let upgrade = || order(&site, &mirror, "upgrade");
    assert_eq!(
        upgrade().expect(403).text(),
        "Configmap for static pod does not exist"
    );

    let mut set = site.create("configmaps", &named("yurt-static-set-web"));
    let path = site.path(&format!("configmaps/{}", name(&set)));
    let mut publish = |data: Value| {
        set["data"] = data;
        set = site.admin.put(&path, &set).ok();
    };
    for unusable in [
        json!({}),
        json!({"web": ""}),
        json!({"other": "new"}),
        json!({"web": "new", "x": "new"}),
    ] {
        publish(unusable);
        assert_eq!(upgrade().expect(500).text(), "Apply update failed");
        assert_eq!(contents(&manifests), ["web.yaml: old"]);
    }
    eventually("the cause is logged", || {
        site.agent.log().contains("cannot replace other.yaml")
    });

    publish(json!({"web": "new"}));
    let reader = fs::File::open(manifests.join("web.yaml")).unwrap();
    for _ in 0..2 {
        upgrade().expect(200);
        assert_eq!(contents(&manifests), [".web.bak: old", "web.yaml: new"]);
    }
    // The old file was not written to, so no reader can have met half of the new one.
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
    assert!(pod(&site, &mirror)["metadata"]["deletionTimestamp"].is_null());
}
