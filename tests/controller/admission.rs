//! What the chart's admission policies refuse and warn of. No controller runs.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::harness::chart::ACCOUNT;
use crate::harness::fake_node::FakeNode;
use crate::harness::http::{Client, Reply};
use crate::harness::wait::eventually;
use crate::plane::{Options, Plane, unique};
use crate::policy::{self, CONDITION, DEPRECATED, DURATION, EDGE_WORKER};

const DRY_RUN: &str = "/api/v1/nodes?dryRun=All";

fn plane() -> &'static Plane {
    static SHARED: LazyLock<Plane> = LazyLock::new(|| {
        let plane = Plane::start(Options {
            stock_lifecycle: false,
            controllers: vec!["validatingadmissionpolicy-status-controller"],
            ..Options::default()
        });
        eventually("both policies are in force", || {
            let create = |key, value| plane.admin.post(DRY_RUN, &annotated(key, value));
            create(DURATION, "1d").status == 422
                && !warning(&create(DEPRECATED[0], "true")).is_empty()
        });
        plane
    });
    &SHARED
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"name": "new", "annotations": {key: value}}})
}

fn annotate(client: &Client, node: &FakeNode, key: &str, value: Option<&str>) -> Reply {
    client.patch(
        &node.path,
        &json!({"metadata": {"annotations": {key: value}}}),
    )
}

fn warning(reply: &Reply) -> &str {
    reply.headers.get("warning").map_or("", String::as_str)
}

fn kubelet(node: &FakeNode) -> Client {
    let cluster = &plane().cluster;
    let subject = format!("/O=system:nodes/CN=system:node:{}", node.name);
    Client::new(
        cluster.address,
        Some(cluster.authority.issue(&subject).client_tls()),
    )
}

fn fail_cache(node: &FakeNode) {
    node.report(CONDITION, "Unknown", policy::REASON_CACHE_FAILED);
}

