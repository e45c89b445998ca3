//! Rolls out the DaemonSets that have `OnDelete` and OpenYurt's annotation, past the nodes that are offline.

mod daemon_set;
mod member;
mod plan;
mod progress;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::{info, warn};

pub use member::Member;

use super::Context;
use super::api::{self, Api, Patch};
use super::pod::Pod;
use super::reflector::{WatchEvent, list_and_watch};
use super::standing::after;
use crate::policy::REVISION_PREFIX;
use daemon_set::{DaemonSet, Revision};
use plan::Step;
use progress::Progress;

const ROUND: Duration = Duration::from_secs(1);
const WRITERS: usize = 8;
/// Of OpenYurt's program and of its chart.
const YURT_MANAGER_LEASES: [&str; 2] = ["yurt-manager", "cloud-yurt-manager"];
/// While one is held, or a write fails.
const PAUSE: Duration = Duration::from_secs(10);

/// By UID. `None` until they have been listed.
type Sets = Option<BTreeMap<String, Arc<DaemonSet>>>;

pub async fn run(context: &Context) -> Infallible {
    let (sets, mut listing) = (Mutex::new(Sets::None), None);
    let see = |seen: WatchEvent<DaemonSet>| {
        let mut sets = sets.lock();
        match seen {
            WatchEvent::Listing => listing = Some(BTreeMap::new()),
            WatchEvent::Listed => *sets = listing.take(),
            WatchEvent::Applied(set) if set.strategy().is_some() => {
                let all = listing.as_mut().or(sets.as_mut());
                all.map(|all| all.insert(set.metadata.uid.clone(), Arc::new(set)));
            }
            WatchEvent::Applied(set) | WatchEvent::Deleted(set) => {
                sets.as_mut().map(|all| all.remove(&set.metadata.uid));
            }
        }
    };
    let rounds = async {
        let mut progress = HashMap::new();
        loop {
            let Some(sets) = sets.lock().clone() else {
                tokio::time::sleep(ROUND).await;
                continue;
            };
            progress.retain(|uid, _| sets.contains_key(uid));
            round(context, &sets, &mut progress).await;
            tokio::time::sleep(ROUND).await;
        }
    };
    tokio::select! {
        never = list_and_watch(&context.api, "/apis/apps/v1/daemonsets", "", see) => never,
        never = rounds => never,
    }
}

async fn round(
    context: &Context,
    sets: &BTreeMap<String, Arc<DaemonSet>>,
    progress: &mut HashMap<String, Progress>,
) {
    let (api, mut members) = (&context.api, HashMap::<_, Vec<_>>::new());
    let matters = |it: &Member| it.is_pull || sets.contains_key(&*it.set);
    for pod in context
        .cache
        .pods_where(|pod| pod.member.as_deref().is_some_and(matters))
    {
        let set = pod.member.as_ref().map(|it| it.set.clone());
        members
            .entry(set.unwrap_or_default())
            .or_default()
            .push(pod);
    }
    for (uid, set) in sets {
        let (pods, progress) = (
            members.remove(&**uid).unwrap_or_default(),
            progress.entry(uid.clone()).or_default(),
        );
        if progress.is_paused() {
            continue;
        }
        if let Err(trouble) = advance(context, set, &pods, progress).await {
            progress.pause(PAUSE);
            if progress.is_news(&trouble) {
                warn!(
                    "DaemonSet {}/{}: {trouble}",
                    set.metadata.namespace, set.metadata.name
                );
                context
                    .events
                    .warn_of(set.reference(), "RolloutPaused", &trouble);
            }
        }
    }
    // These are left from DaemonSets that no longer ask for a rollout.
    for pull in members.values().flatten().filter(|pull| !pull.terminating) {
        if let Err(cause) = delete(api, pull).await {
            warn!(
                "cannot delete pod {}/{}: {cause}",
                pull.namespace, pull.name
            );
        }
    }
}

