//! The autonomy manager, as the cloud sees it.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::objects::{items, secret, version};
use crate::harness::process::output;
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, throughout};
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
fn a_secret_that_cannot_be_stored_turns_the_condition_bad_once_and_then_back() {
    let mut site = site_without_secrets();
    let kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("1h"));
    site.create("secrets", &secret("password", "x"));
    await_check_passes(&site);
    await_condition(&site, "True", ENABLED);

    let volumes = json!([{"name": "a", "secret": {"secretName": "password"}}]);
    site.add_pod(
        "web",
        json!({"volumes": volumes, "containers": [{"name": "main", "image": "pause:1"}]}),
    );
    let added = Instant::now();
    let bad = await_condition(&site, "Unknown", FAILED);
    assert!((Duration::from_secs(19)..Duration::from_secs(60)).contains(&added.elapsed()));
    let name = &site.name;
    let cause = format!(
        "pod {name}/web: Secret {name}/password is not stored: the API server answered 403"
    );
    assert!(
        bad["message"].as_str().unwrap().starts_with(&cause),
        "{bad}"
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
    site.grant(&limited_user(&site));
    await_condition(&site, "False", DISABLED);
    eventually("the second event is sent", || events(&site).len() > 1);
    assert_eq!(
        events(&site),
        ["Warning AutonomyLost", "Normal AutonomyRestored"]
    );
    assert_eq!(annotation(&site, "holdfast/check"), "pass");
}

#[test]
fn pods_that_cannot_start_online_either_are_warned_of_and_the_node_stays_autonomous() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("1h"));
    await_condition(&site, "True", ENABLED);

    let (name, storage) = (&site.name, json!({"storage": "1Gi"}));
    let volume = json!({
        "accessModes": ["ReadWriteOnce"], "capacity": storage,
        "claimRef": {"namespace": name, "name": "unattached"}, "csi": {"driver": name, "volumeHandle": "1"},
    });
    let volume = json!({"metadata": {"name": name}, "spec": volume});
    site.admin.post("/api/v1/persistentvolumes", &volume).ok();
    for (claim, volume) in [("unbound", ""), ("unattached", name)] {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": storage}, "volumeName": volume});
        let claim = json!({"metadata": {"name": claim}, "spec": spec});
        site.create("persistentvolumeclaims", &claim);
    }
    let claim = |name: &str| json!({"name": "a", "persistentVolumeClaim": {"claimName": name}});
    let token = json!({"sources": [{"serviceAccountToken": {"path": "t"}}]});
    let broken = [
        ("no-account", json!({"name": "a", "projected": token})),
        ("no-claim", claim("absent")),
        (
            "no-config-map",
            json!({"name": "a", "configMap": {"name": "absent"}}),
        ),
        (
            "no-secret",
            json!({"name": "a", "secret": {"secretName": "absent"}}),
        ),
        ("unattached", claim("unattached")),
        ("unbound", claim("unbound")),
    ];
    let containers = json!([{"name": "main", "image": "pause:1"}]);
    for (pod, volume) in &broken {
        site.add_pod(pod, json!({"volumes": [volume], "containers": containers}));
    }
    let optional = json!([{"name": "a", "secret": {"secretName": "extra", "optional": true}}]);
    site.add_pod(
        "sound",
        json!({"volumes": optional, "containers": containers}),
    );
    site.admin
        .delete(&site.path("serviceaccounts/default"))
        .ok();

    throughout(Duration::from_secs(32), "the node is autonomous", || {
        condition(&site)["status"] == "True"
    });
    let verdict = json(&site, "check");
    assert_eq!(verdict["obstacles"], json!([]));
    let warnings = verdict["warnings"].as_array().unwrap().iter();
    let mut warned: Vec<_> = (warnings.filter(|warning| warning["kind"] == "missing"))
        .map(|warning| warning["pods"][0].as_str().unwrap().to_owned())
        .collect();
    warned.sort();
    assert_eq!(warned, broken.map(|(pod, _)| format!("{name}/{pod}")));
    assert_eq!(annotation(&site, "holdfast/check"), "pass");
    assert_eq!(events(&site), [""; 0]);
}

