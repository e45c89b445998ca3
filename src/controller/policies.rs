//! `--policy`: a duration for the nodes that a selector matches.

use std::str::FromStr;

use super::node::Node;
use crate::policy::{self, LabelSelector};

#[derive(Clone, Debug)]
pub struct Policy {
    selector: LabelSelector,
    /// As it was written.
    duration: String,
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (selector, duration) = text
            .rsplit_once(':')
            .ok_or("write it as SELECTOR:DURATION, such as site=shop:72h")?;
        let (selector, duration) = (selector.trim(), duration.trim());
        if selector.is_empty() {
            return Err(
                "the selector is empty, and would match the control plane too; name a label",
            );
        }
        if duration.starts_with('-') || policy::parse(duration).is_none() {
            return Err("write the duration like 90m or 72h, for ever as 0, and none as off");
        }
        Ok(Self {
            selector: LabelSelector::parse(selector)
                .ok_or("write the selector as for kubectl, such as site=shop,tier!=test")?,
            duration: duration.into(),
        })
    }
}

/// The duration of the first that matches.
pub fn duration_for(policies: &[Policy], node: &Node) -> Option<String> {
    let matches = |policy: &&Policy| policy.selector.matches(|key| node.label(key));
    Some(policies.iter().find(matches)?.duration.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_refused_with_what_to_write() {
        for (text, advice) in [
            ("72h", "SELECTOR:DURATION"),
            (" :72h", "empty"),
            ("a=b:3d", "like 90m"),
            ("a=b:-1h", "like 90m"),
            ("a=b:", "like 90m"),
            ("a=b=c:1h", "as for kubectl"),
        ] {
            assert!(
                text.parse::<Policy>().unwrap_err().contains(advice),
                "{text}"
            );
        }
        for text in ["a:0", "a.io/b in (c, d),!e: 1h30m", "a!=b:off"] {
            text.parse::<Policy>().unwrap();
        }
    }
}
