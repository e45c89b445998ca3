//! Keeps bad tokens off the connections that pods share.
//!
//! The server takes no more requests on a connection after a 401, or an anonymous request, but
//! keeps it for the watches that it has. One pod could so have the agent hold a connection for
//! each watch. A second pool costs handshakes, so it is used only for a while after a refusal.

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

/// With anything else, the server takes a request for an anonymous one.
fn is_token(authorization: &HeaderValue) -> bool {
    let mut words = authorization.as_bytes().split(|&byte| byte == b' ');
    let scheme = words.next().unwrap_or_default();
    scheme.eq_ignore_ascii_case(b"bearer") && words.next().is_some_and(|word| !word.is_empty())
}
