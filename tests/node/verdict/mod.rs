//! What ran before runs again, or `check` said that it would not. Each node has pods from the
//! [`catalogue`], is asked, and reboots without the cloud.

mod catalogue;
pub mod registry;

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use crate::device_plugin;
use crate::harness::cluster::has_release;
use crate::harness::lab::{AGENT_URL, Lab, turn};
use crate::harness::objects::{DURATION, items};
use crate::harness::settings::{seed, setting};
use crate::harness::wait::{PATIENCE, eventually, throughout, within};
use crate::logind::{self, Logind};
use catalogue::{Case, Mishap};
use registry::Registry;

const PODS_PER_NODE: usize = 20;
/// A pod that kubelet refuses is offered again within this time.
const ANOTHER_TRY: Duration = Duration::from_secs(30);
/// The warnings that say that a pod may stay down.
const RISKS: [&str; 3] = ["missing", "restartPolicy", "shutdown"];

#[derive(Clone, Copy, Debug)]
enum Ending {
    PowerCut,
    ShutdownOnline,
    ShutdownOffline,
}

#[test]
fn no_pod_stays_down_unnamed_and_none_that_is_named_as_an_obstacle_comes_back() {
    let first = setting("HOLDFAST_FIRST_CASE", 0);
    for node in first..first + setting("HOLDFAST_PODS", PODS_PER_NODE).div_ceil(PODS_PER_NODE) {
        let mut rng = Rng::with_seed(seed() << 32 | node as u64);
        let cases = Vec::from_iter((0..PODS_PER_NODE).map(|index| Case::generate(index, &mut rng)));
        let ending = [
            Ending::PowerCut,
            Ending::ShutdownOnline,
            Ending::ShutdownOffline,
        ][node % 3];
        let moves = rng.bool();
        println!(
            "seed {}, node {node}: {ending:?}, new address: {moves}",
            seed()
        );
        run(&cases, ending, moves);
    }
}

fn run(cases: &[Case], ending: Ending, moves: bool) {
    // Kubernetes 1.35 has this gate on, and releases before 1.33 lack it.
    let gate = ("LAB_GATES", "KubeletEnsureSecretPulledImages=true");
    let settings = Vec::from_iter(
        logind::SETTINGS
            .into_iter()
            .chain(has_release(33).then_some(gate)),
    );
    let mut lab = Lab::new(None, &settings);
    let logind = lab.boot_after(Logind::start);
    let (registry, plugin) = (
        Registry::start(&lab),
        device_plugin::start(&lab, cases.len()),
    );
    lab.kubectl(&format!("annotate node edge-1 {DURATION}=1h"));
    start_and_strike(&lab, cases);
    let verdict = lab.holdfast("check");

    match ending {
        Ending::PowerCut => {}
        Ending::ShutdownOnline => logind.shut_down(&lab),
        Ending::ShutdownOffline => {
            lab.run(&["cut", "reject"]);
            lab.await_link("down", PATIENCE);
            logind.shut_down(&lab);
        }
    }
    lab.run(&["cut"]);
    lab.power_off();
    drop((registry, plugin));
    fs::remove_dir_all(lab.dir.join("node/lib/started")).unwrap();
    if moves {
        lab.run(&["address", "10.77.0.3"]);
    }

    let obstacles = named(cases, &verdict["obstacles"], |_, _| true);
    let is_a_risk = |case: &Case, kind: &str| {
        RISKS.contains(&kind) || (kind == "devices" && case.kind == "Pod")
    };
    let excused = &obstacles | &named(cases, &verdict["warnings"], is_a_risk);
    let expected = Vec::from_iter(cases.iter().filter(|case| !excused.contains(&case.name)));
    let _context = Context(&lab.dir.clone(), cases, &verdict);
    let turn = turn();
    lab.start_agent("service", &[]);
    lab.run(&["node-up", AGENT_URL]);
    let _plugin = device_plugin::start(&lab, cases.len());
    within(PATIENCE * 2, "every pod that was not named is back", || {
        expected
            .iter()
            .all(|case| started(&lab).contains(&case.name))
    });
    drop(turn);
    throughout(ANOTHER_TRY, "no obstacle is back", || {
        started(&lab).is_disjoint(&obstacles)
    });
    let (back, warned) = (started(&lab).len(), excused.len() - obstacles.len());
    println!(
        "{back} of {} pods came back; {} obstacles and {warned} warnings",
        cases.len(),
        obstacles.len()
    );
    assert!(!obstacles.is_empty() && !expected.is_empty());
}

/// Returns once the agent has heard of every mishap.
fn start_and_strike(lab: &Lab, cases: &[Case]) {
    let _turn = turn();
    cases.iter().for_each(|case| case.create(lab));
    let runnable = cases
        .iter()
        .filter(|case| case.mishap != Mishap::ImageNeverPulled)
        .count();
    let pods = || serde_json::from_str::<Value>(&lab.kubectl("get pods -o json")).unwrap();
    let count =
        |test: &dyn Fn(&Value) -> bool| items(&pods()).iter().filter(|pod| test(pod)).count();
    within(PATIENCE * 2, "the pods run", || {
        count(&|pod| pod["status"]["phase"] == "Running") == runnable
    });
    cases.iter().for_each(|case| case.strike(lab));
    let rolled = cases
        .iter()
        .filter(|case| case.mishap == Mishap::CutInMidRollout)
        .count();
    eventually("the rollouts have begun", || {
        count(&|pod| pod["metadata"]["deletionTimestamp"].is_string()) == rolled
    });
    // A list with no version is of the latest state.
    let by_name = |resource: &str, case: &Case| {
        format!(
            "/api/v1/namespaces/default/{resource}?fieldSelector=metadata.name%3D{}",
            case.name
        )
    };
    for case in cases {
        for resource in ["secrets", "configmaps"] {
            lab.fetch(
                (std::net::Ipv4Addr::LOCALHOST, 10261),
                &by_name(resource, case),
            );
        }
    }
    lab.ask_agent("/api/v1/nodes?fieldSelector=metadata.name%3Dedge-1");
    lab.ask_agent("/api/v1/pods?fieldSelector=spec.nodeName%3Dedge-1");
}

/// The cases that findings name, of those that `count`.
fn named(
    cases: &[Case],
    findings: &Value,
    counts: impl Fn(&Case, &str) -> bool,
) -> BTreeSet<String> {
    let names = |case: &Case, finding: &Value| {
        finding["pods"].to_string().contains(&case.name)
            && counts(case, finding["kind"].as_str().unwrap())
    };
    let is_named = |case: &&Case| {
        findings
            .as_array()
            .unwrap()
            .iter()
            .any(|finding| names(case, finding))
    };
    cases
        .iter()
        .filter(is_named)
        .map(|case| case.name.clone())
        .collect()
}

fn started(lab: &Lab) -> BTreeSet<String> {
    let marks = fs::read_dir(lab.dir.join("node/lib/started"))
        .into_iter()
        .flatten()
        .flatten();
    marks
        .map(|mark| mark.file_name().into_string().unwrap())
        .collect()
}

/// Says at a failure what each case was, whether it is back, and what `check` said.
struct Context<'a>(&'a std::path::Path, &'a [Case], &'a Value);

impl Drop for Context<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for case in self.1 {
                let is_back = self.0.join("node/lib/started").join(&case.name).exists();
                println!("{} {case:?}", if is_back { "back" } else { "DOWN" });
            }
            println!("{}", self.2);
        }
    }
}
