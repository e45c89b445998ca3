//! `holdfast report`. It holds no stored object, since a pod's spec may have a password in it too.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use clap::CommandFactory;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::ask::{self, AskError};
use super::flags::Flags;
use super::keys::settable;
use super::lists::Listing;
use super::{BoxError, check, status};
use crate::config::{Setting, read_settings};
use crate::host::clock;
use crate::local_api::Kind;
use crate::telemetry::redaction::{HIDDEN, redact};
use crate::telemetry::text::{plain, timestamp};

const LOG_LINES: &str = "--lines=10000";
const SECRET_KEY: &str = "join-token";

#[derive(clap::Args)]
pub struct Report {
    /// Where to write it [default: holdfast-report-TIME.tar.gz]
    file: Option<PathBuf>,
}

impl Report {
    /// A part that cannot be had says why, since a report is most wanted when little works.
    pub fn run(self, flags: &Flags) -> Result<String, BoxError> {
        let (root, listing) = (&flags.root_dir, Listing::wide());
        let status = match ask::status(root) {
            Err(denied @ AskError::Denied(_)) => Err(denied)?,
            status => status.map_err(|cause| cause.to_string()),
        };
        let list = |kind| listing.ask(root, kind).map_err(|cause| cause.to_string());
        let parts = [
            (
                "status.txt",
                status.as_ref().map(status::render).map_err(Clone::clone),
            ),
            (
                "status.json",
                status
                    .as_ref()
                    .map(|it| format!("{:#}\n", serde_json::json!(it)))
                    .map_err(Clone::clone),
            ),
            ("check.txt", status.map(|it| check::render(&it.check))),
            ("pods.txt", list(Kind::Pod).map(|pods| listing.pods(&pods))),
            (
                "events.txt",
                list(Kind::Event).map(|events| listing.events(events)),
            ),
            ("settings.txt", Ok(settings(flags))),
            ("log.txt", log()),
        ];
        let name = format!(
            "holdfast-report-{}.tar.gz",
            timestamp(SystemTime::now()).replace(':', "")
        );
        let path = self.file.unwrap_or(name.into());
        let parts =
            parts.map(|(name, text)| (name, redact(&text.unwrap_or_else(|cause| cause + "\n"))));
        write(&path, &parts).map_err(|cause| {
            format!(
                "cannot write {}: {cause}; name another file",
                path.display()
            )
        })?;
        Ok(format!("Wrote {}.", path.display()))
    }
}

/// What the files set, and the running agent's arguments. An unknown key may itself be a token.
fn settings(flags: &Flags) -> String {
    let (command, mut lines) = (Flags::command(), Vec::new());
    for Setting {
        file,
        line,
        key,
        value,
    } in read_settings(&flags.config, false)
    {
        let is_known = settable(&command).any(|flag| flag.get_long() == Some(&key));
        let said = match value {
            Ok(_) if key == SECRET_KEY => format!("{key} = {HIDDEN}"),
            Ok(value) if is_known => format!("{key} = {value}"),
            _ => HIDDEN.into(),
        };
        lines.push(format!("{}:{line}: {said}", file.display()));
    }
    lines.extend(
        flags
            .configuration
            .mistakes()
            .iter()
            .map(|it| format!("mistake: {it}")),
    );
    let arguments = ask::host(&flags.root_dir)
        .map(|host| host.arguments)
        .unwrap_or_default();
    let is_secret = |at: usize| {
        (arguments[at.saturating_sub(1)..=at].iter())
            .any(|it| it.replace('_', "-").contains(SECRET_KEY))
    };
    let shown =
        (arguments.iter().enumerate()).map(|(at, it)| if is_secret(at) { HIDDEN } else { it });
    lines.push(format!(
        "the agent runs as: {}",
        Vec::from_iter(shown).join(" ")
    ));
    lines.iter().map(|line| plain(line) + "\n").collect()
}

fn log() -> Result<String, String> {
    let arguments = [
        "--unit=holdfast*",
        "--no-pager",
        "--output=short-iso",
        LOG_LINES,
    ];
    let output = Command::new("journalctl").args(arguments).output();
    let output = output.map_err(|cause| format!("cannot run journalctl: {cause}"))?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

/// Only its owner can read it, and it replaces no file.
fn write(path: &Path, parts: &[(&str, String)]) -> io::Result<()> {
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in parts {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(clock::now().unwrap_or_default());
        archive.append_data(
            &mut header,
            format!("holdfast-report/{name}"),
            text.as_bytes(),
        )?;
    }
    archive.into_inner()?.finish()?.sync_all()
}
