//! This node's part in one site: it follows the roster, and keeps a task for each peer on it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::members::{Event, Members};
use super::tls::{Identity, Stream};
use super::{Site, SiteStatus, listener, peer, publish, report};
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Lister, lister};
use crate::node::Node;
use crate::policy::site::{
    KEY, PORT, ROSTER_FILE, ROSTER_NAMESPACE, Roster, TESTIMONY, roster_name,
};

pub struct Membership {
    pub name: String,
    pub node: Arc<Node>,
    pub identity: Identity,
    pub members: watch::Sender<Members>,
    /// This node's own, as it is sent.
    pub report: watch::Sender<Bytes>,
    /// By the peers' names.
    pub tasks: Mutex<BTreeMap<String, PeerTask>>,
    pub listener_fault: Mutex<Option<String>>,
}

/// Dropping it closes the peer's connection.
pub struct PeerTask {
    pub key: String,
    pub inbound: mpsc::Sender<Stream>,
    _task: JoinSet<()>,
}

/// Leaves the site when the Node's label has changed, and so [`Membership::run`] is dropped.
struct Leaving<'a>(&'a Site, Arc<Membership>, Lister);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        let Self(site, membership, roster) = self;
        membership.set_roster(Roster::default());
        // The agent may only be stopping.
        if site.own.borrow().site.as_ref() != Some(&membership.name) {
            tracing::info!("this node has left site {}", membership.name);
            roster.clone().discard();
        }
    }
}

impl Membership {
    pub async fn run(site: &Site, name: String) -> Infallible {
        let config_maps = Resource::core("configmaps");
        let selection = Selection::by_name(ROSTER_NAMESPACE, &roster_name(&name));
        let mut rosters =
            lister::observe(&site.cache, config_maps.clone(), selection.clone()).await;
        let this = Arc::new(Self {
            name,
            node: site.node.clone(),
            identity: site.identity().await,
            members: Default::default(),
            report: Default::default(),
            tasks: Default::default(),
            listener_fault: Default::default(),
        });
        *site.membership.lock() = Arc::downgrade(&this);
        let _leaving = Leaving(site, this.clone(), rosters.clone());
        let reporting = report::start(&this).await;
        let following = async {
            loop {
                let roster = site.next_object(&mut rosters, parse_roster).await;
                this.set_roster(roster.filter(|it| it.site == this.name).unwrap_or_default());
            }
        };
        let annotations = || this.annotations(site.settings.port);
        tokio::select! {
            never = following => never,
            never = reporting => never,
            never = listener::run(&this, site.settings) => never,
            never = publish::keep(site, this.members.subscribe(), annotations) => never,
            never = lister::keep_followed(site.cache.clone(), config_maps, selection) => never,
        }
    }

    fn set_roster(self: &Arc<Self>, roster: Roster) {
        let (node, key) = (&self.node.name, &self.identity.public);
        self.change(|members| members.set_roster(roster, node, key));
        let (keys, mut tasks) = (self.members.borrow().keys(), self.tasks.lock());
        tasks.retain(|name, task| keys.get(name) == Some(&task.key));
        for (name, key) in keys {
            tasks.entry(name.clone()).or_insert_with(|| {
                let (inbound, connections) = mpsc::channel(1);
                let task = peer::keep(self.clone(), name, key.clone(), connections);
                PeerTask {
                    key,
                    inbound,
                    _task: JoinSet::from_iter([task]),
                }
            });
        }
    }

    pub fn note(&self, peer: &str, event: Event) {
        let mut news = None;
        self.change(|members| news = members.note(peer, event));
        match news {
            Some(true) => tracing::info!(event = "peer-heard", "peer {peer} is heard"),
            Some(false) => tracing::warn!(
                event = "peer-silent",
                "peer {peer} is silent; see `holdfast status`"
            ),
            None => {}
        }
    }

    fn change(&self, change: impl FnOnce(&mut Members)) {
        self.members.send_modify(change);
        let peers = self.members.borrow().for_services();
        (self.node.peers).send_if_modified(|last| std::mem::replace(last, peers) != *last);
    }

    /// After a restart the last testimony stands until there is a new one.
    fn annotations(&self, port: u16) -> Vec<(&'static str, Value)> {
        let members = self.members.borrow();
        let testimony = members.own().and(members.testimony());
        let testimony = testimony.map(|it| (TESTIMONY, json!(it).to_string()));
        let all = [
            (KEY, self.identity.public.clone()),
            (PORT, port.to_string()),
        ];
        all.into_iter()
            .chain(testimony)
            .map(|(key, value)| (key, value.into()))
            .collect()
    }

    pub fn status(&self) -> SiteStatus {
        let members = self.members.borrow();
        SiteStatus {
            name: self.name.clone(),
            in_roster: members.own().is_some(),
            listener_fault: self.listener_fault.lock().clone(),
            peers: members.statuses(),
        }
    }
}

fn parse_roster(config_map: &[u8]) -> Option<Roster> {
    let config_map: Value = serde_json::from_slice(config_map).ok()?;
    serde_json::from_str(config_map["data"][ROSTER_FILE].as_str()?).ok()
}
