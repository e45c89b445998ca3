//! The command line.

mod flags;

use std::process::ExitCode;

use clap::Parser;

use crate::{agent, telemetry};
use flags::Flags;

/// Runs `holdfast` with the process's arguments.
pub fn main() -> ExitCode {
    let flags = Flags::parse();
    telemetry::start(flags.log_level);
    match flags
        .into_settings()
        .map_err(Into::into)
        .and_then(agent::run)
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("holdfast: {cause}");
            ExitCode::FAILURE
        }
    }
}
