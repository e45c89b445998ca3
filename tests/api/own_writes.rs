//! An identity never reads something older than it has had, or than its own write.

use std::thread;

use serde_json::{Value, json};

use crate::front::{Fault, Front, HOLD};
use crate::harness::cluster::Cluster;
use crate::harness::http::{Client, PROTOBUF, query};
use crate::harness::objects::{after, config_map, items, name, names};
use crate::harness::site::Site;
use crate::harness::wait::PATIENCE;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::{self, SERVICES, add_service, allow_verbs};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

/// The client of a pod that may do anything.
fn app(site: &Site) -> Client {
    site.grant(&site.add_account("app"));
    site.local.bearer(&site.token("app"))
}

fn behind_a_front() -> (Site, Front) {
    let mut site = Site::prepare(Cluster::shared());
    let front = Front::before(&mut site, 0);
    (site.started(), front)
}

/// Each ConfigMap as `NAME=VALUE`.
fn values(list: &Value) -> Vec<String> {
    let each = |it: &Value| format!("{}={}", name(it), it["data"]["value"].as_str().unwrap());
    items(list).iter().map(each).collect()
}

fn set_to(value: &str) -> Value {
    json!({"data": {"value": value}})
}

/// Lists, writes by every verb, and loses power as soon as the last is answered.
fn assert_reads_its_writes(mut site: Site, app: &Client) {
    let path = site.path("configmaps");
    for name in ["deleted", "patched", "put", "untouched"] {
        site.set(name, "old");
    }
    app.get(&path).ok();
    app.get(&format!("{path}/put")).ok();
    app.patch(&format!("{path}/patched"), &set_to("new")).ok();
    app.put(&format!("{path}/put"), &config_map("put", "new"))
        .ok();
    app.post(&path, &config_map("created", "new")).ok();
    app.delete(&format!("{path}/deleted")).ok();

    site.reboot_offline();
    assert_eq!(
        values(&app.get(&path).ok()),
        ["created=new", "patched=new", "put=new", "untouched=old"]
    );
    for name in ["created", "patched", "put"] {
        assert_eq!(
            app.get(&format!("{path}/{name}")).ok()["data"]["value"],
            "new"
        );
    }
    app.get(&format!("{path}/deleted")).refused(404);
}

#[test]
fn a_pod_that_lists_reads_its_own_writes_after_a_power_cut() {
    let site = Site::stock();
    let app = app(&site);
    assert_reads_its_writes(site, &app);
}

#[test]
fn so_does_one_that_watches() {
    let site = Site::stock();
    let app = app(&site);
    let _watch = app.watch(&site.path("configmaps"), "");
    assert_reads_its_writes(site, &app);
}

#[test]
fn so_does_one_that_may_not_watch() {
    let site = Site::stock();
    let verbs = ["list", "get", "create", "update", "patch", "delete"];
    allow_verbs(
        &site,
        &site.add_account("app"),
        &site.name,
        &["configmaps"],
        &verbs,
    );
    let app = site.local.bearer(&site.token("app"));
    assert_reads_its_writes(site, &app);
}

#[test]
fn a_write_reaches_every_selector_and_form_whatever_its_reply() {
    let mut site = Site::stock();
    let (app, path) = (app(&site), site.path("configmaps"));
    let label = |value: &str| json!({"metadata": {"labels": {"tier": value}}});
    for (name, tier) in [("a", "web"), ("b", "db"), ("c", "cache"), ("d", "cache")] {
        site.set(name, "old");
        site.admin
            .patch(&format!("{path}/{name}"), &label(tier))
            .ok();
    }
    let [web, db] = ["web", "db"].map(|tier| query(&path, &format!("labelSelector=tier%3D{tier}")));
    let (printer, a) = (app.with("accept", TABLE), format!("{path}/a"));
    let read = || {
        let table = printer.get(&path).ok();
        let rows = table["rows"].as_array().unwrap().iter();
        let printed = Vec::from_iter(rows.map(|row| name(&row["object"])));
        let of_a = printer.get(&a).ok()["rows"][0]["object"]["metadata"]["labels"]["tier"].take();
        json!([
            values(&app.get(&web).ok()),
            values(&app.get(&db).ok()),
            printed,
            of_a
        ])
    };
    read();
    app.patch(&a, &label("db")).ok();
    let reply = app
        .with("accept", PROTOBUF)
        .patch(&format!("{path}/b"), &set_to("new"));
    assert!(reply.expect(200).body.starts_with(b"k8s\0"));
    app.delete(&query(&path, "labelSelector=tier%3Dcache")).ok();

    site.reboot_offline();
    assert_eq!(read(), json!([[], ["a=old", "b=new"], ["a", "b"], "db"]));
}

