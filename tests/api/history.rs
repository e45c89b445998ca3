//! Servers whose past is not what the replica remembers. Each test has a cluster of its own.

use serde_json::json;

use crate::harness::cluster::Cluster;
use crate::harness::link::Link;
use crate::harness::objects::{after, name, names, version};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};

#[test]
fn a_pod_deleted_beyond_the_watch_history_goes_and_stays_gone() {
    let mut site = Site::prepare(Cluster::start(&[])).started();
    site.add_pod("deleted", json!({}));
    site.add_pod("kept", json!({}));
    let mut watch = site
        .local
        .watch(&site.pods(), &after(&site.local.get(&site.pods()).ok()));

    site.cut();
    site.remove_pod("deleted");
    site.set("moves-the-version-on", "");
    site.cluster.stop();
    site.cluster.resume();
    site.heal();
    let event = watch.change();
    let deleted = event["type"] == "DELETED" && name(&event["object"]) == "deleted";
    assert!(deleted || event["object"]["code"] == 410, "{event}");
    let relist = format!("{}&resourceVersion=0", site.pods());
    assert_eq!(names(&site.local.get(&relist).ok()), ["kept"]);

    site.reboot_offline();
    assert_eq!(names(&site.local.get(&relist).ok()), ["kept"]);
    assert_ne!(site.local.get(&site.path("pods/deleted")).status, 200);
}

#[test]
fn a_server_restored_from_a_backup_is_followed_back_in_time() {
    let site = Site::prepare(Cluster::start(&[]));
    site.add_pod("backed-up", json!({}));
    site.cluster.back_up();
    let mut site = site.started();
    for round in 0..200 {
        site.set("moves-the-version-on", &round.to_string());
    }
    site.add_pod("lost", json!({}));
    let before = site.local.get(&site.pods()).ok();
    let mut watch = site.local.watch(&site.pods(), &after(&before));

    site.cut();
    site.cluster.restore();
    assert!(version(&site.add_pod("new", json!({}))) < version(&before));
    site.heal();
    watch.expect_gone();
    let relist = format!("{}&resourceVersion=0", site.pods());
    assert_eq!(names(&site.local.get(&relist).ok()), ["backed-up", "new"]);
    // If another view noticed the restore during that list, one more follows, and ends any watch.
    site.add_pod("newer", json!({}));
    eventually("the view follows again", || {
        names(&site.local.get(&relist).ok()).len() == 3
    });
    let list = site.local.get(&relist).ok();
    let mut watch = site.local.watch(&site.pods(), &after(&list));
    site.add_pod("newest", json!({}));
    watch.expect("ADDED", "newest");

    site.reboot_offline();
    assert_eq!(
        names(&site.local.get(&relist).ok()),
        ["backed-up", "new", "newer", "newest"]
    );
}

#[test]
fn nothing_of_a_history_that_a_restore_has_abandoned_is_served() {
    let site = Site::prepare(Cluster::start(&[]));
    site.grant(&site.user());
    site.set("changed", "backed up");
    site.cluster.back_up();
    let mut site = site.started();
    let paths =
        ["configmaps/changed", "configmaps/abandoned", "configmaps"].map(|it| site.path(it));
    for restore in [Cluster::restore, Cluster::restore_bumped] {
        site.cluster.advance_to(site.cluster.revision() + 100);
        site.set("changed", "abandoned");
        site.set("abandoned", "");
        let label = json!({"metadata": {"labels": {"history": "abandoned"}}});
        site.local.patch(&site.node(), &label).ok();
        paths
            .iter()
            .for_each(|path| drop(site.local.get(path).ok()));

        site.cut();
        restore(&site.cluster);
        site.heal();
        // No client asks, and yet each becomes the server's answer again.
        site.await_stored(PATIENCE, |offline| {
            let [changed, abandoned, list] = paths.each_ref().map(|path| offline.get(path));
            [changed.status, abandoned.status, list.status] == [200, 404, 200]
                && changed.ok()["data"]["value"] == "backed up"
                && names(&list.ok()) == ["changed"]
        });
    }
    site.reboot_offline();
    assert_eq!(site.local.get(&paths[0]).ok()["data"]["value"], "backed up");
}

#[test]
fn another_cluster_is_never_served_the_old_ones_data() {
    let mut site = Site::privileged();
    site.add_pod("old", json!({}));
    site.set("old", "");
    site.local.get(&site.pods()).ok();
    site.local.get(&site.path("configmaps")).ok();
    assert!(site.agent.terminate().success());

    let mut other = Site::prepare_as(Cluster::start(&[]), &site.name);
    other.add_pod("new", json!({}));
    other.agent.root = site.agent.root.clone();
    let mut other = other.started();
    let pods = format!("{}&resourceVersion=0", other.pods());
    assert_eq!(names(&other.local.get(&pods).ok()), ["new"]);
    eventually("the change is reported", || {
        other.agent.log().contains("cluster")
    });

    other.reboot_offline();
    assert_eq!(names(&other.local.get(&pods).ok()), ["new"]);
    other.local.get(&other.path("configmaps")).refused(503);
}

#[test]
fn a_moved_server_and_a_renewed_certificate_keep_the_replica() {
    let mut site = Site::privileged();
    site.set("kept", "");
    site.local.get(&site.path("configmaps")).ok();
    site.agent.kill();

    site.link = Link::to(site.cluster.address);
    let renewed = site
        .cluster
        .authority
        .issue(&format!("/O=system:nodes/CN={}", site.user()));
    site.agent.configure(&renewed.kubeconfig(&site.link.url()));
    site.agent.start();
    site.agent.await_link("up", PATIENCE);
    site.local.get(&site.pods()).ok();

    site.reboot_offline();
    assert_eq!(
        names(&site.local.get(&site.path("configmaps")).ok()),
        ["kept"]
    );
}
