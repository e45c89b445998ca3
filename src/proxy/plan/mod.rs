//! The planner: whether a request is forwarded, served from the cache, made to wait, or refused. Pure.
//!
//! [`plan`] is called when a request arrives, and again with the outcome of each step, until it
//! names one that ends the request. The tables in `tests.rs` are the specification.

#[cfg(test)]
mod tests;

use hyper::StatusCode;

use super::collection;
use crate::api::body::Reply;
use crate::api::request::{Get, List, RequestInfo, Start, Subject, VersionMatch, Watch};
use crate::api::{Version, status};
use crate::auth::Verb;
use crate::cache::{
    self, Failure, SEEDED, Source, Unavailable, Unconfirmed, ViewFacts, Want, is_replicated, write,
};
use crate::store::StoreError;
use crate::upstream::StartupTimeout;

/// Clients poll large collections with a tiny limit, just to see that they are there.
const PEEK_LIMIT: u64 = 10;

pub const NEVER_STORED: &str = "Leases are never stored";
const TOO_LONG: &str = "its path, query and Accept header are over 8 KiB";
const TOO_MANY: &str = "its identity has too many lists and watches in use";
const NO_ROOM: &str = "the store has no room for it";

pub struct Situation<'a> {
    pub request: &'a RequestInfo,
    /// It is a pod's, and too long to be kept as the key of what is stored.
    pub too_long: bool,
    pub token: Token,
    pub link: Link,
    /// [`ViewFacts::ABSENT`] until a view has been opened.
    pub view: ViewFacts,
}

/// Whose continue token a list has.
#[derive(Clone, Copy, PartialEq)]
pub enum Token {
    None,
    Servers,
    Ours { shared: bool },
}

/// Whose requests the API server takes now.
#[derive(Clone, Copy)]
pub struct Link {
    pub caller: bool,
    pub node: bool,
}

/// Why the server's answer is not to be had.
#[derive(Debug)]
pub enum Cause {
    Offline(Failure),
    /// It may still come.
    Overdue,
    Failed(Failure),
}

/// What the last step came to.
#[derive(Debug)]
pub enum Outcome {
    Arrived,
    Opened,
    NoView(Source),
    Authorized(bool),
    /// The link's state is known, or has been waited for so long. With what says that it is down.
    Waited(StartupTimeout, Failure),
    /// A state is in hand: its version, and that of its last change.
    Loaded {
        version: Version,
        changed: Version,
    },
    Unconfirmed(Unconfirmed),
    Overdue,
    Unavailable(Unavailable, Cause),
    /// Whether the server has reached a watch's version.
    Checked(Version, bool),
    /// The state in hand could not be read.
    Unreadable,
}

#[derive(Debug)]
pub enum Step {
    Open(Source),
    /// Use the caller's own view, and have others do the same for a while.
    PauseSharing,
    /// Answer from a [wider](Source::Wider) view, and if there is none, with this.
    Widen(Box<Reply>),
    /// Ask whether the caller may read its part of the shared view.
    Authorize(Verb),
    /// Wait until it is known whether the link is up, as it is not just after a start.
    AwaitLink(StartupTimeout),
    /// Have the server confirm the view. With `follow`, its watch stays open meanwhile.
    Confirm {
        want: Want,
        follow: bool,
    },
    /// Send a get. Unless `patient`, stop waiting when its reply is overdue.
    Fetch {
        patient: bool,
    },
    /// Look for what is stored. Without `state`, none of its objects will be sent.
    LoadStored {
        cause: Cause,
        state: bool,
    },
    CheckVersion(Version),
    /// Send the state in hand, if so asked as that `at` an earlier version.
    ServeList {
        at: Option<Version>,
    },
    ServeWatch {
        cursor: Version,
    },
    End(End),
}

/// The ways in which a request leaves the cache.
#[derive(Debug)]
pub enum End {
    Forward,
    /// And keep the view followed for as long as the server's watch lasts.
    ForwardAndFollow,
    /// Only the server can answer, so offline nobody can; and why.
    Uncovered(&'static str),
    /// Forward it, and bring what its caller has stored up to date.
    Write,
    Refuse(Box<Reply>),
}

impl Situation<'_> {
    /// Whether the server can be asked about the view. A shared one is asked about as the node.
    pub fn is_online(&self) -> bool {
        match self.view.source {
            Source::Shared => self.link.node,
            Source::Own | Source::Wider => self.link.caller,
        }
    }
}

