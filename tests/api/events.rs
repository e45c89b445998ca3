//! The node's Events through an outage, and the record of that outage.

use serde_json::{Value, json};

use crate::harness::agent::BINARY;
use crate::harness::http::{PROTOBUF, Reply};
use crate::harness::metrics::Scrape;
use crate::harness::objects::{items, name};
use crate::harness::process::{command, output};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually, within};
use crate::operator::{self, text, watch_pods};
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};

const THEN: &str = "2026-01-02T03:04:05Z";

pub fn event(pod: &Value, reason: &str, kind: &str) -> Value {
    let metadata = &pod["metadata"];
    json!({
        "kind": "Event", "apiVersion": "v1",
        "metadata": {"name": format!("{}.{}", name(pod), reason.to_lowercase())},
        "involvedObject": {"kind": "Pod", "apiVersion": "v1", "namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]},
        "type": kind, "reason": reason, "message": format!("it is {reason}"), "source": {"component": "kubelet"},
        "count": 1, "firstTimestamp": THEN, "lastTimestamp": THEN,
    })
}

pub fn write_event(site: &Site, event: &Value) -> Reply {
    site.local.post(&site.path("events"), event)
}

/// As kubelet's recorder does: a patch, and a create if that finds nothing.
fn repeat(site: &Site, event: &Value, count: u64) {
    let (path, patch) = (
        site.path(&format!("events/{}", name(event))),
        json!({"count": count}).to_string(),
    );
    let reply = site.local.send(
        "PATCH",
        &path,
        "application/strategic-merge-patch+json",
        patch.as_bytes(),
    );
    if reply.status == 404 {
        let mut event = event.clone();
        event["count"] = count.into();
        write_event(site, &event).expect(201);
    } else {
        assert_eq!(reply.ok()["count"], count);
    }
}

fn metric(site: &Site, name: &str) -> u64 {
    Scrape::of(&site.agent).sum(name, "")
}

fn back_online(site: &Site) -> String {
    let path = format!(
        "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{},reason%3DBackOnline",
        site.name
    );
    eventually("the Node has BackOnline", || {
        !items(&site.admin.get(&path).ok()).is_empty()
    });
    items(&site.admin.get(&path).ok())[0]["message"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn events_outlast_a_power_cut_and_reach_the_cloud_once_with_their_own_times() {
    let mut site = Site::stock();
    let _kubelet = watch_pods(&site);
    let pod = site.add_pod("web", json!({}));
    let [heard, unknown, new] = ["Heard", "Unknown", "New"].map(|it| event(&pod, it, "Warning"));
    write_event(&site, &heard).expect(201);
    site.direct.post(&site.path("events"), &unknown).expect(201);

    site.cut();
    write_event(&site, &new).expect(201);
    for (event, count) in [(&heard, 2), (&unknown, 3), (&new, 4)] {
        repeat(&site, event, count);
    }
    let of_pod = format!("/node{}", site.path("events"));
    site.await_stored_by(PATIENCE, |twin| {
        items(&twin.health().get(&of_pod).ok())
            .iter()
            .any(|it| it["count"] == 4)
    });
    site.reboot_offline();
    assert_eq!(
        text(&site, "events --for pod/web")
            .1
            .matches("it is ")
            .count(),
        3
    );
    assert_eq!(metric(&site, "holdfast_events_waiting"), 3);
    assert_eq!(metric(&site, "holdfast_link_outages_total"), 1);
    assert!(
        text(&site, "status")
            .1
            .contains("until now: 0 reboots, 4 events (4 warnings)")
    );

    site.heal();
    assert!(back_online(&site).contains("4 events (4 warnings)"));
    eventually("none waits", || {
        metric(&site, "holdfast_events_waiting") == 0
    });
    let list = site.admin.get(&site.path("events")).ok();
    let told = items(&list).iter().map(|it| {
        json!([
            it["reason"],
            it["count"],
            it["firstTimestamp"],
            it["lastTimestamp"]
        ])
    });
    assert_eq!(
        Value::from_iter(told),
        json!([
            ["Heard", 2, THEN, THEN],
            ["New", 4, THEN, THEN],
            ["Unknown", 3, THEN, THEN]
        ])
    );

    site.restart_offline();
    eventually("both outages are listed", || {
        let outages = operator::json(&site, "status")["outages"].take();
        outages[0]["seconds"].is_null()
            && outages[1]["seconds"].is_u64()
            && outages[1]["events"] == 4
    });
    assert_eq!(metric(&site, "holdfast_events_waiting"), 0);
}

#[test]
fn events_are_bounded_and_warnings_go_last_and_what_is_dropped_is_counted() {
    let site = Site::stock();
    let pod = site.add_pod("web", json!({}));
    site.cut();
    write_event(&site, &event(&pod, "First", "Warning")).expect(201);
    for index in 0..600 {
        let mut event = event(&pod, &format!("R{index:03}"), "Normal");
        event["message"] = "x".repeat(1000).into();
        write_event(&site, &event).expect(201);
    }
    let (kept, dropped) = (
        metric(&site, "holdfast_events_waiting"),
        metric(&site, "holdfast_events_dropped_total"),
    );
    assert!(
        kept + dropped == 601 && (300..400).contains(&kept),
        "{kept} and {dropped}"
    );

    site.heal();
    within(PATIENCE * 2, "none waits", || {
        metric(&site, "holdfast_events_waiting") == 0
    });
    assert!(back_online(&site).contains(&format!("601 events (1 warning, {dropped} dropped)")));
    for reason in ["first", "r599"] {
        site.admin
            .get(&site.path(&format!("events/web.{reason}")))
            .ok();
    }
}

#[test]
fn an_event_that_the_server_refuses_holds_up_no_other_and_pods_may_write_none() {
    let site = Site::stock();
    let _kubelet = watch_pods(&site);
    let pod = add_pod_with_tokens(&site, "web");
    let client = site
        .agent
        .pod_client()
        .bearer(token_in(&request_token(&site, &pod, "")));
    client.get("/version").ok();
    site.cut();
    client
        .post(&site.path("events"), &event(&pod, "Own", "Normal"))
        .refused(503);
    let mut invalid = event(&pod, "Invalid", "Normal");
    invalid["involvedObject"]["namespace"] = "other".into();
    write_event(&site, &invalid).expect(201);
    write_event(&site, &event(&pod, "Valid", "Normal")).expect(201);

    site.heal();
    eventually("none waits", || {
        metric(&site, "holdfast_events_waiting") == 0
    });
    assert_eq!(items(&site.admin.get(&site.path("events")).ok()).len(), 1);
    assert_eq!(metric(&site, "holdfast_events_dropped_total"), 1);
}

#[test]
fn what_is_not_covered_names_its_pod_and_outlasts_a_power_cut() {
    let mut site = Site::stock();
    let _kubelet = watch_pods(&site);
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
    let pod = add_pod_with_tokens(&site, "web");
    let client = site
        .agent
        .pod_client()
        .bearer(token_in(&request_token(&site, &pod, "")));
    let strict = client
        .with("accept", PROTOBUF)
        .with("user-agent", "strict/1");
    eventually("it may read", || strict.answers(&site.path("configmaps")));
    site.await_stored_by(PATIENCE, |twin| {
        let mut status = command(BINARY);
        output(status.arg("status").arg("--root-dir").arg(&twin.root)).contains("strict")
    });

    site.reboot_offline();
    let screen = text(&site, "status").1;
    assert!(
        screen.contains(&format!(
            "pod {}/web (strict) reading configmaps",
            site.name
        )),
        "{screen}"
    );
}
