//! Obtains the tokens that kubelet got without the agent, or that were lost. The cache refetches
//! everything else by itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::Context;
use super::audit::{Cause, Missing};
use crate::api::path::Resource;
use crate::api::status;
use crate::node::Token;
use crate::upstream::{Backoff, Credential, Outgoing, Upstream};

/// A new pod's token is left to kubelet for at least half of this.
const FIRST_PAUSE: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// What kubelet asks for, and the server takes as leave to issue a token that outlives an outage.
const LIFETIME_SECONDS: u64 = 3607;
/// Requests that share a round trip. Their replies take some seconds on the slowest link.
const AT_ONCE: usize = 12;

struct Attempts {
    due: Instant,
    backoff: Backoff,
    tried: bool,
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Repairs {
    attempts: HashMap<Arc<Token>, Attempts>,
}

impl Repairs {
    /// Removes what it obtains, and says of the other tokens why not. With `last_chance`, no token
    /// is left to kubelet any longer.
    pub async fn repair(
        &mut self,
        context: &Context,
        missing: &mut Vec<Missing>,
        last_chance: bool,
    ) {
        let token_of = |item: &Missing| item.reference.as_ref()?.token().cloned();
        let (mut earlier, now) = (std::mem::take(&mut self.attempts), Instant::now());
        // Tokens that are missed together are fetched together, and then share a commit.
        let first_due = now + Backoff::new(FIRST_PAUSE).pause(LONGEST_PAUSE);
        let mut due = Vec::new();
        for token in missing.iter().filter_map(token_of) {
            let mut attempts = earlier.remove(&token).unwrap_or_else(|| Attempts {
                due: first_due,
                backoff: Backoff::new(2 * FIRST_PAUSE),
                tried: false,
                refusal: None,
            });
            let is_due = attempts.due <= now || (last_chance && !attempts.tried);
            if is_due && context.is_online() {
                attempts.due = now + attempts.backoff.pause(LONGEST_PAUSE);
                attempts.tried = true;
                due.push(token.clone());
            }
            self.attempts.insert(token, attempts);
        }
        let mut recordings = Vec::new();
        for batch in due.chunks(AT_ONCE) {
            let requests = batch.iter().map(|token| request(&context.upstream, token));
            let replies = join_all(requests).await;
            for (token, reply) in batch.iter().zip(replies) {
                match (reply, self.attempts.get_mut(token)) {
                    (Ok(issued), _) => {
                        self.attempts.remove(token);
                        recordings.push(token.record(&context.auth, issued));
                    }
                    (Err(Some(refusal)), Some(attempts)) => attempts.refusal = Some(refusal),
                    (Err(_), _) => {}
                }
            }
        }
        join_all(recordings).await;
        missing.retain_mut(|item| {
            let Some(token) = token_of(item) else {
                return true;
            };
            let attempts = self.attempts.get(&token);
            if let Some(refusal) = attempts.and_then(|attempts| attempts.refusal.clone()) {
                item.cause = Cause::Failed(refusal);
            }
            attempts.is_some()
        });
    }
}

/// An error holds the server's refusal, if it gave one.
async fn request(upstream: &Upstream, token: &Token) -> Result<String, Option<String>> {
    let account = Resource::core("serviceaccounts").path(&token.namespace, &token.service_account);
    let body = token.request(LIFETIME_SECONDS).to_string();
    let request = Outgoing::post(&(account + "/token"), body.into());
    let reply = upstream.fetch(&Credential::Node, request).await;
    let reply = reply.map_err(|_| None)?;
    let refusal = || format!("the API server answered {}", status::message(&reply));
    crate::api::token::issued(&reply).ok_or_else(|| Some(refusal()))
}