pub fn plan(now: &Situation, last: Outcome) -> Step {
    let end = match now.request {
        _ if now.too_long => End::Uncovered(TOO_LONG),
        RequestInfo::Get(Get {
            subject: Subject::Object(target),
            ..
        }) if !is_replicated(&target.resource) => End::Uncovered(NEVER_STORED),
        request if collection(request).is_some_and(|asked| !is_replicated(&asked.resource)) => {
            End::Uncovered(NEVER_STORED)
        }
        RequestInfo::List(_) if now.token == Token::Servers => End::Forward,
        RequestInfo::Get(_) => return get(now, last),
        RequestInfo::List(list) => return fall_back(now, self::list(now, list, last)),
        RequestInfo::Watch(watch) => return fall_back(now, self::watch(now, watch, last)),
        RequestInfo::Write(write) if write::may_be_changed_by(write) => End::Write,
        RequestInfo::Invented => {
            return refuse(status::expired(
                "that resourceVersion is of an object as this node shows it; list again without one",
            ));
        }
        RequestInfo::Uncovered(reason) => End::Uncovered(reason),
        RequestInfo::Write(_) | RequestInfo::Upgrade | RequestInfo::Other => End::Forward,
    };
    Step::End(end)
}

/// A get goes to the server. What is stored stands in when that gives no answer.
fn get(now: &Situation, last: Outcome) -> Step {
    let load = |cause: Cause| Step::LoadStored { cause, state: true };
    match last {
        Outcome::Waited(..) if now.is_online() => Step::Fetch { patient: false },
        Outcome::Waited(StartupTimeout::Full, failure) => refuse(unanswered(&failure)),
        Outcome::Waited(_, failure) => load(Cause::Offline(failure)),
        Outcome::Overdue => load(Cause::Overdue),
        Outcome::Unconfirmed(Unconfirmed::NoAnswer(failure)) => load(Cause::Failed(failure)),
        Outcome::Unavailable(_, Cause::Offline(_)) => Step::AwaitLink(StartupTimeout::Full),
        Outcome::Unavailable(_, Cause::Overdue) => Step::Fetch { patient: true },
        Outcome::Unavailable(_, Cause::Failed(failure)) => refuse(unanswered(&failure)),
        _ => Step::AwaitLink(StartupTimeout::Brief),
    }
}

fn list(now: &Situation, list: &List, last: Outcome) -> Step {
    let (view, asked) = (&now.view, list.version_match);
    // kubelet may see only what is on flash. Anyone else can be left to the server.
    let may_forward = now.is_online() && !view.for_boot;
    let is_peek = list.limit.is_some_and(|it| it <= PEEK_LIMIT) && view.is_large_and_recent;
    let is_exact = matches!(asked, VersionMatch::Exactly(_)) && view.version.is_some();
    let continues = now.token != Token::None;
    match last {
        Outcome::Arrived if now.token == (Token::Ours { shared: false }) => Step::Open(Source::Own),
        Outcome::NoView(Source::Own)
        | Outcome::Unconfirmed(Unconfirmed::Unknown)
        | Outcome::Unavailable(Unavailable::PageGone, _)
            if continues =>
        {
            refuse(status::expired(
                "the list that this continue token belongs to has changed; start it again without the token",
            ))
        }
        Outcome::Unconfirmed(Unconfirmed::Refused(failure)) if continues => match failure {
            Failure::Refused(reply) => Step::End(End::Refuse(reply)),
            failure => Step::LoadStored {
                cause: Cause::Failed(failure),
                state: true,
            },
        },
        Outcome::Loaded { .. } if continues => Step::ServeList { at: None },
        Outcome::Waited(..) if may_forward && !continues && (is_peek || is_exact) => {
            Step::End(End::Forward)
        }
        Outcome::Loaded { version, changed } => match check_version(asked, version, changed) {
            Err(reply) if may_forward && reply.status() == StatusCode::GONE => {
                Step::End(End::Forward)
            }
            Err(reply) => Step::End(End::Refuse(reply)),
            Ok(at) => Step::ServeList { at },
        },
        // Its client is about to watch, and a followed view resumes where another would be listed.
        last => {
            let any = VersionMatch::NotOlderThan(0);
            let asked = Read {
                verb: Verb::List,
                state: Some(if continues { any } else { asked }),
                follow: asked != VersionMatch::Latest && view.can_resume && !continues,
                is_narrow: !list.collection.selection.namespace.is_empty(),
            };
            read(now, last, asked)
        }
    }
}

