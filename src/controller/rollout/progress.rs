//! What one round of a rollout hands to the next. Losing it costs a little time, and nothing else.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use tokio::time::Instant;

use super::daemon_set::{DaemonSet, Revision};
use super::member::REVISION_LABEL;
use super::plan::Slot;
use crate::controller::api::{self, Api};
use crate::controller::cache::Cache;
use crate::controller::node::Truth;
use crate::controller::pod::Pod;

/// A DaemonSet's status has caught up with the loss of a pod by then.
const STATUS_LAG: Duration = Duration::from_secs(30);
/// The API server forgets an event after an hour.
const WARN_AGAIN: Duration = Duration::from_secs(50 * 60);

#[derive(Default)]
pub struct Progress {
    /// Of a generation.
    revision: Option<(u64, Arc<Revision>)>,
    /// The UIDs of the pods that have been deleted, which the cache may not know yet.
    pub deleted: HashSet<Box<str>>,
    /// By UID: since when a pod has been Ready, or a pull pod alone. Nodes' own clocks may say anything.
    since: HashMap<Box<str>, Instant>,
    paused_until: Option<Instant>,
    warned: Option<(String, Instant)>,
}

#[derive(Deserialize)]
struct Revisions {
    items: Option<Vec<Revision>>,
}

impl Progress {
    pub fn pause(&mut self, time: Duration) {
        self.paused_until = Some(Instant::now() + time);
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until
            .is_some_and(|until| Instant::now() < until)
    }

    pub fn is_news(&mut self, trouble: &str) -> bool {
        // The next failure of a write may be worded otherwise.
        let subject = trouble.split(": ").next().unwrap_or_default();
        self.warned
            .take_if(|(said, at)| said != subject || at.elapsed() > WARN_AGAIN);
        let is_news = self.warned.is_none();
        self.warned
            .get_or_insert_with(|| (subject.into(), Instant::now()));
        is_news
    }

    /// Its newest, once Kubernetes' own controller has recorded that.
    pub async fn revision(
        &mut self,
        api: &Api,
        set: &DaemonSet,
    ) -> Result<Option<Arc<Revision>>, api::Error> {
        let generation = set.metadata.generation;
        self.revision.take_if(|(of, _)| *of != generation);
        if self.revision.is_none() && set.status.observed_generation == generation {
            let path = format!(
                "/apis/apps/v1/namespaces/{}/controllerrevisions?labelSelector={REVISION_LABEL}",
                set.metadata.namespace
            );
            let all = api.get::<Revisions>(&path).await?.items.unwrap_or_default();
            let newest = all
                .into_iter()
                .filter(|it| it.is_of(set))
                .max_by_key(|it| it.revision);
            self.revision = newest.map(|it| (generation, Arc::new(it)));
        }
        Ok(self.revision.clone().map(|(_, revision)| revision))
    }

    /// Sorts all of a DaemonSet's pods by node.
    pub fn slots(&mut self, cache: &Cache, set: &DaemonSet, pods: &[Arc<Pod>]) -> Vec<Slot> {
        let (earlier, deleted) = (
            std::mem::take(&mut self.since),
            std::mem::take(&mut self.deleted),
        );
        let (mut slots, mut stopping) = (BTreeMap::<&str, Slot>::new(), HashSet::new());
        for pod in pods {
            let slot = slots.entry(&pod.node).or_default();
            if pod.member.as_ref().is_some_and(|it| it.is_pull) {
                slot.pull = Some(pod.clone());
            } else if pod.terminating || deleted.contains(&pod.uid) {
                self.deleted.insert(pod.uid.clone());
                stopping.insert(&*pod.node);
            } else {
                slot.pod = Some(pod.clone());
            }
        }
        let mut has_lasted = |pod: &Pod, time: Duration| {
            let since = earlier.get(&pod.uid).copied().unwrap_or_else(Instant::now);
            self.since.insert(pod.uid.clone(), since);
            since.elapsed() >= time
        };
        let min_ready = Duration::from_secs(set.spec.min_ready_seconds);
        for (name, slot) in &mut slots {
            let node = cache.node(name);
            slot.node = name.to_string();
            slot.is_online = node.is_some_and(|node| node.ready() == Some(Truth::True));
            match (&slot.pod, &slot.pull) {
                (Some(pod), _) => {
                    slot.is_available = pod.ready == Some(Truth::True) && has_lasted(pod, min_ready)
                }
                (None, Some(pull)) if !stopping.contains(name) => {
                    slot.is_abandoned =
                        has_lasted(pull, STATUS_LAG) && set.status.number_unavailable == 0
                }
                (None, _) => {}
            }
        }
        slots.into_values().collect()
    }
}
