//! Counts what a reply has handed to its connection against its client, until it has been written.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::sync::oneshot;

use super::allowance::{Allowance, Party, Share};
use crate::api::body::{Body, BodyError};

struct Holding<G>(Bytes, G);

impl<G> AsRef<[u8]> for Holding<G> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Keeps `guard` until the last of the bytes has been dropped.
pub fn holding(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Holding(bytes, guard))
}

struct Counted {
    body: Body,
    unread: Arc<Allowance>,
    party: Party,
    /// Also held by each piece, since the last outlives the body.
    place: Arc<Share>,
    /// Closes when the last piece has been written. Until then no other is made.
    written: Option<oneshot::Receiver<()>>,
}

/// A piece that the allowance has no room for breaks the reply off.
pub fn count(body: Body, unread: Arc<Allowance>, party: Party, place: Share) -> Body {
    Body::new(Counted {
        body,
        unread,
        party,
        place: Arc::new(place),
        written: None,
    })
}

impl hyper::body::Body for Counted {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if let Some(written) = &mut self.written {
            let _ = ready!(Pin::new(written).poll(cx));
            self.written = None;
        }
        let piece = match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(Ok(frame)) => frame.into_data(),
            end => return Poll::Ready(end),
        };
        Poll::Ready(Some(piece.map_or_else(Ok, |piece| {
            let Some(share) = self.unread.take(self.party, piece.len()) else {
                tracing::warn!("breaking off a reply to a pod that leaves too much unread");
                return Err("too much is unread".into());
            };
            let (sent, written) = oneshot::channel::<()>();
            self.written = Some(written);
            let guard = (share, self.place.clone(), sent);
            Ok(Frame::data(holding(piece, guard)))
        })))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
