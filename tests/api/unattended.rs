//! The agent as its unit runs it: from a config file, and reporting to a stand-in for systemd.

use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use crate::harness::agent::{Agent, BINARY};
use crate::harness::process::{Daemon, command};
use crate::harness::scratch;
use crate::harness::wait::eventually;

/// With no flag but `--config`, and no node name.
pub fn configured(agent: &Agent) -> Command {
    let file = scratch::directory().join("holdfast.conf");
    let settings = format!(
        "kubeconfig = {}\nroot-dir = {}\nproxy-port = {}\nserve-port = {}\n\
         proxy-secure-port = {}\nenable-dummy-if = false\n",
        agent.kubeconfig.display(),
        agent.root.display(),
        agent.proxy.port(),
        agent.serve.port(),
        agent.secure.port()
    );
    fs::write(&file, settings).unwrap();
    let mut holdfast = command(BINARY);
    holdfast.arg("--config").arg(file);
    holdfast
}

pub struct Supervisor(UnixDatagram);

impl Supervisor {
    pub fn new() -> Self {
        let socket = UnixDatagram::bind(scratch::directory().join("notify")).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(100)))
            .unwrap();
        Self(socket)
    }

    pub fn start(&self, command: Command) -> Daemon {
        self.start_with(command, None)
    }

    /// With a listener from its file descriptor store.
    pub fn start_with(&self, mut command: Command, kept: Option<&TcpListener>) -> Daemon {
        while self.next().is_some() {}
        let address = self.0.local_addr().unwrap();
        command.env("NOTIFY_SOCKET", address.as_pathname().unwrap());
        // The shell becomes the agent, so its process ID is the agent's.
        let mut shell = Command::new("sh");
        let mut script = "WATCHDOG_PID=$$ WATCHDOG_USEC=9000000 exec \"$@\"".to_owned();
        if let Some(listener) = kept {
            shell.stdin(OwnedFd::from(listener.try_clone().unwrap()));
            script = format!("LISTEN_PID=$$ LISTEN_FDS=1 {script} 3<&0 </dev/null");
        }
        shell.args(["-c", &script, "-"]);
        shell.arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        Daemon::start(shell, scratch::directory().join("holdfast.log"))
    }

    pub fn next(&self) -> Option<String> {
        let mut message = [0; 4096];
        let length = self.0.recv(&mut message).ok()?;
        Some(String::from_utf8(message[..length].to_vec()).unwrap())
    }

    #[track_caller]
    pub fn await_message(&self, part: &str) {
        eventually(&format!("systemd is told {part:?}"), || {
            self.next().is_some_and(|message| message.contains(part))
        });
    }
}
