//! Asking for autonomy, and taking it back, on nodes that stay healthy.

use serde_json::{Value, json};

use super::cloud::{Cloud, DURATION, await_seconds, grant, in_both_modes};
use crate::harness::chart::ACCOUNT;
use crate::harness::fake_pod::{FakePod, NOT_READY, UNREACHABLE, tolerating, toleration};
use crate::harness::wait::eventually;
use crate::plane::unique;

fn seconds(pod: &FakePod) -> Vec<Option<i64>> {
    let tolerations = pod.get()["spec"]["tolerations"].take();
    (tolerations.as_array().unwrap().iter())
        .map(|toleration| toleration["tolerationSeconds"].as_i64())
        .collect()
}

fn written_by_its_owner(pod: &FakePod) -> (Value, Value) {
    let mut pod = pod.get();
    (pod["spec"].take(), pod["metadata"]["annotations"].take())
}

#[test]
fn every_way_of_withdrawing_restores_odd_pods_exactly() {
    let node = Cloud::shared().plane.node(&unique("edge"));
    let odd = json!({
        "metadata": {"annotations": {"example.com/note": "kept"}},
        "spec": {"tolerations": [
            {"key": "dedicated", "value": "edge", "effect": "NoSchedule"},
            toleration(NOT_READY, None),
            toleration(UNREACHABLE, Some(5)),
            toleration(UNREACHABLE, Some(600)),
        ]},
    });
    let wildcard = json!({"spec": {"tolerations": [toleration("", Some(60))]}});
    let pods = [odd, wildcard, json!({})].map(|fields| node.pod_with(&unique("odd"), &fields));
    let before = pods.each_ref().map(written_by_its_owner);
    let ruled = |s: Option<i64>| {
        eventually(&format!("all tolerate for {s:?}"), || {
            pods.each_ref().map(seconds)
                == [vec![None, None, s, s.and(Some(600))], vec![s], vec![s, s]]
        });
    };
    let restored = || {
        eventually("the pods are as they were, and the label is gone", || {
            pods.each_ref().map(written_by_its_owner) == before && grant(&node).is_none()
        });
    };

    node.annotate(DURATION, Some("1.5m"));
    ruled(Some(90));
    node.annotate(DURATION, Some("500ms"));
    ruled(Some(1));
    node.label("openyurt.io/is-edge-worker", Some("false"));
    restored();
    node.label("openyurt.io/is-edge-worker", None);
    // One that is already there keeps its meaning. Only a kubelet can still write it.
    let kubelet = node.kubelet();
    kubelet
        .patch(
            &node.path,
            &json!({"metadata": {"annotations": {DURATION: "-5s"}}}),
        )
        .ok();
    ruled(None);
    node.annotate(DURATION, None);
    restored();
    for deprecated in ["node.beta.openyurt.io/autonomy", "apps.openyurt.io/binding"] {
        node.annotate(deprecated, Some("true"));
        ruled(None);
        node.annotate(deprecated, Some("false"));
        restored();
    }
}

#[test]
fn a_pod_from_openyurt_that_is_older_than_its_node_is_taken_over() {
    let plane = &Cloud::shared().plane;
    let name = unique("late");
    let mut fields = tolerating(7200);
    fields["metadata"]["annotations"] = json!({
        "apps.openyurt.io/original-not-ready-toleration-duration": "45",
        "apps.openyurt.io/original-unreachable-toleration-duration": "45",
    });
    let pod = FakePod::run(&plane.admin, &name, &name, &fields);
    let node = json!({"metadata": {"name": name, "annotations": {DURATION: "1h"}}});
    plane.admin.post("/api/v1/nodes", &node).ok();
    await_seconds(&pod, Some(3600));
    plane.admin.delete(&format!("/api/v1/nodes/{name}")).ok();
    await_seconds(&pod, Some(45));
    assert_eq!(pod.get()["metadata"]["annotations"], Value::Null);
}

#[test]
fn a_duration_shortens_no_toleration_that_is_longer_than_the_default() {
    in_both_modes(|cloud| {
        let node = cloud.plane.node(&unique("edge"));
        let pods = [None, Some(7200), Some(301), Some(5), Some(300)].map(|own| {
            let tolerations = [NOT_READY, UNREACHABLE].map(|key| toleration(key, own));
            node.pod_with(
                &unique("web"),
                &json!({"spec": {"tolerations": tolerations}}),
            )
        });
        for (duration, expected) in [
            (
                "3h",
                [None, Some(10800), Some(10800), Some(10800), Some(10800)],
            ),
            ("30s", [None, Some(7200), Some(301), Some(30), Some(30)]),
        ] {
            node.annotate(DURATION, Some(duration));
            for (pod, seconds) in pods.iter().zip(expected).rev() {
                await_seconds(pod, seconds);
            }
        }
    });
}

