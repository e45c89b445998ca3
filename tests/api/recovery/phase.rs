//! The ways in which a cloud is unwell. The real server is made to fail where it can be.

use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::node::Node;
use crate::front::Fault;
use crate::harness::http::JSON;
use crate::harness::process::output;
use crate::harness::wait::{PATIENCE, eventually, within};

const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";

#[derive(Debug)]
pub enum Phase {
    Front(Fault),
    /// The pods' account loses its rights.
    Revoked,
    /// Priority and fairness gives the node and that account no seat.
    Throttled,
    /// Only for a cluster of the test's own.
    EtcdStopped,
}

impl Phase {
    /// One of each kind, in any order.
    pub fn round(random: &mut fastrand::Rng, longest_wait: u64, own_cluster: bool) -> Vec<Self> {
        let codes: [&[u16]; 6] = [
            &[403],
            &[429],
            &[500],
            &[502, 503, 504],
            &[200, 200, 429, 500, 503],
            &[200, 403, 429, 500, 502, 503, 504],
        ];
        let mut phases = Vec::from(codes.map(|codes| {
            Self::Front(Fault {
                codes: codes.into(),
                retry_after: random.u64(3..=longest_wait),
                in_watches: random.u8(..4) > 0,
                readyz: [None, Some(500), codes.last().copied()][random.usize(..3)],
                only: None,
                but: None,
            })
        }));
        phases.extend([Self::Revoked, Self::Throttled]);
        phases.extend(own_cluster.then_some(Self::EtcdStopped));
        random.shuffle(&mut phases);
        phases
    }

    pub fn denies(&self) -> bool {
        match self {
            Self::Front(fault) => fault.codes.contains(&403),
            other => matches!(other, Self::Revoked),
        }
    }

    pub fn begin(&self, node: &Node) {
        match self {
            Self::Front(fault) => node.front.set(fault.clone()),
            Self::Revoked => node.site.revoke(&node.account),
            Self::Throttled => throttle(node),
            Self::EtcdStopped => signal_etcd(node, "STOP"),
        }
    }

    pub fn end(&self, node: &Node) {
        let site = &node.site;
        match self {
            Self::Front(_) => node.front.set(Fault::default()),
            Self::Revoked => site.grant(&node.account),
            Self::Throttled => {
                for resource in ["flowschemas", "prioritylevelconfigurations"] {
                    let path = format!("{FLOW_CONTROL}/{resource}/{}", site.name);
                    site.admin.delete(&path).ok();
                }
                site.await_right(&site.node());
            }
            Self::EtcdStopped => {
                signal_etcd(node, "CONT");
                // Its connections to etcd have backed off, for up to two minutes each.
                within(PATIENCE * 5, "the server is ready", || {
                    site.admin.answers("/readyz")
                });
            }
        }
    }
}

fn signal_etcd(node: &Node, signal: &str) {
    let kill = format!("kill -{signal} {}", node.site.cluster.etcd_pid());
    output(Command::new("sh").args(["-c", &kill]));
}

fn throttle(node: &Node) {
    let site = &node.site;
    let limited = json!({
        "nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"},
    });
    let level = json!({"type": "Limited", "limited": limited});
    let users = [site.user(), node.account.clone()];
    let everything = json!({
        "verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true,
    });
    let rule = json!({
        "subjects": users.map(|user| json!({"kind": "User", "user": {"name": user}})),
        "resourceRules": [everything],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
    });
    let schema = json!({
        "priorityLevelConfiguration": {"name": site.name}, "matchingPrecedence": 50, "rules": [rule],
    });
    for (resource, spec) in [
        ("prioritylevelconfigurations", level),
        ("flowschemas", schema),
    ] {
        let object = json!({"metadata": {"name": site.name}, "spec": spec});
        let path = format!("{FLOW_CONTROL}/{resource}");
        site.admin.post(&path, &object).ok();
    }
    // Even this level runs one request at a time, so one whose body never comes takes the place.
    let (admin, schema) = (
        site.admin.clone(),
        format!("{FLOW_CONTROL}/flowschemas/{}", site.name),
    );
    let hog = site
        .direct
        .with("content-length", "1000")
        .with("content-type", JSON);
    thread::spawn(move || {
        within(Duration::MAX, "the throttling ends", || {
            let _ = hog
                .timeout(Duration::from_secs(3))
                .open("POST", "/api/v1/nodes", &[]);
            !admin.answers(&schema)
        });
    });
    eventually("the node is throttled", || {
        site.direct.get(&site.node()).status == 429
    });
}
