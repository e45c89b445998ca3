//! A view: the answer to one question, complete or absent, and who is waiting on it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Cache;
use super::failure::Failure;
use super::key::{Role, ViewKey, is_secret};
use super::labels::Labels;
use super::marks::Marks;
use super::watch_cache::{WatchCache, WatchCacheBytes};
use crate::api::Version;
use crate::api::body::Reply;
use crate::api::list::ListHeader;
use crate::auth::{Caller, Identity};
use crate::store::{Bucket, Durability, Snapshot, StoreError};
use crate::upstream::{Backoff, Credential};

pub const KIND: &str = "view";

/// The version of what was imported, which has none of its own. It is older than any object, so
/// even an earlier release, which would take up from it, can miss no event.
pub const IMPORTED: Version = 1;

/// A larger view is not listed at every excuse.
const LARGE_BYTES: u64 = 256 << 10;
/// How many lists may be between their pages, and for how long.
const PAGED_LISTS: usize = 8;
const PAGING_TIME: Duration = Duration::from_secs(300);
/// How long a view that the store cannot hold is left to the server. Each new try costs a list.
const FIRST_BYPASS: Duration = Duration::from_secs(20);
const LONGEST_BYPASS: Duration = Duration::from_secs(1800);

/// Describes the rows of a view.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Head {
    pub frame: Arc<ListHeader>,
    /// The rows are the server's state at this version.
    pub version: Version,
    /// Nothing happened to them between this version and that.
    pub changed: Version,
    /// The server's `Warning` headers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub key: Arc<ViewKey>,
    pub head: Arc<Head>,
    pub marks: Marks,
}

/// One state of a view, readable for as long as it is held.
#[derive(Clone)]
pub struct Content {
    pub head: Arc<Head>,
    pub rows: Snapshot,
    pub stale: Option<Stale>,
}

/// Marks an answer that is given in place of the server's.
#[derive(Clone, Copy)]
pub struct Stale {
    /// When the server last confirmed it, in seconds since 1970.
    pub confirmed: Option<u64>,
}

impl Stale {
    pub fn mark(self, mut reply: Reply) -> Reply {
        reply.extensions_mut().insert(self);
        reply
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// No task is running.
    Idle,
    /// The reflector waits for the link, or for its next try.
    Waiting,
    /// It is listing, or opening its watch.
    Asking,
    /// The server has taken the watch, and may still be sending what was missed.
    CatchingUp,
    Live,
}

/// What a client wants of the reflector's next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ask {
    /// Any state that the server confirms.
    Confirm,
    /// If it lists, then the latest state.
    Latest,
    /// A list of the latest state, even though it is watching.
    Relist,
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Listed {
        latest: bool,
    },
    /// The stored answer stands.
    NoAnswer(Failure),
    Refused(Failure),
    /// The question can be listed but not watched.
    Unwatchable,
}

/// How an attempt ended.
#[derive(Clone)]
pub struct Report {
    pub attempt: u64,
    pub credential: Credential,
    pub verdict: Verdict,
}

pub struct State {
    pub set: Option<Bucket>,
    /// Describes what the set holds.
    pub written: Option<Arc<Head>>,
    /// Describes what clients see. It lags while a commit is awaited, and `pinned` holds its rows.
    pub shown: Option<Arc<Head>>,
    pub pinned: Option<Snapshot>,
    pub marks: Marks,
    pub watch_cache: WatchCache,
    /// Of what is shown. Taken out while events change that, so that a failure leaves none.
    pub labels: Labels,
    pub listed_at: Option<Instant>,
    paged: Vec<(Content, Instant)>,

    pub watchers: usize,
    /// Requests that wait for the server to confirm it.
    pub waiters: usize,
    /// The furthest version that a watcher has started from.
    pub furthest: Version,
    /// How often the server was found not to have reached that, and the version that it last had.
    pub unreached: (u64, Version),
    /// The node's pods need it now.
    pub needed: bool,
    pub linger_until: Instant,
    /// Raised to end the watchers so that they ask again; and to end them with 410.
    pub dismissals: u64,
    pub breaks: u64,

    pub caller: Caller,
    pub phase: Phase,
    /// The server refused its last watch.
    pub unwatchable: bool,
    pub ask: Option<Ask>,
    pub attempts: u64,
    pub report: Option<Report>,
    /// The server's `Retry-After`.
    pub quiet_until: Instant,
    pub bypass: Option<(Instant, Backoff)>,
}

impl State {
    pub fn is_followed(&self, now: Instant) -> bool {
        self.watchers > 0 || self.needed || now < self.linger_until
    }

