//! `holdfast config check`.

use std::path::PathBuf;

use serde::Serialize;

use super::BoxError;
use super::commands::Output;
use super::configured::CommandLine;
use super::flags::Flags;
use super::rules::Purpose;
use crate::config::{Mistake, read_settings};
use crate::enroll::certified_node;
use crate::store::Store;
use crate::telemetry::text::plain;

#[derive(clap::Subcommand)]
pub enum Config {
    /// Name every mistake in the config files, and exit with 2 if there is one
    Check {
        /// Files for any node, each read after the one before [default: this node's own]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Serialize)]
struct Report {
    mistakes: Vec<Mistake>,
}

impl Config {
    /// Returns whether the files are good.
    pub fn run(self, flags: Flags) -> Result<bool, BoxError> {
        let Self::Check { files, output } = self;
        let mistakes = match files.is_empty() {
            true => of_this_node(flags),
            false => {
                let files = files.iter().flat_map(|file| read_settings(file, true));
                let line = CommandLine::parse(vec!["holdfast".into()])?;
                let settings: Vec<_> = files.collect();
                let (_, validation) = line.validate(&settings, None, Purpose::CheckFiles);
                validation.mistakes
            }
        };
        let report = Report { mistakes };
        output.print(&report, |report| match &report.mistakes[..] {
            [] => "No mistakes.\n".into(),
            all => (all.iter().map(|each| plain(&each.to_string()) + "\n")).collect(),
        })?;
        Ok(report.mistakes.is_empty())
    }
}

fn of_this_node(flags: Flags) -> Vec<Mistake> {
    let configuration = flags.configuration.clone();
    let stored = Store::node_of(&flags.root_dir);
    let settings = flags.into_settings().ok();
    if let Some(node) = settings.and_then(|it| certified_node(&it.enroll, stored.as_deref())) {
        // Its error is also in `mistakes()`.
        let _ = configuration.certify(&node);
    }
    configuration.mistakes()
}
