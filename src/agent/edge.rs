//! Builds the parts of an edge node, and gives each what it uses.

use std::sync::Arc;

use tokio::sync::watch;

use crate::api::path::Resource;
use crate::auth::Auth;
use crate::autonomy::{HostPaths, Manager};
use crate::cache::Cache;
use crate::compat::yurthub::import::{self, Import};
use crate::enroll::CertificateManager;
use crate::local_api::LocalApi;
use crate::node::Node;
use crate::proxy::Proxy;
use crate::render::{self, PodListener, Renderer};
use crate::server::Edge;
use crate::site::{self, Site};
use crate::store::Store;
use crate::writes::Writes;
use crate::writes::pods::{Leases, PodWrites};

pub struct EdgeSettings {
    pub also_shared: Vec<Resource>,
    pub paths: HostPaths,
    pub render: render::Settings,
    pub site: site::Settings,
    pub import: Option<import::Settings>,
}

pub fn start(
    certificates: &CertificateManager,
    settings: EdgeSettings,
    store: Store,
    listener: watch::Receiver<PodListener>,
) -> Arc<Edge> {
    let node = certificates.node.as_str();
    let upstream = certificates.upstream.clone();
    let auth = Arc::new(Auth::start(&store, upstream.clone(), node));
    let cache = Cache::start(
        node,
        &settings.also_shared,
        store.clone(),
        upstream.clone(),
        auth.clone(),
    );
    let model = Node::start(
        node,
        settings.paths.kubelet_root.clone(),
        &store,
        &upstream,
        &auth,
        &cache,
    );
    let renderer = Renderer::start(model.clone(), settings.render, cache.clone(), listener);
    let import = Import {
        node: node.into(),
        store: store.clone(),
        upstream: upstream.clone(),
        auth: auth.clone(),
        cache: cache.clone(),
        model: model.clone(),
    };
    let findings = import.start(settings.import);
    let pod_logs = settings.paths.pod_logs.clone();
    let site = Site::new(
        settings.site,
        model.clone(),
        cache.clone(),
        store.clone(),
        upstream.clone(),
    );
    let manager = Manager::start(
        model.clone(),
        site,
        store.clone(),
        upstream.clone(),
        cache.clone(),
        renderer.clone(),
        auth.clone(),
        findings,
        certificates.configuration().clone(),
        settings.paths,
    );
    let timer = manager.clone();
    let silence = Box::new(move || timer.longest_silence());
    let pod_writes = PodWrites {
        node: model.clone(),
        cache: cache.clone(),
        auth: auth.clone(),
        renderer: renderer.clone(),
        store: store.clone(),
        leases: Leases::start(&store, upstream.clone(), model.pods.clone(), silence),
    };
    Arc::new(Edge {
        writes: Writes::new(model.clone(), upstream.clone(), cache.clone(), auth.clone()),
        local: Arc::new(LocalApi {
            node: model.clone(),
            renderer: renderer.clone(),
            manager: manager.clone(),
            upstream: upstream.clone(),
            pod_logs,
        }),
        manager,
        proxy: Proxy::new(upstream.clone(), pod_writes),
        node: model,
        store,
        upstream,
        cache,
        renderer,
        auth,
    })
}
