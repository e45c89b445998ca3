//! What kubelet is shown is on flash first, unless the disk is bad: that must not take an
//! online node down. These need root only for the disk, so the test plays kubelet.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::cluster::Cluster;
use crate::harness::disk::Disk;
use crate::harness::http::query;
use crate::harness::objects::{after, items, names, noise};
use crate::harness::site::Site;
use crate::harness::wait::{PATIENCE, eventually};

/// How long the agent waits for a commit.
const STALL: Duration = Duration::from_secs(5);
/// Long enough for any answer that does not wait for the disk.
const PROMPT: Duration = Duration::from_secs(2);

/// A site with the pod `web`, which mounts the ConfigMap `config`. Its agent has not been started.
fn site() -> Site {
    let site = Site::prepare(Cluster::shared());
    site.set("config", "first");
    let volumes = json!([{"name": "config", "configMap": {"name": "config"}}]);
    site.add_pod("web", json!({"volumes": volumes}));
    eventually("the node may read its ConfigMap", || {
        site.direct.answers(&site.only("configmaps", "config"))
    });
    site
}

fn site_on(disk: &Disk) -> Site {
    let mut site = site();
    site.agent.root = disk.path.join("root");
    site
}

/// Lists and watches as kubelet does, and passes on each changed object as it arrives.
fn follow(site: &Site, path: &str) -> Receiver<Value> {
    let list = site.local.get(&query(path, "resourceVersion=0")).ok();
    assert_eq!(items(&list).len(), 1, "{list}");
    let watch = query(path, &format!("watch=true&{}", after(&list)));
    let response = site.local.open("GET", &watch, &[]).unwrap();
    assert_eq!(response.status, 200);
    let (sender, objects) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = BufReader::new(response).lines().map_while(Result::ok);
        lines.try_for_each(|line| {
            let mut event: Value = serde_json::from_str(&line).unwrap();
            sender.send(event["object"].take()).ok()
        })
    });
    objects
}

fn follow_config(site: &Site) -> Receiver<Value> {
    follow(site, &site.only("configmaps", "config"))
}

fn label_pod(site: &Site, step: &str) {
    let patch = json!({"metadata": {"labels": {"step": step}}});
    site.admin.patch(&site.path("pods/web"), &patch).ok();
}

fn step(pod: &Value) -> &Value {
    &pod["metadata"]["labels"]["step"]
}

/// Changes the ConfigMap in the cloud, and sees the change arrive.
#[track_caller]
fn deliver(site: &Site, changes: &Receiver<Value>, value: &str) {
    site.set("config", value);
    let changed = changes
        .recv_timeout(STALL + PROMPT)
        .expect("the change is delivered");
    assert!(
        changed["data"]["value"] == value,
        "{:.300}",
        changed.to_string()
    );
}

/// The pod and the ConfigMap's value, after a power cut and a start without the cloud.
#[track_caller]
fn after_power_cut(site: &mut Site) -> (Value, Value) {
    site.reboot_offline();
    let pods = site.local.get(&site.pods()).ok();
    assert_eq!(names(&pods), ["web"]);
    let config = site.local.get(&site.only("configmaps", "config")).ok();
    (
        pods["items"][0].clone(),
        config["items"][0]["data"]["value"].clone(),
    )
}

fn is_marked_behind(site: &Site) -> bool {
    site.agent.root.join("store/behind").exists()
}

#[track_caller]
fn await_behind(site: &Site) {
    eventually("the log says that the store is behind", || {
        site.agent.log().contains("the store is behind")
    });
}

#[track_caller]
fn await_caught_up(site: &Site) {
    eventually("the store catches up by itself", || {
        let log = site.agent.log();
        let healed = log.matches("the store has caught up").count();
        // Without the comma, the manager's line about lost autonomy would count too.
        healed == log.matches("the store is behind,").count() && !is_marked_behind(site)
    });
}

#[track_caller]
fn assert_online_clients_are_served(site: &Site) {
    let client = site.local.timeout(PROMPT);
    assert_eq!(names(&client.get(&site.pods()).ok()), ["web"]);
    client.get(&site.node()).ok();
    client.get(&site.add_lease()).ok();
    assert!(site.agent.health().answers("/v1/healthz"));
}

