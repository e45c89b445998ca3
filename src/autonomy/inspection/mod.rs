//! What decides whether the pods come back, besides the store: the runtime's images, the network
//! plugin, DNS, volumes and kubelet's own settings.

mod dns;
mod images;
mod leases;
mod network;
mod pull_records;
mod volumes;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::node_object::NodeObject;
use super::{Context, Finding, Findings};
use crate::api::path::{Resource, Target};
use crate::auth::WriteRight;
use crate::cache::recall;
use crate::config::KubeletConfig;
use crate::host::blocking;
use crate::node::{Pod, RestartPolicy};

/// An inspection stands this long, unless the pods or the Node change.
const INTERVAL: Duration = Duration::from_secs(600);
/// One that has found an obstacle is repeated with each audit, since an image may be on its way.
const OBSTACLE_INTERVAL: Duration = Duration::from_secs(5);
const FILE_TIME: Duration = Duration::from_secs(2);

/// The writes that each pod depends on, by its UID.
type PodRights = HashMap<String, Vec<WriteRight>>;

/// Where the node's other programs keep their things.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostPaths {
    pub kubelet_root: PathBuf,
    pub kubelet_config: PathBuf,
    pub runtime_socket: PathBuf,
    pub network_config: PathBuf,
    pub pod_logs: PathBuf,
    pub is_k0s: bool,
}

pub struct Inspector {
    context: Arc<Context>,
    paths: HostPaths,
    last: Mutex<Option<Inspection>>,
}

struct Inspection {
    /// A digest of the pods and the Node.
    subject: u64,
    due: Instant,
    found: Findings,
}

impl Inspector {
    pub fn new(context: Arc<Context>, paths: HostPaths) -> Self {
        Self {
            context,
            paths,
            last: Mutex::default(),
        }
    }

    /// With `thorough`, nothing is taken from an earlier inspection.
    pub async fn findings(&self, pods: &[Arc<Pod>], node: &NodeObject, thorough: bool) -> Findings {
        let mut digest = DefaultHasher::new();
        (&node.offer, node.has_runtime, node.keeps_pods_at_shutdown).hash(&mut digest);
        for pod in pods {
            (
                &pod.uid,
                &pod.images,
                &pod.selectable,
                pod.reachability.addresses.is_empty(),
            )
                .hash(&mut digest);
        }
        let (subject, mut last) = (digest.finish(), self.last.lock().await);
        let stands =
            |it: &&Inspection| !thorough && it.subject == subject && Instant::now() < it.due;
        if let Some(last) = last.as_ref().filter(stands) {
            return last.found.clone();
        }
        let found = Box::pin(self.inspect(pods, node)).await;
        let due = Instant::now()
            + if found.obstacles.is_empty() {
                INTERVAL
            } else {
                OBSTACLE_INTERVAL
            };
        last.insert(Inspection {
            subject,
            due,
            found,
        })
        .found
        .clone()
    }

    async fn inspect(&self, pods: &[Arc<Pod>], node: &NodeObject) -> Findings {
        let (context, paths, mut found) = (&*self.context, &self.paths, Findings::default());
        let peers = context.node.peers.borrow().clone();
        if let Some((finding, is_obstacle)) = dns::finding(&context.cache, pods, &peers).await {
            found.add(finding, is_obstacle);
        }
        found
            .obstacles
            .extend(volumes::obstacles(context, pods, &node.offer).await);
        let rights = context.auth.write_rights.by_pod().await;
        leases::inspect(pods, &rights, &mut found).await;
        found
            .obstacles
            .extend(paths.is_k0s.then(|| without_profile(context)).flatten());
        // Until kubelet has named its runtime, there is no node to look at.
        if !node.has_runtime || pods.is_empty() {
            return found;
        }
        let config = read(paths.kubelet_config.clone()).await;
        let config = KubeletConfig::parse(&config.unwrap_or_default());
        images::inspect(context, paths, &config, pods, &mut found).await;
        network::inspect(&paths.network_config, pods, &rights, &mut found).await;
        if config.shuts_down_gracefully {
            found.warnings.extend(ended_by_shutdown(pods, node));
        }
        found
    }
}

/// A k0s worker starts no kubelet before it has read its profile.
fn without_profile(context: &Context) -> Option<Finding> {
    let profiles = Target::new(
        Resource::core("configmaps"),
        "kube-system",
        "worker-config-",
    );
    let problem =
        "k0s has not read its worker profile through the agent, and starts no kubelet without it";
    let fix = "while the link is up, run `holdfast kubelet attach`, or if it is attached, restart k0sworker.service";
    (!recall::has_any_like(&context.cache, &profiles)).then(|| Finding::new("k0s", problem, fix))
}

fn ended_by_shutdown(pods: &[Arc<Pod>], node: &NodeObject) -> Option<Finding> {
    let ends = |pod: &&Arc<Pod>| {
        !pod.is_static
            && (!node.keeps_pods_at_shutdown || pod.restart_policy != RestartPolicy::Always)
    };
    let problem = "a graceful shutdown while the link is up would end it for good, and a boot without the cloud would bring no replacement";
    let fix = "request autonomy, uncordon the node, and use restartPolicy: Always";
    Finding::new("shutdown", problem, fix).of_any(pods.iter().filter(ends))
}

/// `None` for any failure, and if the disk hangs.
async fn read(path: PathBuf) -> Option<Vec<u8>> {
    timeout(FILE_TIME, blocking(move || std::fs::read(path)))
        .await
        .ok()?
        .ok()
}
