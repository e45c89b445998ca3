//! Keeps the filters' facts current, from the node's own views.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch::Receiver;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::backends::{Backends, Candidates};
use super::{CurrentInputs, Loaded, PodListener, Settings};
use crate::api::object::{items, mentions};
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Cache, Delta, Lister, lister};
use crate::node::{Node, Peers, Statuses};
use crate::render::filter::{Facts, Filter, Topology};

/// A boot waits no longer for the listener.
const LISTENER_TIME: Duration = Duration::from_secs(2);
/// A burst of changes is looked at once.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// The ConfigMap that adds clients to the filters.
pub const FILTER_CONFIG: &str = "yurt-hub-cfg";
const POOL_LABEL: &str = "apps.openyurt.io/nodepool";
const ALWAYS_READY: &str = "publishNotReadyAddresses";

/// What says which nodes are in a pool.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum PoolSource {
    #[default]
    NodePool,
    NodeBuckets,
    Nothing,
}

impl PoolSource {
    fn query(self, pool: &str) -> Option<(Resource, Selection)> {
        Some(match self {
            Self::NodePool => (
                Resource::new("apps.openyurt.io/v1beta2", "nodepools"),
                Selection::by_name("", pool),
            ),
            Self::NodeBuckets => (
                Resource::new("apps.openyurt.io/v1alpha1", "nodebuckets"),
                Selection {
                    labels: format!("openyurt.io/pool-name={pool}"),
                    ..Selection::default()
                },
            ),
            Self::Nothing => return None,
        })
    }
}

/// All the objects of a small list, if it has changed and can be read.
async fn reread(lister: &mut Lister) -> Option<Vec<Value>> {
    lister.start_over_if_changed().then_some(())?;
    let mut objects = Vec::new();
    let mut collect = |delta: Delta| {
        if let Delta::Object(_, Some(json)) = delta {
            objects.push(serde_json::from_slice(json).unwrap_or_default());
        }
    };
    lister.deltas(&mut collect).await.ok()?;
    Some(objects)
}

struct FilterInformer {
    node: Arc<Node>,
    cache: Arc<Cache>,
    settings: Settings,
    /// As they will next be published.
    facts: Facts,
    config: Lister,
    node_object: Lister,
    /// With the task that keeps it followed.
    pool: Option<(Lister, JoinSet<Infallible>)>,
    /// For which the backends were last found.
    contact: Contact,
    candidates: Candidates,
}

#[derive(Clone, Copy, PartialEq)]
enum Contact {
    /// The cloud's EndpointSlices are right.
    Current,
    /// The cloud has not heard of some pods.
    Behind,
    CutOff,
}

impl Contact {
    fn of(statuses: &Statuses) -> Self {
        match (statuses.is_cut_off, statuses.by_key.is_empty()) {
            (true, _) => Self::CutOff,
            (false, false) => Self::Behind,
            (false, true) => Self::Current,
        }
    }
}

pub async fn run(
    node: Arc<Node>,
    cache: Arc<Cache>,
    inputs: Arc<CurrentInputs>,
    settings: Settings,
    mut listener: Receiver<PodListener>,
) {
    let config_maps = Resource::core("configmaps");
    let config = Selection::by_name(&settings.namespace, FILTER_CONFIG);
    if !settings.filters.is_empty() {
        let follow = lister::keep_followed(cache.clone(), config_maps.clone(), config.clone());
        tokio::spawn(follow);
    }
    let own = Selection::by_name("", &node.name);
    let mut informer = FilterInformer {
        node: node.clone(),
        cache: cache.clone(),
        settings,
        facts: Facts::clone(&inputs.get().facts),
        config: lister::observe(&cache, config_maps, config).await,
        node_object: lister::observe(&cache, Resource::nodes(), own).await,
        pool: None,
        contact: Contact::Current,
        candidates: Candidates::default(),
    };
    let _ = timeout(LISTENER_TIME, listener.wait_for(|listener| listener.tried)).await;
    node.statuses.loaded().await;
    node.journal.loaded().await;
    node.bypass.loaded().await;
    informer.facts.servers = cache.servers();
    informer.take_listener(&mut listener);
    informer.read_config().await;
    inputs.publish(Loaded::BootFile, &informer.facts);

    let services = lister::observe(&cache, Resource::services(), Selection::default());
    let (mut services, mut pods) = (services.await, node.pods.subscribe());
    let (mut loaded, mut statuses) = (Loaded::BootFile, node.statuses.subscribe());
    let mut peers = node.peers.subscribe();
    loop {
        Box::pin(async {
            informer.take_listener(&mut listener);
            informer.read_config().await;
            // kubelet's inputs must not wait for the bulk file.
            inputs.publish(loaded, &informer.facts);
            informer.read_pool().await;
            informer.read_services(&mut services).await;
            informer.find_backends().await;
            node.pods.sync().await;
            informer.facts.local_endpoints =
                Backends::of_local_endpoints(&cache, &node.pods.all()).await;
            node.bypass.recheck().await;
        })
        .await;
        (informer.facts.all_trust, loaded) = (node.bypass.all_trust(), Loaded::Everything);
        inputs.publish(loaded, &informer.facts);
        sleep(MIN_INTERVAL).await;
        tokio::select! {
            Ok(()) = listener.changed() => {}
            () = informer.config.has_news() => {}
            () = informer.node_object.has_news() => {}
            () = services.has_news() => {}
            Ok(()) = pods.changed() => {}
            Some(()) = async { informer.pool.as_ref()?.0.has_news().await; Some(()) } => {}
            () = node.bypass.changed() => {}
            Ok(()) = peers.changed() => {}
            _ = statuses.wait_for(|now| Contact::of(now) != informer.contact) => {}
        }
    }
}

