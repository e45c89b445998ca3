//! `holdfast restart`. The runtime is told to stop the containers, and kubelet starts them again.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::pod_name::{PodName, key};
use super::{BoxError, ask};
use crate::api::object::items;
use crate::api::pod::{containers, has_ended, runtime_uid, status_of};
use crate::host::runtime::{Container, Runtime};
use crate::local_api::WHY;

/// kubelet looks at each pod at least this often, whether or not something has happened.
const START_TIME: Duration = Duration::from_secs(100);
/// It starts a container again within this time, unless it backs off.
const PROMPT_TIME: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const DEFAULT_GRACE_SECONDS: u64 = 30;

#[derive(clap::Args)]
pub struct Restart {
    #[command(flatten)]
    pod: PodName,
    /// Only this one of its containers
    #[arg(long, short)]
    container: Option<String>,
}

impl Restart {
    pub fn run(&self, root: &Path) -> Result<String, BoxError> {
        let (pod, host) = (self.pod.find(root)?, ask::host(root)?);
        let (name, wanted) = (key(&pod), self.names(&pod)?);
        if let Some(reason) = would_stay_down(&pod) {
            Err(format!(
                "pod {name} {reason}; only the cloud can replace it"
            ))?;
        }
        if !host.is_online && !host.serves_kubelet {
            Err(
                "kubelet is not calling the agent, and so could not start it again; see `systemctl status kubelet`",
            )?;
        }
        ask::block_on(async {
            let runtime = connect(&host.paths.runtime_socket).await?;
            let mut found = runtime.containers().await?;
            found.retain(|it| it.pod_uid == runtime_uid(&pod) && wanted.contains(&&*it.name));
            let names =
                Vec::from_iter(BTreeSet::from_iter(found.iter().map(|it| &*it.name))).join(", ");
            if found.is_empty() {
                let why = pod["metadata"]["annotations"][WHY]
                    .as_str()
                    .unwrap_or("see `holdfast pods`");
                Err(format!("pod {name} has no container to restart: {why}"))?;
            }
            match restart(&runtime, &pod, &found).await? {
                true => Ok(format!("pod {name}: restarted {names}")),
                false => Err(format!("pod {name}: stopped {names}, and kubelet has not started all again; `holdfast pods` says why").into()),
            }
        })?
    }

    /// Of the containers that are meant. An init container that has done its work is not.
    fn names<'a>(&'a self, pod: &'a Value) -> Result<Vec<&'a str>, String> {
        let is_done = |name: &str| status_of(pod, name)["state"]["terminated"]["exitCode"] == 0;
        let is_init = |name: &str| {
            items(pod, "/spec/initContainers")
                .any(|it| it["name"] == name && it["restartPolicy"] != "Always")
        };
        let all = containers(&pod["spec"]).filter_map(|it| it["name"].as_str());
        let all = Vec::from_iter(all.filter(|name| !(is_init(name) && is_done(name))));
        match self.container.as_deref() {
            Some(name) if all.contains(&name) => Ok(vec![name]),
            Some(name) => Err(format!(
                "pod {} has no container {name:?} that could restart; choose one of: {}",
                key(pod),
                all.join(", ")
            )),
            None => Ok(all),
        }
    }
}

/// Why kubelet would not start a container of this pod again, as in "the pod ...".
pub fn would_stay_down(pod: &Value) -> Option<String> {
    match pod["spec"]["restartPolicy"].as_str().unwrap_or("Always") {
        _ if pod["metadata"]["deletionTimestamp"].is_string() => Some("is being deleted".into()),
        "Always" => has_ended(&pod["status"]).then(|| "has ended".into()),
        policy => Some(format!(
            "has restartPolicy: {policy}, and would not start again"
        )),
    }
}

pub async fn connect(socket: &Path) -> Result<Runtime, String> {
    let connected = Runtime::connect(socket).await;
    connected.map_err(|cause| format!("cannot reach the container runtime at {}: {cause}; start it, or set container-runtime-endpoint", socket.display()))
}

/// Stops those of one pod's containers that run, and returns whether kubelet has started each anew.
pub async fn restart(runtime: &Runtime, pod: &Value, old: &[Container]) -> io::Result<bool> {
    let grace = pod["spec"]["terminationGracePeriodSeconds"]
        .as_u64()
        .unwrap_or(DEFAULT_GRACE_SECONDS);
    let stops = old
        .iter()
        .filter(|it| it.is_running)
        .map(|it| runtime.stop(it, grace));
    join_all(stops)
        .await
        .into_iter()
        .collect::<io::Result<()>>()?;
    let (stopped, mut has_ended_backoff) = (Instant::now(), false);
    while stopped.elapsed() < START_TIME {
        let mut all = runtime.containers().await?;
        all.retain(|it| it.pod_uid == runtime_uid(pod));
        let is_new = |it: &&Container| old.iter().all(|old| old.id != it.id);
        let is_back = |name: &String| all.iter().filter(is_new).any(|it| it.name == *name);
        if old.iter().all(|it| is_back(&it.name)) {
            return Ok(true);
        }
        if !has_ended_backoff && stopped.elapsed() > PROMPT_TIME {
            has_ended_backoff = true;
            let waiting = Vec::from_iter(old.iter().filter(|it| !is_back(&it.name)));
            end_backoff(runtime, &waiting, &all).await;
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(false)
}

/// kubelet backs off from a container's last exit, for up to five minutes, and knows of that only from
/// the runtime. The end of a sandbox has it look at once, which is harmless if nothing runs in that.
async fn end_backoff(runtime: &Runtime, waiting: &[&Container], all: &[Container]) {
    for container in waiting {
        // kubelet may have removed it already.
        let _ = runtime.remove(container).await;
    }
    if !all.iter().any(|it| it.is_running) {
        for sandbox in BTreeSet::from_iter(waiting.iter().map(|it| &it.sandbox)) {
            let _ = runtime.stop_sandbox(sandbox).await;
        }
    }
}
