//! The containers that dial the agent. Once kubelet has left it, their `ca.crt` loses the node's CA, so
//! they must start again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use futures_util::future::join_all;
use serde_json::Value;

use super::ask::{self, AskError};
use super::flags::Flags;
use super::restart::{connect, restart, would_stay_down};
use super::{BoxError, cache};
use crate::api::object::items;
use crate::api::pod::{TOKEN_MOUNT, runtime_uid};
use crate::cache::Query;
use crate::host::runtime::{Container, Runtime};
use crate::node::token_holders;

pub struct Dependents {
    socket: PathBuf,
    /// `None` if no agent runs to say.
    is_online: Option<bool>,
    /// Each pod as it is stored, or else null, with its containers.
    pods: Vec<(Value, Vec<Container>)>,
    /// Why the runtime could not be asked, if the stored pods have containers that may dial the agent.
    unknown: Option<String>,
}

impl Dependents {
    /// Fails if a detach takes `--force`, and that is not given.
    pub fn of_detach(flags: &Flags, is_attached: bool, force: bool) -> Result<Self, BoxError> {
        let dependents = Self::find(flags)?;
        match dependents.objection(is_attached).filter(|_| !force) {
            Some(objection) => {
                Err(format!("kubelet stays as it is: {objection}, or use --force").into())
            }
            None => Ok(dependents),
        }
    }

    fn find(flags: &Flags) -> Result<Self, BoxError> {
        let root = &flags.root_dir;
        let ((paths, listener), is_online) = match ask::host(root) {
            Ok(host) => ((host.paths, host.pod_listener), Some(host.is_online)),
            Err(denied @ AskError::Denied(_)) => Err(denied)?,
            Err(_) => (flags.host(), None),
        };
        let (mut stored, query) = (
            BTreeMap::new(),
            Query {
                resource: Some("pods".into()),
                ..Query::default()
            },
        );
        // Without a store, no pod is known to start again.
        let _ = cache::read(root, &query, &mut |pod| {
            if pod["spec"].is_object() {
                stored.insert(runtime_uid(&pod).to_owned(), pod);
            }
            Ok(())
        });
        let found = ask::block_on(async {
            let runtime = connect(&paths.runtime_socket).await?;
            dialling(&runtime, listener)
                .await
                .map_err(|cause| format!("cannot ask the container runtime: {cause}; see its log"))
        })?;
        let may_dial = stored
            .values()
            .any(|pod| !token_holders(&pod["spec"], &pod["status"]).is_empty());
        let unknown = found.as_ref().err().filter(|_| may_dial).cloned();
        let with_pod = |(uid, containers)| (stored.remove(&uid).unwrap_or_default(), containers);
        let pods = found
            .unwrap_or_default()
            .into_iter()
            .map(with_pod)
            .collect();
        Ok(Self {
            socket: paths.runtime_socket,
            is_online,
            pods,
            unknown,
        })
    }

    /// Why it takes `--force`, and what else to do.
    fn objection(&self, is_attached: bool) -> Option<String> {
        let mut stuck = self
            .pods
            .iter()
            .filter_map(|(pod, containers)| Some((&containers[0].pod, obstacle(pod)?)));
        Some(match self.is_online {
            Some(false) if is_attached || !self.pods.is_empty() => "the node is offline, and without the agent kubelet could start no pod. Wait for the link".into(),
            None if !self.pods.is_empty() => "containers dial the agent, and only that can tell whether the node is online. Start it".into(),
            _ => match stuck.next() {
                Some((pod, reason)) => format!("pod {pod} dials the agent, and {reason}. Wait until it has gone"),
                None => self.unknown.clone().filter(|_| is_attached)?,
            },
        })
    }

    /// For a kubelet that is restarted by hand.
    pub fn left_running(&self) -> String {
        let advice = |containers: &[Container]| {
            line(
                containers,
                &format!(
                    "dials the agent; then run `holdfast restart {}`",
                    containers[0].pod
                ),
            )
        };
        self.pods
            .iter()
            .map(|(_, containers)| advice(containers))
            .collect()
    }

    /// Returns a line for each pod. Nothing is stopped that kubelet could not start again.
    pub fn restart(&self, kubelet_runs: bool) -> Result<String, BoxError> {
        if self.pods.is_empty() {
            return Ok(String::new());
        }
        ask::block_on(async {
            let runtime = connect(&self.socket).await?;
            let restart = async |(pod, containers): &(Value, Vec<Container>)| {
                let outcome = match obstacle(pod) {
                    Some(reason) => format!("still dials the agent, since the pod {reason}"),
                    None if !kubelet_runs || self.is_online == Some(false) => {
                        "still dials the agent; run this again once kubelet has the cloud".into()
                    }
                    None => match restart(&runtime, pod, containers).await {
                        Ok(true) => "restarted".into(),
                        Ok(false) => {
                            "stopped, and not started again yet; see `systemctl status kubelet`"
                                .into()
                        }
                        Err(cause) => format!("cannot be stopped: {cause}; run this again"),
                    },
                };
                line(containers, &outcome)
            };
            Ok(join_all(self.pods.iter().map(restart)).await.concat())
        })?
    }
}

fn obstacle(pod: &Value) -> Option<String> {
    match pod {
        Value::Null => Some("is not in the agent's store".into()),
        pod => would_stay_down(pod),
    }
}

fn line(containers: &[Container], outcome: &str) -> String {
    let names = Vec::from_iter(containers.iter().map(|it| &*it.name)).join(", ");
    format!("\npod {}, container {names}: {outcome}", containers[0].pod)
}

/// By their pods' UIDs: those that have a token, and were told that the API server is at the listener.
async fn dialling(
    runtime: &Runtime,
    listener: SocketAddr,
) -> std::io::Result<BTreeMap<String, Vec<Container>>> {
    let told = [
        format!("KUBERNETES_SERVICE_HOST={}", listener.ip()),
        format!("KUBERNETES_SERVICE_PORT={}", listener.port()),
    ];
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for container in runtime
        .containers()
        .await?
        .into_iter()
        .filter(|it| it.is_running)
    {
        let specification = runtime.specification(&container).await?;
        let is_told = told
            .iter()
            .all(|variable| items(&specification, "/process/env").any(|it| it == variable));
        if is_told && items(&specification, "/mounts").any(|it| it["destination"] == TOKEN_MOUNT) {
            found
                .entry(container.pod_uid.clone())
                .or_default()
                .push(container);
        }
    }
    Ok(found)
}
