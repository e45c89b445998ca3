//! `holdfast cache`.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde_json::Value;

use super::ask::{AskError, ask, block_on};
use super::commands::Output;
use super::text::{size, table};
use crate::cache::{Entry, Query, inspect};
use crate::server::control::Command;
use crate::store::{Store, Tier};
use crate::telemetry::text::plain_json;

const LIST_START: &str = r#"{"kind":"List","apiVersion":"v1","items":["#;
const HEADINGS: &str = "IDENTITY KIND RESOURCE NAMESPACE FORM OBJECTS SIZE VERSION SELECTS";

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
        if !json {
            return writeln!(out, "{}", plain_json(&format!("{object:#}")));
        }
        let before = if count == 1 { LIST_START } else { ",\n" };
        write!(out, "{before}{}", plain_json(&object.to_string()))
    })?;
    if count == 0 {
        let name = query.name.as_ref().map(|name| format!(" named {name:?}"));
        let name = name.unwrap_or_default();
        return Err(AskError::Failed(format!(
            "no {resource:?}{name} is stored; `holdfast cache` lists what is"
        )));
    }
    out.write_all(if json { b"]}\n" } else { b"" })
        .map_err(AskError::Output)
}

/// Asks the agent, or if it is stopped, reads its files without changing them.
pub fn read(
    root: &Path,
    query: &Query,
    each: &mut dyn FnMut(Value) -> io::Result<()>,
) -> Result<(), AskError> {
    match ask(root, &Command::Cache(query.clone()), each) {
        Err(AskError::NotRunning(_)) => {}
        answered => return answered,
    }
    let place = root.display();
    let store = Store::open_read_only(root, &Tier::ALL).map_err(|cause| match cause.kind() {
        ErrorKind::PermissionDenied => AskError::Denied(root.into()),
        ErrorKind::NotFound => {
            AskError::Failed(format!("{place} holds no store; check --root-dir"))
        }
        _ => AskError::Failed(format!("cannot read the store in {place}: {cause}")),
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
    block_on(async { tokio::try_join!(producing, printing) })?.map(drop)
}

fn render(entries: &[Entry]) -> String {
    let mut rows = vec![HEADINGS.split(' ').map(String::from).collect()];
    for entry in entries {
        let selects = [&entry.name, &entry.field_selector, &entry.label_selector];
        let selects = selects.into_iter().filter(|part| !part.is_empty());
        let objects = match (entry.refused, entry.objects) {
            (Some(code), _) => format!("({code})"),
            (None, Some(count)) => count.to_string(),
            (None, None) => "unreadable".into(),
        };
        let cells = [
            &entry.identity,
            &entry.kind,
            &entry.resource,
            &entry.namespace,
            &entry.media_type,
            &objects,
            &size(entry.bytes),
            &entry.resource_version,
            &selects.cloned().collect::<Vec<_>>().join(" "),
        ];
        let shown = |cell: &String| if cell.is_empty() { "-" } else { cell }.to_owned();
        rows.push(cells.into_iter().map(shown).collect());
    }
    table(&rows)
}
