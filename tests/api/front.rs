//! Stands before the API server for one node, and gives the answers of a server that is unwell or slow.

use std::mem::take;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, future};

use bytes::Bytes;
use futures_util::stream::unfold;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ClientConfig, ServerConfig};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::harness::http::{JSON, PROTOBUF, trusting};
use crate::harness::link::Link;
use crate::harness::multiplexed::{Failure, Multiplexed, RUNTIME};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::protobuf::wire::{error_event, is_whole, make_unknown};

/// The reply to a request with this header is kept back.
pub const HOLD: &str = "x-hold-reply";

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

#[derive(Clone, Debug, Default)]
pub struct Fault {
    /// Each new request gets one of these. 200 lets it through.
    pub codes: Vec<u16>,
    /// In seconds, with 429 and 503.
    pub retry_after: u64,
    /// Open watches end with one of the codes.
    pub in_watches: bool,
    /// What `/readyz` says, unless that is left to the server.
    pub readyz: Option<u16>,
    /// If set, requests whose path lacks this are let through.
    pub only: Option<&'static str>,
    /// So are those whose path has this.
    pub but: Option<&'static str>,
}

/// How the server seems to treat protobuf.
#[derive(Clone, Copy, Default)]
pub enum Protobuf {
    #[default]
    AsItIs,
    /// It answers JSON instead.
    Never,
    /// This finalizer comes as a field that no version of Kubernetes has.
    WithUnknownField(&'static str),
}

/// A request that came.
#[derive(Debug)]
pub struct Asked {
    /// Its caller, method, path and selectors, and whether it watches.
    pub question: String,
    pub at: Instant,
    pub code: u16,
    pub retry_after: Option<Duration>,
}

struct Inner {
    server: SocketAddr,
    /// For the node, and for callers with tokens.
    tls: [Arc<ClientConfig>; 2],
    fault: watch::Sender<Fault>,
    protobuf: Mutex<Protobuf>,
    random: Mutex<fastrand::Rng>,
    log: Mutex<Vec<Asked>>,
    /// How many replies wait for [`Front::release`].
    held: watch::Sender<usize>,
}

pub struct Front {
    pub address: SocketAddr,
    inner: Arc<Inner>,
    listener: JoinHandle<()>,
}

impl Front {
    /// Whatever comes without a token goes on as the site's node.
    fn start(site: &Site, seed: u64) -> Self {
        let authority = fs::read_to_string(&site.credential.authority).unwrap();
        let inner = Arc::new(Inner {
            server: site.cluster.address,
            tls: [site.credential.client_tls(), trusting(&authority)],
            fault: Default::default(),
            protobuf: Mutex::default(),
            random: fastrand::Rng::with_seed(seed).into(),
            log: Mutex::default(),
            held: Default::default(),
        });
        let mut tls = ServerConfig::clone(&site.cluster.serving.server_tls());
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        Self {
            address: listener.local_addr().unwrap(),
            listener: RUNTIME.spawn(accept(listener, Arc::new(tls).into(), inner.clone())),
            inner,
        }
    }

    /// Puts itself between a site that has not been started and its server.
    pub fn before(site: &mut Site, seed: u64) -> Self {
        let front = Self::start(site, seed);
        site.link = Link::to(front.address);
        (site.agent).configure(&site.credential.kubeconfig(&site.link.url()));
        front
    }

    /// Waits until the server has answered a request with the header [`HOLD`].
    pub fn await_held(&self) {
        eventually("a reply is held", || *self.inner.held.borrow() > 0);
    }

    pub fn release(&self) {
        self.inner.held.send_replace(0);
    }

    pub fn set(&self, fault: Fault) {
        self.inner.fault.send_replace(fault);
    }

    pub fn set_protobuf(&self, protobuf: Protobuf) {
        *self.inner.protobuf.lock().unwrap() = protobuf;
    }

