//! The Kubernetes wire. Pure.

pub mod token;
