//! What only the kernel can tell us.

mod peer;

pub use peer::Peer;
