//! Waiting for what an earlier run stored, but not for a bad disk.

use tokio::sync::watch;

use super::database::STALL;
use super::{Store, Tier};

#[derive(Default)]
pub struct Loading(watch::Sender<bool>);

impl Loading {
    /// Runs `load` to its end, however late the file opens.
    pub fn start(
        &self,
        store: &Store,
        tier: Tier,
        load: impl Future<Output = ()> + Send + 'static,
    ) {
        let (done, database) = (self.0.clone(), store.database(tier).clone());
        let loading = tokio::spawn(load);
        tokio::spawn(async move {
            let failed = database.wait_until(|state| !state.opened && state.behind);
            tokio::select! {
                _ = loading => {}
                _ = tokio::time::timeout(STALL, failed) => {}
            }
            done.send_replace(true);
        });
    }

    pub fn is_done(&self) -> bool {
        *self.0.borrow()
    }

    /// Returns once the load has ended, or its file has failed to open or is taking too long.
    pub async fn done(&self) {
        let _ = self.0.subscribe().wait_for(|done| *done).await;
    }
}
