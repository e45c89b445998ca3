//! TLS on kubelet's listener, which k0s needs. Its callers are known as on a plain connection.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::client::Client;
use super::http::{self, HANDSHAKE_TIMEOUT, HTTP2, Responding, Service};
use crate::api::{body, status};
use crate::certs::Certified;
use crate::host::{blocking, k0s};
use crate::proxy::Answer;

/// The first byte of a TLS handshake, with which no HTTP request begins.
pub const HANDSHAKE: u8 = 0x16;
const READ_TIME: Duration = Duration::from_secs(1);

pub struct NodeTls {
    kubeconfig: PathBuf,
    /// For when the disk fails.
    last: Mutex<Option<TlsAcceptor>>,
}

impl NodeTls {
    /// `kubeconfig` is the one that is set, beside which `attach` leaves the certificate.
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self {
            kubeconfig,
            last: Mutex::default(),
        }
    }

    pub(super) async fn serve(
        &self,
        stream: TcpStream,
        client: Arc<Client>,
        stopping: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let acceptor = self.acceptor().await.ok_or(io::ErrorKind::NotFound)?;
        let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
        let stopped = http::stopped(&stopping);
        let respond = move |request: Request<Incoming>| -> Responding {
            let (answer, stopping) = (client.clone().handle(request), stopping.clone());
            Box::pin(async move {
                Ok(match answer.await {
                    Answer::Watch(response) => http::until_stopped(response, &stopping),
                    Answer::Response(response) => response,
                    Answer::Upgrade(..) => {
                        status::bad_request("HTTP/2 has no upgrades").map(body::full)
                    }
                })
            })
        };
        let served = http::serve_http2(Box::new(stream), Service(Box::new(respond)), stopped);
        served.await.map_err(io::Error::other)
    }

    /// Read for each of the few connections, since the node may have joined and been attached anew.
    async fn acceptor(&self) -> Option<TlsAcceptor> {
        let kubeconfig = self.kubeconfig.clone();
        let read = blocking(move || {
            let pem =
                std::fs::read_to_string(k0s::serving_certificate(k0s::or_workers(&kubeconfig)));
            let mut config = Certified::parse(&pem.ok()?)
                .ok()?
                .into_server_config()
                .ok()?;
            config.alpn_protocols = vec![HTTP2.into()];
            Some(TlsAcceptor::from(Arc::new(config)))
        });
        let (read, mut last) = (
            timeout(READ_TIME, read).await.ok().flatten(),
            self.last.lock(),
        );
        *last = read.or(last.take());
        if last.is_none() {
            tracing::warn!(
                "a client speaks TLS to kubelet's listener, which has no certificate; on k0s, run `holdfast kubelet attach` again"
            );
        }
        last.clone()
    }
}
