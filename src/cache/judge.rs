//! What a failed list or watch does to its view.

use std::sync::Arc;

use hyper::StatusCode;
use tokio::time::Instant;

use super::Cache;
use super::entry::CacheEntry;
use super::failure::{Failure, Refusal, is_kept_refusal, is_no_answer, wait_in_status};
use super::view::{Head, State, Verdict, View};
use crate::auth::Caller;
use crate::store::Durability;
use crate::upstream::MAX_RETRY_AFTER;

impl Cache {
    /// Does to a view what a failure calls for, and says what that means for its clients.
    pub(super) fn judge(
        &self,
        view: &Arc<View>,
        caller: &Caller,
        failure: Failure,
        watching: bool,
    ) -> Verdict {
        if let Some(wait) = failure.reply().and_then(wait_in_status) {
            let until = Instant::now() + wait.min(MAX_RETRY_AFTER);
            view.update_quietly(|state| state.quiet_until = state.quiet_until.max(until));
        }
        let needed = view.is_needed() && view.read(|state| state.shown.is_some());
        let reply = match &failure {
            Failure::Link(_) | Failure::Protobuf => return Verdict::NoAnswer(failure),
            Failure::Store(cause) => {
                view.store_failed(*cause);
                return Verdict::Refused(failure);
            }
            // A boot must not depend on whatever stands in for the server saying something sensible.
            Failure::Garbled(_) if needed => return Verdict::NoAnswer(failure),
            Failure::Refused(reply) if needed || is_no_answer(reply.status(), caller, false) => {
                return Verdict::NoAnswer(failure);
            }
            Failure::Garbled(_) => None,
            Failure::Refused(reply) => Some(reply),
        };
        view.update(State::dismiss);
        match reply {
            Some(reply) if reply.status() == StatusCode::UNAUTHORIZED => {}
            _ if watching => {
                view.update_quietly(|state| state.unwatchable = true);
                return Verdict::Unwatchable;
            }
            Some(reply)
                if reply.status() == StatusCode::FORBIDDEN
                    && view.read(|state| state.shown.is_some()) =>
            {
                self.deny(&CacheEntry::View(view.clone()), reply);
            }
            Some(reply) if is_kept_refusal(reply.status(), &view.key.identity) => {
                self.record_refusal(view, Refusal::of(reply))
            }
            _ => {}
        }
        Verdict::Refused(failure)
    }

    fn record_refusal(&self, view: &View, refusal: Refusal) {
        if view.read(|state| state.marks.refusal.as_deref() == Some(&refusal)) {
            return;
        }
        view.discard();
        if self.room_for(view).is_ok() {
            let head = Arc::new(Head {
                frame: Arc::default(),
                version: 0,
                changed: 0,
                warnings: Vec::new(),
            });
            view.update(|state| {
                state.set = Some(view.new_set(self));
                (state.written, state.shown) = (Some(head.clone()), Some(head));
                state.marks.answered(Some(refusal));
                state.marks.confirmed = self.auth.floor.last_heard();
            });
            view.save(Durability::Now);
        }
    }
}
