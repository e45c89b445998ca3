//! What the operator writes: kubeconfigs and quantities.

mod kubeconfig;
mod units;

pub use kubeconfig::Kubeconfig;
pub use units::parse_size;
