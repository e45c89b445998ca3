//! One model of this node: its pods, what they depend on, and the state that only the node knows.

mod admission;
mod bypass;
mod cow_map;
mod events;
mod graph;
pub mod journal;
mod kubelet;
mod peers;
mod pod;
mod pods;
mod prefetch;
mod reference;
mod replacement;
mod statuses;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper::Method;
use parking_lot::Mutex;
use replacement::Replacements;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::timeout;

pub use admission::{NodeSelector, Offer};
pub use cow_map::CowMap;
pub use events::{Events, Tally};
pub use graph::ReadBack;
pub use journal::{Field, Journal, Owned, Writer};
pub use kubelet::Kubelet;
pub use peers::{Peer, PeerPods, Peers, Presence};
pub use pod::{Pod, RestartPolicy, token_holders};
pub use pods::{PodList, Pods};
pub use reference::{Kind, Reference, Token};
pub use statuses::{LocalStatus, MERGE_PATCH, Statuses};

use crate::api::event::NodeEvent;
use crate::api::path::{Resource, Target};
use crate::api::request::Write;
use crate::api::{STRATEGIC_PATCH, status};
use crate::auth::{Auth, Caller};
use crate::cache::{Cache, write};
use crate::store::Store;
use crate::telemetry::text::timestamp;
use crate::upstream::{Credential, Outgoing, Upstream};
use bypass::Bypass;
use graph::Graph;
use statuses::LocalStatuses;

/// A disk that hangs must not hold up kubelet.
const READ_TIME: Duration = Duration::from_secs(1);

/// The parts of the model. Each owns its state.
pub struct Node {
    pub name: String,
    pub pods: Arc<Pods>,
    pub graph: Arc<Mutex<Graph>>,
    pub statuses: Arc<LocalStatuses>,
    pub journal: Arc<Journal>,
    pub events: Arc<Events>,
    pub kubelet: Arc<Kubelet>,
    pub replacements: Arc<Replacements>,
    pub bypass: Arc<Bypass>,
    pub peers: watch::Sender<Peers>,
    cache: Arc<Cache>,
    upstream: Arc<Upstream>,
}

impl Node {
    pub fn start(
        name: &str,
        kubelet_root: PathBuf,
        store: &Store,
        upstream: &Arc<Upstream>,
        auth: &Arc<Auth>,
        cache: &Arc<Cache>,
    ) -> Arc<Self> {
        let graph = Arc::<Mutex<Graph>>::default();
        let pods = Pods::start(name, cache.clone(), graph.clone());
        let statuses = LocalStatuses::start(store, upstream.clone(), pods.clone());
        let kubelet = Arc::<Kubelet>::default();
        let events = Events::start(store, upstream.clone(), auth.clone());
        let node = Arc::new(Self {
            cache: cache.clone(),
            upstream: upstream.clone(),
            name: name.into(),
            replacements: Replacements::new(
                pods.clone(),
                statuses.clone(),
                kubelet.clone(),
                kubelet_root,
            ),
            kubelet,
            statuses,
            journal: Journal::start(name, store, upstream, auth, cache, &pods, &events),
            events,
            bypass: Arc::new(Bypass::start(store, pods.clone())),
            peers: Default::default(),
            pods,
            graph,
        });
        prefetch::start(node.clone(), upstream, auth.clone(), cache.clone());
        node
    }

    /// Whether the store is known to be of the cluster that the node is in.
    pub async fn is_of_this_cluster(&self) -> bool {
        self.cache.cluster.is_this_cluster().await
    }

    /// Gives the Node an Event, now or when the link returns.
    pub async fn report(&self, event: NodeEvent<'_>, at: SystemTime) {
        let node = self.journal.shown(&Owned::Node).await.unwrap_or_default();
        let uid = node["metadata"]["uid"].as_str().unwrap_or_default();
        self.events
            .add(event.json(&self.name, uid, &timestamp(at)))
            .await;
    }

    /// Returns once the cache has the result, so that the next look does not write it again.
    pub async fn patch_status(&self, patch: &Value) -> Result<(), String> {
        let path = Resource::nodes().path("", &self.name) + "/status";
        let request = Outgoing::patch(&path, STRATEGIC_PATCH, patch.to_string().into());
        let reply = self.upstream.fetch(&Credential::Node, request).await;
        let reply = reply.map_err(|cause| cause.to_string())?;
        if !reply.status().is_success() {
            return Err(format!(
                "the API server answered {}",
                status::message(&reply)
            ));
        }
        let write = Write {
            target: Target {
                subresource: "status".into(),
                ..Target::new(Resource::nodes(), "", &self.name)
            },
            accepts_json: true,
        };
        write::written(&self.cache, &Caller::node(), &write, &Method::PATCH, &reply).await;
        Ok(())
    }

    /// See [`Kubelet::address_is_current`].
    pub async fn address_is_current(&self) {
        if !self.kubelet.has_reported()
            && let Ok(Some(node)) = timeout(READ_TIME, self.journal.shown(&Owned::Node)).await
        {
            self.kubelet.address_is_current(&node).await;
        }
    }
}
