//! Keeps a watcher's objects right when it is not they that change, but how they are shown.
//!
//! Such objects are sent again. Ending the watch with 410 would do too, but a client backs off
//! further after each, and an offline boot brings many changes in a few seconds.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Lens, Reader, Renderer, Surroundings};
use crate::api::Version;
use crate::api::list::ListHeader;
use crate::api::request::Collection;
use crate::api::selector::Selector;
use crate::api::watch::write_event;
use crate::store::Row;

const TICKETS: usize = 64;

/// How things were shown in recent lists and watches, for the watch that takes up from each.
#[derive(Default)]
pub struct Tickets(Mutex<VecDeque<((u64, Version), Surroundings)>>);

/// One request's lens, and the surroundings that its client has been shown.
pub struct Sight {
    renderer: Arc<Renderer>,
    pub lens: Lens,
    pub around: Surroundings,
    /// The client may have been shown others.
    in_doubt: bool,
    /// Tells this client's question from others.
    holder: u64,
}

impl Renderer {
    /// `None` if the rows of a view with this frame go out as they are stored.
    pub(super) async fn sight(
        self: &Arc<Self>,
        reader: &Reader,
        asked: &Collection,
        frame: &ListHeader,
        selector: Option<Selector>,
    ) -> Option<Box<Sight>> {
        let lens = Lens::of(reader, asked, selector).filter(|_| !frame.is_table())?;
        let mut holder = DefaultHasher::new();
        (
            &reader.caller.identity,
            &reader.name,
            &asked.resource,
            &asked.selection,
        )
            .hash(&mut holder);
        Some(Box::new(Sight {
            renderer: self.clone(),
            around: self.surveyed(lens.needs()).await,
            lens,
            in_doubt: false,
            holder: holder.finish(),
        }))
    }
}

impl Sight {
    /// Notes that the client has been shown everything up to a version.
    pub fn leave_off(&self, version: Version) {
        // Its next review is then in doubt too.
        if self.in_doubt {
            return;
        }
        let mut tickets = self.renderer.tickets.0.lock();
        tickets.truncate(TICKETS - 1);
        tickets.push_front(((self.holder, version), self.around.clone()));
    }

    /// For a client that already has the objects, or with a continue token, some of them.
    pub fn take_up(&mut self, version: Version) {
        let mut tickets = self.renderer.tickets.0.lock();
        let mut left = Vec::new();
        tickets.retain(|(key, around)| {
            let ours = *key == (self.holder, version);
            left.extend(ours.then(|| around.clone()));
            !ours
        });
        // Two processes can have one name and one identity, so it must not matter whose it was.
        let agreed =
            |one: &&Surroundings| !left.iter().any(|other| self.lens.tells_apart(one, other));
        match left.first().filter(agreed) {
            Some(around) => self.around = around.clone(),
            None => self.in_doubt = true,
        }
    }

    /// Returns the present surroundings, once the client's may be out of date. Safe to cancel.
    pub async fn outdated(&self) -> Surroundings {
        let mut changes = self.renderer.surroundings.subscribe();
        let first = self.renderer.first.get();
        let matter = |now: &Surroundings| {
            let active = || {
                [now]
                    .into_iter()
                    .chain(first)
                    .any(|each| self.lens.is_active(each))
            };
            self.lens.tells_apart(&self.around, now) || (self.in_doubt && active())
        };
        let now = changes.wait_for(matter).await;
        now.map(|now| now.clone()).unwrap_or_default()
    }

    /// Writes the event that brings one object up to date, if it needs one.
    pub fn review(&self, now: &Surroundings, row: &Row, out: &mut Vec<u8>) {
        let (lens, key, json) = (&self.lens, &*row.key, &row.value[..]);
        let first = self.renderer.first.get().filter(|_| self.in_doubt);
        let mut candidates = [now, &self.around].into_iter().chain(first);
        if !candidates.any(|around| lens.concerns(around, key, json)) || !lens.selects(key, json) {
            return;
        }
        match (
            lens.show(&self.around, key, json),
            lens.show(now, key, json),
        ) {
            (before, after) if before == after && !self.in_doubt => {}
            (None, Some(after)) => write_event(out, "ADDED", &after),
            (_, Some(after)) => write_event(out, "MODIFIED", &after),
            (before, None) => write_event(out, "DELETED", before.as_deref().unwrap_or(json)),
        }
    }

    pub fn reviewed(&mut self, now: Surroundings) {
        (self.around, self.in_doubt) = (now, false);
    }
}
