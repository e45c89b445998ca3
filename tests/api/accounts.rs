//! Service accounts with rights of a test's choice, and their pods.

use serde_json::{Value, json};

use crate::harness::http::Client;
use crate::harness::objects::named;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::pod_tokens::token_in;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// A right by which to tell that the others have arrived.
const MARK: &str = "podtemplates";

pub fn rule(resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": ["*"], "resources": resources, "verbs": verbs})
}

pub fn user(site: &Site, account: &str) -> String {
    format!("system:serviceaccount:{}:{account}", site.name)
}

/// Gives an account these rights in place of any that it had, and waits until they are in force.
pub fn set_rights(site: &Site, account: &str, rules: &[Value]) {
    let (name, mark) = (
        format!("{}-{account}", site.name),
        fastrand::u64(..).to_string(),
    );
    let mut marked = rule(&[MARK], &["get"]);
    marked["resourceNames"] = json!([mark]);
    let role = json!({"metadata": {"name": name}, "rules": ([rules, &[marked]].concat())});
    site.admin
        .put(&format!("{RBAC}/clusterroles/{name}"), &role)
        .ok();
    let binding = json!({
        "metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "User", "name": user(site, account)}],
    });
    site.admin
        .put(&format!("{RBAC}/clusterrolebindings/{name}"), &binding)
        .ok();
    let impersonated = site.admin.with("impersonate-user", &user(site, account));
    eventually("the rights are in force", || {
        impersonated
            .get(&site.path(&format!("{MARK}/{mark}")))
            .status
            == 404
    });
}

/// A pod on the site's node, which runs as an account of the same name.
pub struct AccountPod {
    pub name: String,
    pub token: String,
}

impl AccountPod {
    pub fn add(site: &Site, name: &str, rules: &[Value]) -> Self {
        Self::add_with(site, name, rules, json!({}))
    }

    /// `pod` has further fields for it.
    pub fn add_with(site: &Site, name: &str, rules: &[Value], mut pod: Value) -> Self {
        site.create("serviceaccounts", &named(name));
        set_rights(site, name, rules);
        pod["metadata"]["name"] = name.into();
        let spec = &mut pod["spec"];
        (spec["nodeName"], spec["serviceAccountName"]) = (json!(site.name), json!(name));
        spec["containers"] = json!([{"name": "main", "image": "pause:1"}]);
        spec["automountServiceAccountToken"] = false.into();
        spec["volumes"] = json!([{"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "api"}}]}}]);
        let uid = site.create("pods", &pod)["metadata"]["uid"].take();
        site.local.get(&site.pods()).ok();
        let path = site.path(&format!("serviceaccounts/{name}/token"));
        let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}}});
        eventually("the node may ask for its token", || {
            site.direct.post(&path, &request).status == 201
        });
        Self {
            name: name.into(),
            token: token_in(&site.local.post(&path, &request).ok()).into(),
        }
    }

    pub fn client(&self, site: &Site) -> Client {
        site.agent.pod_client().bearer(&self.token)
    }
}

/// Reboots offline, and waits until the pods' clients are served again.
pub fn reboot_offline(site: &mut Site) {
    site.reboot_offline();
    site.agent.authority();
}

/// The same after SIGTERM.
pub fn restart_offline(site: &mut Site) {
    assert!(site.agent.terminate().success());
    reboot_offline(site);
}
