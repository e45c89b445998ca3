//! Keeps one connection to one peer. Both dial while there is none, so it is enough that one knows where
//! the other is. The newest connection wins, since a peer that dials has lost the last.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::Membership;
use super::members::Event;
use super::message::{self, Hello, Report};
use super::tls::Stream;

const HEARTBEAT: Duration = Duration::from_secs(2);
/// Three heartbeats may be lost, and a peer's endpoints are still gone within 10 s.
const SILENCE: Duration = Duration::from_secs(7);
/// For a connection, its handshake and its hello.
pub const GREETING_TIME: Duration = Duration::from_secs(2);
const REDIAL: Duration = Duration::from_secs(1);
/// A peer that sends more often is made to wait.
const READ_INTERVAL: Duration = Duration::from_millis(100);

pub async fn keep(
    site: Arc<Membership>,
    name: String,
    key: String,
    mut inbound: mpsc::Receiver<Stream>,
) {
    let heard = Notify::new();
    let listening = async {
        loop {
            if timeout(SILENCE, heard.notified()).await.is_err() {
                site.note(&name, Event::FellSilent);
                heard.notified().await;
            }
        }
    };
    let connecting = async {
        let mut next = None;
        loop {
            let talk = async {
                let stream = match next.take() {
                    Some(stream) => stream,
                    None => Box::pin(dial(&site, &name, &key)).await,
                };
                let Err(cause) = converse(&site, &name, stream, &heard).await;
                site.note(&name, Event::Failed(cause.to_string()));
                sleep(jittered(REDIAL)).await;
            };
            next = tokio::select! {
                () = talk => None,
                stream = inbound.recv() => stream,
            };
        }
    };
    tokio::join!(listening, connecting);
}

/// So that two peers do not keep dialling each other at the same moment.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f32(0.25 + fastrand::f32() * 0.75)
}

async fn dial(site: &Membership, name: &str, key: &str) -> Stream {
    loop {
        let attempt = timeout(GREETING_TIME, greet(site, name, key)).await;
        match attempt.unwrap_or_else(|_| Err(io::Error::other("it does not answer"))) {
            Ok(stream) => return stream,
            Err(cause) => site.note(name, Event::Failed(cause.to_string())),
        }
        sleep(jittered(REDIAL)).await;
    }
}

async fn greet(site: &Membership, name: &str, key: &str) -> io::Result<Stream> {
    let candidates = site.members.borrow().candidates(name);
    if candidates.is_empty() {
        return Err(io::Error::other("its Node has no InternalIP"));
    }
    let connect = |address: SocketAddr| {
        Box::pin(async move {
            site.identity
                .connect(TcpStream::connect(address).await?, key)
                .await
        })
    };
    let (mut stream, _) = select_ok(candidates.into_iter().map(connect)).await?;
    let hello = Hello {
        from: site.node.name.clone(),
        to: name.into(),
    };
    message::write(&mut stream, &message::encode(&hello)).await?;
    Ok(stream)
}

async fn converse(
    site: &Membership,
    name: &str,
    stream: Stream,
    heard: &Notify,
) -> io::Result<Infallible> {
    let from = stream.get_ref().0.peer_addr()?.ip().to_canonical();
    let (reader, writer) = tokio::io::split(stream);
    let take = |report| site.note(name, Event::Reported(report, from));
    tokio::select! {
        end = receive(reader, take, heard) => end,
        end = send(site, writer) => end,
    }
}

async fn receive(
    mut reader: impl AsyncRead + Unpin,
    take: impl Fn(Report),
    heard: &Notify,
) -> io::Result<Infallible> {
    let mut has_reported = false;
    loop {
        let json = timeout(SILENCE, message::read(&mut reader)).await;
        let json = json.map_err(|_| io::Error::other("it has stopped answering"))??;
        // A heartbeat stands for the last report, so there must be one.
        if !json.is_empty() || !has_reported {
            take(Report::parse(&json)?);
            has_reported = true;
        }
        drop(json);
        heard.notify_one();
        sleep(READ_INTERVAL).await;
    }
}

async fn send(site: &Membership, mut writer: impl AsyncWrite + Unpin) -> io::Result<Infallible> {
    let mut reports = site.report.subscribe();
    reports.mark_changed();
    loop {
        let json = match timeout(HEARTBEAT, reports.changed()).await {
            Ok(_) => reports.borrow_and_update().clone(),
            Err(_) => Default::default(),
        };
        message::write(&mut writer, &json).await?;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_read_at_ten_messages_a_second() {
        let mut flood = Vec::new();
        for _ in 0..1000 {
            message::write(&mut flood, b"{}").await.unwrap();
        }
        let (taken, heard) = (Cell::new(0), Notify::new());
        let reading = receive(&flood[..], |_| taken.set(taken.get() + 1), &heard);
        assert!(timeout(Duration::from_millis(2950), reading).await.is_err());
        assert_eq!(taken.get(), 30);
    }
}
