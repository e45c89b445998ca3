//! Resources that every client reads whole get one view, followed as the node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Cache;
use super::key::ViewKey;
use super::labels::LabelDigests;
use super::view::View;
use crate::api::Version;
use crate::api::media_type::MediaType;
use crate::api::path::Resource;
use crate::api::request::{Collection, Selection};
use crate::api::selector::Labels;
use crate::api::watch::{Event, EventType};
use crate::auth::Identity;
use crate::store::StoreError;

/// How long the node is not asked again after a refusal. A view that it has had before was more
/// likely refused by a server that is restarting.
const NEVER_HAD_PAUSE: Duration = Duration::from_secs(300);
const HAD_PAUSE: Duration = Duration::from_secs(10);

/// Until when each resource is not shared after all.
#[derive(Default)]
pub struct Sharing(Mutex<HashMap<Resource, Instant>>);

impl Sharing {
    pub fn is_paused(&self, resource: &Resource) -> bool {
        let until = self.0.lock().get(resource).copied();
        until.is_some_and(|until| Instant::now() < until)
    }

    pub fn pause(&self, resource: &Resource, had_it: bool) {
        let until = Instant::now() + if had_it { HAD_PAUSE } else { NEVER_HAD_PAUSE };
        self.0.lock().insert(resource.clone(), until);
    }
}

/// The objects that these events replace, where a watcher may have selected or hidden those
/// and not their successors, or the other way round.
pub(super) async fn replaced_by(
    view: &View,
    events: &[Event],
    labels: &mut LabelDigests,
) -> Result<Vec<(Version, Bytes)>, StoreError> {
    let mut replaced = Vec::new();
    if !view.is_shared() {
        return Ok(replaced);
    }
    let by_labels = view.goes_by_labels();
    for (at, event) in events.iter().enumerate() {
        let digest = (event.kind != EventType::Deleted).then_some(event.labels_digest);
        if (by_labels && labels.note(&event.key, digest)) || event.kind != EventType::Modified {
            continue;
        }
        let mut earlier = events[..at].iter();
        let previous = match earlier.rfind(|earlier| earlier.key == event.key) {
            Some(earlier) => Some(earlier.object.clone()),
            None => {
                let rows = view.content().ok_or(StoreError::Gone)?.rows;
                rows.get(&event.key).await?.map(Bytes::from)
            }
        };
        let differs =
            |previous: &Bytes| !by_labels || Labels::of(previous) != Labels::of(&event.object);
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
    cache: &Cache,
    identity: &Identity,
    resource: &Resource,
) -> Option<(Arc<View>, Vec<Selection>)> {
    let key = ViewKey::whole(resource);
    (*identity != Identity::Node && cache.views.shares(resource)).then_some(())?;
    let mut selections = cache.auth.grants.selections(identity, resource).await;
    // The server may have said no to the identity itself, since it last said that it may share.
    selections.retain(|selection| {
        let asked = Collection::of(resource.clone(), selection.clone());
        own_view(cache, identity, &asked).is_none_or(|own| !own.is_refused())
    });
    (!selections.is_empty()).then(|| (cache.views.get_or_create(key), selections))
}

pub(super) fn own_view(
    cache: &Cache,
    identity: &Identity,
    asked: &Collection,
) -> Option<Arc<View>> {
    let key = ViewKey::new(identity, asked, &MediaType::Full);
    cache.views.get(&key).filter(|own| !own.is_shared())
}
