//! The node lifecycle controller.

use super::Context;

#[derive(clap::Args)]
pub struct Flags {}

pub async fn run(_context: Context, _flags: Flags) {
    tracing::error!("--node-lifecycle is not built yet");
}
