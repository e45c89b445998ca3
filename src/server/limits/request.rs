//! Admits or refuses a pod's request, and counts it until its reply has been read.

use std::sync::Arc;

use hyper::body::{Body as _, Incoming};
use hyper::header::UPGRADE;
use hyper::{Request, Response};

use super::limiter::Quota;
use super::{Account, Permit, limit, unread};
use crate::api::body::{self, Body};
use crate::api::status;
use crate::host::priority::PodRequest;
use crate::proxy::Answer;
use crate::server::client::Client;
use crate::upstream::KEPT_BODY_BYTES;

/// What an open request takes besides its head: its tasks, and its view's watch on the server.
const REQUEST_BYTES: usize = 8 << 10;
/// What it takes in addition until it is answered: the handler's state, and what the server sends ahead.
const UNANSWERED_BYTES: usize = 64 << 10;
/// A header's place in the maps of the request and of its copy for the server.
const HEADER_BYTES: usize = 192;
/// A connection to the server, and the buffers between the two.
const UPGRADE_BYTES: usize = 128 << 10;

fn weight(request: &Request<Incoming>) -> usize {
    let headers = request.headers().iter();
    let headers = headers.map(|(name, value)| HEADER_BYTES + name.as_str().len() + value.len());
    // It is also held as a view's key, as selectors, and in the request to the server.
    let target = request.uri().path_and_query();
    let target = 4 * target.map_or(0, |target| target.as_str().len());
    let length = request.body().size_hint().upper().unwrap_or(u64::MAX);
    // It is kept in a buffer that doubles, and copied for each attempt.
    let body = 3 * length.min(KEPT_BODY_BYTES as u64) as usize;
    let upgrade = usize::from(request.headers().contains_key(UPGRADE)) * UPGRADE_BYTES;
    REQUEST_BYTES + headers.sum::<usize>() + target + body + upgrade
}

impl Account {
    /// Decides at once, so that a request that is refused is not held while it waits for its turn.
    pub fn handle(
        self: &Arc<Self>,
        request: Request<Incoming>,
        client: Arc<Client>,
    ) -> impl Future<Output = Answer> + Send + use<> {
        self.buffers.lock().begin_request();
        let admitted = match self.is_within_share(Quota::Unread, 0) {
            true => self.take(Quota::Open, weight(&request)).ok_or(Quota::Open),
            false => Err(Quota::Unread),
        };
        let answering = admitted
            .map(|permit| Box::pin(answer(permit, request, client)))
            .map_err(|full| Box::new(self.refuse(full)));
        async {
            match answering {
                Ok(answering) => answering.await,
                Err(refusal) => Answer::Response(*refusal),
            }
        }
    }

    /// Even a refusal takes memory until it is read, so too many of them end the connection.
    fn refuse(self: &Arc<Self>, full: Quota) -> Response<Body> {
        let Some(permit) = self.take(Quota::Refusals, 1) else {
            self.evict();
            return status::too_many("too many refusals have not been read").map(body::full);
        };
        let cause = match full {
            Quota::Unread => "earlier replies have not been read",
            Quota::Open | Quota::Refusals => "too many open requests",
        };
        let message = format!("{cause}; {}", limit(full));
        tracing::warn!("refusing a pod's request: {message}");
        status::too_many(&message).map(|reason| body::full(unread::holding(reason, permit)))
    }
}

async fn answer(permit: Permit, request: Request<Incoming>, client: Arc<Client>) -> Answer {
    let account = permit.account.clone();
    account.turn().await;
    let queues = account.queues();
    let slot = queues.slot().await;
    // An earlier request may have shown by now whose connection this is.
    if !account.is_within_share(Quota::Open, permit.amount) {
        return Answer::Response(account.refuse(Quota::Open));
    }
    let unanswered = (!slot.is_extra).then(|| account.hold(Quota::Open, UNANSWERED_BYTES));
    if let Some(None) = unanswered {
        return Answer::Response(account.refuse(Quota::Open));
    }
    let repeatable = request.method().is_safe();
    let work = PodRequest::new(account.queues());
    let answering = client.handler.clone().handle(request, client);
    match work.answer(answering).await {
        Answer::Upgrade(mut head, upstream) => {
            head.extensions_mut().insert(Arc::new(permit));
            Answer::Upgrade(head, upstream)
        }
        Answer::Response(response) if repeatable => {
            let counted = unread::count_or_refuse(response, permit, work);
            Answer::Response(counted.unwrap_or_else(|| account.refuse(Quota::Unread)))
        }
        other => other.map(|response| unread::count(response, permit, work)),
    }
}
