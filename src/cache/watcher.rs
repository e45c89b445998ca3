//! One client's hold on a view, and its place in the view's events.

use std::sync::Arc;

use bytes::Bytes;

use super::view::{Content, Generations, Phase, State, View};
use crate::api::Version;
use crate::api::watch::Event;
use crate::store::StoreError;
use crate::upstream::{Credential, Upstream};

pub enum Step {
    Events(Vec<Arc<Event>>),
    /// Everything up to [`Watcher::cursor`] has been sent.
    Bookmark,
    /// The events after the cursor cannot be had; the oldest that can come after this version.
    Gone(Version),
    /// The client should watch again.
    Closed,
}

pub struct Watcher {
    view: Arc<View>,
    since: Generations,
    start: Version,
    cursor: Version,
    /// Without this, the view is followed while the watcher exists.
    until_online: Option<(Arc<Upstream>, Credential)>,
}

impl Watcher {
    pub(super) fn following(view: Arc<View>) -> Self {
        Self {
            since: view.update(|state| state.demand.add_watcher()),
            view,
            start: 0,
            cursor: 0,
            until_online: None,
        }
    }

    /// One that ends when the server is back, since only that can tell it of changes.
    pub(super) fn until_online(
        view: Arc<View>,
        upstream: Arc<Upstream>,
        credential: Credential,
    ) -> Self {
        Self {
            since: Generations::default(),
            view,
            start: 0,
            cursor: 0,
            until_online: Some((upstream, credential)),
        }
    }

    pub(super) fn start_after(&mut self, cursor: Version) {
        (self.start, self.cursor) = (cursor, cursor);
        self.since = self
            .view
            .update_quietly(|state| state.demand.start_watcher(cursor));
    }

    pub fn cursor(&self) -> Version {
        self.cursor
    }

    /// The view's state, which is the cursor's if no event is waiting and the view is not behind.
    pub fn content(&self) -> Option<Content> {
        self.view.content()
    }

    /// Whether the client may have had something newer than the view holds.
    pub fn is_ahead(&self) -> bool {
        self.view.read(|state| {
            state.status.phase() != Phase::Live && state.contents.current_at() < Some(self.cursor)
        })
    }

    /// For a client that has been sent objects as they were at this version.
    pub fn rewind(&mut self, version: Version) {
        self.cursor = self.cursor.min(version);
    }

    /// What an event that has just been handed out replaced, where that matters to a selector.
    pub fn previous(&self, version: Version) -> Option<Bytes> {
        self.view.read(|state| state.watch_cache.previous(version))
    }

    /// Reports that the rows could not be read.
    pub fn store_failed(&self, cause: StoreError) {
        self.view.store_failed(cause);
    }

    /// Moves the cursor to the view's version, if no event lies between.
    pub fn skip_quiet_versions(&mut self) {
        let quiet = |state: &State| {
            self.step(state)
                .is_none_or(|(step, _)| matches!(step, Step::Bookmark))
        };
        let version = self
            .view
            .read(|state| state.contents.version().filter(|_| quiet(state)));
        self.cursor = self.cursor.max(version.unwrap_or(0));
    }

    /// A watcher that is ahead of the view waits, and skips what it has had. Safe to cancel.
    pub async fn next(&mut self) -> Step {
        let online = async {
            let Some((upstream, credential)) = &self.until_online else {
                return std::future::pending().await;
            };
            let _ = upstream
                .changes()
                .wait_for(|link| link.serves(credential))
                .await;
        };
        let (step, cursor) = tokio::select! {
            biased;
            () = online => (Step::Closed, self.cursor),
            step = self.view.until(|state| self.step(state)) => step,
        };
        self.cursor = cursor;
        step
    }

    fn step(&self, state: &State) -> Option<(Step, Version)> {
        let watch_cache = &state.watch_cache;
        let events = watch_cache.after(self.cursor);
        if state.demand.has_expired(self.since, self.start) || self.cursor < watch_cache.floor {
            Some((Step::Gone(watch_cache.floor), self.cursor))
        } else if let Some(last) = events.last().map(|event| event.version) {
            Some((Step::Events(events), last))
        } else if state.demand.has_closed(self.since) {
            Some((Step::Closed, self.cursor))
        } else {
            (watch_cache.bookmark > self.cursor).then_some((Step::Bookmark, watch_cache.bookmark))
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if self.until_online.is_none() {
            self.view.update(|state| {
                state.demand.remove_watcher(self.since);
                if !state.demand.is_watched() && self.view.key.identity.user().is_some() {
                    state.watch_cache.shed_huge(false);
                }
            });
        }
    }
}
