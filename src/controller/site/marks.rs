//! Shows what the witnesses say on a silent node's Node, and in its events.

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;

use super::witnesses::{Finding, Silence};
use crate::controller::Context;
use crate::controller::api::{Error, Patch};
use crate::controller::events::Severity;
use crate::controller::node::Node;
use crate::controller::standing::EARLY_END;

const SILENCE: &str = "holdfast/silence";

impl Silence {
    const ALL: [Self; 3] = [Self::CutOff, Self::Dead, Self::SilentSite];

    /// For the annotation, and for the metric.
    pub fn name(self) -> &'static str {
        match self {
            Self::CutOff => "cut_off",
            Self::Dead => "dead",
            Self::SilentSite => "silent_site",
        }
    }

    pub fn shown_on(node: &Node) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|it| node.annotation(SILENCE) == Some(it.name()))
    }
}

pub fn has_marked_node(node: &Node) -> bool {
    node.annotation(SILENCE)
        .or(node.annotation(EARLY_END))
        .is_some()
}

/// `size` is that of its site.
pub async fn write(
    context: &Context,
    node: &Node,
    finding: Finding,
    size: usize,
) -> Result<(), Error> {
    let (silence, end) = (
        finding.silence.map(Silence::name),
        finding.early_end.as_ref().map(Timestamp::to_string),
    );
    let is_new = (
        node.annotation(SILENCE) != silence,
        node.annotation(EARLY_END) != end.as_deref(),
    );
    if is_new == (false, false) {
        return Ok(());
    }
    let patch = json!({"metadata": {"resourceVersion": node.resource_version, "annotations": {SILENCE: silence, EARLY_END: end}}});
    (context
        .api
        .patch::<IgnoredAny>(&node.path(), Patch::Merge, &patch))
    .await?;

    let announce =
        |severity, reason, message: &str| context.events.announce(node, severity, reason, message);
    let count = format!("{} of the {size} nodes of its site", finding.unheard_by);
    match finding.silence.filter(|_| is_new.0) {
        Some(Silence::CutOff) => announce(
            Severity::Normal,
            "CutOff",
            "The node is alive but cut off: a peer still hears it",
        ),
        Some(Silence::Dead) => announce(
            Severity::Warning,
            "Dead",
            &format!("The node seems dead: no peer hears it, and {count} say so"),
        ),
        Some(Silence::SilentSite) => announce(
            Severity::Normal,
            "SilentSite",
            "The node's whole site is silent",
        ),
        None => {}
    }
    if end.is_some() && is_new.1 {
        announce(
            Severity::Warning,
            "AutonomyEndedEarly",
            &format!("The node's autonomy ends early: {count} have not heard it for the set time"),
        );
    }
    Ok(())
}
