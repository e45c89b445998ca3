//! A view: one list that the server has answered for one identity. It is complete or absent.

mod contents;
mod demand;
mod status;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub use contents::{Content, Head, Page, SEEDED, Stale};
pub use demand::{Generations, LINGER};
pub use status::{Attempt, Phase, Progress, SyncRequest, SyncResult};

use super::failure::Refusal;
use super::index::Indexes;
use super::key::{Role, ViewKey};
use super::labels::LabelDigests;
use super::metadata::EntryMetadata;
use super::watch_cache::{WatchCache, WatchCacheBytes};
use crate::api::Version;
use crate::auth::Identity;
use crate::store::{Bucket, Durability, StoreError};
use contents::Contents;
use demand::Demand;
use status::Status;

pub const KIND: &str = "view";

/// A larger view is not listed at every excuse.
const LARGE_BYTES: u64 = 256 << 10;

/// The header of a view's bucket.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub key: Arc<ViewKey>,
    pub head: Arc<Head>,
    #[serde(rename = "marks")]
    pub metadata: EntryMetadata,
}

/// The parts change through their own methods. They share a lock, so that a task can wait for a
/// condition on several.
pub struct State {
    pub contents: Contents,
    pub metadata: EntryMetadata,
    pub watch_cache: WatchCache,
    /// Of what is shown. Taken out while events change that, so that a failure leaves none.
    pub labels: LabelDigests,
    pub indexes: Indexes,
    pub demand: Demand,
    pub status: Status,
}

pub struct View {
    pub key: Arc<ViewKey>,
    pub role: Role,
    /// All clients are meant to read its resource from one view.
    pub of_shared_resource: bool,
    state: watch::Sender<State>,
}

impl View {
    pub fn new(
        key: ViewKey,
        role: Role,
        of_shared_resource: bool,
        watch_cache_bytes: WatchCacheBytes,
    ) -> Self {
        let state = State {
            contents: Contents::default(),
            metadata: EntryMetadata::default(),
            watch_cache: WatchCache::new(watch_cache_bytes),
            labels: LabelDigests::default(),
            indexes: Indexes::default(),
            demand: Demand::default(),
            status: Status::new(Instant::now()),
        };
        Self {
            key: Arc::new(key),
            role,
            of_shared_resource,
            state: watch::Sender::new(state),
        }
    }

    /// One that only names a request, and is never filled.
    pub fn temporary(key: ViewKey) -> Arc<Self> {
        Self::new(key, Role::Other, false, WatchCacheBytes::default()).into()
    }

    /// Whether it is the one view from which all clients read its resource.
    pub fn is_shared(&self) -> bool {
        self.of_shared_resource && self.key.is_whole()
    }

    /// Whether it is shared, and an object's labels decide who sees it. Of a Service, more counts.
    pub fn goes_by_labels(&self) -> bool {
        self.is_shared() && !self.key.resource.is("", "services")
    }

