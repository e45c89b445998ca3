//! Accepts peers. Anybody on the LAN can connect, so what a stranger can cost is bounded.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::message::{self, Hello};
use super::peer::GREETING_TIME;
use super::{Membership, Settings};

/// A handshake takes a small box some milliseconds, which kubelet must not feel.
const ACCEPT_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Beyond this many unfinished handshakes, the oldest is dropped.
const GREETINGS: usize = 16;

pub async fn run(site: &Arc<Membership>, settings: Settings) -> Infallible {
    let listener = listen(site, settings).await;
    let mut greetings = VecDeque::new();
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            let greeting = timeout(GREETING_TIME, greet(site.clone(), stream));
            greetings.truncate(GREETINGS - 1);
            greetings.push_front(JoinSet::from_iter([async { drop(greeting.await) }]));
        }
        sleep(ACCEPT_INTERVAL).await;
    }
}

async fn listen(site: &Membership, settings: Settings) -> TcpListener {
    let mut members = site.members.subscribe();
    loop {
        let _ = members.wait_for(|members| members.own().is_some()).await;
        let has_ipv6 =
            (members.borrow().own()).is_some_and(|own| own.addresses.iter().any(IpAddr::is_ipv6));
        let all = match has_ipv6 {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        let address = SocketAddr::new(settings.address.unwrap_or(all), settings.port);
        match TcpListener::bind(address).await {
            Ok(listener) => {
                *site.listener_fault.lock() = None;
                tracing::info!("listening for the peers of site {} on {address}", site.name);
                return listener;
            }
            Err(cause) => {
                let fault = format!("cannot listen for peers on {address}: {cause}");
                if site.listener_fault.lock().replace(fault.clone()).is_none() {
                    tracing::warn!("{fault}; see --site-port");
                }
            }
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Hands the connection to the task of the peer that it proves to be from.
async fn greet(site: Arc<Membership>, stream: TcpStream) -> io::Result<()> {
    let keys = site.members.borrow().keys().into_values().collect();
    let (mut stream, key) = site.identity.accept(stream, keys).await?;
    let hello: Hello = message::parse(&message::read(&mut stream).await?)?;
    let tasks = site.tasks.lock();
    let task = tasks
        .get(&hello.from)
        .filter(|task| task.key == key && hello.to == site.node.name);
    let _ = task
        .ok_or(io::ErrorKind::PermissionDenied)?
        .inbound
        .try_send(stream);
    Ok(())
}
