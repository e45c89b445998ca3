//! The autonomy manager: finds out whether this node could reboot without the cloud, repairs what it
//! can, and says so on the Node and to the operator. No request ever waits for it.

mod audit;
mod check;
mod clients;
mod clock;
mod condition;
mod heartbeat;
mod inspection;
mod manager;
mod node_object;
mod outage_timer;
mod outages;
mod pod_findings;
mod publish;
mod repair;
mod site_findings;
mod status;
mod writers;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use check::{Finding, Findings, Verdict};
pub use inspection::HostPaths;
pub use manager::Manager;
pub use outage_timer::last_server_time;
pub use outages::Outage;
pub use status::{AutonomyStatus, Status};

use crate::auth::Auth;
use crate::cache::Cache;
use crate::node::Node;
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::{Credential, Upstream};

/// What all of the manager's jobs work with.
struct Context {
    node: Arc<Node>,
    store: Store,
    upstream: Arc<Upstream>,
    cache: Arc<Cache>,
    auth: Arc<Auth>,
    notes: Notes,
}

impl Context {
    /// Whether the node can use the API server.
    fn is_online(&self) -> bool {
        self.upstream.link().serves(&Credential::Node)
    }
}

/// What the manager keeps across restarts.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Note {
    /// Why the thing that the key names is missing.
    Missing(String),
    /// Seconds since 1970.
    LastOnline(u64),
    /// The ID of the boot in which the node was last online.
    Boot(String),
    /// What the service account that the key names wrote to as its pod started.
    Writes(String),
    /// Each with when it was last seen, in seconds since 1970.
    Uncovered(Vec<(clients::Uncovered, u64)>),
    Outages(Box<outages::Record>),
}

type Notes = Arc<PersistentMap<Note>>;

fn notes(store: &Store) -> Notes {
    PersistentMap::start(store, Tier::Boot, "autonomy")
}
