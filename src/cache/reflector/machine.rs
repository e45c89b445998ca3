//! When a reflector lists, checks, watches and rests. Pure.

use std::time::Duration;

use hyper::StatusCode;
use tokio::time::Instant;

use super::backlog::Backlog;
use crate::api::{Version, status};
use crate::cache::failure::Failure;
use crate::cache::key::Role;
use crate::cache::view::{SEEDED, SyncRequest};
use crate::store::StoreError;
use crate::upstream::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(400);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(30);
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

/// How the view stands at an event.
#[derive(Clone, Copy)]
pub struct Facts {
    pub role: Role,
    pub one_object: bool,
    /// What a client wants of this attempt.
    pub request: Option<SyncRequest>,
    pub followed: bool,
    pub live: bool,
    pub version: Option<Version>,
    pub size: u64,
    pub refused: bool,
    pub invalidated: bool,
    /// The furthest version that a watcher has started from.
    pub furthest: Version,
}

pub enum Event {
    Began,
    /// With the version that the server has reached.
    Checked(Version),
    Listed,
    Opened,
    /// The watch was closed, since [`Machine::is_far_behind`].
    Outrun,
    /// The watch has ended without an error.
    Closed,
    Failed(Failure),
}

#[derive(Debug)]
pub enum Action {
    /// Make sure that the server has reached `version`, by what was seen of it after `since`.
    Check {
        version: Version,
        since: Option<Instant>,
    },
    List {
        latest: bool,
    },
    Open {
        version: Version,
        timeout: Duration,
        bookmarks: bool,
    },
    /// Apply the watch's events. It is live once it has `reached`.
    Follow {
        reached: Version,
        deadline: Instant,
    },
    Rest(Duration),
    /// The watch has run its whole time, and the next follows at once.
    Renew,
    /// The same attempt again after a pause, so whoever asked keeps waiting.
    Retry(Duration),
    /// Tell whoever asked, and rest.
    Fail {
        failure: Failure,
        watching: bool,
        pause: Duration,
    },
}

#[derive(Clone, Copy)]
enum State {
    /// Between attempts, or checking or listing in one.
    Syncing,
    Opening {
        timeout: Duration,
        reached: Version,
    },
    Watching {
        began: Instant,
        timeout: Duration,
        from: Option<Version>,
    },
}

/// What must happen before the next watch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    /// Nothing: the last one ran its time.
    Watch,
    /// A check. `since` is when the last watch broke.
    Check {
        since: Option<Instant>,
    },
    List {
        latest: bool,
    },
}

pub struct Machine {
    state: State,
    next: Next,
    backoff: Backoff,
    /// How often in a row the server was found behind the view.
    behind: u32,
    /// Of the last watch, once that has brought a change.
    backlog: Option<Box<Backlog>>,
}

impl Machine {
    pub fn new() -> Self {
        Self {
            state: State::Syncing,
            next: Next::Check { since: None },
            backoff: Backoff::new(FIRST_PAUSE),
            behind: 0,
            backlog: None,
        }
    }

    pub fn step(&mut self, event: Event, view: &Facts, now: Instant) -> Action {
        match (std::mem::replace(&mut self.state, State::Syncing), event) {
            (State::Opening { timeout, reached }, Event::Opened) => {
                self.backlog = None;
                self.state = State::Watching {
                    began: now,
                    timeout,
                    from: view.version,
                };
                let deadline = now + timeout + SETTLED;
                Action::Follow { reached, deadline }
            }
            (
                State::Watching {
                    began,
                    timeout,
                    from,
                },
                event,
            ) => {
                let has_worked = now >= began + SETTLED || view.version > from;
                if has_worked {
                    self.backoff.reset();
                }
                self.next = Next::Check { since: Some(now) };
                match event {
                    Event::Failed(failure) => self.fail(failure, true, view, now),
                    Event::Outrun => {
                        self.next = Next::List { latest: false };
                        Action::Rest(Duration::ZERO)
                    }
                    _ if now + SETTLED >= began + timeout => {
                        self.next = Next::Watch;
                        Action::Renew
                    }
                    _ if has_worked => Action::Rest(Duration::ZERO),
                    _ => Action::Rest(self.backoff.pause(LONGEST_PAUSE)),
                }
            }
            (state, Event::Failed(failure)) => {
                self.fail(failure, matches!(state, State::Opening { .. }), view, now)
            }
            (_, Event::Checked(reached)) => match (self.next, view.version) {
                (Next::Check { since: Some(broke) }, Some(at))
                    if self.is_far_behind(view.size, reached.saturating_sub(at), broke) =>
                {
                    self.list(view)
                }
                _ => self.open(reached, view, now),
            },
            (_, Event::Listed) => {
                self.next = Next::Check { since: None };
                self.open(0, view, now)
            }
            (_, Event::Began | Event::Opened | Event::Outrun | Event::Closed) => {
                self.begin(view, now)
            }
        }
    }

