//! A watch on the server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::StatusCode;

use super::ListWatch;
use super::client::{Request, SEAT_TIME, Seat, Seats};
use super::failure::Failure;
use crate::api::body::{BodyError, Content, HUGE_OBJECT_BYTES};
use crate::api::watch::{Event, EventType, Lines};
use crate::api::{LARGE_OBJECT_BYTES, Version, status};
use crate::auth::Identity;
use crate::upstream::{Widened, Window};

/// Events that have already arrived share a commit, up to this much.
const BATCH_BYTES: usize = 128 << 10;
/// Each watch that waits for its seat holds the start of its event. More of one pod's are opened again later.
const MAX_QUEUED: usize = 16;
/// With so many of all pods, each may add only one.
const MAX_QUEUED_IN_ALL: usize = 32;

pub struct UpstreamWatch {
    content: Content,
    lines: Lines,
    /// Where it queues for a large event, and the seat that it has.
    large: Option<(Arc<Seats>, Identity)>,
    seat: Option<(Seat, Widened)>,
    window: Window,
    /// The same once it is huge.
    huge: Arc<Seats>,
    huge_seat: Option<Seat>,
    /// How the stream ended, once the events before that have been handed out.
    end: Option<Result<(), Failure>>,
    /// How long the server took to accept it.
    pub round_trip: Duration,
}

impl UpstreamWatch {
    pub async fn open(
        target: ListWatch<'_>,
        after: Version,
        timeout: Duration,
        bookmarks: bool,
    ) -> Result<Self, Failure> {
        let (after, timeout) = (after.to_string(), timeout.as_secs().to_string());
        let bookmarks = if bookmarks { "true" } else { "" };
        let parameters = [
            ("watch", "true"),
            ("resourceVersion", &after),
            ("timeoutSeconds", &timeout),
            ("allowWatchBookmarks", bookmarks),
        ];
        let ListWatch { cache, view, .. } = target;
        let begun = cache.client.ask_server(target, Request::Watch, &parameters);
        let begun = begun.await?;
        Ok(Self {
            window: Window::of(&begun.response),
            content: Content::of(begun.response).1,
            lines: Lines::default(),
            large: (!view.is_vital())
                .then(|| (cache.client.large.clone(), view.key.identity.clone())),
            seat: None,
            huge: cache.client.huge.clone(),
            huge_seat: None,
            end: None,
            round_trip: begun.sent.elapsed(),
        })
    }

    /// The events that have arrived, which are none while a large one is arriving; `None` after a
    /// clean end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>, Failure> {
        if let Some(end) = self.end.take() {
            return end.map(|()| None);
        }
        let (mut events, mut bytes) = (Vec::new(), 0);
        let mut piece = match self.is_large() {
            // Boxed, so that an idle watch does not carry the room that this takes.
            true => Box::pin(self.next_seated()).await,
            false => {
                (self.seat, self.huge_seat) = (None, None);
                Some(self.content.next().await)
            }
        };
        while let Some(arrived) = piece {
            let taken = match arrived {
                Ok(Some(arrived)) => {
                    bytes += arrived.len();
                    self.split(&arrived, &mut events).err().map(Err)
                }
                Ok(None) if self.lines.is_mid_line() => Some(Err(Failure::Link(
                    "a watch ended in the middle of an event".into(),
                ))),
                Ok(None) => Some(Ok(())),
                Err(cause) => Some(Err(cause.into())),
            };
            self.end = taken;
            piece = if self.end.is_none() && bytes < BATCH_BYTES && !self.is_large() {
                self.content.next().now_or_never()
            } else {
                None
            };
        }
        Ok(Some(events))
    }

    fn is_large(&self) -> bool {
        self.large.is_some() && self.lines.held() >= LARGE_OBJECT_BYTES
    }

    /// `None` if the stream has stalled, and so has given up its seat.
    async fn next_seated(&mut self) -> Option<Result<Option<Bytes>, BodyError>> {
        if let (None, Some((seats, identity))) = (&self.seat, &self.large) {
            let own = seats.queued(identity);
            if own >= MAX_QUEUED || (own > 0 && seats.queued_in_all() >= MAX_QUEUED_IN_ALL) {
                return Some(Err("too many large events are arriving at once".into()));
            }
            self.seat = Some((seats.take(identity).await, self.window.widen()));
        }
        if let (None, Some((_, identity))) = (&self.huge_seat, &self.large)
            && self.lines.held() >= HUGE_OBJECT_BYTES
        {
            self.huge_seat = Some(self.huge.take(identity).await);
        }
        let piece = tokio::time::timeout(SEAT_TIME, self.content.next())
            .await
            .ok();
        if piece.is_none() {
            (self.seat, self.huge_seat) = (None, None);
        }
        piece
    }

    /// Whether nothing is known to be on its way.
    pub fn is_at_rest(&self) -> bool {
        self.end.is_none() && !self.lines.is_mid_line()
    }

    fn split(&mut self, mut piece: &[u8], events: &mut Vec<Event>) -> Result<(), Failure> {
        while let Some(line) = self.lines.next_line(&mut piece)? {
            let event = Event::parse(line)?;
            if event.kind == EventType::Error {
                let code = (event.error_code())
                    .and_then(|it| StatusCode::from_u16(it.try_into().ok()?).ok());
                let code = code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
                let reply = status::json_reply(code, event.object);
                return Err(Failure::Refused(Box::new(reply)));
            }
            if event.version == 0 {
                return Err(Failure::Garbled(
                    "an event has no numeric resourceVersion".into(),
                ));
            }
            events.push(event);
        }
        Ok(())
    }
}
