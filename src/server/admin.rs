//! The admin listener's routes.

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::Role;
use super::connection::{Answer, Client, Handler};
use crate::api::body;

pub struct Admin {
    pub role: Role,
}

impl Handler for Admin {
    async fn handle(&self, request: Request<Incoming>, _: &Client) -> Answer {
        let (code, text) = match request.uri().path() {
            "/v1/healthz" | "/v1/readyz"
                if !matches!(*request.method(), Method::GET | Method::HEAD) =>
            {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            "/v1/readyz" if matches!(self.role, Role::Waiting(_)) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                "this node has not joined a cluster yet",
            ),
            // Neither depends on the link: an agent that is cut off is doing its job.
            "/v1/readyz"
                if self
                    .role
                    .edge()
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
