//! A pod's socket, which counts the buffers that TLS and HTTP grow behind it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::limiter::Quota;
use super::{Account, Permit};

/// How much of HTTP/2 is read in one turn. A few bytes of it can make a whole request.
const STEP_BYTES: usize = 2 << 10;
/// Bytes that are read between two requests are buffered three times at worst. An idle connection's weight
/// covers the start of this range, and no buffer grows past its end.
const BUFFERED_BYTES: std::ops::Range<usize> = 4 << 10..48 << 10;
/// What waits in TLS and HTTP while the socket is full.
const BLOCKED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct ReadBuffers {
    in_step: usize,
    since_request: usize,
    most: usize,
}

impl ReadBuffers {
    pub fn begin_step(&mut self) {
        self.in_step = 0;
    }

    pub fn begin_request(&mut self) {
        self.since_request = 0;
    }

    /// Returns by how much the buffers may have grown.
    fn count(&mut self, bytes: usize) -> usize {
        self.in_step = self.in_step.saturating_add(bytes);
        self.since_request = (self.since_request + bytes).min(BUFFERED_BYTES.end);
        let growth = (self.since_request).saturating_sub(self.most.max(BUFFERED_BYTES.start));
        self.most = self.most.max(self.since_request);
        3 * growth
    }
}

pub struct Metered {
    stream: TcpStream,
    account: Arc<Account>,
    blocked: Option<Permit>,
    /// Whether it speaks HTTP/2. If so, it must be read in [`Account::in_turns`].
    pub multiplexed: bool,
}

impl Metered {
    pub fn new(stream: TcpStream, account: Arc<Account>) -> Self {
        Self {
            stream,
            account,
            blocked: None,
            multiplexed: false,
        }
    }

    fn no_room(&self) -> io::Error {
        self.account.evict();
        io::ErrorKind::OutOfMemory.into()
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // The client is not reading its replies, so more requests would only add to them.
        if self.multiplexed && self.blocked.is_some() {
            return Poll::Pending;
        }
        if self.multiplexed && self.account.buffers.lock().in_step >= STEP_BYTES {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        let growth = (self.account.buffers.lock()).count(buf.filled().len() - before);
        Poll::Ready(match growth == 0 || self.account.grow(growth) {
            true => Ok(()),
            false => Err(self.no_room()),
        })
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        if written.is_ready() {
            self.blocked.take().inspect(|_| cx.waker().wake_by_ref());
        } else if self.blocked.is_none() {
            let permit = self.account.hold(Quota::Open, BLOCKED_BYTES);
            self.blocked = Some(permit.ok_or_else(|| self.no_room())?);
        }
        written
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
