//! How far back the server's history of each resource goes, as its 410s have told.
//!
//! After a server restart each of a node's Secrets would otherwise find that out by a watch of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::api::Version;
use crate::api::body::Body;
use crate::api::path::Resource;

/// Short, since the next server to be asked may remember more.
const TRUSTED_FOR: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Expiries(Arc<Mutex<HashMap<Resource, (Version, Instant)>>>);

impl Expiries {
    /// The oldest version that a watch can start from, if that is known.
    pub fn oldest(&self, resource: &Resource) -> Option<Version> {
        let mut all = self.0.lock();
        all.retain(|_, (_, told)| told.elapsed() < TRUSTED_FOR);
        all.get(resource).map(|(oldest, _)| *oldest)
    }

    /// Passes a watch's events on, and takes note if the first is a 410.
    pub fn observe(&self, resource: &Resource, events: Body) -> Body {
        let mut unheard = Some(Box::new((self.clone(), resource.clone())));
        Body::new(events.map_frame(move |header| {
            if let Some(listener) = unheard.take()
                && let Some(oldest) = header.data_ref().and_then(|event| oldest_in(event))
            {
                let (expiries, resource) = *listener;
                expiries.0.lock().insert(resource, (oldest, Instant::now()));
            }
            header
        }))
    }
}

fn oldest_in(event: &[u8]) -> Option<Version> {
    let status = str::from_utf8(event.strip_prefix(br#"{"type":"ERROR""#)?).ok()?;
    let (_, versions) = status.split_once("too old resource version: ")?;
    versions.split(['(', ')']).nth(1)?.parse().ok()
}
