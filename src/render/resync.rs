//! Keeps a watcher's objects right when it is not they that change, but how they are shown.
//!
//! Such objects are sent again. Ending the watch with 410 would do too, but a client backs off
//! further after each, and an offline boot brings many changes in a few seconds.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Inputs, Reader, Renderer, Transform};
use crate::api::Version;
use crate::api::list::ListHeader;
use crate::api::request::Collection;
use crate::api::selector::Selector;
use crate::api::watch::write_event;
use crate::store::Row;

const CHECKPOINTS: usize = 64;

/// How things were shown in recent lists and watches, for the watch that takes up from each.
#[derive(Default)]
pub struct Checkpoints(Mutex<VecDeque<((u64, Version), Inputs)>>);

/// One request's lens, and the surroundings that its client has been shown.
pub struct ClientState {
    renderer: Arc<Renderer>,
    pub transform: Transform,
    pub inputs: Inputs,
    /// The client may have been shown others.
    in_doubt: bool,
    /// Tells this client's question from others.
    query: u64,
}

impl Renderer {
    /// `None` if the rows of a view with this frame go out as they are stored.
    pub(super) async fn client_state(
        self: &Arc<Self>,
        reader: &Reader,
        asked: &Collection,
        frame: &ListHeader,
        selector: Option<Selector>,
    ) -> Option<Box<ClientState>> {
        let transform = Transform::of(reader, asked, selector).filter(|_| !frame.is_table())?;
        let mut query = DefaultHasher::new();
        (
            &reader.caller.identity,
            &reader.name,
            &asked.resource,
            &asked.selection,
        )
            .hash(&mut query);
        Some(Box::new(ClientState {
            renderer: self.clone(),
            inputs: self.loaded(transform.needs()).await,
            transform,
            in_doubt: false,
            query: query.finish(),
        }))
    }
}

impl ClientState {
    /// Notes that the client has been shown everything up to a version.
    pub fn checkpoint(&self, version: Version) {
        // Its next review is then in doubt too.
        if self.in_doubt {
            return;
        }
        let mut checkpoints = self.renderer.checkpoints.0.lock();
        checkpoints.truncate(CHECKPOINTS - 1);
        checkpoints.push_front(((self.query, version), self.inputs.clone()));
    }

    /// For a client that already has the objects, or with a continue token, some of them.
    pub fn resume(&mut self, version: Version) {
        let mut checkpoints = self.renderer.checkpoints.0.lock();
        let mut left = Vec::new();
        checkpoints.retain(|(key, inputs)| {
            let ours = *key == (self.query, version);
            left.extend(ours.then(|| inputs.clone()));
            !ours
        });
        // Two processes can have one name and one identity, so it must not matter whose it was.
        let agreed = |one: &&Inputs| !left.iter().any(|other| self.transform.differs(one, other));
        match left.first().filter(agreed) {
            Some(inputs) => self.inputs = inputs.clone(),
            None => self.in_doubt = true,
        }
    }

    /// Returns the present surroundings, once the client's may be out of date. Safe to cancel.
    pub async fn outdated(&self) -> Inputs {
        let mut changes = self.renderer.inputs.subscribe();
        let first = self.renderer.first.get();
        let matter = |now: &Inputs| {
            let active = || {
                [now]
                    .into_iter()
                    .chain(first)
                    .any(|each| self.transform.is_active(each))
            };
            self.transform.differs(&self.inputs, now) || (self.in_doubt && active())
        };
        let now = changes.wait_for(matter).await;
        now.map(|now| now.clone()).unwrap_or_default()
    }

    /// Writes the event that brings one object up to date, if it needs one.
    pub fn resync(&self, now: &Inputs, row: &Row, out: &mut Vec<u8>) {
        let (transform, key, json) = (&self.transform, &*row.key, &row.value[..]);
        let first = self.renderer.first.get().filter(|_| self.in_doubt);
        let mut candidates = [now, &self.inputs].into_iter().chain(first);
        if !candidates.any(|inputs| transform.concerns(inputs, key, json))
            || !transform.selects(key, json)
        {
            return;
        }
        match (
            transform.show(&self.inputs, key, json),
            transform.show(now, key, json),
        ) {
            (before, after) if before == after && !self.in_doubt => {}
            (None, Some(after)) => write_event(out, "ADDED", &after),
            (_, Some(after)) => write_event(out, "MODIFIED", &after),
            (before, None) => write_event(out, "DELETED", before.as_deref().unwrap_or(json)),
        }
    }

    pub fn resynced(&mut self, now: Inputs) {
        (self.inputs, self.in_doubt) = (now, false);
    }
}
