//! Has requests wait until a file of the store has been read, and seeded if it is to be.

use tokio::sync::watch;

use crate::store::{Loading, Store, Tier};

#[derive(Default)]
pub struct Startup {
    loading: [Loading; 2],
    /// For each file, whether it is still being seeded.
    held: watch::Sender<[bool; 2]>,
}

impl Startup {
    pub(super) fn load(
        &self,
        store: &Store,
        tier: Tier,
        load: impl Future<Output = ()> + Send + 'static,
    ) {
        self.loading[tier as usize].start(store, tier, load);
    }

    /// Returns once an earlier run's entries are back.
    pub async fn loaded(&self, tier: Tier) {
        self.loading[tier as usize].done().await;
    }

    pub async fn released(&self, tier: Tier) {
        let _ = self
            .held
            .subscribe()
            .wait_for(|held| !held[tier as usize])
            .await;
    }

    pub async fn ready(&self, tier: Tier) {
        self.loaded(tier).await;
        self.released(tier).await;
    }

    pub fn is_ready(&self, tier: Tier) -> bool {
        self.loading[tier as usize].is_done() && !self.held.borrow()[tier as usize]
    }

    /// Makes requests wait for [`Startup::release`].
    pub fn hold(&self) {
        self.held.send_replace([true; 2]);
    }

    /// Ends the wait for this file, and for the boot file in any case.
    pub fn release(&self, tier: Tier) {
        self.held
            .send_modify(|held| held[..=tier as usize].fill(false));
    }
}
