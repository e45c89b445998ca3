//! Asks the server again for what is withheld or lost, so that the next outage finds it usable even if no
//! client has asked since.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep_until;

use super::confirm::{self, Want};
use super::entry::{self, CacheEntry};
use super::view::{Phase, SEEDED, SyncRequest, View};
use super::{Cache, ListWatch, get, refill, rights};

use crate::auth::{Caller, Identity};
use crate::host::next_tick;
use crate::store::Durability;
use crate::upstream::Credential;

const INTERVAL: Duration = Duration::from_secs(30);
/// How many of one identity's views are listed each time, the last used first.
const LISTS: usize = 8;
/// A large view is listed no more often than this for its own sake.
const LARGE_VIEW_INTERVAL: Duration = Duration::from_secs(600);

pub async fn run(cache: Arc<Cache>) {
    cache.loaded().await;
    cache.inventory.loaded().await;
    refill::find_losses(&cache);
    let mut link = cache.upstream.changes();
    loop {
        let mut identities = entry::identities(&cache);
        identities.extend(cache.auth.grants.identities());
        identities.extend(cache.auth.write_rights.identities());
        identities.extend(cache.inventory.losers());
        cache
            .rights
            .retain(|identity| identities.contains(identity));
        if link.borrow_and_update().serves(&Credential::Node) {
            cache.cluster.checked().await;
            for identity in &identities {
                Box::pin(refresh_all(&cache, identity)).await;
            }
            refill::take_inventory(&cache);
        }
        tokio::select! {
            _ = link.changed() => {}
            () = cache.relist_needed.notified() => {}
            () = sleep_until(next_tick(INTERVAL)) => {}
        }
    }
}

/// The server has gone back in time, as after a restore. It soon passes the versions of what
/// else is stored, which could then not tell.
pub(super) fn invalidate_all(cache: &Cache, but: Option<&View>) {
    for identity in entry::identities(cache) {
        for entry in entry::all_of(cache, &identity) {
            let is_suspect = match &entry {
                CacheEntry::View(view) => {
                    but.is_none_or(|witness| witness.key != view.key)
                        && view.version() > Some(SEEDED)
                }
                CacheEntry::Record(key) => !key.resource.plural.is_empty(),
            };
            if is_suspect {
                if let CacheEntry::View(view) = &entry {
                    // It is listed anew: at once if it has a reflector, and else before it is next followed.
                    let relist = (view.phase() != Phase::Idle).then_some(SyncRequest::Relist);
                    view.update(|state| state.status.request(relist));
                }
                entry::mark(cache, &entry, Durability::Now, |metadata| {
                    metadata.invalidated = true;
                    true
                });
            }
        }
    }
    cache.relist_needed.notify_one();
}

/// Brings a view to the server's latest state.
pub(super) async fn view(cache: &Arc<Cache>, view: &Arc<View>, caller: &Caller) {
    let want = Want {
        latest: true,
        ..Want::ANY_STATE
    };
    if !view.is_bypassed() && cache.upstream.link().serves(&caller.credential) {
        let _ = confirm::view(ListWatch::new(cache, view, caller), want, None).await;
    }
}

async fn refresh_all(cache: &Arc<Cache>, identity: &Identity) {
    let caller = cache.auth.caller_of(identity).await;
    let caller = caller.or_else(|| cache.rights.last_caller(identity));
    refill::fetch(cache, identity, caller.as_ref()).await;
    let Some(caller) = caller else {
        return;
    };
    rights::review_when_due(cache, &caller).await;
    let mut entries = entry::all_of(cache, identity);
    entries.retain(|entry| {
        entry::has_metadata(cache, entry, |metadata, version| {
            (metadata.invalidated || metadata.is_outdated(version)) && !metadata.is_denied()
        })
    });
    let mut views = Vec::new();
    for entry in entries {
        match entry {
            CacheEntry::View(view) => views.extend(is_worth_a_list(&view).then_some(view)),
            CacheEntry::Record(key) => get::refetch(cache, &caller, &key).await,
        }
    }
    views.sort_by_key(|view| Reverse(view.last_used()));
    for view in views.iter().take(LISTS) {
        self::view(cache, view, &caller).await;
    }
}

fn is_worth_a_list(view: &View) -> bool {
    let is_large = view.is_large();
    view.read(|state| {
        let was_just_listed = is_large && state.contents.was_listed_within(LARGE_VIEW_INTERVAL);
        match state.status.phase() {
            // A reflector lists such a view by itself.
            phase if state.metadata.invalidated => phase == Phase::Idle,
            // It did not fit the store, and may never. Its next client will find out.
            Phase::Idle if state.status.was_bypassed() => false,
            _ => !was_just_listed,
        }
    })
}
