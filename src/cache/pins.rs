//! Keeps what the node's pods need: follows or fetches it whether or not kubelet asks, and removes
//! it when its last pod has gone.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep_until};

use super::failure::Failure;
use super::key::{RecordKey, ViewKey, homes_of};
use super::lister::changed;
use super::owners::Orphans;
use super::recall::Unreadable;
use super::view::{Content, Phase, State, Verdict, View};
use super::{Cache, reflector};
use crate::api::JSON;
use crate::api::path::Resource;
use crate::auth::{Residents, account_user};
use crate::host::next_beat;
use crate::needs::{self, Need};
use crate::store::{Durability, StoreError, Tier};
use crate::upstream::{Backoff, Credential, Outgoing};

/// A burst of pod updates is looked at once.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// While something is left to fetch or remove.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
const LONGEST_FETCH_PAUSE: Duration = Duration::from_secs(30);
/// The node may not read an attachment that does not exist, and for many drivers none ever will.
const LONGEST_ATTACHMENT_PAUSE: Duration = Duration::from_secs(600);

struct Keeper {
    cache: Arc<Cache>,
    /// What the pods name themselves, and the state that this was read from.
    needs: BTreeSet<Need>,
    read_from: Option<(u64, u64)>,
    residents: Residents,
    /// Their service accounts, as user names.
    accounts: BTreeSet<String>,
    /// Some pod could not be parsed, so nothing is known to be unneeded.
    incomplete: bool,
    orphans: Orphans,
    /// When each missing record may be asked for again.
    fetches: HashMap<RecordKey, (Instant, Backoff)>,
    /// The stored pod list in whose time the cluster was found to have no CSINode.
    csi_node_absent: Option<u64>,
}

pub async fn run(cache: Arc<Cache>) {
    let pods = cache.view(ViewKey::pods(&cache.node)).await;
    let node = cache.node_view();
    for view in [&pods, &node] {
        cache.set_needed(view);
    }
    let mut link = cache.upstream.changes();
    let residents = Residents {
        present: BTreeSet::new(),
        departed: BTreeSet::new(),
    };
    let mut keeper = Keeper {
        cache,
        needs: BTreeSet::new(),
        read_from: None,
        residents,
        accounts: BTreeSet::new(),
        incomplete: false,
        orphans: Orphans::default(),
        fetches: HashMap::new(),
        csi_node_absent: None,
    };
    loop {
        let (seen, content) = pods.read(|state| (changed(state), state.content()));
        // Without the pod list nothing is known to be unneeded.
        let pause = match content.filter(|_| pods.read(|state| state.marks.refusal.is_none())) {
            Some(content) => Box::pin(keeper.pass(content))
                .await
                .unwrap_or_else(|cause| {
                    pods.store_failed(cause);
                    RETRY_INTERVAL
                }),
            None => IDLE_INTERVAL,
        };
        keeper.cache.kept.send_replace(seen);
        let now = Instant::now();
        tokio::select! {
            () = pods.until(|state| (changed(state) != seen).then_some(())) => {}
            _ = link.changed() => keeper.fetches.clear(),
            () = sleep_until((now + pause).min(next_beat(IDLE_INTERVAL))) => {}
        }
        sleep_until(now + MIN_INTERVAL).await;
    }
}

/// Returns once the pods are current, and all that they need is too or is refused by the server.
pub async fn settled(cache: Arc<Cache>) {
    let is_settled = |state: &State| {
        let verdict = state.report.as_ref().map(|report| &report.verdict);
        let refused = matches!(
            verdict,
            Some(Verdict::Refused(Failure::Refused(_)) | Verdict::NoAnswer(Failure::Refused(_)))
        );
        (!state.needed || state.phase == Phase::Live || refused).then_some(())
    };
    let pods = cache.view_now(ViewKey::pods(&cache.node));
    pods.until(is_settled).await;
    let mut kept = cache.kept.subscribe();
    let _ = kept.wait_for(|kept| *kept == pods.read(changed)).await;
    for view in cache
        .all_views()
        .iter()
        .filter(|view| view.role.tier() == Tier::Boot)
    {
        view.until(is_settled).await;
    }
}

