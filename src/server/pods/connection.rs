//! One pod's connection: TLS, then HTTP/2 or HTTP/1.1.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use hyper::body::Incoming;

use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::api::body::Body;
use crate::proxy::Answer;
use crate::server::client::{Client, Handler};
use crate::server::http::{
    self, HANDSHAKE_TIMEOUT, HTTP2, POD_BUFFER, Responding, Service, http1, serve_http2,
};
use crate::server::limits::{Account, Metered};
use crate::server::tunnel;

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
        () = http::stopped(&session.stopping) => return Ok(()),
    };
    let (socket, tls) = stream.get_mut();
    let multiplexed = tls.alpn_protocol() == Some(HTTP2);
    if !multiplexed && !account.grow(HTTP1_BYTES) {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    socket.multiplexed = multiplexed;
    tls.set_buffer_limit(Some(TLS_BUFFER));
    let stream = Box::new(stream);
    let stopped = http::stopped(&session.stopping);
    let service = Service(Box::new(move |request| session.clone().respond(request)));
    let outcome = if multiplexed {
        account
            .in_turns(Box::pin(serve_http2(stream, service, stopped)))
            .await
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
    fn respond(self: Arc<Self>, mut request: Request<Incoming>) -> Responding {
        let upgrade = hyper::upgrade::on(&mut request);
        let answer = self.account.handle(request, self.client.clone());
        Box::pin(async move { Ok(self.deliver(answer.await, upgrade)) })
    }

    fn deliver(self: Arc<Self>, answer: Answer, upgrade: OnUpgrade) -> Response<Body> {
        match answer {
            Answer::Watch(response) if response.status().is_success() => {
                http::until_stopped(response, &self.stopping)
            }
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
