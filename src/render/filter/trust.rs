//! `rootca`, which makes pods trust the agent as well as the API server.
//!
//! Some clients read only the first certificate of `ca.crt`, so that must be the CA of whichever
//! they dial. For most that is the agent. A pod that dials the API server gets the other order.

use serde_json::{Value, json};

use super::{Facts, Filter};
use crate::api::object::{items, items_mut, mentions};
use crate::api::pod::{containers, words};
use crate::node::token_holders;

pub const ROOT_CA: &str = "kube-root-ca.crt";
/// The key in that ConfigMap that has the same certificates as `ca.crt`, the cluster's first.
const CLUSTER_FIRST: &str = "cluster-first.crt";
/// For a pod whose spec does not show that it dials the API server.
pub const ANNOTATION: &str = "holdfast/dials-api-server";
const HOST: &str = "KUBERNETES_SERVICE_HOST";

impl Facts {
    /// Whether a container that dials the API server's cluster IP reaches the agent. After a boot
    /// it will, even before `all_trust` is known.
    fn forwards_cluster_ip(&self) -> bool {
        self.enabled.contains(&Filter::ForwardKubeSvcTraffic)
            && (self.all_trust || self.before_redirect.is_empty())
    }

    /// Whether a new container with the usual settings is shown a certificate from the node's CA.
    fn shows_own_certificate(&self) -> bool {
        self.redirect().is_some()
            && !self.cluster_signed
            && (self.enabled.contains(&Filter::MasterService) || self.forwards_cluster_ip())
    }

    /// What a URL that leads past the agent has in it.
    fn direct_urls(&self) -> impl Iterator<Item = &str> {
        let servers = self.servers.iter().map(|url| url.trim_end_matches(":443"));
        servers.chain((!self.forwards_cluster_ip()).then_some("kubernetes.default"))
    }
}

pub fn config_map(facts: &Facts, config_map: &mut Value) {
    let (Some(own), Some(cluster)) = (&facts.authority, config_map["data"]["ca.crt"].as_str())
    else {
        return;
    };
    let cluster_first = format!("{}\n{own}", cluster.trim_end());
    let own_first = format!("{own}{cluster}");
    let data = &mut config_map["data"];
    if facts.shows_own_certificate() {
        data["ca.crt"] = own_first.into();
        data[CLUSTER_FIRST] = cluster_first.into();
    } else {
        data["ca.crt"] = cluster_first.into();
    }
}

/// Whether [`pod`] could change it.
pub fn concerns_pod(facts: &Facts, json: &[u8]) -> bool {
    let may_bypass = !facts.all_trust && !facts.before_redirect.is_empty();
    let signs = [ANNOTATION, HOST].into_iter().chain(facts.direct_urls());
    let mut signs = signs.chain(may_bypass.then_some("\"running\""));
    facts.shows_own_certificate()
        && mentions(json, ROOT_CA)
        && signs.any(|sign| mentions(json, sign))
}

/// Gives a pod that dials the API server the cluster's CA first. In a projected volume a later
/// source overrides an earlier one. This one is optional, so the volume is still whole for a kubelet
/// that goes on to get the ConfigMap without that key.
pub fn pod(facts: &Facts, pod: &mut Value) {
    if !facts.shows_own_certificate() || !dials_server(facts, pod) {
        return;
    }
    for volume in items_mut(pod, "/spec/volumes") {
        let Some(Value::Array(sources)) = volume.pointer_mut("/projected/sources") else {
            continue;
        };
        let overrides: Vec<_> = (sources.iter())
            .filter(|source| source["configMap"]["name"] == ROOT_CA)
            .flat_map(|source| items(source, "/configMap/items"))
            .filter(|item| item["key"] == "ca.crt")
            .map(|item| {
                let mut item = item.clone();
                item["key"] = CLUSTER_FIRST.into();
                json!({"configMap": {"name": ROOT_CA, "items": [item], "optional": true}})
            })
            .collect();
        sources.extend(overrides);
    }
}

fn dials_server(facts: &Facts, pod: &Value) -> bool {
    let listener = facts.redirect().map(|to| to.ip().to_string());
    let names_server = |container: &Value| {
        let is_direct = |word: &str| facts.direct_urls().any(|url| word.contains(url));
        items(container, "/env")
            .any(|it| it["name"] == HOST && it["value"].as_str() != listener.as_deref())
            || words(container).any(is_direct)
    };
    pod["metadata"]["annotations"][ANNOTATION] == "true"
        || containers(&pod["spec"]).any(names_server)
        || (token_holders(&pod["spec"], &pod["status"]).iter())
            .any(|(_, started)| facts.before_redirect.contains(started))
}
