//! What requests and a view's reflector tell each other. Pure.

use std::time::Duration;

use tokio::time::Instant;

use crate::auth::Caller;
use crate::cache::failure::Failure;
use crate::upstream::{Backoff, Credential, MAX_RETRY_AFTER};

/// How long a view that the store cannot hold is left to the server. Each new try costs a list.
const FIRST_BYPASS: Duration = Duration::from_secs(20);
const LONGEST_BYPASS: Duration = Duration::from_secs(1800);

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
pub enum SyncRequest {
    /// Any state that the server confirms.
    Any,
    /// If it lists, then the latest state.
    Latest,
    /// A list of the latest state, even though it is watching.
    Relist,
}

#[derive(Clone, Debug)]
pub enum SyncResult {
    Listed {
        latest: bool,
    },
    /// What is stored stands.
    NoAnswer(Failure),
    Refused(Failure),
    /// The view can be listed but not watched.
    Unwatchable,
}

/// One try of the reflector's: a list if need be, and a watch if the view is followed.
pub struct Attempt {
    number: u64,
    pub caller: Caller,
    pub request: Option<SyncRequest>,
}

/// A client's place among the attempts.
pub struct Ticket {
    request: SyncRequest,
    /// The first attempt whose result counts for it.
    attempt: u64,
    /// One that was already watching. Its list says nothing about this client's request.
    watching: Option<u64>,
}

pub enum Progress {
    Watching,
    /// With the credential under which the server was asked.
    Ended(Credential, SyncResult),
    /// The attempt ended with no result, as when its watch was closed.
    Lost,
}

pub struct Status {
    phase: Phase,
    /// In whose name the server is asked.
    caller: Caller,
    pending: Option<SyncRequest>,
    attempts: u64,
    /// The last result, with the number and the credential of its attempt.
    last: Option<(u64, Credential, SyncResult)>,
    /// The server refused its last watch.
    unwatchable: bool,
    /// By the server's `Retry-After`.
    quiet_until: Instant,
    bypass: Option<(Instant, Backoff)>,
}

impl Status {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Idle,
            caller: Caller::node(),
            pending: None,
            attempts: 0,
            last: None,
            unwatchable: false,
            quiet_until: now,
            bypass: None,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn is_watching(&self) -> bool {
        self.phase >= Phase::CatchingUp
    }

