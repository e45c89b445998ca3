//! A lab of the test's own (see `tests/lab/README.md`), with the agent on its node.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use super::agent::BINARY;
use super::chart::Release;
use super::http::Client;
use super::pki::Authority;
use super::process::{Daemon, command, output};
use super::scratch;
use super::teardown::Teardown;
use super::wait::{eventually, within};

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
pub const API_SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 77, 0, 1), 6443);
pub const AGENT_URL: &str = "http://127.0.0.1:10261";
/// Runs a command in the node, in a mount namespace that has no cgroup v2.
pub const ON_CGROUP_V1: [&str; 7] = [
    "node",
    "unshare",
    "--mount",
    "sh",
    "-c",
    r#"umount --all --lazy --types cgroup2 && exec "$@""#,
    "sh",
];
pub const SERVE_PORT: u16 = 10267;

/// Labs take turns at what is heavy or timed, so that one's start is not on another's stopwatch.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Lab {
    pub dir: PathBuf,
    /// The build of the agent that it starts.
    pub program: PathBuf,
    /// For each start of the agent.
    pub flags: Vec<String>,
    name: String,
    stores: PathBuf,
    settings: Vec<(&'static str, &'static str)>,
    agent: Option<Daemon>,
    booted: SystemTime,
    _teardown: Teardown,
}

impl Lab {
    /// The cloud, and a Ready node whose kubelet goes through the agent. `settings` are `LAB_*`.
    pub fn start(settings: &[(&'static str, &'static str)]) -> Self {
        Self::start_with_store_in(None, settings)
    }

    /// The same, with the agent's root directory somewhere other than in the lab's.
    pub fn start_with_store_in(
        parent: Option<&Path>,
        settings: &[(&'static str, &'static str)],
    ) -> Self {
        let mut lab = Self::new(parent, settings);
        lab.boot_after(|_| ());
        lab
    }

    /// Starts the cloud, has the node's disk prepared, and waits until the node is Ready behind the agent.
    pub fn boot_after<T>(&mut self, prepare: impl FnOnce(&Self) -> T) -> T {
        let turn = turn();
        self.run(&["up"]);
        let prepared = prepare(self);
        self.start_agent("edge", &[]);
        self.run(&["node-up", AGENT_URL]);
        drop(turn);
        self.await_condition("node/edge-1", "Ready", "True");
        prepared
    }

    /// The cloud, and a Ready node on which the agent has not been installed.
    pub fn start_without_agent() -> Self {
        let lab = Self::new(None, &[]);
        let turn = turn();
        lab.run(&["up"]);
        lab.run(&["node-up"]);
        drop(turn);
        lab.await_condition("node/edge-1", "Ready", "True");
        lab
    }

    /// Nothing runs yet.
    pub fn new(parent: Option<&Path>, settings: &[(&'static str, &'static str)]) -> Self {
        let name = format!("holdfast-{:08x}", fastrand::u32(..));
        let dir = Path::new("/tmp").join(&name);
        let script = Path::new(TESTS).join("lab/lab");
        Self {
            _teardown: Teardown::new(r#"LAB_DIR=$2 "$1" down"#, &[&script, &dir]),
            stores: parent.unwrap_or(&dir).to_owned(),
            dir,
            program: std::env::var_os("HOLDFAST_TEST_AGENT").map_or(BINARY.into(), PathBuf::from),
            flags: Vec::new(),
            name,
            settings: settings.to_vec(),
            agent: None,
            booted: SystemTime::now(),
        }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = command(format!("{TESTS}/lab/lab"));
        command
            .args(arguments)
            .env("LAB_DIR", &self.dir)
            .envs(self.settings.iter().copied());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        output(&mut self.command(arguments))
    }

    /// kubectl as administrator in the cloud. `arguments` are split at spaces.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        output(self.command(&["kubectl"]).args(arguments.split(' ')))
    }

