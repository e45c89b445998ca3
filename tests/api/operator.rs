//! What an operator does and sees: the commands on the node, and the Node in the cloud.

use std::process::Output;

use serde_json::{Value, json};

use crate::harness::agent::BINARY;
use crate::harness::cluster::Cluster;
pub use crate::harness::objects::DURATION;
use crate::harness::objects::after;
use crate::harness::process::command;
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::harness::watch::Watch;

/// `arguments` are split at spaces.
pub fn run(site: &Site, arguments: &str) -> Output {
    let mut holdfast = command(BINARY);
    holdfast
        .args(arguments.split(' '))
        .arg("--root-dir")
        .arg(&site.agent.root);
    holdfast.output().unwrap()
}

/// The exit code, and all that was printed.
pub fn text(site: &Site, arguments: &str) -> (i32, String) {
    let output = run(site, arguments);
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
pub fn json(site: &Site, arguments: &str) -> Value {
    let output = run(site, &format!("{arguments} --output json"));
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
pub fn await_check_passes(site: &Site) {
    eventually("the check passes", || run(site, "check").status.success());
}

/// Who the node of a [`site_without_secrets`] is.
pub fn limited_user(site: &Site) -> String {
    format!("limited-{}", site.name)
}

/// A site whose agent cannot fetch a Secret or a RuntimeClass, for want of the right.
pub fn site_without_secrets() -> Site {
    let site = Site::prepare(Cluster::shared());
    let (user, rbac) = (limited_user(&site), "/apis/rbac.authorization.k8s.io/v1");
    let resources = ["nodes", "nodes/status", "pods", "services", "events"];
    let rules = json!([{"apiGroups": [""], "resources": resources, "verbs": ["*"]}]);
    let role = json!({"metadata": {"name": user}, "rules": rules});
    site.admin.post(&format!("{rbac}/clusterroles"), &role).ok();
    let binding = json!({"metadata": {"generateName": user}, "roleRef": {"kind": "ClusterRole", "name": user}, "subjects": [{"kind": "User", "name": user}]});
    let bindings = format!("{rbac}/clusterrolebindings");
    site.admin.post(&bindings, &binding).ok();
    let limited = site.admin.with("impersonate-user", &user);
    eventually("the role is in force", || limited.answers(&site.node()));
    let credential = site.cluster.authority.issue(&format!("/CN={user}"));
    site.agent
        .configure(&credential.kubeconfig(&site.link.url()));
    site.started()
}

/// kubelet goes through the agent for as long as this is held.
pub fn watch_pods(site: &Site) -> Watch {
    site.local
        .watch(&site.pods(), &after(&site.local.get(&site.pods()).ok()))
}

pub fn annotate(site: &Site, key: &str, value: Option<&str>) {
    site.admin
        .patch(
            &site.node(),
            &json!({"metadata": {"annotations": {key: value}}}),
        )
        .ok();
}

pub fn condition(site: &Site) -> Value {
    let node = site.admin.get(&site.node()).ok();
    let mut conditions = node["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|condition| condition["type"] == "Autonomy")
        .cloned()
        .unwrap_or_default()
}

#[track_caller]
pub fn await_condition(site: &Site, status: &str, reason: &str) -> Value {
    let mut found = Value::Null;
    eventually(&format!("the condition is {status}, {reason}"), || {
        found = condition(site);
        found["status"] == status && found["reason"] == reason
    });
    found
}

/// The pods that findings of one kind name, or `None` if there are no such findings.
pub fn named_by(site: &Site, weight: &str, kind: &str) -> Option<Vec<String>> {
    let verdict = json(site, "check");
    let findings = verdict[weight].as_array().unwrap().iter();
    let findings: Vec<_> = findings.filter(|finding| finding["kind"] == kind).collect();
    let pods = findings
        .iter()
        .flat_map(|finding| finding["pods"].as_array().unwrap());
    let names = pods.map(|pod| pod.as_str().unwrap().split_once('/').unwrap().1.into());
    (!findings.is_empty()).then(|| names.collect())
}
