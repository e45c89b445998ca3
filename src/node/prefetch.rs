//! Pins in the cache all that is in the graph, fetches it whether or not kubelet asks, and unpins it
//! when its last pod has gone. A pass looks only at what has changed, but for a resync each minute.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, sleep_until};

use super::{Kind, Node, Owned, Pod, PodList, Reference};
use crate::api::path::{Resource, Target};
use crate::api::request::Selection;
use crate::auth::{Auth, NodePods, account_user};
use crate::cache::{Cache, Orphans, Unreadable, lister, pins, write};
use crate::host::next_tick;
use crate::upstream::{Backoff, Credential, Link, Upstream};

/// A burst of pod updates is looked at once.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);
const LONGEST_FETCH_PAUSE: Duration = Duration::from_secs(30);
/// The node may not read an attachment that does not exist, and for many drivers none ever will.
const LONGEST_ATTACHMENT_PAUSE: Duration = Duration::from_secs(600);

struct Prefetcher {
    node: Arc<Node>,
    auth: Arc<Auth>,
    cache: Arc<Cache>,
    link: Receiver<Link>,
    resync_at: Instant,
    /// When each object that is not stored may be asked for again.
    fetches: HashMap<Reference, (Instant, Backoff)>,
    /// The objects that may refer to others, but cannot be read. While there is one, nothing is unpinned.
    unresolved: HashSet<Reference>,
    /// The objects that have left the graph, and may still be pinned.
    released: HashSet<Reference>,
    orphans: Orphans,
    /// The cluster was found to have no CSINode, since the pods were last listed.
    csi_node_absent: bool,
}

pub fn start(node: Arc<Node>, upstream: &Upstream, auth: Arc<Auth>, cache: Arc<Cache>) {
    let prefetcher = Prefetcher {
        node,
        auth,
        cache,
        link: upstream.changes(),
        resync_at: Instant::now(),
        fetches: HashMap::new(),
        unresolved: HashSet::new(),
        released: HashSet::new(),
        orphans: Orphans::default(),
        csi_node_absent: false,
    };
    tokio::spawn(prefetcher.run());
}

impl Prefetcher {
    async fn run(mut self) {
        let (node, cache) = (self.node.clone(), self.cache.clone());
        let own = Selection::by_name("", &node.name);
        let own = lister::observe(&cache, Resource::nodes(), own).await;
        pins::pin_list(&cache, &node.pods.view());
        pins::pin_list(&cache, &own);
        let mut changes = node.pods.subscribe();
        loop {
            changes.mark_unchanged();
            let (list, pods) = node.pods.sync().await;
            // Without the pod list nothing is known to be unneeded.
            let due = match list == PodList::Read && !pods.is_refused() {
                true => Box::pin(self.pass()).await,
                false => next_tick(RESYNC_INTERVAL),
            };
            pins::reflect(&cache, &pods);
            let now = Instant::now();
            tokio::select! {
                _ = changes.changed() => {}
                _ = self.link.changed() => {
                    self.fetches.clear();
                    self.resync_at = now;
                }
                () = sleep_until(due) => {}
            }
            sleep_until(now + MIN_INTERVAL).await;
        }
    }

    /// Returns when the next pass is due.
    async fn pass(&mut self) -> Instant {
        let (changes, now) = (self.node.pods.take_changes(), Instant::now());
        let resync = changes.relisted || self.resync_at <= now;
        let mut dirty = take(&mut self.unresolved);
        let due = self.fetches.iter().filter(|(_, (due, _))| *due <= now);
        dirty.extend(due.map(|(reference, _)| reference.clone()));
        if resync {
            self.resync_at = next_tick(RESYNC_INTERVAL);
            dirty.extend(self.node.graph.lock().references().cloned());
            // An earlier run may have pinned some.
            dirty.extend(pins::pinned(&self.cache).iter().filter_map(Reference::to));
        }
        loop {
            dirty.extend(self.node.graph.lock().take_dirty());
            if dirty.is_empty() {
                break;
            }
            for reference in take(&mut dirty) {
                self.reconcile(reference).await;
            }
        }
        let all_parsed = self.node.pods.all_parsed();
        let may_unpin = all_parsed && self.unresolved.is_empty();
        if may_unpin {
            self.unpin_released();
        }
        if resync {
            let services = lister::observe(&self.cache, Resource::services(), Selection::default());
            pins::pin_list(&self.cache, &services.await);
        }
        if all_parsed && (resync || !changes.departed.is_empty()) {
            self.forget_identities(&changes.departed).await;
        }
        self.csi_node_absent &= !changes.relisted;
        self.fetch_csi_node().await;

        let retry = (may_unpin && !self.released.is_empty()).then(|| now + RETRY_INTERVAL);
        let fetches = self.fetches.values().map(|(due, _)| *due);
        fetches.chain(retry).fold(self.resync_at, Instant::min)
    }

