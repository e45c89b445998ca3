//! The cloud's truth, as far as this node's clients have asked for it.
//!
//! A [view](view) holds the answer to one list or watch, and a [record](record) the answer to one
//! get. Clients are served from them online and offline alike; an outage only means that no new
//! events arrive.

mod catch_up;
mod change;
mod cluster;
mod confirm;
mod encoding;
mod entry;
mod errors;
mod events;
mod failure;
mod get;
mod index;
mod inspect;
mod key;
mod labels;
mod lister;
mod marks;
mod monotonic;
mod overlap;
mod owners;
mod pacing;
mod pager;
mod persisted;
mod pins;
mod portion;
mod quota;
mod read;
mod recall;
mod record;
mod reflector;
mod refresh;
mod relist;
mod rights;
mod seats;
mod seeding;
mod sharing;
mod siblings;
mod stats;
mod view;
mod watch_cache;
mod watcher;
mod wider;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

pub use change::Change;
pub use cluster::in_doubt;
pub use confirm::{Unconfirmed, Want};
pub use failure::Failure;
pub use get::Fetch;
pub use inspect::{Entry, Query, inspect};
pub use key::is_replicated;
pub use lister::{Delta, Lister};
pub use owners::Orphans;
pub use persisted::NotStored;
pub use recall::Unreadable;
pub use read::{Listing, Read, Source, Unavailable, ViewFacts};
pub use seeding::Seeding;
pub use stats::Stats;
pub use view::{Content, Page, SEEDED, Stale};
pub use watcher::{Step, Watcher};

use crate::api::Version;
use crate::api::path::Resource;
use crate::auth::{Auth, Identity};
use crate::host;
use crate::store::{Loading, Store, Tier};
use crate::upstream::Upstream;
use cluster::Cluster;
use encoding::Encodings;
use key::{RecordKey, ViewKey};
use overlap::Overlaps;
use pacing::Pacing;
use record::Record;
use rights::Rights;
use sharing::Sharing;
use view::View;
use watch_cache::WatchCacheBytes;

const TIDY_INTERVAL: Duration = Duration::from_secs(30);

pub struct Cache {
    node: String,
    store: Store,
    upstream: Arc<Upstream>,
    auth: Arc<Auth>,
    views: Mutex<BTreeMap<Arc<ViewKey>, Arc<View>>>,
    records: Mutex<BTreeMap<RecordKey, Record>>,
    loading: [Loading; 2],
    /// For each file, whether requests wait for an import.
    held: watch::Sender<[bool; 2]>,
    /// The last change of the node's pods that the pins reflect.
    pins_version: watch::Sender<Option<Version>>,
    sharing: Sharing,
    encodings: Encodings,
    cluster: Cluster,
    pacing: Pacing,
    overlaps: Overlaps,
    rights: Rights,
    /// Fires when entries have become doubted.
    doubts: Notify,
    watch_cache_bytes: WatchCacheBytes,
    /// Orders uses, for eviction. The wall clock cannot be trusted with that.
    uses: AtomicU64,
}

impl Cache {
    pub fn start(
        node: &str,
        also_shared: &[Resource],
        store: Store,
        upstream: Arc<Upstream>,
        auth: Arc<Auth>,
    ) -> Arc<Self> {
        let cache = Arc::new(Self {
            node: node.into(),
            store,
            upstream,
            auth,
            views: Mutex::default(),
            records: Mutex::default(),
            loading: Default::default(),
            held: Default::default(),
            pins_version: watch::Sender::new(None),
            sharing: Sharing::new(also_shared),
            encodings: Encodings::default(),
            cluster: Cluster::default(),
            pacing: Pacing::default(),
            overlaps: Overlaps::default(),
            rights: Rights::default(),
            doubts: Notify::new(),
            watch_cache_bytes: WatchCacheBytes::default(),
            uses: AtomicU64::new(0),
        });
        for tier in Tier::ALL {
            cache.loading[tier as usize].start(&cache.store, tier, cache.clone().load(tier));
        }
        tokio::spawn(cluster::watch(cache.clone()));
        tokio::spawn(refresh::run(cache.clone()));
        tokio::spawn(cache.clone().tidy());
        cache
    }

    /// Returns once everything stored can be served. The bulk of an import may still be on its way.
    pub async fn loaded(&self) {
        self.ready(Tier::Boot).await;
        self.loading[Tier::Bulk as usize].done().await;
    }

    async fn ready(&self, tier: Tier) {
        self.loading[tier as usize].done().await;
        self.released(tier).await;
    }

