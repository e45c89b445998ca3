//! Lists and gets: the server's own answers online, and the same ones offline.

use std::io::Read;

use serde_json::{Value, json};

use crate::harness::http::{Client, JSON, query};
use crate::harness::objects::{after, items, named, names, noise, version, widget_definition};
use crate::harness::site::{DEFINITIONS, Site};
use crate::harness::wait::eventually;

/// The items of a list, less the two fields that the server leaves out of some and not others.
fn bare_items(list: &Value) -> Vec<Value> {
    let mut items = items(list).to_vec();
    for item in &mut items {
        item.as_object_mut()
            .unwrap()
            .retain(|field, _| field != "kind" && field != "apiVersion");
    }
    items
}

/// The names in every page of a list. All pages must be of one version.
fn page_through(client: &Client, path: &str, limit: usize) -> Vec<String> {
    let path = query(path, &format!("limit={limit}"));
    let mut page = client.get(&path).ok();
    let (first, mut all) = (version(&page), Vec::new());
    loop {
        assert_eq!(version(&page), first);
        all.extend(names(&page).into_iter().map(str::to_owned));
        match page["metadata"]["continue"].as_str() {
            None | Some("") => return all,
            Some(token) => {
                let token: String = form_urlencoded::byte_serialize(token.as_bytes()).collect();
                page = client.get(&format!("{path}&continue={token}")).ok();
            }
        }
    }
}

#[test]
fn online_answers_equal_the_servers_own() {
    let site = Site::privileged();
    for name in ["b", "a-b", "a", "a.b"] {
        site.set(name, "quotes \" <tags> & \u{e9}\u{2028}");
    }
    site.add_pod("web", json!({}));
    eventually("the pod is listed", || {
        !items(&site.local.get(&site.pods()).ok()).is_empty()
    });

    for path in [
        site.path("configmaps"),
        site.only("configmaps", "a"),
        site.only("secrets", "none"),
        site.pods(),
    ] {
        for parameters in ["", "limit=500", "limit=500&resourceVersion=0"] {
            let path = query(&path, parameters);
            let (ours, theirs) = (site.local.get(&path).ok(), site.direct.get(&path).ok());
            assert_eq!(bare_items(&ours), bare_items(&theirs), "{path}");
            assert_eq!(ours["kind"], theirs["kind"], "{path}");
            assert_eq!(ours["apiVersion"], theirs["apiVersion"], "{path}");
        }
    }
    for path in [
        site.path("configmaps/a"),
        site.path("pods/web"),
        site.node(),
    ] {
        assert_eq!(
            site.local.get(&path).ok(),
            site.direct.get(&path).ok(),
            "{path}"
        );
    }
}

#[test]
fn online_refusals_equal_the_servers_own() {
    let site = Site::privileged();
    for path in [
        site.path("configmaps/absent"),
        site.path("configmaps?labelSelector=a%20in%20"),
        site.path("configmaps?fieldSelector=spec.colour%3Dred"),
        site.path("configmaps?limit=1&continue=nonsense"),
        site.path("configmaps?resourceVersion=soon"),
        site.path("configmaps?resourceVersionMatch=Exact"),
        site.path("configmaps?watch=true&sendInitialEvents=true"),
        site.path("sprockets"),
        "/apis/absent.test/v1/widgets".to_owned(),
    ] {
        let (ours, theirs) = (site.local.get(&path), site.direct.get(&path));
        assert_eq!(
            (ours.status, ours.text().trim()),
            (theirs.status, theirs.text().trim()),
            "{path}"
        );
    }
}

#[test]
fn a_read_of_the_latest_state_sees_the_write_just_before_it() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let _watch = site.local.watch(&path, "");
    for round in 0..20 {
        let written = site.set("counter", &round.to_string());
        let list = site.local.get(&path).ok();
        assert_eq!(list["items"][0]["data"], written["data"]);
        assert!(version(&list) >= version(&written));
        assert_eq!(
            site.local.get(&site.path("configmaps/counter")).ok(),
            written
        );
    }
}

