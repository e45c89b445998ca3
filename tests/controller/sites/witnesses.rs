//! What the cloud makes of a silent node.

use std::time::Duration;

use serde_json::{Value, json};

use super::{CLOUD, PATIENCE_SECONDS, site};
use crate::harness::fake_pod::FakePod;
use crate::harness::site_node::SiteNode;
use crate::harness::wait::{eventually, throughout};

const LONG_ENOUGH: Duration = Duration::from_secs(3 * PATIENCE_SECONDS);

fn silence(node: &SiteNode) -> Value {
    node.node.get()["metadata"]["annotations"]["holdfast/silence"].take()
}

fn events(node: &SiteNode, reason: &str) -> usize {
    let all = CLOUD.plane.events(&node.node.name);
    all.iter().filter(|event| event["reason"] == reason).count()
}

/// On the Node, in one event, and in the metric.
#[track_caller]
fn await_shown(node: &SiteNode, state: &str, reason: &str) {
    let (name, site) = (&node.node.name, node.node.name.split('-').next().unwrap());
    let series = format!(r#"holdfast_node_silence{{node="{name}",site="{site}",state="{state}"}}"#);
    eventually(&format!("{name} is shown as {state}"), || {
        silence(node) == state
            && events(node, reason) == 1
            && CLOUD.controller.metric(&series) == Some(1.0)
    });
}

fn protected_pod(node: &SiteNode, suffix: &str, fields: &Value) -> FakePod {
    let pod = node
        .node
        .pod_with(&format!("{}{suffix}", node.node.name), fields);
    eventually("the pod is protected", || {
        pod.toleration_seconds() == [None; 2]
    });
    pod
}

#[test]
fn a_dead_nodes_pods_move_early_but_for_one_that_keeps_its_lease() {
    let [mut dead, _one, _other] = site("burnt");
    let pod = protected_pod(&dead, "", &json!({}));
    let leases = json!({"metadata": {"annotations": {"holdfast/offline-leases": "true"}}});
    let leader = protected_pod(&dead, "-leader", &leases);
    dead.switch_off();
    await_shown(&dead, "dead", "Dead");
    eventually("the pod is evicted", || pod.evicted());
    assert_eq!(events(&dead, "AutonomyEndedEarly"), 1);
    assert!(leader.ready() && !leader.evicted() && leader.toleration_seconds() == [None; 2]);

    dead.agent.start();
    dead.heal();
    eventually("its marks are gone", || {
        let annotations = dead.node.get()["metadata"]["annotations"].to_string();
        !annotations.contains("holdfast/silence") && !annotations.contains("holdfast/early-end")
    });
    protected_pod(&dead, "-again", &json!({}));
}

#[test]
fn nothing_moves_from_a_node_that_is_cut_off_or_from_a_silent_site() {
    let site = site::<3>("island");
    let pods = site
        .each_ref()
        .map(|node| protected_pod(node, "", &json!({})));
    site[0].cut();
    await_shown(&site[0], "cut_off", "CutOff");
    site[1..].iter().for_each(SiteNode::cut);
    for node in &site {
        await_shown(node, "silent_site", "SilentSite");
    }
    throughout(LONG_ENOUGH, "the pods stay", || {
        pods.iter().all(|pod| pod.ready() && !pod.evicted())
    });
    assert_eq!(site.each_ref().map(|node| events(node, "Dead")), [0; 3]);
}

#[test]
fn a_witness_whose_agent_is_gone_cannot_give_up_a_node_by_its_last_testimony() {
    let [mut dead, mut stuck, _other] = site("stale");
    let pod = protected_pod(&dead, "", &json!({}));
    dead.agent.kill();
    eventually("the witness has testified", || {
        let testimony = stuck.node.get()["metadata"]["annotations"]["holdfast/site-peers"].take();
        testimony
            .as_str()
            .is_some_and(|it| it.contains(r#""stale-0":false"#))
    });
    stuck.agent.kill();
    dead.switch_off();
    await_shown(&dead, "dead", "Dead");
    throughout(LONG_ENOUGH, "the pod stays", || {
        pod.ready() && !pod.evicted()
    });
    stuck.agent.start();
    eventually("the pod is evicted", || pod.evicted());
}
