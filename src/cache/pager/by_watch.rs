//! A page of one object that is too large for the link. The server ends a list after 60 s, moving
//! or not, but lets a watch go on. So the list gives only the object's name, and a watch the rest.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::{Item, Pager};
use crate::api::list::{ListHeader, ListMeta};
use crate::api::media_type::MediaType;
use crate::api::object::{Object, split_key};
use crate::api::request::Selection;
use crate::api::{Version, body};
use crate::cache::ListWatch;
use crate::cache::client::Request;
use crate::cache::failure::Failure;
use crate::cache::key::ViewKey;
use crate::cache::upstream_watch::UpstreamWatch;
use crate::cache::view::{SEEDED, View};
use crate::upstream::UpstreamError;

const WATCH_TIME: Duration = Duration::from_secs(3600);
/// A watch says nothing if the object has been deleted meanwhile.
const SILENCE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Names<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<Object<'a>>>,
}

impl Pager<'_> {
    pub(super) fn can_go_by_watch(&self) -> bool {
        self.target.view.key.media_type == MediaType::Full
            && !self.target.view.read(|state| state.status.is_unwatchable())
    }

    /// `None` if this page is better asked for as usual.
    pub(super) async fn next_by_watch(&mut self) -> Result<Option<Item>, Failure> {
        if !self.can_go_by_watch() {
            return Ok(None);
        }
        let reply = body::buffer(self.request(Request::Probe, 1).await?.response).await?;
        let Names { metadata, items } = serde_json::from_slice(reply.body())?;
        let Some([named]) = items.as_deref() else {
            return Ok(None);
        };
        let (key, version) = (named.metadata.key(), named.metadata.version());
        let json = match stored(self.target.view, &key, version).await? {
            Some(json) => json,
            // Only a list is gzipped, so that is tried first.
            None if self.limit > 1 => return Ok(None),
            None => self.watch_for(&key, version).await?,
        };
        let object = Object::parse(&json)?;
        if self.versions.is_none() {
            self.header = ListHeader {
                kind: format!("{}List", object.kind),
                api_version: self.target.view.key.resource.api_version.clone(),
                column_definitions: None,
            };
        }
        let (version, labels_digest) = (object.metadata.version(), object.metadata.labels_digest());
        self.turn_page(metadata, 1);
        // It may be newer than the list, like a later page.
        self.versions = self
            .versions
            .map(|(first, last)| (first, last.max(version)));
        Ok(Some(Item {
            key,
            version,
            labels_digest,
            json,
        }))
    }

    /// The object at this version, or a later one.
    async fn watch_for(&mut self, key: &str, version: Version) -> Result<Vec<u8>, Failure> {
        let (cache, (namespace, name)) = (self.target.cache, split_key(key));
        let key = ViewKey {
            selection: Selection::by_name(namespace, name),
            ..ViewKey::clone(&self.target.view.key)
        };
        let only = View::temporary(key);
        let target = ListWatch::new(cache, &only, self.target.caller);
        let mut events = UpstreamWatch::open(target, 0, WATCH_TIME, false).await?;
        loop {
            let heard = Instant::now();
            let batch = tokio::select! {
                batch = events.next() => batch?,
                () = cache.upstream.overdue(SILENCE, || heard) => None,
            };
            cache.client.progressed();
            for event in batch.ok_or(UpstreamError::Timeout)? {
                if let Some((_, Some(object))) = event.row().filter(|_| event.version >= version) {
                    return Ok(object.to_vec());
                }
            }
        }
    }
}

/// The stored object, if it has this version. After a restore, the same version may be another.
async fn stored(view: &View, key: &str, version: Version) -> Result<Option<Vec<u8>>, Failure> {
    let is_trusted = view.read(|state| !state.metadata.invalidated);
    let trusted = view.content().filter(|_| is_trusted);
    let Some(content) = trusted.filter(|content| content.head.version > SEEDED) else {
        return Ok(None);
    };
    let is_current =
        |row: &Vec<u8>| Object::parse(row).is_ok_and(|row| row.metadata.version() == version);
    Ok(content.rows.get(key).await?.filter(is_current))
}