    /// Takes in the pace of a watch's changes.
    pub fn note_changes(&mut self, bytes: usize, versions: u64, now: Instant) {
        (self.backlog.get_or_insert_default()).note(bytes, versions, now);
    }

    /// Whether a list would be much less than the events of so many versions.
    pub fn is_far_behind(&self, view_bytes: u64, behind: Version, at: Instant) -> bool {
        (self.backlog.as_ref()).is_some_and(|it| it.outweighs(view_bytes, behind, at))
    }

    fn begin(&mut self, view: &Facts, now: Instant) -> Action {
        let must_list = view.request == Some(SyncRequest::Relist)
            || !view.followed
            || view.refused
            || view.invalidated;
        let resumable = view.version.filter(|&at| at > SEEDED && !must_list);
        match (resumable, self.next) {
            (Some(version), Next::Check { since }) => Action::Check { version, since },
            (Some(_), Next::Watch) => self.open(0, view, now),
            _ => self.list(view),
        }
    }

    fn list(&self, view: &Facts) -> Action {
        let latest = view.request >= Some(SyncRequest::Latest)
            || self.next == (Next::List { latest: true })
            || view.furthest > view.version.unwrap_or(0)
            || view.invalidated
            || view.version == Some(SEEDED);
        Action::List { latest }
    }

    fn open(&mut self, reached: Version, view: &Facts, now: Instant) -> Action {
        self.behind = 0;
        let version = match view.version {
            _ if !view.followed || view.invalidated => return Action::Rest(Duration::ZERO),
            None => return self.fail(StoreError::Gone.into(), false, view, now),
            Some(0) => {
                let failure = Failure::Garbled("its list has no numeric resourceVersion".into());
                return self.fail(failure, true, view, now);
            }
            Some(version) => version,
        };
        let least = match view.one_object {
            true => ONE_OBJECT_WATCH_TIME,
            false => WATCH_TIME,
        };
        let timeout = least.mul_f64(1.0 + fastrand::f64());
        self.state = State::Opening { timeout, reached };
        Action::Open {
            version,
            timeout,
            // A catalog's bookmarks would cost more than the lists that they save.
            bookmarks: !view.one_object && view.role != Role::Catalog,
        }
    }