#[test]
fn a_change_is_not_delivered_until_its_sync_returns() {
    let disk = Disk::new();
    let mut site = site_on(&disk).started();
    let (pods, config) = (follow(&site, &site.pods()), follow_config(&site));

    let freeze = disk.freeze();
    label_pod(&site, "held");
    site.set("config", "held");
    assert_eq!(pods.recv_timeout(PROMPT).ok(), None);
    assert_eq!(config.try_recv().ok(), None);
    // Nor can it be had by asking afresh, and what is already stored does not wait.
    let cached = query(&site.pods(), "resourceVersion=0");
    let list = site.local.timeout(PROMPT).get(&cached).ok();
    assert_eq!(step(&list["items"][0]), &Value::Null);
    drop(freeze);

    assert_eq!(step(&pods.recv_timeout(PROMPT).unwrap()), "held");
    assert_eq!(
        config.recv_timeout(PROMPT).unwrap()["data"]["value"],
        "held"
    );
    assert!(!site.agent.log().contains("the store is behind"));
    let (pod, value) = after_power_cut(&mut site);
    assert_eq!((step(&pod), &value), (&json!("held"), &json!("held")));
}

#[test]
fn a_disk_that_hangs_delays_one_change_by_five_seconds_and_nothing_after_it() {
    let disk = Disk::new();
    let mut site = site_on(&disk).started();
    let (pods, config) = (follow(&site, &site.pods()), follow_config(&site));

    let freeze = disk.freeze();
    let start = Instant::now();
    label_pod(&site, "late");
    assert_eq!(step(&pods.recv_timeout(STALL + PROMPT).unwrap()), "late");
    assert!(start.elapsed() > STALL - PROMPT, "{:?}", start.elapsed());
    await_behind(&site);
    label_pod(&site, "prompt");
    assert_eq!(step(&pods.recv_timeout(PROMPT).unwrap()), "prompt");
    deliver(&site, &config, "second");
    assert_online_clients_are_served(&site);
    drop(freeze);

    await_caught_up(&site);
    let (pod, value) = after_power_cut(&mut site);
    assert_eq!((step(&pod), &value), (&json!("prompt"), &json!("second")));
}

#[test]
fn a_commit_that_hangs_leaves_a_marker_until_it_is_done() {
    let disk = Disk::new();
    let site = site();
    // Only these files are on the disk that hangs, so the marker can still be written.
    let store = site.agent.root.join("store");
    fs::create_dir_all(&store).unwrap();
    for file in ["boot.redb", "boot.wal"] {
        symlink(disk.path.join(file), store.join(file)).unwrap();
    }
    let site = site.started();
    let pods = follow(&site, &site.pods());
    assert!(!is_marked_behind(&site));

    let freeze = disk.freeze();
    label_pod(&site, "late");
    assert_eq!(step(&pods.recv_timeout(PATIENCE).unwrap()), "late");
    eventually("the marker appears", || is_marked_behind(&site));
    drop(freeze);
    await_caught_up(&site);
}

/// More than fits in the free pages of a new store.
fn large_value() -> String {
    noise(900_000)
}

#[test]
fn a_full_disk_does_not_affect_online_clients_and_heals_when_space_returns() {
    let disk = Disk::new();
    let mut site = site_on(&disk).started();
    let config = follow_config(&site);

    disk.fill();
    deliver(&site, &config, &large_value());
    await_behind(&site);
    eventually("the marker appears", || is_marked_behind(&site));
    let latest = large_value();
    deliver(&site, &config, &latest);
    assert_online_clients_are_served(&site);

    disk.make_room();
    await_caught_up(&site);
    assert!(after_power_cut(&mut site).1 == latest);
}

