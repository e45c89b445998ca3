//! Puts the cached objects where the node's clients will ask for them. The cache records no
//! selectors, so these are the ones that the clients are known to use.

use std::collections::HashSet;

use tokio::sync::{mpsc, watch};

use super::disk::{Cached, DiskCache, Flaw, KUBELET, Kind};
use super::kinds::*;
use super::marker::Gaps;
use super::pods::{Pod, Pods};
use crate::api::object;
use crate::api::request::Selection;
use crate::auth::Identity;
use crate::cache::Seeding;
use crate::host::blocking;
use crate::node::{self, Reference};
use crate::render::FILTER_CONFIG;

/// Every cluster has this Service and this slice, so a list without it is only a page of one.
const API_SERVICE: &str = "default/kubernetes";
const PROXIED: &str = "!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name";
/// Objects between the thread that reads and the store.
const IN_FLIGHT: usize = 16;
const DISCOVERY: [&str; 3] = [
    "/version",
    "/apis/discovery.k8s.io/v1",
    "/apis/discovery.k8s.io/v1beta1",
];

/// A program whose reads yurthub cached under its User-Agent. Anyone can send that, so they go
/// only to the service account of a pod that has its usual label in a namespace of the system.
struct Component {
    name: &'static str,
    namespaces: &'static [&'static str],
    label: (&'static str, &'static str),
}

const KUBE_PROXY: Component = Component {
    name: "kube-proxy",
    namespaces: &["kube-system"],
    label: ("k8s-app", "kube-proxy"),
};
const COREDNS: Component = Component {
    name: "coredns",
    namespaces: &["kube-system"],
    label: ("k8s-app", "kube-dns"),
};
const FLANNEL: Component = Component {
    name: "flanneld",
    namespaces: &["kube-flannel", "kube-system"],
    label: ("app", "flannel"),
};

impl Component {
    fn runs_in(&self, pod: &Pod) -> bool {
        self.namespaces.contains(&&*pod.provisional.namespace)
            && pod.labels[self.label.0] == self.label.1
    }
}

/// Whose directory of the cache is read, and who is given what it holds.
#[derive(Clone, Copy)]
struct Client<'a> {
    component: &'a str,
    identity: &'a Identity,
}

const NODE: Client = Client {
    component: KUBELET,
    identity: &Identity::Node,
};

/// A [`Flaw`] or the store's error. Either is only shown.
type Failure = Box<dyn std::error::Error + Send + Sync>;
type Outcome = Result<(), Failure>;

pub struct Copier<'a> {
    pub node: &'a str,
    pub disk: &'a DiskCache,
    pub pods: &'a Pods,
    pub seeding: Seeding<'a>,
    pub progress: &'a watch::Sender<()>,
    pub gaps: Gaps,
}

