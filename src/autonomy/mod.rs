//! The autonomy manager: finds out whether this node could reboot without the cloud, repairs what it
//! can, and says so on the Node and to the operator. No request ever waits for it.

mod audit;
mod check;
mod clients;
mod clock;
mod condition;
mod dns;
mod heartbeat;
mod manager;
mod missing;
mod outage;
mod pod;
mod publish;
mod repair;
mod status;
mod writers;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use check::{Finding, Verdict};
pub use clients::Clients;
pub use outage::last_server_time;
pub use status::Status;

use crate::auth::Auth;
use crate::cache::Cache;
use crate::compat::yurthub::import;
use crate::config::Configuration;
use crate::render::Renderer;
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::Upstream;
use audit::Auditor;
use heartbeat::Claim;
use outage::Outage;
use writers::Writers;

/// What the manager keeps across restarts.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Note {
    /// Why the thing that the key names is missing.
    Missing(String),
    /// Seconds since 1970.
    LastOnline(u64),
    /// What the service account that the key names wrote to as its pod started.
    Writes(String),
}

fn notes(store: &Store) -> Arc<PersistentMap<Note>> {
    PersistentMap::start(store, Tier::Boot, "autonomy")
}

pub struct Manager {
    node: String,
    store: Store,
    upstream: Arc<Upstream>,
    cache: Arc<Cache>,
    renderer: Arc<Renderer>,
    auth: Arc<Auth>,
    imported: import::Outcome,
    configuration: Arc<Configuration>,
    notes: Arc<PersistentMap<Note>>,
    auditor: tokio::sync::Mutex<Auditor>,
    outage: parking_lot::Mutex<Outage>,
    /// The last settled answer to "could this node reboot offline?".
    verdict: watch::Sender<Option<bool>>,
    claim: parking_lot::Mutex<Claim>,
    pub clients: Clients,
    pub writers: Writers,
}

impl Manager {
    #[expect(clippy::too_many_arguments, reason = "it looks at every other part")]
    pub fn start(
        node: &str,
        store: Store,
        upstream: Arc<Upstream>,
        cache: Arc<Cache>,
        renderer: Arc<Renderer>,
        auth: Arc<Auth>,
        imported: import::Outcome,
        configuration: Arc<Configuration>,
    ) -> Arc<Self> {
        let manager = Arc::new(Self {
            node: node.into(),
            notes: notes(&store),
            store,
            upstream,
            cache,
            renderer,
            auth,
            imported,
            configuration,
            auditor: Default::default(),
            outage: parking_lot::Mutex::new(Outage::new()),
            verdict: watch::Sender::new(None),
            claim: Default::default(),
            clients: Clients::default(),
            writers: Writers::default(),
        });
        tokio::spawn(outage::run(manager.clone()));
        manager
    }

    /// From now on audits, repairs and writes to the Node.
    pub fn take_charge(self: &Arc<Self>) {
        *self.claim.lock() = Claim::AsStored;
        tokio::spawn(manager::run(self.clone()));
    }

    pub fn verdicts(&self) -> watch::Receiver<Option<bool>> {
        self.verdict.subscribe()
    }
}
