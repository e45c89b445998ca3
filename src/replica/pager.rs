//! A list from the server, object by object, in gzipped pages sized to the link.

use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::WARNING;
use tokio::time::Instant;

use super::Replica;
use super::failure::Failure;
use super::pacing::Request;
use super::turns::Turn;
use super::view::View;
use crate::access::Caller;
use crate::api::Version;
use crate::api::body::{Content, HUGE_OBJECT_BYTES};
use crate::api::form::Form;
use crate::api::list::{Frame, ListMeta, Splitter};
use crate::api::object::Object;

const LARGE_ITEM_BYTES: usize = 64 << 10;
const FIRST_LIMIT: u64 = 500;
const MAX_LIMIT: u64 = 5000;
/// Far under the 60 s at which the server cuts a list off.
const PAGE_TIME: Duration = Duration::from_secs(10);
/// The server compresses only replies over 128 KiB, so a smaller page would cost more bytes.
const MIN_PAGE_BYTES: f64 = (192 << 10) as f64;
/// After this long a page's pace is known, and one that breaks off was too large.
const CUT_OFF: Duration = Duration::from_secs(15);
const LONGEST_PAGE: Duration = Duration::from_secs(50);

pub struct Item {
    pub key: String,
    pub version: Version,
    pub labels_digest: u64,
    pub json: Vec<u8>,
}

pub enum Paged {
    Item(Item),
    /// Between two pages.
    Pause,
    /// The first page broke off and begins again, at another version.
    Restart,
    End,
}

struct Page {
    content: Content,
    unread: Bytes,
    splitter: Splitter,
    /// What items that do not name their kind begin with.
    prefix: Option<String>,
    sent: Instant,
    /// When its reply began. A server that is slow to start says nothing about the link.
    began: Instant,
    items: u64,
    bytes: usize,
    _turn: Option<Turn>,
    large: Option<Turn>,
    huge: Option<Turn>,
}

pub struct Pager<'a> {
    replica: &'a Replica,
    view: &'a View,
    caller: &'a Caller,
    /// `None` for the latest state.
    not_older_than: Option<Version>,
    limit: u64,
    page: Option<Page>,
    continue_token: Option<String>,
    done: bool,
    items: u64,
    pub frame: Frame,
    pub warnings: Vec<String>,
    /// The versions of the first page and the last. They differ if the list took so long that the
    /// server dropped its state, and went on from a newer one.
    pub versions: Option<(Version, Version)>,
}

impl<'a> Pager<'a> {
    pub fn new(
        replica: &'a Replica,
        view: &'a View,
        caller: &'a Caller,
        not_older_than: Option<Version>,
    ) -> Self {
        Self {
            replica,
            view,
            caller,
            not_older_than,
            limit: FIRST_LIMIT,
            page: None,
            continue_token: None,
            done: false,
            items: 0,
            frame: Frame::default(),
            warnings: Vec::new(),
            versions: None,
        }
    }

    /// After a page broke off, its items come again.
    pub async fn next(&mut self) -> Result<Paged, Failure> {
        if self.done {
            return Ok(Paged::End);
        }
        let mut page = match self.page.take() {
            Some(page) => page,
            None => self.open().await?,
        };
        loop {
            let mut unread = &page.unread[..];
            let item = page.splitter.next_item(&mut unread)?;
            page.unread = page.unread.slice(page.unread.len() - unread.len()..);
            if let Some(json) = item {
                let item = self.item(&mut page, json)?;
                self.page = Some(page);
                return Ok(Paged::Item(item));
            }
            // Other lists are few, but many of one object are under way at once.
            let view = self.view;
            let one_object = view.key.selection.name().is_some() && !view.role.goes_first();
            if one_object && page.large.is_none() && page.splitter.held() > LARGE_ITEM_BYTES {
                page.large = Some(self.replica.pacing.large.take(&view.key.identity).await);
            }
            if page.splitter.held() < HUGE_OBJECT_BYTES {
                page.huge = None;
            } else if page.huge.is_none() {
                page.huge = (self.replica.pacing.huge.take_for_pod(&view.key.identity)).await;
            }
            match page.content.next().await {
                Ok(Some(piece)) if !is_hopeless(self.limit, page.items, page.began.elapsed()) => {
                    self.replica.pacing.progressed();
                    page.bytes += piece.len();
                    page.unread = piece;
                }
                Ok(None) => return self.close(page),
                Err(cause) if page.began.elapsed() < CUT_OFF || self.limit == 1 => {
                    return Err(cause.into());
                }
                Ok(Some(_)) | Err(_) => {
                    let fits = next_limit(1, page.items, page.bytes, page.began.elapsed());
                    self.limit = fits.min(self.limit / 2).max(1);
                    return Ok(if self.versions.is_some() {
                        Paged::Pause
                    } else {
                        Paged::Restart
                    });
                }
            }
        }
    }

