//! A pod as the agent meets it: an address, a token, and one HTTP/2 connection as client-go keeps.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, bind, connect, socket};
use rustls::ClientConfig;
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::harness::http::trusting;
use crate::harness::site::Site;

/// The agent takes 200 requests at once on a connection.
const STREAMS: usize = 150;

pub struct Pod {
    address: Ipv4Addr,
    agent: SocketAddr,
    tls: ClientConfig,
    pub token: String,
}

impl Pod {
    /// Its service account may do anything.
    pub fn new(site: &Site, account: &str, host: u8) -> Self {
        site.grant(&site.add_account(account));
        let token = site.token(account);
        site.agent.pod_client().bearer(&token).get("/version").ok();
        Self {
            address: Ipv4Addr::new(127, 0, 0, host),
            agent: site.agent.secure,
            tls: Arc::unwrap_or_clone(trusting(&site.agent.authority())),
            token,
        }
    }

    pub async fn dial(&self, protocol: &str) -> io::Result<TlsStream<TcpStream>> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((self.address, 0).into())?;
        let stream = socket.connect(self.agent).await?;
        stream.set_nodelay(true)?;
        let mut tls = self.tls.clone();
        tls.alpn_protocols = vec![protocol.into()];
        let name = self.agent.ip().into();
        TlsConnector::from(Arc::new(tls))
            .connect(name, stream)
            .await
    }

    pub fn connect_plain(&self, listener: SocketAddr) -> std::net::TcpStream {
        let socket = socket(
            AddressFamily::Inet,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC,
            None,
        );
        let socket = socket.unwrap();
        let own = SocketAddr::from((self.address, 0));
        bind(socket.as_raw_fd(), &SockaddrStorage::from(own)).unwrap();
        connect(socket.as_raw_fd(), &SockaddrStorage::from(listener)).unwrap();
        socket.into()
    }

    async fn connect(&self, window: u32) -> SendRequest<Empty<Bytes>> {
        let stream = TokioIo::new(self.dial("h2").await.unwrap());
        let mut builder = Builder::new(TokioExecutor::new());
        // A reply that is not read must not stall the others.
        builder
            .initial_stream_window_size(window)
            .initial_connection_window_size(window * STREAMS as u32 + (1 << 20));
        let (sender, connection) = builder.handshake(stream).await.unwrap();
        tokio::spawn(connection);
        sender
    }

    /// Makes the requests all at once, and takes in only the start of each reply.
    pub async fn stall(&self, paths: impl IntoIterator<Item = String>) -> Vec<Response<Incoming>> {
        self.send(paths, 1024).await
    }

    /// The same, but with Go's room for replies.
    pub async fn ask(&self, paths: impl IntoIterator<Item = String>) -> Vec<Response<Incoming>> {
        self.send(paths, 4 << 20).await
    }

    /// A reply that the agent breaks off before its head is left out.
    async fn send(
        &self,
        paths: impl IntoIterator<Item = String>,
        window: u32,
    ) -> Vec<Response<Incoming>> {
        let (paths, mut replies) = (Vec::from_iter(paths), Vec::new());
        for paths in paths.chunks(STREAMS) {
            let mut sender = self.connect(window).await;
            replies.extend(paths.iter().map(|path| {
                let request = Request::get(format!("https://{}{path}", self.agent))
                    .header("authorization", format!("Bearer {}", self.token));
                sender.send_request(request.body(Empty::new()).unwrap())
            }));
        }
        join_all(replies).await.into_iter().flatten().collect()
    }
}

pub async fn text(reply: Response<Incoming>) -> String {
    let body = reply.into_body().collect().await.unwrap().to_bytes();
    String::from_utf8_lossy(&body).into_owned()
}