impl Copier<'_> {
    /// What a boot needs. The audit names whatever of it is missing, so little needs saying here.
    pub async fn boot(&mut self) {
        if let Err(cause) = self.by_name(NODE, NODES, self.node).await {
            self.obstacle("the Node", cause);
        }
        let _ = self.get(NODE, CSI_NODES, self.node).await;
        for catalog in [CSI_DRIVERS, RUNTIME_CLASSES] {
            let _ = self.list(NODE, catalog, Selection::default(), None).await;
        }
        self.hubs_own(CONFIG_MAPS, Some(FILTER_CONFIG)).await;
        self.needs().await;
        if let Err(cause) = self.pod_list().await {
            self.obstacle("the list of this node's pods", cause);
        }
        self.seeding.commit().await;
    }

    pub async fn bulk(&mut self) {
        let (all, witness) = (Selection::default, Some(API_SERVICE));
        // Only the multiplexer's copies are unfiltered.
        let component = &format!("multiplexer-proxy-{}", self.node);
        let shared = Client { component, ..NODE };
        if let Err(cause) = self.list(shared, SERVICES, all(), witness).await {
            self.obstacle("the list of Services", cause);
            let kubelets = Selection::by_field("", "spec.clusterIP!", "None");
            let _ = self.list(NODE, SERVICES, kubelets, witness).await;
        }
        if let Err(cause) = self.list(shared, SLICES, all(), witness).await {
            let gap = format!("the list of EndpointSlices was not imported: {cause}");
            let is_read = |pod| KUBE_PROXY.runs_in(pod) || COREDNS.runs_in(pod);
            match self.pods.found.iter().any(is_read) {
                true => self.gaps.obstacles.push(gap),
                false => self.gaps.warnings.push(gap),
            }
        }
        self.hubs_own(NODE_POOLS, None).await;
        self.discovery(&Identity::Node).await;
        self.components(shared.component).await;
        self.seeding.commit().await;
    }

    fn obstacle(&mut self, what: &str, cause: Failure) {
        let gap = format!("{what} was not imported: {cause}");
        self.gaps.obstacles.push(gap);
    }

    async fn pod_list(&mut self) -> Outcome {
        let selection = Selection::by_field("", "spec.nodeName", self.node);
        let (identity, pods) = (&Identity::Node, PODS.resource());
        let Some(mut draft) = self.seeding.draft(identity, pods, selection)? else {
            return Ok(());
        };
        if let Some(flaw) = &self.pods.flaw {
            return Err(flaw.clone().into());
        }
        for pod in &self.pods.found {
            draft.put(&pod.cached.key, &pod.cached.json).await?;
        }
        Ok(self.seeding.publish(draft, PODS.name)?)
    }

    /// Only what the pods name: yurthub also keeps the Secrets of pods that have left.
    async fn needs(&mut self) {
        let pods = self.pods.found.iter();
        let mut queue: Vec<Reference> = pods
            .filter_map(|pod| node::Pod::parse(&pod.cached.json).ok())
            .flat_map(|pod| pod.references.into_iter().map(|(reference, _)| reference))
            .collect();
        let mut seen = HashSet::new();
        while let Some(reference) = queue.pop() {
            let Reference::Object(referred, key) = reference.clone() else {
                continue;
            };
            let kind = match referred {
                node::Kind::ConfigMap => CONFIG_MAPS,
                node::Kind::Secret => SECRETS,
                node::Kind::PersistentVolumeClaim => CLAIMS,
                node::Kind::PersistentVolume => VOLUMES,
                node::Kind::VolumeAttachment => ATTACHMENTS,
                _ => continue,
            };
            if !seen.insert(reference) {
                continue;
            }
            let Ok(cached) = self.read(KUBELET, kind, &key).await else {
                continue;
            };
            let further = referred.references(&cached.json, self.node);
            queue.extend(further.into_iter().flatten());
            if matches!(kind, CONFIG_MAPS | SECRETS) {
                let _ = self.show(&Identity::Node, kind, &cached).await;
            } else {
                let _ = (self.seeding).record(&Identity::Node, kind.resource(), &key, &cached.json);
            }
        }
    }

    /// What configures the filters, which ask for each by name.
    async fn hubs_own(&mut self, kind: Kind, name: Option<&'static str>) {
        let disk = self.disk.clone();
        let reading = blocking(move || {
            let mut found = Vec::new();
            let _ = disk.list("yurthub", kind, |cached| {
                if name.is_none_or(|name| name == object::split_key(&cached.key).1) {
                    found.push(cached);
                }
                found.len() < IN_FLIGHT
            });
            found
        });
        for cached in reading.await {
            let _ = self.show(&Identity::Node, kind, &cached).await;
        }
    }

    async fn discovery(&mut self, identity: &Identity) {
        for path in DISCOVERY {
            let disk = self.disk.clone();
            if let Some(body) = blocking(move || disk.discovery(path)).await {
                let _ = self.seeding.record_discovery(identity, path, &body);
            }
        }
    }

    async fn components(&mut self, shared: &str) {
        let disk = self.disk.clone();
        let mut unclaimed = blocking(move || disk.components()).await;
        unclaimed.retain(|name| ![KUBELET, "yurthub", shared].contains(&&**name));
        let pods = self.pods;
        for component in [KUBE_PROXY, COREDNS, FLANNEL] {
            for pod in pods.found.iter().filter(|pod| component.runs_in(pod)) {
                unclaimed.retain(|name| name != component.name);
                if let Err(cause) = self.component(&component, pod).await {
                    self.obstacle(&format!("what pod {} reads", pod.cached.key), cause);
                }
            }
        }
        if !unclaimed.is_empty() {
            self.gaps.warnings.push(format!(
                "what yurthub cached for {} was not imported: it does not say who may read it",
                unclaimed.join(", ")
            ));
        }
    }

    /// What it reads in order to start, besides Services and EndpointSlices.
    async fn component(&mut self, component: &Component, pod: &Pod) -> Outcome {
        let client = Client {
            component: component.name,
            identity: &pod.provisional.identity(),
        };
        let all = Selection::default;
        self.discovery(client.identity).await;
        if component.name == KUBE_PROXY.name {
            // It selects these as it does Services, though none has such labels.
            let labels = PROXIED.into();
            for selection in [Selection { labels, ..all() }, all()] {
                let _ = self.list(client, SERVICE_CIDRS, selection, None).await;
            }
            self.by_name(client, NODES, self.node).await
        } else if component.name == COREDNS.name {
            self.list(client, NAMESPACES, all(), Some("default")).await
        } else {
            self.get(client, PODS, &pod.cached.key).await?;
            self.list(client, NODES, all(), Some(self.node)).await
        }
    }

    async fn read(&self, component: &str, kind: Kind, key: &str) -> Result<Cached, Flaw> {
        let (disk, component, key) = (self.disk.clone(), component.to_owned(), key.to_owned());
        let read = blocking(move || disk.object(&component, kind, &key)).await;
        self.progress.send_replace(());
        read
    }

    /// One object, as the answer to a get.
    async fn get(&mut self, client: Client<'_>, kind: Kind, key: &str) -> Outcome {
        let cached = self.read(client.component, kind, key).await?;
        Ok((self.seeding).record(client.identity, kind.resource(), key, &cached.json)?)
    }

    /// One object, as the list that selects it by name.
    async fn by_name(&mut self, client: Client<'_>, kind: Kind, key: &str) -> Outcome {
        let cached = self.read(client.component, kind, key).await?;
        self.show(client.identity, kind, &cached).await
    }

    async fn show(&mut self, identity: &Identity, kind: Kind, cached: &Cached) -> Outcome {
        let (namespace, name) = object::split_key(&cached.key);
        let selection = Selection::by_name(namespace, name);
        let Some(mut draft) = self.seeding.draft(identity, kind.resource(), selection)? else {
            return Ok(());
        };
        draft.put(&cached.key, &cached.json).await?;
        Ok(self.seeding.publish(draft, kind.name)?)
    }

    /// Streams a whole directory into a view. `witness` is an object that must be in it.
    async fn list(
        &mut self,
        client: Client<'_>,
        kind: Kind,
        selection: Selection,
        mut witness: Option<&str>,
    ) -> Outcome {
        let resource = kind.resource();
        let Some(mut draft) = self.seeding.draft(client.identity, resource, selection)? else {
            return Ok(());
        };
        let (disk, component) = (self.disk.clone(), client.component.to_owned());
        let (sender, mut objects) = mpsc::channel(IN_FLIGHT);
        let reading = blocking(move || {
            disk.list(&component, kind, |cached| {
                sender.blocking_send(cached).is_ok()
            })
        });
        while let Some(cached) = objects.recv().await {
            witness.take_if(|key| *key == cached.key);
            draft.put(&cached.key, &cached.json).await?;
            self.progress.send_replace(());
        }
        reading.await?;
        if let Some(key) = witness {
            return Err(Flaw::Lacks(key.into()).into());
        }
        Ok(self.seeding.publish(draft, kind.name)?)
    }
}
