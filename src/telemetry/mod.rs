//! Logging: one line for each change of state, and none for a request.

mod escaping;
pub mod metrics;
pub mod redaction;
mod repeats;
pub mod text;

use std::io::Write;

use clap::error::ContextValue;
use tracing::level_filters::LevelFilter;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use escaping::Escaping;
pub use repeats::RateLimit;
use text::plain;

/// An error that is only printed, so none needs telling from another.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Libraries stay silent at every level, since they would log headers and bodies.
pub fn start(level: LevelFilter, limit: Option<RateLimit>) {
    let journal = stderr_is_journal().then(journal).flatten();
    let lines = journal.is_none().then(|| {
        tracing_subscriber::fmt::layer()
            .with_target(false)
            .with_writer(std::io::stderr)
            .log_internal_errors(false)
    });
    let _ = tracing_subscriber::registry()
        .with(Escaping(Layer::and_then(journal, lines)))
        .with(limit)
        .with(Targets::new().with_target("holdfast", level))
        .try_init();
}

/// Says why the program ends, whether or not the log has started.
pub fn print_fatal(text: &str) {
    let priority = if stderr_is_journal() { "<3>" } else { "" };
    let _ = writeln!(std::io::stderr(), "{priority}{}", plain(text));
}

/// Prints why the command line is wrong. Line breaks inside a quoted argument are escaped.
pub fn refuse_arguments(error: &clap::Error) {
    let mut text = error.to_string();
    for (_, quoted) in error.context() {
        if let ContextValue::String(quoted) = quoted {
            text = text.replace(quoted, &plain(quoted));
        }
    }
    text.trim_end().lines().for_each(print_fatal);
}

fn journal() -> Option<tracing_journald::Layer> {
    let priorities = PriorityMappings {
        info: Priority::Informational,
        debug: Priority::Debug,
        ..PriorityMappings::new()
    };
    let layer = tracing_journald::layer().ok()?.with_field_prefix(None);
    Some(layer.with_priority_mappings(priorities))
}

/// The variable alone proves nothing, since child processes inherit it. See systemd.exec(5).
fn stderr_is_journal() -> bool {
    let named = std::env::var("JOURNAL_STREAM");
    named.is_ok_and(|named| {
        nix::sys::stat::fstat(std::io::stderr())
            .is_ok_and(|stream| named == format!("{}:{}", stream.st_dev, stream.st_ino))
    })
}
