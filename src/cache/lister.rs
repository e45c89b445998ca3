//! The node's views, for the agent's own use.

use std::sync::Arc;
use std::time::Duration;

use super::key::ViewKey;
use super::view::{Content, State, View};
use super::{Cache, Step, Unconfirmed, Want, Watcher};
use crate::api::Version;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::auth::NODE;
use crate::store::StoreError;
use crate::upstream::{Backoff, Credential};

const FIRST_PAUSE: Duration = Duration::from_secs(4);
/// On a stock cluster the node may not read these, or they do not exist, and that may never change.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// A look at a view, which neither fills it nor keeps it followed.
pub struct Lister {
    view: Arc<View>,
    /// `None` until the first look.
    seen: Option<Option<Version>>,
}

impl Lister {
    /// What the view holds, or that it holds nothing, if that is news.
    pub fn news(&mut self) -> Option<Option<Content>> {
        self.view.read(|state| {
            let news = self.seen.replace(changed(state)) != Some(changed(state));
            news.then(|| state.contents.content())
        })
    }

    /// Reports that the news could not be read.
    pub fn store_failed(&mut self, cause: StoreError) {
        self.view.store_failed(cause);
        self.forget();
    }

    /// Makes what it holds news again.
    pub fn forget(&mut self) {
        self.seen = None;
    }

    pub async fn has_news(&self) {
        let differs = |state: &State| (self.seen != Some(changed(state))).then_some(());
        self.view.until(differs).await;
    }
}

pub(super) fn changed(state: &State) -> Option<Version> {
    state.contents.changed()
}

impl Cache {
    /// Waits until the file that would hold the view has been read.
    pub async fn observe(&self, resource: Resource, selection: Selection) -> Lister {
        Lister {
            view: self.view(ViewKey::of_node(resource, selection)).await,
            seen: None,
        }
    }

    /// Keeps a view followed for as long as this runs, asking ever more rarely while it is refused.
    pub async fn keep_followed(self: Arc<Self>, resource: Resource, selection: Selection) {
        let (mut backoff, mut link) = (Backoff::new(FIRST_PAUSE), self.upstream.changes());
        let key = ViewKey::of_node(resource, selection);
        loop {
            let _ = link.wait_for(|link| link.serves(&Credential::Node)).await;
            let view = self.view(key.clone()).await;
            let mut watcher = Watcher::following(view.clone());
            let want = Want {
                watch: true,
                ..Want::ANY_STATE
            };
            let stands = !view.is_bypassed()
                && matches!(
                    Box::pin(self.confirm(&view, &NODE, want, None)).await,
                    Ok(_) | Err(Unconfirmed::NoAnswer(_))
                );
            if let Some(version) = view
                .version()
                .filter(|&at| stands && at > 0 && !view.is_refused())
            {
                backoff.reset();
                watcher.start_after(version);
                while let Step::Events(_) | Step::Bookmark = watcher.next().await {}
            }
            drop((watcher, view));
            tokio::time::sleep(backoff.pause(LONGEST_PAUSE)).await;
        }
    }
}
