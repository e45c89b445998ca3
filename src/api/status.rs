//! `Status` objects: ours, and what the server's mean.

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::body::{BodyError, Reply};
use super::object::mentions;
use super::{JSON, Version};

pub fn json_reply(code: StatusCode, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(body.into());
    *reply.status_mut() = code;
    let json = HeaderValue::from_static(JSON);
    reply.headers_mut().insert(CONTENT_TYPE, json);
    reply
}

fn failure(code: StatusCode, reason: &str, message: &str, details: Option<Value>) -> Reply {
    let mut status = json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "message": message, "reason": reason, "code": code.as_u16(),
    });
    if let Some(details) = details {
        status["details"] = details;
    }
    json_reply(code, status.to_string())
}

/// A failure that the agent itself decides on, and that says so.
fn own_failure(code: StatusCode, reason: &str, message: &str) -> Reply {
    failure(code, reason, &format!("holdfast: {message}"), None)
}

/// It has no `Retry-After`, which would make client-go repeat the call ten times before it reports.
pub fn unavailable(message: &str) -> Reply {
    let code = StatusCode::SERVICE_UNAVAILABLE;
    own_failure(code, "ServiceUnavailable", message)
}

pub fn unauthorized(message: &str) -> Reply {
    own_failure(StatusCode::UNAUTHORIZED, "Unauthorized", message)
}

pub fn forbidden(message: &str) -> Reply {
    own_failure(StatusCode::FORBIDDEN, "Forbidden", message)
}

pub fn unreadable_body(cause: &BodyError) -> Reply {
    bad_request(&format!("cannot read the request's body: {cause}"))
}

pub fn bad_request(message: &str) -> Reply {
    own_failure(StatusCode::BAD_REQUEST, "BadRequest", message)
}

pub fn too_large(message: &str) -> Reply {
    let code = StatusCode::PAYLOAD_TOO_LARGE;
    own_failure(code, "RequestEntityTooLarge", message)
}

/// client-go waits, and repeats the call by itself.
pub fn too_many(message: &str) -> Reply {
    retry_later(StatusCode::TOO_MANY_REQUESTS, message, 1)
}

/// `code` is 429 or 503.
pub fn retry_later(code: StatusCode, message: &str, seconds: u64) -> Reply {
    let reason = match code.is_server_error() {
        true => "ServiceUnavailable",
        false => "TooManyRequests",
    };
    let details = json!({"retryAfterSeconds": seconds});
    let mut reply = failure(code, reason, &format!("holdfast: {message}"), Some(details));
    reply.headers_mut().insert(RETRY_AFTER, seconds.into());
    reply
}

/// A failure that names an object, in the server's words.
fn about_object(code: StatusCode, reason: &str, plural: &str, name: &str, what: &str) -> Reply {
    let message = format!("{plural} {name:?} {what}");
    let details = json!({"name": name, "kind": plural});
    failure(code, reason, &message, Some(details))
}

pub fn not_found(plural: &str, name: &str) -> Reply {
    about_object(StatusCode::NOT_FOUND, "NotFound", plural, name, "not found")
}

pub fn no_such_resource(message: &str) -> Reply {
    own_failure(StatusCode::NOT_FOUND, "NotFound", message)
}

pub fn already_exists(plural: &str, name: &str) -> Reply {
    let code = StatusCode::CONFLICT;
    about_object(code, "AlreadyExists", plural, name, "already exists")
}

pub fn conflict(plural: &str, name: &str) -> Reply {
    let what = "has been modified; please apply your changes to the latest version and try again";
    about_object(StatusCode::CONFLICT, "Conflict", plural, name, what)
}

pub fn expired(message: &str) -> Reply {
    failure(StatusCode::GONE, "Expired", message, None)
}

pub fn version_too_old(asked: Version, oldest: Version) -> Reply {
    expired(&format!("too old resource version: {asked} ({oldest})"))
}

const VERSION_TOO_LARGE: &str = "ResourceVersionTooLarge";

/// The cause is what makes client-go ask again without a version.
pub fn version_too_large(asked: Version, current: Version) -> Reply {
    let message = format!("Timeout: Too large resource version: {asked}, current: {current}");
    let details =
        json!({"causes": [{"reason": VERSION_TOO_LARGE, "message": "Too large resource version"}]});
    let code = StatusCode::GATEWAY_TIMEOUT;
    failure(code, "Timeout", &message, Some(details))
}

pub fn is_version_too_large(reply: &Reply) -> bool {
    reply.status() == StatusCode::GATEWAY_TIMEOUT && mentions(reply.body(), VERSION_TOO_LARGE)
}

/// Whether a code reports the server's own trouble, and says nothing about what was requested.
pub fn is_no_answer(code: StatusCode) -> bool {
    code.is_server_error() || code == StatusCode::TOO_MANY_REQUESTS
}

pub fn retry_after(headers: &HeaderMap) -> Option<std::time::Duration> {
    let seconds = headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(std::time::Duration::from_secs(seconds))
}

/// The text of a `Status`, for the log.
pub fn message(reply: &Reply) -> String {
    let status: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    let text = status["message"].as_str().unwrap_or_default();
    format!("{} {text:?}", reply.status().as_u16())
}
