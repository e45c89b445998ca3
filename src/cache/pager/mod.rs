//! A list from the server, object by object, in gzipped pages sized to the link.

mod by_watch;
mod limit;

use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{CONTENT_ENCODING, WARNING};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::ListWatch;
use super::client::{Begun, Request, SEAT_TIME, Seat};
use super::failure::Failure;
use crate::api::body::{Content, HUGE_OBJECT_BYTES};
use crate::api::list::{ListHeader, ListMeta, Splitter};
use crate::api::media_type::MediaType;
use crate::api::object::Object;
use crate::api::protobuf::TranscodeError;
use crate::api::{LARGE_OBJECT_BYTES, Version};
use crate::auth::Identity;
use crate::upstream::{Backoff, Widened, Window};
use limit::{CUT_OFF, first_limit, is_hopeless, next_limit};

/// A page that has brought this much waits for a seat, and a list of few small objects never does.
const LARGE_PAGE_BYTES: usize = 64 << 10;
/// How long a list that has lost the link waits to go on. A continue token lasts about as long.
const RESUME_TIME: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(400);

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
    is_packed: bool,
    window: Window,
    seat: Option<Seat>,
    /// The seat of a list's one large object.
    large: Option<(Seat, Widened)>,
    widened: Option<Widened>,
    huge: Option<Seat>,
}

pub struct Pager<'a> {
    target: ListWatch<'a>,
    /// `None` for the latest state.
    not_older_than: Option<Version>,
    limit: u64,
    /// Its pages are known to be large.
    large: bool,
    /// Its next object would take longer than the server gives a list.
    oversized: bool,
    /// While the link is lost: until when it is waited for, and the pauses between tries.
    resuming: Option<(Instant, Backoff)>,
    page: Option<Page>,
    continue_token: Option<String>,
    done: bool,
    items: u64,
    pub header: ListHeader,
    pub warnings: Vec<String>,
    /// The versions of the first page and the last. They differ if the list took so long that the
    /// server dropped its state, and went on from a newer one.
    pub versions: Option<(Version, Version)>,
}

impl<'a> Pager<'a> {
    pub fn new(target: ListWatch<'a>, not_older_than: Option<Version>) -> Self {
        let ListWatch { cache, view, .. } = target;
        let (shared, one_object) = (view.is_shared(), view.key.selection.name().is_some());
        Self {
            target,
            not_older_than,
            limit: first_limit(cache.upstream.measured(), shared),
            large: !one_object && (shared || view.is_large()),
            // That begins with its version, which mostly shows that it need not come again.
            oversized: one_object && view.is_large(),
            resuming: None,
            page: None,
            continue_token: None,
            done: false,
            items: 0,
            header: ListHeader::default(),
            warnings: Vec::new(),
            versions: None,
        }
    }

    /// After a page broke off, its items come again.
    pub async fn next(&mut self) -> Result<Paged, Failure> {
        match self.read().await {
            Err(Failure::Link(_)) if self.versions.is_some() && self.link_returns().await => {
                Ok(Paged::Pause)
            }
            read => read,
        }
    }

    async fn link_returns(&mut self) -> bool {
        let begin = || (Instant::now() + RESUME_TIME, Backoff::new(FIRST_PAUSE));
        let (until, backoff) = self.resuming.get_or_insert_with(begin);
        let mut link = self.target.cache.upstream.changes();
        let returned = async {
            sleep(backoff.pause(SEAT_TIME)).await;
            let _ = (link.wait_for(|link| link.serves(&self.target.caller.credential))).await;
            self.target.cache.cluster.checked().await;
        };
        timeout_at(*until, returned).await.is_ok()
    }

    async fn read(&mut self) -> Result<Paged, Failure> {
        if self.done {
            return Ok(Paged::End);
        }
        if self.oversized {
            let item = Box::pin(self.next_by_watch()).await?;
            self.oversized = false;
            if let Some(item) = item {
                return Ok(Paged::Item(item));
            }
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
            if !self.take_seats(&mut page).await {
                return Ok(self.begin_page_again());
            }
            let next = page.content.next().await;
            let took = page.began.elapsed();
            // The last page may hold any number of items, and so may be about to end.
            let gives_up =
                is_hopeless(self.limit, page.items, took) && page.splitter.is_continued();
            match next {
                Ok(Some(piece)) if !gives_up => {
                    self.target.cache.client.progressed();
                    page.bytes += piece.len();
                    page.unread = piece;
                }
                Ok(None) => return self.close(page),
                // The page comes again, as JSON.
                Err(cause) if cause.is::<TranscodeError>() => return Ok(self.begin_page_again()),
                Err(cause) if took < CUT_OFF || (page.items == 0 && !self.can_go_by_watch()) => {
                    return Err(cause.into());
                }
                Ok(Some(_)) | Err(_) => {
                    let fits = next_limit(1, page.items, page.bytes, took);
                    self.limit = fits.min(self.limit / 2).max(1);
                    self.oversized = page.items == 0;
                    return Ok(self.begin_page_again());
                }
            }
        }
    }

    fn begin_page_again(&self) -> Paged {
        match self.versions {
            Some(_) => Paged::Pause,
            None => Paged::Restart,
        }
    }

