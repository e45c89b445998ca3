//! One agent on the edge of a lab, with a disk that holds nothing else, and the meters on it.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use crate::harness::disk::Disk;
use crate::harness::lab::Lab;
use crate::harness::process::{Daemon, command, cpu_seconds, output};
use crate::harness::scratch;
use crate::harness::settings::setting;
use crate::harness::wait::{PATIENCE, eventually, within};

pub const PROXY: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 10261));
pub const ADMIN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 10267);
pub const DAY: f64 = 86_400.0;

/// The Services have no selectors, and no other controller has a part in the work.
const CONTROLLERS: &str = "-endpoints-controller,-endpointslice-controller,-endpointslice-mirroring-controller,-garbage-collector-controller,-resourcequota-controller";

/// yurthub's paths are fixed, so both agents get a kubeadm node's, on the disk in `$0`.
const MOUNTS: &str = r#"set -e; cd "$0"
mkdir -p lib/kubelet/pki etc/kubernetes/pki
cp "$LAB_DIR/pki/ca.crt" etc/kubernetes/pki
cp "$LAB_DIR/node.kubeconfig" etc/kubernetes/kubelet.conf
sed -n 's/.*client-\(certificate\|key\)-data: //p' etc/kubernetes/kubelet.conf | base64 -d >lib/kubelet/pki/kubelet-client-current.pem
mount --bind lib /var/lib
mount -t overlay -o lowerdir=etc:/etc etc /etc
mount --bind etc/kubernetes /etc/kubernetes
echo mounted; exec sleep infinity"#;

pub enum Subject {
    Holdfast(PathBuf),
    Yurthub(PathBuf),
}

impl Subject {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Holdfast(_) => "holdfast",
            Self::Yurthub(_) => "yurthub",
        }
    }

    pub fn path(&self) -> &Path {
        let (Self::Holdfast(path) | Self::Yurthub(path)) = self;
        path
    }

    fn flags(&self) -> &'static str {
        match self {
            Self::Holdfast(_) => "",
            Self::Yurthub(_) => {
                "--v=2 --server-addr=https://10.77.0.1:6443 --nodepool-name=lab --working-mode=edge \
                 --bootstrap-mode=kubeletcertificate --enable-node-pool=false --root-dir=/var/lib/peer"
            }
        }
    }
}

/// In seconds and bytes.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub time: f64,
    pub cpu: f64,
    pub flash: f64,
    pub uplink: f64,
}

impl Usage {
    /// Less `times` as much as `other`.
    pub fn less(self, other: Self, times: f64) -> Self {
        Self {
            time: self.time - other.time * times,
            cpu: self.cpu - other.cpu * times,
            flash: self.flash - other.flash * times,
            uplink: self.uplink - other.uplink * times,
        }
    }

    /// Without what an idle agent would have used in that time.
    pub fn above(self, idle: Self) -> Self {
        self.less(idle, self.time / idle.time)
    }
}

pub struct Rig<'a> {
    subject: &'a Subject,
    agent: Option<Daemon>,
    /// The CPU time of the agents before this one.
    earlier_cpu: f64,
    /// The most memory that any of them had, in bytes.
    earlier_peak: f64,
    /// Its tasks are on the node's network.
    pub edge: Runtime,
    namespaces: Daemon,
    pub disk: Disk,
    pub lab: Lab,
    born: Instant,
}

impl<'a> Rig<'a> {
    /// The cloud is up, and the agent has not been started.
    pub fn new(subject: &'a Subject) -> Self {
        let lab = Lab::new(None, &[("LAB_CONTROLLERS", CONTROLLERS)]);
        lab.run(&["up", "--no-eviction"]);
        let disk = Disk::of_size(2 << 30);
        let path = disk.path.to_str().unwrap();
        let mut namespaces = lab.spawn(&["service", "sh", "-c", MOUNTS, path]);
        eventually("the agent's disk is mounted", || {
            namespaces.assert_running();
            namespaces.log().contains("mounted")
        });
        Self {
            subject,
            agent: None,
            earlier_cpu: 0.0,
            earlier_peak: 0.0,
            edge: runtime_in(&lab, "edge"),
            namespaces,
            disk,
            lab,
            born: Instant::now(),
        }
    }

    /// Kills the agent and empties its store. `next` is launched from now on. yurthub keeps its
    /// certificate, where holdfast does not look for one.
    pub fn replace(&mut self, next: &'a Subject) {
        self.kill();
        for store in ["lib/holdfast", "etc/kubernetes/cache"].map(|it| self.disk.path.join(it)) {
            if store.exists() {
                fs::remove_dir_all(store).unwrap();
            }
        }
        self.subject = next;
    }

    /// Returns the most memory that an agent has had since the last call.
    pub fn take_peak(&mut self) -> f64 {
        self.kill();
        std::mem::take(&mut self.earlier_peak)
    }

    fn kill(&mut self) {
        if let Some(agent) = &mut self.agent {
            agent.assert_running();
            self.stop(false);
        }
    }

