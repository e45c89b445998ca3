//! A control plane on which any number of nodes may fall silent, and what tests ask of it.

use std::sync::{LazyLock, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::obstacles::Obstacles;
use crate::harness::controller::Controller;
use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::{FakePod, UNREACHABLE};
use crate::harness::objects::{after, condition};
use crate::harness::wait::eventually;
use crate::plane::{GRACE, Options, Plane, unique};

pub const DURATION: &str = "node.openyurt.io/autonomy-duration";
pub const CONFIGURATION: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/holdfast-controller";
pub const HELD: &str = r#"holdfast_controller_webhook_reviews_total{verdict="held"}"#;
const GRANT: &str = "node.autonomy.openyurt.io/status";

/// Somebody else's NoExecute taint.
pub const MAINTENANCE: &str = "example.com/maintenance";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Webhook,
    NodeLifecycle,
}

pub struct Cloud {
    pub plane: Plane,
    /// Nothing is evicted while every node is silent.
    _steady: FakeNode,
    /// That of a shared cloud.
    controller: Option<Mutex<Controller>>,
    obstacles: OnceLock<Obstacles>,
}

static WITH_WEBHOOK: LazyLock<Cloud> = LazyLock::new(|| Cloud::controlled(Mode::Webhook));
static WITH_LIFECYCLE: LazyLock<Cloud> = LazyLock::new(|| Cloud::controlled(Mode::NodeLifecycle));

/// Runs a test on a shared cloud of each mode, at once.
pub fn in_both_modes(test: impl Fn(&Cloud) + Sync) {
    for_each_mode(|mode| match mode {
        Mode::Webhook => test(&WITH_WEBHOOK),
        Mode::NodeLifecycle => test(&WITH_LIFECYCLE),
    });
}

pub fn for_each_mode(test: impl Fn(Mode) + Sync) {
    let test = &test;
    thread::scope(|scope| {
        for mode in [Mode::Webhook, Mode::NodeLifecycle] {
            let name = format!("{} ({mode:?})", thread::current().name().unwrap());
            let named = thread::Builder::new().name(name);
            named.spawn_scoped(scope, move || test(mode)).unwrap();
        }
    });
}

impl Cloud {
    pub fn start() -> Self {
        Self::in_mode(Mode::Webhook, GRACE)
    }

    pub fn in_mode(mode: Mode, grace: Duration) -> Self {
        let plane = Plane::start(Options {
            lifecycle_flags: vec![
                "--unhealthy-zone-threshold=1".into(),
                format!("--node-monitor-grace-period={}s", grace.as_secs()),
            ],
            // Without the stock lifecycle controller, eviction needs the DaemonSet one's index.
            controllers: match mode {
                Mode::Webhook => vec!["replicaset-controller"],
                Mode::NodeLifecycle => vec!["daemonset-controller"],
            },
            stock_lifecycle: mode == Mode::Webhook,
            node_lifecycle: mode == Mode::NodeLifecycle,
            ..Options::default()
        });
        Self {
            _steady: plane.node("steady"),
            plane,
            controller: None,
            obstacles: OnceLock::new(),
        }
    }

    fn controlled(mode: Mode) -> Self {
        let mut cloud = Self::in_mode(mode, GRACE);
        let controller = cloud.plane.controller(&[]);
        if mode == Mode::Webhook {
            cloud.await_webhook(&controller);
        }
        cloud.controller = Some(Mutex::new(controller));
        cloud
    }

