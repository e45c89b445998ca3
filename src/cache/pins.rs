//! Pins: what a boot needs is kept current and is never evicted, whether or not a client asks for it.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;

use super::failure::Failure;
use super::key::{RecordKey, Role, ViewKey};
use super::lister::Lister;
use super::recall::{self, Unreadable};
use super::record::Record;
use super::view::{Phase, State, SyncResult, View};
use super::{Cache, get, reflector};
use crate::api::JSON;
use crate::api::path::Target;
use crate::auth::Identity;
use crate::store::{Durability, Tier};
use crate::upstream::{Credential, Outgoing};

/// Keeps a list followed from now on.
pub fn pin_list(cache: &Arc<Cache>, list: &Lister) {
    pin_view(cache, list.view());
}

/// Returns whether a watch keeps the object current. If not, it takes [`prefetch`].
pub fn pin(cache: &Arc<Cache>, object: &Target) -> bool {
    let view = view_of(cache, object).map(|key| cache.views.get_or_create(key));
    let key = record_of(object);
    let pin = |record: &mut Record| {
        let metadata = &mut record.answer.metadata;
        if !std::mem::replace(&mut metadata.for_pods, true) {
            metadata.refusal.take_if(|refusal| refusal.code == 403);
            record.save(&key, Durability::Batch);
        }
    };
    if view.as_ref().is_none_or(|view| view.role != Role::Catalog) {
        cache.records.with(&key, pin);
    }
    view.inspect(|view| pin_view(cache, view)).is_some()
}

fn pin_view(cache: &Arc<Cache>, view: &Arc<View>) {
    if view.read(|state| state.demand.is_pinned()) {
        return;
    }
    let metadata_changed = view.update(|state| {
        state.demand.set_pinned(true);
        // A false 403 from before it was needed must not keep it from a boot.
        let refusal = state
            .metadata
            .refusal
            .take_if(|refusal| refusal.code == 403);
        !std::mem::replace(&mut state.metadata.for_pods, true) || refusal.is_some()
    });
    reflector::start(cache, view);
    if metadata_changed {
        view.save(Durability::Batch);
    }
}

/// Removes an object, even if it was never pinned. A whole list stays, but is no longer followed.
/// Returns false if a client is still watching the object, and then has to be called again.
pub fn unpin(cache: &Cache, object: &Target) -> bool {
    let key = view_of(cache, object);
    let stays = key.as_ref().is_some_and(ViewKey::is_whole);
    if !stays {
        cache.records.remove(&record_of(object));
    }
    let Some(view) = key.and_then(|key| cache.views.get(&key)) else {
        return true;
    };
    let is_watched = view.update(|state| {
        state.demand.set_pinned(false);
        state.metadata.for_pods = state.demand.is_watched() && !stays;
        state.metadata.for_pods
    });
    if !is_watched && !stays {
        view.close_watchers();
        view.discard();
    }
    !is_watched
}

/// The objects that this run or an earlier one has pinned. One without a name stands for a list.
pub fn pinned(cache: &Cache) -> Vec<Target> {
    let mut pinned = Vec::new();
    cache.views.visit(&Identity::Node, |view| {
        if view.read(|state| state.metadata.for_pods) {
            pinned.push(Target {
                resource: view.key.resource.clone(),
                namespace: view.key.selection.namespace.clone(),
                name: view.key.selection.name().unwrap_or_default().into(),
                ..Target::default()
            });
        }
    });
    cache.records.visit(&Identity::Node, |key, record| {
        pinned.extend(record.answer.metadata.for_pods.then(|| key.target()));
    });
    pinned
}

/// Says that the pins are right for the pod list as this lister has seen it.
pub fn reflect(cache: &Cache, pods: &Lister) {
    cache.pins_version.send_replace(pods.version());
}

/// Gets an object as the node, and stores an answer with a code to `keep`. Returns any other
/// answer's code, and what it says.
pub async fn prefetch(
    cache: &Cache,
    object: &Target,
    keep: &[StatusCode],
) -> Option<(StatusCode, String)> {
    cache.cluster.checked().await;
    let request = Outgoing::get(&record_of(object).uri(), JSON);
    let reply = cache
        .upstream
        .fetch(&Credential::Node, request)
        .await
        .ok()?;
    if !keep.contains(&reply.status()) {
        return Some((reply.status(), Failure::Refused(reply.into()).to_string()));
    }
    get::keep(cache, record_of(object), &reply).await;
    None
}

pub fn has_record(cache: &Cache, object: &Target) -> bool {
    cache.records.contains(&record_of(object))
}

/// The node's stored copy, whether or not that has reached flash.
pub async fn recall_object(cache: &Cache, object: &Target) -> Result<Option<Bytes>, Unreadable> {
    let reply = recall::by_key(cache, &record_of(object)).await?;
    let found = reply.filter(|reply| reply.status().is_success());
    Ok(found.map(|reply| reply.into_body()))
}

/// The view through which kubelet watches an object. `None` if the node may only get it.
pub(super) fn view_of(cache: &Cache, object: &Target) -> Option<ViewKey> {
    let one = ViewKey::one_object(object.resource.clone(), &object.namespace, &object.name);
    let mut candidates = [one, ViewKey::whole(&object.resource)].into_iter();
    candidates.find(|key| matches!(key.role(&cache.node), Role::Mounted | Role::Catalog))
}

/// Returns once the pins are right, and each pinned view is current or is refused by the server.
pub(super) async fn settled(cache: Arc<Cache>) {
    let is_settled = |state: &State| {
        let refused = matches!(
            state.status.last_result(),
            Some(
                SyncResult::Refused(Failure::Refused(_))
                    | SyncResult::NoAnswer(Failure::Refused(_))
            )
        );
        (!state.demand.is_pinned() || state.status.phase() == Phase::Live || refused).then_some(())
    };
    let pods = cache.views.pods();
    pods.until(is_settled).await;
    let mut pinned = cache.pins_version.subscribe();
    let _ = pinned
        .wait_for(|at| *at == pods.read(|state| state.contents.changed()))
        .await;
    for view in cache.views.all() {
        if view.role.tier() == Tier::Boot {
            view.until(is_settled).await;
        }
    }
}

pub(super) fn record_of(object: &Target) -> RecordKey {
    RecordKey::of_object(&Identity::Node, object)
}
