//! Lists a collection page by page, then watches it, for ever.
//!
//! kube-runtime's watcher is not used because it resumes without checking its version, and so would skip
//! events after an etcd restore. Its store also holds two copies of everything during a relist.

use std::convert::Infallible;
use std::time::Duration;

use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use tracing::{info, warn};

use super::api::{Api, Error, Status};

/// A page is the most that is ever in memory unslimmed.
const PAGE: &str = "250";
/// The server sends a bookmark every minute, so a watch this quiet has probably lost its peer.
const QUIET: Duration = Duration::from_secs(100);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(8);

pub enum WatchEvent<T> {
    /// A list begins. Whatever is not `Applied` between here and `Listed` no longer exists.
    Listing,
    Listed,
    Applied(T),
    Deleted(T),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Page {
    metadata: Position,
    items: Option<Vec<Box<RawValue>>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Versioned {
    metadata: Position,
}

/// `fields` is a field selector, or empty.
pub async fn list_and_watch<T: DeserializeOwned>(
    api: &Api,
    path: &str,
    fields: &str,
    mut sink: impl FnMut(WatchEvent<T>),
) -> Infallible {
    let collection = Collection { api, path, fields };
    let mut version = None;
    let mut pause = FIRST_RETRY;
    loop {
        let outcome = match &mut version {
            None => collection
                .list(&mut sink)
                .await
                .map(|at| version = Some(at)),
            Some(version) => collection.watch(version, &mut sink).await,
        };
        match outcome {
            Ok(()) => {
                if pause > FIRST_RETRY {
                    info!("reading {path} again");
                }
                pause = FIRST_RETRY;
            }
            Err(cause) => {
                // The version is too old, or too new.
                if matches!(cause.code(), Some(410 | 504)) || matches!(cause, Error::Unreadable(_))
                {
                    version = None;
                }
                if cause.code() != Some(410) {
                    warn!("cannot read {path}: {cause}");
                    pause = (pause * 2).min(LAST_RETRY);
                }
            }
        }
        tokio::time::sleep(super::jittered(pause)).await;
    }
}

struct Collection<'a> {
    api: &'a Api,
    path: &'a str,
    fields: &'a str,
}

impl Collection<'_> {
    fn url(&self, query: &[(&str, &str)]) -> String {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("fieldSelector", self.fields)
            .extend_pairs(query)
            .finish();
        format!("{}?{query}", self.path)
    }

    /// One bad object fails alone.
    fn read<T: DeserializeOwned>(&self, object: &RawValue) -> Option<T> {
        serde_json::from_str(object.get())
            .inspect_err(|cause| warn!("skipping an object of {}: {cause}", self.path))
            .ok()
    }

    async fn list<T: DeserializeOwned>(
        &self,
        sink: &mut impl FnMut(WatchEvent<T>),
    ) -> Result<String, Error> {
        sink(WatchEvent::Listing);
        let mut next = String::new();
        loop {
            let url = self.url(&[("limit", PAGE), ("continue", &next)]);
            let page: Page = self.api.get(&url).await?;
            for item in page.items.iter().flatten().filter_map(|raw| self.read(raw)) {
                sink(WatchEvent::Applied(item));
            }
            next = page.metadata.r#continue;
            if next.is_empty() {
                sink(WatchEvent::Listed);
                return Ok(page.metadata.resource_version);
            }
        }
    }

    async fn watch<T: DeserializeOwned>(
        &self,
        version: &mut String,
        sink: &mut impl FnMut(WatchEvent<T>),
    ) -> Result<(), Error> {
        // After etcd is restored our version is in the future. A watch from there would succeed
        // and skip events, but a list fails.
        let probe = self.url(&[
            ("limit", "1"),
            ("resourceVersion", version),
            ("resourceVersionMatch", "NotOlderThan"),
        ]);
        self.api.get::<IgnoredAny>(&probe).await?;
        let url = self.url(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
        ]);
        let mut body = self.api.stream(&url).await?;
        let mut pending = Vec::new();
        while let Ok(Some(frame)) = tokio::time::timeout(QUIET, body.frame()).await {
            let Ok(data) = frame?.into_data() else {
                continue;
            };
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                pending.extend_from_slice(piece);
                if piece.ends_with(b"\n") {
                    *version = self.deliver(&pending, sink)?;
                    pending.clear();
                }
            }
        }
        Ok(())
    }

    /// Returns the version to resume from.
    fn deliver<T: DeserializeOwned>(
        &self,
        line: &[u8],
        sink: &mut impl FnMut(WatchEvent<T>),
    ) -> Result<String, Error> {
        let Event { r#type, object } = serde_json::from_slice(line)?;
        let seen = match r#type {
            "ERROR" => {
                let Status { code, message } = serde_json::from_str(object.get())?;
                return Err(Error::Refused { code, message });
            }
            "ADDED" | "MODIFIED" => self.read(object).map(WatchEvent::Applied),
            "DELETED" => self.read(object).map(WatchEvent::Deleted),
            _ => None,
        };
        if let Some(seen) = seen {
            sink(seen);
        }
        let Versioned { metadata } = serde_json::from_str(object.get())?;
        Ok(metadata.resource_version)
    }
}
