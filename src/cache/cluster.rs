//! Makes sure that the store's contents are served only in the cluster that they came from.

use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};

use super::{Cache, Client};
use crate::api::body::Reply;
use crate::api::list::ListMeta;
use crate::api::media_type::MediaType;
use crate::api::object::Object;
use crate::api::path::Resource;
use crate::api::status;
use crate::host;
use crate::store::{ClusterIdentity, Store};
use crate::upstream::{Credential, Outgoing, StartupTimeout, Upstream};

/// How often a request that got no answer is made again, and the CA bundle is looked at.
const INTERVAL: Duration = Duration::from_secs(10);
/// The same while the store is withheld, when the whole node waits for the answer.
const URGENT_INTERVAL: Duration = Duration::from_secs(1);

/// While this stays the same, so does the cluster at the other end of the link.
#[derive(Clone, PartialEq)]
struct Occasion {
    epoch: u64,
    configured: ClusterIdentity,
}

#[derive(Default)]
struct Checks {
    asked: Option<Occasion>,
    answered: Option<Occasion>,
}

pub struct ClusterCheck {
    node: String,
    store: Store,
    upstream: Arc<Upstream>,
    checks: watch::Sender<Checks>,
    /// Somebody waits for the server to be asked.
    wanted: Notify,
}

/// How the configuration compares with the last one under which the server was heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Resemblance {
    Same,
    /// Only the address differs. The server settles it if it can be reached.
    Moved,
    /// The CA bundles share no key, so nothing is served until the server has answered. A known
    /// address proves nothing: many clusters are reached at the same one.
    None,
}

fn overlaps(stored: &[String], now: &[String]) -> bool {
    stored.is_empty() || now.is_empty() || stored.iter().any(|item| now.contains(item))
}

fn resemblance(stored: &ClusterIdentity, now: &ClusterIdentity) -> Resemblance {
    if !overlaps(&stored.authorities, &now.authorities) {
        Resemblance::None
    } else if overlaps(&stored.servers, &now.servers) {
        Resemblance::Same
    } else {
        Resemblance::Moved
    }
}

/// Either object can be deleted and made again, so one that matches is enough. `None` if a server
/// with another CA has shown neither.
fn is_same_cluster(stored: &ClusterIdentity, seen: &ClusterIdentity) -> Option<bool> {
    let matches = |stored: &Option<String>, seen: &Option<String>| {
        stored.as_ref().zip(seen.as_ref()).map(|(a, b)| a == b)
    };
    match (
        matches(&stored.service_uid, &seen.service_uid),
        matches(&stored.node_uid, &seen.node_uid),
    ) {
        (Some(true), _) | (_, Some(true)) => Some(true),
        (Some(false), _) => Some(false),
        _ if overlaps(&stored.authorities, &seen.authorities) => Some(true),
        _ => (seen.service_uid.is_some() || seen.node_uid.is_some()).then_some(false),
    }
}

const IN_DOUBT: &str = "the store was filled under another CA, and is withheld until the API server shows that this is the same cluster";

pub fn in_doubt() -> Reply {
    status::unavailable(IN_DOUBT)
}

/// Asks whichever server is there each time that may be another. It also asks after each change of
/// the CA bundle, so that the store knows every step of a rotation.
pub async fn watch(cache: Arc<Cache>) {
    let (cluster, mut link) = (&cache.cluster, cache.upstream.changes());
    let mut was_withheld = false;
    loop {
        let online = link.borrow_and_update().serves(&Credential::Node);
        let occasion = Some(cluster.occasion());
        if online {
            let known = cluster.checks.borrow().answered == occasion;
            let answered = known || Box::pin(cluster.check(&cache)).await.is_some();
            cluster.checks.send_modify(|checks| {
                if answered {
                    checks.answered.clone_from(&occasion);
                }
                checks.asked = occasion;
            });
        }
        let withheld = cluster.resemblance() == Resemblance::None;
        if !replace(&mut was_withheld, withheld) && withheld {
            tracing::warn!("{IN_DOUBT}");
        }
        let due = match withheld && online {
            true => Instant::now() + URGENT_INTERVAL,
            false => host::next_tick(INTERVAL),
        };
        tokio::select! {
            _ = link.changed() => {}
            () = cluster.wanted.notified() => {}
            () = sleep_until(due) => {}
        }
    }
}

