//! One client's plain HTTP/1.1 connection.
//!
//! hyper holds two buffers for each connection, and kubelet opens hundreds at once, for lists that
//! wait and watches that idle. So for these the socket is taken back from hyper, and written here.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderValue, UPGRADE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::limits::Connections;
use super::wire::{encode_head, hung_up, write_response};
use crate::access::Lending;
use crate::api::body::Body;
use crate::api::status;
use crate::host::Peer;

/// Bounds a request's head, and what hyper holds for a client that reads slowly.
const NODE_BUFFER: usize = 64 << 10;
/// Less, since a pod can leave a head unfinished on each of its connections.
pub const POD_BUFFER: usize = 32 << 10;
/// Longer than Go's clients keep an idle connection, so that they close it first.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub enum Answer {
    Response(Response<Body>),
    /// One that is idle for most of a long life.
    Watch(Response<Body>),
    /// A 101, and the server's end of what follows.
    Upgrade(Response<()>, Upgraded),
}

impl Answer {
    pub fn map(self, change: impl FnOnce(Response<Body>) -> Response<Body>) -> Self {
        match self {
            Self::Response(response) => Self::Response(change(response)),
            Self::Watch(response) => Self::Watch(change(response)),
            upgrade @ Self::Upgrade(..) => upgrade,
        }
    }
}

pub trait Handler: Send + Sync + 'static {
    fn handle(
        &self,
        request: Request<Incoming>,
        client: &Client,
    ) -> impl Future<Output = Answer> + Send;
}

/// By which listener a request came.
pub enum Client {
    Plain(Ends),
    Pod(IpAddr),
}

impl Client {
    /// Whether it is one of the node's own processes, which no pod may crowd out.
    pub fn is_node(&self, lending: &Lending) -> bool {
        matches!(self, Self::Plain(ends) if lending.check(ends.peer()).is_ok())
    }

    pub fn address(&self) -> IpAddr {
        match self {
            Self::Plain(ends) => ends.remote.ip(),
            Self::Pod(address) => *address,
        }
    }
}

pub struct Ends {
    local: SocketAddr,
    remote: SocketAddr,
    peer: OnceLock<Option<Peer>>,
}

impl Ends {
    /// The process at the other end, if it is on this host and came by loopback.
    pub fn peer(&self) -> Option<&Peer> {
        self.is_loopback().then(|| self.look_up())?
    }

    /// Its user, also if it came by another of this host's addresses.
    pub fn uid(&self) -> Option<u32> {
        let from_here = self.is_loopback() || self.local.ip() == self.remote.ip();
        Some(from_here.then(|| self.look_up())??.uid)
    }

    fn is_loopback(&self) -> bool {
        [self.local, self.remote]
            .iter()
            .all(|address| address.ip().to_canonical().is_loopback())
    }

    fn look_up(&self) -> Option<&Peer> {
        let ask_kernel = || {
            let peer = Peer::of(self.local, self.remote).inspect_err(|cause| {
                tracing::debug!("cannot tell who {} is: {cause}", self.remote)
            });
            peer.ok().flatten()
        };
        self.peer.get_or_init(ask_kernel).as_ref()
    }
}

pub async fn serve(
    mut stream: TcpStream,
    handler: Arc<impl Handler>,
    connections: Arc<Connections>,
    lending: Arc<Lending>,
    mut stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let client = Arc::new(Client::Plain(Ends {
        local: stream.local_addr()?,
        remote: stream.peer_addr()?,
        peer: OnceLock::new(),
    }));
    let (place, buffer) = match client.is_node(&lending) {
        true => (connections.admit_node(), NODE_BUFFER),
        false => (connections.admit_pod(&stream, client.address()), POD_BUFFER),
    };
    let _place = match place {
        Ok(place) => place,
        Err(reason) => return turn_away(stream, &reason),
    };
    loop {
        let mut byte = [0];
        tokio::select! {
            spoken = timeout(IDLE_TIMEOUT, stream.peek(&mut byte)) => spoken??,
            _ = stopping.changed() => return Ok(()),
        };
        // Boxed, so that hyper's state is freed when it gives the socket back.
        let conversing = converse(
            stream,
            handler.clone(),
            client.clone(),
            buffer,
            &mut stopping,
        );
        let Some((socket, unread, rest)) = Box::pin(conversing).await else {
            return Ok(());
        };
        stream = socket;
        let answer = match rest {
            Rest::Answer(answer) => answer,
            Rest::Request(request) => tokio::select! {
                answer = Box::pin(handler.handle(*request, &client)) => Box::new(answer),
                cause = hung_up(&stream) => return Err(cause),
            },
        };
        match *answer {
            Answer::Watch(response) if response.status().is_success() => {
                write_response(&mut stream, response, Some(&mut stopping)).await?
            }
            Answer::Watch(response) | Answer::Response(response) => {
                write_response(&mut stream, response, None).await?
            }
            Answer::Upgrade(head, upstream) => {
                return Box::pin(tunnel(stream, unread, head, upstream)).await;
            }
        }
        // A request that was pipelined behind this one has been read, and cannot be put back.
        if !unread.is_empty() || *stopping.borrow() {
            return Ok(());
        }
    }
}

