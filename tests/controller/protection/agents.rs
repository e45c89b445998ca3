//! What agents write on their Nodes, and how long the cloud believes it.

use std::cell::Cell;
use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::cloud::{Cloud, DURATION, await_seconds, cut, grant, in_both_modes};
use crate::harness::fake_node::FakeNode;
use crate::harness::process::{output, tool};
use crate::harness::wait::eventually;
use crate::plane::unique;
use crate::policy::{
    AGENT_VERSION, CHECK, CONFIG_MISTAKES, REASON_AGENT_GONE, REASON_CACHE_FAILED, REASON_ENABLED,
};

/// A node that asks for an hour, and whose clock is in 1970.
struct Edge {
    node: FakeNode,
    clock: Cell<u64>,
}

impl Edge {
    fn with_agent(cloud: &Cloud, version: &str) -> Self {
        let edge = Self {
            node: cloud.edge("1h"),
            clock: Cell::new(1_000_000),
        };
        edge.publish(version, "True", REASON_ENABLED);
        edge.report(true);
        edge.await_grant("true");
        edge
    }

    fn tick(&self) -> String {
        self.clock.set(self.clock.get() + 300);
        let time = UNIX_EPOCH + Duration::from_secs(self.clock.get());
        humantime::format_rfc3339_seconds(time).to_string()
    }

    fn write(&self, patch: &Value) {
        let path = format!("{}/status", self.node.path);
        self.node.kubelet().patch(&path, patch).ok();
    }

    /// The agent's own write.
    fn publish(&self, version: &str, status: &str, reason: &str) {
        self.write(&json!({"metadata": {"annotations": {AGENT_VERSION: version, CHECK: "pass"}}}));
        self.judge(status, reason);
    }

    /// yurthub writes only this.
    fn judge(&self, status: &str, reason: &str) {
        self.write(&json!({"status": {"conditions": [{
            "type": "Autonomy", "status": status, "reason": reason, "message": reason,
            "lastHeartbeatTime": self.tick(),
        }]}}));
    }

    /// kubelet's report.
    fn report(&self, renewed: bool) {
        let (time, kinds) = (self.tick(), ["Ready", "Autonomy"]);
        let conditions = kinds.map(|kind| json!({"type": kind, "lastHeartbeatTime": time}));
        self.write(&json!({"status": {"conditions": conditions[..=usize::from(renewed)]}}));
    }

    fn await_grant(&self, label: &str) {
        eventually(label, || grant(&self.node).as_deref() == Some(label));
    }

    /// The condition's reason, once the controller has acted on all that came before.
    fn settled_reason(&self) -> Value {
        // The admission policy lets only the node itself ask while its cache has failed.
        let ask =
            |duration| self.write(&json!({"metadata": {"annotations": {DURATION: duration}}}));
        ask(None);
        eventually("the label is gone", || grant(&self.node).is_none());
        ask(Some("1h"));
        eventually("the label is back", || grant(&self.node).is_some());
        self.node.condition("Autonomy")["reason"].take()
    }
}

#[test]
fn a_verdict_lapses_after_two_reports_without_the_agent_and_tolerations_stay() {
    in_both_modes(|cloud| {
        let edge = Edge::with_agent(cloud, "0.2.0");
        for renewed in [false, true, false, true, false] {
            edge.report(renewed);
        }
        assert_eq!(edge.settled_reason(), REASON_ENABLED);
        let pod = edge.node.pod(&unique("web"));
        await_seconds(&pod, Some(3600));

        // Its clock is set back meanwhile.
        edge.clock.set(0);
        edge.report(false);
        edge.await_grant("false");
        let condition = edge.node.condition("Autonomy");
        assert_eq!(
            [&condition["status"], &condition["reason"]],
            ["Unknown", REASON_AGENT_GONE]
        );
        assert!(edge.node.get()["metadata"]["annotations"][CHECK].is_null());
        assert_eq!(
            cloud.series(&edge.node),
            [
                r#"holdfast_node_autonomy_condition{N,status="Unknown",reason="AgentGone"} 1"#,
                "holdfast_node_autonomy_duration_seconds{N} 3600",
                r#"holdfast_node_autonomy_state{N,state="agent_gone"} 1"#,
            ]
        );
        assert_eq!(cloud.events(&edge.node.name, REASON_AGENT_GONE).len(), 1);
        assert_eq!(pod.toleration_seconds(), [Some(3600); 2]);

        edge.publish("0.2.0", "True", REASON_ENABLED);
        edge.await_grant("true");
        edge.report(false);
        edge.report(false);
        edge.await_grant("false");
    });
}

