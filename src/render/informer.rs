//! Keeps the filters' facts current, from the node's own views.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch::Receiver;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Loaded, PodListener, Renderer, Settings};
use crate::api::object::{items, mentions};
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::Lister;
use crate::render::filter::{Facts, Filter, Topology, token_holders};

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
    fn question(self, pool: &str) -> Option<(Resource, Selection)> {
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

/// Applies a change, keeping the same `Arc` if it turns out to be none. Returns whether it was one.
pub fn revise<T: Clone + PartialEq>(current: &mut Arc<T>, change: impl FnOnce(&mut T)) -> bool {
    let mut revised = T::clone(current);
    change(&mut revised);
    let differs = revised != **current;
    if differs {
        *current = Arc::new(revised);
    }
    differs
}

/// Visits the objects that mention one of `marks`, or all if there are none. Returns `None` if there
/// is no news, or it cannot be read just now; otherwise whether the view holds a list at all.
async fn read(
    lister: &mut Lister,
    marks: &[&str],
    mut visit: impl FnMut(&str, &Value),
) -> Option<bool> {
    let Some(content) = lister.news()? else {
        return Some(false);
    };
    let visiting = content.rows.for_each(|row| {
        if marks.is_empty() || marks.iter().any(|mark| mentions(&row.value, mark)) {
            visit(
                &row.key,
                &serde_json::from_slice(&row.value).unwrap_or_default(),
            );
        }
    });
    let read = visiting
        .await
        .inspect_err(|cause| lister.store_failed(*cause));
    read.ok().map(|()| true)
}

struct FilterInformer {
    renderer: Arc<Renderer>,
    settings: Settings,
    config: Lister,
    node: Lister,
    pods: Lister,
    /// With the task that keeps it followed.
    pool: Option<(Lister, JoinSet<()>)>,
}

pub async fn run(renderer: Arc<Renderer>, settings: Settings, mut listener: Receiver<PodListener>) {
    let cache = renderer.cache.clone();
    let node = renderer.facts().node.clone();
    let (config_maps, config) = (
        Resource::core("configmaps"),
        Selection::by_name(&settings.namespace, FILTER_CONFIG),
    );
    if !settings.filters.is_empty() {
        tokio::spawn(
            cache
                .clone()
                .keep_followed(config_maps.clone(), config.clone()),
        );
    }
    let mut informer = FilterInformer {
        config: cache.observe(config_maps, config).await,
        node: cache
            .observe(Resource::core("nodes"), Selection::by_name("", &node))
            .await,
        pods: cache
            .observe(
                Resource::core("pods"),
                Selection::by_field("", "spec.nodeName", &node),
            )
            .await,
        pool: None,
        renderer: renderer.clone(),
        settings,
    };
    let _ = timeout(LISTENER_TIME, listener.wait_for(|listener| listener.tried)).await;
    renderer.reports.loaded().await;
    renderer.redirection.loaded().await;
    renderer.show_reports();
    informer.change(|facts| facts.servers = cache.servers());
    informer.take_listener(&mut listener);
    informer.read_config().await;
    informer.reach(Loaded::BootFile);

    let mut services = cache
        .observe(Resource::services(), Selection::default())
        .await;
    loop {
        informer.take_listener(&mut listener);
        Box::pin(async {
            informer.read_config().await;
            informer.read_pool().await;
            informer.read_services(&mut services).await;
            informer.read_pods().await;
        })
        .await;
        informer.reach(Loaded::Everything);
        renderer
            .first
            .get_or_init(|| renderer.inputs.borrow().clone());
        sleep(MIN_INTERVAL).await;
        let all_trust = renderer.facts().all_trust;
        tokio::select! {
            Ok(()) = listener.changed() => {}
            () = informer.config.has_news() => {}
            () = informer.node.has_news() => {}
            () = services.has_news() => {}
            () = informer.pods.has_news(), if !all_trust => {}
            Some(()) = async { informer.pool.as_ref()?.0.has_news().await; Some(()) } => {}
            () = renderer.redirection.changed.notified() => {
                informer.pods.forget();
                informer.change(|facts| facts.all_trust &= renderer.redirection.since() != Some(u64::MAX));
            }
        }
    }
}

impl FilterInformer {
    fn change(&self, change: impl FnOnce(&mut Facts)) {
        let inputs = &self.renderer.inputs;
        inputs.send_if_modified(|inputs| revise(&mut inputs.facts, change));
    }

    fn reach(&self, stage: Loaded) {
        let inputs = &self.renderer.inputs;
        inputs.send_if_modified(|inputs| std::mem::replace(&mut inputs.loaded, stage) != stage);
    }

    fn take_listener(&self, listener: &mut Receiver<PodListener>) {
        let listener = listener.borrow_and_update().clone();
        self.change(|facts| {
            (facts.listener, facts.authority) = (listener.address, listener.authority);
            facts.cluster_signed = listener.cluster_signed;
            facts.all_trust |= listener.cluster_signed;
            facts.before_redirect = self.renderer.redirection.before();
        });
        if listener.cluster_signed {
            self.renderer.elders.lock().clear();
        }
        // Whatever starts meanwhile will not trust the agent.
        if self.renderer.facts().redirect().is_none()
            && self.renderer.redirection.since() != Some(u64::MAX)
        {
            let renderer = self.renderer.clone();
            tokio::spawn(async move { renderer.forget_redirection().await });
        }
    }

    async fn read_config(&mut self) {
        let mut clients = BTreeMap::new();
        let visit = |_: &str, config: &Value| {
            for (name, list) in config["data"].as_object().into_iter().flatten() {
                let names = list.as_str().unwrap_or_default().split(',').map(str::trim);
                let names = names.filter(|name| !name.is_empty()).map(String::from);
                clients.extend(Filter::named(name).zip(Some(names.collect())));
            }
        };
        if read(&mut self.config, &[], visit).await.is_some() {
            self.change(|facts| facts.clients = clients);
        }
    }

    async fn read_pool(&mut self) {
        let mut pool = self.settings.pool.clone();
        let visit = |_: &str, node: &Value| {
            let label = node["metadata"]["labels"][POOL_LABEL].as_str();
            pool = pool
                .take()
                .or(label.filter(|name| !name.is_empty()).map(String::from));
        };
        if read(&mut self.node, &[POOL_LABEL], visit).await.is_some()
            && pool != self.renderer.facts().pool
        {
            self.pool = None;
            let question = pool
                .as_deref()
                .and_then(|pool| self.settings.pool_source.question(pool));
            if let Some((resource, selection)) = question {
                let (cache, mut task) = (&self.renderer.cache, JoinSet::new());
                task.spawn(
                    cache
                        .clone()
                        .keep_followed(resource.clone(), selection.clone()),
                );
                self.pool = Some((cache.observe(resource, selection).await, task));
            }
            self.change(|facts| (facts.pool, facts.pool_nodes) = (pool, None));
        }

        let Some((lister, _)) = &mut self.pool else {
            return;
        };
        let mut nodes: Option<BTreeSet<String>> = None;
        let visit = |_: &str, source: &Value| {
            let in_bucket = items(source, "/nodes").map(|node| &node["name"]);
            let names = items(source, "/status/nodes").chain(in_bucket);
            nodes
                .get_or_insert_default()
                .extend(names.filter_map(Value::as_str).map(String::from));
        };
        if read(lister, &[], visit).await.is_some() {
            self.change(|facts| facts.pool_nodes = nodes);
        }
    }

    async fn read_services(&self, services: &mut Lister) {
        let (mut topologies, mut always_ready) = (BTreeMap::new(), BTreeSet::new());
        let visit = |key: &str, service: &Value| {
            topologies
                .extend(Topology::of_service(service).map(|topology| (key.to_owned(), topology)));
            always_ready.extend((service["spec"][ALWAYS_READY] == true).then(|| key.to_owned()));
        };
        if read(services, &[Topology::ANNOTATION, ALWAYS_READY], visit).await == Some(true) {
            self.change(|facts| facts.topologies = topologies);
            self.renderer
                .change_local(|local| local.always_ready = Arc::new(always_ready));
        }
    }

    /// Once there are no elders there can be no new ones, so the pods need no more reading.
    async fn read_pods(&mut self) {
        let mut found = BTreeMap::new();
        let known = match self.renderer.redirection.since() {
            _ if self.renderer.facts().all_trust => return,
            None => Some(true),
            Some(since) => {
                let visit = |key: &str, pod: &Value| {
                    let containers = token_holders(pod, &(0..since));
                    found.extend((!containers.is_empty()).then(|| (key.to_owned(), containers)));
                };
                let known = read(&mut self.pods, &["\"running\""], visit).await;
                // Until kubelet has come, any container that starts is another elder.
                known.map(|known| known && since != u64::MAX)
            }
        };
        if let Some(known) = known {
            self.change(|facts| facts.all_trust = known && found.is_empty());
            *self.renderer.elders.lock() = found;
        }
    }
}
