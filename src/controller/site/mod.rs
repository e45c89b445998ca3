//! Keeps each site's roster, and tells a dead node from one that is cut off by what its peers say.

mod marks;
mod roster;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::warn;

pub use marks::has_marked_node;
pub use witnesses::Silence;

use super::Context;
use super::api::{Api, Error};
use super::cache::Change;
use super::events::Severity;
use super::node::Node;
use super::reflector::{WatchEvent, list_and_watch};
use super::standing::silent_since;
use crate::policy::site::{ROSTER_NAMESPACE, ROSTER_PREFIX, roster_name};
use roster::Stored;
use witnesses::{Finding, Witnesses};

/// The changes of this long are looked at together.
const INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const CONCURRENT_SITES: usize = 8;

/// The stored rosters, by name.
#[derive(Default)]
struct Rosters {
    all: HashMap<String, Stored>,
    changed: BTreeSet<String>,
    is_listed: bool,
}

#[derive(Default)]
struct Site {
    /// By name.
    nodes: BTreeSet<String>,
    witnesses: Witnesses,
    /// What the last review found, as far as the roster shows it.
    findings: Vec<Finding>,
    /// A Node, a pod or the roster has changed since.
    is_dirty: bool,
    retry_at: Option<Instant>,
}

struct Sites<'a> {
    context: &'a Context,
    patience: Option<Duration>,
    rosters: &'a Mutex<Rosters>,
}

fn config_maps() -> String {
    format!("/api/v1/namespaces/{ROSTER_NAMESPACE}/configmaps")
}

/// `patience` is how long a majority must not have heard a silent node before its autonomy ends.
pub async fn run(context: &Context, patience: Option<Duration>) -> Infallible {
    let (rosters, path) = (&Mutex::<Rosters>::default(), config_maps());
    let sites = Sites {
        context,
        patience,
        rosters,
    };
    tokio::select! {
        never = list_and_watch(&context.api, &path, "", |seen| rosters.lock().see(seen)) => never,
        never = sites.keep() => never,
    }
}

/// For `uninstall`.
pub async fn remove_rosters(api: &Api) -> Result<(), Error> {
    let path = format!(
        "{}?labelSelector=app.kubernetes.io/managed-by%3D{}",
        config_maps(),
        super::NAME
    );
    api.delete::<IgnoredAny>(&path, &json!({})).await.map(drop)
}

impl Rosters {
    fn see(&mut self, seen: WatchEvent<Stored>) {
        match seen {
            WatchEvent::Listing => {
                self.changed
                    .extend(std::mem::take(&mut self.all).into_keys());
                self.is_listed = false;
            }
            WatchEvent::Listed => self.is_listed = true,
            WatchEvent::Applied(stored) if stored.name.starts_with(ROSTER_PREFIX) => {
                self.changed.insert(stored.name.clone());
                self.all.insert(stored.name.clone(), stored);
            }
            WatchEvent::Applied(_) => {}
            WatchEvent::Deleted(stored) => self
                .changed
                .extend(self.all.remove(&stored.name).map(|it| it.name)),
        }
    }
}

