//! The built controller and its chart against a real control plane with fake nodes. Needs no root.
//!
//! The tests mostly wait: `cargo test --test controller -- --test-threads=6`.

#![allow(clippy::unwrap_used)]

#[path = "../harness/mod.rs"]
mod harness;

mod plane;

mod admission;
mod chart;
mod dead_box;
mod lifecycle;
mod protection;
mod stock;
