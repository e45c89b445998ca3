//! A view as a list, streamed, and in pages if asked.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use hyper::Response;
use serde::{Deserialize, Serialize};

use super::resync::ClientState;
use super::{Reader, Renderer};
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

impl Renderer {
    /// `None` if the rows cannot be read.
    pub async fn list(
        self: &Arc<Self>,
        reader: &Reader,
        list: &List,
        mut listing: Listing,
        place: Option<&ContinueToken>,
    ) -> Option<Response<Body>> {
        let content = listing.content.clone();
        let (asked, header) = (&list.collection, &content.head.header);
        let version = place
            .as_ref()
            .map_or(content.head.version, |place| place.version);
        // A Table's rows go through no filter, and keep their selector.
        let selector = listing.selector.take_if(|_| !header.is_table());
        let mut client = self.client_state(reader, asked, header, selector).await;
        if let Some(client) = client.as_mut().filter(|_| place.is_some()) {
            client.resume(version);
        }
        let mut writer = Writer {
            listing,
            client,
            version,
            prefix: (header.kind != "PartialObjectMetadataList").then(|| header.item_prefix()),
            after: place.as_ref().map(|place| place.after.as_str().into()),
            limit: list.limit.unwrap_or(u64::MAX),
            sent: 0,
            remaining: place.as_ref().and_then(|place| place.remaining),
            first: None,
            done: false,
        };
        let begin = async {
            if list.limit.is_some() && place.is_none() && !asked.selection.has_selectors() {
                writer.remaining = writer.count().await?;
            }
            writer.piece(header.opening().into_bytes()).await
        };
        match begin.await {
            Ok(first) => writer.first = Some(first),
            Err(cause) => {
                writer.listing.store_failed(cause);
                return None;
            }
        }
        Some(super::respond(&content, super::body(writer, Writer::next)))
    }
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

    /// `None` if a filter may hide some.
    async fn count(&self) -> Result<Option<u64>, StoreError> {
        if self
            .client
            .as_ref()
            .is_some_and(|client| client.transform().is_filtered(client.inputs()))
        {
            return Ok(None);
        }
        self.listing.rows.count().await.map(Some)
    }

    async fn piece(&mut self, mut out: Vec<u8>) -> Result<Bytes, StoreError> {
        let rows = self.listing.rows.after(self.after.as_deref()).await?;
        out.reserve(rows.iter().map(|row| row.value.len() + 1).sum());
        self.done = rows.is_empty();
        let mut metadata = ListMeta::at(self.version);
        for row in rows {
            let shown = match &self.client {
                Some(client) => client
                    .transform()
                    .show(client.inputs(), &row.key, &row.value),
                None => (self.listing.selector.as_ref())
                    .is_none_or(|selector| selector.matches_row(&row.key, &row.value))
                    .then(|| row.value[..].into()),
            };
            let Some(shown) = shown else {
                self.after = Some(row.key);
                continue;
            };
            if self.sent == self.limit {
                self.listing.keep_for_paging();
                metadata.remaining_item_count = self
                    .remaining
                    .map(|remaining| remaining.saturating_sub(self.sent));
                let after = self.after.as_deref().unwrap_or_default().into();
                let place = ContinueToken {
                    state: self.listing.content.rows.id(),
                    version: self.version,
                    after,
                    remaining: metadata.remaining_item_count,
                    shared: self
                        .client
                        .as_ref()
                        .is_some_and(|client| client.transform().is_of_shared_view()),
                };
                metadata.continue_token = Some(place.token());
                self.done = true;
                break;
            }
            if self.sent > 0 {
                out.push(b',');
            }
            match self
                .prefix
                .as_ref()
                .and_then(|prefix| shown.strip_prefix(prefix.as_bytes()))
            {
                Some(bare) => {
                    out.push(b'{');
                    out.extend_from_slice(bare);
                }
                None => out.extend_from_slice(&shown),
            }
            self.sent += 1;
            self.after = Some(row.key);
        }
        if self.done {
            self.client
                .iter()
                .for_each(|client| client.checkpoint(self.version));
            out.extend_from_slice(ListHeader::closing(&metadata).as_bytes());
            out.push(b'\n');
        }
        Ok(out.into())
    }
}