impl Keeper {
    /// Returns when the next pass is due.
    async fn pass(&mut self, pods: Content) -> Result<Duration, StoreError> {
        self.residents.departed.clear();
        let mut departed = self.accounts.clone();
        if self.read_from != Some(pods.rows.id()) {
            self.read_pods(&pods).await?;
        }
        let pod_list = pods.rows.id().0;
        drop(pods);
        let mut complete = !self.incomplete;

        let (mut views, mut records) = (BTreeSet::new(), BTreeSet::new());
        let mut queue: Vec<_> = self.needs.iter().cloned().collect();
        while let Some(need) = queue.pop() {
            let (view, record) = homes_of(&need);
            if let Some(key) = &view {
                self.cache.set_needed(&self.cache.view_now(key.clone()));
            }
            if let Some(key) = record.filter(|key| records.insert(key.clone()) && view.is_none()) {
                match self.follow_up(&need, key).await {
                    Ok(further) => queue.extend(further),
                    Err(Unreadable) => complete = false,
                }
            }
            views.extend(view);
        }
        let services = ViewKey::whole(&Resource::services());
        self.cache
            .set_needed(&self.cache.view(services.clone()).await);
        views.insert(services);
        self.fetches.retain(|key, _| records.contains(key));
        self.cache
            .fetch_refusals
            .lock()
            .retain(|key, _| self.fetches.contains_key(key));
        self.cache.keep_records(&records, complete);
        let all_removed = !complete || self.cache.keep_views(&views);
        if !self.incomplete {
            departed.extend(self.cache.auth.retain(&self.residents).await);
            self.orphans
                .collect(&self.cache, &self.accounts, &departed)
                .await;
        }

        if self.csi_node_absent != Some(pod_list)
            && self.fetch_csi_node().await == Some(StatusCode::NOT_FOUND)
        {
            self.csi_node_absent = Some(pod_list);
        }

        let next_fetch = self
            .fetches
            .values()
            .map(|(due, _)| due.saturating_duration_since(Instant::now()))
            .min();
        Ok(if all_removed {
            next_fetch.unwrap_or(IDLE_INTERVAL).min(IDLE_INTERVAL)
        } else {
            RETRY_INTERVAL
        })
    }

    /// kubelet reads its CSINode only as it starts, and cannot start without. So one that went with
    /// a damaged file would be missed only at a boot. `None` if the server was not asked, or is silent.
    async fn fetch_csi_node(&self) -> Option<StatusCode> {
        let cache = &self.cache;
        let resource = Resource::new("storage.k8s.io/v1", "csinodes");
        let request = Outgoing::get(&resource.path("", &cache.node), JSON);
        let key = RecordKey::of_node(resource, "", &cache.node);
        let recorded = cache.records.lock().contains_key(&key);
        if recorded || !cache.upstream.link().serves(&Credential::Node) {
            return None;
        }
        cache.cluster_checked().await;
        let reply = cache
            .upstream
            .fetch(&Credential::Node, request)
            .await
            .ok()?;
        if reply.status().is_success() {
            cache.note(key, &reply).await;
        }
        Some(reply.status())
    }

    async fn read_pods(&mut self, pods: &Content) -> Result<(), StoreError> {
        let (mut wanted, mut present) = (BTreeSet::new(), BTreeSet::new());
        let mut incomplete = false;
        let visit = |row: &crate::store::Row| match needs::of_pod(&row.value) {
            Ok(pod) => {
                present.insert(pod.uid);
                wanted.extend(pod.needs.into_iter().map(|needed| needed.need));
            }
            Err(cause) => {
                incomplete = true;
                tracing::warn!(
                    "cannot tell what pod {:?} needs: {:?} error",
                    row.key,
                    cause.classify()
                );
            }
        };
        pods.rows.for_each(visit).await?;
        self.residents = Residents {
            departed: &self.residents.present - &present,
            present,
        };
        let account = |need: &Need| match need {
            Need::Token {
                namespace,
                service_account,
                ..
            } => Some(account_user(namespace, service_account)),
            _ => None,
        };
        self.accounts = wanted.iter().filter_map(account).collect();
        (self.needs, self.read_from, self.incomplete) = (wanted, Some(pods.rows.id()), incomplete);
        Ok(())
    }

