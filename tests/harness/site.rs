//! One edge site: a Node, a namespace of the same name, an agent and its link.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::agent::Agent;
use super::cluster::Cluster;
use super::http::Client;
use super::link::Link;
use super::objects::{config_map, lease, name, named, widget_definition};
use super::pki::Credential;
use super::ports::free_address;
use super::wait::{PATIENCE, eventually, within};

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";

pub struct Site {
    pub name: String,
    pub agent: Agent,
    pub link: Link,
    pub cluster: Arc<Cluster>,
    pub credential: Credential,
    /// The node, through the agent.
    pub local: Client,
    /// The node, straight to the server.
    pub direct: Client,
    pub admin: Client,
}

impl Site {
    /// A site in the shared cluster, with a stock node's rights and a running agent.
    pub fn stock() -> Self {
        Self::prepare(Cluster::shared()).started()
    }

    /// The same, but the node may do anything: for tests that are not about rights.
    pub fn privileged() -> Self {
        Self::privileged_in(Cluster::shared())
    }

    pub fn privileged_in(cluster: Arc<Cluster>) -> Self {
        let site = Self::prepare(cluster);
        site.grant(&site.user());
        site.started()
    }

    /// A site whose agent has not been started.
    pub fn prepare(cluster: Arc<Cluster>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self::prepare_as(
            cluster,
            &format!("edge-{:03}", COUNT.fetch_add(1, Ordering::Relaxed)),
        )
    }

    pub fn prepare_as(cluster: Arc<Cluster>, name: &str) -> Self {
        let credential = cluster
            .authority
            .issue(&format!("/O=system:nodes/CN=system:node:{name}"));
        let link = Link::to(cluster.address);
        let agent = Agent::new(name, &credential.kubeconfig(&link.url()));
        let site = Self {
            name: name.to_owned(),
            local: agent.client(),
            direct: Client::new(cluster.address, Some(credential.client_tls())),
            admin: cluster.admin.clone(),
            agent,
            link,
            cluster,
            credential,
        };
        site.admin.post("/api/v1/namespaces", &named(name)).ok();
        site.admin.post("/api/v1/nodes", &named(name)).ok();
        site.create("serviceaccounts", &named("default"));
        site
    }

    pub fn started(mut self) -> Self {
        self.agent.start();
        self.agent.await_link("up", PATIENCE);
        self
    }

    #[track_caller]
    pub fn cut(&self) {
        self.link.reset();
        self.agent.await_link("down", PATIENCE);
    }

    #[track_caller]
    pub fn heal(&self) {
        self.link.heal();
        self.agent.await_link("up", PATIENCE);
    }

    /// SIGKILL with no warning, then a start without the cloud.
    #[track_caller]
    pub fn reboot_offline(&mut self) {
        self.agent.kill();
        self.link.reset();
        self.agent.start();
    }

    /// The same after SIGTERM, which lets the agent store what it had put off.
    #[track_caller]
    pub fn restart_offline(&mut self) {
        assert!(self.agent.terminate().success());
        self.reboot_offline();
    }

    /// Waits until a power cut would leave a store that passes a check. A second agent, cut off,
    /// serves a copy after each write, so the site's own is neither asked nor disturbed.
    #[track_caller]
    pub fn await_stored(&self, limit: Duration, check: impl Fn(&Client) -> bool) {
        self.await_stored_by(limit, |twin| check(&twin.client()));
    }

    /// The same, for a check of that agent's other listeners.
    #[track_caller]
    pub fn await_stored_by(&self, limit: Duration, check: impl Fn(&Agent) -> bool) {
        let kubeconfig = self
            .credential
            .kubeconfig(&format!("https://{}", free_address()));
        let mut copied = None;
        within(limit, "it is stored", || {
            let written = self.agent.last_write();
            if copied.replace(written) == Some(written) {
                return false;
            }
            let mut twin = Agent::new(&self.name, &kubeconfig);
            let copy = Command::new("cp")
                .arg("-a")
                .args([&self.agent.root, &twin.root])
                .output();
            copy.unwrap().status.success() && {
                twin.start();
                check(&twin)
            }
        });
    }

