//! One connection to a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::Either;
use hyper::client::conn::http1;
use hyper::header::{HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;

use super::dial::{TcpHandle, TrackedStream};
use super::endpoint::Endpoint;
use super::flow::{ReplyHint, Wide};
use super::http2::{self, Session};
use super::metrics::RequestLabels;
use super::server::{Pool, Server};
use super::watchdog;
use crate::api::body::{self, Body, BodyError, Reply, holding};

/// For [`TcpHandle::keep_alive`]. HTTP/1.1 has no ping, and the heartbeats' connection is probed once
/// between two renewals of the Lease.
const HTTP1_PROBES: [u32; 3] = [15, 4, 3];
const HEARTBEAT_PROBES: [u32; 3] = [6, 1, 7];

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::Sender),
}

pub struct SendError {
    pub cause: BodyError,
    /// The server has certainly not acted on the request, and never will.
    pub unprocessed: bool,
}

/// Whether the server has said that it did not process the request: by a GOAWAY that names an earlier stream
/// as its last, or by refusing this one (RFC 9113, section 8.7).
fn is_unprocessed(cause: &h2::Error) -> bool {
    cause.is_remote() && (cause.is_go_away() || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
}

pub struct Connection {
    endpoint: Endpoint,
    /// Dropped when the connection is to take no more requests.
    sender: Mutex<Option<Sender>>,
    /// `None` with HTTP/1.1.
    pub session: Option<Arc<Session>>,
    pub tcp: Arc<TcpHandle>,
    streams: AtomicUsize,
    used: Mutex<Instant>,
    fell_silent: AtomicBool,
}

impl Connection {
    pub async fn start(
        server: &Server,
        pool: Pool,
        stream: TlsStream<TrackedStream>,
        tcp: Arc<TcpHandle>,
    ) -> Result<Arc<Self>, BodyError> {
        let (session, sender) = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            if pool == Pool::Heartbeat {
                let _ = tcp.keep_alive(HEARTBEAT_PROBES);
            }
            let sender = http2::Sender::start(stream, server.flow.connect(pool)).await?;
            (Some(sender.session.clone()), Sender::Http2(sender))
        } else {
            let _ = tcp.keep_alive(HTTP1_PROBES);
            let (mut sender, driver) = http1::Builder::new()
                .max_buf_size(64 << 10)
                .handshake(TokioIo::new(stream))
                .await?;
            tokio::spawn(driver.with_upgrades());
            sender.ready().await?;
            (None, Sender::Http1(sender))
        };
        let connection = Arc::new(Self {
            endpoint: server.endpoint.clone(),
            sender: Mutex::new(Some(sender)),
            session,
            tcp,
            streams: AtomicUsize::new(0),
            used: Mutex::new(Instant::now()),
            fell_silent: AtomicBool::new(false),
        });
        let requests = (pool == Pool::Heartbeat).then(|| server.requests.clone());
        tokio::spawn(watchdog::run(connection.clone(), requests));
        Ok(connection)
    }

    pub fn is_http2(&self) -> bool {
        self.session.is_some()
    }

    /// How many concurrent requests the server allows on it. h2 would silently queue any more.
    pub fn stream_limit(&self) -> Option<usize> {
        match &*self.sender.lock() {
            Some(Sender::Http2(sender)) => Some(sender.stream_limit()),
            _ => None,
        }
    }

    /// Reserves room for one request, if it has any.
    pub fn slot(self: &Arc<Self>, stream_limit: usize) -> Option<Slot> {
        let streams = self.streams.load(Relaxed);
        let free = match &mut *self.sender.lock() {
            Some(Sender::Http2(sender)) => sender.takes_requests() && streams < stream_limit,
            Some(Sender::Http1(sender)) => sender.is_ready() && streams == 0,
            None => false,
        };
        (free && !self.is_closed()).then(|| {
            self.streams.fetch_add(1, Relaxed);
            Slot(self.clone())
        })
    }

    /// Lets the requests under way finish, and takes no more.
    pub fn retire(&self) {
        self.sender.lock().take();
    }

    pub fn is_closed(&self) -> bool {
        *self.tcp.closed.borrow()
    }

    pub async fn closed(&self) {
        let _ = self.tcp.closed.subscribe().wait_for(|closed| *closed).await;
    }

    /// Whether it was ended because nothing at all came from its server.
    pub fn fell_silent(&self) -> bool {
        let heard = self.tcp.server_heard.last();
        let is_silent = heard.is_none_or(|heard| heard.elapsed() >= watchdog::PONG_TIMEOUT);
        self.fell_silent.load(Relaxed) || (self.tcp.timed_out.load(Relaxed) && is_silent)
    }

    /// `whole_server` says that its other connections are silent too.
    pub fn cut_for_silence(&self, whole_server: bool) {
        self.fell_silent.store(whole_server, Relaxed);
        self.tcp.cut();
    }

    /// How long it has had no request.
    pub fn idle_for(&self) -> Duration {
        match self.streams.load(Relaxed) {
            0 => self.used.lock().elapsed(),
            _ => Duration::ZERO,
        }
    }
}

