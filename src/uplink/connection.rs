//! One connection to a server, and the watchdog that ends it when it falls silent.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_rustls::client::TlsStream;

use super::dial::{Line, Tapped};
use super::endpoint::Endpoint;
use crate::api::body::{Body, BodyError, holding};
use crate::host::next_beat;

/// What one reply may have in flight. It bounds the memory behind a stalled reader, and the queue
/// that a list builds on a slow link before a heartbeat: 2 s at 64 kbit/s.
const STREAM_WINDOW: u32 = 16 << 10;
/// The connection's window covers them all, so that stalled streams cannot starve the rest.
pub const MAX_STREAMS: usize = 250;

/// After how much silence a connection is pinged. The heartbeats' stands for the link; the others
/// only need to outlast a NAT's memory, and every ping is paid for. These put one ping between two
/// renewals of the Lease, and two between the bookmarks that come each minute.
const HEARTBEAT_PING: Duration = Duration::from_millis(5500);
const OTHER_PING: Duration = Duration::from_millis(20_500);
/// How long a ping may go unanswered while nothing at all arrives from that server.
const PONG_TIMEOUT: Duration = Duration::from_millis(7500);
/// How long a connection may be silent while others to that server are not, and may hold it up.
const MAX_SILENCE: Duration = Duration::from_millis(29_500);
const BEAT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

type Io = TokioIo<TlsStream<Tapped>>;
type Driver = Arc<Mutex<Option<http2::Connection<Io, Body, TokioExecutor>>>>;

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>, Driver),
}

pub struct SendError {
    pub cause: BodyError,
    /// The server has certainly not acted on the request, and never will.
    pub unprocessed: bool,
}

