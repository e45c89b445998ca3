//! Sites of real agents, on fake nodes, with the real controller.

mod membership;
mod services;
mod witnesses;

use std::sync::LazyLock;

use crate::harness::controller::Controller;
use crate::harness::fake_node::FakeNode;
use crate::harness::site_node::{SiteNode, await_all_heard};
use crate::plane::{Options, Plane};

/// How long a majority must not have heard a node. The tests share one cloud, each with a site of its own.
const PATIENCE_SECONDS: u64 = 5;

struct Cloud {
    plane: Plane,
    controller: Controller,
    /// Kubernetes evicts nothing while every node is silent.
    _steady: FakeNode,
}

static CLOUD: LazyLock<Cloud> = LazyLock::new(|| {
    let plane = Plane::start(Options {
        lifecycle_flags: vec!["--unhealthy-zone-threshold=1".into()],
        ..Options::default()
    });
    Cloud {
        controller: plane.controller(&[
            &format!("--evict-dead-after={PATIENCE_SECONDS}s"),
            "--policy=holdfast.node-restriction.kubernetes.io/site:0",
        ]),
        _steady: plane.node("steady"),
        plane,
    }
});

/// `NAME-0` and so on, which all hear each other.
fn site<const SIZE: usize>(name: &str) -> [SiteNode; SIZE] {
    let site =
        std::array::from_fn(|n| SiteNode::join(&CLOUD.plane.cluster, name, &format!("{name}-{n}")));
    await_all_heard(&site.each_ref());
    site
}
