//! Fills a view from a list: staged beside what it holds, and swapped in whole. Objects that have
//! not changed are not written again.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::failure::Failure;
use super::key::Role;
use super::labels::LabelDigests;
use super::pager::{Item, Paged, Pager};
use super::refresh;
use super::siblings::Siblings;
use super::upstream_watch::UpstreamWatch;
use super::view::{self, Head};
use super::{ListWatch, entry, monotonic, quota};
use crate::api::Version;
use crate::api::media_type::MediaType;
use crate::api::object::Object;
use crate::store::{Bucket, Durability, Row, Snapshot, Stage, StoreError, Tier};

/// The server keeps at least 75 s of events. A list that takes longer collects them as it goes, or
/// the watch after it would get 410 and the view would be listed for ever.
const REPLAY_INTERVAL: Duration = Duration::from_secs(30);
/// The server sends a bookmark 2 s before a watch ends.
const REPLAY_WATCH: Duration = Duration::from_secs(5);
const LAST_REPLAYS: usize = 12;

/// The rows that the view held before, as hashes.
struct Before {
    hasher: RandomState,
    /// The key's hash, the row's, and whether the list has shown the key. Sorted.
    rows: Vec<(u64, u64, bool)>,
}

impl Before {
    async fn of(snapshot: &Snapshot) -> Result<Self, StoreError> {
        let (hasher, mut rows) = (RandomState::new(), Vec::new());
        let hashes = |row: &Row| {
            (
                hasher.hash_one(&*row.key),
                hasher.hash_one(&row.value[..]),
                false,
            )
        };
        snapshot.for_each(|row| rows.push(hashes(row))).await?;
        rows.sort_unstable();
        Ok(Self { hasher, rows })
    }

    fn entry(&mut self, key: &str) -> Option<&mut (u64, u64, bool)> {
        let hash = self.hasher.hash_one(key);
        let at = self.rows.binary_search_by_key(&hash, |row| row.0);
        self.rows.get_mut(at.ok()?)
    }

    /// Notes that the key is accounted for, and returns whether its row stays as it is.
    fn keeps(&mut self, key: &str, row: Option<&[u8]>) -> bool {
        let hash = row.map(|row| self.hasher.hash_one(row));
        self.entry(key)
            .is_some_and(|entry| !std::mem::replace(&mut entry.2, true) && Some(entry.1) == hash)
    }
}

struct Relist<'a> {
    target: ListWatch<'a>,
    old_rows: Snapshot,
    before: Before,
    stage: Stage,
    /// The version up to which events have been staged, and the keys that they settled.
    replayed: Option<Version>,
    settled: HashSet<String>,
    deleted: Vec<String>,
    labels: LabelDigests,
    /// An object has a lower version than it had.
    rolled_back: bool,
    siblings: Siblings<'a>,
}

/// `latest` asks for the server's latest state, whatever version that has.
pub async fn relist(target: ListWatch<'_>, latest: bool) -> Result<(), Failure> {
    let ListWatch { cache, view, .. } = target;
    let bucket = view.bucket_or(|| entry::new_bucket(cache, view));
    let result = fill(target, &bucket, latest).await;
    view.remove_if_unwritten();
    result
}

async fn fill(target: ListWatch<'_>, bucket: &Bucket, latest: bool) -> Result<(), Failure> {
    let ListWatch { cache, view, .. } = target;
    let stored = view.version().filter(|&version| version > 0 && !latest);
    let mut pager = Pager::new(target, stored);
    let mut relist = Relist::begin(target, bucket).await?;
    let mut next_replay = Instant::now() + REPLAY_INTERVAL;
    loop {
        match pager.next().await? {
            Paged::Item(item) if relist.settled.contains(&item.key) => {}
            Paged::Item(item) => {
                if view.goes_by_labels() {
                    relist.labels.note(&item.key, Some(item.labels_digest));
                }
                relist.put_listed(&item).await?
            }
            Paged::Restart => {
                drop(relist);
                relist = Relist::begin(target, bucket).await?;
            }
            Paged::Pause if Instant::now() < next_replay || !view.key.can_be_followed() => {}
            Paged::Pause => {
                // A failure matters only if the pages turn out to be of different versions.
                let _ = relist.replay(pager.versions.unwrap_or_default().0).await;
                next_replay = Instant::now() + REPLAY_INTERVAL;
            }
            Paged::End => break,
        }
    }
    let (first, last) = pager.versions.unwrap_or_default();
    for _ in 0..LAST_REPLAYS {
        if relist.replayed.unwrap_or(first) >= last || !view.key.can_be_followed() {
            break;
        }
        relist.replay(first).await?;
    }
    let version = relist.replayed.unwrap_or(first);
    if version < last {
        return Err(Failure::Link(
            "the list took longer than the server keeps a state".into(),
        ));
    }
    Box::pin(cache.cluster.claimed()).await;
    let head = Head {
        header: Arc::new(pager.header),
        version,
        changed: version,
        warnings: pager.warnings,
    };
    relist.publish(head).await
}

impl<'a> Relist<'a> {
    async fn begin(target: ListWatch<'a>, bucket: &Bucket) -> Result<Self, StoreError> {
        let old_rows = bucket.snapshot()?;
        let before = Before::of(&old_rows).await?;
        Ok(Self {
            target,
            old_rows,
            before,
            stage: bucket.stage()?,
            replayed: None,
            settled: HashSet::new(),
            deleted: Vec::new(),
            labels: LabelDigests::default(),
            rolled_back: false,
            siblings: Siblings::of(target.cache, target.view),
        })
    }

