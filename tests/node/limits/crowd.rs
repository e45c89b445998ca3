//! Many pods that flood the agent at once. They read nothing, and come back when they are cut off.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::pod::Pod;
use crate::harness::site::Site;

const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub enum Ask {
    Gets,
    Lists,
    /// Of all ConfigMaps, under ever-new selectors.
    WholeLists,
    /// Each on a view of its own.
    Watches,
    /// Small lists that nobody has asked for before, with selectors of 7 kB.
    LongQuestions,
    /// The same with short ones.
    Questions,
    /// Streams that the agent only passes on.
    Forwarded,
    UnfinishedHeads,
    UnfinishedBodies,
    /// Each request is one of the above that HTTP/2 has.
    Anything,
}

#[derive(Clone, Copy, Debug)]
pub struct Crowd {
    pub pods: usize,
    pub connections: usize,
    /// For each connection, in HTTP/2. `None` is one in HTTP/1.1.
    pub streams: Option<usize>,
    pub ask: Ask,
}

impl Crowd {
    pub const ALL: [Self; 13] = [
        Self::of(4, 120, Some(200), Ask::Gets),
        Self::of(60, 2, Some(20), Ask::Gets),
        Self::of(60, 2, Some(20), Ask::Lists),
        Self::of(60, 2, Some(20), Ask::WholeLists),
        Self::of(60, 1, Some(100), Ask::Watches),
        Self::of(60, 1, Some(100), Ask::LongQuestions),
        Self::of(60, 1, Some(100), Ask::Questions),
        Self::of(60, 1, Some(100), Ask::Forwarded),
        Self::of(60, 8, None, Ask::Gets),
        Self::of(60, 8, None, Ask::Lists),
        Self::of(60, 8, None, Ask::UnfinishedHeads),
        Self::of(60, 8, None, Ask::UnfinishedBodies),
        Self::of(60, 2, Some(50), Ask::Anything),
    ];

    const fn of(pods: usize, connections: usize, streams: Option<usize>, ask: Ask) -> Self {
        Self {
            pods,
            connections,
            streams,
            ask,
        }
    }

    /// It goes on until the result is dropped.
    pub fn start(self, site: &Site, pods: &[Arc<Pod>]) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        for pod in pods.iter().cycle().take(self.pods) {
            for _ in 0..self.connections {
                let (pod, maps) = (pod.clone(), site.path("configmaps"));
                tasks.spawn(async move {
                    loop {
                        let _ = self.press(&pod, &maps).await;
                        sleep(PAUSE.mul_f64(0.5 + fastrand::f64())).await;
                    }
                });
            }
        }
        tasks
    }

    fn path(self, maps: &str) -> String {
        let one = |name| format!("{maps}?fieldSelector=metadata.name%3D{name}");
        let new = format!("labelSelector=%21n{}", fastrand::u64(..));
        match self.ask {
            Ask::Gets => format!("{maps}/large"),
            Ask::Lists => one("large") + "&resourceVersion=0",
            Ask::WholeLists => format!("{maps}?{new}"),
            Ask::Watches => format!("{}&{new}&watch=true", one("watched")),
            Ask::LongQuestions => format!("{}&{new}{}", one("small"), "%2C%21padding".repeat(540)),
            Ask::Questions => format!("{}&{new}", one("small")),
            Ask::Anything => {
                let ask = Self::ALL[fastrand::usize(1..8)].ask;
                Self { ask, ..self }.path(maps)
            }
            Ask::Forwarded => "/metrics".into(),
            Ask::UnfinishedHeads | Ask::UnfinishedBodies => maps.into(),
        }
    }

    /// Returns when the agent has closed the connection.
    async fn press(self, pod: &Pod, maps: &str) -> io::Result<()> {
        let Some(streams) = self.streams else {
            let mut stream = pod.dial("http/1.1").await?;
            stream.write_all(self.http1(pod, maps).as_bytes()).await?;
            // One more byte shows whether the connection is still there, without reading from it.
            loop {
                stream.flush().await?;
                sleep(PAUSE).await;
                stream.write_all(b"x").await?;
            }
        };
        let mut stream = pod.dial("h2").await?;
        // Its settings grant no stream any window.
        let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
        let settings = frame(4, 0, 0, &[0, 4, 0, 0, 0, 0]);
        stream.write_all(&[preface, &*settings].concat()).await?;
        for number in 0..streams {
            // GET, https and the path. The first request puts the token in HPACK's table.
            let mut head = [&[0x82, 0x87, 0x04], &*literal(&self.path(maps))].concat();
            match number {
                0 => head.extend([&[0x57], &*literal(&format!("Bearer {}", pod.token))].concat()),
                _ => head.push(0xbe),
            }
            let request = frame(1, 5, 2 * number as u32 + 1, &head);
            stream.write_all(&request).await?;
        }
        stream.flush().await?;
        while stream.read(&mut [0; 4096]).await? > 0 {}
        Ok(())
    }

    fn http1(self, pod: &Pod, maps: &str) -> String {
        let (path, token) = (self.path(maps), &pod.token);
        let head = format!("{path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {token}\r\n");
        let padding = |bytes| "x".repeat(bytes);
        match self.ask {
            Ask::UnfinishedHeads => format!("GET {head}padding: {}", padding(30_000)),
            Ask::UnfinishedBodies => {
                format!(
                    "POST {head}content-length: 900000\r\n\r\n{}",
                    padding(300_000)
                )
            }
            _ => format!("GET {head}\r\n"),
        }
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// An HPACK string.
fn literal(text: &str) -> Vec<u8> {
    let mut out = vec![text.len().min(127) as u8];
    if let Some(mut rest) = text.len().checked_sub(127) {
        while rest >= 128 {
            out.push(rest as u8 | 128);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
    [&out, text.as_bytes()].concat()
}
