//! Stands before the API server for one node, and lets a reply be overtaken by later ones.

use std::fs;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::harness::http::trusting;
use crate::harness::multiplexed::{Failure, Multiplexed, RUNTIME};
use crate::harness::site::Site;
use crate::harness::wait::PATIENCE;

/// The User-Agent whose replies are held back.
pub const HELD: &str = "held";
/// The agent may make a later request wait for an earlier one.
const LONGEST_HOLD: Duration = Duration::from_secs(2);

/// Dropping it lets the reply go on.
pub type Hold = oneshot::Sender<()>;

struct Upstream {
    as_node: Multiplexed,
    as_caller: Multiplexed,
    holds: mpsc::Sender<Hold>,
}

pub struct Front {
    pub address: SocketAddr,
    holds: mpsc::Receiver<Hold>,
    listener: JoinHandle<()>,
}

impl Front {
    pub fn start(site: &Site) -> Self {
        let authority = fs::read_to_string(&site.credential.authority).unwrap();
        let (server, node) = (site.cluster.address, site.credential.client_tls());
        let mut tls = ServerConfig::clone(&site.cluster.serving.server_tls());
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let tls = TlsAcceptor::from(Arc::new(tls));
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, (sender, holds)) = (listener.local_addr().unwrap(), mpsc::channel());
        let accept = async move {
            let mut connections = JoinSet::<Result<(), Failure>>::new();
            while let Ok((socket, _)) = listener.accept().await {
                let upstream = Arc::new(Upstream {
                    as_node: Multiplexed::new(server, Some(node.clone())),
                    as_caller: Multiplexed::new(server, Some(trusting(&authority))),
                    holds: sender.clone(),
                });
                let handshake = tls.accept(socket);
                connections.spawn(async move {
                    let stream = handshake.await?;
                    stream.get_ref().0.set_nodelay(true)?;
                    let service = service_fn(|request| upstream.clone().serve(request));
                    let builder = http2::Builder::new(TokioExecutor::new());
                    Ok(builder
                        .serve_connection(TokioIo::new(stream), service)
                        .await?)
                });
            }
        };
        Self {
            address,
            holds,
            listener: RUNTIME.spawn(accept),
        }
    }

    /// Returns once the server has answered a request from [`HELD`].
    pub fn held(&self) -> Hold {
        self.holds.recv_timeout(PATIENCE).unwrap()
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

impl Upstream {
    async fn serve(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Failure> {
        let (head, body) = request.into_parts();
        let held = head.headers.get("user-agent").is_some_and(|it| it == HELD);
        let upstream = match head.headers.contains_key("authorization") {
            true => &self.as_caller,
            false => &self.as_node,
        };
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let response = upstream.send(request).await?;
        if held {
            let (hold, released) = oneshot::channel();
            self.holds.send(hold)?;
            let _ = tokio::time::timeout(LONGEST_HOLD, released).await;
        }
        Ok(response)
    }
}
