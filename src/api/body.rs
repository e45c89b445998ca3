//! HTTP bodies: streamed, gunzipped and buffered.

use std::io::Write;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::Response;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue};

use super::{LARGE_OBJECT_BYTES, MAX_OBJECT_BYTES};

pub type BodyError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BodyError>;

/// A response that is held whole.
pub type Reply = Response<Bytes>;

/// All pods together have only one object past this size arriving.
pub const HUGE_OBJECT_BYTES: usize = 256 << 10;
/// A little gzip can hold a lot, so it is let out in pieces of about this size.
const INFLATED_PIECE: usize = 32 << 10;

pub fn full(bytes: Bytes) -> Body {
    Body::new(Full::new(bytes).map_err(|never| match never {}))
}

/// Sends what `next` gives until that is nothing. An error breaks the connection, so that a client
/// cannot take a part for the whole.
pub fn unfold<S, F>(state: S, next: fn(S) -> F) -> Body
where
    S: Send + 'static,
    F: Future<Output = Result<Option<(Bytes, S)>, BodyError>> + Send + 'static,
{
    let frames = futures_util::stream::try_unfold(state, next).map_ok(hyper::body::Frame::data);
    Body::new(http_body_util::StreamBody::new(frames))
}

/// Keeps `guard` until the body is dropped.
pub fn holding<B>(body: B, guard: impl Send + 'static) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BodyError>> + Send + 'static,
{
    let convert = move |cause: B::Error| {
        let _held = &guard;
        cause.into()
    };
    body.map_err(convert).boxed_unsync()
}

/// A response's content, without its gzip.
pub struct Content {
    body: Body,
    gzip: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    unread: Bytes,
}

impl Content {
    /// Also returns the response's head, corrected to describe the content.
    pub fn of(response: Response<Body>) -> (Response<()>, Self) {
        let (mut head, body) = response.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        let encoding = head.headers.get(CONTENT_ENCODING);
        let gzipped = encoding.is_some_and(|encoding| encoding == "gzip");
        if gzipped {
            head.headers.remove(CONTENT_ENCODING);
        }
        let content = Self {
            body,
            gzip: gzipped.then(|| Box::new(MultiGzDecoder::new(Vec::new()))),
            unread: Bytes::new(),
        };
        (Response::from_parts(head, ()), content)
    }

    /// A piece may be empty, and then only shows that more is arriving. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Bytes>, BodyError> {
        if self.unread.is_empty() {
            let Some(frame) = self.body.frame().await.transpose()? else {
                let rest = self.gzip.take().map(|gzip| gzip.finish());
                return Ok(rest.transpose()?.map(Bytes::from));
            };
            self.unread = frame.into_data().unwrap_or_default();
        }
        let Some(gzip) = &mut self.gzip else {
            return Ok(Some(std::mem::take(&mut self.unread)));
        };
        while !self.unread.is_empty() && gzip.get_ref().len() < INFLATED_PIECE {
            match gzip.write(&self.unread)? {
                0 => return Err("data after the end of a gzip stream".into()),
                taken => self.unread.advance(taken),
            }
        }
        if self.unread.is_empty() {
            // A watch's event must not wait in the decoder for the next one.
            gzip.flush()?;
        }
        Ok(Some(std::mem::take(gzip.get_mut()).into()))
    }
}

/// Reads a response that holds one object.
pub async fn buffer(response: Response<Body>) -> Result<Reply, BodyError> {
    buffer_in_turn(response, async {}, async {}).await
}

/// Like [`buffer`], but awaits `turn` once the object is large, and `huge_turn` once it is huge. Their
/// results are held to the end.
pub async fn buffer_in_turn<T, H>(
    response: Response<Body>,
    turn: impl Future<Output = T>,
    huge_turn: impl Future<Output = H>,
) -> Result<Reply, BodyError> {
    // The server compresses only what is large, and inflating takes memory of its own.
    let packed = response.headers().contains_key(CONTENT_ENCODING);
    let (mut turn, mut _held) = (Some(turn), None);
    let (mut huge_turn, mut _held_huge) = (Some(huge_turn), None);
    if let Some(turn) = turn.take_if(|_| packed) {
        _held = Some(turn.await);
    }
    let (mut head, mut content) = Content::of(response);
    // A reply may be kept, and each of these is a slice that would keep a connection's whole buffer.
    for value in head.headers_mut().values_mut() {
        *value = HeaderValue::from_bytes(value.as_bytes())?;
    }
    let mut whole = Vec::new();
    while let Some(piece) = content.next().await? {
        if let Some(turn) = turn.take_if(|_| whole.len() + piece.len() >= LARGE_OBJECT_BYTES) {
            _held = Some(turn.await);
        }
        if let Some(turn) = huge_turn.take_if(|_| whole.len() >= HUGE_OBJECT_BYTES) {
            _held_huge = Some(turn.await);
        }
        whole.extend_from_slice(&piece);
        if whole.len() > MAX_OBJECT_BYTES {
            return Err(format!("the reply is over {} MiB", MAX_OBJECT_BYTES >> 20).into());
        }
    }
    Ok(head.map(|()| whole.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reply_keeps_no_part_of_the_buffer_that_it_came_in() {
        let received = Bytes::from(vec![b'a'; 16 << 10]);
        let value = HeaderValue::from_maybe_shared(received.slice(..8)).unwrap();
        let response = Response::builder().header("audit-id", value);
        let reply = buffer(response.body(full(received.slice(8..16))).unwrap())
            .await
            .unwrap();
        assert_eq!(reply.headers()["audit-id"], "aaaaaaaa");
        assert!(received.is_unique());
    }

    fn gzipped(content: &[u8], cut: usize) -> Response<Body> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(content).unwrap();
        let mut packed = encoder.finish().unwrap();
        packed.truncate(packed.len() - cut);
        Response::builder()
            .header(CONTENT_ENCODING, "gzip")
            .body(full(packed.into()))
            .unwrap()
    }

    #[tokio::test]
    async fn gzip_comes_out_whole_and_in_small_pieces() {
        let (head, mut content) = Content::of(gzipped(&vec![7; 3 << 20], 0));
        assert!(head.headers().is_empty());
        let mut total = 0;
        while let Some(piece) = content.next().await.unwrap() {
            assert!(piece.len() <= 4 * INFLATED_PIECE && piece.iter().all(|&byte| byte == 7));
            total += piece.len();
        }
        assert_eq!(total, 3 << 20);
    }

    #[tokio::test]
    async fn each_member_of_a_gzipped_watch_comes_out_before_the_next_arrives() {
        let events = ["first\n", "second\n", "third\n"];
        let mut frames = Vec::new();
        for event in events {
            frames.extend(gzipped(event.as_bytes(), 0).frame().await);
        }
        let members = http_body_util::StreamBody::new(futures_util::stream::iter(frames));
        let (_, mut content) = Content::of(gzipped(b"", 0).map(|_| Body::new(members)));
        for event in events {
            assert_eq!(content.next().await.unwrap().unwrap(), event);
        }
    }

    #[tokio::test]
    async fn truncated_gzip_is_an_error() {
        for cut in [1, 8, 20] {
            assert!(buffer(gzipped(&[7; 10_000], cut)).await.is_err());
        }
    }
}