    /// What has been answered since the last call, in the order of its coming.
    pub fn asked(&self) -> Vec<Asked> {
        let mut asked = take(&mut *self.inner.log.lock().unwrap());
        asked.sort_by_key(|each| each.at);
        asked
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn accept(listener: TcpListener, tls: TlsAcceptor, inner: Arc<Inner>) {
    let mut connections = JoinSet::<Result<(), Failure>>::new();
    while let Ok((socket, _)) = listener.accept().await {
        let (tls, inner) = (tls.clone(), inner.clone());
        connections.spawn(async move {
            socket.set_nodelay(true)?;
            let stream = TokioIo::new(tls.accept(socket).await?);
            // Each has its own, since the server allows only so many streams on one.
            let upstreams = inner
                .tls
                .clone()
                .map(|tls| Multiplexed::new(inner.server, Some(tls)));
            let upstreams = Arc::new(upstreams);
            let service = service_fn(|request| inner.clone().serve(upstreams.clone(), request));
            let builder = http2::Builder::new(TokioExecutor::new());
            Ok(builder.serve_connection(stream, service).await?)
        });
    }
}

impl Inner {
    async fn serve(
        self: Arc<Self>,
        upstreams: Arc<[Multiplexed; 2]>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Failure> {
        let (at, question) = (Instant::now(), question(&request));
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let mut faults = self.fault.subscribe();
        let fault = faults.borrow_and_update().clone();
        match *self.protobuf.lock().unwrap() {
            Protobuf::AsItIs => None,
            Protobuf::Never => head.headers.insert("accept", JSON.parse()?),
            Protobuf::WithUnknownField(_) => head.headers.remove("accept-encoding"),
        };
        let code = match head.uri.path() {
            "/readyz" => fault.readyz,
            path if fault.only.is_some_and(|only| !path.contains(only)) => None,
            path if fault.but.is_some_and(|but| path.contains(but)) => None,
            _ => self.draw(&fault),
        };
        let response = if let Some(code) = code {
            refusal(code, &fault)
        } else {
            let upstream = &upstreams[usize::from(head.headers.contains_key("authorization"))];
            let holds = head.headers.contains_key(HOLD);
            let response = upstream.send(Request::from_parts(head, body)).await?;
            if holds {
                self.held.send_modify(|held| *held += 1);
                self.held.subscribe().wait_for(|held| *held == 0).await?;
            }
            let kind = response.headers().get("content-type");
            let protobuf =
                kind.is_some_and(|kind| kind.as_bytes().starts_with(PROTOBUF.as_bytes()));
            if response.status().is_success() && question.contains("watch=true") {
                response.map(|events| self.clone().interruptible(events, protobuf, faults))
            } else if protobuf {
                let (head, body) = response.into_parts();
                let mut body = Vec::from(body.collect().await?.to_bytes());
                self.alter(&mut body);
                Response::from_parts(head, full(body))
            } else {
                response.map(Body::new)
            }
        };
        let retry_after = response.headers().get("retry-after");
        let retry_after = retry_after.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        self.log.lock().unwrap().push(Asked {
            question,
            at,
            code: response.status().as_u16(),
            retry_after: retry_after.map(Duration::from_secs),
        });
        Ok(response)
    }

    fn alter(&self, protobuf: &mut [u8]) {
        if let Protobuf::WithUnknownField(finalizer) = *self.protobuf.lock().unwrap() {
            make_unknown(protobuf, finalizer);
        }
    }

    fn draw(&self, fault: &Fault) -> Option<u16> {
        let code = self.random.lock().unwrap().choice(&fault.codes);
        code.copied().filter(|&code| code != 200)
    }

    /// Passes on whole events only, so that an error can follow any piece.
    fn interruptible(
        self: Arc<Self>,
        events: Incoming,
        protobuf: bool,
        faults: watch::Receiver<Fault>,
    ) -> Body {
        let start = Some((self, events, faults));
        Body::new(StreamBody::new(unfold(start, move |state| async move {
            let (inner, mut events, mut faults) = state?;
            let mut held = Vec::new();
            while held.is_empty() || !is_whole(&held, protobuf) {
                tokio::select! {
                    frame = events.frame() => match frame? {
                        Ok(frame) => held.extend(frame.into_data().unwrap_or_default()),
                        Err(cause) => return Some((Err(cause), None)),
                    },
                    status = inner.interruption(&mut faults) => {
                        return Some((Ok(Frame::data(error_event(&status, protobuf).into())), None));
                    }
                }
            }
            if protobuf {
                inner.alter(&mut held);
            }
            Some((Ok(Frame::data(held.into())), Some((inner, events, faults))))
        })))
    }

    /// The `Status` that a watch is to end with.
    async fn interruption(&self, faults: &mut watch::Receiver<Fault>) -> Value {
        while faults.changed().await.is_ok() {
            let fault = faults.borrow_and_update().clone();
            if let Some(code) = self.draw(&fault).filter(|_| fault.in_watches) {
                return status(code, &fault);
            }
        }
        future::pending().await
    }
}

fn full(bytes: impl Into<Bytes>) -> Body {
    Body::new(Full::new(bytes.into()).map_err(|never| match never {}))
}

fn question(request: &Request<Incoming>) -> String {
    let token = request.headers().get("authorization");
    let caller = token.map_or(0, |token| crc32fast::hash(token.as_bytes()));
    let parameters = request.uri().query().unwrap_or_default().split('&');
    let parameters = parameters.filter(|each| each.contains("Selector=") || *each == "watch=true");
    let (method, path) = (request.method(), request.uri().path());
    let parameters = Vec::from_iter(parameters).join("&");
    format!("{caller:x} {method} {path}?{parameters}")
}

fn status(code: u16, fault: &Fault) -> Value {
    let mut status = json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {},
        "status": "Failure", "message": "the cloud is unwell", "code": code,
    });
    if matches!(code, 429 | 503) && fault.retry_after > 0 {
        status["details"] = json!({"retryAfterSeconds": fault.retry_after});
    }
    status
}

fn refusal(code: u16, fault: &Fault) -> Response<Body> {
    let (status, mut response) = (status(code, fault), Response::builder().status(code));
    if let Some(seconds) = status["details"]["retryAfterSeconds"].as_u64() {
        response = response.header("retry-after", seconds);
    }
    // These two come from a load balancer.
    let (kind, text) = match code {
        502 | 504 => ("text/html", "<html>no server is available</html>".into()),
        _ => (JSON, status.to_string()),
    };
    response
        .header("content-type", kind)
        .body(full(text))
        .unwrap()
}