    /// The agent's program, on the node and with no argument yet.
    pub fn program(&self) -> Command {
        let mut program = command("nsenter");
        program
            .args(["--net", "--mount", "--target"])
            .arg(self.namespaces.pid().to_string())
            .arg(self.subject.path().canonicalize().unwrap());
        program
    }

    /// Returns at once.
    pub fn launch(&mut self) {
        let mut agent = self.program();
        agent
            .args(["--node-name=edge-1", "--enable-dummy-if=false"])
            .args(self.subject.flags().split_whitespace());
        self.agent = Some(Daemon::start(agent, scratch::directory().join("log")));
    }

    /// Returns once it is ready, for which yurthub needs its certificate approved.
    pub fn start(&mut self) {
        self.launch();
        eventually("the agent is ready", || {
            self.agent.as_mut().unwrap().assert_running();
            let ready = self.lab.fetch(ADMIN, "/v1/readyz");
            if ready.is_none() && matches!(self.subject, Subject::Yurthub(_)) {
                for request in self.lab.kubectl("get csr -oname").lines() {
                    self.lab.kubectl(&format!("certificate approve {request}"));
                }
            }
            ready.is_some()
        });
    }

    /// With SIGTERM, or else SIGKILL.
    pub fn stop(&mut self, gently: bool) {
        self.earlier_peak = self.peak();
        self.earlier_cpu = self.usage().cpu;
        let mut agent = self.agent.take().unwrap();
        if gently {
            agent.terminate();
        }
    }

    pub fn log(&self) -> String {
        self.agent.as_ref().unwrap().log()
    }

    /// A line of `/proc/PID/status`, in bytes.
    pub fn memory(&self, field: &str) -> f64 {
        self.agent.as_ref().unwrap().memory(field) as f64 * 1024.0
    }

    pub fn peak(&self) -> f64 {
        self.earlier_peak.max(self.memory("VmHWM"))
    }

    /// In seconds, so far.
    pub fn cpu(&self) -> f64 {
        self.earlier_cpu + self.agent.as_ref().map_or(0.0, |it| cpu_seconds(it.pid()))
    }

    /// All so far.
    pub fn usage(&self) -> Usage {
        self.disk.sync();
        Usage {
            time: self.born.elapsed().as_secs_f64(),
            cpu: self.cpu(),
            flash: self.disk.written_bytes() as f64,
            uplink: self.link_bytes().iter().sum(),
        }
    }

    /// What the node has received, and what it has sent.
    pub fn link_bytes(&self) -> [f64; 2] {
        let links = fs::read_to_string(format!("/proc/{}/net/dev", self.namespaces.pid())).unwrap();
        let counts = Vec::from_iter(links.split_once("wan:").unwrap().1.split_whitespace());
        [counts[0], counts[8]].map(|count| count.parse().unwrap())
    }

    pub fn usage_since(&self, before: Usage) -> Usage {
        self.usage().less(before, 1.0)
    }

    /// The same a minute from now, since an agent may put its writes off.
    pub fn settled_usage_since(&self, before: Usage) -> Usage {
        let late = setting("HOLDFAST_LATE_SECONDS", 60);
        sleep(Duration::from_secs(late as u64));
        self.await_calm();
        let used = self.usage_since(before);
        if let Subject::Yurthub(_) = self.subject {
            return used;
        }
        // holdfast puts a checkpoint off for longer, unless it is asked for its status.
        output(self.program().arg("status"));
        self.await_calm();
        Usage {
            flash: self.usage_since(before).flash,
            ..used
        }
    }

    /// Until it is not storing a list, which takes yurthub minutes on the large node.
    pub fn await_calm(&self) {
        within(PATIENCE * 10, "the agent's disk is calm", || {
            let before = self.disk.written_bytes();
            sleep(Duration::from_secs(2));
            self.disk.written_bytes() - before < 200_000
        });
    }

    /// How often it has listed unasked. yurthub does, to check its cache, and stores all it gets.
    pub fn relists(&self) -> usize {
        self.log().matches("resourceVersionMatch=Exact").count()
    }

    /// What it uses while left alone: in all, and in the minutes with no such list.
    pub fn idle(&self) -> (Usage, Usage) {
        self.await_calm();
        let (began, mut listing) = (self.usage(), Vec::new());
        for _ in 0..setting("HOLDFAST_IDLE_SECONDS", 600).div_ceil(60) {
            let (relists, before) = (self.relists(), self.usage());
            sleep(Duration::from_secs(60));
            if self.relists() != relists {
                self.await_calm();
                listing.push(self.usage_since(before));
            }
        }
        let all = self.usage_since(began);
        (
            all,
            listing.iter().fold(all, |rest, each| rest.less(*each, 1.0)),
        )
    }
}

/// What it spawns runs in that side's network namespace.
pub fn runtime_in(lab: &Lab, side: &str) -> Runtime {
    lab.inside(side, || {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).enable_all().build().unwrap()
    })
}

/// Runs a task on the runtime's thread, which `block_on` would not.
pub fn finish<T: Send + 'static>(
    runtime: &Runtime,
    task: impl Future<Output = T> + Send + 'static,
) -> T {
    runtime.block_on(runtime.spawn(task)).unwrap()
}
