//! Real servers on loopback, the built agent, and a link between them that can be broken.
//!
//! Only the lab and the disk need root. Nearly everything blocks, and panics when it cannot do its job.

// Each test program that includes this module uses a different part of it.
#![allow(dead_code, clippy::unwrap_used)]

pub mod agent;
pub mod chart;
pub mod cluster;
#[cfg(feature = "controller")]
pub mod controller;
pub mod disk;
pub mod fake_node;
pub mod fake_pod;
pub mod fleet;
pub mod http;
pub mod lab;
pub mod link;
pub mod metrics;
pub mod multiplexed;
pub mod objects;
pub mod pki;
pub mod ports;
pub mod process;
pub mod reflector;
pub mod scratch;
pub mod settings;
pub mod signer;
pub mod site;
pub mod site_node;
pub mod teardown;
pub mod wait;
pub mod watch;
pub mod wire;
pub mod yurthub;
