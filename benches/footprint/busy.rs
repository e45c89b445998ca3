//! The large node in a fleet that never rests, once its write budget has no reserve left.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cloud::{CORE, Cloud, LARGE_SERVICES, PODS, Write};
use crate::harness::objects::{config_map, noise, now, version};
use crate::harness::reflector::SLICES;
use crate::harness::wait::{PATIENCE, within};
use crate::readers::{Accounts, Readers, through_agent};
use crate::rig::{ADMIN, DAY, Rig, Subject};
use crate::table::{Figures, Measure::*};

const NODES: usize = 2000;
const NODE_PERIOD: f64 = 300.0;
/// The parameter tells it from the readers of one Node.
const ALL_NODES: &str = "/api/v1/nodes?labelSelector=";
const MOUNTED: &str = "/api/v1/namespaces/default/configmaps?fieldSelector=metadata.name%3Dpod-0";
/// More than anything but the bulk file writes in a second.
const BATCH_BYTES: u64 = 200_000;

pub fn run(subject: &Subject) -> Figures {
    let mut rig = Rig::new(subject);
    let cloud = Cloud::new(&rig.lab, LARGE_SERVICES);
    cloud.register();
    cloud.add_pods(PODS, |_| {});
    cloud.write_all((0..NODES).map(|index| ("POST", "/api/v1/nodes".into(), node(index))));
    let accounts = Accounts::new(&cloud);
    let flannel = through_agent("flanneld", Some(cloud.token("flannel")));
    let start = |rig: &mut Rig| {
        rig.start();
        let mut readers = Readers::start(&accounts, PODS, &rig.edge);
        readers.add(&flannel, ALL_NODES, &rig.edge);
        readers.await_watching();
        readers
    };

    let readers = start(&mut rig);
    let first_peak = rig.peak();
    spend_the_reserve(&rig, &cloud, &readers);
    let reserve = rig.usage().flash;
    // The large objects that did so are no part of the work, nor is the memory that they took.
    drop(readers);
    rig.stop(true);
    let readers = start(&mut rig);

    let changing = [
        cloud.runtime.spawn(cloud.pace(50.0, cloud.slice_updates())),
        (cloud.runtime).spawn(cloud.pace(NODES as f64 / NODE_PERIOD, node_updates())),
    ];
    // Batches are now many minutes apart, so the rate is taken from the start of one to the next.
    let (first, began) = (await_batch(&rig), rig.usage());
    let second = await_batch(&rig);
    let rate = (second.0 - first.0) as f64 / (second.1 - first.1).as_secs_f64();
    // A day may end just after a batch that has not been paid for.
    let overdraft = (rig.disk.written_bytes() - second.0) as f64;
    let used = rig.usage_since(began);

    assert!(changing.iter().all(|task| !task.is_finished()));
    let last = cloud.write(cloud.slice_updates().next().unwrap());
    readers.await_version(SLICES, version(&last));
    let last = cloud.write(node_updates().next().unwrap());
    readers.await_version(ALL_NODES, version(&last));
    let log = rig.log();
    let forwards = |resource: &str| f64::from(log.contains(&format!("forwarding {resource}")));
    Figures::from([
        (SlicesForwarded, forwards("endpointslices")),
        (NodesForwarded, forwards("nodes")),
        (PeakMemory, rig.memory("VmHWM").max(first_peak)),
        (BusyFlash, reserve + rate * DAY + overdraft),
        (BusyCpu, used.cpu / used.time * DAY),
    ])
}

/// What a boot needs is charged to the budget and never held back, so this takes only a minute.
fn spend_the_reserve(rig: &Rig, cloud: &Cloud, readers: &Readers) {
    let set = |bytes: usize| {
        let object = config_map("pod-0", &noise(bytes));
        let stored = cloud.write(("PUT", format!("{CORE}/configmaps/pod-0"), object));
        readers.await_version(MOUNTED, version(&stored));
    };
    within(PATIENCE * 10, "the budget's reserve is spent", || {
        set(900_000);
        let metrics = rig.lab.fetch(ADMIN, "/metrics");
        metrics
            .unwrap()
            .contains("\nholdfast_store_write_budget_spent 1")
    });
    set(1024);
}