    pub fn bypassed_until(&self, now: Instant) -> Option<Instant> {
        self.bypass
            .as_ref()
            .map(|(until, _)| *until)
            .filter(|until| now < *until)
    }

    /// About how many bytes it takes in the store.
    pub fn size(&self) -> u64 {
        self.set.as_ref().map_or(0, Bucket::size)
    }

    pub fn version(&self) -> Option<Version> {
        self.shown.as_ref().map(|head| head.version)
    }

    pub fn content(&self) -> Option<Content> {
        let rows = self
            .pinned
            .clone()
            .or_else(|| self.set.as_ref()?.snapshot().ok())?;
        Some(Content {
            head: self.shown.clone()?,
            rows,
            stale: None,
        })
    }

    /// Has it listed anew: at once if it has a reflector, and else before it is next followed.
    pub fn doubt(&mut self) {
        self.marks.doubted = true;
        if self.phase != Phase::Idle {
            self.ask = Some(Ask::Relist);
        }
    }

    /// Ends with 410 the watchers that started beyond what the server has, since they would
    /// silently skip events.
    pub fn end_watchers_beyond(&mut self, reached: Version) {
        if std::mem::take(&mut self.furthest) > reached {
            self.unreached = (self.unreached.0 + 1, reached);
        }
    }

    /// Ends the watchers, who will ask again, and stops following for their sake.
    pub fn dismiss(&mut self) {
        self.dismissals += 1;
        self.linger_until = Instant::now();
    }
}

pub struct View {
    pub key: Arc<ViewKey>,
    pub role: Role,
    state: watch::Sender<State>,
}