#[test]
fn changes_keep_coming_when_more_is_unwritten_than_memory_may_hold() {
    let disk = Disk::new();
    let mut site = site_on(&disk).started();
    follow(&site, &site.pods());

    disk.fill();
    let bulky: Vec<_> = (0..12).map(|n| format!("bulky-{n}")).collect();
    for name in &bulky {
        site.set(name, &large_value());
        let volumes = json!([{"name": "bulky", "configMap": {"name": name}}]);
        site.add_pod(name, json!({"volumes": volumes}));
        let path = site.only("configmaps", name);
        eventually("the node may read it", || site.direct.answers(&path));
        assert_eq!(
            names(&site.local.get(&query(&path, "resourceVersion=0")).ok()),
            [name]
        );
    }
    await_behind(&site);
    // The watch may end when the agent stops storing its view. Then kubelet starts another.
    let first = follow_config(&site);
    site.set("config", "second");
    let outcome = first.recv_timeout(PROMPT).err();
    assert_ne!(outcome, Some(mpsc::RecvTimeoutError::Timeout));
    deliver(&site, &follow_config(&site), "third");
    assert_eq!(items(&site.local.get(&site.pods()).ok()).len(), 13);

    disk.make_room();
    await_caught_up(&site);
    site.reboot_offline();
    assert_eq!(items(&site.local.get(&site.pods()).ok()).len(), 13);
    for name in &bulky {
        let stored = site.local.get(&site.only("configmaps", name)).ok();
        assert_eq!(names(&stored), [name]);
    }
}

#[test]
fn pods_that_each_hold_one_large_unwritten_object_leave_room_for_the_others() {
    let disk = Disk::new();
    let site = site_on(&disk).started();
    let watch_as = |account: &str, name: &str| {
        site.grant(&site.add_account(account));
        let pod = site.agent.pod_client().bearer(&site.token(account));
        let path = site.only("configmaps", name);
        pod.watch(&path, &after(&pod.get(&path).ok()))
    };
    site.set("bulky", "");
    let greedy = Vec::from_iter((0..12).map(|n| watch_as(&format!("greedy-{n}"), "bulky")));
    let mut modest = watch_as("modest", "config");

    disk.fill();
    site.set("bulky", &noise(1_000_000));
    eventually("a view is refused", || {
        site.agent.log().contains("the store has no room for it")
    });
    for value in ["second", "third"] {
        let changed = site.set("config", value);
        assert_eq!(modest.expect("MODIFIED", "config"), changed);
    }
    drop(greedy);
}

#[test]
fn what_was_stored_before_the_disk_filled_survives_a_power_cut() {
    let disk = Disk::new();
    let mut site = site_on(&disk).started();
    follow(&site, &site.pods());
    let config = follow_config(&site);

    disk.fill();
    deliver(&site, &config, &large_value());
    await_behind(&site);
    assert!(after_power_cut(&mut site).1 == "first");
}

/// The agent starts with no store on a disk that takes no writes, until `mend`.
fn first_start_on(disk: &Disk, mend: impl FnOnce()) {
    let mut site = site_on(disk).started();
    follow(&site, &site.pods());
    deliver(&site, &follow_config(&site), "second");
    assert_online_clients_are_served(&site);
    await_behind(&site);

    mend();
    await_caught_up(&site);
    assert_eq!(after_power_cut(&mut site).1, "second");
}

#[test]
fn a_first_start_on_a_full_disk_serves_online_and_stores_once_it_can() {
    let disk = Disk::new();
    disk.fill();
    first_start_on(&disk, || disk.make_room());
}

#[test]
fn a_first_start_on_a_read_only_disk_serves_online_and_stores_once_it_can() {
    let disk = Disk::new();
    disk.remount("ro");
    first_start_on(&disk, || disk.remount("rw"));
}

#[test]
fn a_disk_that_comes_back_read_only_still_serves_offline_and_then_online() {
    let disk = Disk::new();
    let mut site = site_on(&disk).started();
    follow(&site, &site.pods());
    follow_config(&site);
    site.agent.kill();
    disk.remount("ro");
    assert_eq!(after_power_cut(&mut site).1, "first");

    site.heal();
    deliver(&site, &follow_config(&site), "second");
    await_behind(&site);
    disk.remount("rw");
    await_caught_up(&site);
    assert_eq!(after_power_cut(&mut site).1, "second");
}