#[test]
fn a_write_to_a_subresource_or_that_ends_a_finalizer_counts_too() {
    let mut site = Site::stock();
    let app = app(&site);
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    site.create(
        "replicationcontrollers",
        &json!({"metadata": {"name": "web"}, "spec": {"template": template}}),
    );
    site.create(
        "configmaps",
        &json!({"metadata": {"name": "held", "finalizers": ["a.test/b"]}}),
    );
    let [web, scale, held, maps] = [
        "replicationcontrollers/web",
        "replicationcontrollers/web/scale",
        "configmaps/held",
        "configmaps",
    ]
    .map(|rest| site.path(rest));
    for path in [&web, &scale, &held, &maps] {
        app.get(path).ok();
    }
    app.patch(&scale, &json!({"spec": {"replicas": 3}})).ok();
    app.delete(&held).ok();
    app.patch(&held, &json!({"metadata": {"finalizers": null}}))
        .ok();

    site.reboot_offline();
    for path in [&web, &scale] {
        assert_eq!(app.get(path).ok()["spec"]["replicas"], 3, "{path}");
    }
    app.get(&held).refused(404);
    assert!(items(&app.get(&maps).ok()).is_empty());
}

#[test]
fn a_write_to_a_shared_resource_is_on_flash_for_its_writer() {
    let mut site = services::prepare(Cluster::shared()).started();
    let (app, path) = (app(&site), site.path("services"));
    add_service(&site, json!({"name": "old"}), json!({}));
    site.local.get(SERVICES).ok();
    app.get(&path).ok();
    let service = json!({"metadata": {"name": "new"}, "spec": {"ports": [{"port": 80}]}});
    app.post(&path, &service).ok();
    app.delete(&format!("{path}/old")).ok();

    site.reboot_offline();
    assert_eq!(names(&app.get(&path).ok()), ["new"]);
}

#[test]
fn a_list_that_cannot_catch_up_with_a_write_is_withheld_until_it_has() {
    let (mut site, front) = behind_a_front();
    let (app, path) = (app(&site), site.path("configmaps"));
    let pod = add_pod_with_tokens(&site, "web");
    site.grant(&format!("system:serviceaccount:{}:default", site.name));
    let issued = request_token(&site, &pod, "");
    let writer = site.local.bearer(token_in(&issued));
    site.set("a", "old");
    for client in [&writer, &app] {
        client.get(&path).ok();
    }
    // The write goes through, and lists and watches fail.
    front.set(Fault {
        codes: vec![503],
        only: Some("/configmaps"),
        but: Some("/configmaps/"),
        ..Fault::default()
    });
    writer.patch(&format!("{path}/a"), &set_to("new")).ok();

    site.reboot_offline();
    writer.get(&path).refused(503);
    assert_eq!(values(&app.get(&path).ok()), ["a=old"]);

    front.set(Fault::default());
    site.heal();
    site.await_stored(PATIENCE, |offline| {
        let reply = offline.bearer(token_in(&issued)).get(&path);
        reply.status != 503 && values(&reply.ok()) == ["a=new"]
    });
}

