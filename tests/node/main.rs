//! The node tier: the built agent under a real kubelet, and on disks that fail. It needs root, so
//! plain `cargo test` leaves it out; `tests/run node` runs it.

#![allow(clippy::unwrap_used)]

#[path = "../harness/mod.rs"]
mod harness;

mod cgroup;
mod cloud;

mod admin;
mod autonomy;
mod bad_disk;
mod commands;
mod csi;
mod csi_driver;
mod device_plugin;
mod fleet;
mod grpc;
mod identity;
mod installed;
mod interface;
mod limits;
mod logind;
mod lossy_link;
mod outage;
mod replacement;
mod services;
mod shutdown;
mod site;
mod streams;
mod swap;
mod technician;
mod upgrade;
mod verdict;
