//! Runs a kubeconfig's exec plugin, and keeps what it printed for as long as that is good.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, SystemTime};
use std::{io, mem};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, timeout};

use super::manager::{CertificateManager, Warning};
use crate::api::time;
use crate::certs::{self, Certified, Credentials};
use crate::config::Plugin;
use crate::host::blocking;
use crate::upstream::Backoff;

/// A cloud's command-line tool is slow to start on a small board.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_OUTPUT_BYTES: usize = 256 << 10;
/// With these variables, a plugin could notify systemd in the agent's name.
const SERVICE_VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "JOURNAL_STREAM"];

pub struct PluginRunner {
    plugin: Option<Plugin>,
    /// The last run's outcome. Its roots are filled in at each use.
    outcome: Result<Credentials, Warning>,
    /// When to run it again, if ever.
    due: Option<Instant>,
    /// When a refusal by the server may cause a run.
    earliest: Instant,
    backoff: Backoff,
}

impl Default for PluginRunner {
    fn default() -> Self {
        Self {
            plugin: None,
            outcome: Err(Warning::new("", "")),
            due: None,
            earliest: Instant::now(),
            backoff: Backoff::new(FIRST_PAUSE),
        }
    }
}

impl PluginRunner {
    pub fn due_in(&self) -> Duration {
        let left = |due: Instant| due.saturating_duration_since(Instant::now());
        self.due.map_or(Duration::MAX, left).max(FIRST_PAUSE / 2)
    }

    /// Returns the plugin's credentials with the roots of `base`. The plugin runs only if that is due.
    pub async fn complete(
        &mut self,
        certificates: &CertificateManager,
        plugin: &Plugin,
        base: Credentials,
    ) -> Result<Credentials, Warning> {
        let (now, refused) = (Instant::now(), certificates.is_refused());
        if self.plugin.as_ref() != Some(plugin)
            || self.due.is_some_and(|due| due <= now)
            || (refused && self.earliest <= now)
        {
            self.plugin = Some(plugin.clone());
            let printed = run(plugin, request(certificates, plugin, &base)).await;
            let parsed = printed.and_then(|printed| parse(&printed, SystemTime::now()));
            // A credential that has already expired suggests a wrong clock, so the backoff still applies.
            let life = parsed
                .as_ref()
                .map_or(Some(Duration::ZERO), |parsed| parsed.1);
            if !refused && life != Some(Duration::ZERO) {
                self.backoff.reset();
            }
            let pause = self.backoff.pause(LONGEST_PAUSE);
            self.earliest = Instant::now() + pause;
            self.due = life.and_then(|life| Instant::now().checked_add((life / 5 * 4).max(pause)));
            self.outcome = parsed.map(|parsed| parsed.0).map_err(|cause| {
                Warning::new(
                    format!("the exec plugin {} {cause}", plugin.command.display()),
                    "run it by hand, and see that the service's sandbox allows what it does",
                )
            });
        }
        Ok(Credentials {
            roots: base.roots,
            ..self.outcome.clone()?
        })
    }
}

fn request(certificates: &CertificateManager, plugin: &Plugin, base: &Credentials) -> Value {
    let mut spec = json!({"interactive": false});
    if plugin.wants_cluster {
        let server = json!(certificates.upstream.servers().first());
        spec["cluster"] = certificates.cluster.to_json(server, &base.roots);
    }
    json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
}

/// The credentials, and how long they hold. No message quotes the output.
fn parse(printed: &[u8], now: SystemTime) -> Result<(Credentials, Option<Duration>), String> {
    let printed: Value = serde_json::from_slice(printed).map_err(|_| "printed no JSON")?;
    let status = &printed["status"];
    let field = |name: &str| status[name].as_str().filter(|text| !text.is_empty());
    let token = field("token").map(|token| certs::bearer(token).ok_or("printed an unusable token"));
    let client = field("clientCertificateData").map(|certificate| {
        let key = field("clientKeyData").unwrap_or_default();
        let pair = Certified::parse(&format!("{certificate}\n{key}"));
        pair.map_err(|cause| format!("printed an unusable certificate: {cause}"))
    });
    let credentials = Credentials {
        roots: Vec::new(),
        client: client.transpose()?,
        token: token.transpose()?,
    };
    if credentials.client.is_none() && credentials.token.is_none() {
        return Err("printed no ExecCredential with a token or a certificate".into());
    }
    let end = field("expirationTimestamp")
        .map(|text| time::parse(text).ok_or("printed an expirationTimestamp that is not RFC 3339"));
    let life = |end: SystemTime| end.duration_since(now).unwrap_or_default();
    Ok((credentials, end.transpose()?.map(life)))
}

/// Dropping this kills the plugin's process group, unless the plugin has already exited.
struct Running(Option<Child>);

