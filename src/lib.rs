//! Edge autonomy for Kubernetes. This library exists for the programs in `src/bin`; see
//! `docs/architecture.md` for how its modules fit together.

mod access;
mod agent;
mod api;
mod autonomy;
mod certs;
mod cli;
mod config;
#[cfg(feature = "controller")]
mod controller;
mod enroll;
mod filter;
#[cfg(any(test, fuzzing))]
#[path = "../tests/fuzz/checks/mod.rs"]
pub mod fuzz;
mod host;
mod housekeeping;
mod migrate;
mod needs;
mod policy;
mod present;
mod replica;
mod server;
mod store;
mod telemetry;
mod uplink;

#[doc(hidden)]
pub use cli::main as agent_main;
#[cfg(feature = "controller")]
#[doc(hidden)]
pub use controller::main as controller_main;
