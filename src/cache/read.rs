//! One list or watch of one view. It reports facts and takes single steps; `proxy::plan` decides.

use std::sync::Arc;
use std::time::Duration;

use super::confirm::{self, Unconfirmed, Want};
use super::entry::{self, CacheEntry};
use super::failure::Failure;
use super::index::{Candidates, Subset};
use super::key::ViewKey;
use super::quota::pods;
use super::view::{Content, Page, View};
use super::{Cache, ListWatch, Watcher, monotonic, recall, reflector, sharing, wider};
use crate::api::Version;
use crate::api::body::Reply;
use crate::api::media_type::MediaType;
use crate::api::request::{Collection, Selection};
use crate::api::selector::Selector;
use crate::auth::{self, Access, Caller, Identity, Verb};
use crate::store::{StoreError, Tier};

/// For how long a list of a large view counts as recent.
const RECENT: Duration = Duration::from_secs(3600);

/// Which view a request is answered from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The node's view of the whole resource, which all clients read.
    Shared,
    /// The caller's view of just what it asks for.
    Own,
    /// One that the caller has read, and that holds all that it asks for now.
    Wider,
}

/// How a view stands for one request.
#[derive(Clone, Copy, Debug)]
pub struct ViewFacts {
    pub source: Source,
    /// It is in the boot file, so what its clients see must be on flash first.
    pub for_boot: bool,
    /// It is a Table, which is never followed.
    pub is_table: bool,
    pub version: Option<Version>,
    /// Where its watch cache began.
    pub origin: Version,
    /// It is stored in some media type that the client accepts.
    pub is_stored: bool,
    pub is_large_and_recent: bool,
    pub is_followed: bool,
    /// It is watched, or pinned.
    pub is_wanted: bool,
    /// It is a shared view that is stored. Those are the large ones.
    pub can_resume: bool,
    /// The identity in whose name it is read has had something newer.
    pub is_outdated: bool,
    /// For a shared view: the node was lately refused it.
    pub sharing_paused: bool,
    /// For a shared view: the client has had something newer.
    pub outdated_for_client: bool,
    /// For a shared view: the client's own view is newer, or holds a refusal.
    pub own_view_prevails: bool,
}

impl ViewFacts {
    pub const ABSENT: Self = Self {
        source: Source::Own,
        for_boot: false,
        is_table: false,
        version: None,
        origin: 0,
        is_stored: false,
        is_large_and_recent: false,
        is_followed: false,
        is_wanted: false,
        can_resume: false,
        is_outdated: false,
        sharing_paused: false,
        outdated_for_client: false,
        own_view_prevails: false,
    };
}

/// Why nothing stored can stand in for the server's answer.
#[derive(Debug)]
pub enum Unavailable {
    Absent,
    /// What the server last said in its place.
    Refused(Box<Reply>),
    Withheld(&'static str),
    /// The store may be another cluster's.
    OtherCluster,
    /// The state from which a list's earlier pages came is gone.
    PageGone,
}

pub struct Read<'a> {
    cache: &'a Arc<Cache>,
    client: &'a Caller,
    asked: &'a Collection,
    page: Option<Page>,
    source: Source,
    view: Arc<View>,
    /// The view in the first of the client's media types that is stored.
    stored: Option<Arc<View>>,
    subset: Option<Subset>,
    watcher: Option<Watcher>,
    content: Option<Content>,
}

/// A state to be sent as a list, or at the start of a watch.
pub struct Listing {
    view: Arc<View>,
    pub content: Content,
    pub rows: Candidates,
    /// To be applied to the rows.
    pub selector: Option<Selector>,
}

impl Listing {
    /// Holds this state for a list's next page.
    pub fn keep_for_paging(&self) {
        self.view.keep_for_paging(&self.content);
    }

    /// Reports that the rows could not be read.
    pub fn store_failed(&self, cause: StoreError) {
        self.view.store_failed(cause);
    }
}

impl<'a> Read<'a> {
    /// `None` if there is no such view, and no room or no case for one.
    pub async fn open(
        cache: &'a Arc<Cache>,
        client: &'a Caller,
        asked: &'a Collection,
        page: Option<Page>,
        source: Source,
    ) -> Option<Self> {
        let key = |media_type: &MediaType| ViewKey::new(&client.identity, asked, media_type);
        let (view, subset) = match source {
            Source::Shared => {
                let is_plain = asked.media_types[0] == MediaType::Full && asked.extra.is_empty();
                (is_plain && cache.is_shared_resource(&asked.resource)).then_some(())?;
                let selector = Selector::parse(&asked.resource, &asked.selection)?;
                let selection = asked.selection.clone();
                let subset = Subset {
                    selection,
                    selector,
                };
                (
                    cache.view(ViewKey::whole(&asked.resource)).await,
                    Some(subset),
                )
            }
            Source::Own if !pods::admits_view(cache, &key(&asked.media_types[0])) => return None,
            Source::Own => (cache.view(key(&asked.media_types[0])).await, None),
            Source::Wider => {
                let wider = Box::pin(wider::views(cache, &client.identity, asked)).await;
                wider
                    .into_iter()
                    .next()
                    .map(|(view, it)| (view, Some(it)))?
            }
        };
        let mut stored = Some(view.clone()).filter(|view| !view.is_absent());
        for media_type in &asked.media_types[1..] {
            if stored.is_none() && source == Source::Own {
                stored =
                    (cache.existing_view(&key(media_type)).await).filter(|view| !view.is_absent());
            }
        }
        Some(Self {
            cache,
            client,
            asked,
            page,
            source,
            view,
            stored,
            subset,
            watcher: None,
            content: None,
        })
    }

