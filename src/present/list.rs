//! A view as a list, streamed, and in pages if asked.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use hyper::Response;
use serde::{Deserialize, Serialize};

use crate::access::Caller;
use crate::api::Version;
use crate::api::body::{Body, BodyError};
use crate::api::call::List;
use crate::api::list::{Frame, ListMeta};
use crate::replica::{Listing, Outcome, Replica};
use crate::store::StoreError;

/// A continue token of ours. It grants nothing: the view is found by the request and its caller.
#[derive(Serialize, Deserialize)]
struct Place {
    #[serde(rename = "holdfast")]
    state: (u64, u64),
    version: Version,
    after: String,
    remaining: Option<u64>,
}

impl Place {
    fn parse(token: &str) -> Option<Self> {
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).ok()?).ok()
    }

    fn token(&self) -> String {
        URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).unwrap_or_default())
    }
}

struct Writer {
    listing: Listing,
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

pub async fn list(replica: &Arc<Replica>, caller: &Caller, list: &List) -> Outcome<Response<Body>> {
    let place = match list.continue_token.as_deref().map(Place::parse) {
        Some(None) => return Outcome::Forward(None),
        place => place.flatten(),
    };
    let outcome = match &place {
        Some(place) => {
            replica
                .continue_list(caller, &list.collection, place.state, place.version)
                .await
        }
        None => replica.list(caller, list).await,
    };
    let listing = match outcome.served() {
        Ok(listing) => listing,
        Err(other) => return other,
    };
    let content = listing.content.clone();
    let frame = &content.head.frame;
    let mut writer = Writer {
        listing,
        version: place
            .as_ref()
            .map_or(content.head.version, |place| place.version),
        prefix: (frame.kind != "PartialObjectMetadataList").then(|| frame.item_prefix()),
        after: place.as_ref().map(|place| place.after.as_str().into()),
        limit: list.limit.unwrap_or(u64::MAX),
        sent: 0,
        remaining: place.as_ref().and_then(|place| place.remaining),
        first: None,
        done: false,
    };
    let begin = async {
        if list.limit.is_some() && place.is_none() && !list.collection.selection.has_selectors() {
            writer.remaining = Some(content.rows.count().await?);
        }
        writer.piece(frame.opening().into_bytes()).await
    };
    match begin.await {
        Ok(first) => writer.first = Some(first),
        Err(cause) => {
            writer.listing.store_failed(cause);
            return Outcome::Forward(None);
        }
    }
    Outcome::Serve(super::stream(&content, writer, Writer::next))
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

    async fn piece(&mut self, mut out: Vec<u8>) -> Result<Bytes, StoreError> {
        let rows = self
            .listing
            .content
            .rows
            .after(self.after.as_deref())
            .await?;
        out.reserve(rows.iter().map(|row| row.value.len() + 1).sum());
        self.done = rows.is_empty();
        let mut metadata = ListMeta::at(self.version);
        for row in rows {
            if self.sent == self.limit {
                self.listing.keep_for_paging();
                metadata.remaining_item_count = self
                    .remaining
                    .map(|remaining| remaining.saturating_sub(self.sent));
                let after = self.after.as_deref().unwrap_or_default().into();
                let place = Place {
                    state: self.listing.content.rows.id(),
                    version: self.version,
                    after,
                    remaining: metadata.remaining_item_count,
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
                .and_then(|prefix| row.value.strip_prefix(prefix.as_bytes()))
            {
                Some(bare) => {
                    out.push(b'{');
                    out.extend_from_slice(bare);
                }
                None => out.extend_from_slice(&row.value),
            }
            self.sent += 1;
            self.after = Some(row.key);
        }
        if self.done {
            out.extend_from_slice(Frame::closing(&metadata).as_bytes());
            out.push(b'\n');
        }
        Ok(out.into())
    }
}
