//! Decides how a list or a watch is answered.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;

use super::catch_up::Part;
use super::confirm::{Confirmation, Want};
use super::entry::CacheEntry;
use super::failure::{Failure, unanswered};
use super::key::{ViewKey, is_replicated};
use super::view::{Content, IMPORTED, Phase, Stale, State, View};
use super::{Cache, Watcher, reflector};
use crate::api::body::Reply;
use crate::api::request::{Collection, List, Start, VersionMatch, Watch};
use crate::api::{Version, status};
use crate::auth::{Caller, Identity};
use crate::store::{StoreError, Tier};
use crate::upstream::Patience;

/// Clients poll large collections with a tiny limit, just to see that they are there. Such a list
/// refreshes its view only this often.
const PEEK_LIMIT: u64 = 10;
const PEEK_REFRESH: Duration = Duration::from_secs(3600);

pub const NEVER_STORED: &str = "Leases are never stored";
const NO_ROOM: &str = "the store has no room for it";
const TOO_MANY: &str = "its identity has too many lists and watches in use";

pub enum Outcome<T> {
    Serve(T),
    Reply(Reply),
    /// Only the server can answer. The view stays followed while the watcher is held.
    Forward(Option<Watcher>),
    /// Only the server can answer, so offline nobody can; and why.
    Uncovered(&'static str),
}

impl<T> Outcome<T> {
    /// What is to be served, or else the outcome as it stands.
    pub fn served<U>(self) -> Result<T, Outcome<U>> {
        match self {
            Self::Serve(served) => Ok(served),
            Self::Uncovered(reason) => Err(Outcome::Uncovered(reason)),
            Self::Reply(reply) => Err(Outcome::Reply(reply)),
            Self::Forward(watcher) => Err(Outcome::Forward(watcher)),
        }
    }
}

/// A state to be sent as a list.
pub struct Listing {
    view: Arc<View>,
    pub content: Content,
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

impl Cache {
    /// `part` is what the client is shown, if the view is a shared one.
    pub async fn list(
        self: &Arc<Self>,
        caller: &Caller,
        list: &List,
        part: Option<Part<'_>>,
    ) -> Outcome<Listing> {
        if let Some(reason) = self.uncovered(caller, &list.collection) {
            return Outcome::Uncovered(reason);
        }
        let (view, online) = self
            .choose_view(
                caller,
                &list.collection,
                list.version_match == VersionMatch::Latest,
            )
            .await;
        let peek = list.limit.is_some_and(|limit| limit <= PEEK_LIMIT)
            && view.is_large()
            && view.read(|state| {
                state
                    .listed_at
                    .is_some_and(|at| at.elapsed() < PEEK_REFRESH)
            });
        let exact = matches!(list.version_match, VersionMatch::Exactly(_))
            && view.read(|state| state.shown.is_some());
        if online && (peek || exact) && view.role.tier() == Tier::Bulk {
            return Outcome::Forward(None);
        }
        // Its client is about to watch, and following resumes where a snapshot would be listed anew.
        let _following = (list.version_match != VersionMatch::Latest && self.can_resume(&view))
            .then(|| Watcher::new(view.clone()));
        match self
            .content(&view, caller, online, Some(list.version_match), false, part)
            .await
        {
            Err(Outcome::Reply(reply))
                if online
                    && reply.status() == StatusCode::GONE
                    && view.role.tier() == Tier::Bulk =>
            {
                Outcome::Forward(None)
            }
            Ok(content) => {
                if caller.identity != Identity::Node {
                    self.commit_for(&CacheEntry::View(view.clone()), &caller.identity)
                        .await;
                }
                Outcome::Serve(Listing { view, content })
            }
            Err(outcome) => outcome,
        }
    }

    /// The state that an earlier page of this list came from, if the caller could have a first page.
    pub async fn continue_list(
        self: &Arc<Self>,
        caller: &Caller,
        collection: &Collection,
        id: (u64, u64),
        version: Version,
    ) -> Outcome<Listing> {
        let changed = || {
            Outcome::Reply(status::expired(
                "the list that this continue token belongs to has changed; start it again without the token",
            ))
        };
        if self.uncovered(caller, collection).is_some() {
            return changed();
        }
        let (mut view, online) = self.choose_view(caller, collection, false).await;
        let checked = match online {
            false => Confirmation::NoAnswer(self.upstream.obstacle().into()),
            true => self.confirm_right(&view, caller).await,
        };
        // The first page may have been served offline, in another form.
        for form in &collection.forms {
            let other = self
                .existing_view(&ViewKey::new(&caller.identity, collection, form))
                .await;
            view = other
                .filter(|it| it.paged(id, version).is_some())
                .unwrap_or(view);
        }
        let stale = match checked {
            Confirmation::Confirmed(_) | Confirmation::Forward => None,
            Confirmation::Refused(Failure::Refused(reply)) => {
                commit_refusal(&view).await;
                return Outcome::Reply(*reply);
            }
            Confirmation::Refused(failure) | Confirmation::NoAnswer(failure) => {
                match self.stored_content(&view, caller, failure, true).await {
                    Ok(content) => content.stale,
                    Err(reply) => return Outcome::Reply(reply),
                }
            }
        };
        match view.paged(id, version) {
            Some(content) if self.is_this_cluster().await => {
                let content = Content { stale, ..content };
                Outcome::Serve(Listing { view, content })
            }
            _ => changed(),
        }
    }

