//! The one task that writes a view. It lists when a client asks, and keeps one watch on the server
//! for as long as the view is followed.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep, sleep_until};

use super::Cache;
use super::backlog::Backlog;
use super::events::Events;
use super::failure::Failure;
use super::key::Role;
use super::relist::relist;
use super::siblings::Siblings;
use super::view::{Ask, Head, IMPORTED, Phase, Report, State, Verdict, View};
use crate::api::body::HUGE_OBJECT_BYTES;
use crate::api::object::node_digest;
use crate::api::watch::{Event, EventType};
use crate::api::{Version, status};
use crate::auth::{Caller, Identity};
use crate::store::{Durability, StoreError, Tier};
use crate::upstream::{Backoff, MAX_RETRY_AFTER};

const FIRST_PAUSE: Duration = Duration::from_millis(400);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After a reconnect the Node and the pods go at once, and Services and EndpointSlices within this
/// time. The rest, which are most of a node's watches, take as long as the outage did, up to
/// [`LONGEST_PAUSE`].
const RESUME_SPREAD: Duration = Duration::from_millis(1000);
/// After a server restart every node must relist, and should not in the same second.
const RELIST_SPREAD: Duration = Duration::from_secs(3);
/// How often the server must be found behind before it is believed, rather than lagging.
const BEHIND_CHECKS: u32 = 2;

/// The least that a watch asks to last; it asks for up to twice that. One-object views are many and
/// get no bookmarks, so renewing them often ends in a list.
const WATCH_TIME: Duration = Duration::from_secs(900);
const ONE_OBJECT_WATCH_TIME: Duration = Duration::from_secs(6 * 3600);
/// A watch that lasts this long has worked, and so has one that brings anything.
const SETTLED: Duration = Duration::from_secs(10);
/// The server does not say when a resumed watch has caught up. It has when it reaches the version
/// of the probe, or pauses for a round trip and at least this long.
const MIN_LULL: Duration = Duration::from_millis(50);

/// Starts the view's task unless it is running.
pub fn start(cache: &Arc<Cache>, view: &Arc<View>, state: &mut State) {
    if state.phase == Phase::Idle {
        state.phase = Phase::Waiting;
        let reflector = Reflector {
            cache: cache.clone(),
            view: view.clone(),
            backoff: Backoff::new(FIRST_PAUSE),
            next: Next::Check { since: None },
            behind: 0,
            backlog: None,
            node_digest: None,
            troubled: false,
        };
        tokio::spawn(reflector.run());
    }
}

/// What must happen before the next watch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    /// Nothing: the last one ran its time.
    Watch,
    /// Making sure that the server is not behind the view, as seen after the last break.
    Check {
        since: Option<Instant>,
    },
    List {
        latest: bool,
    },
}

struct Job {
    attempt: u64,
    caller: Caller,
    ask: Option<Ask>,
}

struct Reflector {
    cache: Arc<Cache>,
    view: Arc<View>,
    backoff: Backoff,
    next: Next,
    behind: u32,
    /// Once a watch has brought a change, and until the next list.
    backlog: Option<Box<Backlog>>,
    node_digest: Option<u32>,
    /// A failure has been logged, and no success since.
    troubled: bool,
}

impl Reflector {
    async fn run(mut self) {
        while let Some(job) = self.view.update(take_job) {
            let pause = self.attempt(&job).await;
            self.view.update(|state| state.phase = Phase::Waiting);
            self.rest(pause).await;
        }
        self.view.no_longer_followed(None);
    }