    /// A restore with a bumped revision leaves the list's version high, and shows only in its objects.
    async fn put_listed(&mut self, item: &Item) -> Result<(), StoreError> {
        if !self.put(&item.key, Some(&item.json)).await? {
            return Ok(());
        }
        self.siblings
            .note(&item.key, Some(&item.json), item.version)
            .await;
        if self.target.view.key.media_type == MediaType::Full
            && self.target.view.version() > Some(item.version.max(view::SEEDED))
            && let Some(old) = self.old_rows.get(&item.key).await?
        {
            let old = Object::parse(&old).unwrap_or_default().metadata.version();
            self.rolled_back |= item.version < old;
        }
        Ok(())
    }

    /// Returns whether that is a change.
    async fn put(&mut self, key: &str, row: Option<&[u8]>) -> Result<bool, StoreError> {
        let changes = !self.before.keeps(key, row);
        if changes {
            self.stage.put(key, row).await?;
            if row.is_some() {
                quota::room_for(self.target.cache, self.target.view)?;
            } else {
                self.deleted.push(key.into());
            }
        }
        Ok(changes)
    }

    /// Stages the events since the first page. They have the last word on their objects, whichever
    /// version the page with that object has, as long as they reach as far as the last page.
    async fn replay(&mut self, first: Version) -> Result<(), Failure> {
        let after = self.replayed.unwrap_or(first);
        let mut events = UpstreamWatch::open(self.target, after, REPLAY_WATCH, true).await?;
        let too_long = |_| Failure::Link("a short watch did not end".into());
        while let Some(batch) =
            (timeout(REPLAY_INTERVAL, events.next()).await).map_err(too_long)??
        {
            for event in batch {
                if let Some((key, row)) = event.row() {
                    self.put(key, row).await?;
                    self.settled.insert(key.into());
                    self.labels.note(key, None);
                }
                self.replayed = Some(event.version);
            }
            self.target.cache.client.progressed();
        }
        Ok(())
    }

    async fn publish(mut self, mut head: Head) -> Result<(), Failure> {
        let mut vanished = Vec::new();
        if self.before.rows.iter().any(|(.., listed)| !listed) {
            let mut unlisted =
                |key: &str| self.before.entry(key).is_some_and(|(.., listed)| !*listed);
            self.old_rows
                .for_each(|row| vanished.extend(unlisted(&row.key).then(|| row.key.clone())))
                .await?;
        }
        for key in vanished {
            self.put(&key, None).await?;
            self.siblings.note(&key, None, head.version).await;
        }
        let ListWatch { cache, view, .. } = self.target;
        drop(self.old_rows);
        let deleted = Vec::from_iter(self.deleted.iter().map(|key| (key.as_str(), head.version)));
        monotonic::objects_left(cache, view, &deleted).await;
        quota::room_for(cache, view)?;

        let old = view.read(|state| state.contents.head().cloned());
        let unsuspended = view.update_quietly(|state| {
            state.metadata.confirmed = cache.auth.floor.last_heard();
            state.metadata.answered(None)
        });
        let is_alike = |old: &Arc<Head>| old.header == head.header && old.version != view::SEEDED;
        let unchanged = self.stage.is_empty() && old.as_ref().is_some_and(is_alike);
        let went_back =
            self.rolled_back || old.as_ref().is_some_and(|old| head.version < old.version);
        // An object may have come and gone between two equal lists, but not if they hold the only
        // one that can be in them.
        let only_object =
            matches!(view.role, Role::Mounted | Role::Node) && self.before.rows.len() == 1;
        let seamless = old
            .as_ref()
            .filter(|old| unchanged && !went_back && (old.version == head.version || only_object));
        if let Some(old) = seamless {
            head.changed = old.changed;
        }
        let is_first = old.as_ref().is_none_or(|old| old.version == view::SEEDED);
        let invalidated =
            view.update_quietly(|state| std::mem::take(&mut state.metadata.invalidated));
        // After a crash the old version would be resumed from, once the server had reached it again.
        let diverged = went_back || (invalidated && seamless.is_none());
        let durability = if unchanged && !invalidated && !diverged && !unsuspended {
            Durability::Whenever
        } else if is_first
            || diverged
            || unsuspended
            || view.role.tier() == Tier::Boot
            || entry::can_afford_commit(cache, &view.key.identity)
        {
            Durability::Now
        } else {
            Durability::Batch
        };
        if let Some(old) = old.as_ref().filter(|_| went_back) {
            tracing::warn!(
                "the API server went back in time, as after a restore; replaced {} at version {} with version {}",
                view.key,
                old.version,
                head.version
            );
            if !invalidated && head.version > 0 && view.key.resource.is_built_in() {
                refresh::invalidate_all(cache, Some(view));
            }
        }

        let (version, seamless) = (head.version, seamless.is_some());
        let announce = |state: &mut view::State| {
            if !seamless {
                state.watch_cache.restart(version);
            }
            state.demand.expire_watchers_beyond(version);
            if diverged {
                state.demand.expire_watchers();
            }
            state.listed(self.labels);
        };
        let write = |_: &Bucket, stored: &_| self.stage.publish(stored, durability);
        Ok(view.advance(head, durability, write, announce).await?)
    }
}
