//! A write reaches the server once, however its connection fares and however long the server takes.

use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::link::Shape;
use crate::harness::objects::{config_map, named, noise};
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// How many requests with this verb the server has received from `user` for ConfigMaps.
fn received(site: &Site, user: &str, verb: &str) -> usize {
    let requests = site.cluster.requests_by(user).into_iter();
    requests
        .filter(|event| event["verb"] == verb && event["objectRef"]["resource"] == "configmaps")
        .count()
}

/// Has the server ask a webhook about these updates in the site's namespace. It never answers, so
/// each takes `seconds`, and is then let through.
fn hang(site: &Site, resource: &str, seconds: u64, try_one: impl Fn()) -> TcpListener {
    let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut configuration = named(&site.name);
    configuration["webhooks"] = json!([{
        "name": "hangs.example.com",
        "clientConfig": {"url": format!("https://{}/", webhook.local_addr().unwrap())},
        "rules": [{"operations": ["UPDATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": [resource]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": site.name}},
        "failurePolicy": "Ignore", "timeoutSeconds": seconds,
        "sideEffects": "None", "admissionReviewVersions": ["v1"],
    }]);
    site.admin.post(WEBHOOKS, &configuration).ok();
    webhook.set_nonblocking(true).unwrap();
    eventually("the webhook is in force", || {
        try_one();
        webhook.accept().is_ok()
    });
    webhook
}

#[test]
fn writes_that_set_out_behind_a_goaway_are_each_made_once() {
    let site = Site::stock();
    let user = site.add_account("writer");
    site.grant(&user);
    let pod = site.agent.pod_client().bearer(&site.token("writer"));
    let maps = site.path("configmaps");
    site.set("doomed", "");
    pod.get("/version").ok();
    site.link.shape(Some(Shape {
        round_trip: Duration::from_secs(2),
        bits_per_second: 100_000_000,
    }));

    // The larger is more than the server lets a stream send ahead.
    let values = [("small", noise(100)), ("large", noise(400_000))];
    let padded = pod.bearer("forged").with("padding", &noise(8000));
    thread::scope(|scope| {
        let before = site.link.bytes_up();
        scope.spawn(|| {
            padded.get("/healthz").expect(401);
            site.link.shape(None);
        });
        // The server now answers with a GOAWAY, which takes a second to arrive.
        eventually("the forged token has reached the server", || {
            site.link.bytes_up() > before + 5000
        });
        for (name, value) in &values {
            scope.spawn(|| pod.post(&maps, &config_map(name, value)).expect(201));
        }
        scope.spawn(|| pod.delete(&format!("{maps}/doomed")).ok());
    });
    for (name, value) in values {
        let made = site.admin.get(&format!("{maps}/{name}")).ok();
        assert!(made["data"]["value"] == value, "{name}");
    }
    assert_eq!(received(&site, &user, "create"), 2);
    assert_eq!(received(&site, &user, "delete"), 1);
}

#[test]
fn a_write_that_the_server_has_taken_in_is_not_sent_again() {
    let site = Site::privileged();
    site.set("a", "");
    let (path, change) = (site.path("configmaps/a"), json!({"data": {"value": "b"}}));
    let _webhook = hang(&site, "configmaps", 3, || {
        (site.admin.patch(&format!("{path}?dryRun=All"), &change)).ok();
    });
    thread::scope(|scope| {
        let writing = scope.spawn(|| site.local.patch(&path, &change).refused(503));
        eventually("the server has it", || {
            received(&site, &site.user(), "patch") == 1
        });
        site.link.reset();
        site.link.heal();
        let refusal = writing.join().unwrap();
        assert!(refusal.to_string().contains("may or may not"), "{refusal}");
    });
    assert_eq!(received(&site, &site.user(), "patch"), 1);
}

#[test]
fn bad_tokens_do_not_cost_a_connection_for_each_watch() {
    let site = Site::stock();
    site.grant(&site.add_account("app"));
    let pod = site.agent.pod_client().bearer(&site.token("app"));
    let mut watches = Vec::new();
    for round in 0..12 {
        watches.push(pod.watch(&site.only("configmaps", &format!("map-{round}")), ""));
        let forged = pod.bearer("forged");
        forged.get("/healthz").expect(401);
    }
    // The heartbeats', the node's, and the watches' from before and after the first refusal.
    eventually("few connections are left", || {
        (2..=4).contains(&site.link.connections())
    });
}

#[test]
fn kubelets_write_is_seen_through_a_webhook_that_hangs_and_fails_open() {
    let site = Site::stock();
    site.add_pod("web", json!({}));
    let kubelet = site.local.with("user-agent", "kubelet");
    kubelet.get(&site.pods()).ok();
    let path = site.path("pods/web/status");
    let change = json!({"status": {"message": "seen through"}});
    let _webhook = hang(&site, "pods/status", 10, || {
        let hasty = site.admin.timeout(Duration::from_secs(1));
        let hasty = hasty.with("content-type", "application/merge-patch+json");
        let dry_run = format!("{path}?dryRun=All");
        drop(hasty.try_send("PATCH", &dry_run, change.to_string().as_bytes()));
    });

    let began = Instant::now();
    let told = kubelet.patch(&path, &change).ok();
    let made = site.admin.get(&path).ok();
    assert_eq!(made["status"]["message"], "seen through");
    assert_eq!(told["status"], made["status"]);
    assert!(began.elapsed() > Duration::from_secs(9));
}
