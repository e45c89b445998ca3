//! `holdfast pods` and `holdfast events`.

use std::path::Path;

use serde_json::{Value, json};

use super::ask::{self, AskError};
use super::pod_name::{key, metadata};
use super::text::{print, remark, table};
use crate::api::table::{Columns, EVENTS, PODS};
use crate::host::clock;
use crate::local_api::{CLOUD_IS_CAUSE, Kind, WHY};
use crate::server::control::Command;
use crate::telemetry::text::{plain, plain_json};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Wide,
    Json,
    Name,
}

#[derive(Default, clap::Args)]
pub struct Listing {
    /// Only those in this namespace
    #[arg(long, short)]
    namespace: Option<String>,
    /// Those of all namespaces, which is the default
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    /// How to print them
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(clap::Args)]
pub struct Pods {
    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
pub struct Events {
    #[command(flatten)]
    listing: Listing,
    /// Only those of one object, such as pod/web
    #[arg(long = "for", value_name = "KIND/NAME")]
    object: Option<String>,
}

impl Pods {
    pub fn run(&self, root: &Path) -> Result<(), AskError> {
        let pods = self.listing.ask(root, Kind::Pod)?;
        if !pods.is_empty() && !ask::host(root)?.serves_kubelet {
            remark(
                "Warning: kubelet is not calling the agent, so this may be out of date; see `systemctl status kubelet`",
            );
        }
        print(&self.listing.pods(&pods))
    }
}

impl Events {
    pub fn run(&self, root: &Path) -> Result<(), AskError> {
        let mut events = self.listing.ask(root, Kind::Event)?;
        if let Some(object) = &self.object {
            let (kind, name) = object.rsplit_once('/').unwrap_or(("", object));
            let is_of_kind = |own: &str| {
                own.to_lowercase()
                    .starts_with(kind.to_lowercase().trim_end_matches('s'))
            };
            events.retain(|event| {
                let (object, namespace) = (&event["involvedObject"], metadata(event, "namespace"));
                object["name"] == name
                    && (namespace == kind || object["kind"].as_str().is_some_and(is_of_kind))
            });
        }
        print(&self.listing.events(events))
    }
}

impl Listing {
    pub fn wide() -> Self {
        Self {
            output: Format::Wide,
            ..Self::default()
        }
    }

    pub fn ask(&self, root: &Path, kind: Kind) -> Result<Vec<Value>, AskError> {
        let mut objects = ask::all(root, &Command::List(kind))?;
        objects.retain(|it| {
            self.namespace
                .as_ref()
                .is_none_or(|only| metadata(it, "namespace") == only)
        });
        Ok(objects)
    }

    /// The table is followed by why any is not running.
    pub fn pods(&self, pods: &[Value]) -> String {
        let mut text = self.render("pod", &PODS, pods);
        for pod in pods
            .iter()
            .filter(|_| matches!(self.output, Format::Text | Format::Wide))
        {
            let annotation = |name: &str| pod["metadata"]["annotations"][name].as_str();
            let cloud = match annotation(CLOUD_IS_CAUSE) {
                Some("yes") => "The cloud's absence is the cause.",
                Some("likely") => "The cloud's absence is the likely cause.",
                _ => "Nothing points to the cloud's absence.",
            };
            if let Some(why) = annotation(WHY) {
                text += &format!("\n{}: {}.\n  {cloud}\n", plain(&key(pod)), plain(why));
            }
        }
        text
    }

    pub fn events(&self, mut events: Vec<Value>) -> String {
        events.sort_by_cached_key(|event| event["lastTimestamp"].as_str().map(String::from));
        self.render("event", &EVENTS, &events)
    }

    fn render(&self, kind: &str, columns: &Columns, objects: &[Value]) -> String {
        let count = match self.output {
            Format::Json => {
                return plain_json(&format!(
                    "{:#}\n",
                    json!({"kind": "List", "apiVersion": "v1", "items": objects})
                ));
            }
            Format::Name => {
                return String::from_iter(
                    objects
                        .iter()
                        .map(|it| format!("{kind}/{}\n", plain(metadata(it, "name")))),
                );
            }
            _ if objects.is_empty() => {
                let place = self
                    .namespace
                    .as_ref()
                    .map(|it| format!(" in the namespace {it}"));
                remark(&format!(
                    "This node has no such {kind}s{}.",
                    place.unwrap_or_default()
                ));
                return String::new();
            }
            Format::Text => columns.narrow,
            Format::Wide => columns.names.len(),
        };
        let now = clock::now().unwrap_or_default();
        let row = |namespace: &str, cells: Vec<String>| {
            let namespace = self.namespace.is_none().then(|| namespace.to_owned());
            Vec::from_iter(namespace.into_iter().chain(cells.into_iter().take(count)))
        };
        let mut rows = vec![row(
            "NAMESPACE",
            columns
                .names
                .iter()
                .map(|name| name.to_uppercase())
                .collect(),
        )];
        rows.extend(
            objects
                .iter()
                .map(|it| row(metadata(it, "namespace"), (columns.cells)(it, now))),
        );
        table(&rows)
    }
}
