//! Which pods of this node and its peers each Service selects.
//!
//! They are matched when an outage begins. A pod that is annotated as a Service's local endpoint is in no
//! slice, and stands in for all others online too.

mod endpoints;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

pub use endpoints::move_endpoint;

use crate::api::object::{items, split_key};
use crate::api::path::Resource;
use crate::api::pod::Reachability;
use crate::api::request::Selection;
use crate::cache::{Cache, Delta, lister, recall};
use crate::node::{CowMap, Peers, Pod};
use crate::policy::site::BoundPod;
use crate::store::StoreError;

/// The Services that select pods of this node or its peers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backends {
    pub by_service: CowMap<Arc<Service>>,
    /// The keys of each pod's Services, by its UID.
    pub by_pod: CowMap<Vec<String>>,
}

#[derive(Debug, PartialEq)]
pub struct Service {
    /// Otherwise this node has the cloud, which has not heard of some pods yet.
    is_cut_off: bool,
    /// Its addresses are identities, so none stands in for another.
    is_headless: bool,
    pods: Vec<Backend>,
}

#[derive(Debug, PartialEq)]
struct Backend {
    uid: String,
    key: String,
    hostname: Option<String>,
    /// As a slice lists them.
    ports: Vec<Value>,
    place: Place,
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    /// With what the cloud last heard.
    Here(Reachability),
    Peer(Arc<str>),
}

/// The pods that are matched with Services.
#[derive(Default)]
pub struct Candidates {
    local: Vec<(BoundPod, Place)>,
    of_peers: Vec<(Arc<[BoundPod]>, Place)>,
    is_cut_off: bool,
}

impl Candidates {
    pub fn new(local: &[Arc<Pod>], peers: &Peers, is_cut_off: bool) -> Self {
        let local = local.iter().filter(|pod| pod.starts_at_boot());
        let of_peers = peers
            .iter()
            .map(|(name, peer)| (peer.bound.clone(), Place::Peer(name.as_str().into())));
        Self {
            local: local.map(|pod| (pod.as_bound(), Place::of(pod))).collect(),
            of_peers: of_peers.collect(),
            is_cut_off,
        }
    }

    fn iter(&self) -> impl Iterator<Item = (&BoundPod, &Place)> {
        let of_peers = (self.of_peers.iter())
            .flat_map(|(pods, place)| pods.iter().map(move |pod| (pod, place)));
        self.local
            .iter()
            .map(|(pod, place)| (pod, place))
            .chain(of_peers)
    }
}

impl Place {
    fn of(pod: &Pod) -> Self {
        Self::Here(pod.reachability.clone())
    }
}

impl Backends {
    pub async fn find(cache: &Cache, pods: &Candidates) -> Result<Self, StoreError> {
        let mut backends = Self::default();
        if pods.iter().next().is_some() {
            let mut services = lister::now(cache, Resource::services(), Selection::default());
            services
                .deltas(&mut |delta| backends.apply(&delta, pods))
                .await?;
        }
        Ok(backends)
    }

    /// Takes in a change of the Services, which a node with the cloud gets while its peer is cut off.
    pub fn apply(&mut self, delta: &Delta, pods: &Candidates) {
        match *delta {
            Delta::Absent => {}
            Delta::Replace => *self = Self::default(),
            Delta::Object(key, json) => {
                self.remove(key);
                json.and_then(|json| self.add(key, json, pods));
            }
        }
    }

    /// The keys of the Services that have pods on peers of which something else is now known.
    pub fn on_changed_peers(&self, before: &Peers, after: &Peers) -> Vec<String> {
        let changed = after
            .iter()
            .filter(|(name, peer)| before.get(*name) != Some(peer));
        let pods = changed.flat_map(|(_, peer)| peer.bound.iter());
        pods.filter_map(|pod| self.by_pod.get(&pod.uid))
            .flatten()
            .cloned()
            .collect()
    }

