//! What the cache has on flash of the things that a boot needs.

use hyper::StatusCode;
use tokio::time::Instant;

use super::failure::Failure;
use super::key::RecordKey;
use super::pins::{self, record_of};
use super::view::{Content, Phase, State, SyncResult, View};
use super::{Cache, recall};
use crate::api::path::Target;
use crate::api::{Version, object};
use crate::store::{Bucket, StoreError};

/// Why something is not on flash; `None` if it has not been asked for, or the link was down.
pub type NotStored = Option<String>;

/// The Node; `None` if the cluster has none of this name.
pub async fn node(cache: &Cache) -> Result<Option<Vec<u8>>, NotStored> {
    cache.views.node().persisted_row(&cache.node).await
}

/// Reads a pinned object back; `None` if the cluster has none.
pub async fn object(cache: &Cache, object: &Target) -> Result<Option<Vec<u8>>, NotStored> {
    let Some(view) = pins::view_of(cache, object) else {
        return persisted_record(cache, &record_of(object)).await;
    };
    let key = object::key(&object.namespace, &object.name);
    cache.views.get_or_create(view).persisted_row(&key).await
}

/// While this is the same, so is [`object`], unless flash rots. It reads no disk.
pub fn revision(cache: &Cache, object: &Target) -> Option<u64> {
    let rows = match pins::view_of(cache, object) {
        Some(view) => cache.views.get_or_create(view).persisted().ok()?.rows,
        None => {
            let record = cache.records.get(&record_of(object))?;
            let metadata = &record.answer.metadata;
            let is_plain = metadata.refusal.is_none() && !metadata.invalidated;
            (is_plain && record.bucket.is_on_flash()).then(|| record.bucket.snapshot().ok())??
        }
    };
    let (bucket, sequence) = rows.id();
    Some(bucket.rotate_left(32) ^ sequence)
}

/// When the Node last changed, and whether the server confirms that now.
pub fn node_state(cache: &Cache) -> (Option<Version>, bool) {
    cache.views.node().read(sync_state)
}

pub async fn node_state_leaves(cache: &Cache, seen: (Option<Version>, bool)) {
    cache
        .views
        .node()
        .until(|state| (sync_state(state) != seen).then_some(()))
        .await;
}

/// How many views and records there are.
pub fn entries(cache: &Cache) -> usize {
    let views = cache.views.all().into_iter();
    views.filter(|view| !view.is_absent()).count() + cache.records.count()
}

async fn persisted_record(cache: &Cache, key: &RecordKey) -> Result<Option<Vec<u8>>, NotStored> {
    let on_flash = cache.records.with(key, |it| it.bucket.is_on_flash()) == Some(true);
    let unreadable = |_| Some(StoreError::Unreadable.to_string());
    let reply = recall::by_key(cache, key).await.map_err(unreadable)?;
    match reply.filter(|_| on_flash) {
        Some(reply) if reply.status() == StatusCode::OK => Ok(Some(reply.into_body().into())),
        Some(reply) if reply.status() == StatusCode::NOT_FOUND => Ok(None),
        _ => Err(None),
    }
}

fn sync_state(state: &State) -> (Option<Version>, bool) {
    (
        state.contents.changed(),
        state.status.phase() == Phase::Live,
    )
}

impl View {
    pub(super) fn persisted(&self) -> Result<Content, NotStored> {
        self.read(|state| {
            let stored = state.contents.bucket().is_some_and(Bucket::is_on_flash)
                && state.metadata.refusal.is_none();
            let bypassed = state.status.bypassed_until(Instant::now()).is_some();
            let reason = || match state.status.last_result() {
                Some(SyncResult::NoAnswer(Failure::Link(_))) => None,
                Some(SyncResult::NoAnswer(failure) | SyncResult::Refused(failure)) => {
                    Some(failure.to_string())
                }
                _ if bypassed => Some(StoreError::NoRoom.to_string()),
                _ => state
                    .contents
                    .head()
                    .map(|_| "it has not reached the disk".into()),
            };
            state
                .contents
                .content()
                .filter(|_| stored && !bypassed)
                .ok_or_else(reason)
        })
    }

    async fn persisted_row(&self, key: &str) -> Result<Option<Vec<u8>>, NotStored> {
        self.persisted()?.rows.get(key).await.map_err(|cause| {
            self.store_failed(cause);
            Some(cause.to_string())
        })
    }
}
