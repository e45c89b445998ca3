//! The other nodes on this node's LAN. Until the Node has the site label, this only watches for it.

mod listener;
mod members;
mod membership;
mod message;
mod peer;
mod publish;
mod report;
mod tls;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::{OnceCell, watch};
use tokio::time::sleep;

pub use members::PeerStatus;

use crate::api::object::mentions;
use crate::api::path::Resource;
use crate::api::request::Selection;
use crate::cache::{Cache, Delta, Lister, lister};
use crate::certs::Key;
use crate::node::Node;
use crate::policy::site::LABEL;
use crate::store::{PersistentMap, Store, Tier};
use crate::upstream::{Credential, Upstream};
use membership::Membership;
use tls::Identity;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Where to listen for peers.
#[derive(Clone, Copy)]
pub struct Settings {
    /// All addresses if there is none.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// For `holdfast status`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SiteStatus {
    pub name: String,
    /// The roster has this node with its present key.
    pub in_roster: bool,
    /// Why peers cannot dial this node.
    pub listener_fault: Option<String>,
    pub peers: Vec<PeerStatus>,
}

/// What the stored Node says.
#[derive(Default, PartialEq)]
struct OwnNode {
    site: Option<String>,
    /// Only those that we publish.
    annotations: Map<String, Value>,
}

pub struct Site {
    settings: Settings,
    node: Arc<Node>,
    cache: Arc<Cache>,
    store: Store,
    upstream: Arc<Upstream>,
    own: watch::Sender<OwnNode>,
    keys: OnceCell<Arc<PersistentMap<String>>>,
    membership: Mutex<Weak<Membership>>,
}

impl Site {
    pub fn new(
        settings: Settings,
        node: Arc<Node>,
        cache: Arc<Cache>,
        store: Store,
        upstream: Arc<Upstream>,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            node,
            cache,
            store,
            upstream,
            own: Default::default(),
            keys: Default::default(),
            membership: Default::default(),
        })
    }

    /// From now on takes part in whichever site the Node is labelled with.
    pub fn start(self: &Arc<Self>) {
        let site = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                never = site.follow_node() => match never {},
                never = site.follow_label() => match never {},
            }
        });
    }

    /// `None` if the node is in no site.
    pub fn status(&self) -> Option<SiteStatus> {
        let name = self.own.borrow().site.clone()?;
        let membership = self.membership.lock().upgrade();
        let status = membership
            .filter(|it| it.name == name)
            .map(|it| it.status());
        Some(status.unwrap_or(SiteStatus {
            name,
            ..SiteStatus::default()
        }))
    }

    async fn follow_node(&self) -> Infallible {
        let own = Selection::by_name("", &self.node.name);
        let mut lister = lister::observe(&self.cache, Resource::nodes(), own).await;
        loop {
            let parse = |json: &[u8]| {
                let mut ours = publish::ANNOTATIONS.iter().chain(&[LABEL]);
                ours.find(|key| mentions(json, key))?;
                Some(OwnNode::of(&serde_json::from_slice(json).ok()?))
            };
            let own = Box::pin(self.next_object(&mut lister, parse))
                .await
                .unwrap_or_default();
            (self.own).send_if_modified(|last| std::mem::replace(last, own) != *last);
        }
    }

    /// Waits for news of a list of one object, and parses that. `None` if the server says that it does not
    /// exist. A list that is lost or cannot be read is no news, so what was last known stands.
    async fn next_object<T: Send>(
        &self,
        lister: &mut Lister,
        parse: impl Fn(&[u8]) -> Option<T> + Sync,
    ) -> Option<T> {
        loop {
            lister.has_news().await;
            let mut news = None;
            let mut apply = |delta: Delta| match delta {
                Delta::Absent => news = None,
                Delta::Replace => news = Some(None),
                Delta::Object(_, json) => news = Some(json.and_then(&parse)),
            };
            if !self.node.is_of_this_cluster().await || lister.deltas(&mut apply).await.is_err() {
                sleep(RETRY_INTERVAL).await;
            } else if let Some(object) = news {
                return object;
            }
        }
    }

    async fn follow_label(&self) -> Infallible {
        let mut own = self.own.subscribe();
        loop {
            let site = own.borrow_and_update().site.clone();
            let work = async {
                match site.clone() {
                    Some(name) => Box::pin(Membership::run(self, name)).await,
                    None => {
                        let nothing = || publish::ANNOTATIONS.map(|key| (key, Value::Null)).into();
                        publish::keep(self, self.own.subscribe(), nothing).await
                    }
                }
            };
            tokio::select! {
                never = work => match never {},
                _ = own.wait_for(|own| own.site != site) => {}
            }
        }
    }

    /// The key is on flash before anybody learns of it. None is made offline, where no peer could learn of
    /// it, and it would replace one that only cannot be read just now.
    async fn identity(&self) -> Identity {
        let start = async || PersistentMap::start(&self.store, Tier::Boot, "site");
        let keys = self.keys.get_or_init(start).await;
        keys.loaded().await;
        loop {
            if let Some(identity) = keys.read(|all| Identity::parse(all.get("key")?)) {
                keys.commit().await;
                return identity;
            }
            let is_online = self.upstream.link().serves(&Credential::Node);
            match is_online.then(Key::generate) {
                Some(Ok(key)) => keys.insert("key", key.pem()),
                Some(Err(_)) | None => sleep(RETRY_INTERVAL).await,
            }
        }
    }
}

impl OwnNode {
    fn of(node: &Value) -> Self {
        let metadata = &node["metadata"];
        let published = |key: &str| Some((key.into(), metadata["annotations"].get(key)?.clone()));
        let site = metadata["labels"][LABEL]
            .as_str()
            .filter(|site| !site.is_empty());
        Self {
            site: site.map(String::from),
            annotations: publish::ANNOTATIONS
                .into_iter()
                .filter_map(published)
                .collect(),
        }
    }
}
