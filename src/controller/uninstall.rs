//! `holdfast-controller uninstall`, which the chart runs before it is removed: stops the replicas, and
//! takes back all that they have written on Nodes and pods.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::info;

use super::api::{self, Patch};
use super::cache::{Cache, Requests};
use super::leader::{Election, Lost};
use super::standing::{Standing, standing};
use super::{Context, NAME, protect, rollout, site};

/// On the controller's Deployment. After a refusal Helm allows no upgrade, so this cannot be a value.
const FORCE: &str = "holdfast/force-uninstall";
/// Helm waits five minutes by default.
const PATIENCE: Duration = Duration::from_secs(240);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const NAMED: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "not uninstalling: {0}. To go ahead all the same: kubectl -n {1} annotate deployment {NAME} {FORCE}=true"
    )]
    Refused(String, String),
    #[error(
        "not uninstalled, and the controller runs again: {0} could not be restored; see the Nodes' events, and try again"
    )]
    Unfinished(String),
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error(transparent)]
    Deposed(#[from] Lost),
}

pub async fn run(context: Context, namespace: &str, node_lifecycle: bool) -> Result<(), Error> {
    let (api, path) = (
        context.api.clone(),
        format!("/apis/apps/v1/namespaces/{namespace}/deployments/{NAME}"),
    );
    let deployment: Value = api.get(&path).await?;
    if deployment["metadata"]["annotations"][FORCE] != "true"
        && let Some(harm) = harm(&context, node_lifecycle).await
    {
        return Err(Error::Refused(harm, namespace.into()));
    }
    let scale = async |replicas: &Value| {
        let patch = json!({"spec": {"replicas": replicas}});
        api.patch::<IgnoredAny>(&format!("{path}/scale"), Patch::Merge, &patch)
            .await
    };
    scale(&0.into()).await?;
    let cache = Arc::new(Cache::new(Requests::Withdrawn));
    let outcome = restore(&Context { cache, ..context }, namespace).await;
    if outcome.is_err() {
        scale(&deployment["spec"]["replicas"]).await?;
    }
    outcome
}

async fn harm(context: &Context, node_lifecycle: bool) -> Option<String> {
    if node_lifecycle {
        return Some("nodeLifecycle is on, and no other controller would notice a dead node. Switch kube-controller-manager's on again, \
            `helm rollback` to the present revision, and upgrade with nodeLifecycle=false".into());
    }
    tokio::select! {
        never = context.cache.run(&context.api) => match never {},
        () = context.cache.filled() => {}
    }
    let mut held = context.cache.nodes();
    held.retain(|node| {
        matches!(
            standing(node, context.require_grant, Timestamp::now()),
            Standing::Held { .. }
        )
    });
    let names = some_of(held.iter().map(|node| node.name.clone()).collect())?;
    Some(format!(
        "these nodes are offline and held, and would lose their pods: {names}. Wait until they are back"
    ))
}

/// As the leader, so that no replica which is slow to stop undoes it.
async fn restore(context: &Context, namespace: &str) -> Result<(), Error> {
    let mut election = Election::new(context.api.clone(), namespace);
    let work = async {
        let elected = election.win().await;
        let protecting = async {
            context.cache.filled().await;
            tokio::select! {
                never = protect::run(context) => never,
                never = site::run(context, None) => never,
            }
        };
        tokio::select! {
            lost = election.keep(elected) => Err(lost.into()),
            never = context.cache.run(&context.api) => match never {},
            never = protecting => match never {},
            done = until_restored(context) => done,
        }
    };
    let outcome = timeout(PATIENCE, work).await;
    election.resign().await;
    outcome.unwrap_or_else(|_| {
        Err(Error::Unfinished(
            some_of(left(&context.cache)).unwrap_or("the Nodes".into()),
        ))
    })
}

async fn until_restored(context: &Context) -> Result<(), Error> {
    context.cache.filled().await;
    for pull in context
        .cache
        .pods_where(|pod| pod.member.as_ref().is_some_and(|it| it.is_pull))
    {
        rollout::delete(&context.api, &pull).await?;
    }
    while !left(&context.cache).is_empty() {
        sleep(POLL_INTERVAL).await;
    }
    site::remove_rosters(&context.api).await?;
    info!("every pod has its own tolerations again, and no Node has a mark of the controller's");
    Ok(())
}

fn left(cache: &Cache) -> Vec<String> {
    let (pods, nodes) = (cache.pods_where(protect::has_changed_pod), cache.nodes());
    let nodes = nodes
        .iter()
        .filter(|node| protect::has_marked_node(node) || site::has_marked_node(node));
    let pods = pods
        .iter()
        .map(|pod| format!("pod {}/{}", pod.namespace, pod.name));
    pods.chain(nodes.map(|node| format!("node {}", node.name)))
        .collect()
}

fn some_of(mut names: Vec<String>) -> Option<String> {
    if let more @ 1.. = names.len().saturating_sub(NAMED) {
        names.truncate(NAMED);
        names.push(format!("and {more} more"));
    }
    (!names.is_empty()).then(|| names.join(", "))
}
