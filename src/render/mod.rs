//! What a client sees: the cache, plus what kubelet has reported offline, through the filters.

mod backends;
pub mod filter;
mod informer;
mod inputs;
mod list;
mod overlay;
mod relay;
mod resync;
mod slices;
mod transform;
mod warning;
mod watch;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;

use hyper::Response;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, WARNING};
use tokio::sync::watch::Receiver;

pub use informer::{FILTER_CONFIG, PoolSource};
pub use list::ContinueToken;
pub use transform::Reader;
pub use warning::Warnings;

use crate::api::body::{Body, Reply};
use crate::api::media_type::MediaType;
use crate::api::path::Target;
use crate::api::request::{Collection, List, Watch};
use crate::api::{JSON, object};
use crate::cache::{Cache, Content, Listing, Watcher};
use crate::node::{CowMap, Node};
use filter::{Facts, Filter, Topology};
use inputs::{CurrentInputs, Inputs, Loaded};
use relay::Relay;
use resync::{Checkpoints, ClientState};
use slices::SliceIndex;
use transform::Transform;

#[derive(Default)]
pub struct Settings {
    /// In the order of [`Filter`].
    pub filters: Vec<Filter>,
    /// Of the ConfigMap that adds clients to the filters.
    pub namespace: String,
    /// If there is none, the Node's label tells.
    pub pool: Option<String>,
    pub pool_source: PoolSource,
}

/// The listener for pods, as far as it has got.
#[derive(Clone, Default, PartialEq)]
pub struct PodListener {
    /// Its first attempt has ended, either way. kubelet's pods wait up to 2 s for that.
    pub tried: bool,
    pub address: Option<SocketAddr>,
    /// The node's own CA, as PEM.
    pub authority: Option<String>,
    /// It shows a certificate from the cluster's CA, which every container trusts.
    pub cluster_signed: bool,
}

pub struct UnknownPool {
    pub name: String,
    /// The server has said so. Otherwise it has said nothing.
    pub is_absent: bool,
}

pub struct Renderer {
    inputs: Arc<CurrentInputs>,
    slices: Arc<SliceIndex>,
    checkpoints: Checkpoints,
}

impl Renderer {
    pub fn start(
        node: Arc<Node>,
        settings: Settings,
        cache: Arc<Cache>,
        listener: Receiver<PodListener>,
    ) -> Arc<Self> {
        let facts = Facts {
            node: node.name.clone(),
            enabled: settings.filters.clone(),
            ..Facts::default()
        };
        let inputs = Arc::new(CurrentInputs::new(facts, &node));
        let slices = SliceIndex::new(&node.name, cache.clone());
        let informer = informer::run(node, cache, inputs.clone(), settings, listener);
        tokio::spawn(informer);
        Arc::new(Self {
            inputs,
            slices,
            checkpoints: Checkpoints::default(),
        })
    }

    /// If a Service keeps to the node's pool, and its members are not known.
    pub fn unknown_pool(&self) -> Option<UnknownPool> {
        let facts = self.inputs.get().facts;
        let is_absent = facts
            .pool_nodes
            .as_ref()
            .is_some_and(|nodes| nodes.is_empty());
        let name = facts
            .pool
            .clone()
            .filter(|_| is_absent || facts.pool_nodes.is_none())?;
        let keys = facts.topologies.diff(&CowMap::default());
        let is_used = keys
            .iter()
            .any(|key| facts.topologies.get(key) == Some(&Topology::Pool));
        (is_used && self.is_enabled(Filter::ServiceTopology))
            .then_some(UnknownPool { name, is_absent })
    }

    pub fn is_enabled(&self, filter: Filter) -> bool {
        self.inputs.get().facts.enabled.contains(&filter)
    }

    /// A reply that holds one object, as this reader is to see it.
    pub async fn object(&self, reader: &Reader, target: &Target, mut reply: Reply) -> Reply {
        let transform = Transform::of_get(reader, target);
        let Some(transform) = transform.filter(|_| reply.status().is_success()) else {
            return reply;
        };
        let inputs = self.inputs.loaded(transform.needs()).await;
        let key = object::key(&target.namespace, &target.name);
        if let Some(Cow::Owned(shown)) = transform.show(&inputs, &key, reply.body()) {
            reply.headers_mut().remove(CONTENT_LENGTH);
            *reply.body_mut() = shown.into();
        }
        reply
    }

    /// `None` if the server's reply can be passed on as it is.
    pub async fn relay(&self, reader: &Reader, asked: &Collection) -> Option<Relay> {
        (asked.media_types[0] == MediaType::Full).then_some(())?;
        let transform = Transform::of(reader, asked, None)?;
        let inputs = self.inputs.loaded(transform.needs()).await;
        (transform.is_active(&inputs)).then(|| Relay::new(transform, inputs, self.inputs.clone()))
    }

    /// `None` if the rows cannot be read.
    pub async fn list(
        self: &Arc<Self>,
        reader: &Reader,
        list: &List,
        mut listing: Listing,
        place: Option<&ContinueToken>,
    ) -> Option<Response<Body>> {
        let content = listing.content.clone();
        let client = ClientState::new(self, reader, &list.collection, &mut listing).await;
        let body = list::body(list, listing, client, place).await?;
        Some(respond(&content, body))
    }

    pub async fn watch(
        self: &Arc<Self>,
        reader: &Reader,
        watch: &Watch,
        watcher: Watcher,
        mut listing: Listing,
    ) -> Response<Body> {
        let deadline = watch::deadline(watch);
        let client = ClientState::new(self, reader, &watch.collection, &mut listing).await;
        let content = listing.content.clone();
        let body = watch::body(watch, watcher, listing, client, deadline);
        respond(&content, body)
    }
}

fn respond(content: &Content, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    if let Some(stale) = content.stale {
        response.extensions_mut().insert(stale);
    }
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    for warning in content.head.warnings.iter().flat_map(|text| text.parse()) {
        headers.append(WARNING, warning);
    }
    response
}
