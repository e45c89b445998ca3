//! Watches: ordered, without gaps or repeats, or ended with 410.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::http::{JSON, PROTOBUF};
use crate::harness::objects::{after, name, noise, version};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};

const WATCH_LIST: &str =
    "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

#[test]
fn events_equal_the_servers_own() {
    let site = Site::privileged();
    let path = site.path("configmaps?labelSelector=%21hidden");
    let from = after(&site.local.get(&path).ok());
    let (mut ours, mut theirs) = (
        site.local.watch(&path, &from),
        site.direct.watch(&path, &from),
    );
    site.set("a", "1");
    site.set("b", "1");
    site.set("a", "2");
    site.admin
        .patch(
            &site.path("configmaps/a"),
            &json!({"metadata": {"labels": {"hidden": ""}}}),
        )
        .ok();
    site.admin.delete(&site.path("configmaps/b")).ok();

    for kind in ["ADDED", "ADDED", "MODIFIED", "DELETED", "DELETED"] {
        let event = ours.change();
        assert_eq!(event["type"], kind);
        assert_eq!(event, theirs.change());
    }
}

#[test]
fn a_watch_from_no_version_or_zero_begins_with_what_exists() {
    let mut site = Site::privileged();
    let path = site.path("configmaps");
    let existing = site.set("existing", "");
    let mut watches = ["", "resourceVersion=0"].map(|from| site.local.watch(&path, from));
    for watch in &mut watches {
        assert_eq!(watch.expect("ADDED", "existing"), existing);
    }
    site.set("later", "");
    for watch in &mut watches {
        watch.expect("ADDED", "later");
    }

    site.restart_offline();
    for from in ["timeoutSeconds=1", "timeoutSeconds=1&resourceVersion=0"] {
        let events = site.local.watch(&path, from).rest();
        let seen: Vec<_> = events.iter().map(|event| name(&event["object"])).collect();
        assert_eq!(seen, ["existing", "later"]);
    }
}

#[test]
fn a_watch_from_a_given_version_gets_exactly_what_came_after() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let mut first = site.local.watch(&path, &after(&site.local.get(&path).ok()));
    let written = ["a", "b", "c"].map(|name| site.set(name, ""));
    for object in &written {
        first.expect("ADDED", name(object));
    }

    let mut second = site.local.watch(&path, &after(&written[0]));
    site.set("d", "");
    for name in ["b", "c", "d"] {
        second.expect("ADDED", name);
    }
}

#[test]
fn a_change_between_a_list_and_its_watch_is_not_lost() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let list = site.local.get(&path).ok();
    site.set("between", "");
    site.local
        .watch(&path, &after(&list))
        .expect("ADDED", "between");
}

#[test]
fn a_watch_from_before_the_agents_history_has_no_gap() {
    let site = Site::privileged();
    let old = site.set("a", "");
    site.set("b", "");
    let event = site
        .local
        .watch(&site.path("configmaps"), &after(&old))
        .change();
    assert!(
        event["object"]["code"] == 410 || name(&event["object"]) == "b",
        "{event}"
    );
}

