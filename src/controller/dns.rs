//! Keeps the DaemonSet of the nodes' DNS servers as the chart's ConfigMap has it.
//!
//! Helm would wait for every pod of a DaemonSet of its own, and so for every offline node. The
//! ConfigMap owns this one, so Kubernetes deletes it when Helm deletes that.

use std::convert::Infallible;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::api::{Api, Error, Patch};
use crate::policy::LOCAL_ENDPOINT_FOR;

/// Of the ConfigMap, the DaemonSet and its pods.
const NAME: &str = "holdfast-dns";
const MANIFEST: &str = "daemonset.json";
/// The ConfigMap's version that the DaemonSet was made from.
const SOURCE: &str = "holdfast/source";
const INTERVAL: Duration = Duration::from_secs(5);

fn daemon_sets(namespace: &str) -> String {
    format!("/apis/apps/v1/namespaces/{namespace}/daemonsets")
}

pub async fn keep(api: &Api, namespace: Option<&str>) -> Infallible {
    let Some(namespace) = namespace else {
        return std::future::pending().await;
    };
    loop {
        match apply(api, namespace).await {
            Err(cause) if !cause.is_stale() => {
                warn!("cannot write DaemonSet {namespace}/{NAME}: {cause}")
            }
            _ => {}
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn apply(api: &Api, namespace: &str) -> Result<(), Error> {
    let config: Value = api
        .get(&format!("/api/v1/namespaces/{namespace}/configmaps/{NAME}"))
        .await?;
    let mut wanted: Value =
        serde_json::from_str(config["data"][MANIFEST].as_str().unwrap_or_default())?;
    let (config, all) = (&config["metadata"], daemon_sets(namespace));
    let Some(Value::Object(metadata)) = wanted.get_mut("metadata") else {
        return Err(Error::Unreadable(serde::de::Error::missing_field(
            "metadata",
        )));
    };
    let mut annotations = metadata
        .remove("annotations")
        .filter(Value::is_object)
        .unwrap_or_default();
    annotations[SOURCE] = config["resourceVersion"].clone();
    metadata.insert("annotations".into(), annotations);
    let owner =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": NAME, "uid": config["uid"]});
    metadata.insert("ownerReferences".into(), json!([owner]));

    let path = format!("{all}/{NAME}");
    let _: IgnoredAny = match api.get::<Value>(&path).await {
        Ok(present) if present["metadata"]["annotations"][SOURCE] == config["resourceVersion"] => {
            return Ok(());
        }
        Ok(_) => api.update(&path, &wanted).await?,
        Err(cause) if cause.code() == Some(404) => api.create(&all, &wanted).await?,
        Err(cause) => return Err(cause),
    };
    info!("wrote DaemonSet {namespace}/{NAME}");
    Ok(())
}

/// Before an upgrade from a chart that owned the DaemonSet: keeps Helm from deleting it and its pods, and
/// takes those out of the cloud's EndpointSlices without a restart.
pub async fn take_over(
    api: &Api,
    namespace: &str,
    service: &str,
    labels: &[String],
) -> Result<(), Error> {
    let path = format!("{}/{NAME}", daemon_sets(namespace));
    let still = json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}});
    api.patch::<IgnoredAny>(&path, Patch::Merge, &still).await?;

    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    let list: Value = api
        .get(&format!(
            "{pods}?labelSelector=app.kubernetes.io/name%3D{NAME}"
        ))
        .await?;
    let labels = Value::from_iter(labels.iter().map(|key| (key.clone(), Value::Null)));
    let local =
        json!({"metadata": {"labels": labels, "annotations": {LOCAL_ENDPOINT_FOR: service}}});
    let names = list["items"].as_array().into_iter().flatten();
    for name in names.filter_map(|pod| pod["metadata"]["name"].as_str()) {
        match api
            .patch::<IgnoredAny>(&format!("{pods}/{name}"), Patch::Merge, &local)
            .await
        {
            Err(cause) if !cause.is_stale() => return Err(cause),
            _ => {}
        }
    }
    // Last, since the chart runs this until it sees it.
    let kept = json!({"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}});
    api.patch::<IgnoredAny>(&path, Patch::Merge, &kept)
        .await
        .map(drop)
}
