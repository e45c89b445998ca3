//! Takes the receiving side's flow control over from h2, which has one window size for all streams.
//!
//! h2 is given windows that it never fills. On the wire its grants are replaced by ours.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::ConnectionFlow;
use super::windows::INITIAL_STREAM_WINDOW;

// From RFC 9113.
const PREFACE_BYTES: usize = 24;
const HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct FrameHeader {
    length: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

impl FrameHeader {
    fn parse(bytes: &[u8; HEADER_BYTES]) -> Self {
        let mut bytes = &bytes[..];
        Self {
            length: bytes.get_uint(3) as usize,
            kind: bytes.get_u8(),
            flags: bytes.get_u8(),
            stream: bytes.get_u32() & (u32::MAX >> 1),
        }
    }
}

/// Finds the frames in what the server sends, and keeps only their headers.
#[derive(Default)]
struct Inbound {
    header: [u8; HEADER_BYTES],
    /// How much of the present frame has come.
    seen: usize,
}

impl Inbound {
    /// Consumes `input` up to the end of the next frame.
    fn next_frame(&mut self, input: &mut &[u8]) -> Option<FrameHeader> {
        while let Some(place) = self.header.get_mut(self.seen) {
            *place = *input.split_off_first()?;
            self.seen += 1;
        }
        let header = FrameHeader::parse(&self.header);
        let missing = HEADER_BYTES + header.length - self.seen;
        let taken = missing.min(input.len());
        input.advance(taken);
        self.seen = if taken == missing {
            0
        } else {
            self.seen + taken
        };
        (taken == missing).then_some(header)
    }
}

/// Edits what h2 sends.
#[derive(Default)]
struct Outbound {
    written: BytesMut,
    edited: BytesMut,
    preface_passed: bool,
    /// No credit may be granted to a stream that the server has not heard of.
    last_stream: u32,
}

impl Outbound {
    fn edit(&mut self) {
        if !self.preface_passed {
            if self.written.len() < PREFACE_BYTES {
                return;
            }
            self.edited.put(self.written.split_to(PREFACE_BYTES));
            self.preface_passed = true;
        }
        while let Some(header) = self.written.first_chunk().map(FrameHeader::parse)
            && self.written.len() >= HEADER_BYTES + header.length
        {
            let mut frame = self.written.split_to(HEADER_BYTES + header.length);
            match header.kind {
                WINDOW_UPDATE => continue,
                HEADERS => self.last_stream = self.last_stream.max(header.stream),
                SETTINGS => set_initial_window(&mut frame[HEADER_BYTES..]),
                _ => {}
            }
            self.edited.put(frame);
        }
    }

    /// Stream 0 is the connection.
    fn grant(&mut self, stream: u32, bytes: usize) {
        self.edited.put_uint(4, 3);
        self.edited.put_slice(&[WINDOW_UPDATE, 0]);
        self.edited.put_u32(stream);
        self.edited.put_u32(bytes as u32);
    }
}

fn set_initial_window(settings: &mut [u8]) {
    for setting in settings.as_chunks_mut::<6>().0 {
        if setting.starts_with(&INITIAL_WINDOW_SIZE) {
            setting[2..].copy_from_slice(&(INITIAL_STREAM_WINDOW as u32).to_be_bytes());
        }
    }
}

/// Goes between h2 and the TLS stream.
pub struct FlowControlled<T> {
    io: T,
    flow: ConnectionFlow,
    inbound: Inbound,
    outbound: Outbound,
}

impl<T> FlowControlled<T> {
    pub fn new(io: T, flow: ConnectionFlow) -> Self {
        Self {
            io,
            flow,
            inbound: Inbound::default(),
            outbound: Outbound::default(),
        }
    }
}

impl<T> Drop for FlowControlled<T> {
    fn drop(&mut self) {
        self.flow.close();
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for FlowControlled<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        let mut arrived = &buf.filled()[before..];
        while let Some(frame) = self.inbound.next_frame(&mut arrived) {
            if frame.kind == DATA {
                let is_last = frame.flags & END_STREAM != 0;
                self.flow.arrived(frame.stream, frame.length, is_last);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> FlowControlled<T> {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let edited = &mut self.outbound.edited;
        while !edited.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, edited))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => edited.advance(sent),
            }
        }
        // An idle connection holds no buffer.
        *edited = BytesMut::new();
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for FlowControlled<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        self.outbound.written.put_slice(buf);
        Poll::Ready(Ok(buf.len()))
    }

    /// h2 flushes after whole frames only, and whenever it has run.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let outbound = &mut this.outbound;
        outbound.edit();
        if outbound.written.is_empty() {
            outbound.written = BytesMut::new();
        }
        for (stream, bytes) in this.flow.take_grants(outbound.last_stream, cx.waker()) {
            outbound.grant(stream, bytes);
        }
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [
            &[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, stream],
            payload,
        ]
        .concat()
    }

    #[test]
    fn frames_are_found_in_any_pieces() {
        let frames = [(DATA, 1, 20), (SETTINGS, 0, 0), (DATA, 3, 0), (DATA, 1, 9)];
        let wire = frames.map(|(kind, stream, length)| frame(kind, stream, &vec![0; length]));
        for size in 1..40 {
            let (mut inbound, mut found) = (Inbound::default(), Vec::new());
            for mut piece in wire.concat().chunks(size) {
                while let Some(header) = inbound.next_frame(&mut piece) {
                    found.push((header.kind, header.stream as u8, header.length));
                }
            }
            assert_eq!(found, frames);
        }
    }

    #[test]
    fn only_grants_and_the_initial_window_are_changed() {
        let settings = |window: [u8; 4]| [&[0, 2, 0, 0, 0, 4, 0, 4], &window[..]].concat();
        let (preface, request) = (vec![b'P'; PREFACE_BYTES], frame(HEADERS, 5, b"get"));
        let (huge, update) = (settings([1; 4]), frame(WINDOW_UPDATE, 0, &[1; 4]));
        let written = [&preface[..], &frame(SETTINGS, 0, &huge), &update, &request].concat();
        let ours = frame(SETTINGS, 0, &settings([0, 0, 0x40, 0]));
        let grant = frame(WINDOW_UPDATE, 5, &[0, 0, 1, 2]);
        for size in 1..40 {
            let mut outbound = Outbound::default();
            for piece in written.chunks(size) {
                outbound.written.put_slice(piece);
                outbound.edit();
            }
            outbound.grant(outbound.last_stream, 258);
            let expected = [&preface[..], &ours, &request, &grant].concat();
            assert_eq!(outbound.edited, expected);
        }
    }
}
