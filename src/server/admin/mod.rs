//! The admin listener's routes. But for the local API, their paths and replies are yurthub's, which
//! OpenYurt's tools expect.

mod guard;
mod pods;
mod token;

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::header::{ALLOW, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri};

use super::client::{Answering, Client, Handler};
use super::metrics::Metrics;
use super::{Role, Router};
use crate::api::body::{self, Body};
use crate::compat::yurthub::ota::{self, Ota};
use crate::compat::yurthub::reply::{Refusal, text, typed};
use crate::enroll::CertificateManager;
use crate::local_api;
use crate::proxy::Answer;
use crate::telemetry::metrics;

const NOT_JOINED: &str = "this node has not joined a cluster yet";

pub struct AdminSettings {
    /// Where kubelet reads static pods.
    pub manifests: PathBuf,
}

pub struct Admin {
    node: String,
    router: Arc<Router>,
    ota: Ota,
    metrics: Metrics,
    certificates: Arc<CertificateManager>,
}

enum Route {
    Health,
    Readiness,
    Metrics,
    Profiles,
    Pods,
    Token,
    Ota(ota::Order),
    /// With the path that follows its prefix.
    LocalApi(Uri),
}

impl Route {
    fn parse(uri: &Uri) -> Option<Self> {
        let (path, whole) = (uri.path(), uri.path_and_query()?.as_str());
        if let Some(rest) = whole
            .strip_prefix(local_api::PREFIX)
            .filter(|rest| rest.starts_with('/'))
        {
            return rest.parse().ok().map(Self::LocalApi);
        }
        Some(match path {
            "/v1/healthz" => Self::Health,
            "/v1/readyz" => Self::Readiness,
            "/metrics" => Self::Metrics,
            "/pods" => Self::Pods,
            "/v1/token" => Self::Token,
            _ if path == "/debug/pprof" || path.starts_with("/debug/pprof/") => Self::Profiles,
            _ => Self::Ota(ota::Order::parse(path)?),
        })
    }

    /// As an `Allow` header; `None` for any.
    fn methods(&self) -> Option<&'static str> {
        match self {
            Self::Health | Self::Readiness => Some("GET, HEAD"),
            Self::Pods => Some("GET"),
            Self::Token => Some("POST, PUT"),
            Self::Ota(_) => Some("POST"),
            Self::Metrics | Self::Profiles | Self::LocalApi(_) => None,
        }
    }

    /// Whether it neither changes anything nor shows pods.
    fn is_open(&self) -> bool {
        matches!(
            self,
            Self::Health | Self::Readiness | Self::Metrics | Self::Profiles
        )
    }
}

impl Handler for Admin {
    fn handle(self: Arc<Self>, request: Request<Incoming>, client: Arc<Client>) -> Answering {
        Box::pin(async move {
            let routed = self.route(request, &client).await;
            Answer::Response(routed.unwrap_or_else(Refusal::response))
        })
    }
}

impl Admin {
    pub fn new(
        settings: AdminSettings,
        node: &str,
        router: Arc<Router>,
        certificates: Arc<CertificateManager>,
    ) -> Self {
        Self {
            node: node.into(),
            ota: Ota::new(node, router.upstream.clone(), settings.manifests),
            metrics: Metrics::start(),
            router,
            certificates,
        }
    }

    async fn route(
        &self,
        request: Request<Incoming>,
        client: &Client,
    ) -> Result<Response<Body>, Refusal> {
        let route = Route::parse(request.uri())
            .ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "404 page not found\n"))?;
        if let Some(wrong) = wrong_method(&route, request.method()) {
            return Ok(wrong);
        }
        let (mut head, body) = request.into_parts();
        let in_pod =
            !route.is_open() && guard::root_only(client, &mut head).await?.in_pod == Some(true);
        match route {
            Route::Pods => self.pods(in_pod).await,
            _ if in_pod => Err(guard::refuse("a pod")),
            Route::Health => Ok(text(StatusCode::OK, "OK")),
            Route::Readiness if self.certificates.needs_bootstrap_file().await => {
                Err(Refusal::failed("certificates are not ready"))
            }
            Route::Readiness => self.readiness(),
            Route::Metrics => {
                let page = self.metrics.scrape(&self.router, &self.certificates).await;
                Ok(typed(metrics::CONTENT_TYPE, body::full(page.into())))
            }
            Route::Profiles => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "holdfast is not a Go program and has no Go profiles; see /metrics\n",
            )),
            Route::Token => self.take_token(body).await,
            Route::Ota(order) => self.ota.carry_out(&order).await,
            Route::LocalApi(uri) => {
                let edge = self.router.role.edge().ok_or_else(|| {
                    Refusal::failed("this agent stores no pods; see `holdfast status`")
                })?;
                head.uri = uri;
                Ok(Box::pin(edge.local.answer(&head, guard::small_body(body).await?)).await)
            }
        }
    }

    /// It does not depend on the link: an agent that is cut off is doing its job.
    fn readiness(&self) -> Result<Response<Body>, Refusal> {
        match &self.router.role {
            Role::Waiting(_) => Err(Refusal::failed(NOT_JOINED)),
            Role::Edge(edge) if edge.cache.loaded().now_or_never().is_none() => {
                Err(Refusal::failed("the store is being opened"))
            }
            Role::Edge(_) | Role::Cloud => Ok(text(StatusCode::OK, "OK")),
        }
    }
}

fn wrong_method(route: &Route, method: &Method) -> Option<Response<Body>> {
    let allowed = route.methods()?;
    allowed.split(", ").all(|each| method != each).then(|| {
        let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "");
        let allowed = HeaderValue::from_static(allowed);
        response.headers_mut().insert(ALLOW, allowed);
        response
    })
}
