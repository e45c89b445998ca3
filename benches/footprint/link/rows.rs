//! What is measured, on which links, and in which lab.

use super::report::Line;
use super::shape::{Links, Shape};
use super::testbed::Testbed;
use super::{consistency, heartbeats, node, priority, requests, sync, transfers, updates};
use crate::cloud::{LARGE_SERVICES, REFERENCE_SERVICES};
use Group::*;
use Links::*;

/// The rows of a group share a lab, and follow one another. Groups run side by side.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Transfers,
    Updates,
    Heartbeats,
    Narrow,
    RealNode,
    /// Its rows keep the processors busy, so it runs last, and alone.
    Sync,
}

impl Group {
    pub fn has_a_lab_for_each_link(self) -> bool {
        matches!(self, Transfers | Updates)
    }
}

pub struct Row {
    pub name: &'static str,
    pub group: Group,
    pub links: Links,
    pub measure: Measure,
}

/// It gives the same lines for every subject.
type Measure = fn(&mut Testbed) -> Vec<Line>;

const fn row(name: &'static str, group: Group, links: Links, measure: Measure) -> Row {
    Row {
        name,
        group,
        links,
        measure,
    }
}

/// Services are only ever added, so the rows that need fewer come first.
#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row("get", Transfers, Each, transfers::get),
    row("list", Transfers, Each, transfers::list),
    row("gets", Transfers, Each, transfers::gets_at_once),
    row("sync-1000", Sync, Each, |bed| sync::first_and_again(bed, REFERENCE_SERVICES)),
    row("sync-10000", Sync, Each, |bed| sync::first_and_again(bed, LARGE_SERVICES)),
    row("updates", Updates, Each, updates::steady),
    row("rollout", Updates, One, updates::rollout),
    row("outage", Updates, Each, updates::outage),
    row("flapping", Sync, One, sync::flapping),
    row("priority", Transfers, Each, priority::kubelet_among_pods),
    row("latest", Transfers, Each, consistency::behind_many_changes),
    row("latest-narrow", Narrow, Own(Shape::NARROW), consistency::behind_minutes_of_changes),
    row("lease-narrow", Heartbeats, Own(Shape::NARROW), heartbeats::under_load),
    row("lease-lossy", Heartbeats, Own(Shape::LOSSY), heartbeats::under_load),
    row("mount", Narrow, Own(Shape::NARROW), transfers::mounted),
    row("requests", Transfers, One, requests::of_each_kind),
    row("reconnect", Updates, Each, updates::reconnect),
    row("node", RealNode, One, node::start_logs_and_exec),
];
