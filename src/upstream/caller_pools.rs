//! Chooses the pool for a caller's request, to keep bad tokens off the connections that pods share.
//!
//! After a 401 or an anonymous request, the server accepts no new requests on that connection, but keeps it
//! open for its watches. One pod could therefore make the agent hold a connection for each watch. A second
//! pool costs handshakes, so it is used only for a while after a 401.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use hyper::header::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::server::Pool;

const STRICT_PERIOD: Duration = Duration::from_secs(600);
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct CallerPools {
    hasher: RandomState,
    accepted: Mutex<HashSet<u64>>,
    last_refusal: Mutex<Option<Instant>>,
}

impl CallerPools {
    pub fn pool(&self, authorization: &HeaderValue) -> Pool {
        let strict = (self.last_refusal.lock()).is_some_and(|at| at.elapsed() < STRICT_PERIOD);
        let accepted = || (self.accepted.lock()).contains(&self.hasher.hash_one(authorization));
        match is_token(authorization) && (!strict || accepted()) {
            true => Pool::Callers,
            false => Pool::Unverified,
        }
    }

    pub fn note(&self, authorization: &HeaderValue, refused: bool) {
        let (mut accepted, hash) = (self.accepted.lock(), self.hasher.hash_one(authorization));
        if refused {
            accepted.remove(&hash);
            *self.last_refusal.lock() = Some(Instant::now());
        } else if accepted.insert(hash) && accepted.len() > REMEMBERED {
            *accepted = HashSet::from([hash]);
        }
    }
}

/// The server treats any other `Authorization` header as anonymous.
fn is_token(authorization: &HeaderValue) -> bool {
    let mut words = authorization.as_bytes().split(|&byte| byte == b' ');
    let scheme = words.next().unwrap_or_default();
    scheme.eq_ignore_ascii_case(b"bearer") && words.next().is_some_and(|word| !word.is_empty())
}