    /// In whose name the server is asked.
    pub fn caller(&self) -> &'a Caller {
        match self.source {
            Source::Shared => &auth::NODE,
            Source::Own | Source::Wider => self.client,
        }
    }

    pub fn facts(&self) -> ViewFacts {
        let (view, sharing) = (&self.view, &self.cache.sharing);
        let own = self.own_copy();
        let (version, is_large) = (view.version(), view.is_large());
        let own_view_prevails = own.is_some_and(|own| own.version() > version || own.is_refused());
        let is_followed = view.is_followed();
        view.read(|state| {
            let is_outdated_for = |reader: &Caller| {
                (state.metadata).is_outdated_for(&reader.identity, version.unwrap_or(0))
            };
            ViewFacts {
                source: self.source,
                for_boot: view.role.tier() == Tier::Boot,
                is_table: !view.key.can_be_followed(),
                version,
                origin: state.watch_cache.origin,
                is_stored: self.stored.is_some(),
                is_large_and_recent: is_large && state.contents.was_listed_within(RECENT),
                is_followed,
                is_wanted: state.demand.is_wanted(),
                can_resume: view.is_shared() && version > Some(0),
                is_outdated: is_outdated_for(self.caller()),
                sharing_paused: sharing.is_paused(&view.key.resource),
                outdated_for_client: is_outdated_for(self.client),
                own_view_prevails,
            }
        })
    }

    /// Whether the client may read its part of a shared view.
    pub async fn authorize(&self, verb: Verb) -> bool {
        let access = Access {
            resource: &self.asked.resource,
            selection: &self.asked.selection,
            verb,
        };
        self.cache.auth.grants.allow(self.client, &access).await
    }

    /// Leaves a shared view to its clients' own for a while.
    pub fn pause_sharing(&self) {
        let had_it = self.view.version() > Some(0);
        self.cache.sharing.pause(&self.asked.resource, had_it);
    }

    /// Offline, the media type that is stored is better than the client's favourite.
    pub fn choose_media_type(&mut self, online: bool) {
        if let Some(stored) = self.stored.as_ref().filter(|_| !online) {
            self.view = stored.clone();
        }
        let used = self.cache.next_use();
        self.view.update_quietly(|state| state.metadata.used = used);
    }

    /// Has the view followed for as long as this lasts.
    pub fn follow(&mut self) {
        self.watcher = Some(Watcher::following(self.view.clone()));
    }

    pub fn into_watcher(self) -> Option<Watcher> {
        self.watcher
    }

    /// Loads a state that the server has just confirmed.
    pub async fn confirm(&mut self, want: Want) -> Result<&Content, Unconfirmed> {
        let (cache, view) = (self.cache, &self.view);
        let target = ListWatch::new(cache, view, self.caller());
        let subset = (self.subset.as_ref()).filter(|it| it.selection != Selection::default());
        let confirmation = match self.page {
            Some(_) => Box::pin(confirm::right(target)).await,
            None if view.is_bypassed() => Err(Unconfirmed::Refused(StoreError::NoRoom.into())),
            None => confirm::view(target, want, subset).await,
        };
        match &confirmation {
            // The server alone will answer, and the pod will then have had something newer.
            Err(Unconfirmed::Refused(Failure::Store(StoreError::NoRoom))) => {
                if view.key.identity != Identity::Node {
                    let entry = CacheEntry::View(view.clone());
                    monotonic::outdate(cache, &entry, &view.key.identity, None);
                }
            }
            // A refusal that is repeated offline is an answer, and on flash first like any other.
            Err(Unconfirmed::Refused(_)) => {
                if let Some(bucket) = view.bucket().filter(|_| view.is_refused()) {
                    bucket.commit().await;
                }
            }
            Ok(_) | Err(Unconfirmed::NoAnswer(_) | Unconfirmed::Unknown) => {}
        }
        let content = match (confirmation?, self.page) {
            (_, Some(page)) => Box::pin(self.find_page(page)).await,
            (content, None) => content.or_else(|| self.view.content()),
        };
        Ok(self.content.insert(content.ok_or(Unconfirmed::Unknown)?))
    }

    /// Loads what stands in for the server's answer. Without `state`, none of its objects will be sent.
    pub async fn load_stored(&mut self, state: bool) -> Result<&Content, Unavailable> {
        if !self.cache.cluster.is_this_cluster().await {
            return Err(Unavailable::OtherCluster);
        }
        let paged = match self.page {
            Some(page) => Some(self.find_page(page).await),
            None => None,
        };
        let (view, stale) = (&self.view, recall::staleness(self.cache, &self.view).await);
        if let Some(refusal) = view.read(|it| it.metadata.refusal.clone()) {
            return Err(Unavailable::Refused(Box::new(stale.mark(refusal.reply()))));
        }
        let current = view.content().ok_or(Unavailable::Absent)?;
        // Events are never older than what the client has, but it may have lost the right to them.
        let matters = state || view.read(|it| it.metadata.unreviewed);
        if let Some(reason) = view.withheld(&self.caller().identity).filter(|_| matters) {
            return Err(Unavailable::Withheld(reason));
        }
        let content = paged
            .unwrap_or(Some(current))
            .ok_or(Unavailable::PageGone)?;
        let stale = Some(stale);
        Ok(self.content.insert(Content { stale, ..content }))
    }

    /// The first page may have been served offline, in another media type or from a wider view.
    async fn find_page(&mut self, page: Page) -> Option<Content> {
        let (cache, identity) = (self.cache, &self.client.identity);
        let paged = |view: &View| view.read(|state| state.contents.paged(page));
        cache.cluster.is_this_cluster().await.then_some(())?;
        if self.source != Source::Own || paged(&self.view).is_some() {
            return paged(&self.view);
        }
        let mut views = Vec::new();
        for media_type in &self.asked.media_types {
            let view = cache
                .existing_view(&ViewKey::new(identity, self.asked, media_type))
                .await;
            views.extend(view.map(|view| (view, None)));
        }
        let wider = wider::views(cache, identity, self.asked).await;
        views.extend(wider.into_iter().map(|(view, subset)| (view, Some(subset))));
        (self.view, self.subset) = views.into_iter().find(|(view, _)| paged(view).is_some())?;
        paged(&self.view)
    }

    /// `false` only if the server says that it has not reached the version.
    pub async fn server_has_reached(&self, version: Version) -> bool {
        let target = ListWatch::new(self.cache, &self.view, self.caller());
        let reached = self.cache.client.check_reached(target, version, None);
        !reached.await.is_err_and(|it| it.is_version_too_large())
    }

    /// The loaded state, or the same rows `at` another version. `None` if they cannot be read.
    pub async fn into_list(mut self, at: Option<Version>) -> Option<Listing> {
        let identity = &self.caller().identity;
        if *identity != Identity::Node && self.page.is_none() {
            entry::commit_for(self.cache, &CacheEntry::View(self.view.clone()), identity).await;
        }
        self.content = self.content.map(|it| at.into_iter().fold(it, Content::at));
        self.into_listing(true).await
    }

    /// A watcher of the events after `cursor`, and the loaded state, which is sent first if `state`.
    pub async fn into_watch(
        mut self,
        cursor: Version,
        state: bool,
        online: bool,
    ) -> Option<(Watcher, Listing)> {
        let (cache, view, caller) = (self.cache, &self.view, self.caller());
        let mut watcher = if view.key.can_be_followed() && self.source != Source::Wider {
            let watcher = self.watcher.take();
            let watcher = watcher.unwrap_or_else(|| Watcher::following(view.clone()));
            if !online {
                view.update_quietly(|state| state.status.set_caller(caller));
            }
            reflector::start(cache, view);
            watcher
        } else {
            Watcher::until_online(
                view.clone(),
                cache.upstream.clone(),
                caller.credential.clone(),
            )
        };
        watcher.start_after(cursor);
        Some((watcher, self.into_listing(state).await?))
    }

    /// Rows that will not be read are not worth an index.
    async fn into_listing(self, is_read: bool) -> Option<Listing> {
        self.drop_own_copy();
        let (view, content) = (self.view, self.content?);
        let selector = self.subset.map(|subset| subset.selector);
        let rows = Candidates::of(&view, &content, selector.as_ref().filter(|_| is_read)).await;
        Some(Listing {
            rows: rows.inspect_err(|cause| view.store_failed(*cause)).ok()?,
            content,
            selector,
            view,
        })
    }

    /// The client's own view of what it now reads from a shared one. It is from before the resource
    /// was shared, or the client was allowed.
    fn own_copy(&self) -> Option<Arc<View>> {
        (self.source == Source::Shared).then_some(())?;
        sharing::own_view(self.cache, &self.client.identity, self.asked)
    }

    fn drop_own_copy(&self) {
        let is_idle =
            |own: &Arc<View>| own.bucket().is_some() && !own.read(|state| state.demand.is_wanted());
        if let Some(own) = self.own_copy().filter(is_idle) {
            entry::remove(self.cache, &CacheEntry::View(own));
        }
    }
}
