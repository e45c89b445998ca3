//! What an idle node sends and receives in an hour, by kind, with the agent and without.
//! `benches/idle-hour` starts this.
//!
//! A recording is a packet capture of the link and the API server's audit log for the same time.
//! The packets are encrypted, so each gets the kind of the request that the server began or
//! answered at that moment.

#![allow(clippy::unwrap_used)]

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod audit;
mod packets;
mod record;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Leave a node idle in a lab of its own, and record its link
    Record {
        /// A new directory for the recording. Its name heads a column of the table
        recording: PathBuf,
        /// The build to measure [default: no agent]
        #[arg(long)]
        agent: Option<PathBuf>,
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
    /// Print the table, scaled to an hour
    Report {
        /// The recording of a node with no agent
        direct: PathBuf,
        /// Recordings of nodes with one
        agents: Vec<PathBuf>,
    },
}

fn main() {
    match Command::parse() {
        Command::Record {
            recording,
            agent,
            duration,
        } => record::record(&recording, agent.as_deref(), duration),
        Command::Report { direct, agents } => table::print(&direct, &agents),
    }
}