    async fn open(&mut self) -> Result<Page, Failure> {
        let begun = match self.request().await {
            Err(Failure::Refused(reply))
                if reply.status() == StatusCode::GONE && self.continue_token.is_some() =>
            {
                let onward = ListMeta::of(reply.body())
                    .ok()
                    .and_then(|metadata| metadata.continue_token);
                self.continue_token = Some(onward.ok_or(Failure::Refused(reply))?);
                self.request().await?
            }
            begun => begun?,
        };
        let (head, content) = Content::of(begun.response);
        self.warnings = head
            .headers()
            .get_all(WARNING)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .map(String::from)
            .take(4)
            .collect();
        Ok(Page {
            content,
            unread: Bytes::new(),
            splitter: Splitter::default(),
            prefix: None,
            sent: begun.sent,
            began: Instant::now(),
            items: 0,
            bytes: 0,
            _turn: begun.turn,
            large: None,
            huge: None,
        })
    }

    async fn request(&mut self) -> Result<super::pacing::Begun, Failure> {
        let (limit, version) = (
            self.limit.to_string(),
            self.not_older_than.map(|version| version.to_string()),
        );
        let mut parameters = vec![("limit", limit.as_str())];
        match (&self.continue_token, &version) {
            (Some(token), _) => parameters.push(("continue", token)),
            (None, Some(version)) => parameters.extend([
                ("resourceVersion", version.as_str()),
                ("resourceVersionMatch", "NotOlderThan"),
            ]),
            (None, None) => {}
        }
        self.replica
            .ask_server(self.view, self.caller, Request::Page, &parameters)
            .await
    }

    fn item(&self, page: &mut Page, json: Vec<u8>) -> Result<Item, Failure> {
        let table = matches!(self.view.key.form, Form::Table(_));
        let object = if table {
            Object::of_row(&json)?
        } else {
            Object::parse(&json)?
        };
        let (mut key, version) = (object.metadata.key(), object.metadata.version());
        let labels_digest = object.metadata.labels_digest();
        if object.metadata.name.is_empty() {
            key = format!("{:012}", self.items + page.items);
        }
        page.items += 1;
        if table || !object.kind.is_empty() || json == b"{}" {
            return Ok(Item {
                key,
                version,
                labels_digest,
                json,
            });
        }
        // Watches name each object's kind and lists do not, and a view is filled by both.
        let prefix = match &mut page.prefix {
            Some(prefix) => prefix,
            unknown => unknown.insert(page.splitter.frame_so_far()?.item_prefix()),
        };
        Ok(Item {
            key,
            version,
            labels_digest,
            json: [prefix.as_bytes(), &json[1..]].concat(),
        })
    }

    fn close(&mut self, page: Page) -> Result<Paged, Failure> {
        let (frame, metadata) = page.splitter.finish()?;
        if frame.kind.is_empty() || frame.is_table() != matches!(self.view.key.form, Form::Table(_))
        {
            return Err(Failure::Garbled(
                "the reply is not in the form that was asked for".into(),
            ));
        }
        let version = metadata.version();
        if self.versions.is_none() {
            self.replica
                .pacing
                .saw(&self.view.key.resource, version, page.sent);
            self.frame = frame;
        }
        self.versions = Some((self.versions.map_or(version, |(first, _)| first), version));
        self.items += page.items;
        self.limit = next_limit(self.limit, page.items, page.bytes, page.began.elapsed());
        self.continue_token = metadata.continue_token.filter(|token| !token.is_empty());
        self.done = self.continue_token.is_none();
        Ok(if self.done { Paged::End } else { Paged::Pause })
    }
}

/// Whether the server would cut the page off if it turned out to be full.
fn is_hopeless(limit: u64, items: u64, took: Duration) -> bool {
    took >= CUT_OFF
        && items > 0
        && took.as_secs_f64() * limit as f64 > LONGEST_PAGE.as_secs_f64() * items as f64
        && items < limit / 2
}

fn next_limit(limit: u64, items: u64, bytes: usize, took: Duration) -> u64 {
    if items == 0 {
        return limit;
    }
    let in_time = items as f64 * PAGE_TIME.as_secs_f64() / took.as_secs_f64().max(0.001);
    let compressible = items as f64 * MIN_PAGE_BYTES / bytes.max(1) as f64;
    (compressible.clamp(in_time, 3.0 * in_time) as u64).clamp(1, MAX_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_given_up_early_only_if_it_could_not_end_in_time() {
        let hopeless =
            |limit, items, seconds| is_hopeless(limit, items, Duration::from_secs(seconds));
        assert!(hopeless(500, 40, 15));
        assert!(
            !hopeless(500, 40, 14)
                && !hopeless(500, 200, 15)
                && !hopeless(500, 0, 40)
                && !hopeless(2, 1, 40)
        );
    }

    #[test]
    fn pages_fit_the_link_and_stay_large_enough_to_be_compressed() {
        let seconds = Duration::from_secs;
        assert_eq!(
            next_limit(500, 500, 500 << 10, Duration::from_millis(20)),
            MAX_LIMIT
        );
        assert_eq!(next_limit(500, 500, 5000 << 10, seconds(50)), 100);
        assert_eq!(next_limit(500, 100, 100 << 10, seconds(13)), 192);
        assert_eq!(next_limit(500, 1, 1 << 20, seconds(50)), 1);
        assert_eq!(next_limit(500, 0, 100, seconds(1)), 500);
    }
}
