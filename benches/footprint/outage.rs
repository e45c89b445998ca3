//! What people and plugins wait for in an outage: the commands, offline writes, and their replay.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cloud::{CORE, Cloud};
use crate::harness::lab::turn;
use crate::harness::objects::items;
use crate::harness::process::output;
use crate::harness::reflector::Program;
use crate::harness::scratch;
use crate::harness::wait::{PATIENCE, eventually};
use crate::readers::{Accounts, Readers, through_agent, write_as};
use crate::rig::{Rig, Subject};
use crate::table::{digits, median};

/// Services, each with a slice, and pods.
const SIZES: [(usize, usize); 2] = [(30, 6), (7000, 110)];
const ROUNDS: usize = 5;
const ROUND_TRIP_MS: &str = "300";
const KBIT_PER_SECOND: &str = "10000";
const MERGE_PATCH: &str = "application/merge-patch+json";
const ADDRESS: &str = "example.com/address";

type Rows = Vec<(String, f64)>;

/// Prints the table.
pub fn run(subject: &Subject) {
    let [small, large] = SIZES.map(|(services, pods)| measure(subject, services, pods));
    let [first, second] = SIZES.map(|(services, pods)| format!("{services} Services, {pods} pods"));
    println!("\n| An outage | {first} | {second} |\n|---|---|---|");
    for ((row, small), (_, large)) in small.into_iter().zip(large) {
        let [small, large] = [small * 1e3, large * 1e3].map(digits);
        println!("| {row} | {small} ms | {large} ms |");
    }
}

fn measure(subject: &Subject, services: usize, pods: usize) -> Rows {
    let _mine = turn();
    let mut rig = Rig::new(subject);
    let cloud = Cloud::new(&rig.lab, services);
    cloud.register();
    let made = cloud.add_pods(pods, |_| {});
    let group = "system:serviceaccounts:default";
    cloud.allow(group, &["patch"], &["pods/status"]);
    let accounts = Accounts::new(&cloud);
    // Only the account of a pod on this node has its writes journaled.
    let tokens = format!("{CORE}/serviceaccounts/default/token");
    let issued = cloud.write(("POST", tokens, json!({"spec": {}})));
    let plugin = through_agent("plugin", issued["status"]["token"].as_str().map(Into::into));
    rig.start();
    let readers = Readers::start(&accounts, pods, &rig.edge);
    readers.request_tokens(&made, &rig.edge);
    for index in 0..pods {
        annotate(&rig, &plugin, index, "online");
    }
    rig.settled_usage_since(rig.usage());

    rig.lab.run(&["link", ROUND_TRIP_MS, KBIT_PER_SECOND]);
    rig.lab.run(&["cut", "reject"]);
    eventually("the agent is offline", || rig.log().contains("link-down"));
    let mut rows = commands(&rig);
    let writes = (0..pods).map(|index| annotate(&rig, &plugin, index, "offline"));
    rows.push(("An offline write".into(), median(writes.collect())));
    rows.extend(replay(&rig, &cloud, pods));
    rows
}

/// As a network plugin does for each pod that starts. Returns the seconds that it took.
fn annotate(rig: &Rig, plugin: &Arc<Program>, pod: usize, value: &str) -> f64 {
    let change = json!({"metadata": {"annotations": {ADDRESS: value}}});
    let write = ("PATCH", format!("{CORE}/pods/pod-{pod}/status"), change);
    let began = Instant::now();
    assert!(write_as(plugin, write, MERGE_PATCH, &rig.edge), "pod {pod}");
    began.elapsed().as_secs_f64()
}

fn commands(rig: &Rig) -> Rows {
    let time = |line: &str| {
        let mut command = rig.program();
        command.args(line.split(' '));
        if line == "report" {
            command.arg(scratch::directory().join("report.tar.gz"));
        }
        let began = Instant::now();
        output(&mut command);
        began.elapsed().as_secs_f64()
    };
    let lines = "status,check,pods,events,cache,cache services,report".split(',');
    Vec::from_iter(lines.map(|line| {
        let times = (0..ROUNDS).map(|_| time(line));
        (format!("`holdfast {line}`"), median(times.collect()))
    }))
}

/// From the link's return, until the cloud has the first write and until it has all.
fn replay(rig: &Rig, cloud: &Cloud, pods: usize) -> Rows {
    rig.lab.run(&["heal"]);
    let healed = Instant::now();
    let replayed = || {
        let list = cloud.write(("GET", format!("{CORE}/pods"), json!({})));
        let has_it = |pod: &&Value| pod["metadata"]["annotations"][ADDRESS] == "offline";
        items(&list).iter().filter(has_it).count()
    };
    let until = |count: usize| {
        while replayed() < count {
            assert!(healed.elapsed() < PATIENCE, "{} replayed", replayed());
            sleep(Duration::from_millis(50));
        }
        healed.elapsed().as_secs_f64()
    };
    vec![
        ("Replay, until the first write".into(), until(1)),
        ("Replay, until the last".into(), until(pods)),
    ]
}
