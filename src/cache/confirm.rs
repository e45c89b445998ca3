//! Has the server confirm a view before a client is served from it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::catch_up::Part;
use super::entry::CacheEntry;
use super::failure::Failure;
use super::view::{Ask, Content, Phase, State, Verdict, View};
use super::{Cache, reflector};
use crate::auth::Caller;
use crate::store::Durability;
use crate::upstream::{ANSWER_TIMEOUT, Credential, UpstreamError};

/// How long a client waits on a server that sends nothing, if the cache can answer instead.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);
/// And on one that sends slowly, unless it has asked for the latest state.
const LONGEST_WAIT: Duration = Duration::from_secs(55);

/// What a request needs of a view.
#[derive(Clone, Copy)]
pub struct Want<'a> {
    /// A state, rather than only the events from now on.
    pub state: bool,
    pub latest: bool,
    pub watch: bool,
    /// The client is shown only this part of a shared view.
    pub part: Option<Part<'a>>,
}

pub enum Confirmation {
    /// With the state to serve, if that is not simply the view's current one.
    Confirmed(Option<Content>),
    NoAnswer(Failure),
    Refused(Failure),
    /// Only the server can answer this request.
    Forward,
}

/// How far the reflector has got for one request.
enum Progress {
    Watching,
    Ended(Credential, Verdict),
}

impl Cache {
    pub(super) async fn confirm(
        self: &Arc<Self>,
        view: &Arc<View>,
        caller: &Caller,
        want: Want<'_>,
    ) -> Confirmation {
        let (began, asked) = (Instant::now(), self.next_use());
        let _waiter = view.waiter();
        // Boxed, since hundreds of watches may be waiting here.
        let confirmation = Box::pin(async {
            tokio::select! {
                biased;
                confirmation = self.confirm_slowly(view, caller, want) => confirmation,
                cause = self.until_hopeless(view, caller, want, began) => Confirmation::NoAnswer(cause.into()),
            }
        });
        let confirmation = confirmation.await;
        if want.latest && want.part.is_none() && matches!(confirmation, Confirmation::Confirmed(_))
        {
            let entry = CacheEntry::View(view.clone());
            self.mark(&entry, Durability::Batch, |marks| marks.caught_up(asked));
        }
        confirmation
    }

    /// Returns when the link is lost, or a stored answer is better than more waiting.
    async fn until_hopeless(
        &self,
        view: &View,
        caller: &Caller,
        want: Want<'_>,
        began: Instant,
    ) -> UpstreamError {
        let progressed = || began.max(self.pacing.last_progress());
        let too_slow = async {
            view.until(|state| state.shown.as_ref().map(drop)).await;
            match want.latest {
                true => self.upstream.overdue(ANSWER_TIMEOUT, progressed).await,
                false => {
                    let silent = self.upstream.overdue(CONFIRM_TIMEOUT, progressed);
                    let _ = timeout_at(began + LONGEST_WAIT, silent).await;
                }
            }
        };
        let mut link = self.upstream.changes();
        tokio::select! {
            () = too_slow => UpstreamError::Timeout,
            _ = link.wait_for(|link| !link.serves(&caller.credential)) => self.upstream.obstacle(),
        }
    }

    async fn confirm_slowly(
        self: &Arc<Self>,
        view: &Arc<View>,
        caller: &Caller,
        want: Want<'_>,
    ) -> Confirmation {
        let ask = if want.latest {
            Ask::Latest
        } else {
            Ask::Confirm
        };
        let was_watching = view.read(|state| state.phase >= Phase::CatchingUp);
        let (own, fresh) = match self.progress(view, caller, want, ask).await {
            Progress::Watching => (
                !was_watching && view.read(|state| state.caller == *caller),
                false,
            ),
            Progress::Ended(credential, Verdict::Listed { latest }) => {
                (credential == caller.credential, latest)
            }
            // Another token's 401 says nothing about this one.
            Progress::Ended(credential, Verdict::Refused(_)) if credential != caller.credential => {
                return Confirmation::Forward;
            }
            Progress::Ended(_, verdict) => return verdict.into(),
        };

        let (mut caught_up, mut watching) = (None, false);
        let checked = if want.latest && !(fresh && own) {
            self.catch_up(view, caller, want.part)
                .await
                .map(|content| caught_up = Some(content))
        } else if !own && caller.credential != Credential::Node {
            // The server checks the token and its rights at every request, and so must we.
            watching = want.watch;
            match watching {
                true => self.probe_watch(view, caller).await,
                false => self.probe(view, caller, 0).await.map(drop),
            }
        } else {
            Ok(())
        };
        if let Err(failure) = checked {
            return self.unconfirmed(view, caller, failure, watching);
        }
        view.update_quietly(|state| state.caller = caller.clone());
        match caught_up {
            None => Confirmation::Confirmed(None),
            Some(Some(content)) => Confirmation::Confirmed(Some(content)),
            Some(None) => match self.progress(view, caller, want, Ask::Relist).await {
                Progress::Watching => Confirmation::Confirmed(None),
                Progress::Ended(_, verdict) => verdict.into(),
            },
        }
    }