    /// Waits for the pause and for the link, unless a client asks or nobody cares any more.
    async fn rest(&self, pause: Duration) {
        let view = &self.view;
        // Pinned where they are, since each move would leave a copy in every view's task.
        let due = pin!(async {
            match view.read(|state| state.bypassed_until(Instant::now())) {
                Some(until) => {
                    let lifted = view.until(|state| state.bypass.is_none().then_some(()));
                    let _ = tokio::time::timeout_at(until, lifted).await;
                }
                None => sleep(pause).await,
            }
            sleep_until(view.read(|state| state.quiet_until)).await;
        });
        let credential = view.read(|state| state.caller.credential.clone());
        let mut link = self.cache.upstream.changes();
        let ready = pin!(async {
            // A pause that began on a dead link must not outlast its healing.
            tokio::select! {
                () = due => {}
                _ = link.wait_for(|link| !link.serves(&credential)) => {}
            }
            if !self.cache.upstream.link().serves(&credential) {
                let lost = Instant::now();
                let _ = link.wait_for(|link| link.serves(&credential)).await;
                let spread = match self.cache.is_shared_resource(&view.key.resource) {
                    true => RESUME_SPREAD,
                    false => lost.elapsed().clamp(RESUME_SPREAD, LONGEST_PAUSE),
                };
                if !view.role.goes_first() {
                    sleep(spread.mul_f64(0.1 + 0.9 * fastrand::f64())).await;
                }
            }
        });
        tokio::select! {
            () = ready => {}
            () = view.until(|state| state.ask.map(drop)) => {}
            () = view.until_unfollowed() => {}
        }
    }

    /// Returns how long to pause before the next one.
    async fn attempt(&mut self, job: &Job) -> Duration {
        // Boxed, so that an idle watch does not carry the room that listing takes.
        let mut opened = match Box::pin(self.open(job)).await {
            Ok(Some(opened)) => opened,
            Ok(None) => return Duration::ZERO,
            Err((failure, watching)) => return self.failed(job, failure, watching),
        };
        let (began, timeout) = (Instant::now(), opened.timeout);
        let version = self.view.read(State::version);
        let result = self.follow(&mut opened).await;
        drop(opened);
        let lasted = began.elapsed();
        self.view.update_quietly(|state| {
            if state.phase == Phase::Live {
                state.marks.confirmed = self.cache.auth.floor.last_heard();
            }
        });
        let has_worked = lasted >= SETTLED || self.view.read(State::version) > version;
        if has_worked {
            self.backoff.reset();
        }
        let ran_its_time = result.is_ok() && lasted + SETTLED >= timeout;
        if ran_its_time {
            self.view.update_quietly(|state| state.bypass = None);
        }
        self.next = if ran_its_time {
            Next::Watch
        } else {
            Next::Check {
                since: Some(Instant::now()),
            }
        };
        match result {
            Ok(()) if has_worked => Duration::ZERO,
            Ok(()) => self.backoff.pause(LONGEST_PAUSE),
            Err(failure) => self.failed(job, failure, true),
        }
    }

    /// Lists if need be, and opens the watch if the view is followed. An error says whether it
    /// was the watch's.
    async fn open(&mut self, job: &Job) -> Result<Option<Opened>, (Failure, bool)> {
        let (cache, view) = (self.cache.clone(), self.view.clone());
        let followed =
            || view.key.can_be_followed() && view.read(|state| state.is_followed(Instant::now()));
        let listing = |failure: Failure| (failure, false);
        if !cache.upstream.link().serves(&job.caller.credential) {
            return Err(listing(cache.upstream.obstacle().into()));
        }
        cache.cluster_checked().await;

        let stored = view.read(|state| {
            state
                .version()
                .filter(|&version| version > IMPORTED && state.marks.refusal.is_none())
        });
        let doubted = view.read(|state| state.marks.doubted);
        let must_list = matches!(self.next, Next::List { .. })
            || job.ask == Some(Ask::Relist)
            || doubted
            || self.has_missed_too_much()
            || !followed();
        let mut reached = 0;
        match (stored, self.next) {
            (Some(version), Next::Check { since }) if !must_list => {
                reached = self.check(job, version, since).await.map_err(listing)?;
            }
            (Some(_), _) if !must_list => {}
            _ => {
                let ahead =
                    view.read(|state| Some(state.furthest) > state.version() && state.furthest > 0);
                let latest = job.ask >= Some(Ask::Latest)
                    || self.next == (Next::List { latest: true })
                    || ahead
                    || doubted
                    || view.read(State::version) == Some(IMPORTED);
                relist(&cache, &view, &job.caller, latest)
                    .await
                    .map_err(listing)?;
                self.next = Next::Check { since: None };
                (self.node_digest, self.backlog) = (None, None);
                self.report(job, Verdict::Listed { latest });
            }
        }
        self.behind = 0;
        if !followed() || view.read(|state| state.marks.doubted) {
            return Ok(None);
        }

        let version = view
            .read(State::version)
            .ok_or(listing(StoreError::Gone.into()))?;
        if version == 0 {
            return Err((
                Failure::Garbled("its list has no numeric resourceVersion".into()),
                true,
            ));
        }
        let one_object = view.key.selection.name().is_some();
        let timeout = if one_object {
            ONE_OBJECT_WATCH_TIME
        } else {
            WATCH_TIME
        }
        .mul_f64(1.0 + fastrand::f64());
        // A catalog's bookmarks would cost more than the lists that they save.
        let bookmarks = !one_object && view.role != Role::Catalog;
        let events = Events::open(&cache, &view, &job.caller, version, timeout, bookmarks).await;
        Ok(Some(Opened {
            events: events.map_err(|failure| (failure, true))?,
            timeout,
            reached,
        }))
    }

