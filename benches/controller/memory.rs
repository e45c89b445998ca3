//! The controller's resident memory while it reads a large cluster and rewrites every pod's tolerations.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::fleet::{self, DURATION_SECONDS, NODES, POD_BYTES, PODS, for_each};
use crate::harness::chart::Release;
use crate::harness::cluster::Cluster;
use crate::harness::controller::Controller;
use crate::harness::fake_pod::UNREACHABLE;
use crate::harness::http::Client;
use crate::harness::objects::{after, name, named, toleration_seconds};
use crate::harness::settings::setting;
use crate::harness::wait::within;

const LIMIT_KIB: u64 = 100 << 10;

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
            assert_eq!(toleration_seconds(pod, UNREACHABLE), Some(DURATION_SECONDS));
            rewritten.insert(name(pod).to_owned());
            position = after(pod);
        }
    }
}

/// Returns whether it stayed within its limit.
pub fn run(program: &str) -> bool {
    let (nodes, pods) = (setting("NODES", 1000), setting("PODS", 30_000));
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
    for_each(nodes, |index| {
        _ = admin.post(NODES, &fleet::node(index, true)).expect(201)
    });
    for_each(pods, |index| {
        _ = admin.post(PODS, &fleet::pod(index, nodes)).expect(201)
    });
    let first = admin.get(&format!("{PODS}?limit=1")).ok();
    let bytes = first["items"][0].to_string().len();
    assert!(bytes >= POD_BYTES, "a pod has only {bytes} bytes");
    println!(
        "{nodes} nodes and {pods} pods of {bytes} bytes, made in {:.0?}",
        start.elapsed()
    );

    let mut controller = Controller::new(&release.account_kubeconfig());
    controller.program = program.into();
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
    peak <= LIMIT_KIB
}
