//! Logging: one line for each change of state, and none for a request.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Libraries stay silent at every level, since they would log headers and bodies.
pub fn start(level: LevelFilter) {
    let lines = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let _ = lines
        .finish()
        .with(Targets::new().with_target("holdfast", level))
        .try_init();
}