    /// The Services that pods name as local endpoints. Few nodes have more than one.
    pub async fn of_local_endpoints(cache: &Cache, pods: &[Arc<Pod>]) -> Self {
        let (mut backends, mut named) = (Self::default(), BTreeMap::<_, Vec<_>>::new());
        for (service, pod) in pods
            .iter()
            .filter_map(|pod| Some((pod.local_service()?, pod)))
        {
            named.entry(service).or_default().push(pod);
        }
        for (key, pods) in named {
            let (namespace, name) = split_key(&key);
            let stored = recall::stored_object(cache, Resource::services(), namespace, name).await;
            let service: Value = stored
                .and_then(|it| serde_json::from_slice(it.body()).ok())
                .unwrap_or_default();
            let spec = &service["spec"];
            // Whoever may make a pod can join such a Service anyway, by its labels.
            if spec["selector"].is_object()
                && spec["clusterIP"].as_str().is_some_and(|it| it != "None")
            {
                backends.insert(
                    &key,
                    spec,
                    pods.iter()
                        .map(|pod| Backend::of(&pod.as_bound(), Place::of(pod), name, spec))
                        .collect(),
                    true,
                );
            }
        }
        backends
    }

    fn add(&mut self, key: &str, json: &[u8], pods: &Candidates) -> Option<()> {
        let (namespace, name) = split_key(key);
        let mut near = pods
            .iter()
            .filter(|(pod, _)| split_key(&pod.name).0 == namespace)
            .peekable();
        near.peek()?;
        let service: Value = serde_json::from_slice(json).ok()?;
        let spec = Some(&service["spec"]).filter(|spec| spec["type"] != "ExternalName")?;
        let selected = near.filter(|(pod, _)| pod.backend.matches(&spec["selector"]));
        let selected = Vec::from_iter(
            selected.map(|(pod, place)| Backend::of(pod, place.clone(), name, spec)),
        );
        selected.first()?;
        self.insert(key, spec, selected, pods.is_cut_off);
        Some(())
    }

    fn remove(&mut self, key: &str) {
        for pod in self
            .by_service
            .get(key)
            .iter()
            .flat_map(|service| &service.pods)
        {
            let mut services = self.by_pod.get(&pod.uid).cloned().unwrap_or_default();
            services.retain(|service| service != key);
            self.by_pod
                .set(&pod.uid, Some(services).filter(|it| !it.is_empty()));
        }
        self.by_service.set(key, None);
    }

    fn insert(&mut self, key: &str, spec: &Value, pods: Vec<Backend>, is_cut_off: bool) {
        for pod in &pods {
            let mut services = self.by_pod.get(&pod.uid).cloned().unwrap_or_default();
            services.push(key.into());
            self.by_pod.set(&pod.uid, Some(services));
        }
        let is_headless = spec["clusterIP"] == "None";
        let service = Service {
            is_cut_off,
            is_headless,
            pods,
        };
        self.by_service.set(key, Some(service.into()));
    }
}

impl Backend {
    fn of(pod: &BoundPod, place: Place, service: &str, spec: &Value) -> Self {
        let resolve = |port: &Value| {
            let (target, protocol) = (&port["targetPort"], &port["protocol"]);
            let named = || {
                (pod.backend.ports.iter())
                    .find(|it| *target == *it.name && *protocol == *it.protocol)
            };
            let number = target
                .as_u64()
                .or_else(|| Some(named()?.container_port.into()))?;
            let name = port["name"].as_str().unwrap_or_default();
            let mut resolved = json!({"name": name, "protocol": protocol, "port": number});
            if let Some(application) = port.get("appProtocol") {
                resolved["appProtocol"] = application.clone();
            }
            Some(resolved)
        };
        let hostname = pod
            .backend
            .hostname
            .as_deref()
            .filter(|(_, subdomain)| subdomain == service);
        Self {
            uid: pod.uid.to_string(),
            key: pod.name.to_string(),
            hostname: hostname.map(|(hostname, _)| hostname.clone()),
            ports: items(spec, "/ports").filter_map(resolve).collect(),
            place,
        }
    }
}
