//! A view's rows, and the states of them that are still being read.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::api::Version;
use crate::api::body::Reply;
use crate::api::list::ListHeader;
use crate::store::{Bucket, Snapshot};

/// The version of what was seeded, which has none of its own. It is older than any object, so
/// even an earlier release, which would resume from it, can miss no event.
pub const SEEDED: Version = 1;

/// How many lists may be between their pages, and for how long.
const PAGED_LISTS: usize = 8;
const PAGING_TIME: Duration = Duration::from_secs(300);

/// Describes the rows of a view. That of a stored refusal is the default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    #[serde(rename = "frame")]
    pub header: Arc<ListHeader>,
    /// The rows are the server's state at this version.
    pub version: Version,
    /// Nothing happened to them between this version and that.
    pub changed: Version,
    /// The server's `Warning` headers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// One state of a view, readable for as long as it is held.
#[derive(Clone)]
pub struct Content {
    pub head: Arc<Head>,
    pub rows: Snapshot,
    pub stale: Option<Stale>,
}

impl Content {
    /// The same rows, as the state at another version at which they are known to be the server's.
    pub fn at(self, version: Version) -> Self {
        let head = Arc::new(Head {
            version,
            ..Head::clone(&self.head)
        });
        Self { head, ..self }
    }
}

/// Marks an answer that is given in place of the server's.
#[derive(Clone, Copy)]
pub struct Stale {
    /// When the server last confirmed it, in seconds since 1970.
    pub confirmed: Option<u64>,
}

impl Stale {
    pub fn mark(self, mut reply: Reply) -> Reply {
        reply.extensions_mut().insert(self);
        reply
    }
}

/// The state from which a list's earlier pages came.
#[derive(Clone, Copy)]
pub struct Page {
    pub snapshot: (u64, u64),
    pub version: Version,
}

/// Only [`View`](super::View) changes it.
#[derive(Default)]
pub struct Contents {
    pub(super) bucket: Option<Bucket>,
    /// Describes what the bucket holds.
    pub(super) written: Option<Arc<Head>>,
    /// Describes what clients see. It lags while a commit is awaited, and `held` has its rows.
    pub(super) shown: Option<Arc<Head>>,
    pub(super) held: Option<Snapshot>,
    pub(super) listed_at: Option<Instant>,
    paged: Vec<(Content, Instant)>,
    /// A list has shown that the rows of the first version are also the server's at the second.
    unchanged: (Version, Version),
}

impl Contents {
    pub fn bucket(&self) -> Option<&Bucket> {
        self.bucket.as_ref()
    }

    pub fn head(&self) -> Option<&Arc<Head>> {
        self.shown.as_ref()
    }

    /// Whether it has no rows and no refusal to show.
    pub fn is_absent(&self) -> bool {
        self.shown.is_none()
    }

    /// Whether the store has a state of it, shown yet or not.
    pub fn is_written(&self) -> bool {
        self.written.is_some()
    }

    pub fn is_seeded(&self) -> bool {
        self.version() == Some(SEEDED)
    }

    pub fn version(&self) -> Option<Version> {
        self.head().map(|head| head.version)
    }

    /// Its version, if the server gave it that.
    pub fn listed_version(&self) -> Option<Version> {
        self.version().filter(|&version| version > SEEDED)
    }

    /// The latest version at which its rows are known to be the server's.
    pub fn current_at(&self) -> Option<Version> {
        let (from, until) = self.unchanged;
        self.version().map(|it| if it == from { until } else { it })
    }

    pub fn note_unchanged(&mut self, from: Version, until: Version) {
        self.unchanged = self.unchanged.max((from, until));
    }

    /// The version of its last change.
    pub fn changed(&self) -> Option<Version> {
        self.head().map(|head| head.changed)
    }

    pub fn was_listed_within(&self, time: Duration) -> bool {
        self.listed_at.is_some_and(|at| at.elapsed() < time)
    }

    /// About how many bytes it takes in the store.
    pub fn size(&self) -> u64 {
        self.bucket().map_or(0, Bucket::size)
    }

    pub fn content(&self) -> Option<Content> {
        let rows = (self.held.clone()).or_else(|| self.bucket()?.snapshot().ok())?;
        Some(Content {
            head: self.shown.clone()?,
            rows,
            stale: None,
        })
    }

    /// The current state may do, also after a restart.
    pub fn paged(&self, page: Page) -> Option<Content> {
        let kept = self.paged.iter().map(|(content, _)| content.clone());
        let current = self.content().filter(|it| it.head.changed <= page.version);
        kept.chain(current).find(|it| it.rows.id() == page.snapshot)
    }

    /// Shows at once what a bucket holds already.
    pub(super) fn fill(&mut self, bucket: Bucket, head: Arc<Head>) {
        self.bucket = Some(bucket);
        self.written = Some(head.clone());
        self.shown = Some(head);
    }

    pub(super) fn keep_for_paging(&mut self, content: &Content) {
        let id = content.rows.id();
        self.paged.retain(|(kept, _)| kept.rows.id() != id);
        if self.paged.len() == PAGED_LISTS {
            self.paged.remove(0);
        }
        let until = Instant::now() + PAGING_TIME;
        self.paged.push((content.clone(), until));
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.paged.retain(|(_, until)| now < *until);
    }
}