#[test]
fn an_exact_version_is_not_answered_with_a_newer_one() {
    let site = Site::privileged();
    let old = site.set("a", "old");
    site.set("a", "new");
    let path = site.path("configmaps");
    let _watch = site.local.watch(&path, "");
    let exact = format!("{path}?resourceVersionMatch=Exact&{}", after(&old));
    assert_eq!(site.local.get(&exact).ok()["items"][0]["data"], old["data"]);

    site.cut();
    assert_eq!(
        site.local.get(&path).ok()["items"][0]["data"]["value"],
        "new"
    );
    assert_ne!(site.local.get(&exact).status, 200);
}

#[test]
fn each_selector_keeps_its_own_set_and_no_other_is_guessed() {
    let mut site = Site::privileged();
    for (name, labels) in [
        ("a", json!({"a": "x"})),
        ("b", json!({"b": "x"})),
        ("both", json!({"a": "x", "b": "x"})),
        ("neither", json!({})),
    ] {
        site.create(
            "configmaps",
            &json!({"metadata": {"name": name, "labels": labels}}),
        );
    }
    let [a, b] =
        ["a", "b"].map(|key| site.path(&format!("configmaps?labelSelector={key}+in+%28x%29")));
    let _watches = [&a, &b].map(|path| site.local.watch(path, &after(&site.local.get(path).ok())));

    site.reboot_offline();
    assert_eq!(names(&site.local.get(&a).ok()), ["a", "both"]);
    assert_eq!(names(&site.local.get(&b).ok()), ["b", "both"]);
    site.local.get(&site.path("configmaps")).refused(503);
    site.local
        .get(&site.path("configmaps/neither"))
        .refused(503);
}

#[test]
fn a_list_that_was_empty_stays_an_empty_list() {
    let mut site = Site::privileged();
    let paths = [
        "/apis/node.k8s.io/v1/runtimeclasses",
        "/apis/storage.k8s.io/v1/csidrivers",
        &site.add_widgets(),
    ]
    .map(|path| query(path, "labelSelector=absent"));
    let online = paths.each_ref().map(|path| site.local.get(path).ok());

    site.reboot_offline();
    for (path, online) in paths.iter().zip(online) {
        let offline = site.local.get(path).ok();
        assert_eq!(offline["items"], json!([]), "{path}");
        assert_eq!(offline["kind"], online["kind"]);
        assert!(version(&offline) >= version(&online));
    }
}

#[test]
fn a_list_that_was_read_in_pages_can_be_paged_through_offline() {
    let mut site = Site::privileged();
    let mut expected = Vec::new();
    for index in 0..600 {
        // Not served, which spares the shared server 600 watch caches.
        let mut definition = widget_definition(&format!("g{index:03}.{}.test", site.name), false);
        definition["metadata"]["labels"] = json!({"site": site.name});
        site.admin.post(DEFINITIONS, &definition).ok();
        expected.push(definition["metadata"]["name"].as_str().unwrap().to_owned());
    }
    let path = format!("{DEFINITIONS}?labelSelector=site%3D{}", site.name);
    assert_eq!(page_through(&site.local, &path, 500), expected);

    site.reboot_offline();
    for limit in [500, 77] {
        assert_eq!(page_through(&site.local, &path, limit), expected);
    }
}

#[test]
fn a_first_page_alone_is_never_passed_off_as_the_whole_list() {
    let mut site = Site::privileged();
    for name in ["a", "b", "c"] {
        site.set(name, "");
    }
    let path = site.path("configmaps");
    site.local.get(&query(&path, "limit=1")).ok();

    site.reboot_offline();
    match site.local.get(&path) {
        reply if reply.status == 200 => assert_eq!(names(&reply.ok()), ["a", "b", "c"]),
        reply => drop(reply.refused(503)),
    }
}

