//! The cloud's truth, as far as this node's clients have asked for it.
//!
//! A [view](view) holds the answer to one list or watch, and a [record](record) the answer to one
//! get. Clients are served from them online and offline alike; an outage only means that no new
//! events arrive.

mod catch_up;
mod change;
mod client;
mod cluster;
mod confirm;
mod entry;
mod errors;
mod failure;
mod get;
mod index;
mod inspect;
mod key;
mod labels;
mod list_watch;
pub mod lister;
mod metadata;
mod monotonic;
mod overlap;
mod owners;
mod pager;
pub mod persisted;
pub mod pins;
mod quota;
mod read;
pub mod recall;
mod record;
mod records;
mod refill;
mod reflector;
mod refresh;
mod relist;
pub mod rights;
pub mod seeding;
mod sharing;
mod siblings;
mod startup;
mod stats;
mod upstream_watch;
mod view;
mod views;
mod watch_cache;
mod watcher;
mod wider;
pub mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use list_watch::ListWatch;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

pub use change::Change;
pub use cluster::in_doubt;
pub use confirm::{Unconfirmed, Want};
pub use failure::Failure;
pub use get::Fetch;
pub use index::Candidates;
pub use inspect::{Entry, Query, inspect};
pub use key::is_replicated;
pub use lister::{Delta, Lister};
pub use owners::Orphans;
pub use persisted::NotStored;
pub use read::{Listing, Read, Source, Unavailable, ViewFacts};
pub use recall::Unreadable;
pub use seeding::Seeding;
pub use stats::Stats;
pub use view::{Content, Page, SEEDED, Stale};
pub use watcher::{Step, Watcher};

use crate::api::Version;
use crate::api::path::Resource;
use crate::auth::Auth;
use crate::host;
use crate::store::{Store, Tier};
use crate::upstream::Upstream;
use client::Client;
use cluster::ClusterCheck;
use key::ViewKey;
use overlap::Overlaps;
use records::Records;
use rights::Rights;
use sharing::Sharing;
use startup::Startup;
use view::View;
use views::Views;

const TIDY_INTERVAL: Duration = Duration::from_secs(30);

/// The parts. Each owns its state, and the functions in the other modules work across them.
pub struct Cache {
    node: String,
    store: Store,
    upstream: Arc<Upstream>,
    auth: Arc<Auth>,
    views: Views,
    records: Records,
    pub startup: Startup,
    pub client: Client,
    pub cluster: ClusterCheck,
    pub inventory: refill::Inventory,
    sharing: Sharing,
    overlaps: Overlaps,
    rights: Rights,
    /// The last change of the node's pods that the pins reflect.
    pins_version: watch::Sender<Option<Version>>,
    /// Fires when entries need to be listed again.
    relist_needed: Notify,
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
            views: Views::new(node, also_shared),
            records: Records::default(),
            startup: Startup::default(),
            client: Client::new(upstream.clone()),
            cluster: ClusterCheck::new(node, store.clone(), upstream.clone()),
            inventory: refill::Inventory::start(&store),
            sharing: Sharing::default(),
            overlaps: Overlaps::default(),
            rights: Rights::default(),
            pins_version: watch::Sender::new(None),
            relist_needed: Notify::new(),
            uses: AtomicU64::new(0),
            store,
            upstream,
            auth,
        });
        for tier in Tier::ALL {
            (cache.startup).load(&cache.store, tier, cache.clone().load(tier));
        }
        tokio::spawn(cluster::watch(cache.clone()));
        tokio::spawn(refresh::run(cache.clone()));
        tokio::spawn(cache.clone().tidy());
        cache
    }

    /// Returns once everything stored can be served. The bulk file may still be being seeded.
    pub async fn loaded(&self) {
        self.startup.ready(Tier::Boot).await;
        self.startup.loaded(Tier::Bulk).await;
    }

    /// Whether all clients are meant to read it from one view.
    pub fn is_shared_resource(&self, resource: &Resource) -> bool {
        self.views.shares(resource)
    }

    /// The URLs of the API servers.
    pub fn servers(&self) -> Vec<String> {
        self.upstream.servers()
    }

    async fn load(self: Arc<Self>, tier: Tier) {
        for (bucket, stored) in self.store.found::<view::Stored>(tier, view::KIND).await {
            self.uses.fetch_max(stored.metadata.used, Relaxed);
            let bucket = entry::charged(&self, bucket, &stored.key.identity);
            let view = self.views.get_or_create(ViewKey::clone(&stored.key));
            view.adopt(bucket, stored);
        }
        for (bucket, stored) in self.store.found::<record::Stored>(tier, record::KIND).await {
            self.uses.fetch_max(stored.answer.metadata.used, Relaxed);
            let bucket = entry::charged(&self, bucket, &stored.key.identity);
            self.records.adopt(bucket, stored);
        }
    }

    async fn view(&self, key: ViewKey) -> Arc<View> {
        self.startup.ready(key.role(&self.node).tier()).await;
        self.views.get_or_create(key)
    }

    async fn existing_view(&self, key: &ViewKey) -> Option<Arc<View>> {
        self.startup.ready(key.role(&self.node).tier()).await;
        self.views.get(key)
    }

    fn next_use(&self) -> u64 {
        self.uses.fetch_add(1, Relaxed) + 1
    }

    /// At once in memory. The result is ready when flash has forgotten too.
    fn forget_all(&self) -> impl Future<Output = ()> + use<> {
        let cleared = self.store.clear();
        self.auth.clear();
        self.inventory.retain(|_| false);
        self.drop_lost();
        cleared
    }

    /// A view that an earlier run followed, and this one does not, has been ageing since then.
    async fn date_idle_views(&self) {
        let earlier_run = self.auth.floor.earlier_run().await;
        if self.upstream.link().is_up() {
            let mut views = self.views.all();
            views.retain(|view| view.phase() == view::Phase::Idle);
            views
                .iter()
                .for_each(|view| view.no_longer_followed(earlier_run));
        }
    }

    /// Forgets what the store no longer holds.
    fn drop_lost(&self) {
        self.records.drop_lost();
        for view in self.views.all() {
            if view.bucket().is_some_and(|bucket| bucket.is_gone()) {
                view.discard();
            }
        }
    }

    /// Gives the views that a bad disk had no room for their turn, now that it is well.
    fn refill(self: &Arc<Self>) -> JoinHandle<()> {
        for view in self.views.all() {
            view.update(|state| state.status.end_bypass());
        }
        tokio::spawn(self.store.rewrite_refused(pins::settled(self.clone())))
    }

    async fn tidy(self: Arc<Self>) {
        let (mut losses, mut link) = (self.store.losses(), self.upstream.changes());
        let mut recoveries = self.store.recoveries();
        let mut refilling = None;
        let mut due = Instant::now();
        loop {
            tokio::select! {
                _ = losses.changed() => {
                    refill::find_losses(&self);
                    self.drop_lost();
                }
                _ = recoveries.changed() => if let Some(earlier) = refilling.replace(self.refill()) {
                    earlier.abort();
                },
                // The power often goes soon after the link.
                _ = link.changed() => if !self.upstream.link().is_up() {
                    self.store.flush();
                },
                () = sleep_until(due) => {
                    due = host::next_tick(TIDY_INTERVAL);
                    self.views.tidy(Instant::now());
                    self.date_idle_views().await;
                    self.client.tidy();
                    quota::make_room(&self, None, None, false);
                    host::trim_memory();
                }
            }
        }
    }
}