    /// Has the server confirm only that the caller may still read the view.
    pub(super) async fn confirm_right(&self, view: &Arc<View>, caller: &Caller) -> Confirmation {
        if caller.credential == Credential::Node && view.read(|state| state.marks.refusal.is_none())
        {
            return Confirmation::Confirmed(None);
        }
        match timeout(CONFIRM_TIMEOUT, self.probe(view, caller, 0)).await {
            Ok(Ok(_)) => Confirmation::Confirmed(None),
            Ok(Err(failure)) => self.unconfirmed(view, caller, failure, false),
            Err(_) => Confirmation::NoAnswer(UpstreamError::Timeout.into()),
        }
    }

    fn unconfirmed(
        &self,
        view: &Arc<View>,
        caller: &Caller,
        failure: Failure,
        watching: bool,
    ) -> Confirmation {
        // One dead token must not end the watches of the identity's others.
        if failure.code() == Some(hyper::StatusCode::UNAUTHORIZED) && !caller.supplied_by_agent {
            return Confirmation::Refused(failure);
        }
        self.judge(view, caller, failure, watching).into()
    }

    /// Asks the reflector, unless it is already doing what is wanted, and waits for the result.
    async fn progress(
        self: &Arc<Self>,
        view: &Arc<View>,
        caller: &Caller,
        want: Want<'_>,
        ask: Ask,
    ) -> Progress {
        let enough = if want.state {
            Phase::Live
        } else {
            Phase::CatchingUp
        };
        loop {
            // The list before a watch that is already open says nothing about this request.
            let stale =
                view.read(|state| (state.phase >= Phase::CatchingUp).then_some(state.attempts));
            let attempt = view.update(|state| {
                let under_way = match ask {
                    Ask::Confirm => state.phase >= Phase::Asking,
                    Ask::Latest => state.phase >= Phase::CatchingUp,
                    Ask::Relist => false,
                };
                let told_to_wait = state.phase < Phase::Asking
                    && Instant::now() < state.quiet_until
                    && state.report.is_some();
                if under_way || told_to_wait {
                    // The watchers need a reflector all the same.
                    reflector::start(self, view, state);
                    return state.attempts;
                }
                state.ask = state.ask.max(Some(ask));
                if state.phase < Phase::Asking {
                    state.caller = caller.clone();
                }
                reflector::start(self, view, state);
                state.attempts + 1
            });
            let progress = |state: &State| {
                let report = state
                    .report
                    .as_ref()
                    .filter(|report| report.attempt >= attempt)
                    .filter(|report| {
                        Some(report.attempt) != stale
                            || !matches!(report.verdict, Verdict::Listed { .. })
                    });
                match report {
                    Some(report)
                        if !(want.watch && matches!(report.verdict, Verdict::Listed { .. })) =>
                    {
                        Some(Some(Progress::Ended(
                            report.credential.clone(),
                            report.verdict.clone(),
                        )))
                    }
                    _ if state.phase >= enough
                        && (ask != Ask::Relist || state.attempts >= attempt) =>
                    {
                        Some(Some(match report {
                            Some(report) => {
                                Progress::Ended(report.credential.clone(), report.verdict.clone())
                            }
                            None => Progress::Watching,
                        }))
                    }
                    // The attempt ended without a word, as when its watch was closed.
                    _ => (state.phase <= Phase::Waiting && state.ask.is_none()).then_some(None),
                }
            };
            if let Some(progress) = view.until(progress).await {
                return progress;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}

impl From<Verdict> for Confirmation {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Listed { .. } => Self::Confirmed(None),
            Verdict::NoAnswer(failure) => Self::NoAnswer(failure),
            Verdict::Refused(failure) => Self::Refused(failure),
            Verdict::Unwatchable => Self::Forward,
        }
    }
}
