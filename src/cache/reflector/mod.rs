//! The one task that fills a view. It lists when a client asks, and keeps one watch on the server
//! for as long as the view is followed. [`machine`] decides, and this carries out.

mod apply;
mod backlog;
mod machine;

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::failure::Failure;
use super::key::Role;
use super::relist::relist;
use super::upstream_watch::UpstreamWatch;
use super::view::{Attempt, Phase, State, SyncRequest, SyncResult, View};
use super::{Cache, ListWatch, errors, rights};
use crate::api::{Version, status};
use crate::auth::Identity;
use crate::store::{Durability, Tier};
use machine::{Action, Event, Facts, LONGEST_PAUSE, Machine};

/// After a reconnect the Node and the pods go at once, and Services and EndpointSlices within this
/// time. The rest, which are most of a node's watches, take as long as the outage did, up to
/// [`LONGEST_PAUSE`].
const RESUME_SPREAD: Duration = Duration::from_millis(1000);
/// The server does not say when a resumed watch has caught up. It has when it reaches the version
/// of the check, or pauses for a round trip and at least this long.
const MIN_LULL: Duration = Duration::from_millis(50);

/// Starts the view's task unless it is running.
pub fn start(cache: &Arc<Cache>, view: &Arc<View>) {
    if view.update_quietly(|state| state.status.wake()) {
        let reflector = Reflector {
            cache: cache.clone(),
            view: view.clone(),
            machine: Machine::new(),
            last_node: None,
            has_warned: false,
        };
        tokio::spawn(reflector.run());
    }
}

struct Reflector {
    cache: Arc<Cache>,
    view: Arc<View>,
    machine: Machine,
    last_node: Option<u32>,
    /// A failure has been logged, and no success since.
    has_warned: bool,
}

impl Reflector {
    async fn run(mut self) {
        let begin = |State { status, demand, .. }: &mut State| {
            status.begin_attempt(demand.is_followed(Instant::now()))
        };
        while let Some(attempt) = self.view.update(begin) {
            let pause = self.attempt(&attempt).await;
            self.view.update(|state| state.status.end_attempt());
            self.rest(pause).await;
        }
        self.view.no_longer_followed(None);
    }

    /// Returns how long to pause before the next one. The steps are boxed, so that an idle watch
    /// does not carry the room that they take.
    async fn attempt(&mut self, attempt: &Attempt) -> Duration {
        let (upstream, caller) = (&self.cache.upstream, &attempt.caller);
        let mut event = Event::Began;
        match upstream.link().serves(&caller.credential) {
            true => Box::pin(self.cache.cluster.checked()).await,
            false => event = Event::Failed(upstream.unavailable_reason().into()),
        }
        let mut watch = None;
        loop {
            let action = (self.machine).step(event, &self.facts(attempt), Instant::now());
            let view = &self.view;
            let target = ListWatch::new(&self.cache, view, caller);
            let done = match action {
                Action::Check { version, since } => Box::pin(check(target, version, since))
                    .await
                    .map(Event::Checked),
                Action::List { latest } => {
                    let listed = Box::pin(relist(target, latest)).await;
                    listed.map(|()| {
                        self.last_node = None;
                        let result = SyncResult::Listed { latest };
                        view.update(|state| state.status.report(attempt, result));
                        Event::Listed
                    })
                }
                Action::Open {
                    version,
                    timeout,
                    bookmarks,
                } => {
                    let opening = UpstreamWatch::open(target, version, timeout, bookmarks);
                    Box::pin(opening).await.map(|opened| {
                        watch = Some(Box::new(opened));
                        Event::Opened
                    })
                }
                Action::Follow { reached, deadline } => match watch.take() {
                    Some(events) => self.follow(events, reached, deadline).await,
                    None => Ok(Event::Closed),
                },
                Action::Rest(pause) => return pause,
                Action::Renew => {
                    view.update_quietly(|state| state.status.end_bypass());
                    return Duration::ZERO;
                }
                Action::Retry(pause) => {
                    view.update(|state| state.status.request(attempt.request));
                    return pause;
                }
                Action::Fail {
                    failure,
                    watching,
                    pause,
                } => {
                    self.report(attempt, failure, watching);
                    return pause;
                }
            };
            event = done.unwrap_or_else(Event::Failed);
        }
    }

    fn facts(&self, attempt: &Attempt) -> Facts {
        let view = &self.view;
        view.read(|state| Facts {
            role: view.role,
            one_object: view.key.selection.name().is_some(),
            request: attempt.request,
            followed: view.key.can_be_followed() && state.demand.is_followed(Instant::now()),
            live: state.status.phase() == Phase::Live,
            version: state.contents.version(),
            size: state.contents.size(),
            refused: state.metadata.refusal.is_some(),
            invalidated: state.metadata.invalidated,
            furthest: state.demand.furthest(),
        })
    }

    /// Waits for the pause and for the link, unless a client asks or nobody cares any more.
    async fn rest(&self, pause: Duration) {
        let view = &self.view;
        // Pinned where they are, since each move would leave a copy in every view's task.
        let due = pin!(async {
            let bypassed = |state: &State| state.status.bypassed_until(Instant::now());
            match view.read(bypassed) {
                Some(until) => {
                    let lifted = view.until(|state| bypassed(state).is_none().then_some(()));
                    let _ = timeout_at(until, lifted).await;
                }
                None => sleep(pause).await,
            }
            sleep_until(view.read(|state| state.status.quiet_until())).await;
        });
        let credential = view.read(|state| state.status.caller().credential.clone());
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
                let spread = match view.of_shared_resource {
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
            () = view.until(|state| state.status.pending().map(drop)) => {}
            () = view.until_unfollowed() => {}
        }
    }

