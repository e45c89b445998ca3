//! Puts the cached objects where the node's clients will ask for them. The cache records no
//! selectors, so these are the ones that the clients are known to use.

use std::collections::BTreeSet;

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
use crate::store::StoreError;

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

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    DiskCache(#[from] Flaw),
    #[error(transparent)]
    Store(#[from] StoreError),
}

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
        let (node, identity) = (self.node, &Identity::Node);
        if let Err(cause) = self.by_name(identity, KUBELET, NODES, node).await {
            self.obstacle("the Node", cause);
        }
        let _ = self.get(identity, KUBELET, CSI_NODES, node).await;
        for catalog in [CSI_DRIVERS, RUNTIME_CLASSES] {
            let _ = self
                .list(identity, KUBELET, catalog, Selection::default(), None)
                .await;
        }
        self.hubs_own(CONFIG_MAPS, Some(FILTER_CONFIG)).await;
        self.needs().await;
        if let Err(cause) = self.pod_list().await {
            self.obstacle("the list of this node's pods", cause);
        }
        self.seeding.commit().await;
    }

    pub async fn bulk(&mut self) {
        let (node, all) = (&Identity::Node, Selection::default);
        // Only the multiplexer's copies are unfiltered.
        let shared = format!("multiplexer-proxy-{}", self.node);
        if let Err(cause) = self
            .list(node, &shared, SERVICES, all(), Some(API_SERVICE))
            .await
        {
            self.obstacle("the list of Services", cause);
            let kubelets = Selection::by_field("", "spec.clusterIP!", "None");
            let _ = self
                .list(node, KUBELET, SERVICES, kubelets, Some(API_SERVICE))
                .await;
        }
        if let Err(cause) = self
            .list(node, &shared, SLICES, all(), Some(API_SERVICE))
            .await
        {
            let gap = format!("the list of EndpointSlices was not imported: {cause}");
            let is_read = |pod| KUBE_PROXY.runs_in(pod) || COREDNS.runs_in(pod);
            match self.pods.found.iter().any(is_read) {
                true => self.gaps.obstacles.push(gap),
                false => self.gaps.warnings.push(gap),
            }
        }
        self.hubs_own(NODE_POOLS, None).await;
        self.discovery(node).await;
        self.components(&shared).await;
        self.seeding.commit().await;
    }

    fn obstacle(&mut self, what: &str, cause: Failure) {
        self.gaps
            .obstacles
            .push(format!("{what} was not imported: {cause}"));
    }

    async fn pod_list(&mut self) -> Result<(), Failure> {
        let selection = Selection::by_field("", "spec.nodeName", self.node);
        let Some(mut draft) = self
            .seeding
            .draft(&Identity::Node, PODS.resource(), selection)?
        else {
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
        let mut seen = BTreeSet::new();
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
                node::Kind::CSIDriver | node::Kind::RuntimeClass => continue,
            };
            if !seen.insert(reference) {
                continue;
            }
            let Ok(cached) = self.read(KUBELET, kind, &key).await else {
                continue;
            };
            let further = referred.references(&cached.json, self.node);
            queue.extend(further.into_iter().flatten());
            let _ = match kind {
                CONFIG_MAPS | SECRETS => self.show(&Identity::Node, kind, &cached).await,
                _ => self
                    .seeding
                    .record(&Identity::Node, kind.resource(), &key, &cached.json),
            };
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
    async fn component(&mut self, component: &Component, pod: &Pod) -> Result<(), Failure> {
        let (identity, name, node) = (&pod.provisional.identity(), component.name, self.node);
        let all = Selection::default();
        self.discovery(identity).await;
        if name == KUBE_PROXY.name {
            // It selects these as it does Services, though none has such labels.
            let labels = PROXIED.into();
            for selection in [
                Selection {
                    labels,
                    ..all.clone()
                },
                all,
            ] {
                let _ = self
                    .list(identity, name, SERVICE_CIDRS, selection, None)
                    .await;
            }
            self.by_name(identity, name, NODES, node).await
        } else if name == COREDNS.name {
            self.list(identity, name, NAMESPACES, all, Some("default"))
                .await
        } else {
            self.get(identity, name, PODS, &pod.cached.key).await?;
            self.list(identity, name, NODES, all, Some(node)).await
        }
    }

    async fn read(&self, component: &str, kind: Kind, key: &str) -> Result<Cached, Flaw> {
        let (disk, component, key) = (self.disk.clone(), component.to_owned(), key.to_owned());
        let read = blocking(move || disk.object(&component, kind, &key)).await;
        self.progress.send_replace(());
        read
    }

    /// One object, as the answer to a get.
    async fn get(
        &mut self,
        identity: &Identity,
        component: &str,
        kind: Kind,
        key: &str,
    ) -> Result<(), Failure> {
        let cached = self.read(component, kind, key).await?;
        Ok(self
            .seeding
            .record(identity, kind.resource(), key, &cached.json)?)
    }

    /// One object, as the list that selects it by name.
    async fn by_name(
        &mut self,
        identity: &Identity,
        component: &str,
        kind: Kind,
        key: &str,
    ) -> Result<(), Failure> {
        let cached = self.read(component, kind, key).await?;
        Ok(self.show(identity, kind, &cached).await?)
    }

    async fn show(
        &mut self,
        identity: &Identity,
        kind: Kind,
        cached: &Cached,
    ) -> Result<(), StoreError> {
        let (namespace, name) = object::split_key(&cached.key);
        let selection = Selection::by_name(namespace, name);
        let Some(mut draft) = self.seeding.draft(identity, kind.resource(), selection)? else {
            return Ok(());
        };
        draft.put(&cached.key, &cached.json).await?;
        self.seeding.publish(draft, kind.name)
    }

    /// Streams a whole directory into a view. `witness` is an object that must be in it.
    async fn list(
        &mut self,
        identity: &Identity,
        component: &str,
        kind: Kind,
        selection: Selection,
        mut witness: Option<&str>,
    ) -> Result<(), Failure> {
        let Some(mut draft) = self.seeding.draft(identity, kind.resource(), selection)? else {
            return Ok(());
        };
        let (disk, component) = (self.disk.clone(), component.to_owned());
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
