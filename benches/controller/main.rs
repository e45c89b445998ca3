//! What a large fleet costs the controller's static build, on a real API server. After `cross/build TARGET controller`:
//!
//! `cargo bench --profile dev --bench controller -- [webhook|lifecycle|memory]...`
//!
//! `NODES` and `PODS` in the environment resize it. docs/performance.md has the method.

#![allow(clippy::unwrap_used)]

#[path = "../../tests/harness/mod.rs"]
mod harness;
#[path = "../../tests/controller/plane.rs"]
mod plane;

mod fleet;
mod informer;
mod memory;
mod outage;

use std::env::consts::ARCH;
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use plane::Options;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// An outage of the whole fleet, beside the stock lifecycle controller
    Webhook,
    /// The same with --node-lifecycle
    Lifecycle,
    /// Many large pods
    Memory,
}

#[derive(Parser)]
struct Flags {
    #[arg(default_values = ["webhook", "lifecycle", "memory"])]
    parts: Vec<Part>,
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let root = env!("CARGO_MANIFEST_DIR");
    let program = format!("{root}/target/{ARCH}-unknown-linux-musl/release/holdfast-controller");
    let parts = Flags::parse().parts;
    assert!(Path::new(&program).exists(), "cross/build makes {program}");
    let mut all_met = true;
    for part in parts {
        all_met &= match part {
            Part::Webhook => outage::run(&program, Options::default()),
            Part::Lifecycle => outage::run(&program, Options::node_lifecycle()),
            Part::Memory => memory::run(&program),
        };
    }
    ExitCode::from(u8::from(!all_met))
}
