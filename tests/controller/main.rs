//! The built controller and its chart against a real control plane with fake nodes. Needs no root.
//!
//! The tests mostly wait: `cargo test --test controller -- --test-threads=6`.

#![allow(clippy::unwrap_used)]

#[path = "../harness/mod.rs"]
mod harness;
// The chart's admission policy must read durations exactly as this does.
#[allow(dead_code, unused_imports)]
#[path = "../../src/policy/mod.rs"]
mod policy;

mod plane;

mod admission;
mod chart;
mod dashboard;
mod dead_box;
mod lifecycle;
mod protection;
mod rollout;
mod sites;
mod stock;
