//! Rollouts of DaemonSets, beside Kubernetes' own DaemonSet controller. `tests/node/fleet.rs` has a real pull.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::controller::Controller;
use crate::harness::fake_node::renew_time;
use crate::harness::fleet::{
    BROKEN, DAEMON_SETS, Fleet, UNPULLABLE, daemon_set, images_by_node, set_image,
};
use crate::harness::objects::{after, condition, items, lease, name};
use crate::harness::wait::{eventually, throughout};
use crate::plane::{Options, Plane};

const PODS: &str = "/api/v1/namespaces/default/pods";
const STRATEGY: &str = "apps.openyurt.io/update-strategy";
/// Several of the controller's rounds.
const A_WHILE: Duration = Duration::from_secs(4);

struct Shops {
    _controller: Controller,
    fleet: Fleet,
    plane: Plane,
}

impl Shops {
    /// In a namespace that enforces the restricted standard, from when the DaemonSet's pods would meet it.
    fn start(count: usize, annotations: Value) -> Self {
        let plane = Plane::start(Options {
            controllers: vec!["daemonset-controller"],
            ..Options::default()
        });
        let fleet = Fleet::start(
            &plane.admin,
            "shop",
            count,
            &json!({"tier": "edge"}),
            Duration::from_secs(2),
        );
        let mut set = daemon_set("till", "till:1", &annotations);
        let spec = &mut set["spec"]["template"]["spec"];
        spec["securityContext"] =
            json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        spec["containers"][0]["securityContext"] =
            json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        let restricted =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
        plane
            .admin
            .patch("/api/v1/namespaces/default", &restricted)
            .ok();
        plane.admin.post(DAEMON_SETS, &set).ok();
        let shops = Self {
            _controller: plane.controller(&["--policy=tier=edge:1h"]),
            fleet,
            plane,
        };
        shops.await_count("till:1", count);
        shops
    }

    fn count(&self, image: &str) -> usize {
        images_by_node(&self.plane.admin, "till")
            .iter()
            .filter(|(_, own)| own == image)
            .count()
    }

    #[track_caller]
    fn await_count(&self, image: &str, count: usize) {
        eventually(&format!("{count} run {image}"), || {
            self.count(image) == count
        });
    }

    fn pods(&self, selector: &str) -> Vec<Value> {
        items(
            &self
                .plane
                .admin
                .get(&format!("{PODS}?labelSelector={selector}"))
                .ok(),
        )
        .to_vec()
    }

    #[track_caller]
    fn await_pause(&self, cause: &str) {
        let tells = |event: &Value| {
            event["reason"] == "RolloutPaused" && event["message"].as_str().unwrap().contains(cause)
        };
        eventually(cause, || self.plane.events("till").iter().any(tells));
    }
}

#[test]
fn a_rollout_passes_offline_nodes_which_catch_up_within_the_budget() {
    let shops = Shops::start(
        12,
        json!({STRATEGY: "AdvancedRollingUpdate", "apps.openyurt.io/max-unavailable": "2"}),
    );
    let (admin, offline) = (&shops.plane.admin, &shops.fleet.names[..5]);
    for node in offline {
        shops.fleet.take_offline(node);
    }
    for node in offline {
        eventually("it is Unknown", || {
            condition(&admin.get(&format!("/api/v1/nodes/{node}")).ok(), "Ready")["status"]
                == "Unknown"
        });
    }
    let start = admin.get(PODS).ok();
    set_image(admin, "till", "till:2");
    shops.await_count("till:2", 7);
    assert_eq!(shops.count("till:1"), 5);
    offline
        .iter()
        .for_each(|node| shops.fleet.bring_online(node));
    shops.await_count("till:2", 12);
    eventually("no pull pod is left", || {
        shops.pods("holdfast/pull-for").is_empty()
    });

    // By node: whether its pod serves, and whether its pull is done.
    let mut nodes: HashMap<_, _> = (shops.fleet.names.iter())
        .map(|node| (node.as_str(), (true, false)))
        .collect();
    let history = admin
        .watch(PODS, &format!("timeoutSeconds=1&{}", after(&start)))
        .rest();
    for pod in history.iter().map(|event| &event["object"]) {
        let Some(node) = pod["spec"]["nodeName"]
            .as_str()
            .and_then(|node| nodes.get_mut(node))
        else {
            continue;
        };
        if name(pod).contains("-pull-") {
            node.1 |= pod["status"]["phase"] == "Failed";
        } else {
            node.0 = pod["metadata"]["deletionTimestamp"].is_null()
                && condition(pod, "Ready")["status"] == "True";
            assert!(
                node.0 || node.1,
                "it went before its images were there: {pod}"
            );
        }
        assert!(
            nodes.values().filter(|(serves, _)| !serves).count() <= 2,
            "{nodes:?}"
        );
    }
}