#[test]
fn no_verdict_lapses_on_a_silent_node_after_a_rollback_or_twice_under_yurthub() {
    in_both_modes(|cloud| {
        let [silent, rolled_back, yurthub] = ["0.2.0"; 3].map(|v| Edge::with_agent(cloud, v));
        silent.report(false);
        silent.node.fall_silent();
        rolled_back.write(&json!({"metadata": {"annotations": {AGENT_VERSION: "0.1.0"}}}));
        yurthub.report(false);
        yurthub.report(false);
        yurthub.await_grant("false");
        yurthub.judge("True", REASON_ENABLED);
        for _ in 0..3 {
            rolled_back.report(false);
            yurthub.report(false);
        }
        cut(&silent.node);
        for edge in [&silent, &rolled_back, &yurthub] {
            assert_eq!(edge.settled_reason(), REASON_ENABLED);
        }

        // What the old agent left unrenewed is not held against the new one.
        rolled_back.write(&json!({"metadata": {"annotations": {AGENT_VERSION: "0.2.0"}}}));
        assert_eq!(rolled_back.settled_reason(), REASON_ENABLED);
    });
}

#[test]
fn a_lapse_outlives_a_restart_of_the_controller_and_takes_no_refusal_back() {
    let cloud = Cloud::start();
    let mut controller = (cloud.plane).controller(&["--leader-elect=false", "--require-grant"]);
    let edge = Edge::with_agent(&cloud, "0.2.0");
    let pod = edge.node.pod("web");
    await_seconds(&pod, Some(3600));
    edge.judge("Unknown", REASON_CACHE_FAILED);
    await_seconds(&pod, Some(300));

    edge.report(false);
    controller.start();
    assert_eq!(edge.settled_reason(), REASON_CACHE_FAILED);
    edge.report(false);
    cloud.events(&edge.node.name, REASON_AGENT_GONE);
    assert_eq!(edge.settled_reason(), REASON_AGENT_GONE);
    assert_eq!(pod.toleration_seconds(), [Some(300); 2]);
    let state = format!(
        "holdfast_node_autonomy_state{{node=\"{}\",state=\"refused\"}}",
        edge.node.name
    );
    assert_eq!(controller.metric(&state), Some(1.0));
}

#[test]
fn config_mistakes_become_series_within_bounds() {
    let cloud = Cloud::shared();
    let node = cloud.plane.node(&unique("edge"));
    let publish = |annotation: Option<String>, expected: &[String]| {
        let patch = json!({"metadata": {"annotations": {CONFIG_MISTAKES: annotation}}});
        node.kubelet()
            .patch(&format!("{}/status", node.path), &patch)
            .ok();
        eventually(&format!("{expected:?}"), || cloud.series(&node) == expected);
    };
    let mistake =
        |file: &str, line: u32, key: &str| json!({"file": file, "line": line, "key": key});
    let series = |file: &str, line: u32, key: &str| {
        format!(r#"holdfast_node_config_mistake{{N,file="{file}",line="{line}",key="{key}"}} 1"#)
    };
    let file = "/etc/holdfast/config.d/10-site.yaml";
    let typo = mistake(file, 3, "write-budgit");
    publish(
        Some(json!([typo, typo]).to_string()),
        &[series(file, 3, "write-budgit")],
    );

    let odd = (0..9).map(|line| {
        mistake(
            &"f".repeat(900),
            line,
            &format!("\"}}\n\\{}", "k".repeat(900)),
        )
    });
    let cut = (0..5).map(|line| series(&"f".repeat(200), line, &format!("____{}", "k".repeat(60))));
    publish(
        Some(Value::from_iter(odd).to_string()),
        &Vec::from_iter(cut),
    );
    publish(Some("not JSON".into()), &[series("", 0, "")]);
    publish(None, &[]);
}

#[test]
fn the_alerts_fire_as_described_on_documented_metrics() {
    let tests = "packaging/prometheus/controller-alerts.test.yaml";
    output(tool("promtool").args(["test", "rules", tests]));
    let alerts = fs::read_to_string("packaging/prometheus/controller-alerts.yaml").unwrap();
    let manual = fs::read_to_string("docs/reference/controller.md").unwrap();
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let named = |word: &&str| word.starts_with("holdfast_") || word.starts_with("Holdfast");
    for name in words.filter(named) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
