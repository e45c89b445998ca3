//! Everything that is not replicated, streamed both ways.

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{
    CONNECTION, EXPECT, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use hyper::upgrade::Upgraded;
use hyper::{Response, StatusCode};

use crate::api::body::{self, Body, Reply};
use crate::api::status;
use crate::upstream::{Credential, Outgoing, Payload, StartupTimeout, Upstream, UpstreamError};

pub enum Answer {
    Response(Response<Body>),
    /// One that is idle for most of a long life.
    Watch(Response<Body>),
    /// A 101, and the server's end of what follows. The head's extensions are held until that ends.
    Upgrade(Response<()>, Upgraded),
}

impl Answer {
    pub fn response(&self) -> Option<&Response<Body>> {
        match self {
            Self::Response(response) | Self::Watch(response) => Some(response),
            Self::Upgrade(..) => None,
        }
    }

    pub fn map(self, change: impl FnOnce(Response<Body>) -> Response<Body>) -> Self {
        match self {
            Self::Response(response) => Self::Response(change(response)),
            Self::Watch(response) => Self::Watch(change(response)),
            upgrade @ Self::Upgrade(..) => upgrade,
        }
    }
}

/// Marks a response whose body comes straight from the server.
#[derive(Clone)]
pub struct Streamed;

static HOP_HEADERS: [HeaderName; 9] = [
    CONNECTION,
    EXPECT,
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    TE,
    TRAILER,
    TRANSFER_ENCODING,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// Removes what concerns only one hop. An upgrade's own headers concern the next too.
pub fn strip_hop_headers(headers: &mut HeaderMap) {
    let upgrade = headers.remove(UPGRADE);
    let values = headers.get_all(CONNECTION).iter();
    let listed: Vec<HeaderName> = values
        .filter_map(|value| value.to_str().ok())
        .flat_map(|names| names.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in listed.iter().chain(&HOP_HEADERS) {
        headers.remove(name);
    }
    // `h2c` asks for another way to talk to us, which may be declined.
    if let Some(protocol) = upgrade.filter(|protocol| protocol != "h2c") {
        headers.insert(UPGRADE, protocol);
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

pub fn payload(body: Incoming) -> Payload {
    if body.is_end_stream() {
        Payload::Whole(Default::default())
    } else {
        Payload::Stream(body.map_err(Into::into).boxed_unsync())
    }
}

pub fn answer(reply: Reply) -> Answer {
    let mut response = reply.map(body::full);
    strip_hop_headers(response.headers_mut());
    Answer::Response(response)
}

pub async fn send(
    upstream: &Upstream,
    credential: &Credential,
    request: Outgoing,
) -> Result<Response<Body>, Reply> {
    // A review and an exec come as a POST too.
    let (head, path) = (&request.head, request.head.uri.path());
    let reads =
        head.method.is_safe() || head.headers.contains_key(UPGRADE) || path.ends_with("reviews");
    let sent = match upstream.is_online(credential, StartupTimeout::Full).await {
        true => upstream.send(credential, request).await,
        false => Err(upstream.unavailable_reason()),
    };
    let mut response = sent.map_err(|cause| {
        let consequence = match cause {
            _ if reads => {
                "this request cannot be answered without it, so try again when the link is back"
            }
            UpstreamError::Down | UpstreamError::NodeRejected => {
                "nothing was written, so try again when the link is back"
            }
            UpstreamError::Timeout | UpstreamError::Broken(_) => {
                "the write may or may not have been made, so read the object before you repeat it"
            }
        };
        status::unavailable(&format!("{cause}; {consequence}"))
    })?;
    strip_hop_headers(response.headers_mut());
    Ok(response)
}

pub async fn forward(upstream: &Upstream, credential: &Credential, request: Outgoing) -> Answer {
    let mut response = match send(upstream, credential, request).await {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => response,
        Ok(mut response) => {
            response.extensions_mut().insert(Streamed);
            return Answer::Response(response);
        }
        Err(refusal) => return answer(refusal),
    };
    match hyper::upgrade::on(&mut response).await {
        Ok(upstream) => Answer::Upgrade(response.map(drop), upstream),
        Err(cause) => answer(status::unavailable(
            &UpstreamError::Broken(cause.into()).to_string(),
        )),
    }
}
