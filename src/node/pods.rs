//! The index of this node's pods. Each event is parsed once, and also applied to the graph.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Graph, Pod};
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Cache, Delta, Lister, lister};
use crate::store::StoreError;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The state of the stored pod list. Unless it is `Read`, the index holds the pods last seen.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum PodList {
    #[default]
    Absent,
    Unreadable(StoreError),
    Read,
}

#[derive(Default)]
struct Index {
    /// `None` for a pod that could not be parsed.
    pods: HashMap<String, Option<Arc<Pod>>>,
    unparsed: usize,
    list: PodList,
    changes: Changes,
}

/// What has happened since the prefetcher last asked.
#[derive(Default)]
pub(super) struct Changes {
    pub relisted: bool,
    pub departed: Vec<Arc<Pod>>,
}

pub struct Pods {
    cache: Arc<Cache>,
    selection: Selection,
    /// Whoever holds the lock is bringing the index up to date.
    lister: tokio::sync::Mutex<Option<Lister>>,
    index: Mutex<Index>,
    graph: Arc<Mutex<Graph>>,
    changed: watch::Sender<()>,
}

impl Pods {
    pub(super) fn start(node: &str, cache: Arc<Cache>, graph: Arc<Mutex<Graph>>) -> Arc<Self> {
        let pods = Arc::new(Self {
            cache,
            selection: Selection::by_field("", "spec.nodeName", node),
            lister: Default::default(),
            index: Default::default(),
            graph,
            changed: Default::default(),
        });
        tokio::spawn(pods.clone().follow());
        pods
    }

    async fn follow(self: Arc<Self>) {
        loop {
            match self.sync().await {
                (PodList::Unreadable(_), _) => tokio::time::sleep(RETRY_INTERVAL).await,
                (_, lister) => lister.has_news().await,
            }
        }
    }

    /// Brings the index up to date. Also returns the lister, at the place that the index has reached.
    pub async fn sync(&self) -> (PodList, Lister) {
        let mut lister = self.lister.lock().await;
        let lister = match &mut *lister {
            Some(lister) => lister,
            none => {
                let (pods, selection) = (Resource::core("pods"), self.selection.clone());
                none.insert(lister::observe(&self.cache, pods, selection).await)
            }
        };
        let (mut list, mut unlisted) = (None, HashSet::new());
        let mut apply = |delta: Delta| {
            list = Some(PodList::Read);
            match delta {
                Delta::Absent => list = Some(PodList::Absent),
                Delta::Replace => {
                    let mut index = self.index.lock();
                    index.changes.relisted = true;
                    unlisted = index.pods.keys().cloned().collect();
                }
                Delta::Object(key, json) => {
                    unlisted.remove(key);
                    self.set(key, json);
                }
            }
        };
        match lister.deltas(&mut apply).await {
            Ok(()) => unlisted.iter().for_each(|key| self.set(key, None)),
            Err(cause) => list = Some(PodList::Unreadable(cause)),
        }
        let mut index = self.index.lock();
        if let Some(list) = list {
            index.list = list;
            self.changed.send_replace(());
        }
        (index.list, lister.clone())
    }

    fn set(&self, key: &str, json: Option<&[u8]>) {
        let parse = |json| {
            let pod = Pod::parse(json).map_err(|cause| cause.classify());
            pod.inspect_err(|kind| tracing::warn!("cannot read pod {key:?}: {kind:?} error"))
        };
        let new = json.map(|json| parse(json).ok().map(Arc::new));
        let mut index = self.index.lock();
        let old = match &new {
            Some(pod) => index.pods.insert(key.into(), pod.clone()),
            None => index.pods.remove(key),
        };
        index.unparsed += usize::from(matches!(new, Some(None)));
        index.unparsed -= usize::from(matches!(old, Some(None)));
        let (old, new) = (old.flatten(), new.flatten());
        (self.graph.lock()).replace_pod(old.as_deref(), new.as_deref());
        let departed = old.filter(|old| new.is_none_or(|new| new.uid != old.uid));
        index.changes.departed.extend(departed);
    }

    /// Fires after each change of the index.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// The stored list itself.
    pub fn view(&self) -> Lister {
        lister::now(&self.cache, Resource::core("pods"), self.selection.clone())
    }

    pub fn all_parsed(&self) -> bool {
        self.index.lock().unparsed == 0
    }

    pub fn get(&self, key: &str) -> Option<Arc<Pod>> {
        self.index.lock().pods.get(key)?.clone()
    }

    /// In the order of their keys.
    pub fn all(&self) -> Vec<Arc<Pod>> {
        let pods = &self.index.lock().pods;
        let mut keys: Vec<&str> = pods.keys().map(String::as_str).collect();
        keys.sort_unstable();
        keys.iter().filter_map(|key| pods[*key].clone()).collect()
    }

    pub fn by_uid(&self, uid: &str) -> Option<Arc<Pod>> {
        let pods = &self.index.lock().pods;
        pods.values().flatten().find(|pod| pod.uid == uid).cloned()
    }

    pub fn key_of(&self, uid: &str) -> Option<String> {
        Some(self.by_uid(uid)?.key.clone())
    }

    /// Whether a pod runs as this service account.
    pub async fn has_account(&self, user: &str) -> bool {
        self.sync().await;
        self.any(|pod| pod.user == user)
    }

    pub(super) fn any(&self, test: impl Fn(&Pod) -> bool) -> bool {
        (self.index.lock().pods.values().flatten()).any(|pod| test(pod))
    }

    pub(super) fn take_changes(&self) -> Changes {
        std::mem::take(&mut self.index.lock().changes)
    }
}
