//! What lets holdfast stand in for OpenYurt's yurthub, and take over from it.

pub mod flags;
pub mod import;
mod manifests;
pub mod metrics;
pub mod ota;
pub mod reply;
mod tokens;

pub use tokens::is_made_up;
