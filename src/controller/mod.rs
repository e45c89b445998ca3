//! The cloud side: wiring and shutdown.

mod api;
mod cache;
mod dns;
mod events;
mod flags;
mod fleet;
mod health;
mod history;
mod leader;
mod lifecycle;
mod listener;
mod node;
mod pod;
mod policies;
mod protect;
mod reflector;
mod rollout;
mod site;
mod standing;
mod uninstall;
mod verdict;
mod webhook;

use std::future::pending;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use crate::telemetry;
use api::Api;
use cache::{Cache, Requests};
use events::Events;
use flags::{Command, Flags};
use fleet::Fleet;
use leader::Election;
use webhook::Webhook;

/// Of the program, and of its Lease, Service and webhook configuration.
const NAME: &str = "holdfast-controller";

/// What every part of the controller works with.
#[derive(Clone)]
struct Context {
    api: Api,
    cache: Arc<Cache>,
    events: Events,
    /// Served as /metrics. It escapes nothing in label values.
    registry: Arc<Mutex<Registry>>,
    require_grant: bool,
}

impl Context {
    fn register_metric<M: Metric + Clone + Default>(&self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.registry.lock().register(name, help, metric.clone());
        metric
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot start: {0}")]
    Runtime(#[from] std::io::Error),
    #[error(transparent)]
    Connect(#[from] api::ConnectError),
    #[error(transparent)]
    Bind(#[from] listener::BindError),
    #[error(transparent)]
    Deposed(#[from] leader::Lost),
    #[error(transparent)]
    Uninstall(#[from] uninstall::Error),
    #[error("cannot take over the DNS DaemonSet: {0}")]
    TakeOver(api::Error),
}

/// Runs `holdfast-controller` with the process's arguments.
pub fn main() -> ExitCode {
    let flags = match Flags::try_parse() {
        Ok(flags) => flags,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(cause) => {
            telemetry::refuse_arguments(&cause);
            return ExitCode::from(2);
        }
    };
    // Unlimited: a line for each of a thousand silent nodes is no repeat.
    telemetry::start(flags.log_level, None);
    let outcome = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(flags));
            // A name lookup that hangs must not keep the process.
            runtime.shutdown_background();
            outcome
        });
    if let Err(cause) = &outcome {
        telemetry::print_fatal(&format!("{NAME}: {cause}"));
    }
    ExitCode::from(u8::from(outcome.is_err()))
}

async fn run(flags: Flags) -> Result<(), Error> {
    let api = Api::connect(flags.kubeconfig.as_deref()).await?;
    let namespace = flags.namespace();
    let context = Context {
        events: Events::start(api.clone()),
        api,
        cache: Arc::new(Cache::new(Requests::WithPolicies(flags.policies.clone()))),
        registry: Arc::default(),
        require_grant: flags.require_grant,
    };
    match &flags.command {
        None => serve(context, namespace, flags).await,
        Some(Command::Uninstall) => {
            Ok(uninstall::run(context, &namespace, flags.node_lifecycle).await?)
        }
        Some(Command::TakeOverDns {
            namespace,
            service,
            labels,
        }) => (dns::take_over(&context.api, namespace, service, labels).await)
            .map_err(Error::TakeOver),
    }
}

async fn serve(context: Context, namespace: String, flags: Flags) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let health = listener::bind(flags.health_addr, "--health-addr").await?;
    let webhook = if flags.node_lifecycle {
        None
    } else {
        let address = (flags.webhook_bind_address, flags.webhook_port).into();
        let listener = listener::bind(address, "--webhook-port").await?;
        let url = flags.webhook_url.clone();
        Some(Arc::new(Webhook::new(listener, namespace.clone(), url)))
    };
    let reviewing = async {
        match &webhook {
            Some(webhook) => webhook.serve(&context).await,
            None => pending().await,
        }
    };
    context.registry.lock().register_collector(Box::new(Fleet {
        cache: context.cache.clone(),
        require_grant: context.require_grant,
    }));
    let mut election = (flags.leader_elect).then(|| Election::new(context.api.clone(), &namespace));

    tokio::select! {
        never = context.cache.run(&context.api) => match never {},
        never = health::serve(&health, &context, webhook.as_ref()) => match never {},
        never = reviewing => match never {},
        lost = lead(&context, election.as_mut(), webhook.as_deref(), flags) => return Err(lost.into()),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping");
    if let Some(election) = election {
        election.resign().await;
    }
    Ok(())
}

/// Waits for its turn, then does the work that only one replica may do.
async fn lead(
    context: &Context,
    election: Option<&mut Election>,
    webhook: Option<&Webhook>,
    flags: Flags,
) -> leader::Lost {
    let leading: Gauge = context.register_metric(
        "holdfast_controller_leader",
        "Whether this replica is the one that acts",
    );
    context.cache.filled().await;
    let monitoring = async {
        if flags.node_lifecycle {
            lifecycle::run(context.clone(), flags.lifecycle).await;
        }
        pending().await
    };
    let work = async {
        info!("leading");
        leading.set(1);
        tokio::select! {
            never = protect::run(context) => never,
            never = webhook::registration::keep(&context.api, webhook) => never,
            never = rollout::run(context) => never,
            never = site::run(context, flags.evict_dead_after) => never,
            never = dns::keep(&context.api, flags.dns_namespace.as_deref()) => never,
            never = monitoring => never,
        }
    };
    let Some(election) = election else {
        match work.await {}
    };
    let elected = election.win().await;
    tokio::select! {
        // After a pause of the whole process, the term is checked before anything is written.
        biased;
        lost = election.keep(elected) => lost,
        never = work => match never {},
    }
}

/// Between half and all of it, so that replicas do not keep step.
fn jittered(pause: std::time::Duration) -> std::time::Duration {
    pause.mul_f32(0.5 + fastrand::f32() / 2.0)
}
