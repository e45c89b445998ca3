//! Remembers the requests that a server has answered with `Retry-After`.
//!
//! A client that is served a stored answer never sees the `Retry-After`, so it is kept here.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use hyper::header::HeaderMap;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Credential;
use crate::api::body::{self, Body};
use crate::api::status;

pub const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_ENTRIES: usize = 1024;

#[derive(Default)]
pub struct RetryAfter {
    hasher: RandomState,
    refused: Mutex<HashMap<u64, (Instant, StatusCode)>>,
}

impl RetryAfter {
    /// The key is the same for a request and its retries, whose versions and timeouts differ. It includes
    /// the epoch, so a new server is not bound by what the last one said.
    pub fn key(&self, epoch: u64, credential: &Credential, head: &Parts) -> u64 {
        let caller = match credential {
            Credential::Node => None,
            Credential::Caller(authorization) => Some(authorization),
        };
        let parameters = head.uri.query().unwrap_or_default().split('&');
        let subject: Vec<_> = parameters
            .filter(|each| each.contains("Selector=") || each.starts_with("watch="))
            .collect();
        (self.hasher).hash_one((epoch, caller, &head.method, head.uri.path(), subject))
    }

    /// Returns a local copy of the server's refusal, until its `Retry-After` has passed.
    pub fn refusal(&self, key: u64, now: Instant) -> Option<Response<Body>> {
        let (until, code) = *self.refused.lock().get(&key)?;
        let left = until.checked_duration_since(now)?;
        let seconds = left.as_millis().div_ceil(1000) as u64;
        let message = "the API server has asked that this be tried again later";
        let reply = status::retry_later(code, message, seconds);
        (seconds > 0).then(|| reply.map(body::full))
    }

    pub fn note(&self, key: u64, code: StatusCode, headers: &HeaderMap, now: Instant) {
        // A 504 with this header is about one version, which the next request may not name.
        if let (429 | 503, Some(wait)) = (code.as_u16(), status::retry_after(headers)) {
            let mut refused = self.refused.lock();
            refused.retain(|_, (until, _)| now < *until);
            if refused.len() < MAX_ENTRIES {
                refused.insert(key, (now + wait.min(MAX_RETRY_AFTER), code));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::header::RETRY_AFTER;

    use super::*;
    use crate::upstream::Outgoing;

    #[test]
    fn only_the_same_request_waits_and_at_most_a_minute() {
        let (retry_after, now) = (RetryAfter::default(), Instant::now());
        let key =
            |epoch, uri| retry_after.key(epoch, &Credential::Node, &Outgoing::get(uri, "*/*").head);
        let headers = HeaderMap::from_iter([(RETRY_AFTER, u64::MAX.into())]);
        let asked = key(1, "/pods?labelSelector=a&resourceVersion=1");
        retry_after.note(asked, StatusCode::TOO_MANY_REQUESTS, &headers, now);
        for (epoch, uri, seconds, wait) in [
            (1, "/pods?labelSelector=a&resourceVersion=2", 15, Some("45")),
            (1, "/pods?labelSelector=a", 60, None),
            (1, "/pods?labelSelector=b", 0, None),
            (1, "/pods?labelSelector=a&watch=true", 0, None),
            (2, "/pods?labelSelector=a", 0, None),
        ] {
            let refusal = retry_after.refusal(key(epoch, uri), now + Duration::from_secs(seconds));
            let told = (refusal.as_ref()).map(|it| it.headers()[RETRY_AFTER].to_str().unwrap());
            assert_eq!(told, wait, "{uri}");
        }
    }
}
