//! Sends a command to the running agent, over its control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::autonomy::{Finding, Status};
use crate::host::clock;
use crate::server::control::{self, Command, Host, Line};

/// Longer than the agent waits for a hung disk.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("no agent is running with --root-dir {}; start it with `systemctl start holdfast`, or give the --root-dir that it runs with", .0.display())]
    NotRunning(PathBuf),
    #[error("permission denied: only root and the agent's own user may look into {}; use sudo", .0.display())]
    Denied(PathBuf),
    #[error("the agent does not answer: {0}; see `journalctl -u holdfast`")]
    Broken(io::Error),
    #[error("{0}")]
    Failed(String),
    #[error("cannot write the output: {0}")]
    Output(io::Error),
}

/// Calls `each` with every item of the answer.
pub fn ask(
    root: &Path,
    command: &Command,
    each: &mut dyn FnMut(Value) -> io::Result<()>,
) -> Result<(), AskError> {
    let mut stream = match control::connect(root) {
        Ok(Some(stream)) => stream,
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            return Err(AskError::Denied(root.into()));
        }
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            return Err(AskError::Failed(format!(
                "cannot use {} as --root-dir: {cause}",
                root.display()
            )));
        }
        _ => return Err(AskError::NotRunning(root.into())),
    };
    stream
        .set_read_timeout(Some(TIMEOUT))
        .map_err(AskError::Broken)?;
    // An agent that refuses the caller closes at once, and its reason is there to be read.
    let _ = serde_json::to_string(command).map(|json| stream.write_all((json + "\n").as_bytes()));
    for line in BufReader::new(stream).lines() {
        let line = line.and_then(|line| Ok(serde_json::from_str(&line)?));
        match line.map_err(AskError::Broken)? {
            Line::Item(item) => each(item).map_err(AskError::Output)?,
            Line::Failed(reason) => return Err(AskError::Failed(reason)),
            Line::Denied => return Err(AskError::Denied(root.into())),
            Line::End => return Ok(()),
        }
    }
    Err(AskError::Broken(ErrorKind::UnexpectedEof.into()))
}

/// Every item of the answer.
pub fn all(root: &Path, command: &Command) -> Result<Vec<Value>, AskError> {
    let mut items = Vec::new();
    ask(root, command, &mut |item| {
        items.push(item);
        Ok(())
    })?;
    Ok(items)
}

fn one<T: DeserializeOwned>(root: &Path, command: &Command) -> Result<T, AskError> {
    let answer = all(root, command)?.pop().unwrap_or_default();
    serde_json::from_value(answer).map_err(|cause| AskError::Broken(cause.into()))
}

pub fn host(root: &Path) -> Result<Host, AskError> {
    one(root, &Command::Host)
}

/// For the little of a command that is asynchronous.
pub fn block_on<T>(work: impl Future<Output = T>) -> Result<T, AskError> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    Ok(runtime.map_err(AskError::Broken)?.block_on(work))
}

pub fn status(root: &Path) -> Result<Status, AskError> {
    let mut status: Status = one(root, &Command::Status)?;
    // Looked up here, since the agent must not wait for a disk.
    if status.store.is_some() && !clock::has_floor() {
        status.check.warnings.push(Finding::new(
            "clock",
            "nothing keeps the clock from starting in the past, where kubelet misbehaves",
            "start the agent through holdfast.service, which brings holdfast-clock.service, unless the board has a clock battery",
        ));
    }
    Ok(status)
}
