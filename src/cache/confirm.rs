//! Has the server confirm a view before a client is served from it.

use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::entry::{self, CacheEntry};
use super::failure::Failure;
use super::index::Subset;
use super::view::{Content, Phase, Progress, SyncRequest, SyncResult};
use super::{ListWatch, catch_up, errors, reflector};
use crate::store::Durability;
use crate::upstream::{ANSWER_TIMEOUT, Credential, UpstreamError};

/// How long a client waits on a server that sends nothing, if the cache can answer instead.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);
/// And on one that sends slowly, unless it has asked for the latest state.
const LONGEST_WAIT: Duration = Duration::from_secs(55);
/// Before another attempt is called for, when one has ended with no result.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What a request needs of a view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Want {
    /// A state, rather than only the events from now on.
    pub state: bool,
    pub latest: bool,
    pub watch: bool,
}

impl Want {
    pub const ANY_STATE: Self = Self {
        state: true,
        latest: false,
        watch: false,
    };
}

#[derive(Debug)]
pub enum Unconfirmed {
    /// What is stored stands.
    NoAnswer(Failure),
    Refused(Failure),
    /// What the reflector has learnt says nothing about this request.
    Unknown,
}

/// With the state to serve, if that is not simply the view's current one.
pub type Confirmation = Result<Option<Content>, Unconfirmed>;

/// With a `subset`, the client is shown only that.
pub(super) async fn view(
    target: ListWatch<'_>,
    want: Want,
    subset: Option<&Subset>,
) -> Confirmation {
    let ListWatch { cache, view, .. } = target;
    let (began, asked) = (Instant::now(), cache.next_use());
    let _waiter = view.waiter();
    // Boxed, since hundreds of watches may be waiting here.
    let confirmation = Box::pin(async {
        tokio::select! {
            biased;
            confirmation = sync(target, want, subset) => confirmation,
            cause = until_hopeless(target, want, began) => Err(Unconfirmed::NoAnswer(cause.into())),
        }
    });
    let content = confirmation.await?;
    if want.latest && subset.is_none() {
        let entry = CacheEntry::View(view.clone());
        entry::mark(cache, &entry, Durability::Batch, |it| it.caught_up(asked));
    }
    Ok(content)
}

/// Returns when the link is lost, or a stored answer is better than more waiting.
async fn until_hopeless(target: ListWatch<'_>, want: Want, began: Instant) -> UpstreamError {
    let ListWatch { cache, view, .. } = target;
    let progressed = || began.max(cache.client.last_progress());
    let too_slow = async {
        view.until(|state| state.contents.head().map(drop)).await;
        match want.latest {
            true => cache.upstream.overdue(ANSWER_TIMEOUT, progressed).await,
            false => {
                let silent = cache.upstream.overdue(CONFIRM_TIMEOUT, progressed);
                let _ = timeout_at(began + LONGEST_WAIT, silent).await;
            }
        }
    };
    let mut link = cache.upstream.changes();
    tokio::select! {
        () = too_slow => UpstreamError::Timeout,
        _ = link.wait_for(|link| !link.serves(&target.caller.credential)) => cache.upstream.unavailable_reason(),
    }
}

async fn sync(target: ListWatch<'_>, want: Want, subset: Option<&Subset>) -> Confirmation {
    let (view, caller) = (target.view, target.caller);
    let request = match want.latest {
        true => SyncRequest::Latest,
        false => SyncRequest::Any,
    };
    let was_watching = view.read(|state| state.status.is_watching());
    // Whether the server has just taken this caller's own credential, and given its latest state.
    let (own, fresh) = match attempt(target, want, request).await {
        None => {
            let is_own = view.read(|state| state.status.caller() == caller);
            (is_own && !was_watching, false)
        }
        Some((credential, SyncResult::Listed { latest })) => {
            (credential == caller.credential, latest)
        }
        // Another token's 401 says nothing about this one.
        Some((credential, SyncResult::Refused(_))) if credential != caller.credential => {
            return Err(Unconfirmed::Unknown);
        }
        Some((_, result)) => return confirmation(result),
    };
    let (mut content, must_catch_up) = (None, want.latest && !(fresh && own));
    if must_catch_up {
        let caught_up = catch_up::to_latest(target, subset).await;
        content = caught_up.or_else(|failure| unconfirmed(target, failure, false))?;
    } else if !own && caller.credential != Credential::Node {
        // The server checks the token and its rights at every request, and so must we.
        let checked = match want.watch {
            true => target.cache.client.probe_watch(target).await,
            false => target.cache.client.probe(target, 0).await.map(drop),
        };
        if let Err(failure) = checked {
            return unconfirmed(target, failure, want.watch);
        }
    }
    view.update_quietly(|state| state.status.set_caller(caller));
    if must_catch_up
        && content.is_none()
        && let Some((_, result)) = attempt(target, want, SyncRequest::Relist).await
    {
        return confirmation(result);
    }
    Ok(content)
}

/// Has the server confirm only that the caller may still read the view.
pub(super) async fn right(target: ListWatch<'_>) -> Confirmation {
    if target.caller.credential == Credential::Node && !target.view.is_refused() {
        return Ok(None);
    }
    match timeout(CONFIRM_TIMEOUT, target.cache.client.probe(target, 0)).await {
        Ok(Ok(_)) => Ok(None),
        Ok(Err(failure)) => unconfirmed(target, failure, false),
        Err(_) => Err(Unconfirmed::NoAnswer(UpstreamError::Timeout.into())),
    }
}

fn unconfirmed(target: ListWatch, failure: Failure, watching: bool) -> Confirmation {
    // One dead token must not end the watches of the identity's others.
    if failure.code() == Some(StatusCode::UNAUTHORIZED) && !target.caller.supplied_by_agent {
        return Err(Unconfirmed::Refused(failure));
    }
    confirmation(errors::handle(target, failure, watching))
}

/// Asks the reflector, unless it is already doing what is wanted, and waits for its result and
/// the credential that it used. `None` if it is just watching.
async fn attempt(
    target: ListWatch<'_>,
    want: Want,
    request: SyncRequest,
) -> Option<(Credential, SyncResult)> {
    let (view, caller) = (target.view, target.caller);
    let enough = match want.state {
        true => Phase::Live,
        false => Phase::CatchingUp,
    };
    loop {
        let ticket = view.update(|state| state.status.enqueue(request, caller, Instant::now()));
        reflector::start(target.cache, view);
        let progress = view.until(|state| state.status.progress(&ticket, want.watch, enough));
        match progress.await {
            Progress::Watching => return None,
            Progress::Ended(credential, result) => return Some((credential, result)),
            Progress::Lost => sleep(RETRY_PAUSE).await,
        }
    }
}

fn confirmation(result: SyncResult) -> Confirmation {
    match result {
        SyncResult::Listed { .. } => Ok(None),
        SyncResult::NoAnswer(failure) => Err(Unconfirmed::NoAnswer(failure)),
        SyncResult::Refused(failure) => Err(Unconfirmed::Refused(failure)),
        SyncResult::Unwatchable => Err(Unconfirmed::Unknown),
    }
}
