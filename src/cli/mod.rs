//! The command line.

mod admin;
mod ask;
mod cache;
mod check;
mod clock;
mod commands;
mod configured;
mod filters;
mod flags;
mod joining;
mod kubelet;
#[cfg(test)]
mod manual;
mod pod_listener;
mod status;
mod text;
mod values;
mod yurthub;

use std::error::Error;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use crate::telemetry::text::plain;
use crate::{agent, telemetry};
use ask::AskError;
use commands::Command;

/// Whatever is only printed before the program ends.
type Failure = Box<dyn Error + Send + Sync>;

/// Runs `holdfast` with the process's arguments.
pub fn main() -> ExitCode {
    let mut flags = match configured::parse(std::env::args_os().collect()) {
        Ok(flags) => flags,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(cause) => {
            telemetry::refuse_arguments(&cause);
            return ExitCode::from(2);
        }
    };
    let outcome = match flags.command.take() {
        Some(command) => run(command, &flags.root_dir),
        None => {
            telemetry::start(flags.log_level, Some(telemetry::Limit::default()));
            let remarks = std::mem::take(&mut flags.remarks);
            let settings = match flags.into_settings() {
                Ok(settings) => settings,
                Err(cause) => {
                    telemetry::last_words(&format!("error: {cause}"));
                    return ExitCode::from(2);
                }
            };
            // As one line, since the log limits how often any one place may speak.
            if !remarks.is_empty() {
                tracing::info!("{}", remarks.join(". "));
            }
            agent::run(settings).map(|()| true)
        }
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(cause) => {
            telemetry::last_words(&format!("holdfast: {cause}"));
            ExitCode::FAILURE
        }
    }
}

/// Returns whether the answer was yes.
fn run(command: Command, root: &Path) -> Result<bool, Failure> {
    let say =
        |text: String| writeln!(std::io::stdout(), "{}", plain(&text)).map_err(AskError::Output);
    let result = match command {
        Command::Check(output) => return Ok(check::run(root, output)?),
        Command::Status(output) => status::run(root, output),
        Command::Cache(cache) => cache::run(root, cache.output, &cache.query()),
        Command::Kubelet(kubelet) => say(kubelet.run(root)?),
        Command::Clock => say(clock::run(root)?),
    };
    match result {
        // As when piped into `head`.
        Err(AskError::Output(cause)) if cause.kind() == ErrorKind::BrokenPipe => Ok(true),
        result => Ok(result.map(|()| true)?),
    }
}
