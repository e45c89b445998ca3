//! What systemd is told: that the agent has started, how it is, and that it still serves.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::{NotifyState, notify};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::host::secret::Secret;
use crate::server::Role;
use crate::upstream::{Credential, Upstream};

pub fn start(listener: SocketAddr, upstream: Arc<Upstream>, role: Role) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    tokio::spawn(report(upstream, role));
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(feed_watchdog(listener, limit / 3));
    }
}

/// Ready at once, even before the node has joined, since kubelet's start waits for it.
async fn report(upstream: Arc<Upstream>, role: Role) {
    let mut link = upstream.changes();
    let mut verdicts = role.edge().map(|edge| edge.manager.verdicts());
    let mut told = String::new();
    loop {
        let online = link.borrow_and_update().serves(&Credential::Node);
        let link_is = match online {
            true => "online".into(),
            false => format!("offline; {}", upstream.last_change().1),
        };
        let verdict = verdicts
            .as_mut()
            .and_then(|verdicts| *verdicts.borrow_and_update());
        let line = match (&role, verdict) {
            (Role::Waiting(cause), _) => format!("waiting for this node to join: {cause}"),
            (Role::Cloud, _) => format!("{link_is}; only forwarding"),
            (Role::Edge(_), None) => format!("{link_is}; serving"),
            (Role::Edge(_), Some(true)) => format!("{link_is}; could reboot offline"),
            (Role::Edge(_), Some(false)) => {
                format!("{link_is}; could NOT reboot offline, see `holdfast check`")
            }
        };
        if line != told {
            // A line break would begin another notification.
            let status = line.replace(char::is_control, " ");
            if let Err(cause) = notify(&[NotifyState::Ready, NotifyState::Status(&status)]) {
                tracing::warn!("cannot notify systemd: {cause}");
            }
            told = line;
        }
        tokio::select! {
            _ = link.changed() => {}
            Some(Ok(())) = async { Some(verdicts.as_mut()?.changed().await) } => {}
        }
    }
}

/// Neither the link nor the disk counts here: a restart mends neither, and would end every watch.
async fn feed_watchdog(listener: SocketAddr, interval: Duration) {
    loop {
        match timeout(interval, probe(listener)).await {
            Ok(Ok(())) => drop(notify(&[NotifyState::Watchdog])),
            Ok(Err(cause)) => tracing::error!("the agent cannot reach its own listener: {cause}"),
            Err(_) => tracing::error!("the agent's listener does not answer"),
        }
        sleep(interval).await;
    }
}

/// Takes the way that kubelet's requests take, on a new connection.
async fn probe(listener: SocketAddr) -> io::Result<()> {
    const GOOD: &[u8] = b"HTTP/1.1 200";
    let mut stream = TcpStream::connect(listener).await?;
    // Without it, pods that use up their connections could have the agent restarted.
    let secret = Secret::read()?.map(|it| format!("authorization: {}\r\n", it.authorization()));
    let request = format!(
        "OPTIONS * HTTP/1.1\r\nhost: holdfast\r\n{}connection: close\r\n\r\n",
        secret.unwrap_or_default()
    );
    stream.write_all(request.as_bytes()).await?;
    let mut reply = Vec::new();
    stream.take(1024).read_to_end(&mut reply).await?;
    match reply.starts_with(GOOD) {
        true => Ok(()),
        false => Err(io::ErrorKind::InvalidData.into()),
    }
}
