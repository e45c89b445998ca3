//! What some clients are shown differently. The names and effects are OpenYurt's, but for `rootca`
//! and `imagepullpolicy`. Pure.

mod images;
mod redirect;
mod services;
mod topology;
mod trust;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::ops::Range;

use clap::ValueEnum;
use serde_json::Value;

pub use topology::Topology;

use super::backends::Backends;
use crate::api::object::{self, split_key};
use crate::api::path::Resource;
use crate::node::CowMap;
use crate::node::Peers;

type Names = &'static [&'static str];

/// They run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
#[value(rename_all = "lower")]
pub enum Filter {
    MasterService,
    ServiceEnvUpdater,
    InClusterConfig,
    DiscardCloudService,
    NodePortIsolation,
    ServiceTopology,
    ForwardKubeSvcTraffic,
    RootCa,
    ImagePullPolicy,
}

/// All that filters and the overlay know of the cluster and the agent, besides the object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub node: String,
    /// In the order in which they run.
    pub enabled: Vec<Filter>,
    /// Those that the cluster's ConfigMap adds to a filter's own.
    pub clients: HashMap<Filter, Vec<String>>,
    /// Where pods reach the agent, once they can.
    pub listener: Option<SocketAddr>,
    /// The certificate that they verify it with, as PEM.
    pub authority: Option<String>,
    /// The listener shows a certificate from the cluster's CA instead.
    pub cluster_signed: bool,
    /// The seconds of this boot before pods were sent to the agent.
    pub before_redirect: Range<u64>,
    /// The URLs of the API servers.
    pub servers: Vec<String>,
    /// No running container is older than that certificate's place in its volume.
    pub all_trust: bool,
    pub pool: Option<String>,
    /// `None` if they could not be found out, and empty if there is no such pool.
    pub pool_nodes: Option<HashSet<String>>,
    /// By the Service's key; only those that have one.
    pub topologies: CowMap<Topology>,
    /// The Services with `publishNotReadyAddresses`.
    pub always_ready: CowMap<()>,
    /// Empty but for an outage and its aftermath.
    pub backends: Backends,
    pub local_endpoints: Backends,
    /// Those whose word counts: all while this node is cut off, and else those that the cloud is wrong about.
    pub peers: Peers,
}

impl Facts {
    /// Where to send pods. Nowhere, unless they will also trust what they find there.
    pub fn redirect(&self) -> Option<SocketAddr> {
        let trusted = self.authority.is_some() && self.enabled.contains(&Filter::RootCa);
        self.listener.filter(|_| trusted)
    }

    /// The filters for one client's get, or else its list or watch.
    pub fn filters<'a>(
        &'a self,
        client: &'a str,
        resource: &'a Resource,
        get: bool,
    ) -> impl Iterator<Item = Filter> + 'a {
        self.enabled.iter().copied().filter(move |filter| {
            let (group, plurals, own, gets) = filter.scope();
            plurals.iter().any(|plural| resource.is(group, plural)) && (gets || !get) && {
                let added = self.clients.get(filter).into_iter().flatten();
                let mut clients = own.iter().copied().chain(added.map(String::as_str));
                clients.any(|name| name.eq_ignore_ascii_case(client))
            }
        })
    }
}

impl Filter {
    pub fn named(name: &str) -> Option<Self> {
        Self::from_str(name.trim(), true).ok()
    }

    pub fn is_on_by_default(self) -> bool {
        self != Self::ImagePullPolicy
    }

    /// yurthub leaves the others out in cloud mode.
    pub fn suits_the_cloud(self) -> bool {
        !matches!(
            self,
            Self::ServiceEnvUpdater | Self::DiscardCloudService | Self::ForwardKubeSvcTraffic
        )
    }

    /// Its group and resources, its own clients, and whether it takes gets too.
    fn scope(self) -> (&'static str, Names, Names, bool) {
        const SLICES: &str = "discovery.k8s.io";
        match self {
            Self::MasterService => ("", &["services"], &["kubelet"], false),
            Self::ServiceEnvUpdater | Self::ImagePullPolicy => ("", &["pods"], &["kubelet"], true),
            Self::InClusterConfig => ("", &["configmaps"], &["kubelet"], true),
            Self::RootCa => ("", &["configmaps", "pods"], &["kubelet"], true),
            Self::DiscardCloudService | Self::NodePortIsolation => {
                ("", &["services"], &["kube-proxy"], false)
            }
            Self::ForwardKubeSvcTraffic => (SLICES, &["endpointslices"], &["kube-proxy"], false),
            Self::ServiceTopology => (
                SLICES,
                &["endpointslices"],
                &["kube-proxy", "coredns", "nginx-ingress-controller"],
                false,
            ),
        }
    }

    /// Whether any filter would change a ConfigMap of this name.
    pub fn takes_config_map(name: &str) -> bool {
        [trust::ROOT_CA, redirect::KUBE_PROXY].contains(&name)
    }

    /// Whether it could change this object. Cheap, so that most objects are never taken apart.
    pub fn concerns(self, facts: &Facts, key: &str, json: &[u8]) -> bool {
        let mentions = |text: &str| object::mentions(json, text);
        match self {
            Self::MasterService | Self::ForwardKubeSvcTraffic => key == "default/kubernetes",
            Self::ServiceEnvUpdater => mentions("\"KUBERNETES_SERVICE_") || mentions("\"envFrom\""),
            Self::InClusterConfig => split_key(key) == ("kube-system", redirect::KUBE_PROXY),
            Self::RootCa => split_key(key).1 == trust::ROOT_CA || trust::concerns_pod(facts, json),
            Self::DiscardCloudService => key == services::TUNNEL || mentions(services::DISCARD),
            Self::NodePortIsolation => mentions(services::LISTEN),
            Self::ServiceTopology => topology::of_slice(facts, key, json).is_some(),
            Self::ImagePullPolicy => mentions("olicy\":\"Always\""),
        }
    }

    /// For an object that it concerns. Returns whether the client is still to see that.
    pub fn apply(self, facts: &Facts, key: &str, json: &[u8], object: &mut Value) -> bool {
        match (self, facts.redirect()) {
            (Self::DiscardCloudService, _) => return !services::is_for_the_cloud(key, object),
            (Self::NodePortIsolation, _) => {
                return services::listens(facts.pool.as_deref(), object);
            }
            (Self::ServiceTopology, _) => topology::confine(facts, key, json, object),
            (Self::ImagePullPolicy, _) => images::pull_if_absent(object),
            (Self::RootCa, _) if object["spec"].is_object() => trust::pod(facts, object),
            (Self::RootCa, _) if split_key(key).1 == trust::ROOT_CA => {
                trust::config_map(facts, object)
            }
            (Self::MasterService, Some(to)) => redirect::service(to, object),
            (Self::ServiceEnvUpdater, Some(to)) => redirect::environment(to, object),
            (Self::InClusterConfig, Some(_)) => redirect::kube_proxy_config(object),
            (Self::ForwardKubeSvcTraffic, Some(to)) if facts.all_trust => {
                redirect::slice(to, object)
            }
            _ => {}
        }
        true
    }
}

#[cfg(test)]
mod tests;
