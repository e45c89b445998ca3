//! What crosses the link as protobuf, for as long as every field is known: the shared Services and
//! EndpointSlices, and the changes of Nodes. An event takes far fewer bytes so, and watches are not
//! compressed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http_body_util::BodyExt;
use hyper::Response;

use crate::api::body::{Body, Reply};
use crate::api::media_type::MediaType;
use crate::api::path::Resource;
use crate::api::protobuf::{self, TranscodeError};
use crate::cache::key::ViewKey;

/// The server compresses only replies over 128 KiB. A page of fewer objects may reach that as JSON
/// and not as protobuf, and would then cost several times as much.
const MIN_LIMIT: u64 = 500;

pub struct Encodings([Arc<Protobuf>; 3]);

/// One resource's use of protobuf. After a [`TranscodeError`] it is asked for as JSON for the rest of the run.
pub struct Protobuf {
    resource: Resource,
    given_up: AtomicBool,
}

impl Default for Encodings {
    fn default() -> Self {
        let resources = [Resource::services(), Resource::slices(), Resource::nodes()];
        Self(resources.map(|resource| {
            let given_up = AtomicBool::new(false);
            Arc::new(Protobuf { resource, given_up })
        }))
    }
}

impl Encodings {
    /// `None` if the list or watch with these parameters is to be asked for as JSON.
    pub fn protobuf(&self, view: &ViewKey, parameters: &[(&str, &str)]) -> Option<&Arc<Protobuf>> {
        let limit = parameters.iter().find(|(name, _)| *name == "limit");
        let limit: Option<u64> = limit.and_then(|(_, value)| value.parse().ok());
        let suits = match view.resource == Resource::nodes() {
            true => view.media_type == MediaType::Full && limit.is_none(),
            false => view.is_whole() && limit.is_none_or(|limit| limit >= MIN_LIMIT),
        };
        self.of(&view.resource).filter(|_| suits)
    }

    pub fn of(&self, resource: &Resource) -> Option<&Arc<Protobuf>> {
        let found = self.0.iter().find(|each| each.resource == *resource);
        found.filter(|found| !found.given_up.load(Relaxed))
    }
}

impl Protobuf {
    pub fn as_json(self: &Arc<Self>, response: Response<Body>) -> Response<Body> {
        let this = self.clone();
        protobuf::as_json(response).map(|body| {
            Body::new(body.map_err(move |cause| {
                cause.downcast_ref().inspect(|doubt| this.give_up(doubt));
                cause
            }))
        })
    }

    /// A write cannot be repeated, so its reply may have to stay protobuf.
    pub fn make_json(&self, reply: &mut Reply) {
        if let Err(doubt) = protobuf::make_json(reply) {
            self.give_up(&doubt);
        }
    }

    fn give_up(&self, doubt: &TranscodeError) {
        if !self.given_up.swap(true, Relaxed) {
            let plural = &self.resource.plural;
            tracing::info!("asking for {plural} as JSON instead of protobuf: {doubt}");
        }
    }
}
