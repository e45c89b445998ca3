//! Makes sure that the store's contents are served only in the cluster that they came from.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Replica;
use crate::api::body::Reply;
use crate::api::form::Form;
use crate::api::list::ListMeta;
use crate::api::object::Object;
use crate::api::path::Resource;
use crate::api::status;
use crate::store::ClusterMarks;
use crate::uplink::{Credential, Outgoing, Patience};

const RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
struct Checks {
    /// The link's epoch when the server was last asked.
    epoch: u64,
    /// It has answered in this run.
    settled: bool,
}

#[derive(Default)]
pub struct Cluster(watch::Sender<Checks>);

/// How the configuration compares with the one that the store was filled under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Resemblance {
    Same,
    /// The CA was rotated or the server moved. The server settles it if it can be reached.
    Partial,
    /// Both differ, so nothing is served until the server has been asked.
    None,
}

fn overlaps(stored: &[String], now: &[String]) -> bool {
    stored.is_empty() || now.is_empty() || stored.iter().any(|item| now.contains(item))
}

fn resemblance(stored: &ClusterMarks, now: &ClusterMarks) -> Resemblance {
    match (
        overlaps(&stored.authorities, &now.authorities),
        overlaps(&stored.servers, &now.servers),
    ) {
        (true, true) => Resemblance::Same,
        (false, false) => Resemblance::None,
        _ => Resemblance::Partial,
    }
}

/// Either object can be deleted and made again, so one that matches is enough.
fn is_same_cluster(stored: &ClusterMarks, seen: &ClusterMarks) -> bool {
    let matches = |stored: &Option<String>, seen: &Option<String>| {
        stored.as_ref().zip(seen.as_ref()).map(|(a, b)| a == b)
    };
    match (
        matches(&stored.service_uid, &seen.service_uid),
        matches(&stored.node_uid, &seen.node_uid),
    ) {
        (Some(true), _) | (_, Some(true)) => true,
        (Some(false), _) => false,
        (None, Some(false)) => overlaps(&stored.authorities, &seen.authorities),
        (None, None) => resemblance(stored, seen) != Resemblance::None,
    }
}

pub fn in_doubt() -> Reply {
    status::unavailable(
        "the stored data is from another server and CA, and is withheld until the API server shows that this is the same cluster",
    )
}

/// Asks whichever server is there each time that may be another.
pub async fn watch(replica: Arc<Replica>) {
    if replica.resemblance() == Resemblance::None {
        tracing::warn!(
            "the store was filled from another server and CA; it is not served until the API server shows that this is the same cluster"
        );
    }
    let mut link = replica.uplink.changes();
    let mut settled_epoch = 0;
    while let Ok(epoch) = link
        .wait_for(|link| link.serves(&Credential::Node) && link.epoch != settled_epoch)
        .await
        .map(|link| link.epoch)
    {
        let settled = Box::pin(replica.check_cluster()).await.is_some();
        replica.cluster.0.send_modify(|checks| {
            *checks = Checks {
                epoch,
                settled: settled || checks.settled,
            }
        });
        if settled {
            settled_epoch = epoch;
        } else {
            let _ = tokio::time::timeout(RETRY, link.wait_for(|link| link.epoch != epoch)).await;
        }
    }
}

impl Replica {
    /// Returns once the current server has been asked, or cannot be.
    pub(super) async fn cluster_checked(&self) {
        let (mut checks, mut link) = (self.cluster.0.subscribe(), self.uplink.changes());
        loop {
            let now = *link.borrow_and_update();
            if checks.borrow_and_update().epoch == now.epoch || !now.serves(&Credential::Node) {
                return;
            }
            tokio::select! {
                _ = checks.changed() => {}
                _ = link.changed() => {}
            }
        }
    }

    /// After a change of configuration the server gets every chance to speak before the store does.
    pub(super) fn cluster_patience(&self, usual: Patience) -> Patience {
        if self.resemblance() == Resemblance::Same {
            usual
        } else {
            Patience::Full
        }
    }

    /// Whether what is stored may be served without the server's confirming it.
    pub async fn is_this_cluster(&self) -> bool {
        if self.resemblance() != Resemblance::Same {
            self.uplink
                .is_online(&Credential::Node, Patience::Full)
                .await;
            self.cluster_checked().await;
        }
        self.resemblance() != Resemblance::None
    }

