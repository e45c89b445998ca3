//! Edge autonomy for Kubernetes. This library exists for the programs in `src/bin`; see
//! `docs/architecture.md` for how its modules fit together.

mod agent;
mod api;
mod auth;
mod autonomy;
mod cache;
mod certs;
mod cli;
mod compat;
mod config;
#[cfg(feature = "controller")]
mod controller;
mod enroll;
#[cfg(any(test, fuzzing))]
#[path = "../tests/fuzz/checks/mod.rs"]
pub mod fuzz;
mod host;
mod local_api;
mod node;
mod policy;
mod proxy;
mod render;
mod server;
mod site;
mod store;
mod telemetry;
mod upstream;
mod writes;

#[doc(hidden)]
pub use cli::main as agent_main;
#[cfg(feature = "controller")]
#[doc(hidden)]
pub use controller::main as controller_main;
