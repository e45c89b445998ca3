//! What views and records store about themselves, and when that keeps them from being served.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::failure::Refusal;
use crate::api::Version;
use crate::api::body::Reply;
use crate::auth::Identity;

/// A restarting server gives false 403s for minutes.
const DENIAL_PERIOD: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EntryMetadata {
    /// The server has gone back in time, so this may be of a history that it has lost.
    #[serde(rename = "doubted", skip_serializing_if = "std::ops::Not::not")]
    pub invalidated: bool,
    /// Its identity was refused something else, and the server has not said since that it may read this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unreviewed: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    outdated: Vec<Outdated>,
    /// When the server last confirmed it, by the server's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmed: Option<u64>,
    /// A watch kept it current for as long as the link was up, which is later than `confirmed`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub followed: bool,
    /// When it was last asked for, counted in uses.
    pub used: u64,
    /// A pod has needed it, so it leaves when none does.
    pub for_pods: bool,
    /// What the server last said in its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Box<Refusal>>,
    #[serde(skip)]
    denied_since: Option<Instant>,
}

/// A reader has written or been told something newer.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Outdated {
    reader: Identity,
    /// The version of that, or the highest if it is unknown.
    until: Version,
    /// When, counted in uses.
    #[serde(skip)]
    since: u64,
}

/// What a 403 calls for.
#[derive(Debug, PartialEq, Eq)]
pub enum Denial {
    Suspend,
    AlreadySuspended,
    Delete,
}

impl EntryMetadata {
    /// `ready_for` is how long the server has been ready.
    pub fn deny(&mut self, reply: &Reply, ready_for: Duration, now: Instant) -> Denial {
        let denied_for = now - *self.denied_since.get_or_insert(now);
        let before = self.refusal.replace(Box::new(Refusal::of(reply)));
        if denied_for.min(ready_for) >= DENIAL_PERIOD {
            Denial::Delete
        } else if before.is_some_and(|before| before.code == reply.status()) {
            Denial::AlreadySuspended
        } else {
            Denial::Suspend
        }
    }

    pub fn is_denied(&self) -> bool {
        (self.refusal.as_ref()).is_some_and(|refusal| refusal.code == 403)
    }

    /// Replaces the refusal, and returns whether that changes what is served.
    pub fn answered(&mut self, refusal: Option<Refusal>) -> bool {
        self.denied_since = None;
        let was_unreviewed = std::mem::take(&mut self.unreviewed);
        std::mem::replace(&mut self.refusal, refusal.map(Box::new)) != self.refusal
            || was_unreviewed
    }

    /// `until` is the version that the reader has had, if that is known.
    pub fn outdate(&mut self, reader: &Identity, until: Option<Version>, now: u64) {
        let earlier = self.outdated.extract_if(.., |it| it.reader == *reader);
        let until = (earlier.map(|it| it.until)).fold(until.unwrap_or(Version::MAX), Version::max);
        self.outdated.push(Outdated {
            reader: reader.clone(),
            until,
            since: now,
        });
    }

    /// Takes in that it holds the server's latest state as of `asked`, counted in uses. Returns
    /// whether that is a change.
    pub fn caught_up(&mut self, asked: u64) -> bool {
        self.outdated.extract_if(.., |it| it.since < asked).count() > 0
    }

    /// Whether it is outdated for some reader, now that it is at `version`.
    pub fn is_outdated(&self, version: Version) -> bool {
        self.outdated.iter().any(|it| version < it.until)
    }

    pub fn is_outdated_for(&self, reader: &Identity, version: Version) -> bool {
        (self.outdated.iter()).any(|it| it.reader == *reader && version < it.until)
    }

    /// Why it cannot stand in for the server. What a boot `needs` is better than nothing, even so.
    pub fn withheld(
        &self,
        reader: &Identity,
        version: Version,
        needed: bool,
    ) -> Option<&'static str> {
        if self.is_outdated_for(reader, version) && !(needed && *reader == Identity::Node) {
            Some("the stored answer is older than what this caller has since written or read")
        } else if needed {
            None
        } else if self.unreviewed {
            Some("this caller was refused something, and its rights have not been checked since")
        } else {
            (self.invalidated)
                .then_some("the stored answer may be from before the cluster was restored")
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::StatusCode;

    use super::*;
    use crate::api::status;

    #[test]
    fn it_is_outdated_for_its_reader_alone_until_it_has_the_version_or_a_later_list() {
        let pod = Identity::User {
            name: "pod".into(),
            digest: "".into(),
        };
        let mut metadata = EntryMetadata::default();
        metadata.outdate(&pod, Some(7), 1);
        assert!(metadata.withheld(&pod, 6, true).is_some());
        assert_eq!(metadata.withheld(&pod, 7, false), None);
        assert_eq!(metadata.withheld(&Identity::Node, 6, false), None);

        metadata.outdate(&pod, None, 3);
        metadata.outdate(&pod, Some(8), 5);
        assert!(!metadata.caught_up(4) && metadata.is_outdated(100));
        assert!(metadata.caught_up(6) && !metadata.is_outdated(0));
    }

    #[test]
    fn only_a_ready_server_that_denies_for_ten_minutes_deletes() {
        let (mut metadata, start, forbidden) = (
            EntryMetadata::default(),
            Instant::now(),
            status::json_reply(StatusCode::FORBIDDEN, "no"),
        );
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let deny = |metadata: &mut EntryMetadata, at: u64, ready_for: u64| {
            metadata.deny(&forbidden, minutes(ready_for), start + minutes(at))
        };
        assert_eq!(deny(&mut metadata, 0, 100), Denial::Suspend);
        assert_eq!(deny(&mut metadata, 9, 109), Denial::AlreadySuspended);
        assert_eq!(deny(&mut metadata, 11, 1), Denial::AlreadySuspended);
        assert_eq!(
            metadata.refusal.as_ref().unwrap().reply().body(),
            forbidden.body()
        );

        assert!(metadata.answered(None));
        assert_eq!(deny(&mut metadata, 30, 20), Denial::Suspend);
        assert_eq!(deny(&mut metadata, 40, 30), Denial::Delete);
    }
}