    /// A 410, a "resource version too large" and protobuf that cannot be read are retried, not reported.
    fn fail(&mut self, failure: Failure, watching: bool, view: &Facts, now: Instant) -> Action {
        if self.next == Next::Watch {
            self.next = Next::Check { since: Some(now) };
        }
        let is_too_large = failure.is_version_too_large();
        match failure {
            Failure::Protobuf if watching => Action::Rest(Duration::ZERO),
            Failure::Protobuf => Action::Retry(Duration::ZERO),
            _ if watching && failure.code() == Some(StatusCode::GONE) => {
                self.next = Next::List { latest: false };
                let mut pause = self.backoff.pause(LONGEST_PAUSE);
                if !view.role.goes_first() {
                    pause += RELIST_SPREAD.mul_f64(fastrand::f64());
                }
                match view.request.is_some() && !view.live && pause < SETTLED {
                    true => Action::Retry(pause),
                    false => Action::Rest(pause),
                }
            }
            _ if is_too_large && self.behind < BEHIND_CHECKS => {
                self.behind += 1;
                if self.behind == BEHIND_CHECKS {
                    self.next = Next::List { latest: true };
                }
                Action::Retry(FIRST_PAUSE)
            }
            _ => {
                let is_no_answer = matches!(failure, Failure::Link(_))
                    || failure.code().is_some_and(status::is_no_answer);
                if watching && !is_no_answer {
                    // A list will tell whether the view itself has been refused.
                    self.next = Next::List { latest: false };
                }
                let pause = self.backoff.pause(LONGEST_PAUSE);
                Action::Fail {
                    failure,
                    watching,
                    pause,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Event::{Began, Checked, Closed, Listed, Opened};
    use super::*;
    use crate::api::body::Reply;

    /// A followed view that an earlier run stored.
    const STORED: Facts = Facts {
        role: Role::Other,
        one_object: false,
        request: None,
        followed: true,
        live: false,
        version: Some(10),
        size: 1000,
        refused: false,
        invalidated: false,
        furthest: 0,
    };

    fn refused(reply: Reply) -> Event {
        Event::Failed(Failure::Refused(Box::new(reply)))
    }

    fn broken() -> Event {
        Event::Failed(Failure::Link("reset".into()))
    }

    /// Each step is the seconds that pass before it, its event, and how its action begins.
    #[track_caller]
    fn run<const N: usize>(view: Facts, steps: [(u64, Event, &str); N]) {
        fastrand::seed(1);
        let (mut machine, mut now) = (Machine::new(), Instant::now());
        for (at, (seconds, event, expected)) in steps.into_iter().enumerate() {
            now += Duration::from_secs(seconds);
            let action = format!("{:?}", machine.step(event, &view, now));
            assert!(action.starts_with(expected), "step {at}: {action}");
        }
    }

    #[test]
    fn only_a_followed_view_that_the_server_listed_is_resumed() {
        let (any, latest) = ("List { latest: false }", "List { latest: true }");
        type Change = fn(&mut Facts);
        let cases: [(Change, &str); 8] = [
            (|_| {}, "Check { version: 10, since: None }"),
            (|view| view.version = None, any),
            (|view| view.followed = false, any),
            (|view| view.refused = true, any),
            (|view| view.invalidated = true, latest),
            (|view| view.version = Some(SEEDED), latest),
            (|view| view.request = Some(SyncRequest::Relist), latest),
            (|view| (view.version, view.furthest) = (None, 5), latest),
        ];
        for (change, expected) in cases {
            let mut view = STORED;
            change(&mut view);
            run(view, [(0, Began, expected)]);
        }
    }

    #[test]
    fn a_watch_that_ran_its_time_is_renewed_and_one_that_broke_is_checked_first() {
        run(
            STORED,
            [
                (0, Began, "Check"),
                (0, Checked(12), "Open { version: 10"),
                (0, Opened, "Follow { reached: 12"),
                (1800, Closed, "Renew"),
                (0, Began, "Open"),
                (0, Opened, "Follow { reached: 0"),
                (60, Closed, "Rest(0ns)"),
                (0, Began, "Check { version: 10, since: Some"),
                (0, Checked(12), "Open"),
                (0, broken(), "Fail"),
                (1, Began, "Check"),
            ],
        );
    }

    #[test]
    fn a_watch_that_is_gone_or_refused_leads_to_a_list() {
        let waiting = Facts {
            request: Some(SyncRequest::Any),
            ..STORED
        };
        for (view, reply, action) in [
            (STORED, status::expired("old"), "Rest"),
            (waiting, status::expired("old"), "Retry"),
            (waiting, status::forbidden("no"), "Fail"),
        ] {
            run(
                view,
                [
                    (0, Began, "Check"),
                    (0, Checked(12), "Open"),
                    (0, refused(reply), action),
                    (1, Began, "List { latest: false }"),
                    (0, Listed, "Open"),
                ],
            );
        }
    }

    #[test]
    fn a_busy_view_that_is_far_behind_is_listed_whether_that_shows_before_its_watch_or_in_it() {
        for (ending, then) in [
            (broken(), vec![Began, Checked(1000)]),
            (Event::Outrun, vec![Began]),
        ] {
            let (mut machine, now) = (Machine::new(), Instant::now());
            for event in [Began, Checked(10), Opened] {
                machine.step(event, &STORED, now);
            }
            machine.note_changes(300_000, 10, now);
            machine.step(ending, &STORED, now);
            let last = then
                .into_iter()
                .map(|event| machine.step(event, &STORED, now))
                .last();
            assert!(matches!(last, Some(Action::List { latest: false })));
        }
    }

    #[test]
    fn a_server_that_is_behind_twice_is_believed() {
        let behind = || refused(status::version_too_large(10, 5));
        run(
            STORED,
            [
                (0, Began, "Check"),
                (0, behind(), "Retry"),
                (1, Began, "Check"),
                (0, behind(), "Retry"),
                (1, Began, "List { latest: true }"),
            ],
        );
    }

    #[test]
    fn pauses_grow_while_watches_end_at_once_and_not_while_they_bring_events() {
        let (mut machine, mut view, now) = (Machine::new(), STORED, Instant::now());
        let mut pause_after = |events: Version| {
            for event in [Began, Checked(0), Opened] {
                machine.step(event, &view, now);
            }
            view.version = view.version.map(|version| version + events);
            match machine.step(broken(), &view, now) {
                Action::Fail { pause, .. } => pause,
                other => panic!("{other:?}"),
            }
        };
        let pauses = [0; 10].map(&mut pause_after);
        assert!(pauses[0] <= FIRST_PAUSE && pauses[9] >= LONGEST_PAUSE / 2);
        assert!(pause_after(1) <= FIRST_PAUSE);
    }
}
