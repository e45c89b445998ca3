//! /healthz, /readyz and /metrics.

use std::convert::Infallible;
use std::future::ready;

use hyper::StatusCode;
use prometheus_client::encoding::text::encode;
use tokio::net::TcpListener;

use super::Context;
use super::listener::{Reply, accept, converse, reply, text};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, context: &Context) -> Infallible {
    accept(listener, |stream| {
        let context = context.clone();
        converse(stream, move |request| {
            ready(answer(&context, request.uri().path()))
        })
    })
    .await
}

fn answer(context: &Context, path: &str) -> Reply {
    match path {
        "/readyz" if !context.cache.is_filled() => text(
            StatusCode::SERVICE_UNAVAILABLE,
            "nodes and pods have not been listed yet\n",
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
