//! What the cache has on flash of the things that a boot needs.

use std::sync::Arc;

use hyper::StatusCode;
use tokio::time::Instant;

use super::Cache;
use super::failure::Failure;
use super::key::{RecordKey, ViewKey, homes_of};
use super::view::{Content, Phase, Verdict, View};
use crate::api::body::Reply;
use crate::api::path::Resource;
use crate::api::{Version, object};
use crate::needs::Need;
use crate::store::{Bucket, StoreError};

/// Why something is not on flash; `None` if it has not been asked for, or the link was down.
pub type NotStored = Option<String>;

impl Cache {
    /// The node's pods.
    pub fn held_pods(&self) -> Result<Content, NotStored> {
        self.view_now(ViewKey::pods(&self.node)).held()
    }

    /// The same, whether or not they have reached flash.
    pub fn current_pods(&self) -> Option<Content> {
        self.view_now(ViewKey::pods(&self.node))
            .read(|state| state.content())
    }

    pub fn held_services(&self) -> Result<Content, NotStored> {
        self.view_now(ViewKey::whole(&Resource::services())).held()
    }

    /// The Node; `None` if the cluster has none of this name.
    pub async fn held_node(&self) -> Result<Option<Vec<u8>>, NotStored> {
        self.node_view().held_object(&self.node).await
    }

    /// The object that meets a need; `None` if the cluster has none.
    pub async fn held_object(&self, need: &Need) -> Result<Option<Vec<u8>>, NotStored> {
        match (homes_of(need), need) {
            ((Some(view), _), Need::CsiDriver { name } | Need::RuntimeClass { name }) => {
                self.view_now(view).held_object(name).await
            }
            ((Some(view), Some(key)), _) => {
                self.view_now(view)
                    .held_object(&object::key(&key.namespace, &key.name))
                    .await
            }
            ((None, Some(key)), _) => self.held_record(&key).await,
            _ => Err(None),
        }
    }

    /// Whether a client is watching the node's pods, as kubelet always is.
    pub fn pods_are_watched(&self) -> bool {
        self.view_now(ViewKey::pods(&self.node))
            .read(|state| state.watchers > 0)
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
            .filter(|view| view.read(|state| state.shown.is_some()))
            .count()
            + self.records.lock().len()
    }

    pub(super) fn node_view(&self) -> Arc<View> {
        self.view_now(ViewKey::one_object(Resource::core("nodes"), "", &self.node))
    }

    async fn held_record(&self, key: &RecordKey) -> Result<Option<Vec<u8>>, NotStored> {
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
            _ => Err(self.fetch_refusals.lock().get(key).cloned()),
        }
    }

    /// Remembers why the keeper could not fetch a record.
    pub(super) fn fetch_refused(&self, key: RecordKey, reply: Reply) {
        self.fetch_refusals
            .lock()
            .insert(key, Failure::Refused(Box::new(reply)).to_string());
    }
}

fn node_state(state: &super::view::State) -> (Option<Version>, bool) {
    (super::lister::changed(state), state.phase == Phase::Live)
}

impl View {
    fn held(&self) -> Result<Content, NotStored> {
        self.read(|state| {
            let stored = state.set.as_ref().is_some_and(Bucket::is_on_flash)
                && state.marks.refusal.is_none();
            let bypassed = state.bypassed_until(Instant::now()).is_some();
            let reason = || match state.report.as_ref().map(|report| &report.verdict) {
                Some(Verdict::NoAnswer(Failure::Link(_))) => None,
                Some(Verdict::NoAnswer(failure) | Verdict::Refused(failure)) => {
                    Some(failure.to_string())
                }
                _ if bypassed => Some(StoreError::NoRoom.to_string()),
                _ => state
                    .shown
                    .as_ref()
                    .map(|_| "it has not reached the disk".into()),
            };
            state
                .content()
                .filter(|_| stored && !bypassed)
                .ok_or_else(reason)
        })
    }

    async fn held_object(&self, key: &str) -> Result<Option<Vec<u8>>, NotStored> {
        self.held()?.rows.get(key).await.map_err(|cause| {
            self.store_failed(cause);
            Some(cause.to_string())
        })
    }
}
