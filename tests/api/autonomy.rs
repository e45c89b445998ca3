//! The autonomy manager, as the cloud sees it.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::objects::{items, secret, version};
use crate::harness::process::output;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator::*;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

const ENABLED: &str = "autonomy enabled successfully";
const DISABLED: &str = "autonomy disabled";
const FAILED: &str = "cache failed";

fn events(site: &Site) -> Vec<String> {
    let path = format!(
        "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{}",
        site.name
    );
    let mut events: Vec<_> = items(&site.admin.get(&path).ok()).to_vec();
    events.sort_by_key(version);
    events
        .iter()
        .map(|event| format!("{} {}", event["type"], event["reason"]).replace('"', ""))
        .collect()
}

fn annotation(site: &Site, key: &str) -> Value {
    site.admin.get(&site.node()).ok()["metadata"]["annotations"][key].clone()
}

#[test]
fn the_condition_follows_all_three_annotations_and_leaves_kubelets_alone() {
    let site = Site::stock();
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    await_condition(&site, "False", DISABLED);
    // This replaces the list, so the agent must put its own back.
    site.admin
        .patch(&format!("{}/status", site.node()), &ready)
        .ok();
    await_condition(&site, "False", DISABLED);

    for (key, value) in [
        (DURATION, "30s"),
        (DURATION, "0"),
        ("node.beta.openyurt.io/autonomy", "true"),
        ("apps.openyurt.io/binding", "true"),
    ] {
        annotate(&site, key, Some(value));
        await_condition(&site, "True", ENABLED);
        annotate(&site, key, None);
        await_condition(&site, "False", DISABLED);
    }
    annotate(&site, DURATION, Some("1h"));
    await_condition(&site, "True", ENABLED);
    site.admin
        .patch(
            &site.node(),
            &json!({"metadata": {"labels": {"openyurt.io/is-edge-worker": "false"}}}),
        )
        .ok();
    await_condition(&site, "False", DISABLED);

    let conditions = site.admin.get(&site.node()).ok()["status"]["conditions"].clone();
    assert!(
        conditions
            .as_array()
            .unwrap()
            .iter()
            .any(|condition| condition["type"] == "Ready")
    );
    assert_eq!(events(&site), [""; 0]);
}

#[test]
fn a_missing_secret_turns_the_condition_bad_once_and_its_return_turns_it_back() {
    let mut site = Site::stock();
    let kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("1h"));
    site.create("secrets", &secret("password", "x"));
    let volumes = json!([
        {"name": "a", "secret": {"secretName": "password"}},
        {"name": "b", "secret": {"secretName": "extra", "optional": true}},
    ]);
    site.add_pod(
        "web",
        json!({"volumes": volumes, "containers": [{"name": "main", "image": "pause:1"}]}),
    );
    site.local.get(&site.pods()).ok();
    await_check_passes(&site);
    await_condition(&site, "True", ENABLED);

    site.admin.delete(&site.path("secrets/password")).ok();
    let deleted = Instant::now();
    let bad = await_condition(&site, "Unknown", FAILED);
    assert!((Duration::from_secs(19)..Duration::from_secs(60)).contains(&deleted.elapsed()));
    let name = &site.name;
    assert_eq!(
        bad["message"],
        format!("pod {name}/web: Secret {name}/password does not exist in the cluster")
    );
    assert_eq!(annotation(&site, "holdfast/check"), "fail");

    // A restart must not pass for a recovery, nor cause a write.
    drop(kubelet);
    eventually("the event is sent", || !events(&site).is_empty());
    let before = version(&site.admin.get(&site.node()).ok());
    site.agent.start();
    let _kubelet = watch_pods(&site);
    assert_eq!(run(&site, "check").status.code(), Some(1));
    assert_eq!(version(&site.admin.get(&site.node()).ok()), before);

    annotate(&site, DURATION, None);
    await_condition(&site, "False", FAILED);
    site.create("secrets", &secret("password", "y"));
    await_condition(&site, "False", DISABLED);
    eventually("the second event is sent", || events(&site).len() > 1);
    assert_eq!(
        events(&site),
        ["Warning AutonomyLost", "Normal AutonomyRestored"]
    );
    assert_eq!(annotation(&site, "holdfast/check"), "pass");
}

#[test]
fn what_could_not_be_fetched_keeps_its_reason_across_a_restart_and_is_fetched_again() {
    // A credential that may read what a node does, but for RuntimeClasses.
    let mut site = Site::prepare(Cluster::shared());
    let user = format!("limited-{}", site.name);
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let rules = json!([{"apiGroups": [""], "resources": ["*"], "verbs": ["*"]}]);
    site.admin
        .post(
            &format!("{rbac}/clusterroles"),
            &json!({"metadata": {"name": user}, "rules": rules}),
        )
        .ok();
    let binding = json!({"metadata": {"generateName": user}, "roleRef": {"kind": "ClusterRole", "name": user}, "subjects": [{"kind": "User", "name": user}]});
    site.admin
        .post(&format!("{rbac}/clusterrolebindings"), &binding)
        .ok();
    site.admin
        .post(
            "/apis/node.k8s.io/v1/runtimeclasses",
            &json!({"metadata": {"name": site.name}, "handler": "runc"}),
        )
        .ok();
    site.agent.configure(
        &site
            .cluster
            .authority
            .issue(&format!("/CN={user}"))
            .kubeconfig(&site.link.url()),
    );
    eventually("the pod is admitted", || {
        let spec = json!({"nodeName": site.name, "runtimeClassName": site.name, "automountServiceAccountToken": false, "containers": [{"name": "main", "image": "pause:1"}]});
        site.admin
            .post(
                &site.path("pods"),
                &json!({"metadata": {"name": "web"}, "spec": spec}),
            )
            .status
            == 201
    });
    site = site.started();

    let message = await_condition(&site, "False", FAILED)["message"].to_string();
    assert!(
        message.contains("RuntimeClass") && message.contains("403"),
        "{message}"
    );
    site.reboot_offline();
    let (code, said) = text(&site, "check");
    assert!(
        code == 1
            && said.contains(&format!(
                "RuntimeClass {} is not stored: the API server answered 403",
                site.name
            )),
        "{said}"
    );

    site.heal();
    site.grant(&user);
    await_condition(&site, "False", DISABLED);
}