fn watch(now: &Situation, watch: &Watch, last: Outcome) -> Step {
    let (view, online) = (&now.view, now.is_online());
    let (state, after) = match watch.start {
        Start::After(version) => (None, Some(version)),
        // Not quite the latest state, but informers start so, and could otherwise share nothing.
        Start::State {
            version_match: VersionMatch::Latest,
            end_marked: true,
        } if !view.is_table && (view.is_wanted || view.can_resume) => {
            (Some(VersionMatch::NotOlderThan(0)), None)
        }
        Start::State { version_match, .. } | Start::Now(version_match) => {
            (Some(version_match), None)
        }
    };
    match last {
        // The server answers a Table's watch. A list beforehand is for an outage to come.
        Outcome::Waited(..)
            if online && view.is_table && after.is_some() && view.version.is_some() =>
        {
            Step::End(End::Forward)
        }
        Outcome::Loaded { .. } | Outcome::Unconfirmed(_) if online && view.is_table => {
            Step::End(End::Forward)
        }
        Outcome::Loaded { version, changed } => {
            let cursor = after.unwrap_or(version);
            match state.map(|asked| check_version(asked, version, changed)) {
                Some(Err(reply)) => Step::End(End::Refuse(reply)),
                _ if version == 0 => {
                    Step::End(End::Uncovered("its resource has no numeric versions"))
                }
                // A wider view's events do not say what has entered or left the selection.
                _ if view.source == Source::Wider && cursor < changed => {
                    refuse(status::version_too_old(cursor, changed))
                }
                // The server may still have what came before the view. kubelet must relist instead,
                // since what it is shown has to be on flash; and so must whoever was shown a seed.
                _ if online && cursor < view.origin && cursor != SEEDED && !view.for_boot => {
                    Step::End(End::ForwardAndFollow)
                }
                // The server takes a watch from a version that it has not reached, and skips events.
                _ if online && cursor > version => Step::CheckVersion(cursor),
                Some(Ok(Some(at))) => Step::ServeWatch { cursor: at },
                _ => Step::ServeWatch { cursor },
            }
        }
        Outcome::Checked(cursor, true) => Step::ServeWatch { cursor },
        Outcome::Checked(cursor, false) => refuse(status::expired(&format!(
            "resource version {cursor} is from a history that the API server no longer has"
        ))),
        last => {
            let asked = Read {
                verb: Verb::Watch,
                state,
                follow: !view.is_table,
                is_narrow: false,
            };
            read(now, last, asked)
        }
    }
}

/// What lists and watches have in common.
struct Read {
    verb: Verb,
    /// `None` if the client wants only events.
    state: Option<VersionMatch>,
    follow: bool,
    /// It is of one namespace, which is not worth fetching the whole cluster's.
    is_narrow: bool,
}