#[test]
fn initial_events_end_with_a_marked_bookmark_online_and_offline() {
    let mut site = Site::privileged();
    let path = site.path("configmaps");
    site.set("a", "");
    let last = site.set("b", "");
    let begin = |site: &Site| {
        let mut watch = site.local.watch(&path, WATCH_LIST);
        watch.expect("ADDED", "a");
        watch.expect("ADDED", "b");
        let end = watch.event().unwrap();
        assert_eq!(end["type"], "BOOKMARK");
        assert_eq!(end["object"]["kind"], "ConfigMap");
        assert_eq!(end["object"]["apiVersion"], "v1");
        assert_eq!(
            end["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
            "true"
        );
        assert!(version(&end["object"]) >= version(&last));
        watch
    };
    begin(&site);

    site.reboot_offline();
    let mut watch = begin(&site);
    site.set("c", "");
    site.heal();
    watch.expect("ADDED", "c");
}

#[test]
fn bookmarks_go_only_to_those_who_ask_and_can_be_resumed_from() {
    let site = Site::privileged();
    let path = site.path("configmaps?labelSelector=%21hidden");
    let list = site.local.get(&path).ok();
    let mut unasked = site.local.watch(&path, &after(&list));
    let patient = site.local.timeout(PATIENCE * 3);
    let mut asked = patient.watch(&path, &format!("allowWatchBookmarks=true&{}", after(&list)));
    site.create(
        "configmaps",
        &json!({"metadata": {"name": "hidden", "labels": {"hidden": ""}}}),
    );

    // The server sends one about every minute.
    let bookmark = asked.event().unwrap();
    assert_eq!(bookmark["type"], "BOOKMARK");
    assert!(version(&bookmark["object"]) >= version(&list));
    site.set("a", "");
    assert_eq!(unasked.event().unwrap()["type"], "ADDED");
    site.local
        .watch(&path, &after(&bookmark["object"]))
        .expect("ADDED", "a");
}

#[test]
fn an_offline_watch_stays_open_for_its_timeout_and_ends_cleanly() {
    let mut site = Site::stock();
    site.add_pod("web", json!({}));
    site.local.get(&site.pods()).ok();
    site.reboot_offline();

    let from = format!(
        "timeoutSeconds=30&{}",
        after(&site.local.get(&site.pods()).ok())
    );
    let start = Instant::now();
    let watches = [
        JSON,
        &format!("{PROTOBUF},{JSON}"),
        &format!("{PROTOBUF}, */*"),
    ]
    .map(|accept| site.local.with("accept", accept).watch(&site.pods(), &from));
    for mut watch in watches {
        assert_eq!(watch.content_type, JSON);
        assert!(watch.rest().is_empty());
        assert!(start.elapsed() > Duration::from_secs(29));
    }
}

#[test]
fn an_offline_watch_of_something_unknown_is_refused() {
    let site = Site::privileged();
    site.cut();
    for from in ["resourceVersion=0", "resourceVersion=1", WATCH_LIST] {
        site.local
            .get(&site.path(&format!("configmaps?watch=true&{from}")))
            .refused(503);
    }
}

#[test]
fn a_watch_stays_open_through_link_flaps_and_misses_nothing() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));
    for flap in ["a", "b", "c"] {
        site.cut();
        site.set(flap, "1");
        site.set(flap, "2");
        site.heal();
        assert_eq!(watch.expect("ADDED", flap)["data"]["value"], "1");
        assert_eq!(watch.expect("MODIFIED", flap)["data"]["value"], "2");
    }
}

#[test]
fn a_watcher_ahead_of_the_replica_waits_and_skips_what_it_has_had() {
    let mut site = Site::privileged();
    let path = site.path("configmaps");
    site.local.get(&path).ok();
    site.reboot_offline();
    let had = site.set("had", "");

    let mut watch = site.local.watch(&path, &after(&had));
    site.set("new", "");
    site.heal();
    watch.expect("ADDED", "new");
}

#[test]
fn a_watcher_that_stops_reading_holds_nobody_up_and_gets_no_gap() {
    const CHANGES: usize = 60;
    let site = Site::privileged();
    let path = site.path("configmaps");
    let from = after(&site.local.get(&path).ok());
    let (mut stalled, mut lively) = (
        site.local.watch(&path, &from),
        site.local.watch(&path, &from),
    );
    let mut versions = Vec::new();
    for _ in 0..CHANGES {
        versions.push(version(&site.set("large", &noise(200_000))));
        assert_eq!(versions.last(), Some(&version(&lively.change()["object"])));
    }

    for expected in versions {
        let event = stalled.change();
        if event["type"] == "ERROR" {
            assert_eq!(event["object"]["code"], 410);
            return;
        }
        assert_eq!(version(&event["object"]), expected);
    }
}

#[test]
fn watchers_of_one_question_share_one_upstream_watch() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let from = after(&site.local.get(&path).ok());
    let watches: Vec<_> = (0..10).map(|_| site.local.watch(&path, &from)).collect();
    site.set("a", "");
    for mut watch in watches {
        watch.expect("ADDED", "a");
    }

    let mut upstream = site.cluster.requests_by(&site.user());
    upstream
        .retain(|event| event["verb"] == "watch" && event["objectRef"]["namespace"] == site.name);
    assert_eq!(upstream.len(), 1, "{upstream:?}");
    assert_eq!(
        upstream[0]["userAgent"],
        concat!("holdfast/", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn more_watches_than_one_connection_carries_all_get_their_events() {
    let site = Site::privileged();
    let lease = site.add_lease();
    let names: Vec<_> = (0..150).map(|index| format!("item-{index}")).collect();
    let watch = |name: &String| site.local.watch(&site.only("configmaps", name), "");
    let watches: Vec<_> = names.iter().map(watch).collect();
    for (name, mut watch) in names.iter().zip(watches) {
        site.set(name, "");
        watch.expect("ADDED", name);
    }
    site.local
        .patch(&lease, &json!({"spec": {"holderIdentity": "renewed"}}))
        .ok();
    eventually("the renewal arrives", || {
        site.admin.get(&lease).text().contains("renewed")
    });
}