#[test]
fn what_a_get_has_shown_is_not_undone_by_a_list_or_a_power_cut() {
    let mut site = Site::stock();
    let (app, path) = (app(&site), site.path("configmaps"));
    let [changed, gone] = ["changed", "gone"].map(|name| {
        site.set(name, "old");
        format!("{path}/{name}")
    });
    for path in [&path, &changed] {
        app.get(path).ok();
    }
    site.set("changed", "new");
    site.admin.delete(&gone).ok();
    app.get(&changed).ok();
    app.get(&gone).refused(404);

    site.reboot_offline();
    assert_eq!(app.get(&changed).ok()["data"]["value"], "new");
    assert_eq!(values(&app.get(&path).ok()), ["changed=new"]);
}

#[test]
fn what_one_list_or_watch_has_shown_reaches_the_others_that_hold_it() {
    let mut site = Site::prepare(Cluster::shared());
    site.agent.flag("--flush-interval", "1s");
    let site = site.started();
    site.grant(&site.add_account("app"));
    let (token, all) = (site.token("app"), site.path("configmaps"));
    let app = site.local.bearer(&token);
    let [listed, watched] = ["listed", "watched"].map(|name| {
        site.set(name, "old");
        site.only("configmaps", name)
    });
    let await_new = |path: &str| {
        site.await_stored(PATIENCE, |offline| {
            values(&offline.bearer(&token).get(path).ok())
                .iter()
                .all(|it| it.ends_with("=new"))
        })
    };
    for path in [&listed, &watched] {
        app.get(path).ok();
    }
    site.set("listed", "new");
    let mut watch = app.watch(&all, &after(&app.get(&all).ok()));
    site.set("watched", "new");
    watch.expect("MODIFIED", "watched");
    await_new(&listed);
    await_new(&watched);
}

#[test]
fn an_object_that_leaves_a_selector_can_still_be_got_unless_it_was_deleted() {
    let mut site = Site::stock();
    let (app, path) = (app(&site), site.path("configmaps"));
    for name in ["relabelled", "deleted"] {
        site.create(
            "configmaps",
            &json!({"metadata": {"name": name, "labels": {"a": "1"}}}),
        );
        app.get(&format!("{path}/{name}")).ok();
    }
    let selected = query(&path, "labelSelector=a%3D1");
    let mut watch = app.watch(&selected, &after(&app.get(&selected).ok()));
    let relabel = json!({"metadata": {"labels": {"a": "2"}}});
    let relabelled = site
        .admin
        .patch(&format!("{path}/relabelled"), &relabel)
        .ok();
    site.admin.delete(&format!("{path}/deleted")).ok();
    watch.expect("DELETED", "relabelled");
    watch.expect("DELETED", "deleted");

    site.reboot_offline();
    assert_eq!(app.get(&format!("{path}/relabelled")).ok(), relabelled);
    app.get(&format!("{path}/deleted")).refused(404);
}

#[test]
fn a_reply_that_comes_late_does_not_replace_what_came_after_it() {
    let (mut site, front) = behind_a_front();
    let (app, path) = (app(&site), site.path("configmaps"));
    let overtake = |name: &str, meanwhile: &dyn Fn(&str)| {
        let path = format!("{path}/{name}");
        thread::scope(|scope| {
            scope.spawn(|| app.with(HOLD, "1").get(&path));
            front.await_held();
            meanwhile(&path);
            front.release();
        });
    };
    for name in ["changed", "deleted", "written"] {
        site.set(name, "old");
    }
    overtake("changed", &|path| {
        site.set("changed", "new");
        app.get(path).ok();
    });
    overtake("created", &|path| {
        site.set("created", "new");
        app.get(path).ok();
    });
    overtake("deleted", &|path| {
        site.admin.delete(path).ok();
        app.get(path).refused(404);
    });
    overtake("written", &|path| {
        drop(app.patch(path, &set_to("new")).ok())
    });

    site.restart_offline();
    for name in ["changed", "created", "written"] {
        assert_eq!(
            app.get(&format!("{path}/{name}")).ok()["data"]["value"],
            "new",
            "{name}"
        );
    }
    app.get(&format!("{path}/deleted")).refused(404);
}
