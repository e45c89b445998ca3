//! An asynchronous client that connects as Go's does: with TLS, all requests share one HTTP/2
//! connection; without, each has its own, or one that an earlier request has finished with.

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

pub struct Multiplexed {
    address: SocketAddr,
    tls: Option<TlsConnector>,
    shared: Mutex<Option<http2::SendRequest<Full<Bytes>>>>,
    plain: Mutex<Vec<http1::SendRequest<Full<Bytes>>>>,
}

impl Multiplexed {
    pub fn new(address: SocketAddr, tls: Option<Arc<ClientConfig>>) -> Self {
        let tls = tls.map(|config| {
            let mut config = ClientConfig::clone(&config);
            config.alpn_protocols = vec![b"h2".to_vec()];
            Arc::new(config).into()
        });
        Self {
            address,
            tls,
            shared: Mutex::default(),
            plain: Mutex::default(),
        }
    }

    /// Only the path and query of the request's URI count.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>, Failure> {
        let mut request = request.map(Full::new);
        let Some(tls) = &self.tls else {
            let host = self.address.to_string().parse()?;
            request.headers_mut().insert("host", host);
            let mut sender = self.plain_connection().await?;
            let response = sender.send_request(request).await?;
            self.plain.lock().await.push(sender);
            return Ok(response);
        };
        let path = request.uri().path_and_query().unwrap();
        *request.uri_mut() = format!("https://{}{path}", self.address).parse()?;
        let mut sender = timeout(HANDSHAKE_TIMEOUT, self.connection(tls)).await??;
        Ok(sender.send_request(request).await?)
    }

    async fn plain_connection(&self) -> Result<http1::SendRequest<Full<Bytes>>, Failure> {
        let mut plain = self.plain.lock().await;
        plain.retain(|sender| !sender.is_closed());
        if let Some(idle) = plain.iter().position(|sender| sender.is_ready()) {
            return Ok(plain.swap_remove(idle));
        }
        drop(plain);
        let (sender, driver) = http1::handshake(TokioIo::new(self.dial().await?)).await?;
        tokio::spawn(driver);
        Ok(sender)
    }

    async fn connection(
        &self,
        tls: &TlsConnector,
    ) -> Result<http2::SendRequest<Full<Bytes>>, Failure> {
        let mut shared = self.shared.lock().await;
        if let Some(sender) = shared.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let stream = tls.connect(self.address.ip().into(), self.dial().await?);
        let stream = TokioIo::new(stream.await?);
        let (sender, driver) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PONG_TIMEOUT)
            .handshake(stream)
            .await?;
        tokio::spawn(driver);
        Ok(shared.insert(sender).clone())
    }

    async fn dial(&self) -> Result<TcpStream, Failure> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}
