//! The nodes' Leases, listed afresh for each pass.
//!
//! A watch can go quiet without an error, and then every node looks dead. A list is current or
//! fails, and costs about as much: half of the Leases change between two passes anyway.

use serde::Deserialize;

use super::monitor::Leases;
use crate::controller::api::{Api, Error};

const PATH: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

#[derive(Deserialize)]
struct List {
    items: Vec<Lease>,
}

#[derive(Deserialize)]
struct Lease {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    renew_time: Option<String>,
}

pub async fn list(api: &Api) -> Result<Leases, Error> {
    let List { items } = api.get(PATH).await?;
    let renewal = |lease: Lease| Some((lease.metadata.name, lease.spec.renew_time?));
    Ok(items.into_iter().filter_map(renewal).collect())
}
