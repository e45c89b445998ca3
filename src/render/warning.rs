//! The `Warning` header that tells a stored answer from the server's.

use std::time::{Duration, SystemTime};

use hyper::Response;
use hyper::header::{HeaderValue, WARNING};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Reader;
use crate::auth::ClockFloor;
use crate::cache::Stale;
use crate::telemetry::text::duration;

/// client-go logs every warning, and kubelet asks all the time.
const KUBELET_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Warnings {
    kubelet_warned: Mutex<Option<Instant>>,
}

impl Warnings {
    /// Adds the header, if the response is [`Stale`].
    pub async fn add<B>(&self, response: &mut Response<B>, reader: &Reader, floor: &ClockFloor) {
        let Some(&Stale { confirmed }) = response.extensions().get() else {
            return;
        };
        if reader.is_kubelet() {
            let mut warned = self.kubelet_warned.lock();
            if warned.is_some_and(|at| at.elapsed() < KUBELET_INTERVAL) {
                return;
            }
            *warned = Some(Instant::now());
        }
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = clock.as_secs().max(floor.now().await.unwrap_or(0));
        let age = confirmed.map_or("of unknown age".into(), |confirmed| {
            format!("{} old", duration(now.saturating_sub(confirmed)))
        });
        let text =
            format!("299 - \"holdfast: this is a stored answer, {age}; the API server gave none\"");
        let headers = response.headers_mut();
        headers.extend(HeaderValue::try_from(text).map(|text| (WARNING, text)));
    }
}
