//! One pod's connection: TLS, then HTTP/2 or HTTP/1.1.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::api::body::Body;
use crate::proxy::Answer;
use crate::server::client::{Client, Handler};
use crate::server::http::{IDLE_TIMEOUT, POD_BUFFER, Responding, Service, http1};
use crate::server::limits::{Account, Metered};
use crate::server::tunnel;

pub const HTTP2: &[u8] = b"h2";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How much of its requests' bodies a client may send ahead.
const WINDOW: u32 = 64 << 10;
/// How much may wait in TLS for the socket.
const TLS_BUFFER: usize = 20 << 10;
/// What a connection takes more with HTTP/1.1, for hyper's two buffers.
const HTTP1_BYTES: usize = 16 << 10;

/// What lasts as long as the connection, or a tunnel that it has become.
struct Session {
    stopping: watch::Receiver<bool>,
    client: Arc<Client>,
    account: Arc<Account>,
}

pub async fn serve(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    handler: Arc<dyn Handler>,
    account: Arc<Account>,
    stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let session = Arc::new(Session {
        stopping,
        client: Arc::new(Client {
            handler,
            ends: None,
            account: Some(account.clone()),
        }),
        account: account.clone(),
    });
    let handshake = acceptor.accept(Metered::new(stream, account.clone()));
    let mut stream = tokio::select! {
        stream = timeout(HANDSHAKE_TIMEOUT, account.in_turns(Box::pin(handshake))) => stream??,
        () = session.stopped() => return Ok(()),
    };
    let (socket, tls) = stream.get_mut();
    let multiplexed = tls.alpn_protocol() == Some(HTTP2);
    if !multiplexed && !account.grow(HTTP1_BYTES) {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    socket.multiplexed = multiplexed;
    tls.set_buffer_limit(Some(TLS_BUFFER));
    let stream = Box::new(stream);
    let stopped = session.stopped();
    let service = Service(Box::new(move |request| session.clone().respond(request)));
    let outcome = if multiplexed {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            // A pod whose network is torn down closes nothing.
            .keep_alive_interval(IDLE_TIMEOUT)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_header_list_size(POD_BUFFER as u32)
            .max_send_buf_size(POD_BUFFER);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            outcome = account.in_turns(&mut connection) => outcome,
            () = stopped => {
                connection.as_mut().graceful_shutdown();
                account.in_turns(connection).await
            }
        }
    } else {
        let mut connection = pin!(http1(stream, POD_BUFFER, service).with_upgrades());
        tokio::select! {
            outcome = &mut connection => outcome,
            () = stopped => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    outcome.map_err(io::Error::other)
}

impl Session {
    fn stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut stopping = self.stopping.clone();
        async move { drop(stopping.wait_for(|&stopping| stopping).await) }
    }

    fn respond(self: Arc<Self>, mut request: Request<Incoming>) -> Responding {
        let upgrade = hyper::upgrade::on(&mut request);
        let answer = self.account.handle(request, self.client.clone());
        Box::pin(async move { Ok(self.deliver(answer.await, upgrade)) })
    }

    fn deliver(self: Arc<Self>, answer: Answer, upgrade: OnUpgrade) -> Response<Body> {
        match answer {
            Answer::Watch(response) if response.status().is_success() => response.map(|events| {
                let events = BodyStream::new(events).take_until(self.stopped());
                Body::new(StreamBody::new(events))
            }),
            Answer::Response(response) | Answer::Watch(response) => response,
            Answer::Upgrade(mut head, upstream) => {
                let share = std::mem::take(head.extensions_mut());
                let tunnel = async {
                    let _share = share;
                    let client = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
                    tunnel::carry(Box::new(client), TokioIo::new(upstream)).await
                };
                tokio::spawn(async move {
                    let session = self;
                    session.account.unless_closed(tunnel).await
                });
                head.map(|()| Body::default())
            }
        }
    }
}
