//! What a client sees: the replica's lists and watches, on the wire.

mod list;
mod watch;

use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue, WARNING};

pub use list::list;
pub use watch::watch;

use crate::api::JSON;
use crate::api::body::{Body, BodyError};
use crate::replica::Content;

/// Sends what `next` gives until that is nothing. An error breaks the connection, so that a client
/// cannot take a part for the whole.
fn stream<S, F>(content: &Content, state: S, next: fn(S) -> F) -> Response<Body>
where
    S: Send + 'static,
    F: Future<Output = Result<Option<(bytes::Bytes, S)>, BodyError>> + Send + 'static,
{
    use futures_util::TryStreamExt;
    let frames = futures_util::stream::try_unfold(state, next).map_ok(hyper::body::Frame::data);
    let mut response = Response::new(Body::new(http_body_util::StreamBody::new(frames)));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(JSON));
    for warning in content
        .head
        .warnings
        .iter()
        .filter_map(|warning| warning.parse().ok())
    {
        response.headers_mut().append(WARNING, warning);
    }
    response
}
