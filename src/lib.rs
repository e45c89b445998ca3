//! Edge autonomy for Kubernetes.

// Until the agent is wired up, only tests call these.
#![allow(dead_code, unused_imports)]

mod api;
mod certs;
mod config;
mod host;
mod needs;