fn read(now: &Situation, last: Outcome, asked: Read) -> Step {
    let (view, state) = (&now.view, asked.state.is_some());
    let watches = asked.verb == Verb::Watch;
    let wants_latest = asked.state == Some(VersionMatch::Latest);
    match last {
        Outcome::Arrived => Step::Open(Source::Shared),
        Outcome::Opened if view.source == Source::Shared => {
            let suits = match now.link.caller {
                true => {
                    now.link.node && !view.sharing_paused && (view.is_followed || !asked.is_narrow)
                }
                false => !view.own_view_prevails,
            };
            match suits && !view.outdated_for_client {
                true => Step::Authorize(asked.verb),
                false => Step::Open(Source::Own),
            }
        }
        Outcome::NoView(Source::Shared) | Outcome::Authorized(false) => Step::Open(Source::Own),
        Outcome::NoView(Source::Own) if !now.link.caller => {
            Step::Widen(Box::new(status::unavailable(TOO_MANY)))
        }
        Outcome::NoView(_) => Step::End(End::Uncovered(TOO_MANY)),
        Outcome::Opened | Outcome::Authorized(true) => Step::AwaitLink(match view.is_stored {
            false => StartupTimeout::Full,
            true if wants_latest && !watches => StartupTimeout::Brief,
            true => StartupTimeout::Boot,
        }),
        Outcome::Waited(..) if view.source == Source::Wider && view.is_table && watches => refuse(
            status::unavailable("a watch of a Table cannot be narrowed without the API server"),
        ),
        Outcome::Waited(_, failure) if !now.is_online() || view.source == Source::Wider => {
            Step::LoadStored {
                cause: Cause::Offline(failure),
                state,
            }
        }
        Outcome::Waited(..) => {
            let oldest = asked.state.map_or(0, VersionMatch::oldest);
            let latest =
                wants_latest || oldest > view.version.unwrap_or(0) || (state && view.is_outdated);
            let want = Want {
                state,
                latest,
                watch: watches && !view.is_table,
            };
            Step::Confirm {
                want,
                follow: asked.follow,
            }
        }
        Outcome::Unconfirmed(Unconfirmed::NoAnswer(failure)) => Step::LoadStored {
            cause: Cause::Failed(failure),
            state,
        },
        Outcome::Unconfirmed(Unconfirmed::Refused(failure)) => {
            Step::End(refused(view, failure, watches))
        }
        Outcome::Unavailable(why, Cause::Offline(failure) | Cause::Failed(failure)) => {
            let may_widen = view.source == Source::Own && !now.is_online();
            let reply = match why {
                Unavailable::Refused(reply) => return Step::End(End::Refuse(reply)),
                Unavailable::OtherCluster => return refuse(cache::in_doubt()),
                Unavailable::Withheld(reason) => {
                    status::unavailable(&format!("{failure}, and {reason}"))
                }
                Unavailable::Absent | Unavailable::PageGone => unanswered(&failure),
            };
            match may_widen {
                true => Step::Widen(Box::new(reply)),
                false => refuse(reply),
            }
        }
        _ => Step::End(End::Forward),
    }
}

/// The reflector asked in its own words. Where the server would word its refusal differently for the
/// client's, it is asked again; but not for what kubelet may see only from flash.
fn refused(view: &ViewFacts, failure: Failure, watches: bool) -> End {
    match failure {
        Failure::Refused(reply) if view.for_boot => End::Refuse(reply),
        Failure::Refused(reply)
            if !watches && matches!(reply.status().as_u16(), 401 | 403 | 404) =>
        {
            End::Refuse(reply)
        }
        Failure::Refused(reply) if reply.status() == StatusCode::FORBIDDEN => {
            End::Uncovered("it may watch but not list")
        }
        Failure::Garbled(_) => End::Uncovered("the server's answer is not a list"),
        Failure::Store(StoreError::NoRoom) => End::Uncovered(NO_ROOM),
        _ => End::Forward,
    }
}

/// What the node is refused, or has not got, the caller may still have for itself.
fn fall_back(now: &Situation, step: Step) -> Step {
    match &step {
        _ if now.view.source != Source::Shared => step,
        Step::End(End::Uncovered(_)) => Step::PauseSharing,
        Step::End(End::Refuse(reply)) => match reply.status() {
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Step::PauseSharing,
            StatusCode::SERVICE_UNAVAILABLE => Step::Open(Source::Own),
            _ => step,
        },
        _ => step,
    }
}

/// Whether a state will do. For an exact version, that is returned.
fn check_version(
    asked: VersionMatch,
    version: Version,
    changed: Version,
) -> Result<Option<Version>, Box<Reply>> {
    match asked {
        _ if asked.oldest() > version => {
            Err(status::version_too_large(asked.oldest(), version).into())
        }
        VersionMatch::Exactly(at) if at < changed => {
            Err(status::version_too_old(at, changed).into())
        }
        VersionMatch::Exactly(at) => Ok(Some(at)),
        VersionMatch::Latest | VersionMatch::NotOlderThan(_) => Ok(None),
    }
}

/// What a client is told when the server gave no answer and none is stored.
fn unanswered(failure: &Failure) -> Reply {
    match failure.reply() {
        Some(reply) if reply.status() != StatusCode::UNAUTHORIZED => reply.clone(),
        Some(_) => status::unavailable(
            "the API server does not accept the credentials that this node holds, and this was never read through it",
        ),
        None => status::unavailable(&format!(
            "{failure}, and this node holds no answer to this request"
        )),
    }
}

fn refuse(reply: Reply) -> Step {
    Step::End(End::Refuse(Box::new(reply)))
}
