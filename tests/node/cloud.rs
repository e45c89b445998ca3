//! A lab's cloud with the chart installed, the controller running, and a second node that stays Ready.

use serde_json::{Value, json};

use crate::harness::controller::Controller;
use crate::harness::fake_node::FakeNode;
use crate::harness::http::Client;
use crate::harness::lab::Lab;

/// Lab settings under which a silent node is soon Unknown.
pub const QUICK_CLOUD: [(&str, &str); 3] = [
    ("LAB_HEARTBEAT", "2"),
    ("LAB_GRACE", "15s"),
    ("LAB_MONITOR", "1s"),
];
const NODE: &str = "/api/v1/nodes/edge-1";

pub struct Cloud {
    pub admin: Client,
    pub controller: Controller,
    /// Kubernetes evicts nothing while every node is silent. This one has no room for pods.
    _steady: FakeNode,
}

impl Cloud {
    /// Runs `test` in the cloud's network. `value` is for the chart, and `flags` for the controller.
    pub fn run(lab: &Lab, value: &str, flags: &[&str], test: impl FnOnce(&Self) + Send) {
        lab.inside("cloud", || {
            // The only real node is to be cut off, so the controller runs beside the API server.
            lab.release().install(&["replicas=0", value]);
            let cloud = Self::start(lab, flags);
            test(&cloud);
            let log = cloud.controller.log();
            assert!(!log.to_lowercase().contains("forbidden"), "{log}");
        });
    }

    /// In the cloud's network, once the chart is installed.
    pub fn start(lab: &Lab, flags: &[&str]) -> Self {
        let release = lab.release();
        let mut controller = Controller::new(&release.account_kubeconfig());
        controller.network = Some(lab.network("cloud"));
        controller.flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        controller.start();
        Self {
            _steady: FakeNode::register(&release.admin, "steady", &json!({})),
            admin: release.admin,
            controller,
        }
    }

    /// The real node.
    pub fn node(&self) -> Value {
        self.admin.get(NODE).ok()
    }

    pub fn request_autonomy(&self, duration: Option<&str>) {
        let annotations = json!({crate::harness::objects::DURATION: duration});
        self.admin
            .patch(NODE, &json!({"metadata": {"annotations": annotations}}))
            .ok();
    }
}
