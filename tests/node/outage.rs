//! The main job: the node loses the cloud, and perhaps its power, and its pods carry on.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::Value;

use crate::harness::lab::{AGENT_URL, Lab};
use crate::harness::objects::names;
use crate::harness::wait::eventually;

pub const PODS_RETURN: Duration = Duration::from_secs(10);
const HEAL_IS_NOTICED: Duration = Duration::from_secs(10);
const CUT_IS_NOTICED: Duration = Duration::from_secs(15);
/// The cloud gives up on a silent node after two missed heartbeats, to keep the tests short.
const IMPATIENT_CLOUD: (&str, &str) = ("LAB_GRACE", "25s");
const DEMO_SERVICE: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 96, 0, 80), 80);

#[test]
fn pods_return_after_a_reboot_while_the_link_drops_packets() {
    reboot_without_the_cloud("drop", "", "--wait=false");
}

#[test]
fn pods_return_after_a_reboot_while_the_link_resets_connections() {
    reboot_without_the_cloud("reject", "", "--force");
}

#[test]
fn pods_return_after_a_reboot_when_clients_use_watch_list() {
    reboot_without_the_cloud("drop", "WatchListClient=true", "--wait=false");
}

/// `deletion` is kubectl's flag for the pod that is deleted during the outage.
fn reboot_without_the_cloud(cut: &str, gates: &'static str, deletion: &str) {
    let mut lab = Lab::start(&[IMPATIENT_CLOUD, ("LAB_GATES", gates)]);
    // Through the agent kube-proxy acts as the node, which may not read EndpointSlices unaided.
    lab.kubectl(
        "create clusterrolebinding proxy --clusterrole=system:node-proxier --group=system:nodes",
    );
    lab.run(&["kube-proxy", AGENT_URL]);
    lab.write_on_node("data/index.html", "from a local volume");
    lab.apply("node/manifests/local-volume.yaml");
    lab.apply("node/manifests/doomed.yaml");
    lab.add_static_pod("node/manifests/static.yaml");
    let demo = start_demo(&lab);
    let mut pages: BTreeSet<_> = [&demo, "from a local volume", "static", "doomed"]
        .map(String::from)
        .into();
    lab.await_pages(&pages);
    await_service(&lab, &demo);

    lab.run(&["cut", cut]);
    lab.power_off();
    lab.power_on(&pages, PODS_RETURN);

    lab.kubectl(&format!("delete pod doomed {deletion}"));
    lab.await_condition("node/edge-1", "Ready", "Unknown");
    assert_eq!(lab.pages(), pages, "the pods did not last the outage");

    lab.run(&["heal"]);
    lab.await_link("up", HEAL_IS_NOTICED);
    lab.await_condition("node/edge-1", "Ready", "True");
    lab.apply("node/manifests/newcomer.yaml");
    pages.remove("doomed");
    pages.insert("newcomer".into());
    lab.await_pages(&pages);
    eventually("the deleted pod has left the cloud", || {
        lab.kubectl("get pod doomed --ignore-not-found").is_empty()
    });
    // The demo pod has a new address, which must have gone to the cloud and on to kube-proxy.
    await_service(&lab, &demo);

    lab.run(&["cut", cut]);
    lab.power_off();
    lab.power_on(&pages, PODS_RETURN);
    let pods = lab.ask_agent("/api/v1/pods?fieldSelector=spec.nodeName%3Dedge-1");
    assert_eq!(
        names(&pods),
        ["demo", "keeper", "newcomer", "static-edge-1"]
    );
    assert!(!lab.log("kubelet").contains("lab: kubelet exited"));
}

/// Starts the demo pod, and returns its page: a ConfigMap, two Secrets and the token's length.
pub fn start_demo(lab: &Lab) -> String {
    lab.apply("lab/pod.yaml");
    let mut page = None;
    eventually("the demo pod serves", || {
        let start = "hello from-a-volume from-the-environment token=";
        page = lab.pages().into_iter().find(|page| page.starts_with(start));
        page.is_some()
    });
    page.unwrap()
}

#[track_caller]
fn await_service(lab: &Lab, page: &str) {
    eventually("the demo pod answers through its Service", || {
        lab.fetch(DEMO_SERVICE, "/")
            .is_some_and(|served| served == page)
    });
}

#[test]
fn a_node_that_boots_with_only_loopback_runs_its_pods_and_goes_online_by_itself() {
    let mut lab = Lab::start(&[]);
    let mut pages = BTreeSet::from([start_demo(&lab)]);

    lab.power_off();
    lab.run(&["unplug"]);
    lab.power_on(&pages, PODS_RETURN);

    lab.run(&["plug"]);
    lab.await_link("up", HEAL_IS_NOTICED);
    lab.apply("node/manifests/newcomer.yaml");
    pages.insert("newcomer".into());
    lab.await_pages(&pages);
}

/// kubelet sends only differences, so a patch that the agent swallowed could be lost for good.
#[test]
fn a_pod_that_turned_ready_offline_turns_ready_in_the_cloud() {
    let lab = Lab::start(&[("LAB_V", "3")]);
    lab.apply("node/manifests/gated.yaml");
    eventually("the cloud has the pod running", || {
        lab.kubectl("get pod gated -o jsonpath={.status.phase}") == "Running"
    });

    // The worst moment, since the next renewal is furthest.
    let renewal =
        || lab.kubectl("get leases -n kube-node-lease -o jsonpath={.items[*].spec.renewTime}");
    let last = renewal();
    eventually("the Lease is renewed", || renewal() != last);
    lab.run(&["cut", "drop"]);
    lab.await_link("down", CUT_IS_NOTICED);
    lab.write_on_node("gate/open", "");
    eventually("kubelet's patch to Ready is accepted", || {
        lab.log("kubelet").lines().any(is_accepted_ready_status)
    });
    assert_eq!(lab.condition("pod/gated", "Ready"), "False");

    lab.run(&["heal"]);
    lab.await_condition("pod/gated", "Ready", "True");
}

/// kubelet logs each status that was accepted, as JSON, at level 3.
fn is_accepted_ready_status(line: &str) -> bool {
    let accepted = line.split_once("Status for pod updated successfully");
    let json = accepted.and_then(|(_, rest)| rest.split_once(" status="));
    let status = json.and_then(|(_, json)| serde_json::from_str::<Value>(json).ok());
    status.is_some_and(|status| status["containerStatuses"][0]["ready"] == true)
}
