//! Forwards a write, and brings what its caller has stored up to date with it.

use hyper::Method;

use super::Proxy;
use super::forward::{self, Answer, answer};
use crate::api::media_type::MediaType;
use crate::api::object::mentions;
use crate::api::request::Write;
use crate::api::status;
use crate::auth::Caller;
use crate::cache::{Change, write};
use crate::upstream::Outgoing;

const MAX_DELETE_OPTIONS_BYTES: usize = 8 << 10;

impl Proxy {
    pub(super) async fn write(
        &self,
        caller: &Caller,
        write: &Write,
        mut request: Outgoing,
    ) -> Answer {
        let method = request.head.method.clone();
        let pending = write::begin(&self.cache, caller, write, &method).await;
        if pending.wants_reply {
            request.ask_for_json(&[MediaType::Full]);
        }
        let options =
            (method == Method::DELETE).then(|| request.copy_body(MAX_DELETE_OPTIONS_BYTES));
        let response = match forward::send(&self.upstream, &caller.credential, request).await {
            Ok(response) => response,
            Err(refusal) => return answer(refusal),
        };
        if !response.status().is_success() {
            return Answer::Response(response);
        }
        if method == Method::DELETE && caller.identity.user().is_some() {
            self.auth
                .write_rights
                .deleted(&caller.identity, &write.target)
                .await;
        }
        // A delete's `dryRun` comes in its body. In JSON and protobuf its only value is this.
        let maybe_dry_run = options.is_some_and(|options| mentions(&options.lock(), "All"));
        let unknown = Change::unknown(&write.target);
        let (change, answer) = if maybe_dry_run || !pending.wants_reply {
            (unknown, Answer::Response(response))
        } else {
            match self.cache.client.buffer(caller, response).await {
                Ok(reply) => {
                    let change = Change::of_write(&write.target, &method, reply.body());
                    (change, answer(reply))
                }
                Err(cause) => {
                    let message = format!("{cause}; the write may or may not have been made");
                    (unknown, answer(status::unavailable(&message)))
                }
            }
        };
        write::end(&self.cache, caller, pending, &change).await;
        answer
    }
}
