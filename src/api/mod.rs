//! The Kubernetes wire: requests, list and watch streams, `Status`. No I/O of its own.

pub mod body;
pub mod event;
pub mod invented;
pub mod list;
pub mod media_type;
pub mod object;
pub mod patch;
pub mod path;
pub mod pod;
pub mod protobuf;
pub mod quantity;
pub mod request;
pub mod review;
pub mod selector;
pub mod status;
pub mod table;
pub mod time;
pub mod token;
pub mod watch;

/// A `resourceVersion`. Where a server gives none that is a number, it is 0.
pub type Version = u64;

/// Above what etcd stores (1.5 MiB) and the server accepts (3 MiB), with room for JSON's escapes.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;
/// Hundreds of objects may be arriving at once, but only a few of them past this size.
pub const LARGE_OBJECT_BYTES: usize = 12 << 10;

pub const JSON: &str = "application/json";
pub const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