impl Running {
    async fn ended(&mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.0.as_mut().map_or(Ok(None), Child::try_wait)? {
                self.0 = None;
                return Ok(status);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

async fn run(plugin: &Plugin, request: Value) -> Result<Vec<u8>, String> {
    let mut command = Command::new(&plugin.command);
    for name in SERVICE_VARIABLES {
        command.env_remove(name);
    }
    command
        .args(&plugin.arguments)
        .envs(plugin.environment.iter().cloned())
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let running = async {
        // It waits for the program to be read from the disk.
        let start = move || command.spawn().map(|child| Running(Some(child)));
        let mut running = blocking(start).await?;
        let child = running.0.as_mut().ok_or(io::ErrorKind::NotFound)?;
        let mut output = Output::of(child.stdout.take())?;
        let mut errors = Output::of(child.stderr.take())?;
        // This waits for the exit and not for the pipes, which a daemon started by the plugin would keep
        // open.
        let status = tokio::select! {
            status = running.ended() => status?,
            cause = output.gather() => return Err(cause),
            cause = errors.gather() => return Err(cause),
        };
        Ok::<_, io::Error>((status, output.finish(), errors.finish()))
    };
    match timeout(TIME_LIMIT, running).await {
        Ok(Ok((status, output, _))) if status.success() => Ok(output),
        Ok(Ok((status, _, errors))) => {
            let errors = String::from_utf8_lossy(&errors);
            let last = errors.trim().lines().next_back().unwrap_or_default();
            let last = &last[..last.floor_char_boundary(200)];
            Err(format!("failed ({status}): {last:?}"))
        }
        Ok(Err(cause)) => Err(match &plugin.install_hint {
            Some(hint) => format!("cannot be run: {cause} ({hint:?})"),
            None => format!("cannot be run: {cause}"),
        }),
        Err(_) => Err(format!("did not end in {} s", TIME_LIMIT.as_secs())),
    }
}

struct Output {
    pipe: pipe::Receiver,
    bytes: Vec<u8>,
}

impl Output {
    fn of(pipe: Option<impl Into<OwnedFd>>) -> io::Result<Self> {
        Ok(Self {
            pipe: pipe::Receiver::from_owned_fd(pipe.ok_or(io::ErrorKind::BrokenPipe)?.into())?,
            bytes: Vec::new(),
        })
    }

    /// Returns only with a failure.
    async fn gather(&mut self) -> io::Error {
        while self.bytes.len() <= MAX_OUTPUT_BYTES {
            match self.pipe.read_buf(&mut self.bytes).await {
                Ok(0) => std::future::pending().await,
                Ok(_) => {}
                Err(cause) => return cause,
            }
        }
        io::Error::other("it prints without end")
    }

    /// Reads the pipe directly, since tokio may not have been notified of the last bytes yet.
    fn finish(&mut self) -> Vec<u8> {
        let mut chunk = [0; 4096];
        while let Ok(count @ 1..) = nix::unistd::read(&self.pipe, &mut chunk)
            && self.bytes.len() <= MAX_OUTPUT_BYTES
        {
            self.bytes.extend(&chunk[..count]);
        }
        mem::take(&mut self.bytes)
    }
}

#[cfg(any(test, fuzzing))]
#[path = "../../tests/fuzz/checks/plugin.rs"]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::certs::fixtures::{EC_CERTIFICATE, EC_KEY, RSA_KEY};

    fn shell(script: &str) -> Plugin {
        Plugin {
            command: "sh".into(),
            arguments: vec!["-c".into(), script.into()],
            ..Plugin::default()
        }
    }

    #[test]
    fn output_is_read_with_its_life_and_never_quoted() {
        let now = humantime::parse_rfc3339("2030-01-01T12:00:00Z").unwrap();
        let read = |status: Value| parse(json!({"status": status}).to_string().as_bytes(), now);
        for (end, seconds) in [
            ("2030-01-01T12:10:00Z", 600),
            ("2030-01-01T13:40:00.5+01:30", 600),
            ("2030-01-01T07:10:00-05:00", 600),
            ("2020-01-01T00:00:00Z", 0),
        ] {
            let (_, life) = read(json!({"token": "t", "expirationTimestamp": end})).unwrap();
            assert_eq!(life.unwrap().as_secs(), seconds, "{end}");
        }
        let pair = |key| json!({"clientCertificateData": EC_CERTIFICATE, "clientKeyData": key});
        let (credentials, life) = read(pair(EC_KEY)).unwrap();
        assert!(credentials.client.is_some() && life.is_none());
        for bad in [
            pair(RSA_KEY),
            json!({"token": "hunter2 x"}),
            json!({"token": "t", "expirationTimestamp": "hunter2+é:é"}),
            json!("hunter2"),
        ] {
            assert!(!read(bad).unwrap_err().contains("hunter2"));
        }
    }

    #[tokio::test]
    async fn a_plugin_is_done_when_it_ends_and_is_stopped_when_it_floods() {
        let outcome = async |script| run(&shell(script), json!("asked")).await;
        let daemon = outcome("sleep 60 & echo $! $KUBERNETES_EXEC_INFO")
            .await
            .unwrap();
        let daemon = String::from_utf8(daemon).unwrap();
        let (id, asked) = daemon.split_once(' ').unwrap();
        nix::sys::signal::kill(Pid::from_raw(id.parse().unwrap()), Signal::SIGKILL).unwrap();
        assert_eq!(asked, "\"asked\"\n");
        assert!(outcome("yes").await.unwrap_err().contains("without end"));
        let failure = outcome("echo a >&2; echo no role >&2; exit 3").await;
        assert_eq!(failure.unwrap_err(), "failed (exit status: 3): \"no role\"");
    }

    #[tokio::test(start_paused = true)]
    async fn a_plugin_that_hangs_is_given_up() {
        let failure = run(&shell("sleep 600"), Value::Null).await.unwrap_err();
        assert_eq!(failure, "did not end in 30 s");
    }
}