impl ClusterCheck {
    pub(super) fn new(node: &str, store: Store, upstream: Arc<Upstream>) -> Self {
        Self {
            node: node.into(),
            store,
            upstream,
            checks: Default::default(),
            wanted: Notify::new(),
        }
    }

    /// Returns once what the current server says may be mixed with what is stored, or it cannot be
    /// reached.
    pub(super) async fn checked(&self) {
        // A new store belongs to whichever cluster answers, so its first lists need not wait.
        if !self.is_unclaimed() {
            self.until_asked(|| self.resemblance() != Resemblance::None)
                .await;
        }
    }

    /// Returns once a new store knows its cluster, as it must before it keeps a list.
    pub(super) async fn claimed(&self) {
        if self.is_unclaimed() {
            self.until_asked(|| true).await;
        }
    }

    fn is_unclaimed(&self) -> bool {
        self.checks.borrow().asked.is_none() && self.store.cluster() == ClusterIdentity::default()
    }

    /// Returns once the current server has been asked and `enough` holds, or it cannot be reached.
    async fn until_asked(&self, enough: impl Fn() -> bool) {
        let (mut checks, mut link) = (self.checks.subscribe(), self.upstream.changes());
        while link.borrow_and_update().serves(&Credential::Node) {
            let occasion = Some(self.occasion());
            if checks.borrow_and_update().asked != occasion {
                self.wanted.notify_one();
            } else if enough() {
                return;
            }
            tokio::select! {
                _ = checks.changed() => {}
                _ = link.changed() => {}
            }
        }
    }

    /// After a change of configuration the server gets every chance to speak before the store does.
    pub fn startup_timeout(&self, usual: StartupTimeout) -> StartupTimeout {
        if self.resemblance() == Resemblance::Same {
            usual
        } else {
            StartupTimeout::Full
        }
    }

    /// Whether what is stored may be served without the server's confirming it.
    pub async fn is_this_cluster(&self) -> bool {
        if self.resemblance() != Resemblance::Same {
            self.upstream
                .is_online(&Credential::Node, StartupTimeout::Full)
                .await;
            self.until_asked(|| true).await;
        }
        self.resemblance() != Resemblance::None
    }

    fn resemblance(&self) -> Resemblance {
        let now = self.configured();
        match &self.checks.borrow().answered {
            // A bad disk may keep the store's own record of it from following.
            Some(answered) => resemblance(&answered.configured, &now),
            None => resemblance(&self.store.cluster(), &now),
        }
    }

    fn occasion(&self) -> Occasion {
        Occasion {
            epoch: self.upstream.link().epoch,
            configured: self.configured(),
        }
    }

    fn configured(&self) -> ClusterIdentity {
        ClusterIdentity {
            authorities: self.upstream.authorities(),
            servers: self.upstream.servers(),
            ..ClusterIdentity::default()
        }
    }

