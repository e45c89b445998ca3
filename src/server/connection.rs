//! One client's plain HTTP/1.1 connection.
//!
//! hyper holds two buffers for each connection, and kubelet keeps hundreds idle in watches. So for
//! the length of a watch the socket is taken back from hyper, and written here.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};

use super::limits::Connections;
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
    // Boxed, so that hyper's state is freed when it gives the socket back.
    while let Some((socket, unread, answer)) = Box::pin(converse(
        stream,
        handler.clone(),
        client.clone(),
        buffer,
        &mut stopping,
    ))
    .await
    {
        stream = socket;
        match answer {
            Answer::Watch(response) | Answer::Response(response) => {
                write_watch(&mut stream, response, &mut stopping).await?
            }
            Answer::Upgrade(head, upstream) => {
                return Box::pin(tunnel(stream, unread, head, upstream)).await;
            }
        }
        // A request that was pipelined behind a watch has been read, and cannot be put back.
        if !unread.is_empty() || *stopping.borrow() {
            break;
        }
    }
    Ok(())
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

/// Lets hyper serve requests until one's answer needs the socket itself.
async fn converse(
    stream: TcpStream,
    handler: Arc<impl Handler>,
    client: Arc<Client>,
    buffer: usize,
    stopping: &mut watch::Receiver<bool>,
) -> Option<(TcpStream, Bytes, Answer)> {
    let (hand_over, mut handed) = mpsc::channel(1);
    let service = service_fn(move |request: Request<Incoming>| {
        let (handler, client, hand_over) = (handler.clone(), client.clone(), hand_over.clone());
        Box::pin(async move {
            let chunked = request.version() == Version::HTTP_11;
            match handler.handle(request, &client).await {
                Answer::Response(response) => return Ok::<_, Infallible>(response),
                Answer::Watch(response) if !chunked || !response.status().is_success() => {
                    return Ok(response);
                }
                answer => drop(hand_over.try_send(answer)),
            }
            std::future::pending().await
        })
    });
    let mut connection = http1(buffer).serve_connection(TokioIo::new(stream), service);
    loop {
        tokio::select! {
            _ = &mut connection => return None,
            answer = handed.recv() => {
                let parts = connection.into_parts();
                // Copied, since a slice would keep hyper's whole buffer.
                return Some((parts.io.into_inner(), Bytes::copy_from_slice(&parts.read_buf), answer?));
            }
            Ok(()) = stopping.changed() => std::pin::Pin::new(&mut connection).graceful_shutdown(),
        }
    }
}

fn encode_head(head: Response<()>) -> Vec<u8> {
    let mut out = format!("HTTP/1.1 {}\r\n", head.status()).into_bytes();
    for (name, value) in head.headers() {
        out.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    out.extend(b"\r\n");
    out
}

async fn write_watch(
    stream: &mut TcpStream,
    response: Response<Body>,
    stopping: &mut watch::Receiver<bool>,
) -> io::Result<()> {
    let (head, mut body) = {
        let (mut head, body) = response.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        head.headers
            .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        (encode_head(Response::from_parts(head, ())), body)
    };
    stream.write_all(&head).await?;
    drop(head);
    let mut next_request_waits = false;
    loop {
        let mut byte = [0];
        let frame = tokio::select! {
            biased;
            _ = stopping.changed() => None,
            peeked = stream.peek(&mut byte), if !next_request_waits => {
                if peeked? == 0 {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                next_request_waits = true;
                continue;
            }
            frame = body.frame() => frame,
        };
        let Some(frame) = frame else {
            return stream.write_all(b"0\r\n\r\n").await;
        };
        let data = frame
            .map_err(io::Error::other)?
            .into_data()
            .unwrap_or_default();
        if !data.is_empty() {
            let size = Bytes::from(format!("{:x}\r\n", data.len()));
            stream
                .write_all_buf(&mut size.chain(data).chain(&b"\r\n"[..]))
                .await?;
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
