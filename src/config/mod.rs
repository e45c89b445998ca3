//! What the operator writes: kubeconfigs and quantities.

mod kubeconfig;
mod units;

pub use kubeconfig::{CredentialError, Kubeconfig, KubeconfigError};
pub use units::parse_size;
