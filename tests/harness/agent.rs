//! The built binary, on ports and a root directory of its own.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use serde_json::Value;

use super::http::{Client, trusting};
use super::ports::free_address;
use super::process::{Daemon, command, output};
use super::scratch;
use super::wait::{eventually, within};

pub const BINARY: &str = env!("CARGO_BIN_EXE_holdfast");

pub fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(str::to_owned).collect()
}

/// The certificate of the CA in a root directory, without its key.
pub fn authority_in(root: &Path) -> String {
    let stored = fs::read_to_string(root.join("pod-ca.pem")).unwrap();
    stored[..stored.find("-----BEGIN PRIVATE").unwrap()].to_owned()
}

pub struct FakeClock(PathBuf);

impl FakeClock {
    /// As libfaketime takes it: `+30d`, or `@1970-01-02 00:00:00`.
    pub fn set(&self, time: &str) {
        let staged = self.0.with_extension("new");
        fs::write(&staged, time).unwrap();
        fs::rename(staged, &self.0).unwrap();
    }
}

/// Changes to the public fields take effect at the next start.
pub struct Agent {
    /// [`BINARY`], or the words of `HOLDFAST_TEST_AGENT`: another build, and any emulator before it.
    pub program: Vec<String>,
    pub node: String,
    pub kubeconfig: PathBuf,
    pub root: PathBuf,
    pub flags: Vec<String>,
    pub environment: Vec<(&'static str, String)>,
    pub proxy: SocketAddr,
    pub serve: SocketAddr,
    /// The listener for pods.
    pub secure: SocketAddr,
    daemon: Option<Daemon>,
}

impl Agent {
    /// An agent that has not been started.
    pub fn new(node: &str, kubeconfig: &Value) -> Self {
        let directory = scratch::directory();
        let agent = Self {
            program: env::var("HOLDFAST_TEST_AGENT")
                .map_or_else(|_| vec![BINARY.to_owned()], |line| words(&line)),
            node: node.to_owned(),
            kubeconfig: directory.join("kubeconfig"),
            root: directory.join("root"),
            flags: Vec::new(),
            environment: Vec::new(),
            proxy: free_address(),
            serve: free_address(),
            secure: free_address(),
            daemon: None,
        };
        agent.configure(kubeconfig);
        agent
    }

    pub fn configure(&self, kubeconfig: &Value) {
        fs::write(&self.kubeconfig, kubeconfig.to_string()).unwrap();
    }

    pub fn flag(&mut self, name: &str, value: &str) {
        self.flags.push(format!("{name}={value}"));
    }

    /// From its next start. It is kept from this machine's own cache directory.
    pub fn call_it_yurthub(&mut self) {
        let name = scratch::directory().join("yurthub");
        std::os::unix::fs::symlink(BINARY, &name).unwrap();
        self.program = vec![name.display().to_string()];
        self.flag("--disk-cache-path", "");
    }

    /// From its next start, it alone has a wall clock that can be moved. It must be linked dynamically.
    pub fn fake_clock(&mut self) -> FakeClock {
        let library = output(Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]));
        let clock = FakeClock(scratch::directory().join("time"));
        clock.set("+0");
        self.environment.extend([
            ("LD_PRELOAD", library.trim().to_owned()),
            ("FAKETIME_TIMESTAMP_FILE", clock.0.display().to_string()),
            ("FAKETIME_NO_CACHE", "1".to_owned()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".to_owned()),
        ]);
        clock
    }

    /// From its next start, each write to a database takes as long as on a busy card.
    pub fn slow_down_writes(&mut self) {
        let strace = "strace -D -f --seccomp-bpf -o /dev/null -e trace=pwrite64 -e inject=pwrite64:delay_enter=50000";
        self.program.splice(..0, words(strace));
    }

    fn command(&self) -> Command {
        let mut command = command(&self.program[0]);
        command
            .args(&self.program[1..])
            .arg("--kubeconfig")
            .arg(&self.kubeconfig)
            .arg("--root-dir")
            .arg(&self.root)
            .args(["--node-name", &self.node])
            .args(["--proxy-port", &self.proxy.port().to_string()])
            .args(["--serve-port", &self.serve.port().to_string()])
            .args(["--proxy-secure-port", &self.secure.port().to_string()])
            // It shares the machine's network, where it must make no interface.
            .arg("--enable-dummy-if=false")
            .args(&self.flags)
            .envs(self.environment.iter().cloned());
        command
    }

    fn spawn(&self) -> Daemon {
        Daemon::start(self.command(), scratch::directory().join("holdfast.log"))
    }

    /// Starts it, after SIGKILL if it is running, and returns once it is ready.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_until("/v1/readyz");
    }

    /// The same, for an agent that may never be ready.
    #[track_caller]
    pub fn launch(&mut self) {
        self.start_until("/v1/healthz");
    }

    #[track_caller]
    fn start_until(&mut self, route: &str) {
        self.kill();
        let (health, daemon) = (self.health(), self.spawn());
        let daemon = self.daemon.insert(daemon);
        eventually(&format!("the agent answers {route}"), || {
            daemon.assert_running();
            health.answers(route)
        });
    }

    /// What it says when it refuses to start.
    #[track_caller]
    pub fn refusal(&self) -> String {
        let mut daemon = self.spawn();
        let (status, log) = (daemon.wait(), daemon.log());
        assert!(matches!(status.code(), Some(1..100)), "{status}: {log}");
        log
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.daemon.as_mut().unwrap().terminate()
    }

    /// Talks to it as kubelet does, with no credentials.
    pub fn client(&self) -> Client {
        Client::new(self.proxy, None)
    }

    /// The certificate of the node's own CA, as PEM. Waits until pods are served.
    #[track_caller]
    pub fn authority(&self) -> String {
        eventually("pods are served", || self.log().contains("serving pods"));
        authority_in(&self.root)
    }

    /// Talks to it as a pod does, trusting only the node's CA. It has no token yet.
    #[track_caller]
    pub fn pod_client(&self) -> Client {
        Client::new(self.secure, Some(trusting(&self.authority())))
    }

    pub fn health(&self) -> Client {
        Client::new(self.serve, None)
    }

    /// The log since the last start.
    pub fn log(&self) -> String {
        self.daemon.as_ref().unwrap().log()
    }

    /// Waits until the last word of the log on the link is `state`: "up" or "down".
    #[track_caller]
    pub fn await_link(&self, state: &str, limit: Duration) {
        within(limit, &format!("the link is {state}"), || {
            self.log()
                .rsplit_once("link is ")
                .is_some_and(|(_, rest)| rest.starts_with(state))
        });
    }

    /// A line of `/proc/PID/status` that counts memory, in KiB.
    pub fn memory(&self, field: &str) -> u64 {
        self.daemon.as_ref().unwrap().memory(field)
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().pid()
    }

    pub fn last_write(&self) -> SystemTime {
        let modified = |file: PathBuf| file.metadata().ok()?.modified().ok();
        self.files().into_iter().filter_map(modified).max().unwrap()
    }

    /// The root directory and everything below it.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut found = vec![self.root.clone()];
        let mut next = 0;
        while let Some(path) = found.get(next) {
            let entries = fs::read_dir(path).into_iter().flatten();
            found.extend(entries.map(|entry| entry.unwrap().path()));
            next += 1;
        }
        found
    }
}
