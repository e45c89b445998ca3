//! What a rollout reads of a pod that a DaemonSet owns.

use std::collections::BTreeMap;

use crate::controller::node::Truth;
use crate::policy::PULL_FOR;

/// Its label names the revision that a DaemonSet's pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// The DaemonSet's UID.
    pub set: Box<str>,
    pub revision: Box<str>,
    /// It only pulls that revision's images.
    pub is_pull: bool,
    pub has_images: bool,
    pub has_ended: bool,
    /// The status and the message of each of its conditions for OTA, by type.
    pub conditions: Vec<(&'static str, Truth, Box<str>)>,
}

impl Member {
    /// The revision, and whether it is a pull pod's.
    pub fn revision_in(labels: &BTreeMap<Box<str>, Box<str>>) -> (Box<str>, bool) {
        let pull = labels.get(PULL_FOR);
        let revision = pull.or(labels.get(REVISION_LABEL));
        (revision.cloned().unwrap_or_default(), pull.is_some())
    }
}