impl FilterInformer {
    fn take_listener(&mut self, listener: &mut Receiver<PodListener>) {
        let listener = listener.borrow_and_update().clone();
        let (facts, bypass) = (&mut self.facts, &self.node.bypass);
        (facts.listener, facts.authority) = (listener.address, listener.authority);
        facts.cluster_signed = listener.cluster_signed;
        bypass.set_listener(facts.redirect().is_some(), listener.cluster_signed);
        (facts.all_trust, facts.before_redirect) = (bypass.all_trust(), bypass.before_redirect());
    }

    async fn read_config(&mut self) {
        let Some(configs) = reread(&mut self.config).await else {
            return;
        };
        self.facts.clients.clear();
        let entries = configs.iter().filter_map(|it| it["data"].as_object());
        for (filter, list) in entries.flatten() {
            let names = list.as_str().unwrap_or_default().split(',').map(str::trim);
            let names = names.filter(|name| !name.is_empty()).map(String::from);
            (self.facts.clients).extend(Filter::named(filter).zip(Some(names.collect())));
        }
    }

    async fn read_pool(&mut self) {
        if let Some(nodes) = reread(&mut self.node_object).await {
            let label = (nodes.iter()).find_map(|it| it["metadata"]["labels"][POOL_LABEL].as_str());
            let label = label.filter(|name| !name.is_empty()).map(String::from);
            let pool = self.settings.pool.clone().or(label);
            if pool != self.facts.pool {
                self.follow_pool(pool).await;
            }
        }
        if let Some((lister, _)) = &mut self.pool
            && let Some(sources) = reread(lister).await
        {
            let names = sources.iter().flat_map(|source| {
                let in_bucket = items(source, "/nodes").map(|node| &node["name"]);
                items(source, "/status/nodes").chain(in_bucket)
            });
            let names = names.filter_map(Value::as_str).map(String::from);
            self.facts.pool_nodes = lister.has_answer().then(|| names.collect());
        }
    }

    async fn follow_pool(&mut self, pool: Option<String>) {
        let query = (pool.as_deref()).and_then(|pool| self.settings.pool_source.query(pool));
        (self.pool, self.facts.pool, self.facts.pool_nodes) = (None, pool, None);
        if let Some((resource, selection)) = query {
            let follow =
                lister::keep_followed(self.cache.clone(), resource.clone(), selection.clone());
            let task = JoinSet::from_iter([follow]);
            let lister = lister::observe(&self.cache, resource, selection).await;
            self.pool = Some((lister, task));
        }
    }

    async fn find_backends(&mut self) {
        let contact = Contact::of(&self.node.statuses.subscribe().borrow());
        let mut peers = self.node.peers.borrow().clone();
        peers.retain(|_, peer| contact == Contact::CutOff || peer.cloud_is_behind);
        let bound = |peers: &Peers| {
            Vec::from_iter(
                peers
                    .iter()
                    .map(|(name, it)| (name.clone(), it.bound.clone())),
            )
        };
        if contact != self.contact || bound(&peers) != bound(&self.facts.peers) {
            self.node.pods.sync().await;
            let local = (contact != Contact::Current).then(|| self.node.pods.all());
            let candidates = Candidates::new(
                &local.unwrap_or_default(),
                &peers,
                contact == Contact::CutOff,
            );
            let Ok(backends) = Backends::find(&self.cache, &candidates).await else {
                return;
            };
            (self.facts.backends, self.candidates, self.contact) = (backends, candidates, contact);
        }
        self.facts.peers = peers;
    }

    /// While the Services are absent or cannot be read, what they last said stands.
    async fn read_services(&mut self, services: &mut Lister) {
        let mut topologies = self.facts.topologies.clone();
        let mut always_ready = self.facts.always_ready.clone();
        let mut backends = self.facts.backends.clone();
        let mut apply = |delta: Delta| {
            backends.apply(&delta, &self.candidates);
            match delta {
                Delta::Absent => {}
                Delta::Replace => (topologies, always_ready) = Default::default(),
                Delta::Object(key, json) => {
                    let marks = [Topology::ANNOTATION, ALWAYS_READY];
                    let marked = json.filter(|json| marks.iter().any(|mark| mentions(json, mark)));
                    let parsed = marked.and_then(|json| serde_json::from_slice(json).ok());
                    let service: Value = parsed.unwrap_or_default();
                    topologies.set(key, Topology::of_service(&service));
                    always_ready.set(key, (service["spec"][ALWAYS_READY] == true).then_some(()));
                }
            }
        };
        if services.deltas(&mut apply).await.is_ok() {
            (self.facts.topologies, self.facts.always_ready) = (topologies, always_ready);
            self.facts.backends = backends;
        }
    }
}
