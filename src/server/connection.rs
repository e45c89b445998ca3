//! One client's plain HTTP/1.1 connection.
//!
//! hyper holds two buffers for each connection, and kubelet opens hundreds at once, for lists that
//! wait and watches that idle. So for these the socket is taken back from hyper, and written here.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderValue, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, Version};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;

use super::client::{Client, Ends, Handler};
use super::http::{IDLE_TIMEOUT, NODE_BUFFER, POD_BUFFER, Responding, Service, http1};
use super::limits::Limits;
use super::tls::{HANDSHAKE, NodeTls};
use super::wire::{encode_head, hung_up, write_response};
use crate::api::status;
use crate::auth::PeerAuthenticator;
use crate::proxy::Answer;

/// What a pod's connection takes at worst.
const POD_CONNECTION_BYTES: usize = POD_BUFFER + (24 << 10);
/// kubelet has one for each watch.
pub const NODE_CONNECTIONS: usize = 4096;

/// What one listener's connections share.
pub struct Gate {
    pub handler: Arc<dyn Handler>,
    pub peers: Arc<PeerAuthenticator>,
    pub limits: Arc<Limits>,
    pub node_connections: Semaphore,
    pub tls: Option<NodeTls>,
}

pub async fn serve(
    stream: TcpStream,
    gate: Arc<Gate>,
    stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let ends = Ends::of(&stream)?;
    let (mut _place, mut account) = (None, None);
    if Box::pin(ends.is_nodes(&stream, &gate.peers)).await {
        _place = gate.node_connections.try_acquire().ok();
        if _place.is_none() {
            let reason = format!(
                "too many connections from this node's own processes; the limit is {NODE_CONNECTIONS}"
            );
            tracing::warn!("refusing a connection: {reason}");
            return turn_away(stream, &reason);
        }
    } else {
        match (gate.limits).admit(&stream, ends.remote.ip(), POD_CONNECTION_BYTES) {
            Ok(admitted) => account = Some(admitted),
            Err(reason) => return turn_away(stream, &reason),
        }
    }
    let client = Arc::new(Client {
        handler: gate.handler.clone(),
        ends: Some(ends),
        account: account.clone(),
    });
    let serving = Box::pin(serve_requests(stream, client, gate.tls.as_ref(), stopping));
    match account {
        Some(account) => Box::pin(account.unless_closed(serving))
            .await
            .unwrap_or(Ok(())),
        None => serving.await,
    }
}

async fn serve_requests(
    mut stream: TcpStream,
    client: Arc<Client>,
    tls: Option<&NodeTls>,
    mut stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    loop {
        let mut byte = [0];
        tokio::select! {
            spoken = timeout(IDLE_TIMEOUT, stream.peek(&mut byte)) => spoken??,
            _ = stopping.changed() => return Ok(()),
        };
        if let Some(tls) = tls.filter(|_| byte == [HANDSHAKE] && client.account.is_none()) {
            return Box::pin(tls.serve(stream, client, stopping)).await;
        }
        // Boxed, so that hyper's state is freed when it gives the socket back.
        let conversing = converse(&mut stream, client.clone(), &mut stopping);
        let Some((unread, rest)) = Box::pin(conversing).await else {
            return Ok(());
        };
        let answer = match rest {
            Rest::Answer(answer) => answer,
            Rest::Request(request) => tokio::select! {
                answer = client.clone().handle(*request) => Box::new(answer),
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

/// Lets hyper serve requests until one, or its answer, needs the socket itself.
async fn converse(
    stream: &mut TcpStream,
    client: Arc<Client>,
    stopping: &mut watch::Receiver<bool>,
) -> Option<(Bytes, Rest)> {
    let buffer = match client.account {
        Some(_) => POD_BUFFER,
        None => NODE_BUFFER,
    };
    let (hand_over, mut handed) = mpsc::channel(1);
    let respond = move |request: Request<Incoming>| -> Responding {
        let (client, hand_over) = (client.clone(), hand_over.clone());
        Box::pin(async move {
            if is_informers(&request) {
                drop(hand_over.try_send(Rest::Request(copied(request))));
                return std::future::pending().await;
            }
            let chunked = request.version() == Version::HTTP_11;
            match client.handle(request).await {
                Answer::Response(response) => return Ok(response),
                Answer::Watch(response) if !chunked || !response.status().is_success() => {
                    return Ok(response);
                }
                answer => drop(hand_over.try_send(Rest::Answer(Box::new(answer)))),
            }
            std::future::pending().await
        })
    };
    let mut connection = http1(Box::new(stream), buffer, Service(Box::new(respond)));
    loop {
        tokio::select! {
            // In this order, so that one connection is done with hyper before the next begins.
            biased;
            _ = &mut connection => return None,
            rest = handed.recv() => {
                // Copied, since a slice would keep hyper's whole buffer.
                return Some((Bytes::copy_from_slice(&connection.into_parts().read_buf), rest?));
            }
            Ok(()) = stopping.changed() => std::pin::Pin::new(&mut connection).graceful_shutdown(),
        }
    }
}

async fn tunnel(
    mut stream: TcpStream,
    unread: Bytes,
    mut head: Response<()>,
    upstream: Upgraded,
) -> io::Result<()> {
    let _share = std::mem::take(head.extensions_mut());
    let mut upstream = TokioIo::new(upstream);
    stream.write_all(&encode_head(head)).await?;
    upstream.write_all(&unread).await?;
    upstream.flush().await?;
    super::tunnel::carry(Box::new(stream), upstream).await
}