    /// Whether the server is not being asked, and no client has called for that.
    pub fn is_resting(&self) -> bool {
        self.phase <= Phase::Waiting && self.pending.is_none()
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn set_caller(&mut self, caller: &Caller) {
        self.caller = caller.clone();
    }

    pub fn pending(&self) -> Option<SyncRequest> {
        self.pending
    }

    pub fn last_result(&self) -> Option<&SyncResult> {
        self.last.as_ref().map(|(.., result)| result)
    }

    pub fn request(&mut self, request: Option<SyncRequest>) {
        self.pending = self.pending.max(request);
    }

    /// Calls for an attempt, unless one that will do is under way or the server wants a pause.
    pub fn enqueue(&mut self, request: SyncRequest, caller: &Caller, now: Instant) -> Ticket {
        let rests = self.phase < Phase::Asking;
        let under_way = match request {
            SyncRequest::Any => !rests,
            SyncRequest::Latest => self.is_watching(),
            SyncRequest::Relist => false,
        };
        let joins = under_way || (rests && now < self.quiet_until && self.last.is_some());
        if !joins {
            self.request(Some(request));
            if rests {
                self.set_caller(caller);
            }
        }
        Ticket {
            request,
            attempt: self.attempts + u64::from(!joins),
            watching: self.is_watching().then_some(self.attempts),
        }
    }

    /// `None` while the client must wait. One that `watches` has no use for a list alone, and
    /// `enough` is the phase that it needs.
    pub fn progress(&self, ticket: &Ticket, watches: bool, enough: Phase) -> Option<Progress> {
        let is_list = |result: &SyncResult| matches!(result, SyncResult::Listed { .. });
        let last = self.last.as_ref().filter(|(attempt, _, result)| {
            *attempt >= ticket.attempt && !(is_list(result) && Some(*attempt) == ticket.watching)
        });
        let has_enough = self.phase >= enough
            && (ticket.request != SyncRequest::Relist || self.attempts >= ticket.attempt);
        match last {
            Some((_, credential, result)) if has_enough || !(watches && is_list(result)) => {
                Some(Progress::Ended(credential.clone(), result.clone()))
            }
            None if has_enough => Some(Progress::Watching),
            _ => self.is_resting().then_some(Progress::Lost),
        }
    }

    /// Returns whether a task must be started.
    pub fn wake(&mut self) -> bool {
        let was_idle = self.phase == Phase::Idle;
        self.phase = self.phase.max(Phase::Waiting);
        was_idle
    }

    /// `None` ends the task.
    pub fn begin_attempt(&mut self, followed: bool) -> Option<Attempt> {
        let request = self.pending.take();
        if request.is_none() && !followed {
            self.phase = Phase::Idle;
            return None;
        }
        self.phase = Phase::Asking;
        self.attempts += 1;
        Some(Attempt {
            number: self.attempts,
            caller: self.caller.clone(),
            request,
        })
    }

    pub fn report(&mut self, attempt: &Attempt, result: SyncResult) {
        self.last = Some((attempt.number, attempt.caller.credential.clone(), result));
    }

    pub fn watch_opened(&mut self) {
        self.phase = Phase::CatchingUp;
    }

    pub fn went_live(&mut self) {
        (self.phase, self.unwatchable) = (Phase::Live, false);
        self.pending.take_if(|it| *it != SyncRequest::Relist);
    }

    pub fn end_attempt(&mut self) {
        self.phase = Phase::Waiting;
    }

    pub fn is_unwatchable(&self) -> bool {
        self.unwatchable
    }

    pub fn watch_refused(&mut self) {
        self.unwatchable = true;
    }

    pub fn quiet_until(&self) -> Instant {
        self.quiet_until
    }

    /// Takes in that the server has asked for a pause.
    pub fn keep_quiet(&mut self, wait: Duration, now: Instant) {
        self.quiet_until = self.quiet_until.max(now + wait.min(MAX_RETRY_AFTER));
    }

    /// Until when requests go to the server, since the store could not hold the view.
    pub fn bypassed_until(&self, now: Instant) -> Option<Instant> {
        (self.bypass.as_ref().map(|(until, _)| *until)).filter(|until| now < *until)
    }

    /// Whether the store has failed it, and has not held it since.
    pub fn was_bypassed(&self) -> bool {
        self.bypass.is_some()
    }

    /// Whether that was so lately that the next try should still wait longer.
    pub fn remembers_bypass(&self, now: Instant) -> bool {
        (self.bypass.as_ref()).is_some_and(|(until, _)| now < *until + LONGEST_BYPASS)
    }

    /// Returns whether that is news.
    pub fn begin_bypass(&mut self, now: Instant) -> bool {
        let is_news = self.bypass.is_none();
        let (until, backoff) = self.bypass.get_or_insert((now, Backoff::new(FIRST_BYPASS)));
        if *until <= now {
            *until = now + backoff.pause(LONGEST_BYPASS);
        }
        is_news
    }

    pub fn end_bypass(&mut self) {
        self.bypass = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_counts_only_for_those_who_asked_before_its_watch_opened() {
        let (now, caller) = (Instant::now(), Caller::node());
        let mut status = Status::new(now);
        let progress = |status: &Status, ticket| status.progress(ticket, false, Phase::Live);
        let first = status.enqueue(SyncRequest::Latest, &caller, now);
        assert!(status.wake() && progress(&status, &first).is_none());
        let attempt = status.begin_attempt(true).unwrap();
        status.report(&attempt, SyncResult::Listed { latest: true });
        assert!(matches!(
            progress(&status, &first),
            Some(Progress::Ended(..))
        ));
        assert!(status.progress(&first, true, Phase::Live).is_none());

        status.went_live();
        let late = status.enqueue(SyncRequest::Latest, &caller, now);
        assert!(matches!(progress(&status, &late), Some(Progress::Watching)));
        let relist = status.enqueue(SyncRequest::Relist, &caller, now);
        assert!(progress(&status, &relist).is_none());
        status.end_attempt();
        status.begin_attempt(false).unwrap();
        status.end_attempt();
        assert!(matches!(progress(&status, &relist), Some(Progress::Lost)));
    }
}
