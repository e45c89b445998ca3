//! What exists for the sake of other programs.

pub mod yurthub;
