//! The admin listener's routes.

use std::sync::Arc;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::Edge;
use super::connection::{Answer, Client, Handler};
use crate::api::body;

pub struct Admin {
    pub edge: Option<Arc<Edge>>,
}

impl Handler for Admin {
    async fn handle(&self, request: Request<Incoming>, _: &Client) -> Answer {
        let (code, text) = match request.uri().path() {
            "/v1/healthz" | "/v1/readyz"
                if !matches!(*request.method(), Method::GET | Method::HEAD) =>
            {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            // Neither depends on the link: an agent that is cut off is doing its job.
            "/v1/readyz"
                if self
                    .edge
                    .as_ref()
                    .is_some_and(|edge| edge.replica.loaded().now_or_never().is_none()) =>
            {
                (
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "the store is being opened",
                )
            }
            "/v1/healthz" | "/v1/readyz" => (StatusCode::OK, "OK"),
            _ => (StatusCode::NOT_FOUND, "no such route"),
        };
        let mut response = Response::new(body::full(text.into()));
        *response.status_mut() = code;
        response.headers_mut().insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        Answer::Response(response)
    }
}
