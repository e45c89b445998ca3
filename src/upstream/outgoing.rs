//! A request on its way to the API server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::CONTENT_LENGTH;
use hyper::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, HeaderValue, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    USER_AGENT,
};
use hyper::http::request::Parts;
use hyper::{Method, Request};
use parking_lot::Mutex;

use super::ANSWER_TIMEOUT;
use super::flow::Wide;
use crate::api::JSON;
use crate::api::body::Body;
use crate::api::body::BodyError;
use crate::api::media_type::{MediaType, accept_header};
use crate::api::protobuf::PROTOBUF;

const SMALL_BODY_BYTES: u64 = 16 << 10;

const AGENT: &str = concat!("holdfast/", env!("CARGO_PKG_VERSION"));
/// The server ends every request but a watch after 60 s.
const WRITE_TIMEOUT: Duration = Duration::from_secs(70);
/// A POST to these groups is a review, which changes nothing.
const REVIEWS: [&str; 2] = [
    "/apis/authentication.k8s.io/",
    "/apis/authorization.k8s.io/",
];

/// A request's body.
pub enum Payload {
    Whole(Bytes),
    Stream(Body),
}

pub struct Outgoing {
    pub head: Parts,
    pub payload: Payload,
    /// Kept apart from other traffic, so that nothing queues before it.
    pub heartbeat: bool,
}

impl Outgoing {
    pub fn new(head: Parts, payload: Payload) -> Self {
        Self {
            head,
            payload,
            heartbeat: false,
        }
    }

    /// A read of the agent's own.
    pub fn get(path_and_query: &str, accept: &str) -> Self {
        let mut head = Request::new(()).into_parts().0;
        // Both come from parts that were parsed or escaped. The defaults get a refusal.
        head.uri = path_and_query.parse().unwrap_or_default();
        let headers = &mut head.headers;
        headers.extend(HeaderValue::from_str(accept).map(|accept| (ACCEPT, accept)));
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        headers.insert(USER_AGENT, HeaderValue::from_static(AGENT));
        Self::new(head, Payload::Whole(Bytes::new()))
    }

    /// A write of the agent's own.
    pub fn post(path: &str, json: Bytes) -> Self {
        Self::write(Method::POST, path, JSON, json)
    }

    pub fn put(path: &str, json: Bytes) -> Self {
        Self::write(Method::PUT, path, JSON, json)
    }

    /// `kind` is the patch's media type.
    pub fn patch(path: &str, kind: &'static str, json: Bytes) -> Self {
        Self::write(Method::PATCH, path, kind, json)
    }

    fn write(method: Method, path: &str, content_type: &'static str, json: Bytes) -> Self {
        let mut head = Self::get(path, JSON).head;
        head.method = method;
        (head.headers).insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Self::new(head, Payload::Whole(json))
    }

    /// See [`Wide`].
    pub fn widen(&mut self) {
        self.head.extensions.insert(Wide);
    }

    /// Reads a body of up to [`SMALL_BODY_BYTES`], which is still sent. A larger one is left alone.
    pub async fn small_body(&mut self) -> Result<Option<Bytes>, BodyError> {
        self.body_up_to(SMALL_BODY_BYTES).await
    }

    pub async fn body_up_to(&mut self, most: u64) -> Result<Option<Bytes>, BodyError> {
        let length = self.head.headers.get(CONTENT_LENGTH);
        let length: Option<u64> = length.and_then(|it| it.to_str().ok()?.parse().ok());
        let is_small = length.is_some_and(|bytes| bytes <= most);
        let (true, Payload::Stream(body)) = (is_small, &mut self.payload) else {
            return Ok(None);
        };
        let body = body.collect().await?.to_bytes();
        self.payload = Payload::Whole(body.clone());
        Ok(Some(body))
    }

    /// Whether it may change something.
    pub(super) fn writes(&self) -> bool {
        let path = self.head.uri.path();
        !self.head.method.is_safe() && !REVIEWS.iter().any(|group| path.starts_with(group))
    }

    /// How long its reply may take to begin, if that holds one object.
    pub(super) fn time_limit(&self) -> Duration {
        match self.writes() {
            true => WRITE_TIMEOUT,
            false => ANSWER_TIMEOUT,
        }
    }

    /// Returns a copy of the first `most` bytes of the body, which fills as the body is sent.
    pub fn copy_body(&mut self, most: usize) -> Arc<Mutex<Vec<u8>>> {
        let heard = Arc::new(Mutex::new(Vec::new()));
        let copy = heard.clone();
        let hear = move |data: &[u8]| {
            let mut copy = copy.lock();
            let room = most - copy.len();
            copy.extend(&data[..data.len().min(room)]);
        };
        match &mut self.payload {
            Payload::Whole(body) => hear(body),
            Payload::Stream(body) => {
                let copying = std::mem::take(body).inspect_frame(move |frame| {
                    frame.data_ref().inspect(|data| hear(data));
                });
                *body = Body::new(copying);
            }
        }
        heard
    }

    /// Whether its first choice is the whole object as protobuf.
    pub fn prefers_protobuf(&self) -> bool {
        let accept = self.head.headers.get(ACCEPT);
        let accept = accept.and_then(|accept| accept.to_str().ok());
        accept.and_then(|accept| accept.split(',').next()) == Some(PROTOBUF)
    }

    /// Asks for JSON, and drops conditional headers so that the reply has a body.
    pub fn ask_for_json(&mut self, media_types: &[MediaType]) {
        let headers = &mut self.head.headers;
        // `extend` appends, and the server reads only the first.
        headers.remove(ACCEPT);
        let accept = HeaderValue::from_str(&accept_header(media_types));
        headers.extend(accept.map(|accept| (ACCEPT, accept)));
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        headers.remove(IF_NONE_MATCH);
        headers.remove(IF_MODIFIED_SINCE);
    }
}
