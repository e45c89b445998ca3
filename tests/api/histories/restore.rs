//! What a random run leaves out: views at a version that a restored server has reached again.

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::http::query;
use crate::harness::link::Shape;
use crate::harness::objects::{after, items, version};
use crate::harness::site::Site;

fn value(list: &Value) -> &Value {
    &items(list)[0]["data"]["value"]
}

#[test]
fn a_restore_that_one_view_notices_is_not_forgotten_by_any() {
    let mut site = Site::prepare(Cluster::start(&[]));
    site.link.shape(Some(Shape::MOBILE));
    site.grant(&site.user());
    site.agent.flag("--flush-interval", "60s");
    site.set("a", "backed up");
    site.cluster.back_up();
    site.set("a", "lost");
    let (watched, all) = (site.only("configmaps", "a"), site.path("configmaps"));
    let (idle, pods) = (query(&all, "labelSelector=!x"), site.path("pods"));
    let mut site = site.started();
    let still_idle = query(&all, "labelSelector=!y");
    site.local.get(&idle).ok();
    site.local.get(&still_idle).ok();
    let list = site.local.get(&watched).ok();
    let mut watch = site.local.watch(&watched, &after(&list));
    site.cluster.advance_to(version(&list) + 500);
    site.add_pod("lost", json!({}));
    let late = site.local.get(&pods).ok();
    let mut late_watch = site.local.watch(&pods, &after(&late));

    site.cut();
    site.cluster.restore();
    site.cluster.advance_to(version(&list));
    // The server's cache must have reached that version too.
    site.admin.get(&all).ok();
    assert!(site.cluster.revision() < version(&late));
    site.heal();
    late_watch.expect_gone();

    watch.expect_gone();
    let any = query(&watched, "resourceVersion=0");
    assert_eq!(value(&site.local.get(&any).ok()), "backed up");
    // This one was not followed at the time.
    let first = site
        .local
        .watch(&idle, "resourceVersion=0")
        .expect("ADDED", "a");
    assert_eq!(first["data"]["value"], "backed up");

    // And this one did not exist.
    let unseen = query(&pods, "labelSelector=!x&watch=true&timeoutSeconds=30");
    site.local.get(&query(&unseen, &after(&late))).refused(410);

    // A kill must not bring back a version that the server may since have reached again.
    site.reboot_offline();
    assert!(items(&site.local.get(&pods).ok()).is_empty());
    assert_eq!(value(&site.local.get(&idle).ok()), "backed up");

    // Nor may it make the agent forget its doubt.
    site.heal();
    let mut watch = site.local.watch(&still_idle, "resourceVersion=0");
    assert_eq!(watch.expect("ADDED", "a")["data"]["value"], "backed up");
}
