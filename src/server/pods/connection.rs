//! One pod's connection: TLS, then HTTP/2 or HTTP/1.1.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::api::body::{self, Body};
use crate::server::allowance::Share;
use crate::server::connection::{Answer, Client, Handler, IDLE_TIMEOUT, POD_BUFFER, http1};

pub const HTTP2: &[u8] = b"h2";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How much of its requests' bodies a client may send ahead.
const WINDOW: u32 = 64 << 10;

/// What lasts as long as the connection, or a tunnel that it has become.
struct Session<H> {
    handler: Arc<H>,
    stopping: watch::Receiver<bool>,
    client: Client,
    _place: Share,
}

pub async fn serve(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    handler: Arc<impl Handler>,
    place: Share,
    stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let session = Arc::new(Session {
        handler,
        stopping,
        client: Client::Pod(stream.peer_addr()?.ip()),
        _place: place,
    });
    let stream = tokio::select! {
        stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)) => stream??,
        () = session.stopped() => return Ok(()),
    };
    let multiplexed = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
    let stream = TokioIo::new(Box::new(stream));
    let stopped = session.stopped();
    let service = service_fn(move |request| Box::pin(session.clone().respond(request)));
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
        let mut connection = pin!(builder.serve_connection(stream, service));
        tokio::select! {
            outcome = &mut connection => outcome,
            () = stopped => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    } else {
        let mut connection = pin!(
            http1(POD_BUFFER)
                .serve_connection(stream, service)
                .with_upgrades()
        );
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

impl<H: Handler> Session<H> {
    fn stopped(&self) -> impl Future<Output = ()> + Send + use<H> {
        let mut stopping = self.stopping.clone();
        async move { drop(stopping.wait_for(|&stopping| stopping).await) }
    }

    async fn respond(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, Infallible> {
        let upgrade = hyper::upgrade::on(&mut request);
        Ok(match self.handler.handle(request, &self.client).await {
            Answer::Watch(response) if response.status().is_success() => response.map(|events| {
                let events = BodyStream::new(events).take_until(self.stopped());
                Body::new(StreamBody::new(events))
            }),
            Answer::Response(response) | Answer::Watch(response) => response,
            Answer::Upgrade(head, upstream) => {
                tokio::spawn(async move {
                    let _session = self;
                    let mut client = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
                    copy_bidirectional(&mut client, &mut TokioIo::new(upstream)).await
                });
                head.map(|()| body::full(Default::default()))
            }
        })
    }
}
