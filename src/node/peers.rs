//! What the other nodes of the site have said of their pods. `site/` writes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::pod::Reachability;
use crate::policy::site::BoundPod;

/// By the names of their Nodes.
pub type Peers = BTreeMap<String, Peer>;
/// By UID.
pub type PeerPods = BTreeMap<Box<str>, Reachability>;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// From the roster, and so on the cloud's word.
    pub bound: Arc<[BoundPod]>,
    pub presence: Presence,
    /// The cloud's EndpointSlices are wrong about it, so its presence counts online too.
    pub cloud_is_behind: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Presence {
    /// It has not had the time to be heard, or does not know its pods.
    Unknown,
    /// All the pods that it runs.
    Heard(Arc<PeerPods>),
    Silent,
}