impl View {
    pub fn new(role: Role, key: ViewKey, watch_cache_bytes: WatchCacheBytes) -> Self {
        let now = Instant::now();
        let state = State {
            set: None,
            written: None,
            shown: None,
            pinned: None,
            marks: Marks::default(),
            watch_cache: WatchCache::new(watch_cache_bytes),
            labels: Labels::default(),
            listed_at: None,
            paged: Vec::new(),
            watchers: 0,
            waiters: 0,
            furthest: 0,
            unreached: (0, 0),
            needed: false,
            linger_until: now,
            dismissals: 0,
            // Its beginning is one: a client may come with a version from a history that it never saw.
            breaks: 1,
            caller: Caller::node(),
            phase: Phase::Idle,
            unwatchable: false,
            ask: None,
            attempts: 0,
            report: None,
            quiet_until: now,
            bypass: None,
        };
        Self {
            key: Arc::new(key),
            role,
            state: watch::Sender::new(state),
        }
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

    pub async fn until_unfollowed(&self) {
        loop {
            let linger_until = self
                .until(|state| (state.watchers == 0 && !state.needed).then_some(state.linger_until))
                .await;
            tokio::select! {
                () = sleep_until(linger_until) => if !self.read(|state| state.is_followed(Instant::now())) {
                    return;
                },
                () = self.until(|state| (state.linger_until != linger_until).then_some(())) => {}
            }
        }
    }

    /// Counts a request among its waiters until the result is dropped.
    pub fn waiter(&self) -> impl Drop {
        struct Waiter<'a>(&'a View);
        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                self.0.update(|state| state.waiters -= 1);
            }
        }
        self.update_quietly(|state| state.waiters += 1);
        Waiter(self)
    }

    /// Returns once it is a pod's, is still absent, and all who asked for it have gone.
    pub async fn until_abandoned(&self) {
        let is_pods = self.key.identity != Identity::Node;
        let is_unwanted =
            |state: &State| state.shown.is_none() && state.waiters + state.watchers == 0;
        self.until(|state| (is_pods && is_unwanted(state)).then_some(()))
            .await;
    }

    pub fn new_set(&self, cache: &Cache) -> Bucket {
        let secret = is_secret(&self.key.resource);
        let set = cache.store.create(self.role.tier(), KIND, secret);
        cache.charged(set, &self.key.identity)
    }

    /// Why it cannot stand in for the server, though it holds no refusal.
    pub fn withheld(&self, reader: &Identity) -> Option<&'static str> {
        let needed = self.is_needed();
        self.read(|state| state.marks.withheld(reader, state.version()?, needed))
    }

    pub fn is_large(&self) -> bool {
        self.read(State::size) > LARGE_BYTES
    }

    /// Notes that no watch has kept it current since a time.
    pub fn no_longer_followed(&self, since: Option<u64>) {
        if self.read(|state| state.marks.followed) {
            self.update_quietly(|State { marks, .. }| {
                (marks.followed, marks.confirmed) = (false, marks.confirmed.max(since));
            });
            self.save(Durability::Whenever);
        }
    }

    /// Whether a boot depends on it.
    pub fn is_needed(&self) -> bool {
        self.role.is_always_needed() || self.read(|state| state.marks.for_pods)
    }

    /// Takes what an earlier run stored, unless this run has already got further.
    pub fn adopt(&self, set: Bucket, stored: Stored) {
        self.update(|state| {
            if state.set.is_some() {
                return set.remove();
            }
            state.watch_cache.restart(stored.head.changed);
            state.marks = stored.marks;
            state.set = Some(set);
            state.written = Some(stored.head.clone());
            state.shown = Some(stored.head);
        });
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
        let head = Arc::new(head);
        let set = self.update_quietly(|state| {
            let set = state.set.clone().ok_or(StoreError::Gone)?;
            let pinned = (durability == Durability::Now)
                .then(|| set.snapshot())
                .transpose()?;
            write(
                &set,
                &Stored {
                    key: self.key.clone(),
                    head: head.clone(),
                    marks: state.marks.clone(),
                },
            )?;
            (state.pinned, state.written) = (pinned, Some(head.clone()));
            Ok(set)
        })?;
        if durability == Durability::Now {
            set.commit().await;
        }
        self.update(|state| {
            // It may have been discarded during the commit.
            state.written.as_ref().ok_or(StoreError::Gone)?;
            announce(state);
            (state.pinned, state.shown) = (None, Some(head));
            Ok(())
        })
    }

    /// Stores changed marks.
    pub fn save(&self, durability: Durability) {
        self.read(|state| {
            let (set, head) = (state.set.as_ref()?, state.written.clone()?);
            set.write(
                &Stored {
                    key: self.key.clone(),
                    head,
                    marks: state.marks.clone(),
                },
                [],
                durability,
            )
            .ok()
        });
    }

    /// Makes the view absent. Its watchers end with 410.
    pub fn discard(&self) {
        self.update(|state| {
            if let Some(set) = state.set.take() {
                set.remove();
            }
            (state.written, state.shown, state.pinned) = (None, None, None);
            state.marks.answered(None);
            state.marks.caught_up(u64::MAX);
            state.paged.clear();
            state.labels = Labels::default();
            state.watch_cache.restart(0);
            state.breaks += 1;
        });
    }

    /// Deals with the store's failing it.
    pub fn store_failed(&self, cause: StoreError) {
        match cause {
            // Whoever removed it has dealt with it.
            StoreError::Gone
                if !self.read(|state| state.set.as_ref().is_some_and(Bucket::is_gone)) => {}
            StoreError::Gone => self.discard(),
            StoreError::Damaged => {
                tracing::error!("dropping {}, to be refilled: {cause}", self.key);
                self.discard();
            }
            StoreError::NoRoom | StoreError::Unreadable => self.update(|state| {
                let now = Instant::now();
                if state.bypass.is_none() {
                    tracing::warn!("forwarding {} without storing it: {cause}", self.key);
                }
                let (until, backoff) = state
                    .bypass
                    .get_or_insert((now, Backoff::new(FIRST_BYPASS)));
                if *until <= now {
                    *until = now + backoff.pause(LONGEST_BYPASS);
                }
                state.dismiss();
                state.watch_cache.release();
            }),
        }
    }

    /// Holds a state for the next page of a list.
    pub fn keep_for_paging(&self, content: &Content) {
        self.update_quietly(|state| {
            state
                .paged
                .retain(|(kept, _)| kept.rows.id() != content.rows.id());
            if state.paged.len() == PAGED_LISTS {
                state.paged.remove(0);
            }
            state
                .paged
                .push((content.clone(), Instant::now() + PAGING_TIME));
        });
    }

    /// The state that a list had at `version`. The current one may do, also after a restart.
    pub fn paged(&self, id: (u64, u64), version: Version) -> Option<Content> {
        self.read(|state| {
            let kept = state.paged.iter().map(|(content, _)| content.clone());
            let current = state
                .content()
                .filter(|content| content.head.changed <= version);
            kept.chain(current).find(|content| content.rows.id() == id)
        })
    }

    /// Lets go of what has aged. Returns whether the view is worth keeping.
    pub fn tidy(&self, now: Instant) -> bool {
        self.update_quietly(|state| {
            state.watch_cache.expire(now);
            state.paged.retain(|(_, until)| now < *until);
            let remembers_bypass = state
                .bypass
                .as_ref()
                .is_some_and(|(until, _)| now < *until + LONGEST_BYPASS);
            state.set.is_some() || remembers_bypass
        })
    }
}