    fn has_missed_too_much(&self) -> bool {
        let (Some(backlog), Next::Check { since: Some(broke) }) = (&self.backlog, self.next) else {
            return false;
        };
        backlog.outweighs(self.view.read(State::size), broke, Instant::now())
    }

    /// Makes sure that the server has reached the view's version, and that of its furthest watcher.
    /// A watcher can name any version, so if only that is too high, only that watcher pays.
    async fn check(
        &self,
        job: &Job,
        version: Version,
        since: Option<Instant>,
    ) -> Result<Version, Failure> {
        let (cache, view) = (&self.cache, &self.view);
        let furthest = view.read(|state| state.furthest).max(version);
        match cache
            .check_reached(view, &job.caller, furthest, since)
            .await
        {
            Err(failure)
                if furthest > version
                    && failure.reply().is_some_and(status::is_version_too_large) =>
            {
                let reached = cache.probe(view, &job.caller, version).await?;
                view.update(|state| state.end_watchers_beyond(reached));
                Ok(reached)
            }
            checked => checked,
        }
    }

    async fn follow(&mut self, opened: &mut Opened) -> Result<(), Failure> {
        let (events, timeout, reached) = (&mut opened.events, opened.timeout, opened.reached);
        let view = self.view.clone();
        let deadline = Instant::now() + timeout + SETTLED;
        let lull = events.round_trip.max(MIN_LULL);
        view.update(|state| state.phase = Phase::CatchingUp);
        let (mut live, mut at_rest) = (false, false);
        let interrupted =
            |state: &State| (state.shown.is_none() || state.ask == Some(Ask::Relist)).then_some(());
        let mut unwanted = pin!(async {
            tokio::select! {
                () = view.until(interrupted) => {}
                () = view.until_unfollowed() => {}
            }
        });
        let mut timer = pin!(sleep_until(deadline));
        loop {
            if !live && (at_rest || view.read(State::version) >= Some(reached)) {
                live = true;
                self.went_live();
                timer.as_mut().reset(deadline);
            } else if !live {
                timer.as_mut().reset(Instant::now() + lull);
            }
            let batch = tokio::select! {
                biased;
                () = &mut unwanted => return Ok(()),
                batch = events.next() => batch?,
                () = &mut timer => {
                    at_rest = events.is_at_rest();
                    (!live).then(Vec::new)
                }
            };
            let Some(batch) = batch else { return Ok(()) };
            if !batch.is_empty() {
                Box::pin(self.apply(batch)).await?;
                // The watchers get their turn before the watch cache moves on.
                let_others_run().await;
                // There can be hundreds of these, each with a megabyte in its newest event.
                if view.role == Role::Mounted || view.key.identity != Identity::Node {
                    view.update_quietly(|state| {
                        state.watch_cache.give_way();
                        if view.key.identity != Identity::Node {
                            state.watch_cache.shed_huge(state.watchers > 0);
                        }
                    });
                }
            }
        }
    }

