//! Keeps the listener's address on the host. It is left there on exit, so that during a restart
//! pods are refused at once, and their packets do not leave by the default route.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::host::blocking;
use crate::host::interface::{self, AddressChanges};

/// A burst of changes is looked at once.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// For a failure that passes with no change to any address.
const RETRY: Duration = Duration::from_secs(10);

/// Returns when the first attempt has ended, and goes on in the background.
pub async fn start(name: String, address: IpAddr) {
    let changes = AddressChanges::subscribe().ok();
    let mut failing = !ensure(&name, address, false).await;
    tokio::spawn(async move {
        loop {
            sleep(MIN_INTERVAL).await;
            match &changes {
                Some(changes) if failing => drop(timeout(RETRY, changes.next()).await),
                Some(changes) => drop(changes.next().await),
                None => sleep(RETRY).await,
            }
            failing = !ensure(&name, address, failing).await;
        }
    });
}

async fn ensure(name: &str, address: IpAddr, logged: bool) -> bool {
    let owned = name.to_owned();
    let Err(cause) = blocking(move || interface::ensure(&owned, address)).await else {
        return true;
    };
    if !logged {
        let hint = match cause.kind() {
            io::ErrorKind::PermissionDenied => "; that takes CAP_NET_ADMIN",
            _ => "",
        };
        tracing::warn!("cannot keep {address} on the interface {name}: {cause}{hint}");
    }
    false
}
