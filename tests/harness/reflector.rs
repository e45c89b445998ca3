//! Lists and watches one collection as client-go's reflector does.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::time::sleep;

use super::cluster::has_release;
use super::http::{JSON, PROTOBUF, query};
use super::multiplexed::{Failure, Multiplexed};
use super::wire::{Encoding, unzipped};

pub const SERVICES: &str = "/api/v1/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const PROXIED: &str = "labelSelector=%21service.kubernetes.io%2Fheadless%2C%21service.kubernetes.io%2Fservice-proxy-name";
const VERSION: &str = "v1.34.3 (linux/amd64) kubernetes/df11db1";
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
    /// The least that a watch asks to last. It asks for up to twice that.
    pub watch_seconds: u32,
    pub version: AtomicU64,
    /// How many items its last list had.
    pub listed: AtomicUsize,
    /// Each list's version, and when its last byte came.
    pub lists: Mutex<Vec<(u64, Instant)>>,
    pub watching: AtomicBool,
    /// When each event came, by its version.
    pub arrivals: Mutex<BTreeMap<u64, Instant>>,
    /// Connections now end by timeouts, which make client-go list again. Resets do not.
    pub silent_link: Arc<AtomicBool>,
}

impl Program {
    /// `body` is protobuf.
    pub async fn send(
        &self,
        method: &str,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>, Failure> {
        self.send_as(method, path, PROTOBUF, body).await
    }

    pub async fn send_as(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>, Failure> {
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header("accept", format!("{PROTOBUF},{JSON}"))
            .header("accept-encoding", "gzip")
            .header("user-agent", format!("{}/{VERSION}", self.name));
        if !body.is_empty() {
            request = request.header("content-type", content_type);
        }
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        self.client.send(request.body(body)?).await
    }
}

/// kubelet leaves out the headless ones where the server lets it.
pub fn kubelets_services() -> String {
    match has_release(31) {
        true => format!("{SERVICES}?fieldSelector=spec.clusterIP%21%3DNone"),
        false => SERVICES.into(),
    }
}

/// What `kubelet`, `kube-proxy` or `coredns` follows, as in tests/lab/traffic.md. kubelet also
/// follows each object that a pod mounts.
pub fn collections(program: &str, node: &str) -> Vec<String> {
    let own = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{node}");
    let services = kubelets_services();
    match program {
        "kubelet" => vec![
            own,
            services,
            format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"),
            "/apis/storage.k8s.io/v1/csidrivers".into(),
            "/apis/node.k8s.io/v1/runtimeclasses".into(),
        ],
        "kube-proxy" => vec![
            own,
            format!("{services}&{PROXIED}"),
            format!("{SLICES}?{PROXIED}"),
            format!("/apis/networking.k8s.io/v1/servicecidrs?{PROXIED}"),
        ],
        _ => vec![SERVICES.into(), SLICES.into(), "/api/v1/namespaces".into()],
    }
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
    pub fn new(program: &Arc<Program>, path: &str) -> Self {
        let mounted = path.contains("/configmaps?") || path.contains("/secrets?");
        Self {
            program: program.clone(),
            path: path.into(),
            watch_seconds: if mounted { 1800 } else { 300 },
            version: 0.into(),
            listed: 0.into(),
            lists: Mutex::default(),
            watching: false.into(),
            arrivals: Mutex::default(),
            silent_link: Arc::default(),
        }
    }

    /// When it first knew of that version, from an event or from a list.
    pub fn had(&self, version: u64) -> Option<Instant> {
        let (events, lists) = (self.arrivals.lock().unwrap(), self.lists.lock().unwrap());
        let event = events.range(version..).next().map(|(_, at)| *at);
        let list = lists.iter().find(|(listed, _)| *listed >= version);
        event.into_iter().chain(list.map(|(_, at)| *at)).min()
    }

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

    /// Returns the list's version.
    pub async fn list(&self) -> Result<u64, Failure> {
        let parameters = match self.version.load(Relaxed) {
            0 => "limit=500&resourceVersion=0".into(),
            version => format!("resourceVersion={version}"),
        };
        let mut response = self.get(&parameters).await?;
        if matches!(response.status().as_u16(), 410 | 504) {
            response = self.get("").await?;
        }
        let (head, body) = response.into_parts();
        let (body, arrived) = (body.collect().await?, Instant::now());
        // Reading a large list must not hold up the other reflectors on this thread.
        let read = tokio::task::spawn_blocking(move || {
            let list = unzipped(&head.headers, body.to_bytes()).ok()?;
            Encoding::of(&head.headers).list(&list)
        });
        let (version, items) = read.await?.ok_or("not a list")?;
        self.listed.store(items, Relaxed);
        self.lists.lock().unwrap().push((version, arrived));
        Ok(version)
    }

    /// Returns when it is time to list again.
    async fn watch(&self, pauses: &mut Pauses) {
        loop {
            let version = self.version.load(Relaxed);
            let seconds = self.watch_seconds + pauses.random.u32(..self.watch_seconds);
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
        let (encoding, mut arrived) = (Encoding::of(response.headers()), Vec::new());
        while let Some(frame) = response.frame().await {
            let now = Instant::now();
            let Ok(frame) = frame else {
                return !self.silent_link.load(Relaxed);
            };
            arrived.extend(frame.into_data().unwrap_or_default());
            while let Some(version) = encoding.event(&mut arrived) {
                let Some(version) = version else { return false };
                self.arrivals.lock().unwrap().entry(version).or_insert(now);
                self.version.store(version, Relaxed);
            }
        }
        true
    }

    async fn get(&self, parameters: &str) -> Result<Response<Incoming>, Failure> {
        let path = query(&self.path, parameters);
        self.program.send("GET", &path, Bytes::new()).await
    }
}