#[test]
fn a_node_cannot_set_its_pods_tolerations_by_writing_the_controllers_records() {
    in_both_modes(|cloud| {
        let node = cloud.plane.node(&unique("ordinary"));
        let ours = json!({NOT_READY: [null], UNREACHABLE: [null]}).to_string();
        let records = [
            json!({"holdfast/original-tolerations": ours}),
            json!({"apps.openyurt.io/original-unreachable-toleration-duration": "99999"}),
        ];
        let pods = records.map(|annotations| {
            let pod = node.pod(&unique("web"));
            let patch = json!({"metadata": {"annotations": annotations}});
            node.kubelet()
                .patch(&format!("{}/status", pod.path), &patch)
                .ok();
            pod
        });
        // Once this one is restored, the controller has been over the node's pods.
        let mut fields = tolerating(7);
        fields["metadata"]["annotations"] = json!({"holdfast/original-tolerations": json!({NOT_READY: [9], UNREACHABLE: [9]}).to_string()});
        await_seconds(&node.pod_with(&unique("witness"), &fields), Some(9));
        for pod in &pods {
            assert_eq!(pod.toleration_seconds(), [Some(300); 2]);
        }

        // Nor do they pass for the pods' own once the node has had autonomy.
        for (duration, seconds) in [(Some("1h"), 3600), (None, 300)] {
            node.annotate(DURATION, duration);
            pods.iter()
                .for_each(|pod| await_seconds(pod, Some(seconds)));
        }
    });
}

#[test]
fn the_label_follows_the_condition_and_nothing_else_is_written() {
    let cloud = Cloud::shared();
    let node = cloud.edge("1h");
    let pod = node.pod(&node.name);
    await_seconds(&pod, Some(3600));
    let writes = || {
        let requests = cloud.plane.cluster.requests_by(ACCOUNT);
        let to_pod = |request: &&Value| {
            request["objectRef"]["resource"] == "pods" && request["objectRef"]["name"] == *pod.name
        };
        requests.iter().filter(to_pod).count()
    };
    let settled = writes();
    assert!(settled > 0);

    assert_eq!(grant(&node).unwrap(), "false");
    for (status, reason, label) in [
        ("True", "autonomy enabled successfully", "true"),
        ("Unknown", "cache failed", "false"),
        ("True", "autonomy enabled successfully", "true"),
    ] {
        node.report("Autonomy", status, reason);
        eventually(reason, || grant(&node).as_deref() == Some(label));
    }
    assert_eq!(writes(), settled);
}

#[test]
fn a_bad_duration_that_got_past_admission_is_warned_of_once_and_protects_nothing() {
    let cloud = Cloud::shared();
    let node = cloud.edge("1h");
    let pod = node.pod(&unique("web"));
    await_seconds(&pod, Some(3600));
    // The admission policy lets a node write anything to its own Node.
    node.kubelet()
        .patch(
            &node.path,
            &json!({"metadata": {"annotations": {DURATION: "1d"}}}),
        )
        .ok();
    await_seconds(&pod, Some(300));
    eventually("the label is gone", || grant(&node).is_none());
    let events = cloud.events(&node.name, "InvalidAutonomyDuration");
    assert_eq!((events.len(), &events[0]["type"]), (1, &json!("Warning")));
    assert!(events[0]["message"].as_str().unwrap().contains("24h"));
}

#[test]
fn metrics_show_what_an_agent_reports_within_bounds_until_its_node_is_deleted() {
    let cloud = Cloud::shared();
    let node = cloud.edge("2h");
    node.report("Autonomy", "Unknown", "a reason of its own");
    node.patch(&json!({"metadata": {"annotations": {
        "holdfast/version": format!("1.2.3\"}}\n\\{}", "x".repeat(500)),
        "holdfast/certificate-expiry": "2030-01-01T00:00:00Z",
        "holdfast/check": "fail",
    }}}));
    let series = || cloud.series(&node);
    eventually("the report is seen", || series().len() == 6);
    let version = format!("1.2.3____{}", "x".repeat(39));
    assert_eq!(
        series(),
        [
            &format!("holdfast_node_agent_info{{N,version=\"{version}\"}} 1"),
            "holdfast_node_certificate_expiry_timestamp_seconds{N} 1893456000",
            "holdfast_node_check_passing{N} 0",
            "holdfast_node_autonomy_condition{N,status=\"Unknown\",reason=\"other\"} 1",
            "holdfast_node_autonomy_duration_seconds{N} 7200",
            "holdfast_node_autonomy_state{N,state=\"healthy\"} 1",
        ]
    );
    cloud.plane.admin.delete(&node.path).ok();
    eventually("its series are gone", || series().is_empty());
}

#[test]
fn pods_are_listed_once_and_then_watched() {
    let cloud = Cloud::shared();
    let node = cloud.edge("1h");
    await_seconds(&node.pod(&unique("web")), Some(3600));
    let requests = cloud.plane.cluster.requests_by(ACCOUNT);
    let lists = (requests
        .iter()
        .filter_map(|request| request["requestURI"].as_str()))
    .filter(|uri| uri.starts_with("/api/v1/pods?") && uri.ends_with("continue="));
    assert_eq!(lists.count(), 1);
}
