//! Finds the rows that a selector may match without reading all of a view.
//!
//! An index is built when a shared view is first asked for one name, or for one Service's
//! EndpointSlices, and goes when it is no longer used. So most nodes never pay for one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::view::{Content, View};
use crate::api::object::{self, split_key};
use crate::api::request::Selection;
use crate::api::selector::{Labels, Selector};
use crate::api::watch::Event;
use crate::store::{Row, Snapshot, StoreError};

const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// They take 2 MB. A larger view is read whole.
const MAX_KEYS: usize = 25_000;
const UNUSED: Duration = Duration::from_secs(600);
/// How many rows are read by their keys at a time.
const KEYS_AT_ONCE: usize = 16;

/// The part of a view that a client has asked for.
pub struct Subset {
    pub selection: Selection,
    pub selector: Selector,
}

#[derive(Clone, Copy)]
enum By {
    Name,
    ServiceName,
}

#[derive(Default)]
pub struct Indexes([Option<(Arc<Index>, Instant)>; 2]);

/// Keys are only ever added, so it serves every state since the one that it was built from.
struct Index {
    by: By,
    /// The hash of a term, and the key of an object that has or had it.
    keys: Mutex<BTreeSet<(u32, Box<str>)>>,
    /// The snapshot that it was built from, and how many keys it had then. `None` if too many.
    built: OnceCell<Option<((u64, u64), usize)>>,
}

impl Indexes {
    pub fn note(&mut self, event: &Event) {
        for slot in &mut self.0 {
            if let (Some((index, _)), Some((key, Some(row)))) = (&slot, event.row()) {
                index.add(key, row);
            }
            slot.take_if(|(index, _)| index.is_outgrown());
        }
    }

    pub fn expire(&mut self, now: Instant) {
        for slot in &mut self.0 {
            slot.take_if(|(_, used)| *used + UNUSED <= now);
        }
    }

    fn get(&mut self, by: By) -> Arc<Index> {
        let new = || Index {
            by,
            keys: Mutex::default(),
            built: OnceCell::new(),
        };
        let slot = &mut self.0[by as usize];
        let index = slot.take().map_or_else(|| new().into(), |(index, _)| index);
        slot.insert((index, Instant::now())).0.clone()
    }
}

impl Index {
    fn add(&self, key: &str, row: &[u8]) {
        let hash = |term: &str| crc32fast::hash(term.as_bytes());
        let term = match self.by {
            _ if self.built.get() == Some(&None) => None,
            By::Name => Some(hash(split_key(key).1)),
            By::ServiceName => Labels::of(row).label(SERVICE_NAME).map(hash),
        };
        let mut keys = self.keys.lock();
        if keys.len() <= MAX_KEYS || self.built.initialized() {
            keys.extend(term.map(|term| (term, key.into())));
        }
    }

    /// Whether so many objects have come, or come and gone, that it is better built again.
    fn is_outgrown(&self) -> bool {
        matches!(self.built.get(), Some(Some((_, keys))) if self.keys.lock().len() > keys * 3 / 2 + 1024)
    }

    /// `None` if it cannot tell for this state.
    async fn keys(
        &self,
        view: &View,
        rows: &Snapshot,
        term: &str,
    ) -> Result<Option<Vec<Arc<str>>>, StoreError> {
        let build = async || {
            let rows = view.content().ok_or(StoreError::Gone)?.rows;
            rows.for_each(|row| self.add(&row.key, &row.value)).await?;
            let mut keys = self.keys.lock();
            let built = (keys.len() <= MAX_KEYS).then(|| (rows.id(), keys.len()));
            keys.retain(|_| built.is_some());
            Ok::<_, StoreError>(built)
        };
        let (bucket, seq) = rows.id();
        let built = self.built.get_or_try_init(build).await?;
        let term = crc32fast::hash(term.as_bytes());
        let keys = self.keys.lock();
        let found = keys
            .range((term, Box::default())..)
            .take_while(|it| it.0 == term);
        let serves = built.is_some_and(|(from, _)| from.0 == bucket && from.1 <= seq);
        Ok(serves.then(|| found.map(|(_, key)| Arc::from(&**key)).collect()))
    }
}

/// The rows of one state that a selector may match, in key order.
pub struct Candidates {
    rows: Snapshot,
    /// What their keys begin with.
    prefix: String,
    keys: Option<Vec<Arc<str>>>,
}

impl Candidates {
    /// Those of one namespace, or of all if that is empty. `keys` narrows them further, and is sorted.
    pub fn new(rows: Snapshot, namespace: &str, keys: Option<Vec<Arc<str>>>) -> Self {
        let prefix = object::key(namespace, "");
        Self { rows, prefix, keys }
    }

    /// Only a shared view gets an index, since pods can have many.
    pub(super) async fn of(
        view: &View,
        content: &Content,
        selector: Option<&Selector>,
    ) -> Result<Self, StoreError> {
        let rows = content.rows.clone();
        let namespace = selector.map_or("", Selector::namespace);
        let name = selector.and_then(Selector::required_name);
        let service = selector.and_then(|it| it.required_label(SERVICE_NAME));
        let term = name
            .map(|it| (By::Name, it))
            .or(service.map(|it| (By::ServiceName, it)));
        let keys = match term {
            Some((By::Name, name)) if !namespace.is_empty() => {
                Some(vec![object::key(namespace, name).into()])
            }
            Some((by, term)) if view.is_shared() => {
                let index = view.update_quietly(|state| state.indexes.get(by));
                Box::pin(index.keys(view, &rows, term)).await?
            }
            _ => None,
        };
        Ok(Self::new(rows, namespace, keys))
    }

    /// The next few; none at the end.
    pub async fn after(&self, after: Option<&str>) -> Result<Vec<Row>, StoreError> {
        let after = after.max(Some(&*self.prefix).filter(|it| !it.is_empty()));
        let Some(keys) = &self.keys else {
            let mut rows = self.rows.after(after).await?;
            rows.retain(|row| row.key.starts_with(&self.prefix));
            return Ok(rows);
        };
        let keys = &keys[keys.partition_point(|key| Some(&**key) <= after)..];
        let mut rows = Vec::new();
        for key in keys.iter().take_while(|key| key.starts_with(&self.prefix)) {
            let value = self.rows.get(key).await?;
            rows.extend(value.map(|value| Row {
                key: key.clone(),
                value,
            }));
            let bytes: usize = rows.iter().map(|row| row.value.len()).sum();
            if rows.len() == KEYS_AT_ONCE || bytes > 64 << 10 {
                break;
            }
        }
        Ok(rows)
    }

    pub async fn for_each(&self, mut visit: impl FnMut(&Row)) -> Result<(), StoreError> {
        let mut rows = self.after(None).await?;
        while let Some(last) = rows.last() {
            rows.iter().for_each(&mut visit);
            rows = self.after(Some(&last.key.clone())).await?;
        }
        Ok(())
    }

    /// How many rows their namespace has.
    pub async fn count(&self) -> Result<u64, StoreError> {
        self.rows.count(&self.prefix).await
    }
}
