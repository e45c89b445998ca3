//! Does without the cloud what the EndpointSlice controller would do for this node's pods, and keeps
//! a Service that has a ready one of them from using the pods beyond the cut.
//!
//! Services and labels cannot change during an outage, so they are matched once, when it begins. A pod
//! that is annotated as a Service's local endpoint is in no slice, and stands in for all others online too.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::api::object::{items, split_key};
use crate::api::path::Resource;
use crate::api::pod::{Reachability, of_family};
use crate::api::request::Selection;
use crate::cache::{Cache, Delta, lister, recall};
use crate::node::{CowMap, Pod, Statuses};
use crate::store::StoreError;

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const CONTROLLER: &str = "endpointslice-controller.k8s.io";

/// The Services that select pods of this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backends {
    pub by_service: CowMap<Arc<Service>>,
    /// The keys of each pod's Services, by its UID.
    pub by_pod: CowMap<Vec<String>>,
}

#[derive(Debug, PartialEq)]
pub struct Service {
    /// Otherwise the link is back, and the cloud has not heard of some pods yet.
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
    /// What the cloud last heard.
    reachability: Reachability,
}

impl Backends {
    pub async fn find(
        cache: &Cache,
        pods: &[Arc<Pod>],
        is_cut_off: bool,
    ) -> Result<Self, StoreError> {
        let pods = Vec::from_iter(
            pods.iter()
                .map(|pod| &**pod)
                .filter(|pod| pod.starts_at_boot()),
        );
        let mut backends = Self::default();
        let mut add = |delta: Delta| {
            if let Delta::Object(key, Some(json)) = delta {
                backends.add(key, json, &pods, is_cut_off);
            }
        };
        let mut services = lister::now(cache, Resource::services(), Selection::default());
        services.deltas(&mut add).await?;
        Ok(backends)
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
                        .map(|pod| Backend::of(pod, name, spec))
                        .collect(),
                    true,
                );
            }
        }
        backends
    }

    fn add(&mut self, key: &str, json: &[u8], pods: &[&Pod], is_cut_off: bool) -> Option<()> {
        let (namespace, name) = split_key(key);
        pods.iter().find(|pod| split_key(&pod.key).0 == namespace)?;
        let service: Value = serde_json::from_slice(json).ok()?;
        let spec = Some(&service["spec"]).filter(|spec| spec["type"] != "ExternalName")?;
        let selected = pods
            .iter()
            .filter(|pod| pod.is_selected_by(namespace, &spec["selector"]));
        let pods = Vec::from_iter(selected.map(|pod| Backend::of(pod, name, spec)));
        pods.first()?;
        self.insert(key, spec, pods, is_cut_off);
        Some(())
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
    fn of(pod: &Pod, service: &str, spec: &Value) -> Self {
        let resolve = |port: &Value| {
            let (target, protocol) = (&port["targetPort"], &port["protocol"]);
            let named = || {
                (pod.named_ports.iter()).find(|it| *target == it.name && *protocol == it.protocol)
            };
            let number = target.as_u64().or_else(|| Some(named()?.number))?;
            let name = port["name"].as_str().unwrap_or_default();
            let mut resolved = json!({"name": name, "protocol": protocol, "port": number});
            if let Some(application) = port.get("appProtocol") {
                resolved["appProtocol"] = application.clone();
            }
            Some(resolved)
        };
        let hostname = pod
            .hostname
            .as_ref()
            .filter(|(_, subdomain)| subdomain == service);
        Self {
            uid: pod.uid.clone(),
            key: pod.key.clone(),
            hostname: hostname.map(|(hostname, _)| hostname.clone()),
            ports: items(spec, "/ports").filter_map(resolve).collect(),
            reachability: pod.reachability.clone(),
        }
    }

    fn has_the_ports_of(&self, slice: &Value) -> bool {
        items(slice, "/ports").count() == self.ports.len()
            && items(slice, "/ports").all(|port| self.ports.contains(port))
    }

    fn endpoint(&self, node: &str, address: &str, serving: bool, always_ready: bool) -> Value {
        let (namespace, name) = split_key(&self.key);
        let mut endpoint = json!({
            "addresses": [address],
            "conditions": {"ready": serving || always_ready, "serving": serving, "terminating": false},
            "nodeName": node,
            "targetRef": {"kind": "Pod", "namespace": namespace, "name": name, "uid": self.uid},
        });
        if let Some(hostname) = &self.hostname {
            endpoint["hostname"] = hostname.as_str().into();
        }
        endpoint
    }
}

impl Service {
    /// While one of its local endpoints is ready, the controller's slices have those, and no slice any other.
    pub fn replace(&self, node: &str, statuses: &Statuses, slice: &mut Value) {
        let ready = self.pods.iter().filter_map(|pod| {
            let local = statuses
                .by_uid
                .get(&pod.uid)
                .map(|it| Reachability::of(&it.status()));
            let now = Some(local.as_ref().unwrap_or(&pod.reachability)).filter(|it| it.is_ready)?;
            Some((
                pod,
                pod.endpoint(
                    node,
                    of_family(&now.addresses, &slice["addressType"])?,
                    true,
                    false,
                ),
            ))
        });
        let mut ready = Vec::from_iter(ready);
        let Some(&(first, _)) = ready.first() else {
            return;
        };
        let is_managed = slice["metadata"]["labels"][MANAGED_BY] == CONTROLLER;
        if is_managed {
            slice["ports"] = first.ports.clone().into();
        }
        ready.retain(|(pod, _)| is_managed && pod.ports == first.ports);
        slice["endpoints"] = ready.into_iter().map(|(_, endpoint)| endpoint).collect();
    }

    /// Each slice is corrected without a look at the others, so a pod may come to stand in several.
    /// Readers must expect that of the controller too.
    pub fn correct(&self, node: &str, statuses: &Statuses, always_ready: bool, slice: &mut Value) {
        let reachable = |pod: &Backend| {
            let now = match statuses.by_uid.get(&pod.uid) {
                Some(local) => Reachability::of(&local.status()),
                None => self.is_cut_off.then(|| pod.reachability.clone())?,
            };
            let address = of_family(&now.addresses, &slice["addressType"])?;
            Some(pod.endpoint(node, address, now.is_ready, always_ready))
        };
        let local = Vec::from_iter(
            self.pods
                .iter()
                .filter_map(|pod| Some((pod, reachable(pod)?))),
        );

        let mut endpoints = Vec::from_iter(items(slice, "/endpoints").cloned());
        let serves = |(_, endpoint): &(_, Value)| endpoint["conditions"]["serving"] == true;
        if self.is_cut_off && !self.is_headless && local.iter().any(serves) {
            endpoints.retain(|endpoint| endpoint["nodeName"].as_str().is_none_or(|on| on == node));
        }
        let is_managed = slice["metadata"]["labels"][MANAGED_BY] == CONTROLLER;
        for (pod, endpoint) in local.into_iter().filter(|_| is_managed) {
            if endpoints.is_empty() && !pod.has_the_ports_of(slice) {
                slice["ports"] = pod.ports.clone().into();
            }
            let is_listed = endpoints.iter().any(|it| it["targetRef"]["uid"] == pod.uid);
            if !is_listed && pod.has_the_ports_of(slice) {
                endpoints.push(endpoint);
            }
        }
        if !endpoints.is_empty() || slice["endpoints"].is_array() {
            slice["endpoints"] = endpoints.into();
        }
    }
}
