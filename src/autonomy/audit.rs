//! Compares what a reboot would need with what is on flash.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Mutex;
use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use super::{Context, Note};
use crate::api::object::items;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{NotStored, lister, persisted};
use crate::node::{Kind, Pod, PodList, ReadBack, Reference};
use crate::store::{Durability, Tier};

/// An object is read back when it has changed, and this often, since flash also rots at rest.
const REREAD_INTERVAL: Duration = Duration::from_secs(600);
/// A card whose slowness has cost the node its autonomy must do without a slow commit for this long.
/// Otherwise one that is slow on and off would turn the condition each time.
const PROBATION: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The cluster has no such object.
    Absent,
    /// The claim has no volume.
    Unbound,
    /// It could not be fetched or stored.
    Failed(String),
    /// Nothing has gone wrong yet but the link.
    NotFetched,
    /// The store itself is in trouble.
    Disk(String),
}

/// Something that a reboot would need and not find.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Missing {
    pub what: String,
    pub reference: Option<Reference>,
    /// The pods that need it, in order; none if all do.
    pub pods: Vec<String>,
    /// Whether a container of one of them has ever started.
    pub has_run: bool,
    pub cause: Cause,
}

impl Missing {
    pub fn new(what: &str, cause: Cause) -> Self {
        Self {
            what: what.into(),
            reference: None,
            pods: Vec::new(),
            has_run: false,
            cause,
        }
    }

    /// Whether its pods could not start online either. That is no fault of the node's.
    pub fn is_the_pods_own(&self) -> bool {
        let answered = |code| {
            let refusal = format!("the API server answered {code}");
            matches!(&self.cause, Cause::Failed(reason) if reason.starts_with(&refusal))
        };
        match (&self.reference, &self.cause) {
            (None, _) => false,
            (_, Cause::Absent | Cause::Unbound) => true,
            // A node is refused an attachment that does not exist, and a token that its pod may
            // not have. For a pod that has run, a 403 is more likely a restarting server's.
            (Some(it), _) if it.token().is_some() || it.is(Kind::VolumeAttachment) => {
                answered(404) || (!self.has_run && [400, 403, 422].into_iter().any(answered))
            }
            // The server does not have that API.
            (Some(it), _) => it.is(Kind::ClusterTrustBundle) && answered(404),
        }
    }

    pub fn describe(&self) -> String {
        let what = &self.what;
        match &self.cause {
            Cause::Absent => format!("{what} does not exist in the cluster"),
            Cause::Unbound => format!("{what} is not bound to a volume"),
            Cause::Failed(reason) => format!("{what} is not stored: {reason}"),
            Cause::NotFetched => format!("{what} has not been fetched"),
            Cause::Disk(reason) => format!("{what} is behind: {reason}"),
        }
    }
}

pub struct Audit {
    pub missing: Vec<Missing>,
    /// Those that a reboot would start.
    pub pods: Vec<Arc<Pod>>,
    /// If not, `pods` are those last read, and more may be missing.
    pub knows_pods: bool,
}

pub struct Auditor {
    context: Arc<Context>,
    memory: Mutex<Memory>,
}

/// Lets an idle node's audits cost next to nothing.
struct Memory {
    pods: Receiver<()>,
    /// The store's revision at the last audit, if that found all that the pods need.
    complete_at: Option<u64>,
    reread_at: Instant,
    /// Autonomy is reported lost, and the store is to blame.
    distrusts_disk: bool,
}

impl Auditor {
    pub fn new(context: Arc<Context>) -> Self {
        let memory = Mutex::new(Memory {
            pods: context.node.pods.subscribe(),
            complete_at: None,
            reread_at: Instant::now(),
            distrusts_disk: false,
        });
        Self { context, memory }
    }

    pub async fn distrust_disk(&self, distrusts: bool) {
        self.memory.lock().await.distrusts_disk = distrusts;
    }

