//! Removes what an identity has stored once nobody is left who could read it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::{Cache, entry};
use crate::auth::Identity;

/// For an identity that has no pod here to go by. Its client may be about to present a new token.
const GRACE: Duration = Duration::from_secs(600);

/// Since when each identity has had neither a pod nor a token.
#[derive(Default)]
pub struct Orphans(HashMap<Identity, Instant>);

impl Orphans {
    /// `accounts` are the service accounts of the node's pods, and `departed` those of pods that
    /// have just left, as user names.
    pub async fn collect(
        &mut self,
        cache: &Cache,
        accounts: &HashSet<String>,
        departed: &HashSet<String>,
    ) {
        let auth = &cache.auth;
        let with_tokens = auth.identities().await;
        let mut identities = entry::identities(cache);
        identities.extend(auth.grants.identities());
        identities.extend(auth.verdicts.identities());
        identities.extend(auth.write_rights.identities());
        identities.extend(cache.inventory.identities());
        identities.retain(|identity| {
            identity.user().is_some_and(|user| !accounts.contains(user))
                && !with_tokens.contains(identity)
        });
        self.0.retain(|identity, _| identities.contains(identity));
        for identity in identities {
            let since = *self.0.entry(identity.clone()).or_insert_with(Instant::now);
            if since.elapsed() >= GRACE
                || identity.user().is_some_and(|user| departed.contains(user))
            {
                for entry in entry::all_of(cache, &identity) {
                    entry::remove(cache, &entry);
                }
                auth.grants.forget(&identity);
                auth.verdicts.forget(&identity);
                auth.write_rights.forget(&identity);
                cache.inventory.retain(|other| *other != identity);
            }
        }
    }
}
