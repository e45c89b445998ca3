//! Counts what a reply has handed to its connection against its client, until it has been written.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::Response;
use hyper::body::{Body as _, Frame, SizeHint};
use tokio::sync::oneshot;

use super::Permit;
use super::limiter::Quota;
use crate::api::body::{Body, BodyError};
use crate::host::priority::PodRequest;
use crate::proxy::Streamed;

/// The request's own permit covers a piece of this size.
const SMALL_PIECE: usize = 4 << 10;

/// While a piece from the server waits, more of them arrive, and keep the buffers that they came in.
const BEHIND_BYTES: usize = 32 << 10;

type Next = Option<Result<Frame<Bytes>, BodyError>>;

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

#[derive(Debug, thiserror::Error)]
#[error("too much is unread")]
struct NoRoom;

struct CountedBody {
    body: Body,
    work: Arc<PodRequest>,
    /// What each piece counts for besides itself.
    behind: usize,
    /// Each piece holds this too, since the last piece outlives the body.
    permit: Arc<Permit>,
    /// Taken from the body before the reply's head was sent, with what was left of it then.
    first: Option<Box<(Next, SizeHint)>>,
    /// Closes when the last piece has been written. Until then no other is made.
    written: Option<oneshot::Receiver<()>>,
}

/// Counts each piece of the body. If there is no room for one, the reply is aborted.
pub fn count(response: Response<Body>, permit: Permit, work: Arc<PodRequest>) -> Response<Body> {
    CountedBody::wrap(response, permit, work).map(Body::new)
}

/// Like [`count`], but returns `None` if there is no room for a first piece that is already available.
pub fn count_or_refuse(
    response: Response<Body>,
    permit: Permit,
    work: Arc<PodRequest>,
) -> Option<Response<Body>> {
    let (head, mut counted) = CountedBody::wrap(response, permit, work).into_parts();
    if !counted.is_end_stream() {
        let size = counted.size_hint();
        match counted.next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(Err(cause))) if cause.is::<NoRoom>() => return None,
            Poll::Ready(first) => counted.first = Some(Box::new((first, size))),
            Poll::Pending => {}
        }
    }
    Some(Response::from_parts(head, Body::new(counted)))
}

impl CountedBody {
    fn wrap(response: Response<Body>, permit: Permit, work: Arc<PodRequest>) -> Response<Self> {
        let behind = (response.extensions().get()).map_or(0, |Streamed| BEHIND_BYTES);
        response.map(|body| Self {
            body,
            work,
            behind,
            permit: Arc::new(permit),
            first: None,
            written: None,
        })
    }

    fn next(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let piece = match ready!(self.work.step(|| Pin::new(&mut self.body).poll_frame(cx))) {
            Some(Ok(frame)) => frame.into_data(),
            end => return Poll::Ready(end),
        };
        Poll::Ready(Some(piece.map_or_else(Ok, |piece| {
            let permit = match piece.len() + self.behind {
                ..=SMALL_PIECE => None,
                bytes => Some((self.permit.account.take(Quota::Unread, bytes)).ok_or(NoRoom)?),
            };
            let (sent, written) = oneshot::channel::<()>();
            self.written = Some(written);
            let guard = (permit, self.permit.clone(), sent);
            Ok(Frame::data(holding(piece, guard)))
        })))
    }
}

impl hyper::body::Body for CountedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(first.0);
        }
        if let Some(written) = &mut self.written {
            let _ = ready!(Pin::new(written).poll(cx));
            self.written = None;
        }
        let next = ready!(self.next(cx));
        if matches!(&next, Some(Err(cause)) if cause.is::<NoRoom>()) {
            tracing::warn!("breaking off a reply to a pod, since too much is unread");
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        (self.first.as_ref()).map_or_else(|| self.body.size_hint(), |first| first.1)
    }
}
