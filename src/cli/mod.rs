//! The command line.

mod ask;
mod cache;
mod check;
mod clock;
mod commands;
mod config;
pub mod configured;
mod detach;
mod filters;
mod flags;
mod host;
mod joining;
mod k0s;
mod keys;
mod kubeconfig;
mod kubelet;
mod lists;
mod logs;
#[cfg(test)]
mod manual;
mod pod_listener;
mod pod_name;
mod report;
mod restart;
mod rules;
mod status;
mod text;
mod values;

use std::io::ErrorKind;
use std::process::ExitCode;

use crate::config::Mistake;
use crate::telemetry::BoxError;
use crate::telemetry::text::plain;
use crate::{agent, telemetry};
use ask::AskError;
use commands::Command;
use flags::Flags;
use text::print;

/// The exit status for a wrong argument or setting.
const EXIT_USAGE: u8 = 2;

/// Runs `holdfast` with the process's arguments.
pub fn main() -> ExitCode {
    crate::host::fd_store::inherit();
    let mut flags = match configured::parse(std::env::args_os().collect()) {
        Ok(flags) => flags,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(cause) => {
            telemetry::refuse_arguments(&cause);
            return ExitCode::from(EXIT_USAGE);
        }
    };
    let outcome = match flags.command.take() {
        Some(command) => run(command, flags),
        None => {
            telemetry::start(flags.log_level, Some(telemetry::RateLimit::default()));
            let remarks = std::mem::take(&mut flags.remarks);
            let settings = match flags.into_settings() {
                Ok(settings) => settings,
                Err(cause) => {
                    telemetry::print_fatal(&format!("error: {cause}"));
                    return ExitCode::from(EXIT_USAGE);
                }
            };
            // They go in one line, since the log is rate-limited for each call site.
            if !remarks.is_empty() {
                tracing::info!("{}", remarks.join(". "));
            }
            agent::run(settings).map(|()| ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|cause| {
        telemetry::print_fatal(&format!("holdfast: {cause}"));
        match cause.is::<Mistake>() {
            true => ExitCode::from(EXIT_USAGE),
            false => ExitCode::FAILURE,
        }
    })
}

fn run(command: Command, flags: Flags) -> Result<ExitCode, BoxError> {
    let root = &flags.root_dir.clone();
    let mistakes = flags.configuration.mistakes();
    let say = |text: String| {
        print(&String::from_iter(
            text.split('\n').map(|line| plain(line) + "\n"),
        ))
    };
    let exit = |yes: bool, otherwise: u8| ExitCode::from(if yes { 0 } else { otherwise });
    let result = match command {
        Command::Check(output) => return Ok(exit(check::run(root, output, &mistakes)?, 1)),
        Command::Config(config) => return Ok(exit(config.run(flags)?, EXIT_USAGE)),
        Command::Status(output) => status::run(root, output),
        Command::Cache(cache) => cache::run(root, cache.output, &cache.query()),
        Command::Pods(pods) => pods.run(root),
        Command::Events(events) => events.run(root),
        Command::Logs(logs) => logs.run(root),
        Command::Restart(restart) => say(restart.run(root)?),
        Command::Kubeconfig => print(&kubeconfig::text(root)?),
        Command::Report(report) => say(report.run(&flags)?),
        Command::Kubelet(kubelet) => say(kubelet.run(flags)?),
        Command::Clock => say(clock::run(root)?),
    };
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        // As when piped into `head`.
        Err(AskError::Output(cause)) if cause.kind() == ErrorKind::BrokenPipe => {
            Ok(ExitCode::SUCCESS)
        }
        Err(cause) => {
            // They may be why no agent answers.
            for mistake in mistakes {
                telemetry::print_fatal(&format!("holdfast: {mistake}"));
            }
            Err(cause.into())
        }
    }
}
