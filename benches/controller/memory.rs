//! The controller's resident memory while it reads a large cluster and rewrites every pod's
//! tolerations. `cargo bench --bench controller`; `NODES` and `PODS` in the environment resize it.

#![allow(clippy::unwrap_used)]

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::{Value, json};

use harness::chart::Release;
use harness::cluster::Cluster;
use harness::controller::Controller;
use harness::fake_pod::UNREACHABLE;
use harness::http::Client;
use harness::objects::DURATION;
use harness::objects::{after, name, named, noise, now, toleration_seconds};
use harness::wait::within;

const LIMIT_KIB: u64 = 100 << 10;
const POD_BYTES: usize = 6 << 10;
const WRITERS: usize = 4;
const PODS: &str = "/api/v1/namespaces/default/pods";

fn size(variable: &str, default: usize) -> usize {
    env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

fn node(index: usize) -> Value {
    let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now(), "lastTransitionTime": now()});
    json!({
        "metadata": {"name": format!("edge-{index}"), "annotations": {DURATION: "1h"}},
        "status": {"conditions": [ready]},
    })
}

/// With what the server adds it is [`POD_BYTES`] of JSON.
fn pod(index: usize, nodes: usize) -> Value {
    let settings: Vec<_> = (0..8)
        .map(|index| json!({"name": format!("SETTING_{index}"), "value": noise(300)}))
        .collect();
    json!({
        "metadata": {
            "name": format!("inference-5d8f7c9b64-{index:05}"),
            "labels": {"app": "inference", "pod-template-hash": "5d8f7c9b64"},
            "annotations": {"example.com/settings": noise(1000)},
        },
        "spec": {
            "nodeName": format!("edge-{}", index % nodes),
            "containers": [{"name": "main", "image": "inference:1.0", "env": settings}],
        },
    })
}

fn create(admin: &Client, path: &str, count: usize, object: impl Fn(usize) -> Value + Sync) {
    thread::scope(|scope| {
        for first in 0..WRITERS {
            let object = &object;
            scope.spawn(move || {
                for index in (first..count).step_by(WRITERS) {
                    admin.post(path, &object(index)).expect(201);
                }
            });
        }
    });
}

fn await_rewrites(admin: &Client, mut position: String, pods: usize) {
    let mut rewritten = BTreeSet::new();
    while rewritten.len() < pods {
        // The server ends a watch that falls behind.
        let mut watch = admin.watch(PODS, &position);
        while rewritten.len() < pods
            && let Some(event) = watch.event()
        {
            let pod = &event["object"];
            assert_eq!(event["type"], "MODIFIED", "{pod}");
            assert_eq!(toleration_seconds(pod, UNREACHABLE), Some(3600));
            rewritten.insert(name(pod).to_owned());
            position = after(pod);
        }
    }
}

fn main() -> ExitCode {
    let (nodes, pods) = (size("NODES", 1000), size("PODS", 30_000));
    let cluster = Cluster::start(&[]);
    let (admin, release) = (&cluster.admin, Release::on(&cluster));
    release.install(&[]);
    admin
        .post(
            "/api/v1/namespaces/default/serviceaccounts",
            &named("default"),
        )
        .ok();
    let start = Instant::now();
    create(admin, "/api/v1/nodes", nodes, node);
    create(admin, PODS, pods, |index| pod(index, nodes));
    let first = admin.get(&format!("{PODS}?limit=1")).ok();
    let bytes = first["items"][0].to_string().len();
    assert!(bytes >= POD_BYTES, "a pod has only {bytes} bytes");
    println!(
        "{nodes} nodes and {pods} pods of {bytes} bytes, made in {:.0?}",
        start.elapsed()
    );

    let mut controller = Controller::new(&release.account_kubeconfig());
    let (health, daemon, start) = (controller.client(), controller.spawn(), Instant::now());
    let report = |what: &str, kib: u64| {
        println!(
            "{what:<24}{:>8.1} MiB after {:.0?}",
            kib as f64 / 1024.0,
            start.elapsed()
        );
    };
    within(Duration::from_secs(600), "the controller is ready", || {
        daemon.assert_running();
        health.answers("/readyz")
    });
    report("listed", daemon.memory("VmRSS"));

    await_rewrites(admin, after(&first), pods);
    report("every pod rewritten", daemon.memory("VmRSS"));
    health.get("/metrics").expect(200);

    let peak = daemon.memory("VmHWM");
    report("peak", peak);
    println!("{:<24}{:>8} MiB", "limit", LIMIT_KIB >> 10);
    ExitCode::from(u8::from(peak > LIMIT_KIB))
}
