//! One node with all the kinds of pod that are hard to bring back, through graceful shutdowns, a
//! power cut and a new address.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::cloud::Cloud;
use crate::csi_driver::{CsiDriver, PAGE};
use crate::harness::lab::{AGENT_URL, Lab, turn};
use crate::harness::objects::{DURATION, condition, items, toleration_seconds};
use crate::harness::wait::{PATIENCE, eventually, within};
use crate::logind::{self, Logind};
use crate::{csi, device_plugin, services};

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const NEW_ADDRESS: &str = "10.77.0.3";

#[test]
fn real_pods_return_offline_after_shutdowns_and_a_power_cut_at_a_new_address() {
    let mut lab = Lab::new(None, &logind::SETTINGS);
    let logind = lab.boot_after(Logind::start);
    let plugins = (CsiDriver::start(&lab), device_plugin::start(&lab, 1));
    services::install_cluster_parts(&lab);
    lab.apply("node/manifests/cluster-dns.yaml");
    lab.add_dns(&services::DNS_VALUES);
    services::start_shop(&lab);
    csi::add_pod_with_volume(&lab);
    lab.apply("node/manifests/replaced.yaml");
    lab.apply("node/manifests/real-pods.yaml");
    await_all(&lab, "10.77.0.2");
    let _cloud = lab.inside("cloud", || Cloud::start(&lab, &[]));
    lab.kubectl(&format!("annotate node edge-1 {DURATION}=1h"));
    let is_protected = |pod: &Value| toleration_seconds(pod, NOT_READY).is_none_or(|it| it == 3600);
    eventually("the pods are protected", || {
        pods(&lab).iter().all(is_protected)
    });
    eventually("the check passes", || {
        lab.holdfast("check")["ready"] == true
    });
    let before = uids(&lab);

    logind.shut_down(&lab);
    drop(plugins);
    eventually(
        "the cloud has heard that the pods are not ready, and the plugins gone",
        || {
            let devices = lab
                .kubectl(r"get node edge-1 -o jsonpath={.status.allocatable.devices\.test/camera}");
            devices == "0"
                && pods(&lab)
                    .iter()
                    .all(|pod| condition(pod, "Ready")["status"] == "False")
        },
    );
    eventually("the Node is tainted", || {
        lab.kubectl("get node edge-1 -o jsonpath={.spec.taints}")
            .contains("NoExecute")
    });
    for pod in pods(&lab) {
        assert!(
            pod["status"]["phase"] == "Running" && is_protected(&pod),
            "{pod}"
        );
    }
    lab.run(&["cut", "reject"]);
    lab.await_link("down", PATIENCE);
    lab.run(&["cut"]);
    drop(reboot(&mut lab, "10.77.0.2"));
    let plugins = reboot(&mut lab, NEW_ADDRESS);
    logind.shut_down(&lab);
    drop(plugins);
    let _plugins = reboot(&mut lab, NEW_ADDRESS);

    lab.run(&["heal"]);
    eventually("the cloud has every pod ready at the new address", || {
        let is_current = |pod: &Value| {
            condition(pod, "Ready")["status"] == "True" && pod["status"]["hostIP"] == NEW_ADDRESS
        };
        pods(&lab).iter().all(is_current)
    });
    assert_eq!(uids(&lab), before);
    await_all(&lab, NEW_ADDRESS);
}

#[test]
fn the_cloud_replaces_the_pods_of_a_cancelled_shutdown_and_of_a_cordoned_node() {
    let mut lab = Lab::new(None, &logind::SETTINGS);
    let logind = lab.boot_after(Logind::start);
    lab.kubectl(&format!("annotate node edge-1 {DURATION}=1h"));
    let script = "trap exit TERM; sleep 9999 & wait";
    lab.run(&[
        "kubectl",
        "create",
        "deployment",
        "web",
        "--image=localhost/busybox:lab",
        "--",
        "sh",
        "-c",
        script,
    ]);
    let phases = || {
        BTreeSet::from_iter(
            pods(&lab)
                .iter()
                .map(|pod| pod["status"]["phase"].as_str().unwrap().to_owned()),
        )
    };
    let runs = || {
        pods(&lab)
            .iter()
            .any(|pod| condition(pod, "Ready")["status"] == "True")
    };
    eventually("it runs", runs);

    logind.shut_down(&lab);
    eventually("it is not ready", || !runs());
    assert_eq!(phases(), BTreeSet::from(["Running".into()]));
    logind.cancel();
    eventually("its replacement runs", || runs() && pods(&lab).len() == 2);

    lab.kubectl("cordon edge-1");
    eventually("the agent has heard", || {
        lab.ask_agent("/api/v1/nodes/edge-1")["spec"]["unschedulable"] == true
    });
    logind.shut_down(&lab);
    eventually("the cloud has heard of its end", || {
        !phases().contains("Running")
    });
}

/// The plugins come after kubelet, and run until the result is dropped.
fn reboot(lab: &mut Lab, address: &str) -> impl Sized + use<> {
    lab.power_off();
    lab.run(&["address", address]);
    let turn = turn();
    lab.start_agent("service", &[]);
    lab.run(&["node-up", AGENT_URL]);
    services::await_services(lab);
    drop(turn);
    let plugins = (CsiDriver::start(lab), device_plugin::start(lab, 1));
    await_all(lab, address);
    plugins
}

#[track_caller]
fn await_all(lab: &Lab, address: &str) {
    let pages = BTreeSet::from([PAGE, "front", "empty", "allowed", "served"].map(String::from));
    within(PATIENCE * 2, "the pods serve", || {
        lab.pages().is_superset(&pages)
    });
    eventually(
        "the Service on the host's network answers with the box's address",
        || {
            lab.exec("client", "timeout 2 wget -qO- http://gateway")
                .as_deref()
                == Ok(address)
        },
    );
}

fn pods(lab: &Lab) -> Vec<Value> {
    items(
        &serde_json::from_str(
            &lab.kubectl("get pods -A --field-selector=spec.nodeName=edge-1 -o json"),
        )
        .unwrap(),
    )
    .into()
}

fn uids(lab: &Lab) -> Vec<Value> {
    pods(lab)
        .iter()
        .map(|pod| pod["metadata"]["uid"].clone())
        .collect()
}
