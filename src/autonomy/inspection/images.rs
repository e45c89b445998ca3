//! Whether the runtime has each image, and kubelet would let each pod use it without a pull.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::timeout;

use super::{Context, Finding, Findings, HostPaths, pull_records, read};
use crate::api::object::split_key;
use crate::cache::persisted;
use crate::config::KubeletConfig;
use crate::host::runtime::Runtime;
use crate::node::{Kind, Pod};

const RUNTIME_TIME: Duration = Duration::from_secs(3);

/// The ID of each image; `None` if the runtime lacks it.
type Ids<'a> = BTreeMap<&'a str, Option<String>>;

pub async fn inspect(
    context: &Context,
    paths: &HostPaths,
    config: &KubeletConfig,
    pods: &[Arc<Pod>],
    found: &mut Findings,
) {
    let images = pods.iter().flat_map(|pod| &pod.images);
    let mut ids = Ids::from_iter(images.map(|image| (&**image, None)));
    let asked = timeout(RUNTIME_TIME, ask(paths, &mut ids)).await;
    match asked.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(missing_sandbox) => found.obstacles.extend(missing_sandbox.map(|image| {
            let problem =
                format!("the runtime lacks its sandbox image {image}, without which no pod starts");
            Finding::new(
                "image",
                problem,
                "pull it, and pin it against kubelet's garbage collection",
            )
        })),
        Err(cause) => {
            let socket = paths.runtime_socket.display();
            let problem = format!(
                "the images were not checked, since the runtime at {socket} cannot be asked: {cause}"
            );
            let fix = "start it, or give its socket with --container-runtime-endpoint";
            return found.warnings.push(Finding::new("image", problem, fix));
        }
    }
    for (image, id) in ids {
        let users = pods
            .iter()
            .filter(|pod| pod.images.iter().any(|it| **it == *image));
        let Some(id) = id else {
            let problem = format!("the runtime lacks the image {image}");
            let fix = "let kubelet pull it while the link is up, or import it";
            found
                .obstacles
                .extend(Finding::new("image", problem, fix).of_any(users));
            continue;
        };
        let record = read(paths.kubelet_root.join(pull_records::path(&id))).await;
        let Some(record) = record.and_then(|json| serde_json::from_slice::<Value>(&json).ok())
        else {
            continue;
        };
        for pod in Vec::from_iter(users) {
            if !pull_records::allows(&record, config, image, &pull_secrets(context, pod).await) {
                let problem = format!(
                    "it no longer has the credentials that pulled {image}, so kubelet would ask the registry before it starts it again"
                );
                let fix = "restore its pull Secret, restart the pod while the link is up, or set imagePullCredentialsVerificationPolicy: NeverVerify for kubelet";
                found
                    .obstacles
                    .push(Finding::new("pullCredentials", problem, fix).of(pod));
            }
        }
    }
}

/// Fills in the IDs, and returns the sandbox image if the runtime lacks that.
async fn ask(paths: &HostPaths, ids: &mut Ids<'_>) -> io::Result<Option<String>> {
    let runtime = Runtime::connect(&paths.runtime_socket).await?;
    for (image, id) in ids {
        *id = runtime.image_id(image).await?;
    }
    Ok(match runtime.sandbox_image().await? {
        Some(image) if runtime.image_id(&image).await?.is_none() => Some(image),
        _ => None,
    })
}

async fn pull_secrets(context: &Context, pod: &Pod) -> Vec<Value> {
    let mut secrets = Vec::new();
    for name in &pod.pull_secrets {
        let secret = Kind::Secret.target(split_key(&pod.key).0, name);
        if let Ok(Some(json)) = persisted::object(&context.cache, &secret).await {
            secrets.extend(serde_json::from_slice(&json).ok());
        }
    }
    secrets
}