#[test]
fn a_duration_is_refused_exactly_when_it_is_negative_or_the_programs_cannot_read_it() {
    let chosen = "off,Off,30s,30m1h,1.5h,.5h,1.h,+5s,500ms,1µs,1μs,1us,0,-0,+0,0s,-5s,0.1ns,,1d,1w,1M,1h 30m, 30s,\
        30s\n,5min,30,00,0.0,1H,true,-,.s,h,1..s,1h-5m,1h0,--1s,٣s,2562047h,2562048h,2562047h48m,\
        9223372036854775807ns,9223372036854775808ns,-9223372036854775808ns,-9223372036854775809ns,\
        99999999999999999999ns,0000000000000000000001s,1.0000000000000000000001s";
    let pieces = [
        "0", "1", "25", "9999999", ".", "-", "h", "h", "m", "s", "s", "ns", "d",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mixed = (0..400).map(|_| {
        (0..random.usize(2..5))
            .map(|_| random.choice(pieces).unwrap())
            .collect()
    });

    let mut verdicts = [0, 0];
    for text in chosen.split(',').map(String::from).chain(mixed) {
        let readable = policy::autonomy(|key| (key == DURATION).then_some(&text), None).is_ok()
            && !text.starts_with('-');
        let reply = plane().admin.post(DRY_RUN, &annotated(DURATION, &text));
        assert_eq!(
            reply.status,
            if readable { 201 } else { 422 },
            "{text:?}: {}",
            reply.text()
        );
        verdicts[usize::from(readable)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 40), "{verdicts:?}");
}

#[test]
fn a_refusal_says_what_to_write_instead() {
    let node = plane().node(&unique("typo"));
    for (text, advice) in [
        ("1d", "a day as 24h"),
        ("9999999h", "for ever as 0"),
        ("-1h", "is negative"),
    ] {
        let status = annotate(&plane().admin, &node, DURATION, Some(text)).refused(422);
        assert!(
            status["message"].as_str().unwrap().contains(advice),
            "{status}"
        );
    }
}

#[test]
fn a_bad_duration_that_is_already_there_blocks_nothing_but_another() {
    let (admin, node) = (&plane().admin, plane().node(&unique("legacy")));
    for bad in ["-1h", "9999999h", "1d"] {
        annotate(&kubelet(&node), &node, DURATION, Some(bad)).ok();
        node.label("rack", Some(bad.trim_start_matches('-')));
    }
    fail_cache(&node);
    node.patch(&json!({"spec": {"unschedulable": true}}));
    annotate(admin, &node, DURATION, Some("2d")).refused(422);
    annotate(admin, &node, DURATION, None).ok();
}

#[test]
fn autonomy_cannot_be_newly_requested_until_the_cache_is_good() {
    let (admin, node) = (&plane().admin, plane().node(&unique("broken")));
    fail_cache(&node);
    for (key, value) in [
        (DURATION, "1h"),
        (DEPRECATED[0], "true"),
        (DEPRECATED[1], "true"),
    ] {
        let status = annotate(admin, &node, key, Some(value)).refused(403);
        assert!(
            status["message"]
                .as_str()
                .unwrap()
                .contains("holdfast check"),
            "{status}"
        );
    }

    // The annotation asks for nothing on a cloud node, so there it is the label that asks.
    node.label(EDGE_WORKER, Some("false"));
    node.annotate(DURATION, Some("1h"));
    let to_the_edge = json!({"metadata": {"labels": {EDGE_WORKER: "true"}}});
    admin.patch(&node.path, &to_the_edge).refused(403);

    node.report(CONDITION, "False", policy::REASON_DISABLED);
    admin.patch(&node.path, &to_the_edge).ok();
}

#[test]
fn a_request_can_be_changed_and_withdrawn_while_the_cache_is_bad() {
    let (admin, node) = (&plane().admin, plane().node(&unique("failing")));
    node.annotate(DEPRECATED[0], Some("true"));
    fail_cache(&node);
    for (key, value) in [
        (DURATION, Some("1h")),
        (DEPRECATED[0], None),
        (DURATION, Some("5m")),
        (DURATION, Some("")),
        (DURATION, None),
    ] {
        annotate(admin, &node, key, value).ok();
    }
    annotate(admin, &node, DURATION, Some("5m")).refused(403);
}

#[test]
fn a_deprecated_annotation_draws_a_warning_only_when_it_is_written() {
    let (admin, node) = (&plane().admin, plane().node(&unique("old")));
    for key in DEPRECATED {
        let reply = annotate(admin, &node, key, Some("true")).expect(200);
        assert!(warning(&reply).contains(&format!("{key} is deprecated; set {DURATION}")));
        for (key, value) in [(DURATION, Some("1h")), (key, None)] {
            assert_eq!(warning(&annotate(admin, &node, key, value).expect(200)), "");
        }
    }
}

#[test]
fn a_request_in_a_label_draws_a_warning() {
    let node = plane().node(&unique("labelled"));
    let reply = plane().admin.patch(
        &node.path,
        &json!({"metadata": {"labels": {DURATION: "1h"}}}),
    );
    assert!(warning(&reply.expect(200)).contains("use kubectl annotate"));
}

#[test]
fn the_controller_may_neither_make_nor_delete_an_ordinary_pod() {
    let (controller, node) = (
        plane().admin.with("impersonate-user", ACCOUNT),
        plane().node(&unique("guarded")),
    );
    let pod = node.pod(&node.name);
    let other = json!({"metadata": {"name": "other"}, "spec": pod.get()["spec"]});
    eventually("both are refused", || {
        let replies = [
            controller.delete(&format!("{}?dryRun=All", pod.path)),
            controller.post("/api/v1/namespaces/default/pods?dryRun=All", &other),
        ];
        replies
            .iter()
            .all(|reply| reply.status == 403 && reply.text().contains("holdfast-controller may"))
    });
}

#[test]
fn the_policies_pass_kubernetes_type_check() {
    for name in [
        "holdfast-autonomy",
        "holdfast-deprecations",
        "holdfast-controller",
    ] {
        let path =
            format!("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/{name}");
        let check = || plane().admin.get(&path).ok()["status"]["typeChecking"].take();
        eventually("the policy has been checked", || check().is_object());
        assert_eq!(check(), json!({}));
    }
}
