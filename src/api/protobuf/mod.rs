//! Turns Services, EndpointSlices, Nodes, CSINodes, Events and `Status` from protobuf into the very JSON that
//! the server would have written. Nothing is dropped or guessed: what no schema explains is a [`TranscodeError`].

mod json;
mod message;
mod schema;
mod stream;
mod text;
pub mod wire;
mod written;

use futures_util::stream::try_unfold;
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

pub use stream::{Expected, Transcoder};

use super::JSON;
use super::body::{Body, BodyError, Content, Reply};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
pub const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf,application/json";

/// A reason to ask for JSON instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TranscodeError {
    #[error("this version does not know field {1} of {0:?}")]
    Unknown(&'static str, u64),
    #[error("{0:?} is not as this version expects")]
    Unexpected(&'static str),
}

/// The response to a list or watch, as JSON. Its body may fail with a [`TranscodeError`], and has an empty
/// piece for each that completes no object.
pub fn as_json(response: Response<Body>) -> Response<Body> {
    let media_type = response.headers().get(CONTENT_TYPE);
    let media_type = media_type.and_then(|value| value.to_str().ok());
    let expected = match media_type.and_then(|value| value.strip_prefix(PROTOBUF)) {
        None => return response,
        Some(_) if response.status() != StatusCode::OK => Expected::Object,
        Some(parameters) if parameters.ends_with("stream=watch") => Expected::Events,
        Some(_) => Expected::List,
    };
    let (mut head, content) = Content::of(response);
    let json = HeaderValue::from_static(JSON);
    head.headers_mut().insert(CONTENT_TYPE, json);
    let pieces = try_unfold(Some((content, Transcoder::new(expected))), async |state| {
        let Some((mut content, mut transcoder)) = state else {
            return Ok::<_, BodyError>(None);
        };
        let mut json = transcoder.pull()?;
        if json.is_empty() {
            let Some(piece) = content.next().await? else {
                return Ok(Some((Frame::data(transcoder.finish()?.into()), None)));
            };
            transcoder.push(&piece);
            json = transcoder.pull()?;
        }
        Ok(Some((
            Frame::data(json.into()),
            Some((content, transcoder)),
        )))
    });
    head.map(|()| Body::new(StreamBody::new(pieces)))
}

/// Like [`as_json`], for a buffered reply with one object. After a [`TranscodeError`] the reply is unchanged.
pub fn make_json(reply: &mut Reply) -> Result<(), TranscodeError> {
    if reply.body().starts_with(wire::MAGIC) {
        let mut transcoder = Transcoder::new(Expected::Object);
        transcoder.push(reply.body());
        *reply.body_mut() = transcoder.finish()?.into();
        let json = HeaderValue::from_static(JSON);
        reply.headers_mut().insert(CONTENT_TYPE, json);
    }
    Ok(())
}

/// The object in a request's body, which is JSON or protobuf. A Pod in protobuf comes without its spec.
pub fn written_object(body: &[u8]) -> Option<serde_json::Value> {
    let transcoded = [&schema::KINDS[..], &written::KINDS]
        .into_iter()
        .find_map(|kinds| {
            let mut json = Vec::new();
            json::write_object_among(kinds, &mut json, body)
                .ok()
                .map(|()| json)
        });
    serde_json::from_slice(transcoded.as_deref().unwrap_or(body))
        .ok()
        .filter(serde_json::Value::is_object)
}

#[cfg(test)]
mod tests;
