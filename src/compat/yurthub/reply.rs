//! The admin routes' replies, which like yurthub's are plain text and no `Status`.

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use crate::api::body::{self, Body};

pub struct Refusal(StatusCode, String);

impl Refusal {
    pub fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self(code, message.into())
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// For a reply whose words are fixed: the cause goes to the log.
    pub fn logged(message: &str, cause: &str) -> Self {
        tracing::warn!("{message}: {}", cause.escape_debug());
        Self::failed(message)
    }

    pub fn response(self) -> Response<Body> {
        text(self.0, self.1)
    }
}

pub fn text(code: StatusCode, content: impl Into<Bytes>) -> Response<Body> {
    let mut response = typed("text/plain; charset=utf-8", body::full(content.into()));
    *response.status_mut() = code;
    response
}

pub fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
