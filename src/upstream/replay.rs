//! A request's body, kept as it is sent, so that it can be sent again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;

use super::Payload;
use crate::api::body::{self, Body, BodyError};

/// How much of a streamed body is kept. For a request that it leaves unprocessed, a server grants only the
/// first window, which is 256 KiB in kube-apiserver.
pub const KEPT_BODY_BYTES: usize = 384 << 10;

pub enum Replay {
    Whole(Bytes),
    Stream(Arc<Mutex<Recording>>),
}

pub struct Recording {
    rest: Body,
    /// All that has been taken from `rest`. `None` once that is too much, has failed, or is not needed.
    taken: Option<BytesMut>,
    /// Only the latest attempt may read on.
    attempts: usize,
}

struct Attempt {
    recording: Arc<Mutex<Recording>>,
    number: usize,
    /// What earlier attempts have taken.
    start: Bytes,
}

impl Replay {
    pub fn of(payload: Payload) -> Self {
        match payload {
            Payload::Whole(bytes) => Self::Whole(bytes),
            Payload::Stream(rest) => Self::Stream(Arc::new(Mutex::new(Recording {
                rest,
                taken: Some(BytesMut::new()),
                attempts: 0,
            }))),
        }
    }

    /// The body from its start, unless that is lost.
    pub fn body(&self) -> Option<Body> {
        let recording = match self {
            Self::Whole(bytes) => return Some(body::full(bytes.clone())),
            Self::Stream(recording) => recording,
        };
        let mut state = recording.lock();
        state.attempts += 1;
        Some(Body::new(Attempt {
            start: Bytes::copy_from_slice(state.taken.as_ref()?),
            number: state.attempts,
            recording: recording.clone(),
        }))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        if let Self::Stream(recording) = self {
            recording.lock().taken = None;
        }
    }
}

impl hyper::body::Body for Attempt {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        let mut state = self.recording.lock();
        if state.attempts != self.number {
            return Poll::Ready(Some(Err("the request has been sent elsewhere".into())));
        }
        let frame = ready!(Pin::new(&mut state.rest).poll_frame(cx));
        if let Some(frame) = &frame {
            let data = frame.as_ref().ok().and_then(Frame::data_ref);
            match (&mut state.taken, data) {
                (Some(taken), Some(data)) if taken.len() < KEPT_BODY_BYTES => {
                    taken.extend_from_slice(data)
                }
                _ => state.taken = None,
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let state = self.recording.lock();
        self.start.is_empty() && state.attempts == self.number && state.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.recording.lock().rest.size_hint().exact();
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest + self.start.len() as u64)
        })
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    fn streamed(pieces: Vec<Result<Vec<u8>, BodyError>>) -> Replay {
        let frames = pieces.into_iter();
        let frames = frames.map(|piece| piece.map(|piece| Frame::data(Bytes::from(piece))));
        let body = Body::new(StreamBody::new(futures_util::stream::iter(frames)));
        Replay::of(Payload::Stream(body))
    }

    #[tokio::test]
    async fn a_later_attempt_has_the_whole_body_and_an_earlier_one_fails() {
        let replay = streamed(vec![Ok(vec![1]), Ok(vec![2]), Ok(vec![3])]);
        let mut first = replay.body().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = replay.body().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(second.collect().await.unwrap().to_bytes(), [1, 2, 3][..]);
    }

    #[tokio::test]
    async fn a_body_that_was_too_long_or_broke_off_is_not_sent_again() {
        for end in [Ok(vec![1]), Err("broken".into())] {
            let start = vec![0; if end.is_ok() { KEPT_BODY_BYTES } else { 1 }];
            let replay = streamed(vec![Ok(start), end]);
            drop(replay.body().unwrap().collect().await);
            assert!(replay.body().is_none());
        }
    }
}
