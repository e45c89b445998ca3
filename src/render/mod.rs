//! What a client sees: the cache, plus what kubelet has reported offline, through the filters.

mod bypass;
pub mod filter;
mod informer;
mod list;
mod overlay;
mod relay;
mod resync;
mod transform;
mod warning;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue, WARNING};
use tokio::sync::watch::{Receiver, Sender};

pub use informer::{FILTER_CONFIG, PoolSource};
pub use overlay::LocalStatus;
pub use transform::Reader;
pub use warning::Warnings;

use crate::api::JSON;
use crate::api::body::{Body, BodyError};
use crate::cache::{Cache, Content};
use crate::render::filter::{Facts, Filter};
use crate::store::{PersistentMap, Store, Tier};
use bypass::Redirection;
use overlay::Local;
use resync::Checkpoints;
use transform::Transform;

#[derive(Default)]
pub struct Settings {
    pub filters: BTreeSet<Filter>,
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

/// How much has been read since the start. What a boot needs first does not wait for the bulk file.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Loaded {
    #[default]
    Nothing,
    BootFile,
    Everything,
}

/// All that decides how an object is shown, at one moment.
#[derive(Clone, Default)]
struct Inputs {
    loaded: Loaded,
    facts: Arc<Facts>,
    local: Arc<Local>,
}

pub struct Renderer {
    cache: Arc<Cache>,
    inputs: Sender<Inputs>,
    /// As the last run left them, and so as a client from before the restart may have seen them.
    first: OnceLock<Inputs>,
    reports: Arc<PersistentMap<LocalStatus>>,
    redirection: Redirection,
    /// By pod, the containers that were running before pods were sent to the agent.
    elders: parking_lot::Mutex<BTreeMap<String, Vec<String>>>,
    checkpoints: Checkpoints,
}

impl Renderer {
    pub fn start(
        node: &str,
        settings: Settings,
        store: &Store,
        cache: Arc<Cache>,
        listener: Receiver<PodListener>,
    ) -> Arc<Self> {
        let facts = Facts {
            node: node.into(),
            enabled: settings.filters.clone(),
            ..Facts::default()
        };
        let renderer = Arc::new(Self {
            cache,
            inputs: Sender::new(Inputs {
                facts: Arc::new(facts),
                ..Inputs::default()
            }),
            first: OnceLock::new(),
            reports: PersistentMap::start(store, Tier::Boot, "reports"),
            redirection: Redirection::start(store),
            elders: Default::default(),
            checkpoints: Checkpoints::default(),
        });
        tokio::spawn(informer::run(renderer.clone(), settings, listener));
        renderer
    }

    pub fn facts(&self) -> Arc<Facts> {
        self.inputs.borrow().facts.clone()
    }

    async fn loaded(&self, enough: Loaded) -> Inputs {
        let mut changes = self.inputs.subscribe();
        let loaded = changes.wait_for(|now| now.loaded >= enough).await;
        // The sender lives as long as `self`.
        loaded.map(|now| now.clone()).unwrap_or_default()
    }
}

/// Sends what `next` gives until that is nothing. An error breaks the connection, so that a client
/// cannot take a part for the whole.
fn body<S, F>(state: S, next: fn(S) -> F) -> Body
where
    S: Send + 'static,
    F: Future<Output = Result<Option<(bytes::Bytes, S)>, BodyError>> + Send + 'static,
{
    use futures_util::TryStreamExt;
    let frames = futures_util::stream::try_unfold(state, next).map_ok(hyper::body::Frame::data);
    Body::new(http_body_util::StreamBody::new(frames))
}

fn respond(content: &Content, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    if let Some(stale) = content.stale {
        response.extensions_mut().insert(stale);
    }
    for warning in content
        .head
        .warnings
        .iter()
        .filter_map(|warning| warning.parse().ok())
    {
        response.headers_mut().append(WARNING, warning);
    }
    response
}