    /// The content is the state that the watch starts from, or for one that starts after a
    /// version, just the view's current one.
    pub async fn watch(
        self: &Arc<Self>,
        caller: &Caller,
        watch: &Watch,
    ) -> Outcome<(Watcher, Content)> {
        if let Some(reason) = self.uncovered(caller, &watch.collection) {
            return Outcome::Uncovered(reason);
        }
        let (view, online) = self.choose_view(caller, &watch.collection, false).await;
        let followable = view.key.can_be_followed();
        let is_wanted = view.read(|state| state.watchers > 0 || state.needed);
        let (version_match, after) = match watch.start {
            Start::After(version) => (None, Some(version)),
            // Not quite the latest state, but informers start so, and could otherwise share nothing.
            Start::State {
                version_match: VersionMatch::Latest,
                end_marked: true,
            } if followable && (is_wanted || self.can_resume(&view)) => {
                (Some(VersionMatch::NotOlderThan(0)), None)
            }
            Start::State { version_match, .. } | Start::Now(version_match) => {
                (Some(version_match), None)
            }
        };
        if online && !followable {
            // The list is for an outage to come.
            if after.is_none() || view.read(|state| state.shown.is_none()) {
                let _ = self
                    .content::<()>(&view, caller, online, version_match, false, None)
                    .await;
            }
            return Outcome::Forward(None);
        }

        let mut watcher = Watcher::new(view.clone());
        let content = match self
            .content(&view, caller, online, version_match, true, None)
            .await
        {
            Ok(content) if content.head.version > 0 => content,
            Ok(_) => return Outcome::Uncovered("its resource has no numeric versions"),
            Err(outcome) => return outcome,
        };
        let cursor = after.unwrap_or(content.head.version);
        // The server may still have what came before the view. kubelet must relist instead, since
        // what it is shown has to be on flash; and so must whoever was shown an import.
        if online
            && cursor != IMPORTED
            && view.role.tier() == Tier::Bulk
            && view.read(|state| cursor < state.watch_cache.origin)
            && self.upstream.link().serves(&caller.credential)
        {
            return Outcome::Forward(Some(watcher));
        }
        if online && cursor > content.head.version && view.read(|state| state.breaks > 0) {
            let reached = self.check_reached(&view, caller, cursor, None).await;
            if reached
                .is_err_and(|failure| failure.reply().is_some_and(status::is_version_too_large))
            {
                return Outcome::Reply(status::expired(&format!(
                    "resource version {cursor} is from a history that the API server no longer has"
                )));
            }
        }
        watcher.start_after(cursor);
        if followable {
            view.update(|state| {
                if !online {
                    state.caller = caller.clone();
                }
                reflector::start(self, &view, state);
            });
        } else {
            watcher.end_when_online(self.upstream.clone(), caller.credential.clone());
        }
        Outcome::Serve((watcher, content))
    }

    /// Why no view can answer this.
    fn uncovered(&self, caller: &Caller, collection: &Collection) -> Option<&'static str> {
        let key = ViewKey::new(&caller.identity, collection, &collection.forms[0]);
        if !is_replicated(&collection.resource) {
            Some(NEVER_STORED)
        } else {
            (!self.admits_view(&key)).then_some(TOO_MANY)
        }
    }

    /// Whether it is a shared view that is stored. Those are the large ones.
    fn can_resume(&self, view: &View) -> bool {
        self.sharing.is_shared(&view.key) && view.read(State::version) > Some(0)
    }

    /// The view in the client's favourite form, or offline, in the first form that is stored.
    async fn choose_view(
        &self,
        caller: &Caller,
        collection: &Collection,
        latest: bool,
    ) -> (Arc<View>, bool) {
        let favourite = self
            .view(ViewKey::new(
                &caller.identity,
                collection,
                &collection.forms[0],
            ))
            .await;
        let mut stored = None;
        for form in &collection.forms {
            let key = ViewKey::new(&caller.identity, collection, form);
            stored = (self.existing_view(&key).await)
                .filter(|view| view.read(|state| state.shown.is_some()));
            if stored.is_some() {
                break;
            }
        }
        let patience = match stored {
            None => Patience::Full,
            Some(_) if latest => Patience::Brief,
            Some(_) => Patience::Boot,
        };
        let online = self
            .upstream
            .is_online(&caller.credential, self.cluster_patience(patience))
            .await;
        let view = stored.filter(|_| !online).unwrap_or(favourite);
        view.update_quietly(|state| state.marks.used = self.next_use());
        (view, online)
    }

