//! Autonomy by policy, and by a pod's own choice.

use serde_json::json;

use super::cloud::{
    Cloud, DURATION, await_seconds, cut, evicted_after, grant, in_both_modes, serving,
};
use crate::harness::fake_node::FakeNode;
use crate::harness::fake_pod::{NOT_READY, UNREACHABLE, toleration};
use crate::harness::wait::eventually;

const POLICY: &str = "holdfast/policy-duration";

#[test]
fn the_first_policy_that_matches_applies_unless_the_node_says_otherwise() {
    let cloud = Cloud::start();
    let policies = [
        "--policy=example.com/site=lab:off",
        "--policy=tier in (edge, shop),!spare:72h",
        "--policy=tier:1h",
    ];
    let mut controller = cloud.plane.controller(&policies);
    let admin = &cloud.plane.admin;
    let node = FakeNode::register(admin, "shop", &json!({"tier": "edge"}));
    let pod = node.pod("web");
    let expect = |policy: Option<&str>, seconds: i64| {
        await_seconds(&pod, Some(seconds));
        eventually("the Node says so", || {
            node.get()["metadata"]["annotations"][POLICY] == json!(policy)
                && grant(&node).is_some() == (seconds != 300)
        });
    };
    expect(Some("72h"), 72 * 3600);
    for (own, seconds) in [(Some("2h"), 7200), (Some("off"), 300), (None, 72 * 3600)] {
        node.annotate(DURATION, own);
        expect(Some("72h"), seconds);
    }
    // What it writes there itself counts for nothing.
    node.annotate(POLICY, Some("0"));
    expect(Some("72h"), 72 * 3600);

    admin.delete(&node.path).ok();
    await_seconds(&pod, Some(300));
    admin
        .post(
            "/api/v1/nodes",
            &json!({"metadata": {"name": "shop", "labels": {"tier": "edge"}}}),
        )
        .ok();
    node.resume();
    expect(Some("72h"), 72 * 3600);

    node.label("spare", Some(""));
    expect(Some("1h"), 3600);
    node.label("example.com/site", Some("lab"));
    expect(Some("off"), 300);
    assert!(controller.terminate().success());
    let _without_policies = cloud.plane.controller(&[]);
    expect(None, 300);
}

#[test]
fn a_pod_may_ask_for_less_than_its_node_or_for_none() {
    in_both_modes(|cloud| {
        let node = cloud.edge("1h");
        let asking = |duration: &str, own: Option<u64>| {
            let tolerations = [NOT_READY, UNREACHABLE].map(|key| toleration(key, own));
            serving(
                &node,
                &json!({"metadata": {"annotations": {"holdfast/autonomy-duration": duration}}, "spec": {"tolerations": tolerations}}),
            )
        };
        let (short, off) = (asking("12s", None), asking("off", Some(300)));
        let (long, typo) = (asking("0", Some(7200)), asking("1d", Some(300)));
        for (pod, seconds) in [(&short, 12), (&off, 300), (&long, 3600), (&typo, 3600)] {
            await_seconds(pod, Some(seconds));
        }
        let warning = cloud.events(&node.name, "InvalidPodAutonomyDuration");
        assert!(warning[0]["message"].as_str().unwrap().contains(&typo.name));

        let tainted = cut(&node);
        eventually("the one that asked for none leaves its Service", || {
            !off.in_service()
        });
        assert!(evicted_after(&short, &tainted) >= 12);
        assert!(!short.ready() && !off.evicted() && long.in_service() && typo.in_service());
        assert_eq!(cloud.events(&node.name, "AutonomyStarted").len(), 1);
        assert!(
            cloud
                .plane
                .events(&node.name)
                .iter()
                .all(|it| it["reason"] != "AutonomyEnded")
        );

        node.resume();
        node.annotate(DURATION, None);
        await_seconds(&long, Some(7200));
    });
}
