//! What the clients ask: at least one question for each kind of view.

use super::churn::collection;
use super::ledger::{Kind, Object, State};
use crate::harness::cluster::has_release;
use crate::harness::http::{Client, query};
use crate::harness::reflector::kubelets_services;
use crate::harness::site::Site;
use crate::services::{SERVICES, SLICES};

const RED: &str = "labelSelector=colour%3Dred";
const NOT_RED: &str = "labelSelector=colour%20notin%20(red)";

/// The pods in later slots are on another node.
pub const OWN_PODS: usize = 6;

#[derive(Clone)]
pub struct Question {
    pub kind: Kind,
    pub client: Client,
    pub path: String,
    pub metadata_only: bool,
    /// Given an object's slot, and whether it is red.
    selector: fn(usize, bool) -> bool,
}

impl Question {
    pub fn select(&self, slot: usize, object: Option<Object>) -> Option<Object> {
        object.filter(|object| (self.selector)(slot, object.red))
    }

    pub fn answer(&self, state: State) -> State {
        std::array::from_fn(|slot| self.select(slot, state[slot]))
    }
}

pub fn all(site: &Site) -> Vec<Question> {
    use Kind::{ConfigMap, Pod, Service, Slice};
    site.grant(&site.add_account("app"));
    let (node, pod) = (
        &site.local,
        &site.agent.pod_client().bearer(&site.token("app")),
    );
    let ask = |kind, client: &Client, path: &str, selector| Question {
        kind,
        client: client.clone(),
        path: path.into(),
        metadata_only: false,
        selector,
    };
    let metadata = |question| Question {
        metadata_only: true,
        ..question
    };
    let [maps, pods, services, slices] = Kind::ALL.map(|kind| collection(&site.name, kind));
    let not_headless = match has_release(31) {
        true => ask(Service, node, &kubelets_services(), |slot, _| slot % 2 == 1),
        false => ask(Service, node, SERVICES, |_, _| true),
    };
    let one_slice = query(&slices, "fieldSelector=metadata.name%3Do1");
    vec![
        ask(ConfigMap, node, &maps, |_, _| true),
        ask(ConfigMap, node, &query(&maps, RED), |_, red| red),
        ask(
            ConfigMap,
            node,
            &site.only("configmaps", "o0"),
            |slot, _| slot == 0,
        ),
        ask(ConfigMap, pod, &query(&maps, NOT_RED), |_, red| !red),
        metadata(ask(ConfigMap, node, &maps, |_, _| true)),
        ask(Pod, node, &site.pods(), |slot, _| slot < OWN_PODS),
        ask(Pod, pod, &pods, |_, _| true),
        metadata(ask(Pod, pod, &query(&pods, RED), |_, red| red)),
        ask(Service, node, SERVICES, |_, _| true),
        not_headless,
        ask(Service, pod, &query(&services, RED), |_, red| red),
        ask(Slice, pod, SLICES, |_, _| true),
        ask(Slice, node, &query(SLICES, NOT_RED), |_, red| !red),
        ask(Slice, pod, &one_slice, |slot, _| slot == 1),
    ]
}
