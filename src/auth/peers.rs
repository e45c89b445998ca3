//! Who may act as the node by sending no credentials.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::host::Peer;

/// One item of `--lend-node-identity`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllowedPeer {
    User(u32),
    /// The allowed users, inside pods too.
    Pods,
    /// Every process on this host.
    Anyone,
}

impl FromStr for AllowedPeer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "pods" => Ok(Self::Pods),
            "anyone" => Ok(Self::Anyone),
            uid => uid
                .parse()
                .map(Self::User)
                .map_err(|_| "expected a numeric uid, `pods` or `anyone`".into()),
        }
    }
}

pub struct PeerAuthenticator {
    allowed_peers: Vec<AllowedPeer>,
    by_uid_alone: AtomicBool,
}

impl PeerAuthenticator {
    pub fn new(own_uid: u32, others: &[AllowedPeer]) -> Self {
        Self {
            allowed_peers: [&[AllowedPeer::User(0), AllowedPeer::User(own_uid)], others].concat(),
            by_uid_alone: AtomicBool::new(false),
        }
    }

    /// Whether the last loan was to a socket that may have been a pod's, though pods may not borrow.
    pub fn is_by_uid_alone(&self) -> bool {
        self.by_uid_alone.load(Relaxed)
    }

    /// Whether it takes more than the uid to decide. Users who were named may not know kubelet's
    /// secret, so for them the kernel's word must do.
    pub fn depends_on_place(&self, peer: &Peer) -> bool {
        let widens =
            |borrower: &AllowedPeer| matches!(borrower, AllowedPeer::Pods | AllowedPeer::Anyone);
        peer.is_privileged() && !self.allowed_peers.iter().any(widens)
    }

    /// Where nothing tells a pod's socket from the host's, the uid decides.
    pub fn check(&self, peer: Option<&Peer>) -> Result<(), String> {
        let allows = |borrower: AllowedPeer| self.allowed_peers.contains(&borrower);
        let who = match peer {
            None => return Err("this request has no credentials, and the node's identity is lent only to processes on its own host".into()),
            Some(_) if allows(AllowedPeer::Anyone) => return Ok(()),
            Some(Peer { uid, .. }) if !allows(AllowedPeer::User(*uid)) => format!("uid {uid}"),
            Some(Peer { in_pod: Some(true), .. }) if !allows(AllowedPeer::Pods) => "pods".into(),
            Some(Peer { in_pod, .. }) => {
                self.by_uid_alone.store(in_pod.is_none() && !allows(AllowedPeer::Pods), Relaxed);
                return Ok(());
            }
        };
        Err(format!(
            "this request has no credentials, and the node's identity is not lent to {who}; send a bearer token, or see --lend-node-identity"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_and_the_agents_user_outside_pods_unless_widened() {
        for (flag, uid, in_pod, lent) in [
            ("", 0, Some(false), true),
            ("", 900, None, true),
            ("", 1000, Some(false), false),
            ("", 0, Some(true), false),
            ("1000", 1000, Some(false), true),
            ("1000", 1000, Some(true), false),
            ("pods", 0, Some(true), true),
            ("pods", 1000, Some(true), false),
            ("anyone", 1000, Some(true), true),
        ] {
            let peers = PeerAuthenticator::new(900, &Vec::from_iter(flag.parse().ok()));
            let inode = 1;
            let checked = peers.check(Some(&Peer { uid, in_pod, inode }));
            assert_eq!(checked.is_ok(), lent, "{flag} {uid} {in_pod:?}");
            assert_eq!(peers.is_by_uid_alone(), in_pod.is_none());
            assert!(peers.check(None).is_err());
        }
    }
}
