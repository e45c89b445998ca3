//! Which views cross the link as protobuf: the shared Services and EndpointSlices, for as long as
//! every field is known. An event takes far fewer bytes so, and watches are not compressed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http_body_util::BodyExt;
use hyper::Response;

use super::key::ViewKey;
use crate::api::body::Body;
use crate::api::path::Resource;
use crate::api::protobuf::{self, Doubt};

/// The server compresses only replies over 128 KiB. A page of fewer objects may reach that as JSON
/// and not as protobuf, and would then cost several times as much.
const MIN_LIMIT: u64 = 500;

pub struct Encodings([Arc<Protobuf>; 2]);

/// One resource's use of protobuf.
pub struct Protobuf {
    resource: Resource,
    given_up: AtomicBool,
}

impl Default for Encodings {
    fn default() -> Self {
        Self([Resource::services(), Resource::slices()].map(|resource| {
            let given_up = AtomicBool::new(false);
            Arc::new(Protobuf { resource, given_up })
        }))
    }
}

impl Encodings {
    /// `None` if the list or watch with these parameters is to be asked for as JSON.
    pub fn protobuf(&self, view: &ViewKey, parameters: &[(&str, &str)]) -> Option<&Arc<Protobuf>> {
        let small_page = parameters.iter().any(|&(name, value)| {
            name == "limit" && value.parse().is_ok_and(|limit: u64| limit < MIN_LIMIT)
        });
        let found = self.0.iter().find(|each| each.resource == view.resource);
        found.filter(|found| view.is_whole() && !small_page && !found.given_up.load(Relaxed))
    }
}

impl Protobuf {
    /// Once a body has failed with a [`Doubt`], the resource is asked for as JSON for the rest of the run.
    pub fn as_json(self: &Arc<Self>, response: Response<Body>) -> Response<Body> {
        let this = self.clone();
        protobuf::as_json(response).map(|body| {
            Body::new(body.map_err(move |cause| {
                if let Some(doubt) = cause.downcast_ref::<Doubt>()
                    && !this.given_up.swap(true, Relaxed)
                {
                    let plural = &this.resource.plural;
                    tracing::info!("asking for {plural} as JSON instead of protobuf: {doubt}");
                }
                cause
            }))
        })
    }
}
