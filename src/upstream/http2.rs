//! Requests, replies and pings on an HTTP/2 connection. It uses h2 itself, since hyper hides streams.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, Reason, SendStream};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;
use hyper::{Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::flow::{
    ConnectionFlow, FlowControlled, INITIAL_STREAM_WINDOW, Received, ReplyHint, StreamFlow,
};
use crate::api::body::{Body, BodyError};

/// What h2 takes its windows to be. The real ones are far smaller; see [`super::flow`].
const H2_STREAM_WINDOW: u32 = 16 << 20;
const H2_CONNECTION_WINDOW: u32 = 1 << 30;
/// A body this small weighs no more than its request's headers, and is not paced.
const SMALL_BODY_BYTES: u64 = 1 << 10;

/// The parts of a connection that are shared: its flow control and its pings.
pub struct Session {
    pub flow: ConnectionFlow,
    /// h2 has one ping under way at a time. The flag says that its sender has stopped waiting.
    pings: tokio::sync::Mutex<(Option<PingPong>, bool)>,
}

impl Session {
    /// How long the answer took. `None` if the connection has ended.
    pub async fn ping(&self) -> Option<Duration> {
        let (pings, unanswered) = &mut *self.pings.lock().await;
        let pings = pings.as_mut()?;
        if std::mem::replace(unanswered, true) {
            poll_fn(|cx| pings.poll_pong(cx)).await.ok()?;
        }
        let sent = Instant::now();
        pings.ping(Ping::opaque()).await.ok()?;
        *unanswered = false;
        Some(sent.elapsed())
    }
}

/// The connection closes once this is dropped and its requests are done.
pub struct Sender {
    requests: SendRequest<Bytes>,
    pub session: Arc<Session>,
}

impl Sender {
    pub async fn start(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        flow: ConnectionFlow,
    ) -> Result<Self, h2::Error> {
        let (requests, mut driver) = h2::client::Builder::new()
            .initial_window_size(H2_STREAM_WINDOW)
            .initial_connection_window_size(H2_CONNECTION_WINDOW)
            .max_send_buffer_size(INITIAL_STREAM_WINDOW)
            .max_header_list_size(256 << 10)
            .enable_push(false)
            .handshake(FlowControlled::new(io, flow.clone()))
            .await?;
        let session = Arc::new(Session {
            flow: flow.clone(),
            pings: (driver.ping_pong(), false).into(),
        });
        tokio::spawn(poll_fn(move |cx| {
            let poll = driver.poll_unpin(cx).map(drop);
            flow.reset_streams();
            poll
        }));
        Ok(Self { requests, session })
    }

    pub fn stream_limit(&self) -> usize {
        self.requests.current_max_send_streams()
    }

    pub fn takes_requests(&mut self) -> bool {
        let ready = (self.requests).poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(ready, Poll::Ready(Ok(())))
    }

    pub fn send(&self, mut head: Parts, body: Body, hint: ReplyHint) -> Result<Sent, h2::Error> {
        if let Some(length) = body.size_hint().exact()
            && (length > 0 || !head.method.is_safe())
        {
            head.headers.entry(CONTENT_LENGTH).or_insert(length.into());
        }
        let is_empty = body.is_end_stream();
        let request = Request::from_parts(head, ());
        let (reply, stream) = self.requests.clone().send_request(request, is_empty)?;
        let flow = self.session.flow.open(stream.stream_id().into(), hint);
        let mut uploading = Upload(None);
        if !is_empty {
            // Polling once here lets a small body leave in the same packet as its headers.
            let mut upload = Box::pin(upload(self.session.clone(), stream, body));
            if upload.as_mut().now_or_never().is_none() {
                uploading.0 = Some(tokio::spawn(upload).abort_handle());
            }
        }
        Ok(Sent {
            reply,
            flow,
            upload: uploading,
        })
    }
}

/// Ends a body's task with its request.
struct Upload(Option<AbortHandle>);

impl Drop for Upload {
    fn drop(&mut self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

async fn upload(session: Arc<Session>, mut stream: SendStream<Bytes>, mut body: Body) {
    let is_small = (body.size_hint().exact()).is_some_and(|length| length <= SMALL_BODY_BYTES);
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else {
            return stream.send_reset(Reason::CANCEL);
        };
        let mut data = frame.into_data().unwrap_or_default();
        while !data.is_empty() {
            stream.reserve_capacity(data.len().min(INITIAL_STREAM_WINDOW));
            while stream.capacity() == 0 {
                // The caller learns of the failure from the reply.
                let Some(Ok(_)) = poll_fn(|cx| stream.poll_capacity(cx)).await else {
                    return;
                };
            }
            let mut length = stream.capacity().min(data.len());
            if !is_small {
                length = session.flow.admit(length, session.ping()).await;
            }
            let piece = data.split_to(length);
            let is_last = data.is_empty() && body.is_end_stream();
            if stream.send_data(piece, is_last).is_err() || is_last {
                return;
            }
        }
    }
    let _ = stream.send_data(Bytes::new(), true);
}

/// A request that is on its way.
pub struct Sent {
    reply: ResponseFuture,
    flow: StreamFlow,
    upload: Upload,
}

impl Sent {
    pub async fn reply(self) -> Result<Response<ReplyBody>, h2::Error> {
        let (mut head, received) = self.reply.await?.into_parts();
        let received = Received::new(Some(received).into());
        self.flow.replied(received.clone());
        head.extensions.insert(self.flow.window());
        let body = ReplyBody {
            received,
            flow: self.flow,
            _upload: self.upload,
        };
        Ok(Response::from_parts(head, body))
    }
}

pub struct ReplyBody {
    received: Received,
    flow: StreamFlow,
    _upload: Upload,
}

impl hyper::body::Body for ReplyBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Some(stream) = &mut *self.received.lock() else {
            return Poll::Ready(Some(Err("too much of the reply was left unread".into())));
        };
        let next = stream.poll_data(cx);
        if next.is_pending() {
            self.flow.drained();
        }
        Poll::Ready(match ready!(next) {
            Some(Ok(data)) => {
                let _ = stream.flow_control().release_capacity(data.len());
                self.flow.read(data.len());
                Some(Ok(Frame::data(data)))
            }
            // This is how a server that has replied in full declines the rest of the request.
            Some(Err(cause)) if cause.is_reset() && cause.reason() == Some(Reason::NO_ERROR) => {
                None
            }
            Some(Err(cause)) => Some(Err(cause.into())),
            None => ready!(stream.poll_trailers(cx))
                .unwrap_or_default()
                .map(|trailers| Ok(Frame::trailers(trailers))),
        })
    }

    fn is_end_stream(&self) -> bool {
        (self.received.lock().as_ref()).is_some_and(h2::RecvStream::is_end_stream)
    }
}
