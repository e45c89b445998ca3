//! A view as a list, streamed, and in pages if asked.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ClientState;
use crate::api::Version;
use crate::api::body::{Body, BodyError};
use crate::api::list::{ListHeader, ListMeta};
use crate::api::request::List;
use crate::cache::{Listing, Page};
use crate::store::StoreError;

/// A continue token of ours. It grants nothing: the view is found by the request and its caller.
#[derive(Serialize, Deserialize)]
pub struct ContinueToken {
    #[serde(rename = "holdfast")]
    state: (u64, u64),
    version: Version,
    after: String,
    remaining: Option<u64>,
    #[serde(default)]
    shared: bool,
}

impl ContinueToken {
    pub fn parse(token: &str) -> Option<Self> {
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).ok()?).ok()
    }

    pub fn page(&self) -> Page {
        Page {
            snapshot: self.state,
            version: self.version,
        }
    }

    pub fn is_of_shared_view(&self) -> bool {
        self.shared
    }

    fn token(&self) -> String {
        URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).unwrap_or_default())
    }
}

struct Writer {
    listing: Listing,
    client: Option<Box<ClientState>>,
    version: Version,
    /// What stored items begin with and listed ones do not.
    prefix: Option<String>,
    after: Option<Arc<str>>,
    limit: u64,
    sent: u64,
    /// How many items this page and the later ones have, where the server would say.
    remaining: Option<u64>,
    /// Read ahead, so that a failure can still be answered otherwise.
    first: Option<Bytes>,
    done: bool,
}

/// `None` if the rows cannot be read.
pub async fn body(
    list: &List,
    listing: Listing,
    mut client: Option<Box<ClientState>>,
    place: Option<&ContinueToken>,
) -> Option<Body> {
    let header = listing.content.head.header.clone();
    let version = place.map_or(listing.content.head.version, |place| place.version);
    if let (Some(client), Some(_)) = (&mut client, place) {
        client.resume(version);
    }
    let mut writer = Writer {
        listing,
        client,
        version,
        prefix: (header.kind != "PartialObjectMetadataList").then(|| header.item_prefix()),
        after: place.map(|place| place.after.as_str().into()),
        limit: list.limit.unwrap_or(u64::MAX),
        sent: 0,
        remaining: place.and_then(|place| place.remaining),
        first: None,
        done: false,
    };
    let begin = async {
        let is_first_page = list.limit.is_some() && place.is_none();
        if is_first_page && !list.collection.selection.has_selectors() && !writer.may_hide() {
            writer.remaining = Some(writer.listing.rows.count().await?);
        }
        writer.piece(header.opening().into_bytes()).await
    };
    let first = begin.await;
    let first = first.inspect_err(|cause| writer.listing.store_failed(*cause));
    writer.first = Some(first.ok()?);
    Some(crate::api::body::unfold(writer, Writer::next))
}

impl Writer {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BodyError> {
        let piece = match self.first.take() {
            Some(first) => first,
            None if self.done => return Ok(None),
            None => self
                .piece(Vec::new())
                .await
                .inspect_err(|cause| self.listing.store_failed(*cause))?,
        };
        Ok(Some((piece, self)))
    }

    /// Whether a filter may hide some rows.
    fn may_hide(&self) -> bool {
        (self.client.as_ref()).is_some_and(|client| client.transform.is_filtered(&client.inputs))
    }

    /// Ends a page that another will follow.
    fn turn_page(&self) -> ListMeta {
        self.listing.keep_for_paging();
        let place = ContinueToken {
            state: self.listing.content.rows.id(),
            version: self.version,
            after: self.after.as_deref().unwrap_or_default().into(),
            remaining: self.remaining.map(|count| count.saturating_sub(self.sent)),
            shared: (self.client.as_ref()).is_some_and(|it| it.transform.is_of_shared_view()),
        };
        ListMeta {
            continue_token: Some(place.token()),
            remaining_item_count: place.remaining,
            ..ListMeta::at(self.version)
        }
    }

    async fn piece(&mut self, mut out: Vec<u8>) -> Result<Bytes, StoreError> {
        let rows = self.listing.rows.after(self.after.as_deref()).await?;
        out.reserve(rows.iter().map(|row| row.value.len() + 1).sum());
        let mut end = rows.is_empty().then(|| ListMeta::at(self.version));
        for row in rows {
            let shown = match &self.client {
                Some(client) => client.show(&row),
                None => (self.listing.selector.as_ref())
                    .is_none_or(|selector| selector.matches_row(&row.key, &row.value))
                    .then(|| row.value[..].into()),
            };
            let Some(shown) = shown else {
                self.after = Some(row.key);
                continue;
            };
            if self.sent == self.limit {
                end = Some(self.turn_page());
                break;
            }
            if self.sent > 0 {
                out.push(b',');
            }
            let prefix = self.prefix.as_ref();
            match prefix.and_then(|prefix| shown.strip_prefix(prefix.as_bytes())) {
                Some(bare) => {
                    out.push(b'{');
                    out.extend_from_slice(bare);
                }
                None => out.extend_from_slice(&shown),
            }
            self.sent += 1;
            self.after = Some(row.key);
        }
        if let Some(metadata) = end {
            self.done = true;
            if let Some(client) = &self.client {
                client.checkpoint(self.version);
            }
            out.extend_from_slice(ListHeader::closing(&metadata).as_bytes());
            out.push(b'\n');
        }
        Ok(out.into())
    }
}