/// Reports as kubelet does: its own conditions' heartbeats, and the order of all that it was shown.
fn report(kubelet: &Client, site: &Site, order: &[&str], second: u32) -> String {
    let beat = format!("2026-01-01T00:00:{second:02}Z");
    let own = order.iter().filter(|kind| **kind != "Autonomy");
    let own = own.map(|kind| json!({"type": kind, "status": "True", "lastHeartbeatTime": beat}));
    let order: Value = order.iter().map(|kind| json!({"type": kind})).collect();
    let status =
        json!({"$setElementOrder/conditions": order, "conditions": own.collect::<Value>()});
    let path = format!("{}/status", site.node());
    kubelet.patch(&path, &json!({"status": status})).ok();
    beat
}

#[test]
fn each_of_kubelets_reports_renews_the_whole_condition_with_no_request_of_the_agents() {
    let mut site = Site::stock();
    let _kubelet = watch_pods(&site);
    annotate(&site, DURATION, Some("1h"));
    let mut expected = await_condition(&site, "True", ENABLED);
    eventually("the verdict is there", || {
        annotation(&site, "holdfast/check") == "pass"
    });
    let patches = |site: &Site| {
        let requests = site.cluster.requests_by(&site.user());
        requests.iter().filter(|it| it["verb"] == "patch").count()
    };
    let (before, kubelet) = (patches(&site), site.local.with("user-agent", "kubelet/v1"));
    let orders: [&[&str]; 4] = [
        &["PIDPressure", "Ready"],
        &["Autonomy", "PIDPressure", "Ready"],
        &["PIDPressure", "Autonomy", "Ready"],
        &["PIDPressure", "Ready", "Autonomy"],
    ];
    for (order, second) in orders.iter().zip(0..) {
        expected["lastHeartbeatTime"] = report(&kubelet, &site, order, second).into();
        assert_eq!(condition(&site), expected, "{order:?}");
    }
    eventually("only kubelet's patches were sent", || {
        patches(&site) == before + orders.len()
    });

    // kubelet reports as soon as the agent listens.
    site.agent.start();
    site.agent.await_link("up", PATIENCE);
    expected["lastHeartbeatTime"] = report(&kubelet, &site, orders[3], 10).into();
    assert_eq!(condition(&site), expected);

    let removal = json!({"status": {"conditions": [{"type": "Autonomy", "$patch": "delete"}]}});
    let path = format!("{}/status", site.node());
    site.admin.patch(&path, &removal).ok();
    report(&kubelet, &site, orders[3], 11);
    let back = condition(&site);
    assert!(
        back["status"] == "True" && back["reason"] == ENABLED,
        "{back}"
    );
}

#[test]
fn a_verdict_that_has_lapsed_is_restored_only_once_kubelet_is_back() {
    let site = Site::stock();
    // Not every client that watches the pods is kubelet.
    let _watcher = watch_pods(&site);
    let lease = site.add_lease();
    let renew = || site.local.put(&lease, &site.admin.get(&lease).ok()).ok();
    annotate(&site, DURATION, Some("1h"));
    await_condition(&site, "True", ENABLED);
    eventually("the verdict is there", || {
        annotation(&site, "holdfast/check") == "pass"
    });

    renew();
    let gone = json!({"type": "Autonomy", "status": "Unknown", "reason": "AgentGone"});
    let lapse = json!({"metadata": {"annotations": {"holdfast/check": null, "holdfast/version": null}}, "status": {"conditions": [gone]}});
    let lapsed = site.admin.patch(&format!("{}/status", site.node()), &lapse);
    let lapsed = version(&lapsed.ok());
    throughout(Duration::from_secs(3), "the Node is left alone", || {
        version(&site.admin.get(&site.node()).ok()) == lapsed
    });

    renew();
    await_condition(&site, "True", ENABLED);
    assert_eq!(annotation(&site, "holdfast/check"), "pass");
}

#[test]
fn what_could_not_be_fetched_keeps_its_reason_across_a_restart_and_is_fetched_again() {
    let mut site = site_without_secrets();
    site.admin
        .post(
            "/apis/node.k8s.io/v1/runtimeclasses",
            &json!({"metadata": {"name": site.name}, "handler": "runc"}),
        )
        .ok();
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
    site.grant(&limited_user(&site));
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
    eventually("nothing is missing", || {
        let (code, said) = text(&site, "check");
        code == 0 && !said.contains("VolumeAttachment")
    });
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