    async fn load(self: Arc<Self>, tier: Tier) {
        for (set, stored) in self.store.found::<view::Stored>(tier, view::KIND).await {
            self.uses.fetch_max(stored.marks.used, Relaxed);
            let set = self.charged(set, &stored.key.identity);
            self.view_now(stored.key.as_ref().clone())
                .adopt(set, stored);
        }
        for (set, stored) in self.store.found::<record::Stored>(tier, record::KIND).await {
            self.uses.fetch_max(stored.answer.marks.used, Relaxed);
            self.adopt_record(self.charged(set, &stored.key.identity), stored);
        }
    }

    async fn view(&self, key: ViewKey) -> Arc<View> {
        self.ready(key.role(&self.node).tier()).await;
        self.view_now(key)
    }

    async fn existing_view(&self, key: &ViewKey) -> Option<Arc<View>> {
        self.ready(key.role(&self.node).tier()).await;
        self.views.lock().get(key).cloned()
    }

    fn view_now(&self, key: ViewKey) -> Arc<View> {
        let mut views = self.views.lock();
        if let Some(view) = views.get(&key) {
            return view.clone();
        }
        let view = Arc::new(View::new(
            key.role(&self.node),
            key,
            self.watch_cache_bytes.clone(),
        ));
        views.insert(view.key.clone(), view.clone());
        view
    }

    /// One identity's views of one resource.
    fn views_of(&self, identity: &Identity, resource: &Resource) -> Vec<Arc<View>> {
        let first = ViewKey {
            identity: identity.clone(),
            resource: resource.clone(),
            ..ViewKey::default()
        };
        let views = self.views.lock();
        let following = views.range::<ViewKey, _>(&first..);
        following
            .take_while(|(key, _)| key.identity == *identity && key.resource == *resource)
            .map(|(_, view)| view.clone())
            .collect()
    }

    fn all_views(&self) -> Vec<Arc<View>> {
        self.views.lock().values().cloned().collect()
    }

    fn next_use(&self) -> u64 {
        self.uses.fetch_add(1, Relaxed) + 1
    }

    /// At once in memory. The result is ready when flash has forgotten too.
    fn forget_all(&self) -> impl Future<Output = ()> + use<> {
        let cleared = self.store.clear();
        self.auth.clear();
        self.drop_lost();
        cleared
    }

    fn tidy_views(&self, now: Instant) {
        let mut views = self.views.lock();
        views.retain(|_, view| view.tidy(now) || Arc::strong_count(view) > 1);
    }

    /// A view that an earlier run followed, and this one does not, has been ageing since then.
    async fn date_idle_views(&self) {
        let earlier_run = self.auth.floor.earlier_run().await;
        if self.upstream.link().is_up() {
            let mut views = self.all_views();
            views.retain(|view| view.read(|state| state.status.phase() == view::Phase::Idle));
            views
                .iter()
                .for_each(|view| view.no_longer_followed(earlier_run));
        }
    }

    /// Forgets what the store no longer holds.
    fn drop_lost(&self) {
        self.records
            .lock()
            .retain(|_, record| !record.set.is_gone());
        for view in self.all_views() {
            if view.read(|state| state.contents.bucket().is_some_and(|set| set.is_gone())) {
                view.discard();
            }
        }
    }

    /// Gives the views that a bad disk had no room for their turn, now that it is well.
    fn refill(self: &Arc<Self>) -> JoinHandle<()> {
        for view in self.all_views() {
            view.update(|state| state.status.end_bypass());
        }
        tokio::spawn(self.store.make_up(self.clone().pins_settled()))
    }

    async fn tidy(self: Arc<Self>) {
        let (mut losses, mut link) = (self.store.losses(), self.upstream.changes());
        let mut recoveries = self.store.recoveries();
        let mut refilling = None;
        let mut due = Instant::now();
        loop {
            tokio::select! {
                _ = losses.changed() => self.drop_lost(),
                _ = recoveries.changed() => if let Some(earlier) = refilling.replace(self.refill()) {
                    earlier.abort();
                },
                // The power often goes soon after the link.
                _ = link.changed() => if !self.upstream.link().is_up() {
                    self.store.flush();
                },
                () = sleep_until(due) => {
                    due = host::next_beat(TIDY_INTERVAL);
                    self.tidy_views(Instant::now());
                    self.date_idle_views().await;
                    self.pacing.tidy();
                    self.make_room(None, None, false);
                    host::trim_memory();
                }
            }
        }
    }
}
