//! What the link has been used for, as metrics report it.

use std::sync::atomic::Ordering::Relaxed;

use super::{RequestMetrics, Upstream};

pub struct ServerUsage<'a> {
    pub url: String,
    /// `host:port`.
    pub address: String,
    pub up: bool,
    pub connections: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The agent's own lists and watches.
    pub own_reads: &'a RequestMetrics,
}

impl Upstream {
    pub fn usage(&self) -> Vec<ServerUsage<'_>> {
        let servers = self.servers.iter();
        servers
            .map(|server| ServerUsage {
                url: server.endpoint.to_string(),
                address: server.endpoint.address.to_string(),
                up: server.health().is_up(),
                connections: server.sockets.open.load(Relaxed),
                sent_bytes: server.sockets.sent.load(Relaxed),
                received_bytes: server.sockets.received.load(Relaxed),
                own_reads: &server.own_reads,
            })
            .collect()
    }

    /// Every request but the health probes. Bodies count as they travel, so gzipped if they are.
    pub fn traffic(&self) -> &RequestMetrics {
        &self.traffic
    }

    /// How often the node has lost the use of the link.
    pub fn outages(&self) -> u64 {
        self.outages.load(Relaxed)
    }
}
