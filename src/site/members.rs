//! The roster, and what has been heard of each peer on it. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::message::Report;
use crate::node::{self, Presence};
use crate::policy::site::{MAX_MEMBERS, Member, Roster, Testimony};

#[derive(Debug, Default, PartialEq)]
pub struct Members {
    /// This node's entry. Without one it has no peers, since none would accept it.
    own: Option<Member>,
    peers: BTreeMap<String, Peer>,
    roll_call: String,
}

#[derive(Debug, Default, PartialEq)]
struct Peer {
    member: Member,
    /// `None` until it has had the time to be heard.
    is_heard: Option<bool>,
    /// Its last, and the address from which that came.
    report: Option<(Report, IpAddr)>,
    /// Why it could not be reached, or its last connection ended.
    fault: Option<String>,
}

pub enum Event {
    Reported(Report, IpAddr),
    Failed(String),
    FellSilent,
}

/// For `holdfast status`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerStatus {
    pub node: String,
    /// `None` in the first seconds.
    pub heard: Option<bool>,
    /// Where it was last heard, or else is looked for.
    pub address: Option<SocketAddr>,
    /// `None` unless it is heard.
    pub has_cloud: Option<bool>,
    /// Why it is not heard.
    pub cause: Option<String>,
}

impl Members {
    /// What was heard of a peer stands for as long as it keeps its key.
    pub fn set_roster(&mut self, mut roster: Roster, node: &str, key: &str) {
        self.own = roster.members.remove(node).filter(|own| own.key == key);
        self.roll_call = roster.roll_call;
        let mut before = std::mem::take(&mut self.peers);
        let members = roster.members.into_iter().take(MAX_MEMBERS);
        for (name, member) in members.filter(|_| self.own.is_some()) {
            let known = before
                .remove(&name)
                .filter(|it| it.member.key == member.key);
            self.peers.insert(
                name,
                Peer {
                    member,
                    ..known.unwrap_or_default()
                },
            );
        }
    }

    /// Returns whether the peer is heard, if that is news.
    pub fn note(&mut self, name: &str, event: Event) -> Option<bool> {
        let peer = self.peers.get_mut(name)?;
        let before = peer.is_heard;
        match event {
            Event::Reported(report, from) => {
                (peer.is_heard, peer.report, peer.fault) = (Some(true), Some((report, from)), None);
            }
            Event::Failed(cause) => peer.fault = Some(cause),
            Event::FellSilent => peer.is_heard = Some(false),
        }
        peer.is_heard.filter(|_| peer.is_heard != before)
    }

    pub fn own(&self) -> Option<&Member> {
        self.own.as_ref()
    }

    /// By the peers' names.
    pub fn keys(&self) -> BTreeMap<String, String> {
        let peers = self.peers.iter();
        peers
            .map(|(name, peer)| (name.clone(), peer.member.key.clone()))
            .collect()
    }

    /// Where a peer may be: by the roster, by our own memory, and by those that we hear.
    pub fn candidates(&self, name: &str) -> BTreeSet<SocketAddr> {
        let Some(peer) = self.peers.get(name) else {
            return BTreeSet::new();
        };
        let told = self
            .heard()
            .filter_map(|(_, report, _)| report.peers.get(name));
        let last = peer.report.as_ref().map(|(_, from)| from);
        let all = peer.member.addresses.iter().chain(last).chain(told);
        all.map(|&address| (address, peer.member.port).into())
            .collect()
    }

    pub fn addresses(&self) -> BTreeMap<String, IpAddr> {
        self.heard()
            .map(|(name, _, from)| (name.clone(), from))
            .collect()
    }

    fn heard(&self) -> impl Iterator<Item = (&String, &Report, IpAddr)> {
        self.peers.iter().filter_map(|(name, peer)| {
            let (report, from) = peer
                .report
                .as_ref()
                .filter(|_| peer.is_heard == Some(true))?;
            Some((name, report, *from))
        })
    }

    /// `None` until each peer has had the time to be heard.
    pub fn testimony(&self) -> Option<Testimony> {
        let hears = self
            .peers
            .iter()
            .map(|(name, peer)| Some((name.clone(), peer.is_heard?)));
        Some(Testimony {
            hears: hears.collect::<Option<_>>()?,
            roll_call: self.roll_call.clone(),
        })
    }

    pub fn for_services(&self) -> node::Peers {
        let peers = self.peers.iter();
        peers
            .map(|(name, peer)| (name.clone(), peer.for_services()))
            .collect()
    }

    pub fn statuses(&self) -> Vec<PeerStatus> {
        self.peers
            .iter()
            .map(|(name, peer)| peer.status(name))
            .collect()
    }
}

impl Peer {
    fn for_services(&self) -> node::Peer {
        let report = self.report.as_ref().map(|(report, _)| report);
        let was_behind = report.is_some_and(|it| !it.has_cloud || it.is_catching_up);
        let pods = report.and_then(|report| report.pods.clone());
        let (presence, cloud_is_behind) = match self.is_heard {
            Some(true) => (pods.map_or(Presence::Unknown, Presence::Heard), was_behind),
            // One that the cloud still hears may only be behind a firewall, and its pods within reach.
            Some(false) => (Presence::Silent, was_behind || self.member.dead),
            None => (Presence::Unknown, false),
        };
        node::Peer {
            bound: self.member.pods.clone(),
            presence,
            cloud_is_behind,
        }
    }

    fn status(&self, name: &str) -> PeerStatus {
        let (report, from) = self
            .report
            .as_ref()
            .map(|(report, from)| (report, from))
            .unzip();
        let is_heard = self.is_heard == Some(true);
        let address = from.or(self.member.addresses.first());
        PeerStatus {
            node: name.into(),
            heard: self.is_heard,
            address: address.map(|&address| (address, self.member.port).into()),
            has_cloud: report.filter(|_| is_heard).map(|report| report.has_cloud),
            cause: self.fault.clone().filter(|_| !is_heard),
        }
    }
}
