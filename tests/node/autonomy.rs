//! Both programs together: what the cloud does with a real node's pods while it is cut off.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::cloud::{Cloud, QUICK_CLOUD};
use crate::harness::disk::Disk;
use crate::harness::fake_pod::UNREACHABLE;
use crate::harness::lab::Lab;
use crate::harness::objects::{
    DURATION, condition, items, name, noise, ready_endpoints, taints, toleration_seconds,
};
use crate::harness::wait::{PATIENCE, eventually, throughout, within};

/// What the pods of web.yaml tolerate by themselves.
const OWN_TOLERATION: u64 = 10;
/// How late an eviction may be: it waits for the taint, and the machine may be loaded.
const LATENESS: u64 = 15;

#[test]
fn pods_stay_as_long_as_asked_beside_the_stock_lifecycle_controller() {
    let lab = Lab::start(&QUICK_CLOUD);
    Cloud::run(&lab, "nodeLifecycle=false", &[], |cloud| {
        three_outages(&lab, cloud)
    });
}

#[test]
fn pods_stay_as_long_as_asked_under_our_lifecycle_controller() {
    let stock_off = [("LAB_CONTROLLERS", "-node-lifecycle-controller")];
    let lab = Lab::start(&[&QUICK_CLOUD[..], &stock_off].concat());
    let flags = [
        "--node-lifecycle",
        "--node-monitor-grace-period=15s",
        "--node-monitor-period=1s",
    ];
    Cloud::run(&lab, "nodeLifecycle=true", &flags, |cloud| {
        three_outages(&lab, cloud)
    });
}

fn three_outages(lab: &Lab, cloud: &Cloud) {
    lab.apply("node/manifests/web.yaml");
    let web = Web { lab, cloud };

    let pods = web.settle(Some("30s"), Some(30));
    let silent_since = web.cut();
    let nearly_all = Duration::from_secs(27).saturating_sub(silent_since.elapsed().unwrap());
    throughout(nearly_all, "the pods stay for 30 s", || web.serves(&pods));
    web.await_eviction(&pods, silent_since, 30);
    lab.run(&["heal"]);

    let pods = web.settle(Some("0"), None);
    web.cut();
    eventually("the node is tainted", || {
        taints(&cloud.node()).contains(&format!("{UNREACHABLE}:NoExecute"))
    });
    let twice_their_own = Duration::from_secs(2 * OWN_TOLERATION);
    throughout(twice_their_own, "the pods stay for ever", || {
        web.serves(&pods)
    });
    lab.run(&["heal"]);

    assert_eq!(web.settle(None, Some(OWN_TOLERATION)), pods);
    for pod in web.pods() {
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    }
    let silent_since = web.cut();
    eventually("an ordinary node's pods leave their Service", || {
        web.endpoints().is_empty()
    });
    assert!(
        web.pods().iter().all(|pod| !is_terminating(pod)),
        "they left only when evicted"
    );
    web.await_eviction(&pods, silent_since, OWN_TOLERATION);
    lab.run(&["heal"]);
    web.settle(None, Some(OWN_TOLERATION));
}

type Names = BTreeSet<String>;

/// The Deployment of web.yaml.
struct Web<'a> {
    lab: &'a Lab,
    cloud: &'a Cloud,
}

fn is_terminating(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

fn time(field: &Value) -> SystemTime {
    humantime::parse_rfc3339(field.as_str().unwrap()).unwrap()
}

impl Web<'_> {
    fn pods(&self) -> Vec<Value> {
        items(&self.cloud.admin.get("/api/v1/namespaces/default/pods").ok()).to_vec()
    }

    fn endpoints(&self) -> Names {
        let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        let slices = self.cloud.admin.get(slices).ok();
        ready_endpoints(&slices)
            .into_iter()
            .map(String::from)
            .collect()
    }

    /// Whether the cloud has just these pods, `1/1 Running` and in their Service.
    fn serves(&self, names: &Names) -> bool {
        let pods = self.pods();
        let sound = |pod: &Value| {
            names.contains(name(pod))
                && !is_terminating(pod)
                && condition(pod, "Ready")["status"] == "True"
                && pod["status"]["containerStatuses"][0]["ready"] == true
        };
        pods.len() == names.len() && pods.iter().all(sound) && self.endpoints() == *names
    }

    /// Sets the duration, and waits until the node runs exactly the cloud's pods, tolerating `seconds`.
    fn settle(&self, duration: Option<&str>, seconds: Option<u64>) -> Names {
        within(2 * PATIENCE, "the node is Ready and untainted", || {
            let node = self.cloud.node();
            condition(&node, "Ready")["status"] == "True" && taints(&node).is_empty()
        });
        self.cloud.request_autonomy(duration);
        let seconds = seconds.map(u64::cast_signed);
        eventually("the node's containers match the cloud", || {
            let running = self.lab.pages();
            running.len() == 2 && self.serves(&running)
        });
        eventually("the pods' tolerations follow the annotation", || {
            self.pods()
                .iter()
                .all(|pod| toleration_seconds(pod, UNREACHABLE) == seconds)
        });
        let granted = duration.map(|_| "true");
        eventually("the label follows the annotation", || {
            grant(&self.cloud.node()) == granted
        });
        self.endpoints()
    }

    /// Cuts the link, and returns when the cloud gave up on the node.
    fn cut(&self) -> SystemTime {
        self.lab.run(&["cut"]);
        let ready = || condition(&self.cloud.node(), "Ready").clone();
        eventually("the node is Unknown", || ready()["status"] == "Unknown");
        time(&ready()["lastTransitionTime"])
    }

    fn await_eviction(&self, names: &Names, silent_since: SystemTime, seconds: u64) {
        let split = || -> (Vec<_>, Vec<_>) { self.pods().into_iter().partition(is_terminating) };
        eventually("the pods are Terminating, and replaced", || {
            let (old, new) = split();
            old.len() == names.len() && new.len() == names.len()
        });
        for pod in split().0 {
            let evicted = time(&condition(&pod, "DisruptionTarget")["lastTransitionTime"]);
            let after = evicted.duration_since(silent_since).unwrap().as_secs();
            println!("asked for {seconds} s, evicted {after} s after Unknown");
            assert!(
                (seconds..=seconds + LATENESS).contains(&after),
                "after {after} s"
            );
        }
        eventually("they have left their Service", || {
            self.endpoints().is_empty()
        });
        assert_eq!(self.lab.pages(), *names, "the node cannot know of it yet");
    }
}

