//! Keeps a late reply from replacing a newer one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use hyper::StatusCode;
use parking_lot::Mutex;

use super::key::RecordKey;
use super::record::{Answer, version_in};
use crate::api::body::Reply;

/// A request whose reply may be recorded.
pub struct InFlight {
    pub key: RecordKey,
    overtaken: AtomicBool,
}

impl InFlight {
    /// Whether its identity has learnt something about the object since the request set out.
    pub fn is_overtaken(&self) -> bool {
        self.overtaken.load(Relaxed)
    }
}

#[derive(Default)]
pub struct Overlaps(Mutex<Vec<Weak<InFlight>>>);

impl Overlaps {
    pub fn begin(&self, key: RecordKey) -> Arc<InFlight> {
        let overtaken = AtomicBool::new(false);
        let request = Arc::new(InFlight { key, overtaken });
        let mut all = self.0.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&request));
        request
    }

    pub fn overtake(&self, concerns: impl Fn(&RecordKey) -> bool) {
        let all = self.0.lock();
        let requests = all.iter().filter_map(Weak::upgrade);
        for request in requests.filter(|request| concerns(&request.key)) {
            request.overtaken.store(true, Relaxed);
        }
    }
}

/// How the reply to a get stands to what is recorded.
#[derive(Debug, PartialEq)]
pub enum Order {
    Newer,
    Older,
    /// Only another get can tell.
    Unknown,
    /// It was asked for later, and has a lower version.
    RolledBack,
}

/// A get that was not for the `latest` state may have been answered from a cache that lags.
pub fn order(stored: Option<&Answer>, reply: &Reply, overtaken: bool, latest: bool) -> Order {
    let (code, in_order) = (reply.status(), latest && !overtaken);
    if code != StatusCode::OK && code != StatusCode::NOT_FOUND {
        return Order::Newer;
    }
    let Some(stored) = stored else {
        return if overtaken {
            Order::Unknown
        } else {
            Order::Newer
        };
    };
    let refusal = stored.metadata.refusal.as_ref();
    let stored_code = refusal.map_or(StatusCode::OK.as_u16(), |refusal| refusal.code);
    let is_lower = code == StatusCode::OK && (1..stored.version).contains(&version_in(reply));
    match (code == stored_code, is_lower, in_order) {
        (true, true, true) => Order::RolledBack,
        (_, _, true) => Order::Newer,
        (true, true, false) => Order::Older,
        // A write has overtaken it, and its record has not caught up with that yet.
        (true, false, false) if stored.metadata.is_outdated(0) => Order::Unknown,
        (true, false, false) => Order::Newer,
        (false, _, false) => Order::Unknown,
    }
}
