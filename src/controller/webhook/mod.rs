//! The `pods/status` webhook, which undoes the node controller's NotReady mark on a held node.
//! Every replica serves it, and the leader registers it.

mod identity;
pub mod registration;
mod review;

use std::convert::Infallible;
use std::time::Duration;

use hyper::Uri;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::debug;

use super::listener::{accept, converse};
use super::{Context, NAME};
use identity::Identity;
use review::Reviewer;

const PATH: &str = "/hold-readiness";
const HANDSHAKE: Duration = Duration::from_secs(5);

pub struct Webhook {
    listener: TcpListener,
    namespace: String,
    /// `None` is through our Service.
    url: Option<Uri>,
    identity: watch::Sender<Option<Identity>>,
}

impl Webhook {
    pub fn new(listener: TcpListener, namespace: String, url: Option<Uri>) -> Self {
        Self {
            listener,
            namespace,
            url,
            identity: watch::Sender::default(),
        }
    }

    pub fn has_certificate(&self) -> bool {
        self.identity.borrow().is_some()
    }

    pub async fn serve(&self, context: &Context) -> Infallible {
        let host = match self.url.as_ref().and_then(Uri::host) {
            Some(host) => host.trim_matches(['[', ']']).to_string(),
            None => format!("{NAME}.{}.svc", self.namespace),
        };
        let reviewer = Reviewer::new(context);
        let serving = accept(&self.listener, |stream| {
            let handshake =
                (self.identity.borrow().as_ref()).map(|own| own.acceptor.accept(stream));
            let reviewer = reviewer.clone();
            async move {
                let Some(handshake) = handshake else { return };
                match timeout(HANDSHAKE, handshake).await {
                    Ok(Ok(stream)) => converse(stream, |call| reviewer.clone().answer(call)).await,
                    Ok(Err(cause)) => debug!("a webhook handshake failed: {cause}"),
                    Err(_) => debug!("a webhook handshake timed out"),
                }
            }
        });
        tokio::select! {
            never = identity::keep(&context.api, &self.namespace, &host, &self.identity) => never,
            never = serving => never,
        }
    }
}
