//! Containers' logs, from the runtime's files.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{LocalApi, lists};
use crate::api::body::{self, Body, BodyError, Reply};
use crate::api::object::items;
use crate::api::path::{Resource, Target};
use crate::api::pod::{default_container, seconds_of, status_of};
use crate::api::status;
use crate::host::container_log::{self, ContainerLog, Options};
use crate::host::{blocking, clock};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After so many polls with nothing new, it is checked whether the container still runs.
const POLLS: u8 = 5;

/// Kubernetes' `PodLogOptions`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LogQuery {
    pub namespace: String,
    pub pod: String,
    pub container: Option<String>,
    pub follow: bool,
    pub previous: bool,
    pub timestamps: bool,
    pub tail: Option<u64>,
    /// In seconds since 1970.
    pub since: Option<u64>,
}

pub struct Log {
    api: Arc<LocalApi>,
    pod: Target,
    container: String,
    /// `None` once it has ended.
    file: Option<ContainerLog>,
    follows: bool,
}

impl Log {
    /// An error says what to do about it.
    pub async fn open(api: &Arc<LocalApi>, query: LogQuery) -> Result<Self, Reply> {
        let target = Target::new(Resource::core("pods"), &query.namespace, &query.pod);
        let pod = parse(&lists::find(api.pods().await, &target)?);
        let name = query
            .container
            .as_deref()
            .or(default_container(&pod))
            .unwrap_or_default();
        let lists = ["/initContainers", "/containers", "/ephemeralContainers"];
        let names = Vec::from_iter(
            lists
                .iter()
                .flat_map(|list| items(&pod["spec"], list))
                .filter_map(|it| it["name"].as_str()),
        );
        if !names.contains(&name) {
            return Err(status::bad_request(&format!(
                "pod {} has no container {name:?}; choose one of: {}",
                query.pod,
                names.join(", ")
            )));
        }
        // A container that waits for its next start has its last run as its previous one too.
        let skipped =
            usize::from(query.previous && status_of(&pod, name)["state"]["waiting"].is_null());
        let options = Options {
            tail: query.tail,
            since: query.since,
            timestamps: query.timestamps,
        };
        let directory = directory(api, &pod, name);
        let opened = blocking(move || {
            let path = container_log::runs(&directory).into_iter().nth(skipped);
            path.map(|path| ContainerLog::open(path, options))
                .ok_or(directory)
        });
        let file = match opened.await {
            Ok(opened) => opened.map_err(|cause| {
                format!("cannot read the log of container {name}: {cause}; check the disk")
            }),
            Err(_) if query.previous => Err(format!(
                "container {name} has no log of a previous run; leave out --previous"
            )),
            Err(_) if status_of(&pod, name)["containerID"].is_null() => Err(format!(
                "container {name} has not started; `holdfast pods` says why"
            )),
            Err(directory) => Err(format!(
                "{} has no log; check the agent's --pod-logs-dir",
                directory.display()
            )),
        };
        Ok(Self {
            file: Some(file.map_err(|message| status::bad_request(&message))?),
            follows: query.follow && !query.previous,
            container: name.into(),
            api: api.clone(),
            pod: target,
        })
    }

    /// Some lines; `None` at the end. While it follows, it gives an empty text each second.
    pub async fn next(&mut self) -> std::io::Result<Option<String>> {
        for _ in 0..POLLS {
            let Some(mut file) = self.file.take() else {
                return Ok(None);
            };
            let (read, mut file) = blocking(move || (file.read(), file)).await;
            match read? {
                None if !self.follows => return Ok(Some(file.finish())),
                None => self.file = Some(file),
                lines => {
                    self.file = Some(file);
                    return Ok(lines);
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.follows = self.is_running().await == Some(true);
        Ok(Some(String::new()))
    }

    /// Whether the run that this log is of goes on.
    async fn is_running(&mut self) -> Option<bool> {
        let path = self.file.as_ref()?.path().to_owned();
        let pod = parse(&lists::find(self.api.pods().await, &self.pod).ok()?);
        let status = status_of(&pod, &self.container);
        // The status may lag behind the file, and then is of an earlier run.
        let is_of_this_run = path.ends_with(format!("{}.log", status["restartCount"]))
            && status["containerID"].is_string();
        let has_ended = is_of_this_run && status["state"]["running"].is_null();
        let is_newest =
            blocking(move || Some(container_log::runs(path.parent()?).first()? == &path));
        Some(!has_ended && is_newest.await?)
    }

    async fn next_piece(mut self) -> Result<Option<(Bytes, Self)>, BodyError> {
        loop {
            match self.next().await? {
                Some(text) if text.is_empty() => {}
                text => return Ok(text.map(|text| (text.into(), self))),
            }
        }
    }
}

pub async fn answer(
    api: &Arc<LocalApi>,
    pod: &Target,
    head: &Parts,
) -> Result<Response<Body>, Reply> {
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let query: HashMap<String, String> = form_urlencoded::parse(query).into_owned().collect();
    let (is_set, number) = (
        |name| query.get(name).is_some_and(|it| it == "true"),
        |name| query.get(name)?.parse::<u64>().ok(),
    );
    let recently =
        number("sinceSeconds").map(|seconds| clock::now().unwrap_or(0).saturating_sub(seconds));
    let query = LogQuery {
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        container: query
            .get("container")
            .filter(|name| !name.is_empty())
            .cloned(),
        follow: is_set("follow"),
        previous: is_set("previous"),
        timestamps: is_set("timestamps"),
        tail: number("tailLines"),
        since: recently.or(query.get("sinceTime").and_then(|time| seconds_of(time))),
    };
    let mut response = Response::new(body::unfold(Log::open(api, query).await?, Log::next_piece));
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    Ok(response)
}

fn directory(api: &LocalApi, pod: &Value, container: &str) -> PathBuf {
    let text = |field: &str| pod["metadata"][field].as_str().unwrap_or_default();
    let name = [
        text("namespace"),
        text("name"),
        crate::api::pod::runtime_uid(pod),
    ]
    .join("_");
    // A mirror pod's annotation may hold anything.
    api.pod_logs.join(name.replace('/', "_")).join(container)
}

fn parse(json: &[u8]) -> Value {
    serde_json::from_slice(json).unwrap_or_default()
}
