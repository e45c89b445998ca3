//! `holdfast check`.

use std::fmt::Write;
use std::path::Path;

use super::ask::{self, AskError};
use super::commands::Output;
use crate::autonomy::{Finding, Verdict};
use crate::compat::yurthub::import;
use crate::config::Mistake;
use crate::telemetry::text::plain;

/// Returns whether the node could reboot offline. A running agent knows the `mistakes` itself.
pub fn run(root: &Path, output: Output, mistakes: &[Mistake]) -> Result<bool, AskError> {
    let verdict = match ask::status(root) {
        Ok(status) => status.check,
        Err(stopped @ AskError::NotRunning(_)) => Verdict::without_manager(
            stopped.to_string(),
            "start it, or give the --root-dir that it runs with",
        )
        .with(import::findings_in(root))
        .with_mistakes(mistakes),
        Err(other) => return Err(other),
    };
    output.print(&verdict, render)?;
    Ok(verdict.ready)
}

/// The problem, after the pods that have it.
pub fn describe(finding: &Finding) -> String {
    match &finding.pods[..] {
        [] => finding.problem.clone(),
        [pod] => format!("pod {pod}: {}", finding.problem),
        pods => format!("pods {}: {}", pods.join(", "), finding.problem),
    }
}

fn render(verdict: &Verdict) -> String {
    let mut text = format!(
        "This node {} reboot offline now.\n",
        if verdict.ready { "could" } else { "could NOT" }
    );
    for (label, findings) in [
        ("obstacle", &verdict.obstacles),
        ("warning", &verdict.warnings),
    ] {
        for finding in findings {
            let _ = write!(
                text,
                "\n{label:>8}: {}\n{:>8}: {}\n",
                plain(&describe(finding)),
                "fix",
                plain(&finding.fix)
            );
        }
    }
    text
}
