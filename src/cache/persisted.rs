//! What the cache has on flash of the things that a boot needs.

use std::sync::Arc;

use hyper::StatusCode;
use tokio::time::Instant;

use super::Cache;
use super::failure::Failure;
use super::key::{RecordKey, ViewKey};
use super::pins::record_of;
use super::view::{Content, Phase, SyncResult, View};
use crate::api::path::{Resource, Target};
use crate::api::{Version, object};
use crate::store::{Bucket, StoreError};

/// Why something is not on flash; `None` if it has not been asked for, or the link was down.
pub type NotStored = Option<String>;

impl Cache {
    /// The Node; `None` if the cluster has none of this name.
    pub async fn persisted_node(&self) -> Result<Option<Vec<u8>>, NotStored> {
        self.node_view().persisted_row(&self.node).await
    }

    /// Reads a pinned object back; `None` if the cluster has none.
    pub async fn persisted(&self, object: &Target) -> Result<Option<Vec<u8>>, NotStored> {
        let Some(view) = self.view_of(object) else {
            return self.persisted_record(&record_of(object)).await;
        };
        let key = object::key(&object.namespace, &object.name);
        self.view_now(view).persisted_row(&key).await
    }

    /// While this is the same, so is [`Cache::persisted`], unless flash rots. It reads no disk.
    pub fn persisted_revision(&self, object: &Target) -> Option<u64> {
        let rows = match self.view_of(object) {
            Some(view) => self.view_now(view).persisted().ok()?.rows,
            None => {
                let records = self.records.lock();
                let record = records.get(&record_of(object))?;
                let marks = &record.answer.marks;
                let is_plain = marks.refusal.is_none() && !marks.doubted;
                (is_plain && record.set.is_on_flash()).then(|| record.set.snapshot().ok())??
            }
        };
        let (bucket, sequence) = rows.id();
        Some(bucket.rotate_left(32) ^ sequence)
    }

    /// When the Node last changed, and whether the server confirms that now.
    pub fn node_state(&self) -> (Option<Version>, bool) {
        self.node_view().read(node_state)
    }

    pub async fn node_state_leaves(&self, seen: (Option<Version>, bool)) {
        self.node_view()
            .until(|state| (node_state(state) != seen).then_some(()))
            .await;
    }

    /// How many views and records there are.
    pub fn entries(&self) -> usize {
        let views = self.all_views();
        views
            .iter()
            .filter(|view| view.read(|state| !state.contents.is_absent()))
            .count()
            + self.records.lock().len()
    }

    pub(super) fn node_view(&self) -> Arc<View> {
        self.view_now(ViewKey::one_object(Resource::core("nodes"), "", &self.node))
    }

    async fn persisted_record(&self, key: &RecordKey) -> Result<Option<Vec<u8>>, NotStored> {
        let on_flash = self
            .records
            .lock()
            .get(key)
            .is_some_and(|record| record.set.is_on_flash());
        let unreadable = |_| Some(StoreError::Unreadable.to_string());
        match self
            .recall_key(key)
            .await
            .map_err(unreadable)?
            .filter(|_| on_flash)
        {
            Some(reply) if reply.status() == StatusCode::OK => Ok(Some(reply.into_body().into())),
            Some(reply) if reply.status() == StatusCode::NOT_FOUND => Ok(None),
            _ => Err(None),
        }
    }
}

fn node_state(state: &super::view::State) -> (Option<Version>, bool) {
    (super::lister::changed(state), state.status.phase() == Phase::Live)
}

impl View {
    pub(super) fn persisted(&self) -> Result<Content, NotStored> {
        self.read(|state| {
            let stored = state.contents.bucket().is_some_and(Bucket::is_on_flash)
                && state.marks.refusal.is_none();
            let bypassed = state.status.bypassed_until(Instant::now()).is_some();
            let reason = || match state.status.last_result() {
                Some(SyncResult::NoAnswer(Failure::Link(_))) => None,
                Some(SyncResult::NoAnswer(failure) | SyncResult::Refused(failure)) => {
                    Some(failure.to_string())
                }
                _ if bypassed => Some(StoreError::NoRoom.to_string()),
                _ => state.contents.head()
                    .map(|_| "it has not reached the disk".into()),
            };
            state.contents.content()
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
