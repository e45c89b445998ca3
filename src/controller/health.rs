//! /healthz, /readyz and /metrics.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use hyper::StatusCode;
use prometheus_client::encoding::text::encode;
use tokio::net::TcpListener;

use super::Context;
use super::listener::{Reply, accept, converse, reply, text};
use super::webhook::Webhook;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(
    listener: &TcpListener,
    context: &Context,
    webhook: Option<&Arc<Webhook>>,
) -> Infallible {
    accept(listener, |stream| {
        let (context, webhook) = (context.clone(), webhook.cloned());
        converse(stream, move |request| {
            ready(answer(&context, webhook.as_deref(), request.uri().path()))
        })
    })
    .await
}

fn answer(context: &Context, webhook: Option<&Webhook>, path: &str) -> Reply {
    match path {
        "/readyz" if !context.cache.is_filled() => text(
            StatusCode::SERVICE_UNAVAILABLE,
            "nodes and pods have not been listed yet\n",
        ),
        "/readyz" if webhook.is_some_and(|webhook| !webhook.has_certificate()) => text(
            StatusCode::SERVICE_UNAVAILABLE,
            "the webhook has no certificate yet; the log says why\n",
        ),
        "/healthz" | "/readyz" => text(StatusCode::OK, "ok\n"),
        "/metrics" => {
            let mut page = String::new();
            match encode(&mut page, &context.registry.lock()) {
                Ok(()) => reply(StatusCode::OK, OPEN_METRICS, page),
                Err(_) => text(StatusCode::INTERNAL_SERVER_ERROR, "cannot encode metrics\n"),
            }
        }
        _ => text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
    }
}
