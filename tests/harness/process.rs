//! Child processes that cannot outlive the test process.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread;

use super::wait::eventually;

/// A command that the kernel kills when the thread that spawned it ends. It inherits no proxy.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program);
    for name in ["https_proxy", "http_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command.stdin(Stdio::null());
    command
}

/// A [`command`] for etcd or one of Kubernetes' programs, fetched if need be.
pub fn tool(program: &str) -> Command {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools");
    let directory = output(Command::new(tools).arg(program));
    command(Path::new(directory.trim()).join(program))
}

/// What a command prints. It must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8(output.stdout).unwrap()
}

/// A line of `/proc/PID/status` that counts memory, in KiB.
pub fn memory(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Of all its threads, so far.
pub fn cpu_seconds(pid: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32)).unwrap();
    std::time::Duration::from(clock.now().unwrap()).as_secs_f64()
}

/// A running server. Dropping it sends SIGKILL.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        // Shared servers outlive the test that started them, so one lasting thread spawns them all.
        type Job = (Command, mpsc::Sender<std::io::Result<Child>>);
        static SPAWNER: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
            let (sender, jobs) = mpsc::channel::<Job>();
            thread::spawn(move || {
                for (mut command, reply) in jobs {
                    reply.send(command.spawn()).unwrap();
                }
            });
            sender
        });
        let file = File::create(&log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let (reply, child) = mpsc::channel();
        SPAWNER.send((command, reply)).unwrap();
        let child = child.recv().unwrap().expect("setpriv, from util-linux");
        Self { child, log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn memory(&self, field: &str) -> u64 {
        memory(self.pid(), field)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("{} ended with {status}", self.log.display());
        }
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(&mut self) -> ExitStatus {
        self.assert_running();
        output(Command::new("sh").args(["-c", &format!("kill -TERM {}", self.pid())]));
        self.wait()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.child.wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("---- end of {} ----\n{tail}", self.log.display());
        }
    }
}
