//! What the server's refusals mean for what is stored.

use std::time::Duration;

use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};

use crate::api::body::{BodyError, Reply};
use crate::api::list::ListError;
use crate::api::protobuf::TranscodeError;
use crate::api::status;
use crate::auth::{Caller, Identity};
use crate::store::StoreError;
use crate::upstream::UpstreamError;

/// Why a request got no usable answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The reply is boxed because this type is in most of a reflector's results.
    #[error("the API server answered {}", status::message(.0))]
    Refused(Box<Reply>),
    #[error("{0}")]
    Link(String),
    #[error("{0}")]
    Garbled(String),
    /// The answer came as protobuf. Asked again, it comes as JSON.
    #[error("the API server's protobuf could not be read")]
    Protobuf,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Failure {
    pub fn reply(&self) -> Option<&Reply> {
        match self {
            Self::Refused(reply) => Some(reply),
            _ => None,
        }
    }

    pub fn is_version_too_large(&self) -> bool {
        self.reply().is_some_and(status::is_version_too_large)
    }

    pub fn code(&self) -> Option<StatusCode> {
        self.reply().map(Reply::status)
    }
}

impl From<UpstreamError> for Failure {
    fn from(cause: UpstreamError) -> Self {
        Self::Link(cause.to_string())
    }
}

impl From<BodyError> for Failure {
    fn from(cause: BodyError) -> Self {
        match cause.is::<TranscodeError>() {
            true => Self::Protobuf,
            false => UpstreamError::Broken(cause).into(),
        }
    }
}

impl From<ListError> for Failure {
    fn from(cause: ListError) -> Self {
        Self::Garbled(cause.to_string())
    }
}

impl From<serde_json::Error> for Failure {
    fn from(cause: serde_json::Error) -> Self {
        ListError::from(cause).into()
    }
}

/// Whether a code leaves a stored answer standing. `needed` says that a boot depends on that answer.
pub fn is_no_answer(code: StatusCode, caller: &Caller, needed: bool) -> bool {
    match code {
        StatusCode::UNAUTHORIZED => caller.supplied_by_agent,
        StatusCode::FORBIDDEN => needed,
        code => status::is_no_answer(code),
    }
}

/// Whether a refusal is an answer like any other, even to a request that never had one. The node's
/// 403s are not: it gets them for a moment after each new pod.
pub fn is_kept_refusal(code: StatusCode, identity: &Identity) -> bool {
    code == StatusCode::NOT_FOUND || (code == StatusCode::FORBIDDEN && *identity != Identity::Node)
}

/// How long an overloaded server asks to be left alone. Inside a watch it has no header to say so.
pub fn wait_in_status(reply: &Reply) -> Option<Duration> {
    let status: serde_json::Value = serde_json::from_slice(reply.body()).ok()?;
    let seconds = status["details"]["retryAfterSeconds"].as_u64()?;
    matches!(reply.status().as_u16(), 429 | 503).then(|| Duration::from_secs(seconds))
}

/// A 403 or 404 that is repeated offline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    pub code: u16,
    content_type: String,
    body: String,
}

impl Refusal {
    const MAX_BYTES: usize = 4096;

    pub fn of(reply: &Reply) -> Self {
        let body = &reply.body()[..reply.body().len().min(Self::MAX_BYTES)];
        Self {
            code: reply.status().as_u16(),
            content_type: content_type(reply),
            body: String::from_utf8_lossy(body).into(),
        }
    }

    pub fn reply(&self) -> Reply {
        typed_reply(self.code, &self.content_type, self.body.clone().into())
    }
}

pub fn content_type(reply: &Reply) -> String {
    let value = reply.headers().get(CONTENT_TYPE).map(|it| it.to_str());
    value.and_then(Result::ok).unwrap_or_default().into()
}

pub fn typed_reply(code: u16, content_type: &str, body: bytes::Bytes) -> Reply {
    let code = StatusCode::from_u16(code).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let mut reply = status::json_reply(code, body);
    if let Ok(value) = content_type.parse()
        && !content_type.is_empty()
    {
        reply.headers_mut().insert(CONTENT_TYPE, value);
    }
    reply
}
