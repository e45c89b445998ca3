//! An asynchronous client that connects as Go's does: where TLS offers HTTP/2, all requests share one
//! connection; elsewhere each has its own, or one that an earlier request has finished with.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap()
});

pub type Failure = Box<dyn Error + Send + Sync>;

/// client-go's.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const PING_AFTER: Duration = Duration::from_secs(30);
const PONG_TIMEOUT: Duration = Duration::from_secs(15);
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;

pub struct Multiplexed {
    address: SocketAddr,
    tls: Option<TlsConnector>,
    shared: Mutex<Option<http2::SendRequest<Full<Bytes>>>>,
    used: Mutex<Vec<http1::SendRequest<Full<Bytes>>>>,
}

enum Connection {
    Own(http1::SendRequest<Full<Bytes>>),
    Shared(http2::SendRequest<Full<Bytes>>),
}

impl Multiplexed {
    pub fn new(address: SocketAddr, tls: Option<Arc<ClientConfig>>) -> Self {
        let tls = tls.map(|config| {
            let mut config = ClientConfig::clone(&config);
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            Arc::new(config).into()
        });
        Self {
            address,
            tls,
            shared: Mutex::default(),
            used: Mutex::default(),
        }
    }

    /// Only the path and query of the request's URI count.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>, Failure> {
        let mut request = request.map(Full::new);
        let connection = match &self.tls {
            Some(tls) => timeout(HANDSHAKE_TIMEOUT, self.secure_connection(tls)).await??,
            None => match self.idle().await {
                Some(connection) => connection,
                None => http1_on(self.dial().await?).await?,
            },
        };
        match connection {
            Connection::Own(mut sender) => {
                let host = self.address.to_string().parse()?;
                request.headers_mut().insert("host", host);
                let response = sender.send_request(request).await?;
                self.used.lock().await.push(sender);
                Ok(response)
            }
            Connection::Shared(mut sender) => {
                let path = request.uri().path_and_query().unwrap();
                *request.uri_mut() = format!("https://{}{path}", self.address).parse()?;
                Ok(sender.send_request(request).await?)
            }
        }
    }

    async fn idle(&self) -> Option<Connection> {
        let mut used = self.used.lock().await;
        used.retain(|sender| !sender.is_closed());
        let idle = used.iter().position(|sender| sender.is_ready())?;
        Some(Connection::Own(used.swap_remove(idle)))
    }

    async fn secure_connection(&self, tls: &TlsConnector) -> Result<Connection, Failure> {
        let mut shared = self.shared.lock().await;
        if let Some(sender) = shared.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(Connection::Shared(sender.clone()));
        }
        if let Some(connection) = self.idle().await {
            return Ok(connection);
        }
        let stream = tls.connect(self.address.ip().into(), self.dial().await?);
        let stream = stream.await?;
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            return http1_on(stream).await;
        }
        let (sender, driver) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PONG_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(driver);
        Ok(Connection::Shared(shared.insert(sender).clone()))
    }

    async fn dial(&self) -> Result<TcpStream, Failure> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

async fn http1_on(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<Connection, Failure> {
    let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(driver);
    Ok(Connection::Own(sender))
}
