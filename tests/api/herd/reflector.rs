//! Lists and watches one collection as client-go's reflector does.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::time::sleep;

use super::wire::Encoding;
use crate::harness::http::{JSON, PROTOBUF, query};
use crate::harness::multiplexed::{Failure, Multiplexed};

const FIRST_PAUSE: Duration = Duration::from_millis(800);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// One process.
pub struct Program {
    pub name: &'static str,
    pub token: Option<String>,
    pub client: Multiplexed,
}

pub struct Reflector {
    pub program: Arc<Program>,
    pub path: String,
    pub version: AtomicU64,
    pub watching: AtomicBool,
    /// Connections now end by timeouts, which make client-go list again. Resets do not.
    pub silent_link: Arc<AtomicBool>,
}

/// client-go starts afresh after two quiet minutes. This does whenever a watch has lasted a second,
/// so that one break need not wait so long for another.
struct Pauses {
    next: Duration,
    random: fastrand::Rng,
}

impl Pauses {
    async fn wait(&mut self) {
        sleep(self.next.mul_f64(1.0 + self.random.f64())).await;
        self.next = (self.next * 2).min(LONGEST_PAUSE);
    }
}

impl Reflector {
    pub async fn run(self: Arc<Self>, random: fastrand::Rng) {
        let next = FIRST_PAUSE;
        let mut pauses = Pauses { next, random };
        loop {
            if let Ok(version) = self.list().await {
                self.version.store(version, Relaxed);
                self.watch(&mut pauses).await;
            }
            pauses.wait().await;
        }
    }

    async fn list(&self) -> Result<u64, Failure> {
        let parameters = match self.version.load(Relaxed) {
            0 => "limit=500&resourceVersion=0".into(),
            version => format!("resourceVersion={version}"),
        };
        let mut response = self.get(&parameters).await?;
        if matches!(response.status().as_u16(), 410 | 504) {
            response = self.get("").await?;
        }
        let encoding = encoding(&response);
        let zipped = response.headers().contains_key("content-encoding");
        let mut list = response.collect().await?.to_bytes().to_vec();
        if zipped {
            let zipped = std::mem::take(&mut list);
            flate2::read::GzDecoder::new(&zipped[..]).read_to_end(&mut list)?;
        }
        Ok(encoding.list_version(&list).ok_or("not a list")?)
    }

    /// Returns when it is time to list again.
    async fn watch(&self, pauses: &mut Pauses) {
        loop {
            // As long as kubelet's of Secrets, so that no renewal is counted.
            let (version, seconds) = (self.version.load(Relaxed), pauses.random.u32(1800..3600));
            let parameters = format!(
                "allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}&watch=true"
            );
            match self.get(&parameters).await {
                Ok(response) if response.status() == 200 => {
                    let began = Instant::now();
                    self.watching.store(true, Relaxed);
                    let resumable = self.follow(response).await;
                    self.watching.store(false, Relaxed);
                    if began.elapsed() < Duration::from_secs(1) {
                        return;
                    }
                    pauses.next = FIRST_PAUSE;
                    if !resumable {
                        return;
                    }
                }
                Ok(response) if response.status() == 429 => pauses.wait().await,
                Err(_) if !self.silent_link.load(Relaxed) => pauses.wait().await,
                _ => return,
            }
        }
    }

    /// Returns whether the watch can be resumed.
    async fn follow(&self, mut response: Response<Incoming>) -> bool {
        let (encoding, mut arrived) = (encoding(&response), Vec::new());
        while let Some(frame) = response.frame().await {
            let Ok(frame) = frame else {
                return !self.silent_link.load(Relaxed);
            };
            arrived.extend(frame.into_data().unwrap_or_default());
            while let Some(version) = encoding.event(&mut arrived) {
                let Some(version) = version else { return false };
                self.version.store(version, Relaxed);
            }
        }
        true
    }

    async fn get(&self, parameters: &str) -> Result<Response<Incoming>, Failure> {
        let mut request = Request::get(query(&self.path, parameters))
            .header("accept", format!("{PROTOBUF},{JSON}"))
            .header("accept-encoding", "gzip")
            .header("user-agent", format!("{}/v1.34.3", self.program.name));
        if let Some(token) = &self.program.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        self.program.client.send(request.body(Bytes::new())?).await
    }
}

fn encoding(response: &Response<Incoming>) -> Encoding {
    match response.headers().get("content-type") {
        Some(kind) if kind.as_bytes().starts_with(PROTOBUF.as_bytes()) => Encoding::Protobuf,
        _ => Encoding::Json,
    }
}