/// Room for one request, held until its reply has been read or dropped.
pub struct Slot(Arc<Connection>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Relaxed);
        *self.0.used.lock() = Instant::now();
    }
}

impl Slot {
    pub fn connection(&self) -> &Arc<Connection> {
        &self.0
    }

    /// Sends a request, and reads its whole reply.
    pub async fn fetch(self, head: Parts, payload: Bytes) -> Result<Reply, BodyError> {
        let sent = self.send(head, body::full(payload)).await;
        body::buffer(sent.map_err(|failure| failure.cause)?).await
    }

    pub async fn send(self, mut head: Parts, body: Body) -> Result<Response<Body>, SendError> {
        let hint = ReplyHint {
            awaited: matches!(RequestLabels::of(&head).verb, "get" | "list"),
            wide: head.extensions.get::<Wide>().is_some(),
        };
        let Endpoint {
            authority, prefix, ..
        } = &self.0.endpoint;
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        head.headers.remove(HOST);
        let uri = if self.0.is_http2() {
            format!("https://{authority}{prefix}{path}")
        } else {
            head.headers
                .extend(HeaderValue::from_str(authority.as_str()).map(|host| (HOST, host)));
            format!("{prefix}{path}")
        };
        head.uri = uri.parse().map_err(|cause| SendError {
            cause: Box::new(cause),
            unprocessed: false,
        })?;
        head.version = hyper::Version::HTTP_11;

        let sent_before = self.0.tcp.sent.load(Relaxed);
        let sending = match &mut *self.0.sender.lock() {
            Some(Sender::Http1(sender)) => {
                Either::Left(sender.try_send_request(Request::from_parts(head, body)))
            }
            Some(Sender::Http2(sender)) => Either::Right(sender.send(head, body, hint)),
            None => {
                return Err(SendError {
                    cause: "the connection was closed".into(),
                    unprocessed: true,
                });
            }
        };
        let failed = |unprocessed: bool, cause: BodyError| {
            let never_left = self.0.is_closed() && self.0.tcp.sent.load(Relaxed) == sent_before;
            SendError {
                unprocessed: unprocessed || never_left,
                cause,
            }
        };
        match sending {
            Either::Left(sending) => {
                let response = sending.await.map_err(|mut failure| {
                    let is_unsent = failure.take_message().is_some();
                    failed(is_unsent, failure.into_error().into())
                })?;
                if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                    self.0.retire();
                }
                Ok(response.map(|body| holding(body, self)))
            }
            Either::Right(sent) => {
                // Any other failure to send is the request's own, and would only come again.
                let is_connections = |cause: &h2::Error| cause.is_io() || cause.is_go_away();
                let sent = sent.map_err(|cause| failed(is_connections(&cause), cause.into()))?;
                let response = sent.reply().await;
                let response =
                    response.map_err(|cause| failed(is_unprocessed(&cause), cause.into()))?;
                Ok(response.map(|body| holding(body, self)))
            }
        }
    }
}