    fn resemblance(&self) -> Resemblance {
        if self.cluster.0.borrow().settled {
            Resemblance::Same
        } else {
            resemblance(&self.store.cluster(), &self.configured())
        }
    }

    fn configured(&self) -> ClusterMarks {
        ClusterMarks {
            authorities: self.uplink.authorities(),
            servers: self.uplink.servers(),
            ..ClusterMarks::default()
        }
    }

    /// `None` if the server gave no answer.
    async fn check_cluster(self: &Arc<Self>) -> Option<()> {
        let stored = self.store.cluster();
        let mut seen = self.configured();
        seen.service_uid = self.service_uid().await?;
        let service_matches = seen.service_uid.is_some() && seen.service_uid == stored.service_uid;
        if !service_matches || stored.node_uid.is_none() {
            seen.node_uid = self.node_uid().await?;
        }
        if is_same_cluster(&stored, &seen) {
            seen.service_uid = seen.service_uid.or(stored.service_uid);
            seen.node_uid = seen.node_uid.or(stored.node_uid);
            self.store.set_cluster(seen);
            return Some(());
        }

        tracing::error!(
            "the API server belongs to a different cluster than the store; dropping everything stored"
        );
        let cleared = self.forget_all();
        let store = self.store.clone();
        let relabel = tokio::spawn(async move {
            cleared.await;
            store.set_cluster(seen);
        });
        let _ = tokio::time::timeout(Duration::from_secs(5), relabel).await;
        Some(())
    }

    /// Asked as a list, whose version also spares most views their own check after a reconnect.
    async fn service_uid(&self) -> Option<Option<String>> {
        let path = Resource::services().path("default", "");
        let path = format!("{path}?fieldSelector=metadata.name%3Dkubernetes&limit=1");
        let request = Outgoing::get(&path, &Form::Metadata.media_type(true));
        let (asked, epoch) = (Instant::now(), self.uplink.link().epoch);
        let reply = self.uplink.fetch(&Credential::Node, request).await.ok()?;
        if reply.status() != StatusCode::OK {
            return self.is_withheld(&reply).then_some(None);
        }
        let list: serde_json::Value = serde_json::from_slice(reply.body()).ok()?;
        // A server that has just started has not made its Service yet.
        let uid = list["items"][0]["metadata"]["uid"].as_str()?;
        let version = ListMeta::of(reply.body()).ok()?.version();
        self.pacing.saw_revision(version, asked, epoch);
        Some(Some(uid.into()))
    }

    async fn node_uid(&self) -> Option<Option<String>> {
        let request = Outgoing::get(
            &Resource::core("nodes").path("", &self.node),
            &Form::Metadata.media_type(false),
        );
        let reply = self.uplink.fetch(&Credential::Node, request).await.ok()?;
        match reply.status() {
            StatusCode::OK => Some(Some(Object::parse(reply.body()).ok()?.metadata.uid.into())),
            StatusCode::NOT_FOUND => Some(None),
            _ => self.is_withheld(&reply).then_some(None),
        }
    }

    /// A server that has just started forbids falsely.
    fn is_withheld(&self, reply: &Reply) -> bool {
        reply.status() == StatusCode::FORBIDDEN && !self.uplink.ready_for().is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marks([service, node, authority, server]: [&str; 4]) -> ClusterMarks {
        let known = |uid: &str| (!uid.is_empty()).then(|| uid.to_owned());
        ClusterMarks {
            service_uid: known(service),
            node_uid: known(node),
            authorities: vec![authority.into()],
            servers: vec![server.into()],
        }
    }

    #[test]
    fn only_another_cluster_counts_as_another() {
        let stored = marks(["s", "n", "ca", "url"]);
        for (seen, same) in [
            (["s", "n2", "ca2", "url2"], true),
            (["s2", "n", "ca", "url"], true),
            (["s2", "n2", "ca", "url"], false),
            (["s2", "", "ca", "url"], false),
            (["", "n2", "ca", "url2"], true),
            (["", "n2", "ca2", "url"], false),
            (["", "", "ca2", "url"], true),
            (["", "", "ca2", "url2"], false),
        ] {
            assert_eq!(is_same_cluster(&stored, &marks(seen)), same, "{seen:?}");
            assert!(is_same_cluster(&ClusterMarks::default(), &marks(seen)));
        }
    }
}
