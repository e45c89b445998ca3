//! The figures that take the disk. A scrape asks for new ones, and goes on with the last if it hangs.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::server::Edge;

/// Anyone may scrape, so this bounds the work that scrapes can cause.
const FRESH_FOR: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub disk_bytes: Option<u64>,
    pub missing_objects: Option<u64>,
}

#[derive(Default)]
struct State {
    reading: Reading,
    taken: Option<Instant>,
    under_way: bool,
}

#[derive(Default)]
pub struct Readings(Arc<Mutex<State>>);

impl Readings {
    pub async fn latest(&self, edge: &Arc<Edge>) -> Reading {
        if self.claim_turn() {
            let (state, edge) = (self.0.clone(), edge.clone());
            let taking = tokio::spawn(async move {
                let reading = Reading {
                    disk_bytes: edge.store.disk_bytes().await,
                    missing_objects: Some(edge.manager.missing_objects().await),
                };
                *state.lock() = State {
                    reading,
                    taken: Some(Instant::now()),
                    under_way: false,
                };
            });
            let _ = timeout(PATIENCE, taking).await;
        }
        self.0.lock().reading
    }

    fn claim_turn(&self) -> bool {
        let mut state = self.0.lock();
        let stale = state.taken.is_none_or(|at| at.elapsed() >= FRESH_FOR);
        stale && !std::mem::replace(&mut state.under_way, true)
    }
}
