//! Compares what a reboot would need with what is on flash.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::pod::Pod;
use super::{Manager, Note};
use crate::auth::Tokens;
use crate::cache::NotStored;
use crate::needs::{self, Need, Needed};
use crate::store::{Durability, Tier};

/// While nothing changes, everything is read back this often, since flash also rots at rest.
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
    pub need: Option<Need>,
    /// The pods that need it; none if all do.
    pub pods: BTreeSet<String>,
    /// Whether a container of one of them has ever started.
    pub has_run: bool,
    pub cause: Cause,
}

impl Missing {
    /// Whether its pods could not start online either. That is no fault of the node's.
    pub fn is_the_pods_own(&self) -> bool {
        let answered = |code| {
            let refusal = format!("the API server answered {code}");
            matches!(&self.cause, Cause::Failed(reason) if reason.starts_with(&refusal))
        };
        match (&self.need, &self.cause) {
            (None, _) => false,
            (_, Cause::Absent | Cause::Unbound) => true,
            // A node is refused an attachment that does not exist, and a token that its pod may
            // not have. For a pod that has run, a 403 is more likely a restarting server's.
            (Some(Need::Token { .. } | Need::Attachment { .. }), _) => {
                answered(404) || (!self.has_run && [400, 403, 422].into_iter().any(answered))
            }
            _ => false,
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

#[derive(Clone, Default)]
pub struct Audit {
    pub missing: Vec<Missing>,
    pub pods: Arc<Vec<Pod>>,
    /// If not, `pods` are those last read, and there may be other gaps.
    pub knows_pods: bool,
}

/// Lets an idle node's audits cost next to nothing.
#[derive(Default)]
pub struct Auditor {
    pods: Arc<Vec<Pod>>,
    pods_from: Option<(u64, u64)>,
    /// The store's revision when the needs were last read back, and when that was.
    read_back: Option<(u64, Instant)>,
    /// Whether all were met then.
    complete: bool,
    /// Otherwise those that were, with what each leads to.
    met: BTreeMap<Need, Vec<Need>>,
    /// Autonomy is reported lost, and the store is to blame.
    pub distrusts_disk: bool,
}

impl Manager {
    /// With `thorough`, nothing is taken from an earlier audit.
    pub(super) async fn audit(&self, thorough: bool) -> Audit {
        self.cache.loaded().await;
        self.cache.released(Tier::Bulk).await;
        self.notes.loaded().await;
        let mut auditor = self.auditor.lock().await;
        let revision = self.store.revision();
        let mut missing = Vec::new();
        let mut item = |what: &str, cause: Cause| {
            missing.push(Missing {
                what: what.into(),
                need: None,
                pods: BTreeSet::new(),
                has_run: false,
                cause,
            })
        };

        let slowness = || (self.store.slowness(PROBATION)).filter(|_| auditor.distrusts_disk);
        if let Some(trouble) = self.store.trouble().await.or_else(slowness) {
            item("the store", Cause::Disk(trouble));
        } else if !self.cache.is_this_cluster().await {
            item(
                "the store",
                Cause::Disk("it may belong to another cluster".into()),
            );
        }
        let pods_before = auditor.pods_from;
        let read = self.read_pods(&mut auditor).await;
        let knows_pods = read.is_ok() && self.cache.current_pods().is_some();
        let pods = read.and(self.cache.held_pods());
        for (what, held) in [
            ("the list of this node's pods", pods),
            ("the list of Services", self.cache.held_services()),
        ] {
            if let Err(reason) = held {
                item(what, self.cause(what, reason));
            }
        }
        let unchanged = auditor
            .read_back
            .is_some_and(|(at, when)| at == revision && when.elapsed() < REREAD_INTERVAL);
        if thorough || !unchanged || auditor.pods_from != pods_before {
            (auditor.read_back, auditor.complete) = (Some((revision, Instant::now())), false);
            auditor.met.clear();
        }
        if !auditor.complete {
            let what = format!("Node {}", self.node);
            match self.cache.held_node().await {
                Ok(Some(_)) => {}
                Ok(None) => item(&what, Cause::Absent),
                Err(reason) => item(&what, self.cause(&what, reason)),
            }
            let Auditor { pods, met, .. } = &mut *auditor;
            missing.extend(self.audit_needs(pods, met).await);
            auditor.complete = missing.is_empty();
            if auditor.complete {
                auditor.met.clear();
            }
        }
        if knows_pods {
            self.note_writers(&auditor.pods);
        }
        Audit {
            missing,
            pods: auditor.pods.clone(),
            knows_pods,
        }
    }

    /// Keeps the reasons, which could not be had again after a restart without the cloud.
    /// Others are dropped only if these gaps are `all` that there are.
    pub(super) async fn remember(&self, missing: &[Missing], all: bool) {
        let reasons = missing.iter().filter_map(|item| match &item.cause {
            Cause::Failed(reason) => Some((&item.what[..], Note::Missing(reason.clone()))),
            _ => None,
        });
        let reasons: BTreeMap<_, _> = reasons.collect();
        let mut changed = false;
        self.notes.retain(|what, note| {
            let is_reason = matches!(note, Note::Missing(_));
            let stays = !is_reason || !all || reasons.contains_key(what);
            changed |= !stays;
            stays
        });
        for (what, note) in reasons {
            if self.notes.read(|notes| notes.get(what) != Some(&note)) {
                self.notes.insert_with(what, note, Durability::Now);
                changed = true;
            }
        }
        if changed {
            self.notes.commit().await;
        }
    }

    fn cause(&self, what: &str, reason: NotStored) -> Cause {
        let remembered = || match self.notes.read(|notes| notes.get(what).cloned()) {
            Some(Note::Missing(reason)) => Some(reason),
            _ => None,
        };
        reason
            .or_else(remembered)
            .map_or(Cause::NotFetched, Cause::Failed)
    }

    async fn read_pods(&self, auditor: &mut Auditor) -> Result<(), NotStored> {
        let content = self.cache.current_pods();
        let id = content.as_ref().map(|content| content.rows.id());
        if id == auditor.pods_from {
            return Ok(());
        }
        let mut pods = Vec::new();
        if let Some(content) = content {
            content
                .rows
                .for_each(|row| pods.push(Pod::parse(&row.value)))
                .await
                .map_err(|cause| Some(cause.to_string()))?;
        }
        let pods: Result<Vec<_>, _> = pods.into_iter().filter_map(Result::transpose).collect();
        auditor.pods = Arc::new(pods.map_err(|_| Some("a pod in it cannot be read".to_owned()))?);
        auditor.pods_from = id;
        Ok(())
    }

    async fn audit_needs(&self, pods: &[Pod], met: &mut BTreeMap<Need, Vec<Need>>) -> Vec<Missing> {
        let known = std::mem::take(met).into_iter();
        let mut found: BTreeMap<_, _> = known.map(|(need, further)| (need, Ok(further))).collect();
        let mut missing: BTreeMap<Need, Missing> = BTreeMap::new();
        for pod in pods {
            let mut queue = pod.needs.clone();
            while let Some(Needed { need, optional }) = queue.pop() {
                if !found.contains_key(&need) {
                    found.insert(need.clone(), self.look_for(&need, pod).await);
                }
                match &found[&need] {
                    Ok(further) => queue.extend(further.iter().map(|need| Needed {
                        need: need.clone(),
                        optional: false,
                    })),
                    // That it does not exist is itself stored, which is all that kubelet needs.
                    Err(Cause::Absent) if optional => {}
                    Err(cause) => {
                        let item = || Missing {
                            what: name(&need, pod),
                            need: Some(need.clone()),
                            pods: BTreeSet::new(),
                            has_run: false,
                            cause: cause.clone(),
                        };
                        let item = missing.entry(need.clone()).or_insert_with(item);
                        item.pods.insert(pod.key.clone());
                        item.has_run |= !pod.starts.is_empty();
                    }
                }
            }
        }
        met.extend(
            found
                .into_iter()
                .filter_map(|(need, further)| Some((need, further.ok()?))),
        );
        missing.into_values().collect()
    }

    /// What a need that is met leads to.
    async fn look_for(&self, need: &Need, pod: &Pod) -> Result<Vec<Need>, Cause> {
        let not_stored = |reason: NotStored| self.cause(&name(need, pod), reason);
        if let Some(key) = Tokens::key_of(need) {
            return if self.auth.tokens.has_stored(&key).await {
                Ok(Vec::new())
            } else {
                Err(not_stored(None))
            };
        }
        let unreadable = |_| Cause::Failed("it cannot be read".into());
        match (
            need,
            self.cache.held_object(need).await.map_err(not_stored)?,
        ) {
            // A driver works without its object.
            (Need::CsiDriver { .. }, _) => Ok(Vec::new()),
            (_, None) => Err(Cause::Absent),
            (Need::Claim { .. }, Some(claim)) => Some(needs::of_claim(&claim).map_err(unreadable)?)
                .filter(|volume| !volume.is_empty())
                .ok_or(Cause::Unbound),
            (Need::Volume { .. }, Some(volume)) => {
                let mut further = needs::of_volume(&volume, &self.node).map_err(unreadable)?;
                if let Some(driver) = further
                    .iter()
                    .find(|need| matches!(need, Need::CsiDriver { .. }))
                    && let Ok(Some(driver)) = self.cache.held_object(driver).await
                    && serde_json::from_slice::<serde_json::Value>(&driver)
                        .is_ok_and(|driver| driver["spec"]["attachRequired"] == false)
                {
                    further.retain(|need| !matches!(need, Need::Attachment { .. }));
                }
                Ok(further)
            }
            _ => Ok(Vec::new()),
        }
    }
}

fn name(need: &Need, pod: &Pod) -> String {
    match need {
        Need::ConfigMap { namespace, name } => format!("ConfigMap {namespace}/{name}"),
        Need::Secret { namespace, name } => format!("Secret {namespace}/{name}"),
        Need::Claim { namespace, name } => format!("PersistentVolumeClaim {namespace}/{name}"),
        Need::Volume { name } => format!("PersistentVolume {name}"),
        Need::Attachment { name } => format!("VolumeAttachment {name}"),
        Need::CsiDriver { name } => format!("CSIDriver {name}"),
        Need::RuntimeClass { name } => format!("RuntimeClass {name}"),
        Need::Token { audience, .. } if audience.is_empty() => {
            format!("the token of pod {}", pod.key)
        }
        Need::Token { audience, .. } => format!("the token of pod {} for {audience:?}", pod.key),
    }
}
