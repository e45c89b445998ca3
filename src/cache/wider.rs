//! Finds the stored lists that settle a narrower query of the identity that made them.

use std::cmp::Reverse;
use std::sync::Arc;

use super::index::Subset;
use super::key::ViewKey;
use super::view::View;
use super::{Cache, sharing};
use crate::api::media_type::MediaType;
use crate::api::object::split_key;
use crate::api::request::{Collection, Selection};
use crate::api::selector::Selector;
use crate::auth::Identity;
use crate::store::Tier;

/// Those in the client's favourite media type come first, and of them the newest.
pub(super) async fn views(
    cache: &Cache,
    identity: &Identity,
    asked: &Collection,
) -> Vec<(Arc<View>, Subset)> {
    let key = ViewKey::new(identity, asked, &asked.media_types[0]);
    // kubelet deletes what its lists lack, so only the boot file may answer those.
    if key.role(&cache.node).tier() == Tier::Boot || !asked.extra.is_empty() {
        return Vec::new();
    }
    cache.startup.ready(Tier::Bulk).await;
    let mut views = cache.views.of(identity, &asked.resource);
    if let Some((shared, granted)) = sharing::granted(cache, identity, &asked.resource).await
        && granted
            .iter()
            .any(|it| it.narrowed_to(&asked.selection).is_some())
    {
        views.push(shared);
    }
    let preference = |view: &View| {
        asked
            .media_types
            .iter()
            .position(|it| *it == view.key.media_type)
    };
    views.retain(|view| {
        view.read(|state| state.contents.listed_version().is_some())
            && preference(view).is_some()
            && view.key.extra.is_empty()
            && !view.is_refused()
            && view.withheld(identity).is_none()
    });
    views.sort_by_key(|view| (preference(view), Reverse(view.version())));
    let mut wider = Vec::new();
    for view in views {
        if let Some(subset) = subset(&view, &asked.selection)
            && (asked.selection.namespace.is_empty() || may_have_namespaces(&view).await)
        {
            wider.push((view, subset));
        }
    }
    wider
}

fn subset(view: &View, asked: &Selection) -> Option<Subset> {
    let (resource, selection) = (&view.key.resource, view.key.selection.narrowed_to(asked)?);
    let selector = match view.key.media_type {
        MediaType::Full => Selector::parse_for_snapshot(resource, &selection)?,
        _ => Selector::parse(resource, &selection).filter(Selector::needs_only_metadata)?,
    };
    Some(Subset {
        selection,
        selector,
    })
}

/// The server answers 404 for a namespace of a resource that has none.
async fn may_have_namespaces(view: &View) -> bool {
    let Some(content) = view.content() else {
        return false;
    };
    let first = content.rows.after(None).await;
    first.is_ok_and(|rows| {
        rows.first()
            .is_none_or(|row| !split_key(&row.key).0.is_empty())
    })
}
