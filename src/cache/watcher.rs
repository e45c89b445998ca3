//! One client's hold on a view, and its place in the view's events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::view::{Content, Phase, State, View};
use crate::api::Version;
use crate::api::watch::Event;
use crate::store::StoreError;
use crate::upstream::{Credential, Upstream};

/// How long a view stays followed after its last watcher, who usually comes straight back.
pub const LINGER: Duration = Duration::from_secs(30);

pub enum Step {
    Events(Vec<Arc<Event>>),
    /// Everything up to [`Watcher::cursor`] has been sent.
    Bookmark,
    /// The events after the cursor cannot be had; the oldest that can come after this version.
    Gone(Version),
    /// The client should watch again.
    Dismissed,
}

/// The view is followed while one of these exists.
pub struct Watcher {
    view: Arc<View>,
    dismissals: u64,
    breaks: u64,
    unreached: u64,
    start: Version,
    cursor: Version,
    /// For a view that is never followed: the watch is the server's again once that is back.
    until_online: Option<(Arc<Upstream>, Credential)>,
}

impl Watcher {
    pub(super) fn new(view: Arc<View>) -> Self {
        let followed = usize::from(view.key.can_be_followed());
        view.update(|state| state.watchers += followed);
        let (dismissals, breaks) = view.read(|state| (state.dismissals, state.breaks));
        Self {
            view,
            dismissals,
            breaks,
            unreached: 0,
            start: 0,
            cursor: 0,
            until_online: None,
        }
    }

    pub(super) fn start_after(&mut self, cursor: Version) {
        (self.start, self.cursor) = (cursor, cursor);
        (self.dismissals, self.breaks, self.unreached) = self.view.update_quietly(|state| {
            state.furthest = state.furthest.max(cursor);
            (state.dismissals, state.breaks, state.unreached.0)
        });
    }

    pub(super) fn end_when_online(&mut self, upstream: Arc<Upstream>, credential: Credential) {
        self.until_online = Some((upstream, credential));
    }

    pub fn cursor(&self) -> Version {
        self.cursor
    }

    /// The view's state, which is the cursor's if no event is waiting and the view is not behind.
    pub fn content(&self) -> Option<Content> {
        self.view.read(State::content)
    }

    /// Whether the view is the server's present state, whatever its version.
    pub fn is_live(&self) -> bool {
        self.view.read(|state| state.phase == Phase::Live)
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
        self.cursor = self.cursor.max(
            self.view
                .read(|state| state.version().filter(|_| quiet(state)))
                .unwrap_or(0),
        );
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
            step = self.view.until(|state| self.step(state)) => step,
            () = online => (Step::Dismissed, self.cursor),
        };
        self.cursor = cursor;
        step
    }

    fn step(&self, state: &State) -> Option<(Step, Version)> {
        let watch_cache = &state.watch_cache;
        let events = watch_cache.after(self.cursor);
        let unreached = state.unreached.0 != self.unreached && self.start > state.unreached.1;
        if state.breaks != self.breaks || unreached || self.cursor < watch_cache.floor {
            Some((Step::Gone(watch_cache.floor), self.cursor))
        } else if let Some(last) = events.last().map(|event| event.version) {
            Some((Step::Events(events), last))
        } else if state.dismissals != self.dismissals {
            Some((Step::Dismissed, self.cursor))
        } else {
            (watch_cache.bookmark > self.cursor).then_some((Step::Bookmark, watch_cache.bookmark))
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if self.view.key.can_be_followed() {
            self.view.update(|state| {
                state.watchers -= 1;
                if state.watchers == 0 && self.view.key.identity.user().is_some() {
                    state.watch_cache.shed_huge(false);
                }
                if state.dismissals == self.dismissals {
                    state.linger_until = Instant::now() + LINGER;
                }
            });
        }
    }
}
