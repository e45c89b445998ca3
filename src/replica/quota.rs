//! Makes room under the quota: the longest unused goes first, and what a boot needs never.

use std::sync::Arc;

use tokio::time::Instant;

use super::Replica;
use super::key::RecordKey;
use super::view::View;
use crate::store::{StoreError, Tier};

/// Each view and record costs some memory whatever its size.
const MAX_ENTRIES: usize = 4096;

pub enum Victim {
    View(Arc<View>),
    Record(RecordKey),
}

impl Replica {
    /// Whether a view may grow.
    pub(super) fn room_for(&self, view: &View) -> Result<(), StoreError> {
        if !self.admits_rows(view) {
            return Err(StoreError::NoRoom);
        }
        if !self.is_crowded() {
            return Ok(());
        }
        let needed = view.is_needed();
        // A view that will never fit must not push out everything else first.
        let hopeless = view.read(|state| state.size()) > self.store.capacity() / 2;
        // kubelet may ask for a new pod's Secret before the keeper has seen that pod.
        let for_a_boot = needed || view.role.tier() == Tier::Boot;
        let made = (needed || !hopeless) && self.make_room(Some(view), for_a_boot);
        if made || needed {
            Ok(())
        } else {
            Err(StoreError::NoRoom)
        }
    }

    /// Returns whether there is room. Followed views give way only to what a boot needs.
    pub(super) fn make_room(&self, growing: Option<&View>, needed: bool) -> bool {
        while self.is_crowded() {
            match self.victim(growing, needed) {
                Some(Victim::View(view)) => {
                    tracing::debug!("dropping {} to make room", view.key);
                    if view.read(|state| state.is_followed(Instant::now())) {
                        view.store_failed(StoreError::NoRoom);
                    }
                    view.discard();
                }
                Some(Victim::Record(key)) => self.forget(&key),
                None => return false,
            }
        }
        true
    }

    fn is_crowded(&self) -> bool {
        let entries = || self.views.lock().len() + self.records.lock().len();
        if entries() > MAX_ENTRIES {
            self.tidy_views(Instant::now());
        }
        entries() > MAX_ENTRIES || self.store.over_quota()
    }

    fn victim(&self, growing: Option<&View>, needed: bool) -> Option<Victim> {
        let now = Instant::now();
        let views = self.all_views().into_iter().filter(|view| {
            !view.is_needed() && !growing.is_some_and(|growing| std::ptr::eq(growing, &**view))
        });
        let views = views.filter_map(|view| {
            let (followed, used) = view.read(|state| {
                state
                    .written
                    .as_ref()
                    .map(|_| (state.is_followed(now), state.marks.used))
            })?;
            (needed || !followed).then_some(((followed, used), Victim::View(view)))
        });
        let records = self.records.lock();
        let record = records
            .iter()
            .filter(|(key, record)| !key.is_csi_node() && !record.answer.marks.for_pods)
            .min_by_key(|(_, record)| record.answer.marks.used);
        let record = record.map(|(key, record)| {
            (
                (false, record.answer.marks.used),
                Victim::Record(key.clone()),
            )
        });
        views
            .chain(record)
            .min_by_key(|(rank, _)| *rank)
            .map(|(_, victim)| victim)
    }
}
