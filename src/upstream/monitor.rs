//! Keeps one server's health current. A healthy server is not probed, since the heartbeat connection's pings
//! already test the link.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::connection::Connection;
use super::dial::DialError;
use super::sampler::Sampler;
use super::server::{Health, Pool, Server};
use super::tls::Tls;
use super::{ANSWER_TIMEOUT, Backoff, Outgoing, Upstream};
use crate::api::status;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// With the time that a dial may take, this keeps a healed link from going unnoticed for 10 s.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// For failures that cost a TLS handshake each.
const LONGEST_COSTLY_PAUSE: Duration = Duration::from_secs(30);
/// How often a server is probed that is not ready, or cannot be pinged.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// For a 403 or 429 in answer to the probe. Some clusters forbid it for good.
const LONGEST_REFUSAL_PAUSE: Duration = Duration::from_secs(600);

pub async fn run(upstream: Arc<Upstream>, server: Arc<Server>) {
    let mut credentials = upstream.tls.subscribe();
    let mut backoff = Backoff::new(FIRST_PAUSE);
    let mut refusals = Backoff::new(PROBE_INTERVAL);
    let mut previous: Option<Arc<Connection>> = None;
    let mut last_cause = String::new();
    let (mut sampler, mut was_costly) = (Sampler::default(), false);
    loop {
        let Some(tls) = credentials.borrow_and_update().clone() else {
            let cause = "the node has no usable credentials";
            set_down(&upstream, &server, cause, &mut last_cause);
            let _ = credentials.changed().await;
            continue;
        };
        let started = Instant::now();
        let wait = async {
            // A server that rejects us costs a handshake for each connection, so only the probe dials it.
            let may_dial_ahead = !server.health().is_up() && !was_costly;
            let mut dialling = dial_ahead(&server, &tls, may_dial_ahead);
            let probed = probe(&upstream, &server, &tls, &mut sampler).await;
            if probed.is_ok() {
                dialling.detach_all();
            }
            drop(dialling);
            let longest = match probed {
                Ok((connection, code)) => {
                    let same = previous
                        .replace(connection.clone())
                        .is_some_and(|previous| Arc::ptr_eq(&previous, &connection));
                    last_cause.clear();
                    set_up(&upstream, &server, code, same);
                    if code == StatusCode::UNAUTHORIZED {
                        LONGEST_COSTLY_PAUSE
                    } else {
                        wait_for_next_probe(&server, &connection, code, &mut refusals).await;
                        if connection.fell_silent() {
                            let cause = DialError::Silent(server.endpoint.address.clone());
                            set_down(&upstream, &server, &cause.to_string(), &mut last_cause);
                        }
                        if started.elapsed() >= PROBE_INTERVAL {
                            backoff.reset();
                        }
                        LONGEST_PAUSE
                    }
                }
                Err(cause) => {
                    set_down(&upstream, &server, &cause.to_string(), &mut last_cause);
                    if cause.is_tls_rejection() {
                        LONGEST_COSTLY_PAUSE
                    } else {
                        LONGEST_PAUSE
                    }
                }
            };
            was_costly = longest == LONGEST_COSTLY_PAUSE;
            sleep_until(started + backoff.pause(longest)).await;
        };
        tokio::select! {
            () = wait => {}
            _ = credentials.changed() => {}
        }
    }
}

/// Opens the connections that will be needed next, in parallel with the probe. Dropping the result cancels
/// that.
fn dial_ahead(server: &Arc<Server>, tls: &Arc<Tls>, wanted: bool) -> JoinSet<()> {
    let mut dialling = JoinSet::new();
    for pool in [Pool::Node, Pool::Callers].into_iter().filter(|_| wanted) {
        let (server, tls) = (server.clone(), tls.clone());
        dialling.spawn(async move { drop(server.reach(pool, false, &tls).await) });
    }
    dialling
}

/// Any reply shows that the server can be reached.
async fn probe(
    upstream: &Upstream,
    server: &Arc<Server>,
    tls: &Tls,
    sampler: &mut Sampler,
) -> Result<(Arc<Connection>, StatusCode), DialError> {
    let address = || server.endpoint.address.clone();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let slot = server.reach(Pool::Heartbeat, false, tls).await?;
        let connection = slot.connection().clone();
        sampler.follow(server, &connection);
        let mut head = Outgoing::get("/readyz", "*/*").head;
        head.headers
            .extend(tls.token.clone().map(|token| (AUTHORIZATION, token)));
        let code = match timeout(ANSWER_TIMEOUT, slot.fetch(head, Bytes::new())).await {
            Ok(Ok(reply)) => {
                upstream.note_time(reply.headers());
                reply.status()
            }
            Ok(Err(_)) if attempts == 1 => continue,
            Ok(Err(cause)) => return Err(DialError::Http(address(), cause)),
            // The server answers pings, so it is up, though slow.
            Err(_)
                if connection.is_http2()
                    && connection
                        .tcp
                        .heard
                        .last()
                        .is_some_and(|heard| heard.elapsed() < PROBE_INTERVAL) =>
            {
                StatusCode::GATEWAY_TIMEOUT
            }
            Err(_) => return Err(DialError::Silent(address())),
        };
        server.learn_from(&connection);
        return Ok((connection, code));
    }
}

/// A server that has not read its RBAC yet forbids this route too.
fn is_ready(code: StatusCode) -> bool {
    !status::is_no_answer(code) && code != StatusCode::FORBIDDEN
}

/// Returns when there is a reason to probe again.
async fn wait_for_next_probe(
    server: &Server,
    connection: &Connection,
    code: StatusCode,
    refusals: &mut Backoff,
) {
    let again = if code.is_server_error() || !connection.is_http2() {
        Some(PROBE_INTERVAL)
    } else if is_ready(code) {
        refusals.reset();
        None
    } else {
        Some(refusals.pause(LONGEST_REFUSAL_PAUSE))
    };
    tokio::select! {
        () = connection.closed() => {}
        () = server.probe_now.notified() => {}
        () = sleep(again.unwrap_or_default()), if again.is_some() => {}
    }
}

fn set_up(upstream: &Upstream, server: &Server, code: StatusCode, same_connection: bool) {
    let was_up = server.health().is_up();
    let was_ready = server.health().ready_since().filter(|_| same_connection);
    let ready_since = is_ready(code).then(|| was_ready.unwrap_or_else(Instant::now));
    server.health.send_replace(Health::Up {
        ready_since,
        node_accepted: code != StatusCode::UNAUTHORIZED,
    });
    if !was_up && upstream.servers.len() > 1 {
        tracing::info!("{} answers", server.endpoint);
    }
    upstream.refresh_link(!was_up || !same_connection, "");
}

fn set_down(upstream: &Upstream, server: &Server, cause: &str, last_cause: &mut String) {
    let before = server.health.send_replace(Health::Down);
    server.cut_connections();
    // Some causes quote the time, so digits are ignored when deciding whether the cause is new.
    let gist: String = cause.chars().filter(|c| !c.is_ascii_digit()).collect();
    let news = std::mem::replace(last_cause, gist) != *last_cause;
    if before != Health::Down && upstream.servers.len() > 1 {
        tracing::warn!("{} is out of use: {cause}", server.endpoint);
    } else if before == Health::Down && news {
        tracing::info!("still no link: {cause}");
    }
    upstream.refresh_link(false, cause);
}
