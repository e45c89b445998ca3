//! The lab's real node: kubelet, kube-proxy and running pods behind the agent.

use std::fs;
use std::sync::Barrier;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::cloud::{Cloud, PODS, REFERENCE_SERVICES};
use crate::harness::lab::{AGENT_URL, turn};
use crate::harness::process::{cpu_seconds, output};
use crate::harness::wait::{PATIENCE, eventually, within};
use crate::rig::{DAY, Rig, Subject, finish};
use crate::table::{Figures, Measure::*};

/// The least that the server grants. kubelet renews a token after four fifths of its life.
const TOKEN_SECONDS: u64 = 600;
const USUAL_RENEWALS_A_DAY: f64 = DAY / (0.8 * 3607.0);
const SAMPLE: Duration = Duration::from_secs(10);
const SLICE_UPDATES: usize = 500;

pub fn run(subject: &Subject, quiet: &Barrier) -> Figures {
    let mine = turn();
    let mut rig = Rig::new(subject);
    let cloud = Cloud::new(&rig.lab, REFERENCE_SERVICES);
    rig.start();
    rig.lab.run(&["node-up", AGENT_URL]);
    rig.lab.run(&["kube-proxy", AGENT_URL]);
    rig.lab.apply("lab/pod.yaml");
    eventually("the first pod serves", || !rig.lab.pages().is_empty());
    drop(mine);
    rig.settled_usage_since(rig.usage());

    let mine = turn();
    let power_on = power_on_offline(&mut rig);
    rig.lab.run(&["heal"]);
    cloud.add_pods(PODS, |spec| {
        let token = json!({"path": "token", "expirationSeconds": TOKEN_SECONDS});
        spec["automountServiceAccountToken"] = false.into();
        spec["volumes"].as_array_mut().unwrap().push(
            json!({"name": "token", "projected": {"sources": [{"serviceAccountToken": token}]}}),
        );
        (spec["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap())
        .push(json!({"name": "token", "mountPath": "/token"}));
    });
    await_running(&rig, PODS + 1);
    drop(mine);
    rig.settled_usage_since(rig.usage());

    quiet.wait();
    let (kubelet, proxy) = (process(&rig, "kubelet"), process(&rig, "kube-proxy"));
    let (began, kubelet_before) = (Instant::now(), cpu_seconds(kubelet));
    let flash = flash_a_day(&rig);
    let kubelet_cpu = (cpu_seconds(kubelet) - kubelet_before) / began.elapsed().as_secs_f64() * DAY;
    quiet.wait();

    let _mine = turn();
    let before = cpu_seconds(proxy);
    let updates = cloud.slice_updates().take(SLICE_UPDATES);
    finish(&cloud.runtime, cloud.pace(20.0, updates));
    Figures::from([
        (PowerOn, power_on),
        (TokenFlash, flash),
        (KubeletCpu, kubelet_cpu),
        (KubeletMemory, resident(kubelet)),
        (
            ProxyCpu,
            (cpu_seconds(proxy) - before) / SLICE_UPDATES as f64,
        ),
        (ProxyMemory, resident(proxy)),
    ])
}

pub fn await_running(rig: &Rig, pods: usize) {
    within(PATIENCE * 5, "the pods run", || {
        let running = "get pods --field-selector=status.phase=Running -oname";
        rig.lab.kubectl(running).lines().count() == pods
    });
}

fn power_on_offline(rig: &mut Rig) -> f64 {
    rig.stop(false);
    rig.lab.power_off();
    rig.lab.run(&["cut", "drop"]);
    let began = Instant::now();
    rig.launch();
    rig.lab.run(&["node-up", AGENT_URL]);
    // Any page will do: it tells of the pod's token, which yurthub makes up when offline.
    eventually("the pod serves again", || !rig.lab.pages().is_empty());
    began.elapsed().as_secs_f64()
}

/// Counts so far.
#[derive(Clone, Copy)]
struct Sample {
    flash: f64,
    renewals: usize,
    relists: usize,
}

/// Watches for a token's life. A renewal costs what was written above the rate of the samples with
/// none in or just before them. Samples with a relist say nothing of that, and count as idle.
fn flash_a_day(rig: &Rig) -> f64 {
    let sample = || Sample {
        flash: rig.disk.written_bytes() as f64,
        renewals: token_requests(rig),
        relists: rig.relists(),
    };
    let mut samples = vec![sample()];
    let began = Instant::now();
    while began.elapsed().as_secs() < TOKEN_SECONDS {
        sleep((SAMPLE * samples.len() as u32).saturating_sub(began.elapsed()));
        samples.push(sample());
    }
    let (first, last) = (samples[0], samples[samples.len() - 1]);
    let renewals = last.renewals - first.renewals;
    assert!(renewals >= PODS, "only {renewals} tokens were renewed");

    let plain = (samples.windows(3)).filter(|three| three[0].relists == three[2].relists);
    let (calm, renewing): (Vec<_>, Vec<_>) =
        plain.partition(|three| three[0].renewals == three[2].renewals);
    let written = |three: &&[Sample]| three[2].flash - three[1].flash;
    let renewed = |three: &&[Sample]| three[2].renewals - three[1].renewals;
    let usual = calm.iter().map(written).sum::<f64>() / calm.len() as f64;
    let above = renewing.iter().map(written).sum::<f64>() - usual * renewing.len() as f64;
    let each = above.max(0.0) / renewing.iter().map(renewed).sum::<usize>() as f64;
    let idle = (last.flash - first.flash - each * renewals as f64) / began.elapsed().as_secs_f64();
    idle * DAY + each * PODS as f64 * USUAL_RENEWALS_A_DAY
}

fn token_requests(rig: &Rig) -> usize {
    let log = rig.lab.log("audit");
    let marks = [
        "/default/serviceaccounts/default/token\"",
        "ResponseComplete",
    ];
    let is_one = |line: &&str| marks.iter().all(|mark| line.contains(mark));
    log.lines().filter(is_one).count()
}

fn process(rig: &Rig, name: &str) -> u32 {
    let mut list = std::process::Command::new("ip");
    let network = rig.lab.network("edge");
    let pids = output(
        list.args(["netns", "pids"])
            .arg(network.file_name().unwrap()),
    );
    let is_it = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|found| found.trim() == name)
    };
    pids.lines().find(is_it).expect(name).parse().unwrap()
}

fn resident(pid: u32) -> f64 {
    crate::harness::process::memory(pid, "VmRSS") as f64 * 1024.0
}
