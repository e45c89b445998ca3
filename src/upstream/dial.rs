//! Dials an endpoint, through its proxy if it has one, and sets up TLS.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::deadline;
use super::endpoint::{Address, Endpoint, Proxy};

/// A dial ends after this long without a byte. It also bounds how late a healed link is noticed.
const SILENCE: Duration = Duration::from_secs(6);
/// How long it may go without one while other connections hear from that server. On a slow link its
/// packets wait in the same queue as theirs.
const SILENCE_BESIDE_OTHERS: Duration = Duration::from_secs(30);
/// How long an address is tried before the next one is tried beside it.
const PER_ADDRESS: Duration = Duration::from_millis(2500);
const MAX_PROXY_REPLY: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot resolve {0}: {1}")]
    Resolve(String, io::Error),
    #[error("cannot connect to {0}: {1}")]
    Connect(Address, io::Error),
    #[error("the proxy {0} refused the tunnel: {1:?}")]
    Proxy(Address, String),
    #[error("TLS with {0} failed: {1}")]
    Tls(Address, io::Error),
    #[error("{0} does not answer")]
    Silent(Address),
    #[error("{0} broke the connection: {1}")]
    Http(Address, crate::api::body::BodyError),
}

impl DialError {
    /// Whether one side rejected the other's TLS handshake. Each such attempt costs bytes, and the cause
    /// seldom goes away in seconds.
    pub fn is_tls_rejection(&self) -> bool {
        matches!(self, Self::Tls(_, cause) if cause.kind() == io::ErrorKind::InvalidData)
    }
}

/// When a byte last arrived.
#[derive(Default)]
pub struct LastHeard(Mutex<Option<Instant>>);

impl LastHeard {
    pub fn last(&self) -> Option<Instant> {
        *self.0.lock()
    }

    /// When the silence began, for a wait that started at `began`.
    pub fn silent_since(&self, began: Instant) -> Instant {
        self.last().map_or(began, |last| last.max(began))
    }
}

/// The sockets to one server, and the bytes that have passed them.
#[derive(Default)]
pub struct SocketCounts {
    pub open: AtomicU64,
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// Watches and controls a socket after its stream has been handed to hyper or h2.
pub struct TcpHandle {
    pub heard: LastHeard,
    pub server_heard: Arc<LastHeard>,
    pub sent: AtomicU64,
    pub closed: watch::Sender<bool>,
    /// The kernel has given the connection up.
    pub timed_out: AtomicBool,
    socket: Mutex<Option<std::net::TcpStream>>,
}

impl TcpHandle {
    /// Fails everything on the socket. It is reset, so that a request that was reported as failed
    /// is not delivered from the send buffer when the link returns.
    pub fn cut(&self) {
        if let Some(socket) = self.socket.lock().take() {
            let reset = libc::linger {
                l_onoff: 1,
                l_linger: 0,
            };
            let _ = setsockopt(&socket, sockopt::Linger, &reset);
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.closed.send_replace(true);
    }

    /// Has the kernel probe after `idle` seconds of silence, and end the connection when so many
    /// probes, `interval` seconds apart, go unanswered. They reach only as far as the first proxy.
    pub fn keep_alive(&self, [idle, interval, probes]: [u32; 3]) -> nix::Result<()> {
        let Some(socket) = &*self.socket.lock() else {
            return Ok(());
        };
        setsockopt(socket, sockopt::KeepAlive, &true)?;
        setsockopt(socket, sockopt::TcpKeepIdle, &idle)?;
        setsockopt(socket, sockopt::TcpKeepInterval, &interval)?;
        setsockopt(socket, sockopt::TcpKeepCount, &probes)
    }

    /// When the kernel last had an acknowledgement, as of a keepalive probe.
    #[expect(unsafe_code, reason = "nix does not offer TCP_INFO")]
    pub fn acknowledged(&self) -> Option<Instant> {
        let socket = self.socket.lock();
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct is all integers, and the kernel writes at most `length` bytes of it.
        let (failed, info) = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, place) = (socket.as_ref()?.as_raw_fd(), (&raw mut info).cast());
            let failed = libc::getsockopt(
                socket,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                place,
                &mut length,
            );
            (failed != 0, info)
        };
        let ago = Duration::from_millis(info.tcpi_last_ack_recv.into());
        Instant::now().checked_sub(ago).filter(|_| !failed)
    }
}