    pub fn user(&self) -> String {
        format!("system:node:{}", self.name)
    }

    /// The path of a core resource, or of an object, in the site's namespace.
    pub fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.name)
    }

    /// One object as a list, which is how kubelet reads ConfigMaps and Secrets.
    pub fn only(&self, resource: &str, name: &str) -> String {
        self.path(&format!("{resource}?fieldSelector=metadata.name%3D{name}"))
    }

    pub fn node(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// The node's pods, as kubelet asks for them.
    pub fn pods(&self) -> String {
        format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.name)
    }

    #[track_caller]
    pub fn create(&self, resource: &str, object: &Value) -> Value {
        self.admin.post(&self.path(resource), object).ok()
    }

    /// Creates or changes a ConfigMap in the cloud.
    #[track_caller]
    pub fn set(&self, name: &str, value: &str) -> Value {
        let object = config_map(name, value);
        match self
            .admin
            .put(&self.path(&format!("configmaps/{name}")), &object)
        {
            reply if reply.status == 404 => self.create("configmaps", &object),
            reply => reply.ok(),
        }
    }

    /// Binds a pod to the node. `spec` overrides fields of a minimal one.
    #[track_caller]
    pub fn add_pod(&self, name: &str, spec: Value) -> Value {
        let mut pod = named(name);
        pod["spec"] = json!({
            "nodeName": self.name,
            "automountServiceAccountToken": false,
            "containers": [{"name": "main", "image": "pause"}],
        });
        for (field, value) in spec.as_object().unwrap() {
            pod["spec"][field] = value.clone();
        }
        self.create("pods", &pod)
    }

    pub fn remove_pod(&self, name: &str) {
        self.admin
            .delete(&self.path(&format!("pods/{name}?gracePeriodSeconds=0")))
            .ok();
    }

    /// Creates the node's Lease through the agent, and returns its path.
    pub fn add_lease(&self) -> String {
        self.local.post(LEASES, &lease(&self.name, &self.name)).ok();
        format!("{LEASES}/{}", self.name)
    }

    /// Defines a custom resource in the group `NAME.test`, and returns the path of its collection.
    pub fn add_widgets(&self) -> String {
        let group = format!("{}.test", self.name);
        self.admin
            .post(DEFINITIONS, &widget_definition(&group, true))
            .ok();
        let path = format!("/apis/{group}/v1/namespaces/{}/widgets", self.name);
        eventually("widgets are served", || {
            self.admin.answers(&path) && self.admin.answers(&format!("/apis/{group}/v1"))
        });
        path
    }

    /// Creates a service account, and returns its user name.
    pub fn add_account(&self, account: &str) -> String {
        let account = self.create("serviceaccounts", &named(account));
        format!("system:serviceaccount:{}:{}", self.name, name(&account))
    }

    /// A new token for a service account, which the agent has not seen.
    pub fn token(&self, account: &str) -> String {
        let reply = self.create(
            &format!("serviceaccounts/{account}/token"),
            &json!({"spec": {}}),
        );
        reply["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Lets a user do anything.
    pub fn grant(&self, user: &str) {
        let mut binding = named(user);
        binding["roleRef"] = json!({"kind": "ClusterRole", "name": "cluster-admin"});
        binding["subjects"] = json!([{"kind": "User", "name": user}]);
        self.admin.post(BINDINGS, &binding).ok();
        eventually("the grant is in force", || self.is_granted(user));
    }

    pub fn revoke(&self, user: &str) {
        self.admin.delete(&format!("{BINDINGS}/{user}")).ok();
        eventually("the grant is gone", || !self.is_granted(user));
    }

    /// The node authorizer learns of a new pod a moment after it is created.
    #[track_caller]
    pub fn await_right(&self, path: &str) {
        eventually("the node may read it", || self.direct.answers(path));
    }

    fn is_granted(&self, user: &str) -> bool {
        self.admin
            .with("impersonate-user", user)
            .answers(&self.path("limitranges"))
    }
}