    fn went_live(&mut self) {
        let was_followed = self.view.update(|state| {
            (state.phase, state.unwatchable) = (Phase::Live, false);
            state.ask = state.ask.filter(|ask| *ask == Ask::Relist);
            std::mem::replace(&mut state.marks.followed, true)
        });
        if !was_followed {
            self.view.save(Durability::Whenever);
        }
        if std::mem::take(&mut self.troubled) {
            tracing::info!("following {} again", self.view.key);
        }
        if self.view.role == Role::Pods {
            self.cache.store.caught_up();
        }
    }

    async fn apply(&mut self, mut batch: Vec<Event>) -> Result<(), StoreError> {
        let view = &*self.view;
        let mut head = Head::clone(
            &*view
                .read(|state| state.shown.clone())
                .ok_or(StoreError::Gone)?,
        );
        let mut bookmark: Version = 0;
        batch.retain(|event| {
            let news = event.version > head.version;
            head.version = head.version.max(event.version);
            if news && event.kind == EventType::Bookmark {
                bookmark = event.version;
            }
            news && event.row().is_some()
        });
        // kubelet's few are never worth a list, and there may be hundreds of them.
        if !batch.is_empty() && view.role.tier() == Tier::Bulk {
            let (bytes, now) = (batch.iter().map(|it| it.line.len()).sum(), Instant::now());
            let backlog = self.backlog.get_or_insert_with(|| Backlog::new(now).into());
            backlog.note(bytes, now);
        }
        let mut durability = Durability::Whenever;
        for event in &batch {
            head.changed = event.version;
            let digest = (view.role == Role::Node && event.kind == EventType::Modified)
                .then(|| node_digest(&event.object))
                .flatten();
            let heartbeat =
                std::mem::replace(&mut self.node_digest, digest) == digest && digest.is_some();
            if !heartbeat {
                durability = if view.role.tier() == Tier::Boot {
                    Durability::Now
                } else {
                    Durability::Batch
                };
            }
        }
        if batch.iter().any(|event| event.kind != EventType::Deleted) {
            self.cache.room_for(view)?;
        }
        let deleted = batch
            .iter()
            .filter(|event| event.kind == EventType::Deleted);
        let deleted = Vec::from_iter(deleted.map(|event| (&*event.key, event.version)));
        self.cache.objects_left(view, &deleted).await;
        let mut siblings = Siblings::of(&self.cache, view);
        for event in &batch {
            let row = event.row().and_then(|(_, row)| row);
            siblings.note(&event.key, row, event.version).await;
        }
        let mut labels = view.update_quietly(|state| std::mem::take(&mut state.labels));
        let previous = self.cache.replaced_by(view, &batch, &mut labels).await?;
        let batch: Vec<_> = batch.into_iter().map(Arc::new).collect();
        let announce = |state: &mut State| {
            state.labels = labels;
            state
                .watch_cache
                .extend(batch.iter().cloned(), Instant::now());
            for (version, object) in previous {
                state.watch_cache.set_previous(version, object);
            }
            state.watch_cache.bookmark = state.watch_cache.bookmark.max(bookmark);
        };
        view.advance(
            head,
            durability,
            |set, stored| {
                set.write(
                    stored,
                    batch.iter().filter_map(|event| event.row()),
                    durability,
                )
            },
            announce,
        )
        .await?;
        // It still has its turn, so many pods' huge objects do not pile up before the disk.
        let is_huge = |event: &Arc<Event>| event.object.len() >= HUGE_OBJECT_BYTES;
        if view.key.identity != Identity::Node
            && batch.iter().any(is_huge)
            && let Some(set) = view.read(|state| state.set.clone())
        {
            set.commit().await;
        }
        Ok(())
    }

    fn report(&self, job: &Job, verdict: Verdict) {
        let report = Report {
            attempt: job.attempt,
            credential: job.caller.credential.clone(),
            verdict,
        };
        self.view.update(|state| state.report = Some(report));
    }

