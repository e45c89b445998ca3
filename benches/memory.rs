//! The agent's resident memory under three loads at once: hundreds of watches with the Lease still
//! flowing, a 50 MB list, and readers that have stopped reading. `cargo bench --bench memory`

#![allow(clippy::unwrap_used)]

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use harness::http::query;
use harness::objects::{after, items, noise, secret};
use harness::site::Site;

const LIMIT_KIB: u64 = 20 << 10;
const WATCHES: usize = 500;
const OBJECTS: usize = 2500;
const OBJECT_BYTES: usize = 20_000;

/// Every other object is incompressible; the rest read like configuration files.
fn content(index: usize) -> String {
    if index.is_multiple_of(2) {
        return noise(OBJECT_BYTES);
    }
    let mut text = String::new();
    while text.len() < OBJECT_BYTES {
        let (host, port) = (fastrand::u8(..), fastrand::u16(..));
        text +=
            &format!("- name: sensor-{port}\n  address: 10.0.0.{host}:{port}\n  interval: 30s\n");
    }
    text
}

/// Opens the watches, each on an object of its own as kubelet's are, and keeps them open while the
/// list is read, changed and read again.
fn load(site: &Site) {
    let name = |index| format!("watched-{index}");
    let watch = |index| {
        let path = site.only("secrets", &name(index));
        site.local.watch(&path, &after(&site.local.get(&path).ok()))
    };
    let mut watches: Vec<_> = (0..WATCHES).map(watch).collect();
    report(&format!("{WATCHES} watches"), site.agent.memory("VmRSS"));

    let path = site.path("configmaps");
    let reply = site.local.timeout(Duration::from_secs(300)).get(&path);
    println!(
        "{:<24}{:>8.1} MB",
        "list size",
        reply.body.len() as f64 / 1e6
    );
    let list = reply.ok();
    assert_eq!(items(&list).len(), OBJECTS);

    let _stalled_watch = site.local.watch(&path, &after(&list));
    let _stalled_list = site
        .local
        .open("GET", &query(&path, "resourceVersion=0"), &[])
        .unwrap();
    let mut lively = site.local.watch(&path, &after(&list));
    for index in 0..OBJECTS / 2 {
        let name = format!("item-{index}");
        site.set(&name, &content(index));
        lively.expect("MODIFIED", &name);
    }
    assert_eq!(items(&site.local.get(&path).ok()).len(), OBJECTS);

    for (index, watch) in watches.iter_mut().enumerate() {
        site.create("secrets", &secret(&name(index), "password"));
        watch.expect("ADDED", &name(index));
    }
    report("under every load", site.agent.memory("VmRSS"));
}

fn report(what: &str, kib: u64) {
    println!("{what:<24}{:>8.1} MiB", kib as f64 / 1024.0);
}

fn main() -> ExitCode {
    let site = Site::privileged();
    let lease = site.add_lease();
    report("idle", site.agent.memory("VmRSS"));
    for index in 0..OBJECTS {
        site.set(&format!("item-{index}"), &content(index));
    }

    let mut renewals = Vec::new();
    thread::scope(|scope| {
        let load = scope.spawn(|| load(&site));
        while !load.is_finished() {
            let start = Instant::now();
            let patch = json!({"spec": {"leaseTransitions": renewals.len()}});
            site.local.patch(&lease, &patch).ok();
            renewals.push(start.elapsed());
            let in_cloud = site.admin.get(&lease).ok();
            assert_eq!(in_cloud["spec"]["leaseTransitions"], renewals.len() - 1);
            thread::sleep(Duration::from_millis(100)); // the pace of the renewals
        }
    });

    let peak = site.agent.memory("VmHWM");
    report("peak", peak);
    report("limit", LIMIT_KIB);
    renewals.sort();
    let (count, median, slowest) = (
        renewals.len(),
        renewals[renewals.len() / 2],
        renewals[renewals.len() - 1],
    );
    println!("Lease: {count} renewals, median {median:.1?}, slowest {slowest:.1?}");
    // kubelet gives up on a renewal after 10 s.
    if peak > LIMIT_KIB || slowest > Duration::from_secs(10) {
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
