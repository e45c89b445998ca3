//! The manual's way to move the pods of a node that will not come back.

use serde_json::json;

use crate::harness::objects::DURATION;
use crate::harness::wait::eventually;
use crate::plane::{Options, Plane};

#[test]
fn the_out_of_service_taint_removes_pods_that_would_have_stayed_for_ever() {
    let plane = Plane::start(Options {
        controllers: vec!["pod-garbage-collector-controller"],
        ..Options::default()
    });
    let _controller = plane.controller(&[]);
    let (_steady, dead) = (plane.node("steady"), plane.node("dead"));
    dead.annotate(DURATION, Some("0"));
    let pod = dead.pod("stranded");
    eventually("the pod is protected", || {
        pod.toleration_seconds() == [None; 2]
    });
    dead.fall_silent();
    eventually("the node has both taints", || {
        dead.taints()
            .iter()
            .filter(|taint| taint.contains("unreachable"))
            .count()
            == 2
    });
    assert!(pod.ready() && !pod.evicted());

    let mut taints = dead.get()["spec"]["taints"].take();
    let taint =
        json!({"key": "node.kubernetes.io/out-of-service", "value": "dead", "effect": "NoExecute"});
    taints.as_array_mut().unwrap().push(taint);
    dead.patch(&json!({"spec": {"taints": taints}}));
    eventually("the pod is gone", || {
        plane.admin.get(&pod.path).status == 404
    });
}
