//! The command line.

mod ask;
mod cache;
mod check;
mod commands;
mod flags;
mod status;
mod text;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use crate::{agent, telemetry};
use ask::AskError;
use commands::Command;
use flags::Flags;

/// Runs `holdfast` with the process's arguments.
pub fn main() -> ExitCode {
    let mut flags = Flags::parse();
    let outcome = match flags.command.take() {
        Some(command) => run(command, &flags.root_dir).map_err(Into::into),
        None => {
            telemetry::start(flags.log_level);
            flags
                .into_settings()
                .map_err(Into::into)
                .and_then(agent::run)
                .map(|()| true)
        }
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(cause) => {
            eprintln!("holdfast: {cause}");
            ExitCode::FAILURE
        }
    }
}

/// Returns whether the answer was yes.
fn run(command: Command, root: &std::path::Path) -> Result<bool, AskError> {
    let result = match command {
        Command::Check(output) => return check::run(root, output),
        Command::Status(output) => status::run(root, output),
        Command::Cache(cache) => cache::run(root, cache.output, &cache.query()),
    };
    match result {
        // As when piped into `head`.
        Err(AskError::Output(cause)) if cause.kind() == ErrorKind::BrokenPipe => Ok(true),
        result => result.map(|()| true),
    }
}