/// Whether the server has said so: by a GOAWAY that names an earlier stream as its last, or by
/// refusing this one (RFC 9113, section 8.7). h2 gives the earlier streams other errors.
fn is_unprocessed(error: &hyper::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(|cause| {
        cause.is_remote()
            && (cause.is_go_away() || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

pub struct Connection {
    endpoint: Endpoint,
    /// Dropped when the connection is to take no more requests.
    sender: Mutex<Option<Sender>>,
    pub http2: bool,
    pub line: Arc<Line>,
    streams: AtomicUsize,
    used: Mutex<Instant>,
    fell_silent: AtomicBool,
}

impl Connection {
    pub async fn start(
        endpoint: &Endpoint,
        stream: TlsStream<Tapped>,
        line: Arc<Line>,
        heartbeat: bool,
    ) -> hyper::Result<Arc<Self>> {
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        let ping = if heartbeat {
            HEARTBEAT_PING
        } else {
            OTHER_PING
        };
        let sender = if http2 {
            start_http2(TokioIo::new(stream), ping).await?
        } else {
            let _ = line.keep_alive();
            let (mut sender, driver) = http1::Builder::new()
                .max_buf_size(64 << 10)
                .handshake(TokioIo::new(stream))
                .await?;
            tokio::spawn(driver.with_upgrades());
            sender.ready().await?;
            Sender::Http1(sender)
        };
        let connection = Arc::new(Self {
            endpoint: endpoint.clone(),
            sender: Mutex::new(Some(sender)),
            http2,
            line,
            streams: AtomicUsize::new(0),
            used: Mutex::new(Instant::now()),
            fell_silent: AtomicBool::new(false),
        });
        tokio::spawn(connection.clone().watchdog(ping, heartbeat && http2));
        Ok(connection)
    }

    /// How many requests the server takes at once on it. hyper would queue more without a word.
    pub fn stream_limit(&self) -> Option<usize> {
        match &*self.sender.lock() {
            Some(Sender::Http2(_, driver)) => driver
                .lock()
                .as_ref()
                .map(http2::Connection::current_max_send_streams),
            _ => None,
        }
    }

    /// Reserves room for one request, if it has any.
    pub fn slot(self: &Arc<Self>, stream_limit: usize) -> Option<Slot> {
        let streams = self.streams.load(Relaxed);
        let free = match &*self.sender.lock() {
            Some(Sender::Http2(sender, _)) => !sender.is_closed() && streams < stream_limit,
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
        *self.line.closed.borrow()
    }

    pub async fn closed(&self) {
        let _ = self
            .line
            .closed
            .subscribe()
            .wait_for(|closed| *closed)
            .await;
    }

    /// Whether it was ended because nothing at all came from its server.
    pub fn fell_silent(&self) -> bool {
        self.fell_silent.load(Relaxed)
    }

    async fn watchdog(self: Arc<Self>, ping: Duration, keep_idle: bool) {
        let born = Instant::now();
        loop {
            let now = Instant::now();
            let mut next = now + IDLE_TIMEOUT;
            if self.http2 {
                let heard = self.line.heard.last().unwrap_or(born);
                let server_heard = self.line.server_heard.last().unwrap_or(born);
                let server_silent = (heard + ping).max(server_heard) + PONG_TIMEOUT;
                next = server_silent.min(heard + MAX_SILENCE);
                if next <= now {
                    self.fell_silent.store(server_silent <= now, Relaxed);
                    self.line.cut();
                }
            }
            if !keep_idle
                && self.streams.load(Relaxed) == 0
                && now >= *self.used.lock() + IDLE_TIMEOUT
            {
                self.retire();
            }
            tokio::select! {
                biased;
                () = self.closed() => return self.retire(),
                // A look on the beat costs nothing, and mostly finds that the deadline has moved.
                () = sleep_until(next.min(next_beat(BEAT))) => {}
            }
        }
    }
}

async fn start_http2(io: Io, ping: Duration) -> hyper::Result<Sender> {
    let (sender, driver) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(2 * STREAM_WINDOW * MAX_STREAMS as u32)
        .max_send_buf_size(STREAM_WINDOW as usize)
        .max_header_list_size(256 << 10)
        .keep_alive_interval(ping)
        .keep_alive_while_idle(true)
        // hyper counts only the pong, which can queue behind data. The watchdog counts every byte.
        .keep_alive_timeout(Duration::from_secs(3600))
        .handshake(io)
        .await?;
    let driver: Driver = Arc::new(Mutex::new(Some(driver)));
    let driven = driver.clone();
    tokio::spawn(async move {
        let _ = poll_fn(|cx| {
            driven
                .lock()
                .as_mut()
                .map_or(std::task::Poll::Ready(Ok(())), |driver| {
                    Pin::new(driver).poll(cx)
                })
        })
        .await;
        driven.lock().take();
    });
    Ok(Sender::Http2(sender, driver))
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

    pub async fn send(self, mut head: Parts, body: Body) -> Result<Response<Body>, SendError> {
        let Endpoint {
            authority, prefix, ..
        } = &self.0.endpoint;
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        head.headers.remove(HOST);
        let uri = if self.0.http2 {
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

        let sent_before = self.0.line.sent.load(Relaxed);
        let sending = match &mut *self.0.sender.lock() {
            Some(Sender::Http1(sender)) => futures_util::future::Either::Left(
                sender.try_send_request(Request::from_parts(head, body)),
            ),
            Some(Sender::Http2(sender, _)) => futures_util::future::Either::Right(
                sender.try_send_request(Request::from_parts(head, body)),
            ),
            None => {
                return Err(SendError {
                    cause: "the connection was closed".into(),
                    unprocessed: true,
                });
            }
        };
        let response = sending.await.map_err(|mut failure| {
            let never_left = failure.take_message().is_some()
                || (self.0.is_closed() && self.0.line.sent.load(Relaxed) == sent_before);
            let cause = failure.into_error();
            SendError {
                unprocessed: never_left || is_unprocessed(&cause),
                cause: cause.into(),
            }
        })?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.0.retire();
        }
        Ok(response.map(|body| holding(body, self)))
    }
}
