//! Outages during which the controller, or kube-controller-manager, is away.

use serde_json::json;

use super::cloud::{
    CONFIGURATION, Cloud, DURATION, await_seconds, cut, evicted_after, grant, of_daemon_set,
    serving,
};
use crate::harness::fake_pod::tolerating;
use crate::harness::objects::now;
use crate::harness::wait::eventually;

const ALONE: &str = "--leader-elect=false";

#[test]
fn a_controller_that_was_down_catches_up_with_all_that_it_missed() {
    let cloud = Cloud::start();
    let mut controller = cloud.plane.controller(&[ALONE, "--require-grant"]);
    cloud.await_webhook(&controller);
    let [withdrawn, retimed, refused, missed] = ["1h"; 4].map(|duration| cloud.edge(duration));
    let daemon = serving(&withdrawn, &of_daemon_set());
    let [half_done, unprotected, marked] =
        [&retimed, &refused, &missed].map(|node| serving(node, &tolerating(2)));
    for pod in [&half_done, &unprotected, &marked] {
        await_seconds(pod, Some(3600));
    }
    let pinned = serving(&missed, &of_daemon_set());
    let gated = serving(
        &missed,
        &json!({"spec": {"readinessGates": [{"conditionType": "a/b"}]}}),
    );

    refused.report("Autonomy", "Unknown", "cache failed");
    await_seconds(&unprotected, Some(2));
    withdrawn.fall_silent();
    retimed.fall_silent();
    evicted_after(&unprotected, &cut(&refused));
    assert!(!unprotected.ready());
    assert!(daemon.in_service());

    let tainted = cut(&retimed);
    retimed.annotate(DURATION, Some("5s"));
    await_seconds(&half_done, None);
    controller.kill();
    withdrawn.annotate(DURATION, None);
    cut(&missed);
    eventually("the webhook fails open", || {
        !marked.in_service() && !gated.ready() && !pinned.ready()
    });

    controller.start();
    eventually("the missed calls are repaired", || {
        marked.in_service() && pinned.in_service()
    });
    eventually("the withdrawn hold ends", || {
        !daemon.in_service() && grant(&withdrawn).is_none()
    });
    evicted_after(&half_done, &tainted);
    assert!(!gated.ready());
    assert!(
        !controller.log().contains("answered 403"),
        "{}",
        controller.log()
    );

    // As the lifecycle controller it needs no webhook, and still ends holds.
    controller.flags.push("--node-lifecycle".into());
    controller.start();
    eventually("the webhook is unregistered", || {
        cloud.plane.admin.get(CONFIGURATION).ok()["webhooks"].is_null()
    });
    assert!(marked.ready() && pinned.ready());
    missed.report("Autonomy", "Unknown", "cache failed");
    eventually("a late refusal ends the hold", || !pinned.ready());
}

#[test]
fn a_restart_of_kube_controller_manager_does_not_start_the_duration_over() {
    let cloud = Cloud::start();
    let _controller = cloud.plane.controller(&[ALONE]);
    let edge = cloud.edge("25s");
    let pod = serving(&edge, &json!({}));
    await_seconds(&pod, Some(25));
    let tainted = cut(&edge);
    cloud.plane.stop_manager();
    eventually("the pod is overdue", || {
        pod.toleration_seconds() == [Some(0); 2]
    });
    cloud.plane.restart_manager();
    let restarted = json!(now());
    assert!(evicted_after(&pod, &tainted) >= 25);
    assert!(evicted_after(&pod, &restarted) < 25);
}