    /// Takes those that the page has come to need. `false` if it should rather wait for its seat
    /// before it is asked for, since the server's time for it is running.
    async fn take_seats(&mut self, page: &mut Page) -> bool {
        let (pacing, key) = (&self.target.cache.client, &self.target.view.key);
        if self.target.view.role.goes_first() {
            return true;
        }
        let one_object = self.takes_large_seats();
        if one_object && page.large.is_none() && page.splitter.held() >= LARGE_OBJECT_BYTES {
            page.large = Some(self.large_seat(&page.window).await);
        } else if !one_object && !self.large && (page.is_packed || page.bytes >= LARGE_PAGE_BYTES) {
            self.large = true;
            let Ok(seat) = timeout(SEAT_TIME, pacing.pages.take(&key.identity)).await else {
                return false;
            };
            (page.seat, page.widened) = (Some(seat), Some(page.window.widen()));
        }
        if page.splitter.held() < HUGE_OBJECT_BYTES {
            page.huge = None;
        } else if page.huge.is_none() && (one_object || key.identity != Identity::Node) {
            page.huge = Some(pacing.huge.take(&key.identity).await);
        }
        true
    }

    /// Other lists are few, but many of one object are under way at once.
    fn takes_large_seats(&self) -> bool {
        self.target.view.key.selection.name().is_some() && !self.target.view.role.goes_first()
    }

    async fn large_seat(&mut self, window: &Window) -> (Seat, Widened) {
        let seats = &self.target.cache.client.large;
        (
            seats.take(&self.target.view.key.identity).await,
            window.widen(),
        )
    }

    async fn open(&mut self) -> Result<Page, Failure> {
        let page = Request::Page { large: self.large };
        let begun = match self.request(page, self.limit).await {
            Err(Failure::Refused(reply))
                if reply.status() == StatusCode::GONE && self.continue_token.is_some() =>
            {
                let metadata = ListMeta::of(reply.body());
                let onward = metadata.ok().and_then(|it| it.continue_token);
                self.continue_token = Some(onward.ok_or(Failure::Refused(reply))?);
                self.request(page, self.limit).await?
            }
            begun => begun?,
        };
        let window = Window::of(&begun.response);
        // The server compresses only what is large, and inflating takes memory of its own.
        let is_packed = begun.response.headers().contains_key(CONTENT_ENCODING);
        let large = match is_packed && self.takes_large_seats() {
            true => Some(self.large_seat(&window).await),
            false => None,
        };
        let (head, content) = Content::of(begun.response);
        let warnings = head.headers().get_all(WARNING).iter();
        let warnings = warnings.filter_map(|value| value.to_str().ok());
        self.warnings = warnings.map(String::from).take(4).collect();
        Ok(Page {
            content,
            unread: Bytes::new(),
            splitter: Splitter::default(),
            prefix: None,
            sent: begun.sent,
            began: Instant::now(),
            items: 0,
            bytes: 0,
            is_packed,
            window,
            seat: begun.seat,
            large,
            widened: None,
            huge: None,
        })
    }

    async fn request(&mut self, request: Request, limit: u64) -> Result<Begun, Failure> {
        let limit = limit.to_string();
        let version = self.not_older_than.map(|version| version.to_string());
        let mut parameters = vec![("limit", limit.as_str())];
        match (&self.continue_token, &version) {
            (Some(token), _) => parameters.push(("continue", token)),
            (None, Some(version)) => parameters.extend([
                ("resourceVersion", version.as_str()),
                ("resourceVersionMatch", "NotOlderThan"),
            ]),
            (None, None) => {}
        }
        let client = &self.target.cache.client;
        client.ask_server(self.target, request, &parameters).await
    }

    fn item(&self, page: &mut Page, mut json: Vec<u8>) -> Result<Item, Failure> {
        let table = matches!(self.target.view.key.media_type, MediaType::Table(_));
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
        // Watches name each object's kind and lists do not, and a view is filled by both.
        if !table && object.kind.is_empty() && json != b"{}" {
            let prefix = match &mut page.prefix {
                Some(prefix) => prefix,
                unknown => unknown.insert(page.splitter.header_so_far()?.item_prefix()),
            };
            // In place, since it may be a megabyte.
            json.reserve_exact(prefix.len());
            json.splice(..1, prefix.as_bytes().to_vec());
        }
        Ok(Item {
            key,
            version,
            labels_digest,
            json,
        })
    }

    fn close(&mut self, page: Page) -> Result<Paged, Failure> {
        let (header, metadata) = page.splitter.finish()?;
        if header.kind.is_empty()
            || header.is_table() != matches!(self.target.view.key.media_type, MediaType::Table(_))
        {
            return Err(Failure::Garbled(
                "the reply is not in the form that was asked for".into(),
            ));
        }
        if self.versions.is_none() {
            let client = &self.target.cache.client;
            client.saw(
                &self.target.view.key.resource,
                metadata.version(),
                page.sent,
            );
            self.header = header;
        }
        self.limit = next_limit(self.limit, page.items, page.bytes, page.began.elapsed());
        self.turn_page(metadata, page.items);
        Ok(if self.done { Paged::End } else { Paged::Pause })
    }

    fn turn_page(&mut self, metadata: ListMeta, items: u64) {
        let version = metadata.version();
        let (first, last) = self.versions.unwrap_or((version, version));
        self.versions = Some((first, last.max(version)));
        self.items += items;
        self.continue_token = metadata.continue_token.filter(|token| !token.is_empty());
        self.done = self.continue_token.is_none();
        self.resuming = None;
    }
}