    /// Applies a file under `tests/`.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.run(&["kubectl", "apply", "-f", &format!("{TESTS}/{manifest}")]);
    }

    #[track_caller]
    pub fn create(&self, objects: &[Value]) {
        let file = self.dir.join("objects.json");
        fs::write(
            &file,
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )
        .unwrap();
        self.run(&["kubectl", "create", "-f", file.to_str().unwrap()]);
    }

    /// What one of the agent's commands prints as JSON.
    #[track_caller]
    pub fn holdfast(&self, name: &str) -> Value {
        let output = self
            .holdfast_command()
            .args([name, "--output=json"])
            .output()
            .unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    pub fn holdfast_command(&self) -> Command {
        let mut holdfast = command(&self.program);
        holdfast
            .arg("--root-dir")
            .arg(self.stores.join("holdfast-node"));
        holdfast
    }

    /// Installs the chart with the node's own DNS. No controller runs here, so this makes the DaemonSet as that would.
    pub fn add_dns(&self, values: &[&str]) {
        self.inside("cloud", || self.release().install(values));
        let manifest = self.kubectl(
            r"-n kube-system get configmap holdfast-dns -o jsonpath={.data.daemonset\.json}",
        );
        let mut set: Value = serde_json::from_str(&manifest).unwrap();
        set["metadata"]["namespace"] = "kube-system".into();
        self.create(&[set]);
    }

    /// The chart, not yet installed. Use it [`inside`](Self::inside) the cloud.
    pub fn release(&self) -> Release {
        let pki = self.dir.join("pki");
        let authority = Authority::at(pki.join("ca.crt"), pki.join("ca.key"));
        Release::at(API_SERVER.into(), &authority)
    }

    /// Gives kubelet a file under `tests/` as a static pod.
    pub fn add_static_pod(&self, manifest: &str) {
        let target = self.dir.join("node/manifests/static.yaml");
        fs::copy(Path::new(TESTS).join(manifest), target).unwrap();
    }

    /// Writes `/var/lib/PATH` on the node.
    pub fn write_on_node(&self, path: &str, content: &str) {
        let path = self.dir.join("node/lib").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// The status of a condition as the cloud has it; empty if it or the object is absent.
    pub fn condition(&self, object: &str, kind: &str) -> String {
        let path = format!("{{.status.conditions[?(@.type=='{kind}')].status}}");
        self.kubectl(&format!(
            "get {object} --ignore-not-found -o jsonpath={path}"
        ))
    }

    #[track_caller]
    pub fn await_condition(&self, object: &str, kind: &str, status: &str) {
        eventually(
            &format!("the cloud has {kind}={status} for {object}"),
            || self.condition(object, kind) == status,
        );
    }

    /// The log of `kubelet`, `kube-proxy` and so on.
    pub fn log(&self, program: &str) -> String {
        let log = fs::read(self.dir.join(format!("log/{program}.log"))).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    /// Runs `lab ARGUMENTS` until the result is dropped.
    pub fn spawn(&self, arguments: &[&str]) -> Daemon {
        Daemon::start(self.command(arguments), scratch::directory().join("log"))
    }

    /// Starts the agent as the node, after SIGKILL to the last one. `place` is `edge`, `service`
    /// or `node`.
    #[track_caller]
    pub fn start_agent(&mut self, place: &str, flags: &[&str]) {
        self.agent = None;
        self.agent = Some(self.spawn_agent(place, "node", SERVE_PORT, flags));
    }

    /// The same in the node, where the agent sees only cgroup v1. `before` begins its command.
    #[track_caller]
    pub fn start_agent_on_cgroup_v1(&mut self, before: &[&str]) {
        self.agent = None;
        let place = [&ON_CGROUP_V1[..], before].concat();
        self.agent = Some(self.spawn_agent_by(&place, "node", SERVE_PORT, &[]));
    }

    pub fn kill_agent(&mut self) {
        self.agent = None;
    }

    /// Runs a shell command in the running container of that name, without the cloud. Returns
    /// its output, or else its errors.
    pub fn exec(&self, container: &str, script: &str) -> Result<String, String> {
        let mut command = self.command(&["exec", container, "sh", "-c", script]);
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        match output.status.success() {
            true => Ok(text(&output.stdout)),
            false => Err(text(&output.stderr)),
        }
    }

    /// Starts an agent with `IDENTITY.kubeconfig`, and waits until it is ready on `serve_port`.
    #[track_caller]
    pub fn spawn_agent(
        &self,
        place: &str,
        identity: &str,
        serve_port: u16,
        flags: &[&str],
    ) -> Daemon {
        self.spawn_agent_by(&[place], identity, serve_port, flags)
    }

    #[track_caller]
    fn spawn_agent_by(
        &self,
        place: &[&str],
        identity: &str,
        serve_port: u16,
        flags: &[&str],
    ) -> Daemon {
        let dir = self.dir.display();
        let mut own = vec![
            format!("--kubeconfig={dir}/{identity}.kubeconfig"),
            format!("--root-dir={}/holdfast-{identity}", self.stores.display()),
            format!("--serve-port={serve_port}"),
        ];
        // Outside the node, the defaults would lead to the host's own runtime and files.
        let help = output(command(&self.program).arg("--help"));
        let paths = [
            ("--kubelet-root-dir", "lib/kubelet"),
            ("--container-runtime-endpoint", "lib/containerd.sock"),
            ("--cni-conf-dir", "cni"),
            ("--pod-logs-dir", "log/pods"),
        ];
        let known = paths.iter().filter(|(flag, _)| help.contains(flag));
        own.extend(known.map(|(flag, path)| format!("{flag}={dir}/node/{path}")));
        let own = Vec::from_iter(own.iter().chain(&self.flags).map(String::as_str));
        // In the node it is the child of what is killed.
        let binary = self.program.to_str().unwrap();
        let program = ["setpriv", "--pdeathsig=KILL", binary, "--node-name=edge-1"];
        let mut agent = self.spawn(&[place, &program, &own[..], flags].concat());
        eventually("the agent is ready", || {
            agent.assert_running();
            self.fetch((Ipv4Addr::LOCALHOST, serve_port), "/v1/readyz")
                .is_some()
        });
        agent
    }

    /// Waits until the agent's last word on the link is `state`: "up" or "down".
    #[track_caller]
    pub fn await_link(&self, state: &str, limit: Duration) {
        within(limit, &format!("the link is {state}"), || {
            let log = self.agent.as_ref().unwrap().log();
            log.rsplit("link is ")
                .next()
                .is_some_and(|rest| rest.starts_with(state))
        });
    }

    /// Kills the agent and everything on the node.
    pub fn power_off(&mut self) {
        self.agent = None;
        self.run(&["node-off"]);
        self.booted = SystemTime::now();
    }

    /// Starts the agent and the node, whose pods must serve exactly `pages` within `limit`.
    #[track_caller]
    pub fn power_on(&mut self, pages: &BTreeSet<String>, limit: Duration) {
        let _turn = turn();
        let start = Instant::now();
        self.start_agent("edge", &[]);
        let ready = start.elapsed();
        self.run(&["node-up", AGENT_URL]);
        self.await_pages(pages);
        let serving = start.elapsed();
        let test = thread::current().name().unwrap_or_default().to_owned();
        println!(
            "{test}: after power-on the agent was ready in {ready:.2?}, pods in {serving:.1?}"
        );
        assert!(ready < Duration::from_secs(1), "the agent took {ready:?}");
        assert!(serving < limit, "the pods took {serving:?}");
    }

    #[track_caller]
    pub fn await_pages(&self, pages: &BTreeSet<String>) {
        eventually(&format!("the pods serve {pages:?}"), || {
            self.pages() == *pages
        });
    }

    /// What the pods that have an address serve on port 8080. It asks neither cloud nor agent.
    pub fn pages(&self) -> BTreeSet<String> {
        let leases = fs::read_dir(self.dir.join("node/lib/cni/networks/lab"));
        let page = |lease: fs::DirEntry| {
            // A lease from before the power cut leads nowhere, slowly.
            (lease.metadata().ok()?.modified().ok()? >= self.booted).then_some(())?;
            self.fetch((lease.file_name().to_str()?.parse().ok()?, 8080), "/")
        };
        leases
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(page)
            .collect()
    }

    /// The body of a successful GET by root from the node's network.
    pub fn fetch(&self, address: (Ipv4Addr, u16), path: &str) -> Option<String> {
        let address = SocketAddr::from(address);
        self.inside("edge", || {
            // The client would wait minutes for an address that nothing holds.
            std::net::TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok()?;
            let client = Client::new(address, None).timeout(Duration::from_secs(5));
            let reply = client.try_send("GET", path, &[]).ok()?;
            (reply.status == 200).then(|| reply.text().trim().to_owned())
        })
    }

    /// The network namespace of `cloud` or `edge`.
    pub fn network(&self, side: &str) -> PathBuf {
        format!("/run/netns/{}-{side}", self.name).into()
    }

    /// Does `work` on a thread in that namespace. Threads that it starts are there too.
    pub fn inside<T: Send>(&self, side: &str, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(self.network(side)).unwrap();
        let enter = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// What the agent answers to the node's own GET.
    #[track_caller]
    pub fn ask_agent(&self, path: &str) -> Value {
        let body = self.fetch((Ipv4Addr::LOCALHOST, 10261), path).expect(path);
        serde_json::from_str(&body).unwrap()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            if self.dir.join("node/pid").exists() {
                eprintln!("the pods serve {:?}", self.pages());
            }
            for program in ["node", "kubelet"] {
                let log = self.log(program);
                eprintln!("---- end of {program}.log ----");
                let lines: Vec<_> = log.lines().rev().take(30).collect();
                lines.iter().rev().for_each(|line| eprintln!("{line:.400}"));
            }
        }
    }
}
