//! `holdfast check`.

use std::path::Path;

use super::ask::{self, AskError};
use super::commands::Output;
use super::status::source;
use crate::autonomy::{Finding, Verdict};
use crate::compat::yurthub::import;
use crate::config::Mistake;
use crate::telemetry::text::plain;

/// The JSON names them all.
const SHOWN_PODS: usize = 8;

/// Returns whether the node could reboot offline. A running agent knows the `mistakes` itself.
pub fn run(root: &Path, output: Output, mistakes: &[Mistake]) -> Result<bool, AskError> {
    let mut request = String::new();
    let verdict = match ask::status(root) {
        Ok(status) => {
            let requested = status.autonomy.filter(|it| it.requested);
            request.extend(
                requested.and_then(|it| Some(format!("\nIts autonomy is {}.\n", source(&it)?))),
            );
            status.check
        }
        Err(AskError::NotRunning(_)) => Verdict::without_manager(
            format!("no agent is running with --root-dir {}", root.display()),
            "start it, or give the --root-dir that it runs with",
        )
        .with(import::findings_in(root))
        .with_mistakes(mistakes),
        Err(other) => return Err(other),
    };
    output.print(&verdict, |verdict| render(verdict) + &request)?;
    Ok(verdict.ready)
}

/// The problem, after the pods that have it.
pub fn describe(finding: &Finding) -> String {
    match &finding.pods[..] {
        [] => finding.problem.clone(),
        [pod] => format!("pod {pod}: {}", finding.problem),
        pods if pods.len() <= SHOWN_PODS => {
            format!("pods {}: {}", pods.join(", "), finding.problem)
        }
        pods => {
            let (shown, others) = pods.split_at(SHOWN_PODS);
            format!(
                "pods {} and {} more: {}",
                shown.join(", "),
                others.len(),
                finding.problem
            )
        }
    }
}

pub fn render(verdict: &Verdict) -> String {
    let could = if verdict.ready { "could" } else { "could NOT" };
    let mut text = format!("This node {could} reboot offline now.\n");
    let obstacles = verdict.obstacles.iter().map(|it| ("obstacle", it));
    let warnings = verdict.warnings.iter().map(|it| ("warning", it));
    for (label, finding) in obstacles.chain(warnings) {
        text += &format!("\n{label:>8}: {}\n", plain(&describe(finding)));
        text += &format!("{:>8}: {}\n", "fix", plain(&finding.fix));
    }
    text
}
