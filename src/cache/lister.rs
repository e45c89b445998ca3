//! The node's views, for the agent's own use.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use super::key::ViewKey;
use super::view::{Content, State, View};
use super::{Cache, ListWatch, NotStored, Step, Unconfirmed, Want, Watcher, confirm};
use crate::api::Version;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::api::watch::Event;
use crate::auth::NODE;
use crate::store::{Row, StoreError};
use crate::upstream::{Backoff, Credential};

const FIRST_PAUSE: Duration = Duration::from_secs(4);
/// On a stock cluster the node may not read these, or they do not exist, and that may never change.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// How a view has changed.
pub enum Delta<'a> {
    /// The object with this key, or that it was deleted.
    Object(&'a str, Option<&'a [u8]>),
    /// The objects that follow are all that there are.
    Replace,
    /// The view holds no list.
    Absent,
}

/// Reads a view, but neither fills it nor keeps it followed.
#[derive(Clone)]
pub struct Lister {
    view: Arc<View>,
    /// `None` until the first look.
    seen: Option<Position>,
}

/// A view's history generation, and its last change within that.
type Position = (u64, Option<Version>);

impl Lister {
    /// What the view holds, or that it holds nothing, if that is news.
    pub fn news(&mut self) -> Option<Option<Content>> {
        self.view.read(|state| {
            let news = self.seen.replace(position(state)) != Some(position(state));
            news.then(|| state.contents.content())
        })
    }

    /// Tells what has changed since the last call: from the watch cache where that reaches back far
    /// enough, and otherwise as a replace. After an error the next call begins with a replace.
    pub async fn deltas(
        &mut self,
        apply: &mut (dyn FnMut(Delta) + Send),
    ) -> Result<(), StoreError> {
        while let Some(events) = self.next_events() {
            for (key, object) in events.iter().filter_map(|event| event.row()) {
                apply(Delta::Object(key, object));
            }
        }
        let Some(news) = self.news() else {
            return Ok(());
        };
        let Some(content) = news else {
            apply(Delta::Absent);
            return Ok(());
        };
        // If the caller is cancelled midway, the next call must start again.
        let seen = self.seen.take();
        apply(Delta::Replace);
        let visit = |row: &Row| apply(Delta::Object(&row.key, Some(&row.value)));
        let read = content.rows.for_each(visit).await;
        read.inspect_err(|cause| self.view.store_failed(*cause))?;
        self.seen = seen;
        Ok(())
    }

    /// Returns whether there is news, and if so has it told as a replace.
    pub fn start_over_if_changed(&mut self) -> bool {
        let now = self.view.read(position);
        self.seen.take_if(|seen| *seen != now);
        self.seen.is_none()
    }

    fn next_events(&mut self) -> Option<Vec<Arc<Event>>> {
        let (history, cursor) = self.seen?;
        let events = self.view.read(|state| {
            let continues = history == state.demand.history() && cursor? >= state.watch_cache.floor;
            continues.then_some(state.watch_cache.after(cursor?))
        })?;
        self.seen = Some((history, Some(events.last()?.version)));
        Some(events)
    }

    pub async fn has_news(&self) {
        let differs = |state: &State| (self.seen != Some(position(state))).then_some(());
        self.view.until(differs).await;
    }

    /// Whether the server has given the list, or has said that there is no such resource.
    pub fn has_answer(&self) -> bool {
        (self.view).read(|state| state.contents.version().is_some() && !state.metadata.is_denied())
    }

    /// Whether the server has refused the list. Then its rows say nothing.
    pub fn is_refused(&self) -> bool {
        self.view.read(|state| state.metadata.refusal.is_some())
    }

    /// Whether a client is watching the list.
    pub fn is_watched(&self) -> bool {
        self.view.read(|state| state.demand.is_watched())
    }

    /// Whether a boot would find the list.
    pub fn persisted(&self) -> Result<(), NotStored> {
        self.view.persisted().map(drop)
    }

    /// Removes the list from the store.
    pub fn discard(self) {
        self.view.close_watchers();
        self.view.discard();
    }

    pub(super) fn version(&self) -> Option<Version> {
        self.seen?.1
    }

    pub(super) fn view(&self) -> &Arc<View> {
        &self.view
    }
}

fn position(state: &State) -> Position {
    (state.demand.history(), state.contents.changed())
}

pub fn now(cache: &Cache, resource: Resource, selection: Selection) -> Lister {
    let view = cache
        .views
        .get_or_create(ViewKey::of_node(resource, selection));
    Lister { view, seen: None }
}

/// The same, once the file that would hold the view has been read.
pub async fn observe(cache: &Cache, resource: Resource, selection: Selection) -> Lister {
    let view = cache.view(ViewKey::of_node(resource, selection)).await;
    Lister { view, seen: None }
}

/// Keeps a view followed for as long as this runs, asking ever more rarely while it is refused.
pub async fn keep_followed(
    cache: Arc<Cache>,
    resource: Resource,
    selection: Selection,
) -> Infallible {
    let (mut backoff, mut link) = (Backoff::new(FIRST_PAUSE), cache.upstream.changes());
    let key = ViewKey::of_node(resource, selection);
    loop {
        let _ = link.wait_for(|link| link.serves(&Credential::Node)).await;
        let view = cache.view(key.clone()).await;
        let mut watcher = Watcher::following(view.clone());
        let want = Want {
            watch: true,
            ..Want::ANY_STATE
        };
        let target = ListWatch::new(&cache, &view, &NODE);
        let stands = !view.is_bypassed()
            && matches!(
                Box::pin(confirm::view(target, want, None)).await,
                Ok(_) | Err(Unconfirmed::NoAnswer(_))
            );
        if stands
            && !view.is_refused()
            && let Some(version @ 1..) = view.version()
        {
            backoff.reset();
            watcher.start_after(version);
            while let Step::Events(_) | Step::Bookmark = watcher.next().await {}
        }
        drop((watcher, view));
        tokio::time::sleep(backoff.pause(LONGEST_PAUSE)).await;
    }
}
