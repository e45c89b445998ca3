//! A second kube-apiserver on the cluster's etcd, which can be made to lag behind it.

use std::net::SocketAddr;

use crate::harness::cluster::Cluster;
use crate::harness::http::Client;
use crate::harness::link::Link;
use crate::harness::ports::free_address;
use crate::harness::process::Daemon;

pub struct Standby {
    /// From the agent to it.
    pub link: Link,
    pub to_etcd: Link,
    address: SocketAddr,
    running: Option<(Daemon, Client)>,
}

impl Standby {
    /// It has not been started.
    pub fn of(cluster: &Cluster) -> Self {
        let address = free_address();
        Self {
            link: Link::to(address),
            to_etcd: Link::to(cluster.etcd_address),
            address,
            running: None,
        }
    }

    /// Starts it unless it is running, and returns its administrator.
    pub fn start(&mut self, cluster: &Cluster) -> Client {
        let start = || cluster.second_server(self.address, self.to_etcd.address);
        self.running.get_or_insert_with(start).1.clone()
    }

    pub fn stop(&mut self) {
        self.running = None;
    }
}