#[test]
fn a_bad_version_goes_no_further_than_the_budget_and_its_successor_mends_it() {
    let shops = Shops::start(
        6,
        json!({STRATEGY: "advancedrollingupdate", "apps.openyurt.io/max-unavailable": "few"}),
    );
    let admin = &shops.plane.admin;
    set_image(admin, "till", UNPULLABLE);
    shops.await_pause("a percentage such as 10%");
    let default = json!({"metadata": {"annotations": {"apps.openyurt.io/max-unavailable": null}}});
    admin.patch(&format!("{DAEMON_SETS}/till"), &default).ok();
    eventually("every node pulls", || {
        shops.pods("holdfast/pull-for").len() == 6
    });
    throughout(A_WHILE, "the old version runs on", || {
        shops.count("till:1") == 6
    });

    set_image(admin, "till", BROKEN);
    shops.await_count(BROKEN, 1);
    throughout(A_WHILE, "it goes no further", || shops.count("till:1") == 5);

    // Back to the first template, whose pods are then current.
    let uids = || {
        Vec::from_iter(
            shops
                .pods("app")
                .iter()
                .map(|pod| pod["metadata"]["uid"].clone()),
        )
    };
    let before = uids();
    set_image(admin, "till", "till:1");
    shops.await_count("till:1", 6);
    eventually("no pull pod is left", || {
        shops.pods("holdfast/pull-for").is_empty()
    });
    assert_eq!(uids().iter().filter(|uid| before.contains(uid)).count(), 5);
}

#[test]
fn ota_pulls_and_marks_but_deletes_nothing_and_all_is_left_to_a_yurt_manager() {
    let shops = Shops::start(2, json!({STRATEGY: "OTA"}));
    let admin = &shops.plane.admin;
    let all_say = |kind: &str, status: &str| {
        shops
            .pods("app")
            .iter()
            .all(|pod| condition(pod, kind)["status"] == status)
    };
    eventually("none needs an upgrade", || {
        all_say("PodNeedUpgrade", "False")
    });

    let (leases, mut rival) = (
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases",
        lease("cloud-yurt-manager", "other"),
    );
    (
        rival["spec"]["renewTime"],
        rival["spec"]["leaseDurationSeconds"],
    ) = (renew_time(), 600.into());
    admin.post(leases, &rival).ok();
    set_image(admin, "till", "till:2");
    shops.await_pause("yurt-manager");
    assert!(all_say("PodNeedUpgrade", "False") && shops.pods("holdfast/pull-for").is_empty());

    admin.delete(&format!("{leases}/cloud-yurt-manager")).ok();
    eventually("both may be upgraded", || {
        all_say("PodNeedUpgrade", "True") && all_say("PodImageReady", "True")
    });
    throughout(A_WHILE, "neither is", || shops.count("till:1") == 2);
    let old = shops.pods("app").remove(0);
    admin.delete(&format!("{PODS}/{}", name(&old))).ok();
    shops.await_count("till:2", 1);
    let new = shops
        .pods("app")
        .into_iter()
        .find(|pod| pod["spec"]["containers"][0]["image"] == "till:2")
        .unwrap();
    let revision = new["metadata"]["labels"]["controller-revision-hash"]
        .as_str()
        .unwrap();
    assert_eq!(
        condition(&old, "PodNeedUpgrade")["message"],
        format!("controllerrevision: {revision}")
    );

    admin
        .patch(
            &format!("{DAEMON_SETS}/till"),
            &json!({"metadata": {"annotations": {STRATEGY: null}}}),
        )
        .ok();
    eventually("no pull pod is left", || {
        shops.pods("holdfast/pull-for").is_empty()
    });
}
