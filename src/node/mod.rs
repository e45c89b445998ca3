//! One model of this node: its pods, what they depend on, and the state that only the node knows.

mod bypass;
mod cow_map;
mod graph;
pub mod journal;
mod pod;
mod pods;
mod prefetch;
mod reference;
mod replacement;
mod statuses;

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use replacement::Replacements;

pub use cow_map::CowMap;
pub use graph::ReadBack;
pub use journal::{Field, Journal, Owned};
pub use pod::{Pod, token_holders};
pub use pods::{PodList, Pods};
pub use reference::{Kind, Reference, Token};
pub use statuses::{LocalStatus, MERGE_PATCH, Statuses};

use crate::auth::Auth;
use crate::cache::Cache;
use crate::store::Store;
use crate::upstream::Upstream;
use bypass::Bypass;
use graph::Graph;
use statuses::LocalStatuses;

/// The parts of the model. Each owns its state.
pub struct Node {
    pub name: String,
    pub pods: Arc<Pods>,
    pub graph: Arc<Mutex<Graph>>,
    pub statuses: Arc<LocalStatuses>,
    pub journal: Arc<Journal>,
    pub replacements: Arc<Replacements>,
    pub bypass: Arc<Bypass>,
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
        let node = Arc::new(Self {
            name: name.into(),
            replacements: Replacements::new(pods.clone(), statuses.clone(), kubelet_root),
            statuses,
            journal: Journal::start(name, store, upstream.clone(), cache.clone()),
            bypass: Arc::new(Bypass::start(store, pods.clone())),
            pods,
            graph,
        });
        prefetch::start(node.clone(), upstream, auth.clone(), cache.clone());
        node
    }
}
