//! The filters that keep a Service from kube-proxy.

use serde_json::Value;

pub const TUNNEL: &str = "kube-system/x-tunnel-server-internal-svc";
pub const DISCARD: &str = "svc.openyurt.io/discard";
pub const LISTEN: &str = "nodeport.openyurt.io/listen";

/// `discardcloudservice`.
pub fn is_for_the_cloud(key: &str, service: &Value) -> bool {
    key == TUNNEL
        || (service["spec"]["type"] == "LoadBalancer"
            && service["metadata"]["annotations"][DISCARD] == "true")
}

/// `nodeportisolation`. A pool's first mention wins over any other, and over `*`.
pub fn listens(pool: Option<&str>, service: &Value) -> bool {
    let (Some("NodePort" | "LoadBalancer"), Some(pools)) = (
        service["spec"]["type"].as_str(),
        service["metadata"]["annotations"][LISTEN].as_str(),
    ) else {
        return true;
    };
    // The annotation speaks of pools, so it has nothing to say to a node that is in none.
    let Some(pool) = pool else { return true };
    let entries = || pools.split(',').map(str::trim);
    match entries().find(|entry| entry.strip_prefix('-').unwrap_or(entry) == pool) {
        Some(mention) => mention == pool,
        None => entries().any(|entry| entry == "*"),
    }
}
