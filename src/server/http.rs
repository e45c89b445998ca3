//! What every listener gives to hyper.
//!
//! hyper's server is compiled anew for each type of socket and of service, so there is one of each.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http1::{Builder, Connection};
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::api::body::Body;

/// Bounds a request's head, and what hyper holds for a client that reads slowly.
pub const NODE_BUFFER: usize = 64 << 10;
/// Less, since a pod can leave a head unfinished on each of its connections.
pub const POD_BUFFER: usize = 32 << 10;
/// Longer than Go's clients keep an idle connection, so that they close it first.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub type Responding = BoxFuture<'static, Result<Response<Body>, Infallible>>;

pub struct Service(pub Box<dyn Fn(Request<Incoming>) -> Responding + Send>);

impl hyper::service::Service<Request<Incoming>> for Service {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding;

    fn call(&self, request: Request<Incoming>) -> Responding {
        self.0(request)
    }
}

pub fn http1<'a>(
    socket: Box<dyn Socket + 'a>,
    buffer: usize,
    service: Service,
) -> Connection<TokioIo<Box<dyn Socket + 'a>>, Service> {
    Builder::new()
        .max_buf_size(buffer)
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(socket), service)
}
