//! What only the static builds can show. `cross/test` names the agents, and runs these.

#![allow(clippy::unwrap_used)]

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../api/pod_tokens.rs"]
mod pod_tokens;

mod clock;
mod stores;
