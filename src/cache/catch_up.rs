//! Answers "the latest state" from a followed view, which only its reflector may write.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::ListWatch;
use super::failure::Failure;
use super::index::{Candidates, Subset};
use super::key::ViewKey;
use super::pager::{Paged, Pager};
use super::view::{Content, View};
use crate::api::media_type::MediaType;
use crate::api::object::Object;
use crate::store::{Row, StoreError};

/// Covers a commit that is about to be given up on.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(6);

/// Lists on the server, and waits until the view has reached that version or holds the same
/// objects. A quiet view never reaches it, since versions count every change in the cluster.
/// `None` if neither happens. With a `subset`, only that is listed, and only that is the latest.
pub(super) async fn to_latest(
    target: ListWatch<'_>,
    subset: Option<&Subset>,
) -> Result<Option<Content>, Failure> {
    let ListWatch { cache, view, .. } = target;
    let hasher = RandomState::new();
    // Names and versions are all that is compared. An aggregated API may not give those alone.
    let key = &view.key;
    let is_worth_it = subset.is_some() || key.resource.is_built_in();
    let narrow = is_worth_it.then(|| {
        let key = ViewKey {
            media_type: MediaType::Metadata,
            selection: subset.map_or(&key.selection, |it| &it.selection).clone(),
            ..ViewKey::clone(key)
        };
        View::temporary(key)
    });
    let _waiter = narrow.as_deref().map(View::waiter);
    let listed_view = narrow.as_ref().unwrap_or(view);
    let mut pager = Pager::new(ListWatch::new(cache, listed_view, target.caller), None);
    // Sums of hashes do not depend on order. A page that comes twice spoils it, and costs a relist.
    let mut listed: u64 = 0;
    loop {
        match pager.next().await? {
            Paged::Item(item) => {
                listed = listed.wrapping_add(hasher.hash_one((&*item.key, item.version)))
            }
            Paged::Restart => listed = 0,
            Paged::Pause => {}
            Paged::End => break,
        }
    }
    let (first, version) = pager.versions.unwrap_or_default();
    // Waiting for the watch is worth only as much as a list would take.
    let listing = view.size() as f64 / cache.upstream.measured().1;
    let deadline = Instant::now() + CATCH_UP_TIMEOUT.max(Duration::from_secs_f64(listing));
    loop {
        let content = view.content().ok_or(StoreError::Gone)?;
        if content.head.version >= version {
            return Ok(Some(content));
        }
        let mut held: u64 = 0;
        let hash = |key: &str, json: &[u8]| {
            let version = Object::parse(json).unwrap_or_default().metadata.version();
            hasher.hash_one((key, version))
        };
        let selector = subset.map(|it| &it.selector);
        let rows = Candidates::of(view, &content, selector).await?;
        let add = |row: &Row| {
            if selector.is_none_or(|it| it.matches(&row.key, &row.value)) {
                held = held.wrapping_add(hash(&row.key, &row.value));
            }
        };
        rows.for_each(add).await?;
        if held == listed && first == version {
            if subset.is_none() {
                let from = content.head.version;
                view.update_quietly(|state| state.contents.note_unchanged(from, version));
            }
            return Ok(Some(content.at(version)));
        }
        let moved = view
            .until(|state| (state.contents.version() != Some(content.head.version)).then_some(()));
        let pause = deadline.min(Instant::now() + CATCH_UP_TIMEOUT);
        let has_moved = timeout_at(pause, moved).await.is_ok();
        // The server has left nothing unanswered, so it must not be taken for silent.
        cache.client.progressed();
        if !has_moved && pause == deadline {
            return Ok(None);
        }
    }
}