    /// With `thorough`, nothing is taken from an earlier audit.
    pub async fn audit(&self, thorough: bool) -> Audit {
        let Context {
            node, store, cache, ..
        } = &*self.context;
        cache.loaded().await;
        cache.startup.released(Tier::Bulk).await;
        self.context.notes.loaded().await;
        let mut memory = self.memory.lock().await;
        let revision = store.revision();

        let slowness = || store.slowness(PROBATION).filter(|_| memory.distrusts_disk);
        let mut problem = store.problem().await.or_else(slowness);
        if problem.is_none() && !cache.cluster.is_this_cluster().await {
            problem = Some("it may belong to another cluster".into());
        }
        let mut missing =
            Vec::from_iter(problem.map(|it| Missing::new("the store", Cause::Disk(it))));

        let (list, lister) = node.pods.sync().await;
        let all_parsed = node.pods.all_parsed();
        let pod_list = match list {
            PodList::Unreadable(cause) => Err(Some(cause.to_string())),
            PodList::Read if !all_parsed => Err(Some("a pod in it cannot be read".into())),
            _ => lister.persisted(),
        };
        let services = lister::now(cache, Resource::services(), Selection::default());
        missing.extend(self.not_stored("the list of this node's pods", pod_list));
        missing.extend(self.not_stored("the list of Services", services.persisted()));
        let mut pods = node.pods.all();
        pods.retain(|pod| list != PodList::Absent && pod.starts_at_boot());

        let reread = thorough || memory.reread_at <= Instant::now();
        let pods_changed = memory.pods.borrow_and_update().has_changed();
        if reread || pods_changed || memory.complete_at != Some(revision) {
            if reread {
                memory.reread_at = Instant::now() + REREAD_INTERVAL;
            }
            memory.complete_at = None;
            let what = format!("Node {}", node.name);
            missing.extend(match persisted::node(cache).await {
                Ok(None) => Some(Missing::new(&what, Cause::Absent)),
                stored => self.not_stored(&what, stored.map(drop)),
            });
            missing.extend(self.audit_references(&pods, reread).await);
            memory.complete_at = missing.is_empty().then_some(revision);
        }
        let knows_pods = list == PodList::Read && all_parsed;
        Audit {
            missing,
            pods,
            knows_pods,
        }
    }

    /// Keeps the reasons, which could not be had again after a restart without the cloud.
    /// Others are dropped only if this is `all` that is missing.
    pub async fn remember(&self, missing: &[Missing], all: bool) {
        let reasons = missing.iter().filter_map(|item| match &item.cause {
            Cause::Failed(reason) => Some((&item.what[..], Note::Missing(reason.clone()))),
            _ => None,
        });
        let notes = &self.context.notes;
        let mut changed = false;
        notes.retain(|what, note| {
            let is_reason = matches!(note, Note::Missing(_));
            let stays = !is_reason || !all || reasons.clone().any(|reason| reason.0 == what);
            changed |= !stays;
            stays
        });
        for (what, note) in reasons {
            if notes.read(|notes| notes.get(what) != Some(&note)) {
                notes.insert_with(what, note, Durability::Now);
                changed = true;
            }
        }
        if changed {
            notes.commit().await;
        }
    }

    fn not_stored(&self, what: &str, stored: Result<(), NotStored>) -> Option<Missing> {
        Some(Missing::new(what, self.cause(what, stored.err()?)))
    }

    fn cause(&self, what: &str, reason: NotStored) -> Cause {
        let remembered = || match self.context.notes.read(|notes| notes.get(what).cloned()) {
            Some(Note::Missing(reason)) => Some(reason),
            _ => None,
        };
        (reason.or_else(remembered)).map_or(Cause::NotFetched, Cause::Failed)
    }

