//! A lab in which the subjects take turns, and the way that each gives a client to the server.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use super::client::get_persistently;
use super::report::too_late;
use super::rows::Group;
use super::shape::Shape;
use super::stock::Stock;
use super::updates;
use crate::cloud::{CORE, Cloud, PODS, REFERENCE_SERVICES, SERVER};
use crate::harness::http::trusting;
use crate::harness::lab::turn;
use crate::harness::multiplexed::{Failure, Multiplexed};
use crate::harness::reflector::Program;
use crate::harness::wait::{PATIENCE, within};
use crate::readers::{Accounts, Readers, through_agent};
use crate::rig::{PROXY, Rig, Subject, finish};

const SECURE: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 10268));
pub const PROGRAMS: [&str; 3] = ["kubelet", "kube-proxy", "coredns"];

/// The node's own processes use the plain listener, and pods the one with TLS.
#[derive(Clone, Copy)]
pub enum Caller {
    Node,
    Pod,
}

pub const CALLERS: [Caller; 2] = [Caller::Node, Caller::Pod];

impl fmt::Display for Caller {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Node => "the node",
            Self::Pod => "a pod",
        })
    }
}

pub struct Testbed<'a> {
    pub cloud: Cloud,
    pub stock: Stock,
    accounts: Accounts,
    /// `None` is no agent.
    pub subject: Option<&'a Subject>,
    pub shape: Shape,
    /// How often a short measurement is made.
    pub runs: usize,
    pub rig: Rig<'a>,
}

impl<'a> Testbed<'a> {
    pub fn new(group: Group, agents: &'a [Subject], subjects: &[Option<&'a Subject>]) -> Self {
        let _mine = turn();
        let mut rig = Rig::new(&agents[0]);
        // Or a connection would begin with what an earlier subject's had learnt of the link.
        for side in ["cloud", "edge"] {
            let setting = "/proc/sys/net/ipv4/tcp_no_metrics_save";
            rig.lab.inside(side, || fs::write(setting, "1").unwrap());
        }
        let mut cloud = Cloud::new(&rig.lab, 0);
        if group == Group::RealNode {
            let pods = ["pods", "pods/log", "pods/exec"];
            cloud.allow("system:serviceaccounts:default", &["get", "create"], &pods);
        } else {
            cloud.register();
        }
        if matches!(group, Group::Updates | Group::Heartbeats | Group::Sync) {
            cloud.grow_to(REFERENCE_SERVICES);
            cloud.add_pods(PODS, |_| {});
        }
        if group == Group::Updates {
            updates::add_large_service(&cloud);
        }
        // yurthub gets its certificate.
        for agent in subjects.iter().flatten() {
            rig.replace(agent);
            rig.start();
        }
        rig.take_peak();
        Self {
            stock: Stock::new(&cloud, group),
            accounts: Accounts::new(&cloud),
            cloud,
            subject: None,
            shape: Shape::broad(0),
            runs: 1,
            rig,
        }
    }

    pub fn prepare(&mut self, subject: Option<&'a Subject>, shape: Shape, runs: usize) {
        self.subject = subject;
        self.shape = shape;
        // It has no target.
        self.runs = if self.is_yurthub() { 1 } else { runs };
        self.shape_link(shape);
    }

    pub fn is_yurthub(&self) -> bool {
        matches!(self.subject, Some(Subject::Yurthub(_)))
    }

    pub fn shape_link(&self, shape: Shape) {
        let [millis, rate, loss] =
            [shape.millis, shape.kbit_per_second, shape.loss_percent].map(|it| it.to_string());
        self.rig.lab.run(&["link", &millis, &rate, &loss]);
    }

    /// Starts the subject anew, with an empty store. Returns when it listens, with the time of its launch.
    pub fn launch(&mut self) -> Instant {
        if let Some(agent) = self.subject {
            self.rig.replace(agent);
        }
        self.await_empty_link();
        let launched = Instant::now();
        if self.subject.is_some() {
            self.rig.launch();
            let listens = || {
                [PROXY, SECURE]
                    .iter()
                    .all(|it| TcpStream::connect(it).is_ok())
            };
            // If it never does, the requests that follow say so.
            (self.rig.lab).inside("edge", || until(PATIENCE, listens).ok());
        }
        launched
    }

    /// The same, but it returns when the subject has reached the server.
    pub fn start(&mut self) -> Result<(), String> {
        self.launch();
        let program = self.program("bench", None);
        let path = format!("{CORE}/configmaps/kube-root-ca.crt");
        self.bounded(PATIENCE, get_persistently(program, path))?;
        Ok(())
    }

    /// Until nothing of an earlier measurement is queued.
    pub fn await_empty_link(&self) {
        let limit = self.shape.round_trip().mul_f64(1.2) + Duration::from_millis(50);
        self.rig.lab.inside("edge", || {
            within(PATIENCE * 5, "the link is empty", || {
                TcpStream::connect_timeout(&SERVER, limit).is_ok()
            });
        });
    }

    /// Where pods find the API, and the file that begins with the CA that they trust.
    pub fn pods_server(&self) -> (SocketAddr, PathBuf) {
        let cluster = self.rig.lab.dir.join("pki/ca.crt");
        let node = self.rig.disk.path.join("lib/holdfast/pod-ca.pem");
        match self.subject {
            None => (SERVER, cluster),
            Some(Subject::Holdfast(_)) => (SECURE, node),
            Some(Subject::Yurthub(_)) => (SECURE, cluster),
        }
    }

    /// A process that has no connection yet: a pod's if it has a token, or else the node's.
    pub fn program(&self, name: &'static str, token: Option<String>) -> Arc<Program> {
        if token.is_none() {
            return match self.subject {
                Some(_) => through_agent(name, None),
                None => self.cloud.direct(),
            };
        }
        let (address, authority) = self.pods_server();
        let tls = trusting(&fs::read_to_string(authority).unwrap());
        Arc::new(Program {
            name,
            token,
            client: Multiplexed::new(address, Some(tls)),
        })
    }

    /// A pod has an account that the subject has not seen.
    pub fn caller(&self, caller: Caller) -> Arc<Program> {
        match caller {
            Caller::Node => self.program("kubelet", None),
            Caller::Pod => self.program("app", Some(self.new_token())),
        }
    }

    pub fn new_token(&self) -> String {
        self.cloud.token(&format!("app-{:x}", fastrand::u64(..)))
    }

    /// Some of [`PROGRAMS`], on new connections. Returns at once.
    pub fn readers(&self, programs: &[&'static str]) -> Readers {
        let mut readers = Readers::default();
        for name in programs {
            let connect = || self.program(name, self.accounts.token(name));
            readers.add_program(connect, PODS, &self.rig.edge);
        }
        readers
    }

    /// Does that on the node, or gives up.
    pub fn bounded<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Result<T, String> {
        finish(&self.rig.edge, async move {
            let done = tokio::time::timeout(limit, work).await;
            let done = done.map_err(|_| too_late(limit))?;
            done.map_err(|failure| failure.to_string())
        })
    }
}

/// For what a subject may fail to do, which is a result and no fault of the run.
pub fn until(limit: Duration, mut holds: impl FnMut() -> bool) -> Result<(), String> {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > limit {
            return Err(too_late(limit));
        }
        sleep((began.elapsed() / 100).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
    Ok(())
}

pub fn await_watching(readers: &Readers, limit: Duration) -> Result<(), String> {
    until(limit, || readers.are_watching())
}
