//! The static agent's resident memory under three loads at once: hundreds of watches with the Lease still
//! flowing, a 50 MB list, and readers that have stopped reading. It fails at a tenth over
//! `benches/baseline`. After `cross/build`: `cargo bench --profile dev --bench memory`

#![allow(clippy::unwrap_used)]

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::env::consts::ARCH;
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use harness::cluster::Cluster;
use harness::http::query;
use harness::objects::{after, items, noise, secret};
use harness::site::Site;

const BASELINE: &str = include_str!("baseline");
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
/// Returns the memory with the watches alone.
fn load(site: &Site) -> u64 {
    let name = |index| format!("watched-{index}");
    let watch = |index| {
        let path = site.only("secrets", &name(index));
        site.local.watch(&path, &after(&site.local.get(&path).ok()))
    };
    let mut watches: Vec<_> = (0..WATCHES).map(watch).collect();
    let with_watches = site.agent.memory("VmRSS");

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
    with_watches
}

fn is_within_baseline((name, kib): (&str, u64)) -> bool {
    let mut lines = BASELINE.lines();
    let baseline = lines.find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    let (bytes, baseline): (u64, u64) = (kib << 10, baseline.unwrap());
    let (mib, share) = (kib as f64 / 1024.0, 100 * bytes / baseline);
    println!("{name:<24}{mib:>8.1} MiB, {bytes} bytes, {share}% of the baseline");
    share < 110
}

fn main() -> ExitCode {
    let root = env!("CARGO_MANIFEST_DIR");
    let agent = format!("{root}/target/{ARCH}-unknown-linux-musl/release/holdfast");
    assert!(Path::new(&agent).exists(), "cross/build makes {agent}");
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    site.agent.program = vec![agent];
    let site = site.started();
    let lease = site.add_lease();
    let idle = site.agent.memory("VmRSS");
    for index in 0..OBJECTS {
        site.set(&format!("item-{index}"), &content(index));
    }

    let mut renewals = Vec::new();
    let watches = thread::scope(|scope| {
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
        load.join().unwrap()
    });

    let peak = site.agent.memory("VmHWM");
    let within = [("idle", idle), ("watches", watches), ("peak", peak)].map(is_within_baseline);
    renewals.sort();
    let (count, median, slowest) = (
        renewals.len(),
        renewals[renewals.len() / 2],
        renewals[renewals.len() - 1],
    );
    println!("Lease: {count} renewals, median {median:.1?}, slowest {slowest:.1?}");
    // kubelet gives up on a renewal after 10 s.
    if within.contains(&false) || slowest > Duration::from_secs(10) {
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