/// A TCP stream that reports to its [`TcpHandle`].
pub struct TrackedStream {
    stream: TcpStream,
    tcp: Arc<TcpHandle>,
    sockets: Arc<SocketCounts>,
}

impl TrackedStream {
    fn new(stream: TcpStream, tcp: Arc<TcpHandle>, sockets: Arc<SocketCounts>) -> Self {
        sockets.open.fetch_add(1, Relaxed);
        Self {
            stream,
            tcp,
            sockets,
        }
    }

    fn count_sent(&self, poll: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let Poll::Ready(Ok(bytes)) = poll {
            self.sockets.sent.fetch_add(bytes as u64, Relaxed);
            self.tcp.sent.fetch_add(bytes as u64, Relaxed);
        }
        poll
    }
}

impl Drop for TrackedStream {
    fn drop(&mut self) {
        self.sockets.open.fetch_sub(1, Relaxed);
        self.tcp.socket.lock().take();
        self.tcp.closed.send_replace(true);
    }
}

impl AsyncRead for TrackedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let poll = Pin::new(&mut self.stream).poll_read(cx, buf);
        if let bytes @ 1.. = buf.filled().len() - before {
            self.sockets.received.fetch_add(bytes as u64, Relaxed);
            let now = Some(Instant::now());
            *self.tcp.heard.0.lock() = now;
            *self.tcp.server_heard.0.lock() = now;
        } else if matches!(&poll, Poll::Ready(Err(cause)) if cause.kind() == io::ErrorKind::TimedOut)
        {
            self.tcp.timed_out.store(true, Relaxed);
        }
        poll
    }
}

