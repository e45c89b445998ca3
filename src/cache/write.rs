//! What a write's reply does to the records and views of whoever made it.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{Method, StatusCode};
use tokio::time::Instant;

use super::change::{Change, NewState};
use super::key::{RecordKey, is_replicated};
use super::monotonic::{self, AWAITED};
use super::overlap::InFlight;
use super::record::Answer;
use super::view::LINGER;
use super::{Cache, get, recall};
use crate::api::body::Reply;
use crate::api::path::Target;
use crate::api::request::Write;
use crate::api::status;
use crate::auth::Caller;
use crate::store::Durability;

/// A write on its way to the server.
pub struct PendingWrite {
    request: Arc<InFlight>,
    deletes: bool,
    /// Something stored may depend on it, so its reply is worth reading.
    pub wants_reply: bool,
}

/// Whether a write can change an object of a kind that is stored.
pub fn may_be_changed_by(write: &Write) -> bool {
    let changes_nothing = ["proxy", "exec", "attach", "portforward", "token"];
    is_replicated(&write.target.resource) && !changes_nothing.contains(&&*write.target.subresource)
}

pub async fn begin(
    cache: &Arc<Cache>,
    caller: &Caller,
    write: &Write,
    method: &Method,
) -> PendingWrite {
    let (identity, change) = (&caller.identity, Change::unknown(&write.target));
    let key = RecordKey::of_object(identity, &write.target);
    cache.startup.ready(key.tier()).await;
    let views = monotonic::views_concerned(cache, identity, &change).await;
    let online = cache.upstream.link().serves(&caller.credential);
    if online && write.accepts_json {
        // Their watches open while the write is on its way.
        for view in views.iter().take(AWAITED) {
            monotonic::follow_until(cache, caller, view, Instant::now() + LINGER);
        }
    }
    let is_stored = key.is_csi_node()
        || !views.is_empty()
        || !monotonic::records_concerned(cache, identity, &change).is_empty();
    PendingWrite {
        request: cache.overlaps.begin(key),
        deletes: method == Method::DELETE,
        wants_reply: write.accepts_json && is_stored,
    }
}

/// Takes in a write that succeeded. Returns once the writer can be served nothing older.
pub async fn end(cache: &Arc<Cache>, caller: &Caller, pending: PendingWrite, change: &Change) {
    let identity = &caller.identity;
    let overtaken = pending.request.is_overtaken();
    cache
        .overlaps
        .overtake(|key| change.concerns_record(identity, key));
    let key = RecordKey::of_object(identity, &change.target);
    match &change.state {
        NewState::Version(version, Some(object)) => {
            let is_older = |it: &Answer| !it.metadata.is_denied() && it.version < *version;
            // An object in the reply to a delete may be gone, or waiting for its finalizers.
            let replaces = !pending.deletes
                && !overtaken
                && (key.is_csi_node() || cache.records.has(&key, is_older));
            if replaces {
                keep_object(cache, key.clone(), object).await;
            }
        }
        NewState::Deleted { .. } if !overtaken && cache.records.contains(&key) => {
            note_deletion(cache, &key).await;
        }
        _ => {}
    }
    monotonic::reflect(cache, caller, change).await;
    // Unless a complete list says that it is gone, a record must.
    if matches!(change.state, NewState::Deleted { .. })
        && identity.user().is_some()
        && matches!(recall::by_key(cache, &key).await, Ok(None))
    {
        note_deletion(cache, &key).await;
        // It is the first to go when room is short, since nobody has asked for it.
        cache
            .records
            .with(&key, |record| record.answer.metadata.used = 0);
    }
}

/// Returns once the caller can be served nothing older than somebody else's write.
pub async fn catch_up(cache: &Arc<Cache>, caller: &Caller, change: &Change) {
    (cache.overlaps).overtake(|key| change.concerns_record(&caller.identity, key));
    monotonic::reflect(cache, caller, change).await;
}

/// An object is gone, so pods' records of it are the first to go when room is short. A network plugin
/// gets each pod once, and short-lived ones would otherwise push out those that a boot needs.
pub fn demote_records(cache: &Cache, object: &Target) {
    for identity in cache
        .records
        .identities()
        .iter()
        .filter(|it| it.user().is_some())
    {
        for key in cache
            .records
            .of_object(&RecordKey::of_object(identity, object))
        {
            cache.records.with(&key, |record| {
                record.answer.metadata.used = 0;
                record.save(&key, Durability::Whenever);
            });
        }
    }
}

async fn keep_object(cache: &Cache, key: RecordKey, object: &Bytes) {
    let reply = status::json_reply(StatusCode::OK, object.clone());
    get::keep(cache, key, &reply).await;
}

pub(super) async fn note_deletion(cache: &Cache, key: &RecordKey) {
    let gone = status::not_found(&key.resource.plural, &key.name);
    get::keep(cache, key.clone(), &gone).await;
}

/// Whether the reply to one of the node's own writes must go to [`written`].
pub fn records_write(caller: &Caller, write: &Write) -> bool {
    let key = RecordKey::of_object(&caller.identity, &write.target);
    let shown_to_kubelet = key.resource.is("", "pods") || key.resource.is("", "nodes");
    write.accepts_json && key.is_plain() && (shown_to_kubelet || key.is_csi_node())
}

/// Takes in the JSON reply to such a write. It never waits for more than what a boot needs.
pub async fn written(
    cache: &Cache,
    caller: &Caller,
    write: &Write,
    method: &Method,
    reply: &Reply,
) {
    let change = Change::of_write(&write.target, method, reply.body());
    if !reply.status().is_success() || change.version().is_none() {
        return;
    }
    let key = RecordKey::of_object(&caller.identity, &change.target);
    cache
        .overlaps
        .overtake(|other| change.concerns_record(&caller.identity, other));
    let is_first = key.is_csi_node() && !cache.records.contains(&key);
    if is_first || (cache.records).has(&key, |it| Some(it.version) < change.version()) {
        keep_object(cache, key, reply.body()).await;
    } else {
        get::is_held(cache, &key, reply).await;
    }
}