/// What is left to do when hyper gives the socket back.
enum Rest {
    Request(Box<Request<Incoming>>),
    Answer(Box<Answer>),
}

/// Whether it looks like an informer's, and needs nothing more of hyper.
fn is_informers(request: &Request<Incoming>) -> bool {
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    let has = |name| request.headers().contains_key(name);
    (request.method(), request.version()) == (&Method::GET, Version::HTTP_11)
        && request.body().is_end_stream()
        && !(has(UPGRADE) || has(CONNECTION))
        && parameters.any(|each| each == "watch=true" || each.starts_with("resourceVersion="))
}

/// Its parts are slices of hyper's buffer, and would keep all of that.
fn copied(mut request: Request<Incoming>) -> Box<Request<Incoming>> {
    if let Ok(uri) = request.uri().to_string().parse() {
        *request.uri_mut() = uri;
    }
    for value in request.headers_mut().values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
    Box::new(request)
}

/// Does not wait for the request, since that would be one more open connection.
fn turn_away(stream: TcpStream, reason: &str) -> io::Result<()> {
    let (mut head, body) = status::too_many(reason).into_parts();
    head.headers.insert(CONTENT_LENGTH, body.len().into());
    let close = HeaderValue::from_static("close");
    head.headers.insert(CONNECTION, close);
    let head = encode_head(Response::from_parts(head, ()));
    io::Write::write_all(&mut stream.into_std()?, &[&head[..], &body].concat())
}

pub fn http1(buffer: usize) -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .max_buf_size(buffer)
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT);
    builder
}

/// Lets hyper serve requests until one, or its answer, needs the socket itself.
async fn converse(
    stream: TcpStream,
    handler: Arc<impl Handler>,
    client: Arc<Client>,
    buffer: usize,
    stopping: &mut watch::Receiver<bool>,
) -> Option<(TcpStream, Bytes, Rest)> {
    let (hand_over, mut handed) = mpsc::channel(1);
    let service = service_fn(move |request: Request<Incoming>| {
        let (handler, client, hand_over) = (handler.clone(), client.clone(), hand_over.clone());
        Box::pin(async move {
            if is_informers(&request) {
                drop(hand_over.try_send(Rest::Request(copied(request))));
                return std::future::pending().await;
            }
            let chunked = request.version() == Version::HTTP_11;
            match handler.handle(request, &client).await {
                Answer::Response(response) => return Ok::<_, Infallible>(response),
                Answer::Watch(response) if !chunked || !response.status().is_success() => {
                    return Ok(response);
                }
                answer => drop(hand_over.try_send(Rest::Answer(Box::new(answer)))),
            }
            std::future::pending().await
        })
    });
    let mut connection = http1(buffer).serve_connection(TokioIo::new(stream), service);
    loop {
        tokio::select! {
            // In this order, so that one connection is done with hyper before the next begins.
            biased;
            _ = &mut connection => return None,
            rest = handed.recv() => {
                let parts = connection.into_parts();
                // Copied, since a slice would keep hyper's whole buffer.
                return Some((parts.io.into_inner(), Bytes::copy_from_slice(&parts.read_buf), rest?));
            }
            Ok(()) = stopping.changed() => std::pin::Pin::new(&mut connection).graceful_shutdown(),
        }
    }
}

async fn tunnel(
    mut stream: TcpStream,
    unread: Bytes,
    head: Response<()>,
    upstream: Upgraded,
) -> io::Result<()> {
    let mut upstream = TokioIo::new(upstream);
    stream.write_all(&encode_head(head)).await?;
    upstream.write_all(&unread).await?;
    upstream.flush().await?;
    copy_bidirectional(&mut stream, &mut upstream)
        .await
        .map(drop)
}
