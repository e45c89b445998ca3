//! Monotonic reads. Before an identity is told of a change, whatever it has stored of that object
//! catches up, or is marked as outdated.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::{Instant, timeout};

use super::change::{Change, NewState};
use super::entry::{self, CacheEntry};
use super::key::{RecordKey, Role, ViewKey};
use super::record::Answer;
use super::view::{Phase, State, SyncRequest, View};
use super::{Cache, ListWatch, get, reflector, refresh, sharing, write};
use crate::api::Version;
use crate::api::object::{self, Object};
use crate::api::selector::Selector;
use crate::auth::{Caller, Identity};
use crate::store::Durability;

/// How long a reply waits for an event, and then for a list or a get.
pub const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);
/// How many of its views and records one reply waits for. The others are refreshed later.
pub const AWAITED: usize = 8;
/// How long a view is followed on. One change tends to bring more, and then it needs no new list.
pub const FOLLOW_ON: Duration = Duration::from_secs(600);

/// How a view stands to a change.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// It shows the change, or is not affected by it.
    Current,
    /// Its watch will bring the change.
    EventDue,
    /// Only a list can tell.
    Unknown,
}

/// The views that an identity reads and that a change may concern, the last used first.
pub(super) async fn views_concerned(
    cache: &Cache,
    identity: &Identity,
    change: &Change,
) -> Vec<Arc<View>> {
    let shared = sharing::granted(cache, identity, &change.target.resource).await;
    let mut views = Vec::from_iter(shared.map(|(view, _)| view));
    cache.views.visit(identity, |view| {
        views.extend(change.concerns_view(&view.key).then(|| view.clone()));
    });
    // A first list that is under way may have begun before the change.
    views.retain(|view| {
        view.read(|state| {
            state.metadata.refusal.is_none()
                && (!state.contents.is_absent() || state.status.phase() >= Phase::Asking)
        })
    });
    views.sort_by_key(|view| Reverse(view.last_used()));
    views
}

pub(super) fn records_concerned(
    cache: &Cache,
    identity: &Identity,
    change: &Change,
) -> Vec<RecordKey> {
    let mut keys = Vec::new();
    cache.records.visit(identity, |key, _| {
        keys.extend(change.concerns_record(identity, key).then(|| key.clone()));
    });
    keys
}

/// Has a view followed for a while, though no client watches it.
pub(super) fn follow_until(cache: &Arc<Cache>, caller: &Caller, view: &Arc<View>, until: Instant) {
    let is_unwatchable = view.read(|state| state.status.is_unwatchable());
    if !view.key.can_be_followed() || is_unwatchable || view.is_bypassed() {
        return;
    }
    view.update(|state| {
        state.demand.linger(until);
        if state.status.phase() < Phase::Asking {
            state.status.set_caller(&caller_for(view, caller));
            state.status.request(Some(SyncRequest::Any));
        }
    });
    reflector::start(cache, view);
}

/// Returns once nothing older than the change can be served to the caller.
pub(super) async fn reflect(cache: &Arc<Cache>, caller: &Caller, change: &Change) {
    let identity = &caller.identity;
    let views = views_concerned(cache, identity, change).await;
    let (awaited, others) = views.split_at(views.len().min(AWAITED));
    let mut records = records_concerned(cache, identity, change);
    let is_behind = |answer: &Answer| match (&change.state, &answer.metadata.refusal) {
        _ if answer.metadata.is_denied() => false,
        (NewState::Deleted { .. }, Some(_)) => false,
        (NewState::Version(newer, _), _) => answer.version < *newer,
        _ => true,
    };
    records.retain(|key| cache.records.has(key, is_behind));
    let reflect = |view, wait| reflect_in(ListWatch::new(cache, view, caller), change, wait);
    let reflected = awaited.iter().map(|view| reflect(view, true));
    join(join_all(reflected), refetch_all(cache, caller, &records)).await;
    for view in others {
        reflect(view, false).await;
    }
}

async fn reflect_in(target: ListWatch<'_>, change: &Change, wait: bool) {
    let (cache, view, caller) = (target.cache, target.view, target.caller);
    let identity = &caller.identity;
    let mut coverage = coverage(view, change).await;
    if wait && coverage == Coverage::EventDue && view.key.can_be_followed() {
        follow_until(cache, caller, view, Instant::now() + FOLLOW_ON);
        let came = timeout(CATCH_UP_TIMEOUT, event_comes(view, change)).await;
        if came == Ok(true) {
            coverage = Coverage::Current;
        }
    }
    let entry = CacheEntry::View(view.clone());
    // Its event may have come before the reply.
    let has_had_event = |state: &State| {
        let changed = state.contents.changed();
        state.status.is_watching() && changed.is_some() && changed == change.version()
    };
    match coverage {
        Coverage::Current if view.read(has_had_event) => {
            follow_until(cache, caller, view, Instant::now() + FOLLOW_ON);
        }
        Coverage::Current => {}
        // It is followed for as long as there is a link, and served in any case.
        _ if *identity == Identity::Node && view.is_needed() => return,
        Coverage::EventDue | Coverage::Unknown => {
            outdate(cache, &entry, identity, change.version());
            if wait && !view.is_large() {
                let caller = caller_for(view, caller);
                let _ = timeout(CATCH_UP_TIMEOUT, refresh::view(cache, view, &caller)).await;
            }
        }
    }
    entry::commit_for(cache, &entry, identity).await;
}

