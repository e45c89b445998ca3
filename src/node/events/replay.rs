//! Brings the Events that wait to the cloud, or else to flash.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::StatusCode;
use serde_json::json;
use tokio::time::sleep;

use super::{Events, Kept};
use crate::api::object::split_key;
use crate::api::path::Resource;
use crate::api::status;
use crate::auth::{Auth, Caller};
use crate::node::MERGE_PATCH;
use crate::upstream::{Backoff, Credential, Outgoing, Upstream};

/// A boot brings hundreds of Events, and a commit for each would slow it and wear the card.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Few enough to leave a slow link to kubelet.
const AT_ONCE: usize = 4;

pub async fn run(events: Arc<Events>, upstream: Arc<Upstream>, auth: Arc<Auth>) {
    let (mut link, mut changes) = (upstream.changes(), events.subscribe());
    let mut backoff = Backoff::new(FIRST_PAUSE);
    events.loaded().await;
    loop {
        changes.mark_unchanged();
        let is_online = link.borrow_and_update().serves(&Credential::Node);
        let must_repeat = is_online
            && events.waiting() > 0
            && !Box::pin(send_all(&events, &upstream, &auth)).await;
        if must_repeat {
            tokio::select! {
                _ = link.changed() => {}
                () = sleep(backoff.pause(LONGEST_PAUSE)) => {}
            }
            continue;
        }
        backoff.reset();
        let settled = async {
            let _ = changes.changed().await;
            if !is_online {
                sleep(COMMIT_INTERVAL).await;
                events.commit().await;
            }
        };
        tokio::select! {
            _ = link.changed() => {}
            () = settled => {}
        }
    }
}

/// Returns whether none must be tried again.
async fn send_all(events: &Events, upstream: &Upstream, auth: &Auth) -> bool {
    let mut waiting = events.select(|kept| !kept.is_sent);
    // An account may have to wait for a new token, which must not hold up kubelet's.
    waiting.sort_by_key(|(_, kept)| kept.writer.user().is_some());
    for some in waiting.chunks(AT_ONCE) {
        let sent = join_all(
            some.iter()
                .map(|(key, kept)| send(upstream, auth, key, kept)),
        )
        .await;
        for ((key, kept), is_taken) in some.iter().zip(&sent) {
            let Some(is_taken) = is_taken else { continue };
            if !is_taken {
                events.count(|tally| tally.dropped += 1);
            }
            events.settle(key, kept);
        }
        if sent.contains(&None) {
            return false;
        }
    }
    events.commit().await;
    true
}

/// Whether the server took it. `None` if it gave no answer. Sending one twice does no harm.
async fn send(upstream: &Upstream, auth: &Auth, key: &str, kept: &Kept) -> Option<bool> {
    let Some(Caller { credential, .. }) = auth.caller_of(&kept.writer).await else {
        return Some(false);
    };
    let ((namespace, name), events) = (split_key(key), Resource::core("events"));
    let create = Outgoing::post(&events.path(namespace, ""), kept.json.to_string().into());
    let mut reply = upstream.fetch(&credential, create).await.ok()?;
    if reply.status() == StatusCode::CONFLICT {
        let event: serde_json::Value = serde_json::from_str(&kept.json).unwrap_or_default();
        let repeat = json!({"count": event["count"], "lastTimestamp": event["lastTimestamp"], "message": event["message"]});
        let patch = Outgoing::patch(
            &events.path(namespace, name),
            MERGE_PATCH,
            repeat.to_string().into(),
        );
        reply = upstream.fetch(&credential, patch).await.ok()?;
    }
    match reply.status() {
        code if code.is_success() => Some(true),
        // A server that has just started forbids falsely.
        StatusCode::FORBIDDEN if upstream.recheck_readiness().is_zero() => None,
        code if code == StatusCode::UNAUTHORIZED || status::is_no_answer(code) => None,
        _ => {
            tracing::debug!("dropping the event {key:?}: {}", status::message(&reply));
            Some(false)
        }
    }
}