    async fn reconcile(&mut self, reference: Reference) {
        let Some((kind, object)) = reference.target() else {
            return;
        };
        self.unresolved.remove(&reference);
        if !self.node.graph.lock().contains(&reference) {
            self.fetches.remove(&reference);
            self.released.insert(reference);
            return;
        }
        let is_followed = pins::pin(&self.cache, &object);
        if !is_followed && self.resolve(&reference, kind, &object).await.is_err() {
            self.unresolved.insert(reference);
        }
    }

    /// Links an object to what it refers to. It is fetched while it is missing, or a claim is unbound.
    async fn resolve(
        &mut self,
        reference: &Reference,
        kind: Kind,
        object: &Target,
    ) -> Result<(), Unreadable> {
        let (node, cache) = (&self.node, &self.cache);
        let stored_edges = async || {
            let Some(json) = pins::recall_object(cache, object).await? else {
                return Ok(None);
            };
            let edges = kind.edges(&json, &node.name, cache).await.ok();
            Ok(edges.filter(|edges| kind != Kind::PersistentVolumeClaim || !edges.is_empty()))
        };
        // A fetch that stayed due would have the passes spin while the disk cannot be read.
        let stored = stored_edges().await;
        let stored = stored.inspect_err(|_| _ = self.fetches.remove(reference))?;
        if let Some(edges) = stored.filter(|_| pins::has_record(cache, object)) {
            self.fetches.remove(reference);
            node.graph.lock().link(reference, edges, None);
            return Ok(());
        }
        let (now, is_attachment) = (Instant::now(), kind == Kind::VolumeAttachment);
        let mut refusal = node.graph.lock().refusal(reference);
        let fetch = self.fetches.entry(reference.clone());
        let (due, backoff) = fetch.or_insert_with(|| (now, Backoff::new(RETRY_INTERVAL)));
        if *due <= now {
            *due = now
                + backoff.pause(match is_attachment {
                    true => LONGEST_ATTACHMENT_PAUSE,
                    false => LONGEST_FETCH_PAUSE,
                });
            let keep = [StatusCode::OK, StatusCode::NOT_FOUND];
            let refused = pins::prefetch(cache, object, &keep).await;
            refusal = refused.map(|(_, reason)| reason).or(refusal);
            // Only a record that exists can be pinned.
            pins::pin(cache, object);
        }
        let edges = stored_edges().await?;
        // One that is lost, and of which the server has said nothing since, may still lead somewhere.
        if edges.is_none()
            && !is_attachment
            && !pins::has_record(cache, object)
            && refusal.is_none()
        {
            return Err(Unreadable);
        }
        (node.graph.lock()).link(reference, edges.unwrap_or_default(), refusal);
        Ok(())
    }

    /// Those that kubelet is still watching stay for a later pass.
    fn unpin_released(&mut self) {
        let graph = self.node.graph.lock();
        self.released.retain(|reference| {
            reference.target().is_some_and(|(kind, object)| {
                let is_wanted = graph.contains(reference)
                    || (kind.is_listed_whole() && graph.references().any(|other| other.is(kind)));
                !is_wanted && !pins::unpin(&self.cache, &object)
            })
        });
    }

    /// Drops the tokens of pods that have left, and what only their accounts could read.
    async fn forget_identities(&mut self, departed: &[Arc<Pod>]) {
        for pod in departed
            .iter()
            .filter(|pod| self.node.pods.get(&pod.key).is_none())
        {
            write::demote_records(
                &self.cache,
                &Owned::Pod(pod.key.clone()).target(&self.node.name),
            );
        }
        let present = self.node.pods.all();
        let uids = |pods: &[Arc<Pod>]| pods.iter().map(|pod| pod.uid.clone()).collect();
        let accounts = |pods: &[Arc<Pod>]| -> HashSet<String> {
            let references = pods.iter().flat_map(|pod| &pod.references);
            let tokens = references.filter_map(|(reference, _)| reference.token());
            (tokens.map(|it| account_user(&it.namespace, &it.service_account))).collect()
        };
        let pods = NodePods {
            present: uids(&present),
            departed: uids(departed),
        };
        let mut gone = self.auth.retain(&pods).await;
        gone.extend(accounts(departed));
        let accounts = accounts(&present);
        self.orphans.collect(&self.cache, &accounts, &gone).await;
    }

    /// kubelet reads its CSINode only as it starts, and cannot start without. So one that went with
    /// a damaged file would be missed only at a boot.
    async fn fetch_csi_node(&mut self) {
        let csi_nodes = Resource::csi_nodes();
        let object = Target::new(csi_nodes, "", &self.node.name);
        let is_online = self.link.borrow().serves(&Credential::Node);
        if is_online && !self.csi_node_absent && !pins::has_record(&self.cache, &object) {
            let refused = pins::prefetch(&self.cache, &object, &[StatusCode::OK]).await;
            self.csi_node_absent = refused.is_some_and(|(code, _)| code == StatusCode::NOT_FOUND);
        }
    }
}