    /// `None` if the server gave no answer.
    async fn check(&self, cache: &Cache) -> Option<()> {
        let stored = self.store.cluster();
        let mut seen = self.configured();
        if stored.node_uid.is_none() {
            let (service, node) = tokio::join!(self.service_uid(&cache.client), self.node_uid());
            (seen.service_uid, seen.node_uid) = (service?, node?);
        } else {
            seen.service_uid = self.service_uid(&cache.client).await?;
            if seen.service_uid.is_none() || seen.service_uid != stored.service_uid {
                seen.node_uid = self.node_uid().await?;
            }
        }
        if is_same_cluster(&stored, &seen)? {
            seen.service_uid = seen.service_uid.or(stored.service_uid);
            seen.node_uid = seen.node_uid.or(stored.node_uid);
            let was_withheld = !overlaps(&stored.authorities, &seen.authorities);
            self.store.set_cluster(seen);
            // Or a power cut would withhold again what is about to be served.
            if was_withheld {
                self.store.commit_cluster().await;
            }
            return Some(());
        }

        tracing::error!(
            "the API server belongs to a different cluster than the store; dropping everything stored"
        );
        let cleared = cache.forget_all();
        let store = self.store.clone();
        let relabel = tokio::spawn(async move {
            cleared.await;
            store.set_cluster(seen);
        });
        let _ = tokio::time::timeout(Duration::from_secs(5), relabel).await;
        Some(())
    }

    /// Asked as a list, whose version also spares most views their own check after a reconnect.
    async fn service_uid(&self, client: &Client) -> Option<Option<String>> {
        let path = Resource::services().path("default", "");
        let path = format!("{path}?fieldSelector=metadata.name%3Dkubernetes&limit=1");
        let request = Outgoing::get(&path, &MediaType::Metadata.accept_header(true));
        let (asked, epoch) = (Instant::now(), self.upstream.link().epoch);
        let reply = self.upstream.fetch(&Credential::Node, request).await.ok()?;
        if reply.status() != StatusCode::OK {
            return self.is_withheld(&reply).then_some(None);
        }
        let list: serde_json::Value = serde_json::from_slice(reply.body()).ok()?;
        // A server that has just started has not made its Service yet.
        let uid = list["items"][0]["metadata"]["uid"].as_str()?;
        let version = ListMeta::of(reply.body()).ok()?.version();
        client.saw_revision(version, asked, epoch);
        Some(Some(uid.into()))
    }

    async fn node_uid(&self) -> Option<Option<String>> {
        let request = Outgoing::get(
            &Resource::nodes().path("", &self.node),
            &MediaType::Metadata.accept_header(false),
        );
        let reply = self.upstream.fetch(&Credential::Node, request).await.ok()?;
        match reply.status() {
            StatusCode::OK => Some(Some(Object::parse(reply.body()).ok()?.metadata.uid.into())),
            StatusCode::NOT_FOUND => Some(None),
            _ => self.is_withheld(&reply).then_some(None),
        }
    }

    /// A server that has just started forbids falsely.
    fn is_withheld(&self, reply: &Reply) -> bool {
        reply.status() == StatusCode::FORBIDDEN && !self.upstream.ready_for().is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metadata([service, node, authority, server]: [&str; 4]) -> ClusterIdentity {
        let known = |uid: &str| (!uid.is_empty()).then(|| uid.to_owned());
        ClusterIdentity {
            service_uid: known(service),
            node_uid: known(node),
            authorities: vec![authority.into()],
            servers: vec![server.into()],
        }
    }

    #[test]
    fn only_another_cluster_counts_as_another() {
        let stored = metadata(["s", "n", "ca", "url"]);
        for (seen, same) in [
            (["s", "n2", "ca2", "url2"], Some(true)),
            (["s2", "n", "ca", "url"], Some(true)),
            (["s2", "n2", "ca", "url"], Some(false)),
            (["s2", "", "ca", "url"], Some(false)),
            (["", "n2", "ca", "url2"], Some(true)),
            (["", "n2", "ca2", "url"], Some(false)),
            (["", "", "ca", "url2"], Some(true)),
            (["", "", "ca2", "url"], None),
            (["", "", "ca2", "url2"], None),
        ] {
            assert_eq!(is_same_cluster(&stored, &metadata(seen)), same, "{seen:?}");
            assert_eq!(
                is_same_cluster(&ClusterIdentity::default(), &metadata(seen)),
                Some(true)
            );
        }
    }
}