impl AsyncWrite for TrackedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write(cx, buf);
        self.count_sent(poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        self.count_sent(poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

pub async fn dial(
    endpoint: &Endpoint,
    config: Arc<ClientConfig>,
    server_heard: Arc<LastHeard>,
    sockets: Arc<SocketCounts>,
) -> Result<(TlsStream<TrackedStream>, Arc<TcpHandle>), DialError> {
    let address = &endpoint.address;
    let silent = || DialError::Silent(address.clone());
    let stream = until_silent(reach(endpoint), &LastHeard::default(), &server_heard)
        .await
        .ok_or_else(silent)??;
    let duplicate = || {
        stream.set_nodelay(true)?;
        std::os::fd::AsFd::as_fd(&stream).try_clone_to_owned()
    };
    let socket = duplicate().map_err(|cause| DialError::Connect(address.clone(), cause))?;
    let tcp = Arc::new(TcpHandle {
        heard: LastHeard::default(),
        server_heard,
        sent: AtomicU64::new(0),
        closed: watch::Sender::new(false),
        timed_out: AtomicBool::new(false),
        socket: Mutex::new(Some(socket.into())),
    });

    let handshake = TlsConnector::from(config).connect(
        endpoint.server_name.clone(),
        TrackedStream::new(stream, tcp.clone(), sockets),
    );
    let stream = until_silent(handshake, &tcp.heard, &tcp.server_heard)
        .await
        .ok_or_else(silent)?
        .map_err(|cause| DialError::Tls(address.clone(), cause))?;
    Ok((stream, tcp))
}

/// Runs one step of a dial, and gives it up once the server or this connection has been silent for too long.
async fn until_silent<T>(
    step: impl Future<Output = T>,
    heard: &LastHeard,
    server_heard: &LastHeard,
) -> Option<T> {
    let began = Instant::now();
    let deadline = || {
        (server_heard.silent_since(began) + SILENCE)
            .min(heard.silent_since(began) + SILENCE_BESIDE_OTHERS)
    };
    tokio::select! {
        biased;
        result = step => Some(result),
        () = deadline::reached(deadline) => None,
    }
}

async fn reach(endpoint: &Endpoint) -> Result<TcpStream, DialError> {
    let Some(proxy) = &endpoint.proxy else {
        return connect(&endpoint.address).await;
    };
    let mut stream = connect(&proxy.address).await?;
    let status = tunnel(&mut stream, proxy, &endpoint.address)
        .await
        .map_err(|cause| DialError::Connect(proxy.address.clone(), cause))?;
    match status.split(' ').nth(1) {
        Some(code) if code.starts_with('2') => Ok(stream),
        _ => Err(DialError::Proxy(proxy.address.clone(), status)),
    }
}

/// It has no time limit of its own, so that a slow attempt is judged by [`until_silent`] alone.
async fn connect(address: &Address) -> Result<TcpStream, DialError> {
    let found = lookup_host((address.host.as_str(), address.port)).await;
    let mut found: Vec<_> = found
        .map_err(|cause| DialError::Resolve(address.host.clone(), cause))?
        .collect();
    // Only a few fit into one attempt, so dead addresses must not always come first.
    if found.len() > 2 {
        fastrand::shuffle(&mut found[1..]);
    }
    let (mut found, mut attempts) = (found.into_iter(), FuturesUnordered::new());
    let mut failure = DialError::Silent(address.clone());
    loop {
        attempts.extend(found.next().map(TcpStream::connect));
        match timeout(PER_ADDRESS, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(cause))) => failure = DialError::Connect(address.clone(), cause),
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

/// Returns the proxy's status line. Nothing can follow its reply, since in TLS we speak first.
async fn tunnel(stream: &mut TcpStream, proxy: &Proxy, target: &Address) -> io::Result<String> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    if let Some(Ok(value)) = proxy.authorization.as_ref().map(|value| value.to_str()) {
        request += &format!("Proxy-Authorization: {value}\r\n");
    }
    stream.write_all((request + "\r\n").as_bytes()).await?;
    let mut reply = Vec::with_capacity(512);
    while memchr::memmem::find(&reply, b"\r\n\r\n").is_none() {
        if reply.len() > MAX_PROXY_REPLY || stream.read_buf(&mut reply).await? == 0 {
            return Err(io::Error::other("no HTTP reply to CONNECT"));
        }
    }
    Ok(String::from_utf8_lossy(&reply)
        .lines()
        .next()
        .unwrap_or_default()
        .into())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;
    use tokio::time::sleep;

    use super::*;
    use crate::certs::provider;
    use crate::upstream::Proxies;

    /// After how many seconds a dial whose SYN gets no answer is given up, if other connections
    /// hear from the server each second for the first `busy`.
    async fn given_up_after(busy: u64) -> u64 {
        // Linux drops the SYNs to a listener whose backlog is full.
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(0).unwrap();
        let address = listener.local_addr().unwrap();
        let _waiting = std::net::TcpStream::connect(address).unwrap();

        let endpoint = Endpoint::new(&address.to_string(), None, &Proxies::new(None)).unwrap();
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        let (server_heard, began) = (Arc::<LastHeard>::default(), Instant::now());
        let dialling = dial(
            &endpoint,
            config.into(),
            server_heard.clone(),
            Arc::default(),
        );
        let others = async {
            for _ in 0..busy {
                sleep(Duration::from_secs(1)).await;
                *server_heard.0.lock() = Some(Instant::now());
            }
            std::future::pending().await
        };
        tokio::select! {
            dialled = dialling => assert!(matches!(dialled, Err(DialError::Silent(_)))),
            () = others => {}
        }
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn a_dial_waits_longer_while_other_connections_hear_from_the_server() {
        assert_eq!(given_up_after(0).await, 6);
        assert_eq!(given_up_after(10).await, 16);
        assert_eq!(given_up_after(100).await, 30);
    }
}
