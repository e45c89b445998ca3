//! Keeps this node's key, port and testimony on its Node. It writes only when one of them changes.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::sync::watch::Receiver;
use tokio::time::sleep;

use super::{OwnNode, Site};
use crate::policy::site::{KEY, PORT, TESTIMONY};
use crate::upstream::{Backoff, Credential};

pub const ANNOTATIONS: [&str; 3] = [KEY, PORT, TESTIMONY];
/// Bounds the writes if something else keeps undoing ours.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// `wanted` gives the annotations that matter now; null removes one. `changes` says when to ask again.
pub async fn keep<T>(
    site: &Site,
    mut changes: Receiver<T>,
    wanted: impl Fn() -> Vec<(&'static str, Value)>,
) -> Infallible {
    let (mut own, mut link) = (site.own.subscribe(), site.upstream.changes());
    let (mut backoff, mut is_failing) = (Backoff::new(2 * MIN_INTERVAL), false);
    loop {
        let is_online = link.borrow_and_update().serves(&Credential::Node);
        changes.mark_unchanged();
        let patch = difference(&own.borrow_and_update(), wanted()).filter(|_| is_online);
        let Some(patch) = patch else {
            tokio::select! {
                _ = own.changed() => {}
                _ = link.changed() => {}
                _ = changes.changed() => {}
            }
            continue;
        };
        match Box::pin(site.node.patch_status(&patch)).await {
            Ok(()) => {
                backoff.reset();
                is_failing = false;
                sleep(MIN_INTERVAL).await;
            }
            Err(cause) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!(
                        "cannot tell the cloud of this node's place in its site: {cause}"
                    );
                }
                sleep(backoff.pause(LONGEST_PAUSE)).await;
            }
        }
    }
}

fn difference(own: &OwnNode, wanted: Vec<(&str, Value)>) -> Option<Value> {
    let differs =
        |(key, value): &(&str, Value)| own.annotations.get(*key).unwrap_or(&Value::Null) != value;
    let changed = Map::from_iter(
        wanted
            .into_iter()
            .filter(differs)
            .map(|(key, it)| (key.into(), it)),
    );
    (!changed.is_empty()).then(|| json!({"metadata": {"annotations": changed}}))
}
