//! Admission that refuses the controller's writes to a pod, or hangs, as the pod's label says.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::chart::ACCOUNT;
use crate::harness::fake_pod::FakePod;
use crate::harness::http::Client;
use crate::harness::wait::eventually;
use crate::plane::{Plane, unique};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
pub const REFUSAL: &str = "this pod is against the rules";
/// How long a write hangs before it fails.
pub const HANG_SECONDS: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    Refusal,
    Hang,
}

pub struct Obstacles {
    admin: Client,
    /// It accepts nothing.
    _webhook: TcpListener,
}

impl Obstacles {
    pub fn install(plane: &Plane) -> Self {
        let admin = plane.admin.clone();
        let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
        let rules = json!([{
            "apiGroups": [""], "apiVersions": ["v1"],
            "operations": ["UPDATE"], "resources": ["pods", "pods/status"],
        }]);
        let ours = format!("request.userInfo.username == '{ACCOUNT}'");
        let ours = json!([{"name": "ours", "expression": ours}]);
        let selector = |obstacle: &str| json!({"matchLabels": {"obstacle": obstacle}});
        let create = |kind: &str, field: &str, value: Value| {
            let object = json!({"metadata": {"name": "obstacle"}, field: value});
            admin.post(&format!("{ADMISSION}/{kind}"), &object).ok();
        };
        let hook = json!([{
            "name": "hang.example.com",
            "clientConfig": {"url": format!("https://{}", webhook.local_addr().unwrap())},
            "rules": rules, "objectSelector": selector("Hang"), "matchConditions": ours,
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": HANG_SECONDS,
        }]);
        create("validatingwebhookconfigurations", "webhooks", hook);
        let policy = json!({
            "matchConstraints": {"resourceRules": rules, "objectSelector": selector("Refusal")},
            "matchConditions": ours,
            "validations": [{"expression": "false", "message": REFUSAL}],
        });
        create("validatingadmissionpolicies", "spec", policy);
        let binding = json!({"policyName": "obstacle", "validationActions": ["Deny"]});
        create("validatingadmissionpolicybindings", "spec", binding);

        let probe = FakePod::run(&admin, "nowhere", &unique("probe"), &json!({}));
        let controller = admin.with("impersonate-user", ACCOUNT);
        let obstacles = Self {
            admin,
            _webhook: webhook,
        };
        obstacles.set(&probe, Some(Obstacle::Refusal));
        eventually("the policy is in force", || {
            (controller.patch(&probe.path, &json!({})).text()).contains(REFUSAL)
        });
        obstacles
    }

    pub fn set(&self, pod: &FakePod, obstacle: Option<Obstacle>) {
        let label = obstacle.map(|obstacle| format!("{obstacle:?}"));
        let patch = json!({"metadata": {"labels": {"obstacle": label}}});
        self.admin.patch(&pod.path, &patch).ok();
    }
}