    /// What a claim or a volume leads to. It is fetched while it is missing, or a claim is unbound.
    async fn follow_up(&mut self, need: &Need, key: RecordKey) -> Result<Vec<Need>, Unreadable> {
        let cache = self.cache.clone();
        let stored = || async {
            let reply = cache.recall_key(&key).await?;
            let found = reply.filter(|reply| reply.status().is_success());
            Ok(found.and_then(|reply| match need {
                Need::Claim { .. } => needs::of_claim(reply.body())
                    .ok()
                    .filter(|volumes| !volumes.is_empty()),
                Need::Volume { .. } => needs::of_volume(reply.body(), &cache.node).ok(),
                _ => Some(Vec::new()),
            }))
        };
        let recorded = cache.records.lock().contains_key(&key);
        if let Some(further) = stored().await?.filter(|_| recorded) {
            self.fetches.remove(&key);
            return Ok(further);
        }
        let now = Instant::now();
        let (due, backoff) = self
            .fetches
            .entry(key.clone())
            .or_insert_with(|| (now, Backoff::new(RETRY_INTERVAL)));
        if *due <= now {
            *due = now
                + backoff.pause(if matches!(need, Need::Attachment { .. }) {
                    LONGEST_ATTACHMENT_PAUSE
                } else {
                    LONGEST_FETCH_PAUSE
                });
            cache.cluster_checked().await;
            let request = Outgoing::get(&key.resource.path(&key.namespace, &key.name), JSON);
            match cache.upstream.fetch(&Credential::Node, request).await {
                Ok(reply) if matches!(reply.status().as_u16(), 200 | 404) => {
                    cache.note(key.clone(), &reply).await;
                }
                Ok(reply) => cache.fetch_refused(key.clone(), reply),
                Err(_) => {}
            }
        }
        // One that is lost, and of which the server has said nothing since, may still lead somewhere.
        let unknown = !matches!(need, Need::Attachment { .. })
            && !cache.records.lock().contains_key(&key)
            && !cache.fetch_refusals.lock().contains_key(&key);
        match stored().await? {
            None if unknown => Err(Unreadable),
            further => Ok(further.unwrap_or_default()),
        }
    }
}

impl Cache {
    /// A pod can come and go between two passes, and what kubelet read for it must leave too.
    pub(super) fn pod_left(&self, pod: &[u8]) {
        let needs = needs::of_pod(pod).map(|pod| pod.needs).unwrap_or_default();
        for key in needs.iter().filter_map(|needed| homes_of(&needed.need).0) {
            if let Some(view) = self.views.lock().get(&key) {
                view.update_quietly(|state| state.marks.for_pods = true);
            }
        }
    }

    fn set_needed(self: &Arc<Self>, view: &Arc<View>) {
        if view.read(|state| state.needed) {
            return;
        }
        let newly = view.update(|state| {
            state.needed = true;
            reflector::start(self, view, state);
            !std::mem::replace(&mut state.marks.for_pods, true)
        });
        // A false 403 from before it was needed must not keep it from a boot.
        if view.update(|state| {
            state
                .marks
                .refusal
                .take_if(|refusal| refusal.code == 403)
                .is_some()
        }) || newly
        {
            view.save(Durability::Batch);
        }
    }

    /// Lets go of the views that pods needed and no longer do. Returns whether none had to be left
    /// for now, because kubelet is still watching it.
    fn keep_views(&self, wanted: &BTreeSet<ViewKey>) -> bool {
        let mut all_removed = true;
        for view in self.all_views() {
            if view.role.goes_first()
                || wanted.contains(&view.key)
                || !view.read(|state| state.marks.for_pods)
            {
                continue;
            }
            let watched = view.update(|state| {
                state.needed = false;
                state.watchers > 0
            });
            if watched && !view.role.is_always_needed() {
                all_removed = false;
                continue;
            }
            view.update(|state| state.marks.for_pods = false);
            if !view.role.is_always_needed() {
                view.update(State::dismiss);
                view.discard();
            }
        }
        all_removed
    }

    /// Removes those that are no longer `wanted` only if that is `complete`.
    fn keep_records(&self, wanted: &BTreeSet<RecordKey>, complete: bool) {
        self.records.lock().retain(|key, record| {
            let needed = (key.tier() == Tier::Boot && wanted.contains(key))
                || (record.answer.marks.for_pods && !complete);
            match (
                std::mem::replace(&mut record.answer.marks.for_pods, needed),
                needed,
            ) {
                (true, false) => {
                    record.set.remove();
                    return false;
                }
                (false, true) => {
                    record
                        .answer
                        .marks
                        .refusal
                        .take_if(|refusal| refusal.code == 403);
                    record.save(key, Durability::Batch);
                }
                _ => {}
            }
            true
        });
    }
}
