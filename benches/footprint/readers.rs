//! Scripted stand-ins for kubelet, kube-proxy and CoreDNS.

use std::iter::{once, repeat_with};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::cloud::{CORE, Cloud, NODE, Write, pod_names};
use crate::harness::multiplexed::{Failure, Multiplexed};
use crate::harness::reflector::{Program, Reflector, collections};
use crate::harness::site::LEASES;
use crate::harness::wait::{PATIENCE, within};
use crate::harness::wire::field;
use crate::rig::{PROXY, finish};

/// The server allows 100 streams, and kubelet needs some for its other requests.
const WATCHES_A_CONNECTION: usize = 90;

/// The programs' names, with their tokens.
pub struct Accounts(Vec<(&'static str, Option<String>)>);

impl Accounts {
    pub fn new(cloud: &Cloud) -> Self {
        let pods = ["kube-proxy", "coredns"].map(|name| (name, Some(cloud.token(name))));
        Self([("kubelet", None)].into_iter().chain(pods).collect())
    }

    pub fn token(&self, program: &str) -> Option<String> {
        self.0.iter().find(|(name, _)| *name == program)?.1.clone()
    }
}

/// They stop when this is dropped.
#[derive(Default)]
pub struct Readers {
    pub all: Vec<Arc<Reflector>>,
    tasks: JoinSet<()>,
}

impl Readers {
    /// On a node with so many pods. Returns once all have listed, and watch.
    pub fn start(accounts: &Accounts, pods: usize, runtime: &Runtime) -> Self {
        let mut readers = Self::default();
        for (name, token) in &accounts.0 {
            let program = readers.add_program(|| through_agent(name, token.clone()), pods, runtime);
            if *name == "kubelet" {
                readers.tasks.spawn_on(renew(program), runtime.handle());
            }
        }
        readers.await_watching();
        readers
    }

    /// Begins all that one program follows, and returns its first client. It calls `connect` again
    /// when a connection's streams are used up, as Go does.
    pub fn add_program(
        &mut self,
        connect: impl Fn() -> Arc<Program>,
        pods: usize,
        runtime: &Runtime,
    ) -> Arc<Program> {
        let first = connect();
        let mut paths = collections(first.name, NODE);
        if first.name == "kubelet" {
            paths.push(only("configmaps", "kube-root-ca.crt"));
            for pod in pod_names(pods) {
                paths.extend([only("configmaps", &pod), only("secrets", &pod)]);
            }
        }
        let programs = once(first.clone()).chain(repeat_with(connect));
        for (paths, program) in paths.chunks(WATCHES_A_CONNECTION).zip(programs) {
            for path in paths {
                self.add(&program, path, runtime);
            }
        }
        first
    }

    pub fn add(&mut self, program: &Arc<Program>, path: &str, runtime: &Runtime) -> Arc<Reflector> {
        let reflector = Arc::new(Reflector::new(program, path));
        let reading = reflector.clone().run(fastrand::Rng::new());
        self.tasks.spawn_on(reading, runtime.handle());
        self.all.push(reflector.clone());
        reflector
    }

    pub fn await_watching(&self) {
        within(PATIENCE * 3, "every reader watches", || self.are_watching());
    }

    pub fn are_watching(&self) -> bool {
        self.all.iter().all(|reader| reader.watching.load(Relaxed))
    }

    /// As kubelet does when it mounts the pods' volumes.
    pub fn request_tokens(&self, pods: &[Value], runtime: &Runtime) {
        let kubelet = self.all[0].program.clone();
        let requests = Vec::from_iter(pods.iter().map(token_request));
        finish(runtime, async move {
            let path = format!("{CORE}/serviceaccounts/default/token");
            let asked = requests
                .into_iter()
                .map(|body| ask(&kubelet, "POST", &path, body));
            futures_util::future::try_join_all(asked).await.unwrap();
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

/// The collection of one object, as kubelet follows what a pod mounts.
pub fn only(kind: &str, name: &str) -> String {
    format!("{CORE}/{kind}?fieldSelector=metadata.name%3D{name}")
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

/// Makes a write with a body in JSON, and returns whether it succeeded.
pub fn write_as(
    program: &Arc<Program>,
    (method, path, body): Write,
    content_type: &'static str,
    runtime: &Runtime,
) -> bool {
    let (program, body) = (program.clone(), body.to_string().into());
    let sending = async move { program.send_as(method, &path, content_type, body).await };
    finish(runtime, sending).unwrap().status().is_success()
}

/// In protobuf, for a token of 3607 s.
fn token_request(pod: &Value) -> Bytes {
    let message = |fields: &[(u8, &[u8])]| {
        let each = fields.iter().map(|(number, it)| {
            let length = u8::try_from(it.len()).ok().filter(|length| *length < 0x80);
            [&[number << 3 | 2, length.unwrap()], *it].concat()
        });
        Vec::from_iter(each.flatten())
    };
    let [name, uid] = ["name", "uid"].map(|it| pod["metadata"][it].as_str().unwrap().as_bytes());
    let bound = message(&[(1, b"Pod"), (2, b"v1"), (3, name), (4, uid)]);
    let spec = [message(&[(3, &bound)]), vec![4 << 3, 0x97, 0x1c]].concat();
    let kind = message(&[(1, b"authentication.k8s.io/v1"), (2, b"TokenRequest")]);
    let envelope = message(&[(1, &kind), (2, &message(&[(2, &spec)]))]);
    [&b"k8s\0"[..], &envelope].concat().into()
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

/// Its `spec.renewTime`.
pub fn renew_time(lease: &[u8]) -> Option<&[u8]> {
    [2, 2, 4]
        .into_iter()
        .try_fold(lease.strip_prefix(b"k8s\0")?, field)
}

/// The seconds of that time follow their tag, and take five bytes.
pub fn renewed(lease: &[u8]) -> Option<Bytes> {
    let time = renew_time(lease)?;
    let at = time.as_ptr().addr() - lease.as_ptr().addr() + 1;
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs();
    let mut lease = lease.to_vec();
    for (place, byte) in lease[at..at + 5].iter_mut().enumerate() {
        *byte = (now >> (7 * place)) as u8 & 0x7f | *byte & 0x80;
    }
    Some(lease.into())
}
