//! Keeps a watcher's objects right when it is not they that change, but how they are shown.
//!
//! Such objects are sent again. Ending the watch with 410 would do too, but a client backs off
//! further after each, and an offline boot brings many changes in a few seconds.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Facts, Inputs, Reader, Renderer, Transform};
use crate::api::Version;
use crate::api::path::Resource;
use crate::api::request::Collection;
use crate::api::watch::write_event;
use crate::cache::Listing;
use crate::node::CowMap;
use crate::store::{Row, Snapshot, StoreError};

const CHECKPOINTS: usize = 64;
/// With more changes than this at once, a scan is cheaper than looking each up.
const MAX_LOOKUPS: usize = 128;

/// The inputs with which recent lists and watches ended, for the watch that resumes from each.
pub type Checkpoints = Mutex<VecDeque<((u64, Version), Inputs)>>;

/// One request's transform, and the inputs with which its client has been shown objects.
pub struct ClientState {
    renderer: Arc<Renderer>,
    pub transform: Transform,
    pub inputs: Inputs,
    /// The client may have been shown objects with other inputs.
    in_doubt: bool,
    /// Tells this client's query from others.
    query: u64,
}

impl ClientState {
    /// Takes the listing's selector. `None` if the rows go out as they are stored.
    pub async fn new(
        renderer: &Arc<Renderer>,
        reader: &Reader,
        asked: &Collection,
        listing: &mut Listing,
    ) -> Option<Box<Self>> {
        // A Table's rows go through no filter, and keep their selector.
        if listing.content.head.header.is_table() {
            return None;
        }
        let transform = Transform::of(reader, asked, listing.selector.take())?;
        let mut query = DefaultHasher::new();
        (&reader.caller.identity, &reader.name).hash(&mut query);
        (&asked.resource, &asked.selection).hash(&mut query);
        Some(Box::new(Self {
            inputs: renderer.inputs.loaded(transform.needs()).await,
            renderer: renderer.clone(),
            transform,
            in_doubt: false,
            query: query.finish(),
        }))
    }

    /// `None` if the client does not see it at all.
    pub fn show<'a>(&self, row: &'a Row) -> Option<Cow<'a, [u8]>> {
        self.transform.show(&self.inputs, &row.key, &row.value)
    }

    /// Notes that the client has been shown everything up to a version. If it is in doubt, nothing
    /// is noted, so that its next watch sends again every object that the transform could change.
    pub fn checkpoint(&self, version: Version) {
        if !self.in_doubt {
            let mut checkpoints = self.renderer.checkpoints.lock();
            checkpoints.truncate(CHECKPOINTS - 1);
            checkpoints.push_front(((self.query, version), self.inputs.clone()));
        }
    }

    /// For a client that already has the objects, or with a continue token, some of them.
    pub fn resume(&mut self, version: Version) {
        let mut found = Vec::new();
        self.renderer.checkpoints.lock().retain(|(key, inputs)| {
            let ours = *key == (self.query, version);
            found.extend(ours.then(|| inputs.clone()));
            !ours
        });
        // Two processes can have one name and one identity, so it must not matter whose it was.
        let agreed = |one: &&Inputs| !found.iter().any(|other| self.transform.differs(one, other));
        match found.first().filter(agreed) {
            Some(inputs) => self.inputs = inputs.clone(),
            None => self.in_doubt = true,
        }
    }

    /// Returns the present inputs, once the client's may be out of date. Safe to cancel.
    pub async fn outdated(&self) -> Inputs {
        let (transform, first) = (&self.transform, self.renderer.inputs.first());
        let is_active = |inputs: &Inputs| transform.is_active(inputs);
        let matter = |now: &Inputs| {
            transform.differs(&self.inputs, now)
                || (self.in_doubt && (is_active(now) || first.is_some_and(is_active)))
        };
        self.renderer.inputs.until(matter).await
    }

    /// The keys of the objects that may now be shown differently, in order. `None` if any may.
    pub async fn affected(
        &self,
        now: &Inputs,
        rows: &Snapshot,
    ) -> Result<Option<Vec<Arc<str>>>, StoreError> {
        let (old, resource) = (&self.inputs, &self.transform.resource);
        let only_services_changed = Facts {
            topologies: now.facts.topologies.clone(),
            always_ready: now.facts.always_ready.clone(),
            backends: now.facts.backends.clone(),
            local_endpoints: now.facts.local_endpoints.clone(),
            peers: now.facts.peers.clone(),
            ..Facts::clone(&old.facts)
        } == *now.facts;
        if self.in_doubt || !only_services_changed {
            return Ok(None);
        }
        let mut keys = Vec::new();
        if resource.is("", "pods") {
            keys = old.statuses.by_key.diff(&now.statuses.by_key);
            keys.extend(old.statuses.hidden.diff(&now.statuses.hidden));
            if old.statuses.online != now.statuses.online {
                keys.extend(now.statuses.by_key.diff(&CowMap::default()));
            }
        } else if resource.plural == "endpointslices" {
            let mut services = old.facts.topologies.diff(&now.facts.topologies);
            services.extend(old.facts.always_ready.diff(&now.facts.always_ready));
            let pods = old.statuses.by_uid.diff(&now.statuses.by_uid);
            for (before, after) in [
                (&old.facts.backends, &now.facts.backends),
                (&old.facts.local_endpoints, &now.facts.local_endpoints),
            ] {
                services.extend(before.by_service.diff(&after.by_service));
                let of_pods = pods.iter().filter_map(|uid| after.by_pod.get(uid));
                services.extend(of_pods.flatten().cloned());
            }
            services.extend(
                now.facts
                    .backends
                    .on_changed_peers(&old.facts.peers, &now.facts.peers),
            );
            services.sort_unstable();
            services.dedup();
            let is_indexed = self.transform.is_of_shared_view() && *resource == Resource::slices();
            match services.len() + pods.len() {
                0 => {}
                1..=MAX_LOOKUPS if is_indexed => {
                    keys = self.renderer.slices.find(rows, &services, &pods).await?;
                }
                _ => return Ok(None),
            }
        }
        let objects = old.journal.keys().chain(now.journal.keys());
        let changed =
            objects.filter(|it| it.is_of(resource) && old.journal.get(it) != now.journal.get(it));
        keys.extend(changed.map(|object| object.key(&now.facts.node).to_owned()));
        keys.sort_unstable();
        keys.dedup();
        Ok(Some(keys.into_iter().map(Arc::from).collect()))
    }

    /// Writes the event that brings one object up to date, if it needs one.
    pub fn resync(&self, now: &Inputs, row: &Row, out: &mut Vec<u8>) {
        let (transform, key, json) = (&self.transform, &*row.key, &row.value[..]);
        let first = self.renderer.inputs.first().filter(|_| self.in_doubt);
        let mut candidates = [now, &self.inputs].into_iter().chain(first);
        if !candidates.any(|it| transform.concerns(it, key, json)) || !transform.selects(key, json)
        {
            return;
        }
        let show = |inputs| transform.show(inputs, key, json);
        match (show(&self.inputs), show(now)) {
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