/// An error says why the rollout does not go on.
async fn advance(
    context: &Context,
    set: &DaemonSet,
    pods: &[Arc<Pod>],
    progress: &mut Progress,
) -> Result<(), String> {
    let api = &context.api;
    let revision = progress.revision(api, set).await;
    let revision = revision.map_err(|cause| format!("cannot read its revisions: {cause}"))?;
    let (Some(revision), Some(strategy)) = (revision, set.strategy()) else {
        return Ok(());
    };
    let slots = progress.slots(&context.cache, set, pods);
    let steps = plan::plan(
        strategy,
        revision.hash(),
        set.max_unavailable(slots.len())?,
        &slots,
        Timestamp::now(),
    );
    if steps.is_empty() {
        return Ok(());
    }
    let rival = yurt_manager_leads(api).await;
    if rival.map_err(|cause| format!("cannot look for yurt-manager's Lease: {cause}"))? {
        return Err("yurt-manager holds its Lease, so the rollout is left to that".into());
    }
    let take = async |step: &Step| {
        (take(api, set, &revision, step).await).map(|()| match step {
            Step::Replace(pod) => Some(pod.uid.clone()),
            _ => None,
        })
    };
    let outcomes: Vec<_> = stream::iter(&steps)
        .map(take)
        .buffer_unordered(WRITERS)
        .collect()
        .await;
    progress
        .deleted
        .extend(outcomes.iter().flatten().flatten().cloned());
    match outcomes.into_iter().find_map(Result::err) {
        Some(cause) => Err(format!("a write has failed: {cause}")),
        None => Ok(()),
    }
}

async fn take(
    api: &Api,
    set: &DaemonSet,
    revision: &Revision,
    step: &Step,
) -> Result<(), api::Error> {
    match step {
        Step::Pull { node } => {
            let pods = format!("/api/v1/namespaces/{}/pods", set.metadata.namespace);
            unless_stale(api.create(&pods, &set.pull_pod(node, revision)).await)
        }
        Step::EndPull(pod) => delete(api, pod).await,
        Step::Replace(pod) => {
            info!(
                "node {}: replacing pod {}/{}",
                pod.node, pod.namespace, pod.name
            );
            delete(api, pod).await
        }
        Step::Mark(pod, condition, is_true) => {
            let condition = json!({
                "type": condition, "status": if *is_true { "True" } else { "False" },
                "message": format!("{REVISION_PREFIX}{}", revision.hash()), "lastTransitionTime": Time(Timestamp::now()),
            });
            let patch = json!({"metadata": {"resourceVersion": pod.resource_version}, "status": {"conditions": [condition]}});
            unless_stale(
                api.patch(&(pod.path() + "/status"), Patch::Strategic, &patch)
                    .await,
            )
        }
    }
}

/// Not a successor of the same name.
pub async fn delete(api: &Api, pod: &Pod) -> Result<(), api::Error> {
    unless_stale(
        api.delete(&pod.path(), &json!({"preconditions": {"uid": pod.uid}}))
            .await,
    )
}

fn unless_stale(outcome: Result<IgnoredAny, api::Error>) -> Result<(), api::Error> {
    match outcome {
        Err(cause) if !cause.is_stale() => Err(cause),
        _ => Ok(()),
    }
}

async fn yurt_manager_leads(api: &Api) -> Result<bool, api::Error> {
    let is_held = |spec: &Value| {
        let renewed: Timestamp = spec["renewTime"].as_str()?.parse().ok()?;
        let end = after(
            renewed,
            Duration::from_secs(spec["leaseDurationSeconds"].as_u64()?),
        );
        Some(!spec["holderIdentity"].as_str()?.is_empty() && Timestamp::now() < end)
    };
    for name in YURT_MANAGER_LEASES {
        let path = format!(
            "/apis/coordination.k8s.io/v1/leases?resourceVersion=0&fieldSelector=metadata.name%3D{name}"
        );
        let list: Value = api.get(&path).await?;
        let mut leases = list["items"].as_array().into_iter().flatten();
        if leases.any(|lease| is_held(&lease["spec"]) == Some(true)) {
            return Ok(true);
        }
    }
    Ok(false)
}
