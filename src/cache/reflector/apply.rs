//! Writes a watch's events to their view.

use std::sync::Arc;

use tokio::time::Instant;

use crate::api::Version;
use crate::api::body::HUGE_OBJECT_BYTES;
use crate::api::object::node_digest;
use crate::api::watch::{Event, EventType};
use crate::auth::Identity;
use crate::cache::key::Role;
use crate::cache::siblings::Siblings;
use crate::cache::view::{Head, State, View};
use crate::cache::{Cache, monotonic, quota, sharing};
use crate::store::{Bucket, Durability, StoreError, Tier};

/// Returns the bytes of the changes among them. `last_node` is the [`node_digest`] of the last event.
pub async fn apply(
    cache: &Arc<Cache>,
    view: &View,
    mut batch: Vec<Event>,
    last_node: &mut Option<u32>,
) -> Result<usize, StoreError> {
    let head = view.read(|state| state.contents.head().map(|head| Head::clone(head)));
    let mut head = head.ok_or(StoreError::Gone)?;
    let mut bookmark: Version = 0;
    batch.retain(|event| {
        let news = event.version > head.version;
        head.version = head.version.max(event.version);
        if news && event.kind == EventType::Bookmark {
            bookmark = event.version;
        }
        news && event.row().is_some()
    });
    let mut durability = Durability::Whenever;
    for event in &batch {
        head.changed = event.version;
        let digest = (view.role == Role::Node && event.kind == EventType::Modified)
            .then(|| node_digest(&event.object))
            .flatten();
        let is_heartbeat = std::mem::replace(last_node, digest) == digest && digest.is_some();
        durability = match view.role.tier() {
            _ if is_heartbeat => durability,
            Tier::Boot => Durability::Now,
            Tier::Bulk => Durability::Batch,
        };
    }
    let is_deletion = |event: &&Event| event.kind == EventType::Deleted;
    let deleted = batch.iter().filter(is_deletion);
    let deleted = Vec::from_iter(deleted.map(|event| (&*event.key, event.version)));
    if deleted.len() < batch.len() {
        quota::room_for(cache, view)?;
    }
    monotonic::objects_left(cache, view, &deleted).await;
    let mut siblings = Siblings::of(cache, view);
    for event in &batch {
        let row = event.row().and_then(|(_, row)| row);
        siblings.note(&event.key, row, event.version).await;
    }
    let mut labels = view.update_quietly(|state| std::mem::take(&mut state.labels));
    let previous = sharing::replaced_by(view, &batch, &mut labels).await?;
    let batch = Vec::from_iter(batch.into_iter().map(Arc::new));
    let announce = |state: &mut State| {
        state.labels = labels;
        batch.iter().for_each(|event| state.indexes.note(event));
        let events = &mut state.watch_cache;
        events.extend(batch.iter().cloned(), Instant::now());
        for (version, object) in previous {
            events.set_previous(version, object);
        }
        events.bookmark = events.bookmark.max(bookmark);
    };
    let rows = batch.iter().filter_map(|event| event.row());
    let write = |bucket: &Bucket, stored: &_| bucket.write(stored, rows, durability);
    view.advance(head, durability, write, announce).await?;
    // It still has its seat, so many pods' huge objects do not pile up before the disk.
    let is_huge = |event: &Arc<Event>| event.object.len() >= HUGE_OBJECT_BYTES;
    if view.key.identity != Identity::Node
        && batch.iter().any(is_huge)
        && let Some(bucket) = view.bucket()
    {
        bucket.commit().await;
    }
    Ok(batch.iter().map(|event| event.line.len()).sum())
}
