//! What the operator writes: config files, kubeconfigs, names and quantities.

mod file;
mod kubeconfig;
mod names;
mod units;

pub use file::{Setting, read_settings};
pub use kubeconfig::{CredentialError, Kubeconfig, Plugin};
pub use names::{namespace_name, node_name};
pub use units::parse_size;