    async fn audit_references(&self, pods: &[Arc<Pod>], reread: bool) -> Vec<Missing> {
        let (mut found, mut missing) = (HashMap::new(), Vec::<Missing>::new());
        let mut audiences = HashMap::new();
        for pod in pods {
            let mut queue = pod.references.clone();
            while let Some((reference, optional)) = queue.pop() {
                if !found.contains_key(&reference) {
                    found.insert(reference.clone(), self.look_for(&reference, reread).await);
                }
                if reference.is(Kind::CSIDriver) {
                    if !audiences.contains_key(&reference) {
                        audiences.insert(reference.clone(), self.audiences_of(&reference).await);
                    }
                    let tokens = audiences[&reference].iter();
                    queue.extend(tokens.map(|it| (Reference::token_of(pod, it), false)));
                }
                match &found[&reference] {
                    Ok(edges) => queue.extend(edges.iter().map(|edge| (edge.clone(), false))),
                    // That it does not exist is itself stored, which is all that kubelet needs.
                    Err(Cause::Absent) if optional => {}
                    Err(cause) => {
                        let (what, reference) = (reference.to_string(), Some(reference));
                        let at = missing.partition_point(|item| item.reference < reference);
                        if missing.get(at).is_none_or(|it| it.reference != reference) {
                            let item = Missing::new(&what, cause.clone());
                            missing.insert(at, Missing { reference, ..item });
                        }
                        let item = &mut missing[at];
                        if item.pods.last() != Some(&pod.key) {
                            item.pods.push(pod.key.clone());
                        }
                        item.has_run |= !pod.starts.is_empty();
                    }
                }
            }
        }
        missing
    }

    /// Of the tokens that kubelet gets for a CSI driver, for each pod that it mounts a volume for.
    async fn audiences_of(&self, driver: &Reference) -> Vec<Value> {
        let Some((_, driver)) = driver.target() else {
            return Vec::new();
        };
        let json = persisted::object(&self.context.cache, &driver).await;
        let driver: Value =
            serde_json::from_slice(&json.ok().flatten().unwrap_or_default()).unwrap_or_default();
        Vec::from_iter(items(&driver, "/spec/tokenRequests").map(|it| it["audience"].clone()))
    }

    /// What something that is on flash refers to.
    async fn look_for(&self, reference: &Reference, reread: bool) -> Result<Vec<Reference>, Cause> {
        let (cache, graph) = (&self.context.cache, &self.context.node.graph);
        let not_stored = |reason: NotStored| {
            let reason = reason.or_else(|| graph.lock().refusal(reference));
            self.cause(&reference.to_string(), reason)
        };
        let Some((kind, object)) = reference.target() else {
            let key = reference.token().map(|it| it.key()).unwrap_or_default();
            let is_stored = self.context.auth.tokens.has_stored(&key).await;
            return is_stored.then(Vec::new).ok_or_else(|| not_stored(None));
        };
        let mut revision = persisted::revision(cache, &object);
        // Whether a volume has an attachment depends on its CSIDriver.
        if kind == Kind::PersistentVolume {
            let drivers = persisted::revision(cache, &Kind::CSIDriver.target("", ""));
            revision = revision.map(|own| own ^ drivers.unwrap_or(0).rotate_left(16));
        }
        let known = graph.lock().read_back(reference);
        let (exists, edges) = match known.filter(|it| !reread && Some(it.0.revision) == revision) {
            Some((ReadBack { exists, .. }, edges)) => (exists, edges),
            None => {
                graph.lock().set_read_back(reference, None, &[]);
                let json = persisted::object(cache, &object)
                    .await
                    .map_err(not_stored)?;
                let (exists, mut edges) = (json.is_some(), Vec::new());
                if let Some(json) = json {
                    let read = kind.edges(&json, &self.context.node.name, cache).await;
                    edges = read.map_err(|_| Cause::Failed("it cannot be read".into()))?;
                }
                let found = revision.map(|revision| ReadBack { revision, exists });
                (graph.lock()).set_read_back(reference, found, &edges);
                (exists, edges)
            }
        };
        match kind {
            // A driver works without its object.
            Kind::CSIDriver => Ok(edges),
            _ if !exists => Err(Cause::Absent),
            Kind::PersistentVolumeClaim if edges.is_empty() => Err(Cause::Unbound),
            _ => Ok(edges),
        }
    }
}
