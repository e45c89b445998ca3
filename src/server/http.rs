//! What every listener gives to hyper.
//!
//! hyper's server is compiled anew for each type of socket and of service, so there is one of each.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::{Builder, Connection};
use hyper::server::conn::http2;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;

use crate::api::body::{self, Body};

/// Bounds a request's head, and what hyper holds for a client that reads slowly.
pub const NODE_BUFFER: usize = 64 << 10;
/// Less, since a pod can leave a head unfinished on each of its connections.
pub const POD_BUFFER: usize = 32 << 10;
/// Longer than Go's clients keep an idle connection, so that they close it first.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub const HTTP2: &[u8] = b"h2";
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How much of its requests' bodies a client may send ahead in HTTP/2.
const WINDOW: u32 = 64 << 10;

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

/// Serves HTTP/2. Once `stopped` is ready, the requests under way may finish.
pub async fn serve_http2(
    socket: Box<dyn Socket>,
    service: Service,
    stopped: BoxFuture<'static, ()>,
) -> hyper::Result<()> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        // A pod whose network is torn down closes nothing.
        .keep_alive_interval(IDLE_TIMEOUT)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_header_list_size(POD_BUFFER as u32)
        .max_send_buf_size(POD_BUFFER);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        outcome = &mut connection => outcome,
        () = stopped => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    }
}

pub fn stopped(stopping: &watch::Receiver<bool>) -> BoxFuture<'static, ()> {
    let mut stopping = stopping.clone();
    Box::pin(async move { drop(stopping.wait_for(|&stopping| stopping).await) })
}

/// Whether a watch may end cleanly after this piece. A forwarded one comes in pieces of any size, and if it is
/// not JSON there is no telling.
pub fn ends_an_event(piece: &[u8]) -> bool {
    piece.ends_with(b"\n")
}

/// Ends a watch at a stop. In the middle of an event it breaks off instead.
pub fn until_stopped(watch: Response<Body>, stopping: &watch::Receiver<bool>) -> Response<Body> {
    watch.map(|events| {
        let state = (events, stopped(stopping), true);
        body::unfold(state, |(mut events, mut stopped, is_whole)| async move {
            let frame = tokio::select! {
                biased;
                () = &mut stopped => match is_whole {
                    true => None,
                    false => return Err("the agent stops in the middle of an event".into()),
                },
                frame = events.frame() => frame.transpose()?,
            };
            Ok(frame.map(|frame| {
                let piece = frame.into_data().unwrap_or_default();
                let is_whole = ends_an_event(&piece) || (is_whole && piece.is_empty());
                (piece, (events, stopped, is_whole))
            }))
        })
    })
}

#[cfg(test)]
pub mod tests {
    use futures_util::{StreamExt, stream};
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    /// What has been sent of a watch, and whether it may end cleanly there.
    pub const ENDINGS: [(&str, bool); 2] = [("{}\n", true), ("{}\n{", false)];

    /// A watch that sends this, and then waits.
    pub fn idle_after(sent: &'static str) -> Response<Body> {
        let pieces = stream::iter([Ok(Frame::data(sent.into()))]).chain(stream::pending());
        Response::new(Body::new(StreamBody::new(pieces)))
    }

    #[tokio::test]
    async fn a_stop_ends_a_watch_cleanly_only_between_events() {
        for (sent, is_clean) in ENDINGS {
            let (stop, stopping) = watch::channel(false);
            let mut events = until_stopped(idle_after(sent), &stopping).into_body();
            events.frame().await.unwrap().unwrap();
            stop.send_replace(true);
            assert_eq!(events.collect().await.is_ok(), is_clean, "{sent}");
        }
    }
}
