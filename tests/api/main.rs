//! The built agent against a real API server, as its clients see it. Needs no root.
//!
//! The tests mostly wait: `cargo test --test api -- --test-threads=6`.

#![allow(clippy::unwrap_used)]

#[path = "../harness/mod.rs"]
mod harness;

mod accounts;
mod connect_proxy;
mod fake_kubelet;
mod front;
mod operator;
mod pod_tokens;
mod services;
mod unattended;

mod access;
mod admin;
mod attach;
mod autonomy;
mod bandwidth;
mod boot;
mod check;
mod clock;
mod clusters;
mod commands;
mod config_files;
mod discovery;
mod events;
mod filters;
mod first_boot;
mod first_outage;
mod flannel;
mod flash;
mod forms;
mod forwarding;
mod herd;
mod histories;
mod history;
mod joining;
mod journal;
mod k0s;
mod kubeconfig;
mod kubelet_writes;
mod leases;
mod lists;
mod local_api;
mod local_endpoint;
mod local_truth;
mod long_list;
mod long_runs;
mod metered;
mod metrics;
mod migrate;
mod narrower;
mod needs;
mod network_plugins;
mod offline_writes;
mod own_writes;
mod plugins;
mod pod_identities;
mod pod_listener;
mod pod_writes;
mod protobuf;
mod recovery;
mod released;
mod reviews;
mod rights;
mod rotation;
mod running;
mod same_answers;
mod shares;
mod sharing;
mod sizes;
mod store;
mod stored_answers;
mod supervision;
mod text;
mod trust;
mod uplink;
mod upstream_writes;
mod watches;
