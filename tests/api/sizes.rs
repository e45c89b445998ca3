//! What the server allows goes through, and is stored. What is past a limit is refused at once.

use serde_json::{Value, json};

use crate::harness::http::{JSON, query};
use crate::harness::objects::{after, items, named};
use crate::harness::site::Site;
use crate::operator::{json, text};

#[test]
fn the_largest_and_the_deepest_objects_are_served_online_and_offline() {
    let mut site = Site::privileged();
    let (widgets, maps) = (site.add_widgets(), site.path("configmaps"));
    let mut watch = site.local.watch(&maps, &after(&site.local.get(&maps).ok()));
    // JSON takes six bytes for each of these.
    let escaped = "<".repeat((1 << 20) - 100);
    let large = site.set("large", &escaped);
    assert_eq!(watch.expect("ADDED", "large"), large);

    // Go reads no deeper than 10,000.
    let deep = "[".repeat(9990) + &"]".repeat(9990);
    let widget = format!(
        r#"{{"apiVersion":"{}.test/v1","kind":"Widget","metadata":{{"name":"deep"}},"spec":{deep}}}"#,
        site.name
    );
    let created = site.local.send("POST", &widgets, JSON, widget.as_bytes());
    created.expect(201);
    let is_served = |site: &Site| {
        for path in [widgets.clone(), format!("{widgets}/deep")] {
            assert!(site.local.get(&path).expect(200).text().contains(&deep));
        }
        assert_eq!(site.local.get(&format!("{maps}/large")).ok(), large);
        assert_eq!(items(&site.local.get(&maps).ok())[0]["data"], large["data"]);
    };
    is_served(&site);
    site.restart_offline();
    is_served(&site);
    let (code, printed) = text(&site, "cache widgets");
    assert!(
        code == 0 && printed.contains("nested too deeply"),
        "{printed}"
    );
}

#[test]
fn a_head_or_a_body_past_its_limit_is_refused_online_and_offline() {
    let site = Site::privileged();
    site.grant(&site.add_account("app"));
    let pod = site.agent.pod_client().bearer(&site.token("app"));
    let status = format!("{}/status", site.node());
    let patch = json!({"status": {"nodeInfo": {"osImage": "x".repeat(3 << 20)}}});
    for offline in [false, true] {
        if offline {
            site.cut();
        }
        for client in [&site.local, &pod] {
            let padded = |bytes| client.with("padding", &"x".repeat(bytes));
            padded(30 << 10).get("/version").ok();
            // The connection may close before the rest has been sent.
            let refusal = padded(200 << 10).try_send("GET", "/version", b"");
            assert!(refusal.map_or(true, |reply| reply.status == 431));
            let many = (0..100).fold(client.clone(), |client, n| {
                client.with(&format!("x-{n}"), "")
            });
            many.get("/version").expect(431);
        }
        let refusal = site.local.patch(&status, &patch).refused(413);
        assert!(refusal["message"].as_str().unwrap().contains("3 MiB"));
    }
}

#[test]
fn a_question_too_long_to_store_is_answered_online_and_named_in_status() {
    let site = Site::stock();
    site.grant(&site.add_account("app"));
    site.create("configmaps", &named("one"));
    let pod = site.agent.pod_client().bearer(&site.token("app"));
    let path = |terms| {
        let selector = format!("labelSelector=!a{}", ",!a".repeat(terms));
        query(&site.path("configmaps"), &selector)
    };
    let count = |list: Value| items(&list).len();
    assert_eq!(count(pod.get(&path(2500)).ok()), 1);
    assert_eq!(count(pod.get(&path(2800)).ok()), 1);
    let not_covered = json(&site, "status")["notCovered"].to_string();
    assert!(not_covered.contains("over 8 KiB"), "{not_covered}");
    site.cut();
    assert_eq!(count(pod.get(&path(2500)).ok()), 1);
    pod.get(&path(2800)).refused(503);
}
