//! `holdfast logs`.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use super::ask::{AskError, ask};
use super::pod_name::{PodName, metadata};
use super::text::remark;
use crate::api::pod::{containers, default_container};
use crate::host::clock;
use crate::local_api::LogQuery;
use crate::server::control::Command;

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    pod: PodName,
    /// Which of its containers [default: the first]
    #[arg(long, short)]
    container: Option<String>,
    /// Go on until the container exits
    #[arg(long, short)]
    follow: bool,
    /// The log of its run before the last restart
    #[arg(long, short)]
    previous: bool,
    /// Only so many of the last lines; -1 for all
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i64>,
    /// Only what is newer than this, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = since)]
    since: Option<Duration>,
    /// Begin each line with its time
    #[arg(long)]
    timestamps: bool,
}

impl Logs {
    pub fn run(self, root: &Path) -> Result<(), AskError> {
        let pod = self.pod.find(root)?;
        let names = Vec::from_iter(containers(&pod["spec"]).filter_map(|it| it["name"].as_str()));
        if let (None, Some(default), [_, _, ..]) =
            (&self.container, default_container(&pod), &names[..])
        {
            remark(&format!(
                "Defaulted container {default:?} out of: {}",
                names.join(", ")
            ));
        }
        let query = LogQuery {
            namespace: metadata(&pod, "namespace").into(),
            pod: metadata(&pod, "name").into(),
            container: self.container,
            follow: self.follow,
            previous: self.previous,
            timestamps: self.timestamps,
            tail: self.tail.and_then(|lines| lines.try_into().ok()),
            since: (self.since)
                .map(|time| clock::now().unwrap_or(0).saturating_sub(time.as_secs())),
        };
        let mut out = io::stdout().lock();
        ask(root, &Command::Log(query), &mut |lines| {
            out.write_all(lines.as_str().unwrap_or_default().as_bytes())?;
            out.flush()
        })
    }
}

fn since(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text.trim()).or(Err("write it like 90s, 5m or 2h"))
}