    /// The state to serve; with no `freshness`, the client wants only events.
    async fn content<T>(
        self: &Arc<Self>,
        view: &Arc<View>,
        caller: &Caller,
        online: bool,
        version_match: Option<VersionMatch>,
        watch: bool,
        part: Option<Part<'_>>,
    ) -> Result<Content, Outcome<T>> {
        let (oldest, exact) = match version_match {
            Some(VersionMatch::NotOlderThan(version)) => (version, false),
            Some(VersionMatch::Exactly(version)) => (version, true),
            Some(VersionMatch::Latest) | None => (0, false),
        };
        let version = view.read(State::version).unwrap_or(0);
        let outdated = view.read(|state| state.marks.is_outdated_for(&caller.identity, version));
        let latest = version_match == Some(VersionMatch::Latest)
            || oldest > version
            || (outdated && version_match.is_some());
        let confirmation = if !online {
            Confirmation::NoAnswer(self.upstream.obstacle().into())
        } else if view.read(|state| state.bypassed_until(tokio::time::Instant::now()).is_some()) {
            return Err(self.unstored(view));
        } else {
            self.confirm(
                view,
                caller,
                Want {
                    state: version_match.is_some(),
                    latest,
                    watch,
                    part,
                },
            )
            .await
        };
        let content = match confirmation {
            Confirmation::Confirmed(content) => content
                .or_else(|| view.read(State::content))
                .ok_or(Outcome::Forward(None))?,
            Confirmation::Forward => return Err(Outcome::Forward(None)),
            Confirmation::Refused(Failure::Store(StoreError::NoRoom)) => {
                return Err(self.unstored(view));
            }
            Confirmation::Refused(failure) => {
                commit_refusal(view).await;
                return Err(refused(view, failure, watch));
            }
            Confirmation::NoAnswer(failure) => self
                .stored_content(view, caller, failure, version_match.is_some())
                .await
                .map_err(Outcome::Reply)?,
        };
        let head = &content.head;
        if oldest > head.version {
            Err(Outcome::Reply(status::version_too_large(
                oldest,
                head.version,
            )))
        } else if exact && oldest < head.changed {
            Err(Outcome::Reply(status::version_too_old(
                oldest,
                head.changed,
            )))
        } else if exact {
            let head = Arc::new(super::view::Head {
                version: oldest,
                ..head.as_ref().clone()
            });
            Ok(Content { head, ..content })
        } else {
            Ok(content)
        }
    }

    /// What stands in for the server's answer. Without `state`, none of its objects will be sent.
    async fn stored_content(
        &self,
        view: &View,
        caller: &Caller,
        failure: Failure,
        state: bool,
    ) -> Result<Content, Reply> {
        if !self.is_this_cluster().await {
            return Err(super::cluster::in_doubt());
        }
        let stale = self.staleness(view).await;
        if let Some(refusal) = view.read(|state| state.marks.refusal.clone()) {
            return Err(stale.mark(refusal.reply()));
        }
        let unanswered = || unanswered(failure.reply().cloned(), &failure.to_string());
        let content = view.read(State::content).ok_or_else(unanswered)?;
        // Events are never older than what the client has, but it may have lost the right to them.
        let matters = state || view.read(|state| state.marks.unreviewed);
        match view.withheld(&caller.identity).filter(|_| matters) {
            Some(reason) => Err(status::unavailable(&format!("{failure}, and {reason}"))),
            None => Ok(Content {
                stale: Some(stale),
                ..content
            }),
        }
    }

    pub(super) async fn staleness(&self, view: &View) -> Stale {
        let floor = &self.auth.floor;
        let confirmed =
            match view.read(|state| (state.phase, state.marks.followed, state.marks.confirmed)) {
                (Phase::Live, ..) => floor.last_heard(),
                (_, true, confirmed) => confirmed.max(floor.earlier_run().await),
                (_, false, confirmed) => confirmed,
            };
        Stale { confirmed }
    }

    /// A pod that is about to be answered by the server alone will then have had something newer.
    fn unstored<T>(&self, view: &Arc<View>) -> Outcome<T> {
        if view.key.identity != Identity::Node {
            self.outdate(&CacheEntry::View(view.clone()), &view.key.identity, None);
        }
        Outcome::Uncovered(NO_ROOM)
    }
}

/// One that is repeated offline is an answer, and on flash first like any other.
async fn commit_refusal(view: &View) {
    let kept = |state: &State| state.marks.refusal.as_ref().and(state.set.clone());
    if let Some(set) = view.read(kept) {
        set.commit().await;
    }
}

/// The reflector asked in its own words. Where the server would word its refusal differently for the
/// client's, it is asked again; but not for what kubelet may see only from flash.
fn refused<T>(view: &View, failure: Failure, watch: bool) -> Outcome<T> {
    match failure {
        Failure::Refused(reply) if view.role.tier() == Tier::Boot => Outcome::Reply(*reply),
        Failure::Refused(reply) if !watch && matches!(reply.status().as_u16(), 401 | 403 | 404) => {
            Outcome::Reply(*reply)
        }
        Failure::Refused(reply) if reply.status() == StatusCode::FORBIDDEN => {
            Outcome::Uncovered("it may watch but not list")
        }
        Failure::Garbled(_) => Outcome::Uncovered("the server's answer is not a list"),
        _ => Outcome::Forward(None),
    }
}