/// Returns after the next one, with what had been written before it, and when.
fn await_batch(rig: &Rig) -> (u64, Instant) {
    let writes_within = |seconds: u64| {
        let before = (rig.disk.written_bytes(), Instant::now());
        sleep(Duration::from_secs(seconds));
        (rig.disk.written_bytes() - before.0 > BATCH_BYTES).then_some(before)
    };
    let start = (0..7200).find_map(|_| writes_within(1));
    while writes_within(10).is_some() {}
    start.expect("the agent writes a batch within two hours")
}

/// With what kubelet and flannel say of a small box that holds a dozen images.
fn node(index: usize) -> Value {
    let hex = |digits: usize| String::from_iter((0..digits).map(|_| fastrand::digit(16)));
    let (name, subnet) = (
        format!("node-{index}"),
        format!("{}.{}", index / 250, index % 250),
    );
    // A fleet runs the same few images.
    let mut random = fastrand::Rng::with_seed(1);
    let images = (0..12).map(|image| {
        let digest = String::from_iter((0..64).map(|_| random.digit(16)));
        let names = [format!("@sha256:{digest}"), ":1.2.3".into()];
        let names = names.map(|end| format!("registry.example/fleet/image-{image}{end}"));
        json!({"names": names, "sizeBytes": random.u32(..)})
    });
    let resources = json!({"cpu": "4", "memory": "3884324Ki", "pods": "110", "ephemeral-storage": "30450552Ki"});
    json!({
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/arch": "arm64", "kubernetes.io/os": "linux", "kubernetes.io/hostname": name},
            "annotations": {
                "flannel.alpha.coreos.com/backend-type": "vxlan",
                "flannel.alpha.coreos.com/backend-data": json!({"VNI": 1, "VtepMAC": hex(12)}).to_string(),
                "flannel.alpha.coreos.com/public-ip": format!("172.16.{subnet}"),
                "volumes.kubernetes.io/controller-managed-attach-detach": "true",
            },
        },
        "spec": {"podCIDR": format!("11.{subnet}.0/24")},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": conditions(),
            "addresses": [{"type": "InternalIP", "address": format!("172.16.{subnet}")}, {"type": "Hostname", "address": name}],
            "nodeInfo": {
                "machineID": hex(32), "systemUUID": hex(32), "bootID": hex(32),
                "kernelVersion": "6.12.0", "osImage": "Debian GNU/Linux 13", "kubeletVersion": "v1.34.3",
                "containerRuntimeVersion": "containerd://2.1.0", "operatingSystem": "linux", "architecture": "arm64",
            },
            "images": Vec::from_iter(images),
        },
    })
}

fn conditions() -> Value {
    let all = [
        (
            "MemoryPressure",
            "False",
            "KubeletHasSufficientMemory",
            "kubelet has sufficient memory available",
        ),
        (
            "DiskPressure",
            "False",
            "KubeletHasNoDiskPressure",
            "kubelet has no disk pressure",
        ),
        (
            "PIDPressure",
            "False",
            "KubeletHasSufficientPID",
            "kubelet has sufficient PID available",
        ),
        (
            "Ready",
            "True",
            "KubeletReady",
            "kubelet is posting ready status",
        ),
    ];
    Value::from_iter(all.map(|(kind, status, reason, message)| {
        json!({
            "type": kind, "status": status, "reason": reason, "message": message,
            "lastHeartbeatTime": now(), "lastTransitionTime": "2026-01-01T00:00:00Z",
        })
    }))
}

fn node_updates() -> impl Iterator<Item = Write> + Send {
    (0..NODES).cycle().map(|index| {
        let report = json!({"status": {"conditions": conditions()}});
        (
            "PATCH",
            format!("/api/v1/nodes/node-{index}/status"),
            report,
        )
    })
}
