//! What lets holdfast stand in for OpenYurt's yurthub, and take over from it.

pub mod import;