#[test]
fn a_token_that_kubelet_got_without_the_agent_is_obtained_for_the_next_boot() {
    let mut site = Site::prepare(Cluster::shared());
    // The check must not pass while the token is only on its way to flash.
    site.agent.slow_down_writes();
    let mut site = site.started();
    site.set("kube-root-ca.crt", "");
    let pod = add_pod_with_tokens(&site, "web");
    let missing = |site: &Site| {
        json(site, "check")["obstacles"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|obstacle| obstacle["kind"] == "missing")
            .count()
    };
    assert!(
        text(&site, "check")
            .1
            .contains(&format!("the token of pod {}/web", site.name))
    );
    eventually("nothing is missing", || missing(&site) == 0);

    site.reboot_offline();
    for audience in ["", "vault"] {
        let token = token_in(&request_token(&site, &pod, audience)).to_owned();
        let review = json!({"spec": {"token": token, "audiences": Vec::from_iter(Some(audience).filter(|audience| !audience.is_empty()))}});
        assert_eq!(
            site.admin
                .post("/apis/authentication.k8s.io/v1/tokenreviews", &review)
                .ok()["status"]["authenticated"],
            true
        );
    }
    assert_eq!(events(&site), [""; 0]);
}

#[test]
fn a_claim_is_audited_through_to_its_volume_and_attachment() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    let (name, storage) = (&site.name, json!({"storage": "1Gi"}));
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": storage}});
    site.create(
        "persistentvolumeclaims",
        &json!({"metadata": {"name": "data"}, "spec": claim}),
    );
    let volumes = json!([{"name": "a", "persistentVolumeClaim": {"claimName": "data"}}]);
    site.add_pod(
        "web",
        json!({"volumes": volumes, "containers": [{"name": "main", "image": "pause:1"}]}),
    );
    let await_obstacle = |words: &str| eventually(words, || text(&site, "check").1.contains(words));
    await_obstacle("is not bound to a volume");

    let volume = json!({
        "accessModes": ["ReadWriteOnce"], "capacity": storage,
        "claimRef": {"namespace": name, "name": "data"}, "csi": {"driver": name, "volumeHandle": "1"},
    });
    site.admin
        .post(
            "/api/v1/persistentvolumes",
            &json!({"metadata": {"name": name}, "spec": volume}),
        )
        .ok();
    site.admin
        .patch(
            &site.path("persistentvolumeclaims/data"),
            &json!({"spec": {"volumeName": name}}),
        )
        .ok();
    await_obstacle("VolumeAttachment csi-");

    site.admin
        .post(
            "/apis/storage.k8s.io/v1/csidrivers",
            &json!({"metadata": {"name": name}, "spec": {"attachRequired": false}}),
        )
        .ok();
    await_check_passes(&site);
}

#[test]
fn the_fleet_facts_reach_the_node_and_an_obstacle_outside_the_cache_spares_the_condition() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("30s"));
    let good = await_condition(&site, "True", ENABLED);
    eventually("the verdict is there", || {
        annotation(&site, "holdfast/check") == "pass"
    });
    assert_eq!(
        annotation(&site, "holdfast/version"),
        env!("CARGO_PKG_VERSION")
    );
    let end = output(
        Command::new("openssl")
            .args(["x509", "-noout", "-enddate", "-dateopt", "iso_8601", "-in"])
            .arg(&site.credential.certificate),
    );
    assert_eq!(
        annotation(&site, "holdfast/certificate-expiry"),
        end.trim().trim_start_matches("notAfter=").replace(' ', "T")
    );

    site.add_pod(
        "web",
        json!({"containers": [{"name": "main", "image": "pause", "imagePullPolicy": "Always"}]}),
    );
    eventually("the verdict turns", || {
        annotation(&site, "holdfast/check") == "fail"
    });
    assert_eq!(condition(&site), good);
    let requests = site.cluster.requests_by(&site.user());
    assert!(
        requests
            .iter()
            .filter(|request| request["verb"] == "patch")
            .count()
            <= 4
    );
}

#[test]
fn in_the_cloud_everything_is_forwarded_and_nothing_is_stored_or_reported() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--working-mode", "cloud");
    let site = site.started();
    let mut pods = watch_pods(&site);
    site.add_pod("web", json!({}));
    pods.expect("ADDED", "web");
    site.local.get(&site.node()).ok();

    let status = json(&site, "status");
    assert_eq!(
        (
            &status["workingMode"],
            &status["link"]["up"],
            &status["store"]
        ),
        (&json!("cloud"), &json!(true), &Value::Null)
    );
    assert_eq!(run(&site, "check").status.code(), Some(1));
    site.cut();
    site.local.get(&site.node()).refused(503);
    assert!(!site.agent.root.join("store").exists());
    assert_eq!(condition(&site), Value::Null);
}