#[test]
fn a_list_being_read_slowly_stays_one_version() {
    let site = Site::privileged();
    let old = noise(500_000);
    let all: Vec<_> = (0..24).map(|index| format!("item-{index:02}")).collect();
    for name in &all {
        site.set(name, &old);
    }
    let path = site.path("configmaps");
    let mut watch = site.local.watch(&path, &after(&site.local.get(&path).ok()));

    // 12 MB is more than the sockets hold, so the end is still to be read when it changes.
    let mut unread = site
        .local
        .open("GET", &query(&path, "resourceVersion=0"), &[])
        .unwrap();
    site.set("item-23", "new");
    site.admin.delete(&site.path("configmaps/item-22")).ok();
    watch.expect("MODIFIED", "item-23");
    watch.expect("DELETED", "item-22");

    let mut body = Vec::new();
    unread.read_to_end(&mut body).unwrap();
    let list = serde_json::from_slice(&body).unwrap();
    assert_eq!(names(&list), all);
    assert!(
        items(&list)
            .iter()
            .all(|item| item["data"]["value"] == *old)
    );
}

#[test]
fn a_get_is_answered_offline_from_an_earlier_get_or_list() {
    let mut site = Site::privileged();
    let listed = site.set("listed", "1");
    let got = site.create("serviceaccounts", &named("got"));
    site.local.get(&site.path("configmaps")).ok();
    site.local.get(&site.path("serviceaccounts/got")).ok();
    site.local
        .get(&site.path("serviceaccounts/absent"))
        .refused(404);

    site.reboot_offline();
    assert_eq!(site.local.get(&site.path("configmaps/listed")).ok(), listed);
    assert_eq!(site.local.get(&site.path("serviceaccounts/got")).ok(), got);
    site.local
        .get(&site.path("serviceaccounts/absent"))
        .refused(404);
    site.local
        .get(&site.path("serviceaccounts/default"))
        .refused(503);
    site.local.get(&site.path("serviceaccounts")).refused(503);
}

#[test]
fn the_latest_answer_is_the_one_kept() {
    let mut site = Site::privileged();
    let (list, gone) = (site.path("configmaps"), site.path("configmaps/gone"));
    site.set("gone", "");
    site.set("kept", "old");
    site.local.get(&list).ok();
    site.local.get(&gone).ok();
    site.local.get(&site.path("configmaps/kept")).ok();
    site.admin.delete(&gone).ok();
    let kept = site.set("kept", "new");
    site.local.get(&list).ok();
    site.local.get(&gone).refused(404);

    site.restart_offline();
    assert_eq!(names(&site.local.get(&list).ok()), ["kept"]);
    assert_eq!(site.local.get(&site.path("configmaps/kept")).ok(), kept);
    site.local.get(&gone).refused(404);
}

#[test]
fn a_delete_that_was_only_tried_leaves_the_object_stored() {
    let mut site = Site::privileged();
    let paths = ["tried", "done"].map(|name| {
        site.set(name, "");
        site.path(&format!("configmaps/{name}"))
    });
    for (path, dry_run) in paths.iter().zip([json!(["All"]), json!([])]) {
        site.local.get(path).ok();
        let options = json!({"kind": "DeleteOptions", "apiVersion": "v1", "dryRun": dry_run});
        let options = options.to_string();
        (site.local.send("DELETE", path, JSON, options.as_bytes())).ok();
    }
    site.restart_offline();
    assert_eq!(
        site.local.get(&paths[0]).ok(),
        site.admin.get(&paths[0]).ok()
    );
    site.local.get(&paths[1]).refused(404);
}

#[test]
fn a_list_ahead_of_the_replica_is_told_so_offline() {
    let site = Site::privileged();
    let path = site.path("configmaps");
    let stored = site.local.get(&path).ok();
    site.cut();
    let ahead = after(&site.set("unseen", ""));

    site.local.get(&query(&path, &after(&stored))).ok();
    for parameters in [
        "",
        "&watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true",
    ] {
        let status = site
            .local
            .get(&format!("{path}?{ahead}{parameters}"))
            .refused(504);
        assert_eq!(
            status["details"]["causes"][0]["reason"],
            "ResourceVersionTooLarge"
        );
    }
}