/// Withholds an entry from a reader until it has reached a version, or with none, is refreshed.
pub(super) fn outdate(
    cache: &Cache,
    entry: &CacheEntry,
    reader: &Identity,
    until: Option<Version>,
) {
    entry::mark(cache, entry, Durability::Batch, |metadata| {
        metadata.outdate(reader, until, cache.next_use());
        true
    });
}

/// Asks for records again. Those that get no answer are outdated.
async fn refetch_all(cache: &Cache, caller: &Caller, keys: &[RecordKey]) {
    let entries = || keys.iter().cloned().map(CacheEntry::Record);
    entries().for_each(|entry| outdate(cache, &entry, &caller.identity, None));
    let refetch = |key| get::refetch(cache, caller, key);
    let _ = timeout(
        CATCH_UP_TIMEOUT,
        join_all(keys.iter().take(AWAITED).map(refetch)),
    )
    .await;
    for entry in entries() {
        entry::commit_for(cache, &entry, &caller.identity).await;
    }
}

/// Objects are leaving a view at these versions, so an older get must not bring them back.
pub(super) async fn objects_left(cache: &Cache, view: &View, objects: &[(&str, Version)]) {
    let identity = &view.key.identity;
    let mut older = Vec::new();
    for &(object_key, left_at) in objects {
        let change = Change::of_row(&view.key.resource, object_key);
        cache
            .overlaps
            .overtake(|key| change.concerns_record(identity, key));
        let is_older =
            |answer: &Answer| answer.metadata.refusal.is_none() && answer.version < left_at;
        let first = RecordKey::of_object(identity, &change.target);
        let keys = cache.records.of_object(&first).into_iter();
        older.extend(keys.filter(|key| cache.records.has(key, is_older)));
    }
    // A pod never changes its node. Anything else may just have ceased to match a selector.
    if view.key.is_exhaustive() || view.role == Role::Pods {
        for key in &older {
            match identity {
                // What kubelet has read leaves with its pod.
                Identity::Node => cache.records.remove(key),
                Identity::User { .. } => Box::pin(write::note_deletion(cache, key)).await,
            }
        }
    } else if !older.is_empty() {
        let caller = view.read(|state| state.status.caller().clone());
        Box::pin(refetch_all(cache, &caller, &older)).await;
    }
}

/// A shared view is followed as the node.
fn caller_for(view: &View, caller: &Caller) -> Caller {
    match view.key.identity {
        Identity::Node => Caller::node(),
        Identity::User { .. } => caller.clone(),
    }
}

/// Returns whether the view came to show the change before its reflector gave up.
async fn event_comes(view: &View, change: &Change) -> bool {
    loop {
        let seen = view.version();
        let coverage = coverage(view, change).await;
        if coverage != Coverage::EventDue {
            return coverage == Coverage::Current;
        }
        let moved = view.until(|state| {
            let gave_up = state.status.is_resting();
            (state.contents.version() != seen || gave_up).then(|| state.contents.version() != seen)
        });
        if !moved.await {
            return false;
        }
    }
}

pub async fn coverage(view: &View, change: &Change) -> Coverage {
    let Some(content) = view.content() else {
        return Coverage::Unknown;
    };
    if (change.version()).is_some_and(|at| at <= content.head.version) {
        return Coverage::Current;
    }
    let key = object::key(&change.target.namespace, &change.target.name);
    // With other parameters, the rows of a Table may not be kept under their objects' names.
    let (Ok(row), true) = (content.rows.get(&key).await, view.key.extra.is_empty()) else {
        return Coverage::Unknown;
    };
    match (&change.state, row) {
        (NewState::Unknown, _) => Coverage::Unknown,
        (NewState::Deleted { .. }, None) => Coverage::Current,
        (NewState::Deleted { uid }, Some(row)) => {
            let held = Object::parse(&row).unwrap_or_default().metadata.uid;
            match uid.is_empty() || held.is_empty() || held == *uid {
                true => Coverage::EventDue,
                false => Coverage::Current,
            }
        }
        (NewState::Version(..), Some(_)) => Coverage::EventDue,
        (NewState::Version(_, object), None) => match selects(&view.key, &key, object.as_deref()) {
            Some(true) => Coverage::EventDue,
            Some(false) => Coverage::Current,
            None => Coverage::Unknown,
        },
    }
}

/// `None` if only the server can tell.
fn selects(view: &ViewKey, key: &str, object: Option<&[u8]>) -> Option<bool> {
    if view.is_exhaustive() {
        return Some(true);
    }
    Some(Selector::parse(&view.resource, &view.selection)?.matches(key, object?))
}
