//! Resources that every client reads whole get one view, followed as the node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::key::ViewKey;
use super::labels::Labels;
use super::view::{State, View};
use super::{Cache, Outcome};
use crate::api::Version;
use crate::api::media_type::MediaType;
use crate::api::path::Resource;
use crate::api::request::{Collection, Selection};
use crate::api::selector::{Facets, Selector};
use crate::api::watch::{Event, EventType};
use crate::auth::{Caller, Identity, Question, Verb};
use crate::store::StoreError;
use crate::upstream::Credential;

/// How long the node is not asked again after a refusal. A view that it has had before was more
/// likely refused by a server that is restarting.
const NEVER_HAD_PAUSE: Duration = Duration::from_secs(300);
const HAD_PAUSE: Duration = Duration::from_secs(10);

/// Each resource, and until when it is not shared after all.
pub struct Sharing(Mutex<HashMap<Resource, Option<Instant>>>);

impl Sharing {
    pub fn new(further: &[Resource]) -> Self {
        let all = [Resource::services(), Resource::slices()].into_iter();
        let all = all.chain(further.iter().cloned());
        Self(Mutex::new(all.map(|resource| (resource, None)).collect()))
    }

    /// Whether it is shared, and an object's labels decide who sees it. Of a Service, more counts.
    pub fn goes_by_labels(&self, view: &ViewKey) -> bool {
        self.is_shared(view) && !view.resource.is("", "services")
    }

    pub fn is_shared(&self, view: &ViewKey) -> bool {
        view.is_whole() && self.0.lock().contains_key(&view.resource)
    }
}

impl Cache {
    /// The selector to apply, if the node's view of the whole resource may answer this caller.
    pub async fn share(&self, caller: &Caller, asked: &Collection, verb: Verb) -> Option<Selector> {
        let paused = *self.sharing.0.lock().get(&asked.resource)?;
        let link = self.upstream.link();
        let online = link.serves(&caller.credential);
        if asked.forms[0] != MediaType::Full || !asked.extra.is_empty() {
            return None;
        }
        let selector = Selector::parse(&asked.resource, &asked.selection)?;
        let whole = self.view(ViewKey::whole(&asked.resource)).await;
        let own_version = self
            .own_view(&caller.identity, asked)
            .and_then(|own| own.read(State::version));
        let suits = if online {
            // One namespace's list is not worth fetching the whole cluster's.
            let narrow = verb == Verb::List && !asked.selection.namespace.is_empty();
            link.serves(&Credential::Node)
                && paused.is_none_or(|until| until <= Instant::now())
                && (!narrow || whole.read(|state| state.is_followed(Instant::now())))
        } else {
            own_version <= whole.read(State::version)
                && !self.was_refused(&caller.identity, &asked.resource, &asked.selection)
        };
        let question = Question {
            resource: &asked.resource,
            selection: &asked.selection,
            verb,
        };
        let outdated = whole.read(|state| {
            state
                .marks
                .is_outdated_for(&caller.identity, state.version().unwrap_or(0))
        });
        // Boxed, or each of kubelet's hundreds of waiting watches would have room for a review.
        let allowed = Box::pin(self.auth.grants.allow(caller, &question));
        (suits && !outdated && allowed.await).then_some(selector)
    }

    /// Takes what came of asking as the node. `None` if the caller has to ask for itself.
    pub fn shared<T>(
        &self,
        caller: &Caller,
        asked: &Collection,
        outcome: Outcome<T>,
    ) -> Option<Outcome<T>> {
        match &outcome {
            Outcome::Serve(_) => self.drop_own_copy(caller, asked),
            Outcome::Forward(_) => {}
            Outcome::Reply(reply) => match reply.status() {
                StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => return self.pause(asked),
                StatusCode::SERVICE_UNAVAILABLE => return None,
                _ => {}
            },
            Outcome::Uncovered(_) => return self.pause(asked),
        }
        Some(outcome)
    }

    /// The objects that these events replace, where a watcher may have selected or hidden those
    /// and not their successors, or the other way round.
    pub(super) async fn replaced_by(
        &self,
        view: &View,
        events: &[Event],
        labels: &mut Labels,
    ) -> Result<Vec<(Version, Bytes)>, StoreError> {
        let mut replaced = Vec::new();
        if !self.sharing.is_shared(&view.key) {
            return Ok(replaced);
        }
        let by_labels = self.sharing.goes_by_labels(&view.key);
        for (at, event) in events.iter().enumerate() {
            let digest = (event.kind != EventType::Deleted).then_some(event.labels_digest);
            if (by_labels && labels.note(&event.key, digest)) || event.kind != EventType::Modified {
                continue;
            }
            let mut earlier = events[..at].iter();
            let previous = match earlier.rfind(|earlier| earlier.key == event.key) {
                Some(earlier) => Some(earlier.object.clone()),
                None => {
                    let rows = view.read(State::content).ok_or(StoreError::Gone)?.rows;
                    rows.get(&event.key).await?.map(Bytes::from)
                }
            };
            let differs =
                |previous: &Bytes| !by_labels || Facets::of(previous) != Facets::of(&event.object);
            replaced.extend(
                previous
                    .filter(differs)
                    .map(|previous| (event.version, previous)),
            );
        }
        Ok(replaced)
    }

    /// The shared view of a resource, and the parts of it that a token's identity has read.
    pub(super) async fn granted(
        &self,
        identity: &Identity,
        resource: &Resource,
    ) -> Option<(Arc<View>, Vec<Selector>)> {
        let key = ViewKey::whole(resource);
        (*identity != Identity::Node && self.sharing.is_shared(&key)).then_some(())?;
        let mut selections = self.auth.grants.selections(identity, resource).await;
        selections.retain(|selection| !self.was_refused(identity, resource, selection));
        let selectors = selections
            .iter()
            .filter_map(|each| Selector::parse(resource, each));
        (!selections.is_empty()).then(|| (self.view_now(key), selectors.collect()))
    }

    /// Whether the server has said no to the identity itself, since it last said that it may share.
    fn was_refused(&self, identity: &Identity, resource: &Resource, selection: &Selection) -> bool {
        let asked = Collection::of(resource.clone(), selection.clone());
        let own = self.own_view(identity, &asked);
        own.is_some_and(|own| own.read(|state| state.marks.refusal.is_some()))
    }

    fn pause<T>(&self, asked: &Collection) -> Option<T> {
        let whole = self.view_now(ViewKey::whole(&asked.resource));
        let had = whole.read(State::version) > Some(0);
        let until = Instant::now() + if had { HAD_PAUSE } else { NEVER_HAD_PAUSE };
        self.sharing
            .0
            .lock()
            .insert(asked.resource.clone(), Some(until));
        None
    }

    fn own_view(&self, identity: &Identity, asked: &Collection) -> Option<Arc<View>> {
        let key = ViewKey::new(identity, asked, &MediaType::Full);
        let own = self.views.lock().get(&key).cloned();
        own.filter(|_| !self.sharing.is_shared(&key))
    }

    /// From before the resource was shared, or the caller was allowed.
    fn drop_own_copy(&self, caller: &Caller, asked: &Collection) {
        let is_idle = |state: &State| state.watchers == 0 && !state.needed && state.set.is_some();
        if let Some(own) = self
            .own_view(&caller.identity, asked)
            .filter(|own| own.read(is_idle))
        {
            own.update(State::dismiss);
            own.discard();
        }
    }
}
