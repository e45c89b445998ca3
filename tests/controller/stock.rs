//! What Kubernetes does without our controller: the other tests mean nothing unless this holds.

use crate::harness::fake_pod::tolerating;
use crate::harness::wait::eventually;
use crate::plane::{Options, Plane};

#[test]
fn without_the_controller_a_silent_nodes_pod_leaves_its_service_and_is_evicted() {
    let plane = Plane::start(Options::default());
    let (steady, edge) = (plane.node("steady"), plane.node("edge"));
    let (stays, goes) = (steady.pod("stays"), edge.pod_with("goes", &tolerating(2)));
    for pod in [&stays, &goes] {
        pod.expose();
        eventually("the pod is in its Service", || pod.in_service());
    }

    edge.fall_silent();
    eventually("the pod is evicted", || goes.evicted());
    eventually("it has left its Service", || {
        !goes.ready() && !goes.in_service()
    });
    assert!(stays.ready() && stays.in_service() && !stays.evicted());

    edge.resume();
    eventually("the taints are gone", || edge.taints().is_empty());
}
