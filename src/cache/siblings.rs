//! Two lists of one identity can hold the same object. When one shows a change, the other is
//! followed too, or an outage would find it with the older state.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::Cache;
use super::change::{Change, NewState};
use super::monotonic::{self, AWAITED, Coverage, FOLLOW_ON, coverage};
use super::view::{State, View};
use crate::api::Version;
use crate::auth::Identity;

/// The last used of a pod's other views of a view's resource, that nobody follows.
pub struct Siblings<'a> {
    cache: &'a Arc<Cache>,
    view: &'a View,
    others: Vec<Arc<View>>,
}

impl<'a> Siblings<'a> {
    pub fn of(cache: &'a Arc<Cache>, view: &'a View) -> Self {
        let mut others = match view.key.identity {
            Identity::Node => Vec::new(),
            Identity::User { .. } => cache.views.of(&view.key.identity, &view.key.resource),
        };
        let rests = |state: &State| {
            !state.demand.is_followed(Instant::now())
                && state.metadata.refusal.is_none()
                && !state.status.is_unwatchable()
        };
        others.retain(|other| {
            other.key != view.key && other.key.can_be_followed() && other.read(rests)
        });
        others.sort_by_key(|other| Reverse(other.last_used()));
        others.truncate(AWAITED);
        Self {
            cache,
            view,
            others,
        }
    }

    /// Takes in that an object of the view has changed, or without a row, has left it.
    pub async fn note(&mut self, key: &str, row: Option<&[u8]>, version: Version) {
        let is_older = |other: &Arc<View>| other.version().is_some_and(|at| at < version);
        if !self.others.iter().any(is_older) {
            return;
        }
        let mut change = Change::of_row(&self.view.key.resource, key);
        change.state = match row {
            Some(row) => NewState::Version(version, Some(Bytes::copy_from_slice(row))),
            None => NewState::Deleted { uid: String::new() },
        };
        for other in std::mem::take(&mut self.others) {
            if is_older(&other)
                && change.concerns_view(&other.key)
                && coverage(&other, &change).await != Coverage::Current
            {
                self.follow(other);
            } else {
                self.others.push(other);
            }
        }
    }

    fn follow(&self, other: Arc<View>) {
        let (caller, until) = self.view.read(|state| {
            // Views that are followed only for each other's sake must not keep that up for ever.
            let lingers = state.demand.lingers_until(Instant::now());
            let until = lingers.unwrap_or_else(|| Instant::now() + FOLLOW_ON);
            (state.status.caller().clone(), until)
        });
        monotonic::follow_until(self.cache, &caller, &other, until);
    }
}
