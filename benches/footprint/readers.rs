//! Scripted stand-ins for kubelet, kube-proxy and CoreDNS.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::cloud::{CORE, Cloud, NODE, pod_names};
use crate::harness::multiplexed::{Failure, Multiplexed};
use crate::harness::reflector::{Program, Reflector, collections};
use crate::harness::site::LEASES;
use crate::harness::wait::{PATIENCE, within};
use crate::harness::wire::field;
use crate::rig::PROXY;

/// The programs' names, with their tokens.
pub struct Accounts(Vec<(&'static str, Option<String>)>);

impl Accounts {
    pub fn new(cloud: &Cloud) -> Self {
        let pods = ["kube-proxy", "coredns"].map(|name| (name, Some(cloud.token(name))));
        Self([("kubelet", None)].into_iter().chain(pods).collect())
    }
}

/// They stop when this is dropped.
#[derive(Default)]
pub struct Readers {
    all: Vec<Arc<Reflector>>,
    tasks: JoinSet<()>,
}

impl Readers {
    /// Returns once all have listed, and watch.
    pub fn start(accounts: &Accounts, runtime: &Runtime) -> Self {
        let mut readers = Self::default();
        for (name, token) in &accounts.0 {
            let program = through_agent(name, token.clone());
            let mut paths = collections(name, NODE);
            if *name == "kubelet" {
                let only = |kind: &str, name: &str| {
                    format!("{CORE}/{kind}?fieldSelector=metadata.name%3D{name}")
                };
                paths.push(only("configmaps", "kube-root-ca.crt"));
                for pod in pod_names() {
                    paths.extend([only("configmaps", &pod), only("secrets", &pod)]);
                }
                readers
                    .tasks
                    .spawn_on(renew(program.clone()), runtime.handle());
            }
            for path in paths {
                readers.add(&program, &path, runtime);
            }
        }
        readers.await_watching();
        readers
    }

    pub fn add(&mut self, program: &Arc<Program>, path: &str, runtime: &Runtime) {
        let reflector = Arc::new(Reflector::new(program, path));
        let reading = reflector.clone().run(fastrand::Rng::new());
        self.tasks.spawn_on(reading, runtime.handle());
        self.all.push(reflector);
    }

    pub fn await_watching(&self) {
        within(PATIENCE * 3, "every reader watches", || {
            self.all.iter().all(|reader| reader.watching.load(Relaxed))
        });
    }

    /// Those of a collection, kubelet's first and then kube-proxy's.
    pub fn of(&self, collection: &str) -> impl Iterator<Item = &Arc<Reflector>> {
        (self.all.iter()).filter(move |reader| reader.path.starts_with(collection))
    }

    pub fn await_version(&self, collection: &str, version: u64) {
        within(PATIENCE * 3, "the readers have the last update", || {
            (self.of(collection)).all(|reader| reader.version.load(Relaxed) >= version)
        });
    }
}

pub fn through_agent(name: &'static str, token: Option<String>) -> Arc<Program> {
    let client = Multiplexed::new(PROXY, None);
    Arc::new(Program {
        name,
        token,
        client,
    })
}

/// The body of a success.
pub async fn ask(
    program: &Program,
    method: &str,
    path: &str,
    body: Bytes,
) -> Result<Bytes, Failure> {
    let response = program.send(method, path, body).await?;
    match response.status() {
        status if status.is_success() => Ok(response.collect().await?.to_bytes()),
        status => Err(format!("{method} {path}: {status}").into()),
    }
}

/// Sends back the last reply with a new time, and gets the Lease only after a failure.
async fn renew(kubelet: Arc<Program>) {
    let path = format!("{LEASES}/{NODE}?timeout=10s");
    let (mut ticks, mut last) = (tokio::time::interval(Duration::from_secs(10)), None);
    loop {
        ticks.tick().await;
        if last.is_none() {
            last = ask(&kubelet, "GET", &path, Bytes::new()).await.ok();
        }
        if let Some(lease) = last.take().and_then(|lease| renewed(&lease)) {
            last = ask(&kubelet, "PUT", &path, lease).await.ok();
        }
    }
}

/// The seconds of `spec.renewTime` follow their tag, and take five bytes.
fn renewed(lease: &[u8]) -> Option<Bytes> {
    let time = [2, 2, 4]
        .into_iter()
        .try_fold(lease.strip_prefix(b"k8s\0")?, field)?;
    let at = time.as_ptr().addr() - lease.as_ptr().addr() + 1;
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs();
    let mut lease = lease.to_vec();
    for (place, byte) in lease[at..at + 5].iter_mut().enumerate() {
        *byte = (now >> (7 * place)) as u8 & 0x7f | *byte & 0x80;
    }
    Some(lease.into())
}
