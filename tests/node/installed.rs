//! The chart's own Deployment, running: unprivileged, with in-cluster credentials, behind its Service.

use serde_json::json;

use crate::cloud::QUICK_CLOUD;
use crate::harness::chart::NAMESPACE;
use crate::harness::controller::BINARY;
use crate::harness::fake_node::FakeNode;
use crate::harness::lab::Lab;
use crate::harness::objects::DURATION;
use crate::harness::objects::{condition, items, ready_endpoints};
use crate::harness::wait::eventually;

#[test]
fn the_charts_two_replicas_hold_a_pod_ready_through_their_service() {
    let lab = Lab::start(&QUICK_CLOUD);
    lab.run(&["kube-proxy"]);
    lab.run(&["image", BINARY]);
    lab.inside("cloud", || {
        let release = lab.release();
        let admin = &release.admin;
        release.install(&[
            "image.repository=localhost/holdfast-controller",
            "image.tag=lab",
        ]);
        let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices");
        eventually("both replicas are ready", || {
            ready_endpoints(&admin.get(&slices).ok()).len() == 2
        });

        let node = FakeNode::register(admin, "far", &json!({}));
        node.annotate(DURATION, Some("1h"));
        let pod = node.pod("held");
        eventually("the pod tolerates an hour", || {
            pod.toleration_seconds() == [Some(3600); 2]
        });
        let before = condition(&pod.get(), "Ready").clone();

        node.fall_silent();
        let events = "/api/v1/events?fieldSelector=involvedObject.name=held,reason=NodeNotReady";
        eventually("Kubernetes believes that it has marked the pod", || {
            !items(&admin.get(events).ok()).is_empty()
        });
        // A repair by the reconciler would have changed the time.
        assert_eq!(*condition(&pod.get(), "Ready"), before);
    });
}