impl Sites<'_> {
    async fn keep(&self) -> Infallible {
        let (cache, changes) = (&self.context.cache, self.context.cache.subscribe());
        // By the names of their rosters. Nodes that have marks and no site are kept under the empty name.
        let mut sites = BTreeMap::<String, Site>::new();
        let mut site_of = HashMap::<String, String>::new();
        loop {
            while let Some(Change::Node(name) | Change::Pods(name)) = changes.next().now_or_never()
            {
                if let Some(site) = site_of
                    .remove(&name)
                    .and_then(|roster| sites.get_mut(&roster))
                {
                    site.nodes.remove(&name);
                    site.is_dirty = true;
                }
                let node = cache.node(&name).unwrap_or_default();
                if let Some(roster) = node
                    .site()
                    .map(roster_name)
                    .or(has_marked_node(&node).then(String::new))
                {
                    let site = sites.entry(roster.clone()).or_default();
                    site.nodes.insert(name.clone());
                    site.is_dirty = true;
                    site_of.insert(name, roster);
                }
            }
            for roster in std::mem::take(&mut self.rosters.lock().changed) {
                sites.entry(roster).or_default().is_dirty = true;
            }
            let reconcile = |(name, site)| self.reconcile(name, site);
            stream::iter(&mut sites)
                .for_each_concurrent(CONCURRENT_SITES, reconcile)
                .await;
            sites.retain(|_, site| site.is_dirty || !site.nodes.is_empty());
            sleep(INTERVAL).await;
        }
    }

    async fn reconcile(&self, name: &String, site: &mut Site) {
        if !self.rosters.lock().is_listed || site.retry_at.is_some_and(|at| Instant::now() < at) {
            return;
        }
        let outcome = self.try_reconcile(name, site).await;
        site.is_dirty = outcome.is_err();
        site.retry_at = outcome
            .err()
            .filter(|cause| !cause.is_stale())
            .map(|cause| {
                warn!("cannot update roster {name:?} or its nodes: {cause}");
                Instant::now() + RETRY_INTERVAL
            });
    }

    async fn try_reconcile(&self, name: &str, site: &mut Site) -> Result<(), Error> {
        let mut nodes = Vec::from_iter(
            site.nodes
                .iter()
                .filter_map(|it| self.context.cache.node(it)),
        );
        // One may have moved to another site while an earlier site was being written.
        nodes.retain(|node| node.site().map(roster_name).unwrap_or_default() == name);
        if !site.is_dirty && nodes.iter().all(|node| silent_since(node).is_none()) {
            return Ok(());
        }
        let called = site.witnesses.roll_call();
        let findings = match name {
            "" => vec![Finding::default(); nodes.len()],
            _ => site
                .witnesses
                .review(&nodes, self.patience, Timestamp::now()),
        };
        site.is_dirty |= findings != site.findings || called != site.witnesses.roll_call();
        site.findings = findings;
        // The marks go first, while what they rest on is fresh. One that fails must not hold up the roster.
        let mut outcome = Ok(());
        for (node, finding) in nodes.iter().zip(&site.findings).filter(|_| site.is_dirty) {
            outcome = outcome.and(marks::write(self.context, node, *finding, nodes.len()).await);
        }
        if site.is_dirty && !name.is_empty() {
            self.write_roster(name, site, &nodes).await?;
        }
        outcome
    }

    async fn write_roster(
        &self,
        name: &str,
        site: &Site,
        nodes: &[Arc<Node>],
    ) -> Result<(), Error> {
        let (
            Context {
                api, cache, events, ..
            },
            path,
        ) = (self.context, format!("{}/{name}", config_maps()));
        let stored = self.rosters.lock().all.get(name).cloned();
        let Some(label) = nodes.first().and_then(|node| node.site()) else {
            return match stored {
                Some(_) => api.delete::<IgnoredAny>(&path, &json!({})).await.map(drop),
                None => Ok(()),
            };
        };
        let roll_call = site
            .witnesses
            .roll_call()
            .or(stored.as_ref().map(|it| it.roll_call.clone()));
        let (text, fault) = roster::text(
            cache,
            label,
            nodes,
            &site.findings,
            roll_call.unwrap_or_default(),
        );
        let _: IgnoredAny = match stored {
            Some(stored) if stored.holds(&text) => return Ok(()),
            Some(stored) => {
                api.update(
                    &path,
                    &roster::config_map(name, Some(&stored.version), &text),
                )
                .await?
            }
            None => {
                api.create(&config_maps(), &roster::config_map(name, None, &text))
                    .await?
            }
        };
        if let Some(fault) = fault {
            let message = format!("{fault}, so its nodes have no peers. Split it");
            warn!("{message}");
            nodes
                .iter()
                .for_each(|node| events.node(node, Severity::Warning, "SiteTooLarge", &message));
        }
        Ok(())
    }
}