    async fn follow(
        &mut self,
        mut events: Box<UpstreamWatch>,
        reached: Version,
        deadline: Instant,
    ) -> Result<Event, Failure> {
        self.view.update(|state| state.status.watch_opened());
        let ended = self.take_events(&mut events, reached, deadline).await;
        if self.view.phase() == Phase::Live {
            let heard = self.cache.auth.floor.last_heard();
            self.view
                .update_quietly(|state| state.metadata.confirmed = heard);
        }
        ended
    }

    async fn take_events(
        &mut self,
        events: &mut UpstreamWatch,
        reached: Version,
        deadline: Instant,
    ) -> Result<Event, Failure> {
        let (view, lull) = (self.view.clone(), events.round_trip.max(MIN_LULL));
        let (mut live, mut at_rest) = (false, false);
        let must_list = |state: &State| {
            state.contents.is_absent() || state.status.pending() == Some(SyncRequest::Relist)
        };
        let mut unwanted = pin!(async {
            tokio::select! {
                () = view.until(|state| must_list(state).then_some(())) => {}
                () = view.until_unfollowed() => {}
            }
        });
        let mut timer = pin!(sleep_until(deadline));
        loop {
            if !live && (at_rest || view.version() >= Some(reached)) {
                live = true;
                self.went_live();
                timer.as_mut().reset(deadline);
            } else if !live {
                timer.as_mut().reset(Instant::now() + lull);
            }
            let batch = tokio::select! {
                biased;
                () = &mut unwanted => return Ok(Event::Closed),
                batch = events.next() => batch?,
                () = &mut timer => {
                    at_rest = events.is_at_rest();
                    (!live).then(Vec::new)
                }
            };
            let Some(batch) = batch else {
                return Ok(Event::Closed);
            };
            if batch.is_empty() {
                continue;
            }
            let before = view.version().unwrap_or(0);
            let applying = apply::apply(&self.cache, &view, batch, &mut self.last_node);
            let bytes = Box::pin(applying).await?;
            // kubelet's few are never worth a list, and there may be hundreds of them.
            if bytes > 0 && view.role.tier() == Tier::Bulk {
                let (at, now) = (view.version().unwrap_or(0), Instant::now());
                self.machine
                    .note_changes(bytes, at.saturating_sub(before), now);
                if self
                    .machine
                    .is_far_behind(view.size(), reached.saturating_sub(at), now)
                {
                    return Ok(Event::Outrun);
                }
            }
            // The watchers get their turn before the watch cache moves on.
            let_others_run().await;
            // There can be hundreds of these, each with a megabyte in its newest event.
            let is_pods = view.key.identity != Identity::Node;
            if is_pods || view.role == Role::Mounted {
                view.update_quietly(|state| {
                    state.watch_cache.give_way();
                    if is_pods {
                        state.watch_cache.shed_huge(state.demand.is_watched());
                    }
                });
            }
        }
    }

    fn went_live(&mut self) {
        let was_followed = self.view.update(|state| {
            state.status.went_live();
            std::mem::replace(&mut state.metadata.followed, true)
        });
        if !was_followed {
            self.view.save(Durability::Whenever);
        }
        if std::mem::take(&mut self.has_warned) {
            tracing::info!("following {} again", self.view.key);
        }
        if self.view.role == Role::Pods {
            self.cache.store.caught_up();
        }
    }

    fn report(&mut self, attempt: &Attempt, failure: Failure, watching: bool) {
        let view = &self.view;
        // Clients see their own failures, and the link and the store log theirs.
        let unseen = matches!(failure, Failure::Refused(_) | Failure::Garbled(_))
            && attempt.request.is_none();
        // What was seeded for a pod is about to be dropped.
        let doomed = view.key.identity != Identity::Node && view.is_seeded();
        if unseen && !doomed && !view.is_absent() && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("cannot follow {}: {failure}", view.key);
        } else {
            tracing::debug!("cannot follow {}: {failure}", view.key);
        }
        if let Some(reply) = failure.reply()
            && let Some(wait) = status::retry_after(reply.headers())
        {
            view.update_quietly(|state| state.status.keep_quiet(wait, Instant::now()));
        }
        let (cache, caller) = (&self.cache, &attempt.caller);
        let result = errors::handle(ListWatch::new(cache, view, caller), failure, watching);
        // A client's own refusal is followed up where it is answered.
        if let SyncResult::Refused(failure) = &result
            && failure.code() == Some(StatusCode::FORBIDDEN)
            && unseen
        {
            let request = crc32fast::hash(view.key.uri(&[]).as_bytes());
            tokio::spawn(rights::was_forbidden(
                cache.clone(),
                caller.clone(),
                request,
            ));
        }
        view.update(|state| state.status.report(attempt, result));
    }
}

/// Makes sure that the server has reached the view's version, and that of its furthest watcher.
/// A watcher can name any version, so if only that is too high, only that watcher pays.
async fn check(
    target: ListWatch<'_>,
    version: Version,
    since: Option<Instant>,
) -> Result<Version, Failure> {
    let ListWatch { cache, view, .. } = target;
    let furthest = view.read(|state| state.demand.furthest()).max(version);
    match cache.client.check_reached(target, furthest, since).await {
        Err(failure) if furthest > version && failure.is_version_too_large() => {
            let reached = cache.client.probe(target, version).await?;
            view.update(|state| state.demand.expire_watchers_beyond(reached));
            Ok(reached)
        }
        checked => checked,
    }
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