    /// With a controller that has default flags and is never stopped.
    pub fn shared() -> &'static Self {
        &WITH_WEBHOOK
    }

    /// A shared cloud's series for this node, with `N` for the label that names it.
    pub fn series(&self, node: &FakeNode) -> Vec<String> {
        let metrics = self.controller.as_ref().unwrap().lock().unwrap().metrics();
        let own = format!("node=\"{}\"", node.name);
        (metrics.lines().filter(|line| line.contains(&own)))
            .map(|line| line.replace(&own, "N"))
            .collect()
    }

    pub fn obstacles(&self) -> &Obstacles {
        self.obstacles
            .get_or_init(|| Obstacles::install(&self.plane))
    }

    /// Waits until the API server's calls reach this replica.
    pub fn await_webhook(&self, replica: &Controller) {
        let node = self.plane.node(&unique("probe"));
        let pod = node.pod(&node.name);
        let reviews = || replica.metric(&HELD.replace("held", "passed"));
        let before = reviews();
        eventually("the webhook is called", || {
            pod.report_ready(true);
            self.mark_as_node_controller(&pod);
            reviews() > before
        });
        self.plane.admin.delete(&node.path).ok();
    }

    /// The write by which the stock controller takes a pod out of its Services.
    pub fn mark_as_node_controller(&self, pod: &FakePod) {
        let user = "system:serviceaccount:kube-system:node-controller";
        let mark = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
        (self.plane.admin.with("impersonate-user", user))
            .patch(&format!("{}/status", pod.path), &mark)
            .ok();
    }

    /// A node with this duration, once the controller has seen it.
    pub fn edge(&self, duration: &str) -> FakeNode {
        let node = self.plane.node(&unique("edge"));
        node.annotate(DURATION, Some(duration));
        eventually("the node is labelled", || grant(&node).is_some());
        node
    }

    /// Whether the pod has been Ready in every version since `start`.
    pub fn stayed_ready(&self, pod: &FakePod, start: &Value) -> bool {
        let parameters = format!(
            "fieldSelector=metadata.name={}&timeoutSeconds=1&{}",
            pod.name,
            after(start)
        );
        let mut watch = (self.plane.admin).watch("/api/v1/namespaces/default/pods", &parameters);
        (watch.rest().iter()).all(|event| condition(&event["object"], "Ready")["status"] == "True")
    }

    /// Waits for an event, and returns all that have its reason.
    pub fn events(&self, name: &str, reason: &str) -> Vec<Value> {
        let mut events = Vec::new();
        eventually(reason, || {
            events = self.plane.events(name);
            events.retain(|event| event["reason"] == reason);
            !events.is_empty()
        });
        events
    }
}

/// A Ready pod that is in its Service.
pub fn serving(node: &FakeNode, fields: &Value) -> FakePod {
    let pod = node.pod_with(&unique("web"), fields);
    pod.expose();
    eventually("the pod is in its Service", || pod.in_service());
    pod
}

pub fn of_daemon_set() -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"});
    json!({"metadata": {"ownerReferences": [owner]}, "spec": {"tolerations": [{"operator": "Exists"}]}})
}

pub fn grant(node: &FakeNode) -> Option<String> {
    node.get()["metadata"]["labels"][GRANT]
        .as_str()
        .map(str::to_owned)
}

#[track_caller]
pub fn await_seconds(pod: &FakePod, seconds: Option<i64>) {
    eventually(&format!("{} tolerates for {seconds:?}", pod.name), || {
        pod.toleration_seconds() == [seconds; 2]
    });
}

/// Silences the node, and returns when it was tainted for that.
pub fn cut(node: &FakeNode) -> Value {
    node.fall_silent();
    await_taint(node, UNREACHABLE)
}

/// Returns when this NoExecute taint was added.
pub fn await_taint(node: &FakeNode, key: &str) -> Value {
    let mut added = Value::Null;
    eventually(&format!("the node has the taint {key}"), || {
        let node = node.get();
        let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let taint = taints.find(|t| t["key"] == key && t["effect"] == "NoExecute");
        added = taint.map_or(Value::Null, |taint| taint["timeAdded"].clone());
        added.is_string()
    });
    added
}

/// Seconds between two times that the cluster wrote.
pub fn between(start: &Value, end: &Value) -> u64 {
    let [start, end] =
        [start, end].map(|time| humantime::parse_rfc3339(time.as_str().unwrap()).unwrap());
    end.duration_since(start)
        .unwrap_or(Duration::ZERO)
        .as_secs()
}

/// Waits for the pod's eviction, and returns how many seconds after `start` it came.
#[track_caller]
pub fn evicted_after(pod: &FakePod, start: &Value) -> u64 {
    eventually(&format!("{} is evicted", pod.name), || pod.evicted());
    between(
        start,
        &condition(&pod.get(), "DisruptionTarget")["lastTransitionTime"],
    )
}
