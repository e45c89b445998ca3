//! What a failed list or watch does to its view.

use hyper::StatusCode;
use tokio::time::Instant;

use super::entry::{self, CacheEntry};
use super::failure::{Failure, Refusal, is_kept_refusal, is_no_answer, wait_in_status};
use super::view::{SyncResult, View};
use super::{Cache, ListWatch, quota};

/// Does to a view what a failure calls for, and says what that means for its clients.
pub(super) fn handle(target: ListWatch, failure: Failure, watching: bool) -> SyncResult {
    let ListWatch { cache, view, .. } = target;
    if let Some(wait) = failure.reply().and_then(wait_in_status) {
        view.update_quietly(|state| state.status.keep_quiet(wait, Instant::now()));
    }
    let needed = view.is_needed() && !view.is_absent();
    let reply = match &failure {
        Failure::Link(_) | Failure::Protobuf => return SyncResult::NoAnswer(failure),
        Failure::Store(cause) => {
            view.store_failed(*cause);
            return SyncResult::Refused(failure);
        }
        // A boot must not depend on whatever stands in for the server saying something sensible.
        Failure::Garbled(_) if needed => return SyncResult::NoAnswer(failure),
        Failure::Refused(reply) if needed || is_no_answer(reply.status(), target.caller, false) => {
            return SyncResult::NoAnswer(failure);
        }
        Failure::Garbled(_) => None,
        Failure::Refused(reply) => Some(reply),
    };
    view.close_watchers();
    match reply {
        Some(reply) if reply.status() == StatusCode::UNAUTHORIZED => {}
        _ if watching => {
            view.update_quietly(|state| state.status.watch_refused());
            return SyncResult::Unwatchable;
        }
        Some(reply) if reply.status() == StatusCode::FORBIDDEN && !view.is_absent() => {
            entry::deny(cache, &CacheEntry::View(view.clone()), reply);
        }
        Some(reply) if is_kept_refusal(reply.status(), &view.key.identity) => {
            store_refusal(cache, view, Refusal::of(reply))
        }
        _ => {}
    }
    SyncResult::Refused(failure)
}

fn store_refusal(cache: &Cache, view: &View, refusal: Refusal) {
    if view.read(|state| state.metadata.refusal.as_deref() == Some(&refusal)) {
        return;
    }
    view.discard();
    if quota::room_for(cache, view).is_ok() {
        let bucket = entry::new_bucket(cache, view);
        view.store_refusal(bucket, refusal, cache.auth.floor.last_heard());
    }
}