    /// Returns how long to pause before the next attempt.
    fn failed(&mut self, job: &Job, failure: Failure, watching: bool) -> Duration {
        let view = self.view.clone();
        if self.next == Next::Watch {
            self.next = Next::Check {
                since: Some(Instant::now()),
            };
        }
        // These are steps on the way, so whoever asked keeps waiting.
        let go_on = |pause: Duration| {
            view.update(|state| state.ask = state.ask.max(job.ask));
            pause
        };
        match failure {
            Failure::Protobuf if watching => return Duration::ZERO,
            Failure::Protobuf => return go_on(Duration::ZERO),
            _ => {}
        }
        if failure.code() == Some(StatusCode::GONE) && watching {
            self.next = Next::List { latest: false };
            let spread = if view.role.goes_first() {
                Duration::ZERO
            } else {
                RELIST_SPREAD.mul_f64(fastrand::f64())
            };
            let pause = spread + self.backoff.pause(LONGEST_PAUSE);
            return if job.ask.is_some()
                && view.read(|state| state.phase < Phase::Live)
                && pause < SETTLED
            {
                go_on(pause)
            } else {
                pause
            };
        }
        if failure.reply().is_some_and(status::is_version_too_large) && self.behind < BEHIND_CHECKS
        {
            self.behind += 1;
            if self.behind == BEHIND_CHECKS {
                self.next = Next::List { latest: true };
            }
            return go_on(FIRST_PAUSE);
        }

        // Clients see their own failures, and the link and the store log theirs.
        let unseen =
            matches!(failure, Failure::Refused(_) | Failure::Garbled(_)) && job.ask.is_none();
        // What was imported for a pod is about to be dropped.
        let doomed =
            view.key.identity != Identity::Node && view.read(State::version) == Some(IMPORTED);
        if unseen
            && !doomed
            && view.read(|state| state.shown.is_some())
            && !std::mem::replace(&mut self.troubled, true)
        {
            tracing::warn!("cannot follow {}: {failure}", view.key);
        } else {
            tracing::debug!("cannot follow {}: {failure}", view.key);
        }
        if watching
            && !matches!(failure, Failure::Link(_))
            && !failure.code().is_some_and(status::is_no_answer)
        {
            // A list will tell whether the question itself has been refused.
            self.next = Next::List { latest: false };
        }
        if let Some(wait) = failure
            .reply()
            .and_then(|reply| status::retry_after(reply.headers()))
        {
            view.update_quietly(|state| {
                state.quiet_until = Instant::now() + wait.min(MAX_RETRY_AFTER)
            });
        }
        let verdict = self.cache.judge(&view, &job.caller, failure, watching);
        // A client's own refusal is followed up where it is answered.
        if let Verdict::Refused(failure) = &verdict
            && failure.code() == Some(StatusCode::FORBIDDEN)
            && unseen
        {
            let request = crc32fast::hash(view.key.uri(&[]).as_bytes());
            tokio::spawn(
                self.cache
                    .clone()
                    .was_forbidden(job.caller.clone(), request),
            );
        }
        self.report(job, verdict);
        self.backoff.pause(LONGEST_PAUSE)
    }
}

struct Opened {
    events: Events,
    timeout: Duration,
    /// The version that the server had when it was checked; 0 if there was nothing to catch up on.
    reached: Version,
}

/// Unlike tokio's `yield_now`, this costs no system call.
async fn let_others_run() {
    let mut first = true;
    std::future::poll_fn(|cx| match std::mem::take(&mut first) {
        true => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        false => Poll::Ready(()),
    })
    .await
}

/// Begins an attempt, or ends the task.
fn take_job(state: &mut State) -> Option<Job> {
    let ask = state.ask.take();
    if ask.is_none() && !state.is_followed(Instant::now()) {
        state.phase = Phase::Idle;
        return None;
    }
    state.phase = Phase::Asking;
    state.attempts += 1;
    Some(Job {
        attempt: state.attempts,
        caller: state.caller.clone(),
        ask,
    })
}
