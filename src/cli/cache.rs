//! `holdfast cache`.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde_json::Value;

use super::ask::{AskError, ask};
use super::commands::Output;
use super::text::{size, table};
use crate::cache::{Entry, Query, inspect};
use crate::server::control::Command;
use crate::store::{Store, Tier};
use crate::telemetry::text::plain_json;

pub fn run(root: &Path, output: Output, query: &Query) -> Result<(), AskError> {
    let Some(resource) = &query.resource else {
        let mut entries: Vec<Entry> = Vec::new();
        read(root, query, &mut |entry| {
            entries.push(serde_json::from_value(entry)?);
            Ok(())
        })?;
        return output.print(&entries, |entries| render(entries));
    };

    // Printed as they come, since there may be more than memory holds.
    let (mut out, mut count) = (io::stdout().lock(), 0);
    let json = output.is_json();
    read(root, query, &mut |object| {
        count += 1;
        let object = plain_json(&match json {
            true => object.to_string(),
            false => format!("{object:#}"),
        });
        match (json, count) {
            (true, 1) => write!(
                out,
                r#"{{"kind":"List","apiVersion":"v1","items":[{object}"#
            ),
            (true, _) => write!(out, ",\n{object}"),
            (false, _) => writeln!(out, "{object}"),
        }
    })?;
    if count == 0 {
        let name = query
            .name
            .as_ref()
            .map(|name| format!(" named {name:?}"))
            .unwrap_or_default();
        return Err(AskError::Failed(format!(
            "no {resource:?}{name} is stored; `holdfast cache` lists what is"
        )));
    }
    out.write_all(if json { b"]}\n" } else { b"" })
        .map_err(AskError::Output)
}

/// Asks the agent, or if it is stopped, reads its files without changing them.
fn read(
    root: &Path,
    query: &Query,
    each: &mut dyn FnMut(Value) -> io::Result<()>,
) -> Result<(), AskError> {
    match ask(root, &Command::Cache(query.clone()), each) {
        Err(AskError::NotRunning(_)) => {}
        answered => return answered,
    }
    let store = Store::open_read_only(root, &Tier::ALL).map_err(|cause| match cause.kind() {
        ErrorKind::PermissionDenied => AskError::Denied(root.into()),
        ErrorKind::NotFound => AskError::Failed(format!(
            "{} holds no store; check --root-dir",
            root.display()
        )),
        _ => AskError::Failed(format!(
            "cannot read the store in {}: {cause}",
            root.display()
        )),
    })?;
    let (results, mut produced) = tokio::sync::mpsc::channel(1);
    let producing = async move {
        inspect(&store, query, &results)
            .await
            .map_err(|cause| AskError::Failed(format!("cannot read the store: {cause}")))
    };
    let printing = async {
        while let Some(item) = produced.recv().await {
            each(item).map_err(AskError::Output)?;
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(AskError::Broken)?;
    runtime
        .block_on(async { tokio::try_join!(producing, printing) })
        .map(drop)
}

fn render(entries: &[Entry]) -> String {
    let heading = [
        "IDENTITY",
        "KIND",
        "RESOURCE",
        "NAMESPACE",
        "FORM",
        "OBJECTS",
        "SIZE",
        "VERSION",
        "SELECTS",
    ]
    .map(String::from);
    let row = |entry: &Entry| {
        let selects = [&entry.name, &entry.field_selector, &entry.label_selector]
            .into_iter()
            .filter(|part| !part.is_empty());
        let objects = entry
            .refused
            .map(|code| format!("({code})"))
            .or(entry.objects.map(|count| count.to_string()));
        [
            entry.identity.clone(),
            entry.kind.clone(),
            entry.resource.clone(),
            entry.namespace.clone(),
            entry.media_type.clone(),
            objects.unwrap_or_else(|| "unreadable".into()),
            size(entry.bytes),
            entry.resource_version.clone(),
            selects.cloned().collect::<Vec<_>>().join(" "),
        ]
        .map(|cell| if cell.is_empty() { "-".into() } else { cell })
    };
    table(
        &[heading]
            .into_iter()
            .chain(entries.iter().map(row))
            .collect::<Vec<_>>(),
    )
}