    /// Whether it is one of the few that all clients depend on, whose objects take no seats.
    pub fn is_vital(&self) -> bool {
        self.role.goes_first() || self.is_shared()
    }

    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.borrow())
    }

    /// Changes the state and wakes those who wait on it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.modify(true, change)
    }

    /// For changes that nobody waits on.
    pub fn update_quietly<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.modify(false, change)
    }

    fn modify<T>(&self, wake: bool, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.state.send_if_modified(|state| {
            result = Some(change(state));
            wake
        });
        result.expect("the change has just run")
    }

    pub async fn until<T>(&self, mut look: impl FnMut(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // The sender lives as long as `self`.
            let _ = changes.changed().await;
        }
    }

    pub fn version(&self) -> Option<Version> {
        self.read(|state| state.contents.version())
    }

    pub fn content(&self) -> Option<Content> {
        self.read(|state| state.contents.content())
    }

    pub fn bucket(&self) -> Option<Bucket> {
        self.read(|state| state.contents.bucket.clone())
    }

    pub fn size(&self) -> u64 {
        self.read(|state| state.contents.size())
    }

    pub fn is_large(&self) -> bool {
        self.size() > LARGE_BYTES
    }

    pub fn is_absent(&self) -> bool {
        self.read(|state| state.contents.is_absent())
    }

    pub fn is_seeded(&self) -> bool {
        self.read(|state| state.contents.is_seeded())
    }

    pub fn is_refused(&self) -> bool {
        self.read(|state| state.metadata.refusal.is_some())
    }

    pub fn is_followed(&self) -> bool {
        self.read(|state| state.demand.is_followed(Instant::now()))
    }

    pub fn is_bypassed(&self) -> bool {
        self.read(|state| state.status.bypassed_until(Instant::now()).is_some())
    }

    /// Whether a boot depends on it.
    pub fn is_needed(&self) -> bool {
        self.role.is_always_needed() || self.read(|state| state.metadata.for_pods)
    }

    pub fn phase(&self) -> Phase {
        self.read(|state| state.status.phase())
    }

    pub fn last_used(&self) -> u64 {
        self.read(|state| state.metadata.used)
    }

    /// Why it cannot stand in for the server, though it holds no refusal.
    pub fn withheld(&self, reader: &Identity) -> Option<&'static str> {
        let (needed, version) = (self.is_needed(), self.version()?);
        self.read(|state| state.metadata.withheld(reader, version, needed))
    }

    pub async fn until_unfollowed(&self) {
        let end_of = |state: &State| state.demand.lingers_until(Instant::now());
        loop {
            let unwanted = self.until(|state| (!state.demand.is_wanted()).then(|| end_of(state)));
            let Some(end) = unwanted.await else { return };
            let _ = timeout_at(
                end,
                self.until(|state| (end_of(state) != Some(end)).then_some(())),
            )
            .await;
        }
    }

    /// Returns once it is a pod's, is still absent, and all who asked for it have gone.
    pub async fn until_abandoned(&self) {
        let is_pods = self.key.identity != Identity::Node;
        let is_unwanted = |state: &State| state.contents.is_absent() && !state.demand.is_awaited();
        self.until(|state| (is_pods && is_unwanted(state)).then_some(()))
            .await;
    }

    /// Counts a request among its waiters until the result is dropped.
    pub fn waiter(&self) -> impl Drop {
        struct Waiter<'a>(&'a View);
        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                self.0.update(|state| state.demand.remove_waiter());
            }
        }
        self.update_quietly(|state| state.demand.add_waiter());
        Waiter(self)
    }

    pub fn close_watchers(&self) {
        self.update(|state| state.demand.close_watchers());
    }

    /// Notes that no watch has kept it current since a time.
    pub fn no_longer_followed(&self, since: Option<u64>) {
        if self.read(|state| state.metadata.followed) {
            self.update_quietly(|State { metadata, .. }| {
                (metadata.followed, metadata.confirmed) = (false, metadata.confirmed.max(since));
            });
            self.save(Durability::Whenever);
        }
    }

    /// The bucket that a list is to fill.
    pub fn bucket_or(&self, create: impl FnOnce() -> Bucket) -> Bucket {
        self.update_quietly(|state| state.contents.bucket.get_or_insert_with(create).clone())
    }

    /// Gives up a bucket that no list came to fill.
    pub fn remove_if_unwritten(&self) {
        self.update_quietly(|State { contents, .. }| {
            if contents.written.is_none() {
                contents.bucket.take().inspect(|bucket| bucket.remove());
            }
        });
    }

    /// Takes what an earlier run stored, unless this run has already got further.
    pub fn adopt(&self, bucket: Bucket, stored: Stored) {
        self.update(|state| {
            if state.contents.bucket.is_some() {
                return bucket.remove();
            }
            state.watch_cache.restart(stored.head.changed);
            state.metadata = stored.metadata;
            state.contents.fill(bucket, stored.head);
        });
    }

    /// Makes an absent view hold the server's refusal.
    pub fn store_refusal(&self, bucket: Bucket, refusal: Refusal, confirmed: Option<u64>) {
        self.update(|state| {
            state.contents.fill(bucket, Arc::default());
            state.metadata.answered(Some(refusal));
            state.metadata.confirmed = confirmed;
        });
        self.save(Durability::Now);
    }

    /// Writes a new head through `write`, which also writes the rows that go with it, and shows it.
    /// With [`Durability::Now`] that is only once it is on flash; readers get the old state until then.
    pub async fn advance(
        &self,
        head: Head,
        durability: Durability,
        write: impl FnOnce(&Bucket, &Stored) -> Result<(), StoreError>,
        announce: impl FnOnce(&mut State),
    ) -> Result<(), StoreError> {
        let (head, commits) = (Arc::new(head), durability == Durability::Now);
        let bucket = self.bucket().ok_or(StoreError::Gone)?;
        let held = commits.then(|| bucket.snapshot()).transpose()?;
        write(&bucket, &self.stored(head.clone()))?;
        self.update_quietly(|State { contents, .. }| {
            (contents.held, contents.written) = (held, Some(head.clone()));
        });
        if commits {
            bucket.commit().await;
        }
        self.update(|state| {
            // It may have been discarded during the commit.
            state.contents.written.as_ref().ok_or(StoreError::Gone)?;
            announce(state);
            (state.contents.held, state.contents.shown) = (None, Some(head));
            Ok(())
        })
    }

    /// Stores changed metadata.
    pub fn save(&self, durability: Durability) {
        let written = self.read(|state| state.contents.written.clone());
        if let Some((bucket, head)) = self.bucket().zip(written) {
            let _ = bucket.write(&self.stored(head), [], durability);
        }
    }

    fn stored(&self, head: Arc<Head>) -> Stored {
        Stored {
            key: self.key.clone(),
            head,
            metadata: self.read(|state| state.metadata.clone()),
        }
    }

    /// Makes the view absent. Its watchers end with 410.
    pub fn discard(&self) {
        self.update(|state| {
            let contents = std::mem::take(&mut state.contents);
            contents.bucket.inspect(|bucket| bucket.remove());
            state.metadata.answered(None);
            state.metadata.caught_up(u64::MAX);
            (state.labels, state.indexes) = Default::default();
            state.watch_cache.restart(0);
            state.demand.expire_watchers();
        });
    }

    pub fn store_failed(&self, cause: StoreError) {
        match cause {
            StoreError::Gone if self.bucket().is_some_and(|it| it.is_gone()) => self.discard(),
            // Whoever removed it has dealt with it.
            StoreError::Gone => {}
            StoreError::Damaged => {
                tracing::error!("dropping {}, to be refilled: {cause}", self.key);
                self.discard();
            }
            StoreError::NoRoom | StoreError::Unreadable => self.update(|state| {
                if state.status.begin_bypass(Instant::now()) {
                    tracing::warn!("forwarding {} without storing it: {cause}", self.key);
                }
                state.demand.close_watchers();
                state.watch_cache.release();
            }),
        }
    }

    /// Holds a state for the next page of a list.
    pub fn keep_for_paging(&self, content: &Content) {
        self.update_quietly(|state| state.contents.keep_for_paging(content));
    }

    /// Lets go of what has aged. Returns whether the view is worth keeping.
    pub fn tidy(&self, now: Instant) -> bool {
        self.update_quietly(|state| {
            state.watch_cache.expire(now);
            state.contents.expire(now);
            state.indexes.expire(now);
            state.contents.bucket.is_some() || state.status.remembers_bypass(now)
        })
    }
}

impl State {
    /// Takes in that a list has replaced the rows.
    pub fn listed(&mut self, labels: LabelDigests) {
        self.contents.listed_at = Some(Instant::now());
        (self.labels, self.indexes) = (labels, Indexes::default());
        self.status.end_bypass();
    }
}