fn grant(node: &Value) -> Option<&str> {
    node["metadata"]["labels"]["node.autonomy.openyurt.io/status"].as_str()
}

#[test]
fn the_agents_heartbeat_rides_on_each_of_kubelets_reports() {
    let lab = Lab::start(&[]);
    let beat = |kind: &str| {
        let field = format!(r#"{{.status.conditions[?(@.type=="{kind}")].lastHeartbeatTime}}"#);
        lab.kubectl(&format!("get node edge-1 -o jsonpath={field}"))
    };
    lab.kubectl(&format!("annotate node edge-1 {DURATION}=1h"));
    lab.await_condition("node/edge-1", "Autonomy", "True");
    for round in 0..2 {
        let before = beat("Ready");
        // kubelet reports at once when the Node says something other than it would.
        let wrong = json!({"status": {"nodeInfo": {"osImage": format!("wrong-{round}")}}});
        lab.kubectl(&format!(
            "patch node edge-1 --subresource=status -p {wrong}"
        ));
        eventually("kubelet reports", || beat("Ready") != before);
        eventually("the two heartbeats are one", || {
            beat("Autonomy") == beat("Ready")
        });
        assert_eq!(lab.condition("node/edge-1", "Autonomy"), "True");
    }
    let log = lab.log("kubelet");
    assert!(!log.contains("failed to patch status"), "{log}");
}

#[test]
fn a_full_disk_shows_in_the_condition_the_label_and_an_event_until_space_returns() {
    let disk = Disk::new();
    let lab = Lab::start_with_store_in(Some(&disk.path), &[]);
    Cloud::run(&lab, "nodeLifecycle=false", &[], |cloud| {
        let await_report = |status: &str, reason: &str, label: &str| {
            eventually(&format!("Autonomy is {status}: {reason}"), || {
                let autonomy = condition(&cloud.node(), "Autonomy").clone();
                autonomy["status"] == status && autonomy["reason"] == reason
            });
            eventually(&format!("the label is {label}"), || {
                grant(&cloud.node()) == Some(label)
            });
        };
        let events = |kind: &str, reason: &str| {
            let about = "involvedObject.kind=Node,involvedObject.name=edge-1";
            let path = format!("/api/v1/events?fieldSelector={about},type={kind},reason={reason}");
            items(&cloud.admin.get(&path).ok()).len()
        };
        cloud.request_autonomy(Some("1h"));
        lab.apply("lab/pod.yaml");
        lab.await_condition("pod/demo", "Ready", "True");
        await_report("True", "autonomy enabled successfully", "true");
        assert_eq!(events("Warning", "AutonomyLost"), 0);

        disk.fill();
        // More than fits in the store's free pages.
        let change = json!({"data": {"large": noise(900_000)}});
        cloud
            .admin
            .patch("/api/v1/namespaces/default/configmaps/demo-config", &change)
            .ok();
        await_report("Unknown", "cache failed", "false");
        eventually("an event says so", || {
            events("Warning", "AutonomyLost") == 1
        });
        assert_eq!(condition(&cloud.node(), "Ready")["status"], "True");

        disk.make_room();
        await_report("True", "autonomy enabled successfully", "true");
        eventually("an event says so", || {
            events("Normal", "AutonomyRestored") == 1
        });
    });
}
