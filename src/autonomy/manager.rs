//! The manager's loop (audit, repair, publish), and its answers to the operator.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::http::request::Parts;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::audit::{Audit, Auditor, Cause};
use super::clients::Clients;
use super::condition::{Condition, FAILURE_THRESHOLD};
use super::heartbeat::Claim;
use super::inspection::{HostPaths, Inspector};
use super::node_object::NodeObject;
use super::outage_timer::OutageTimer;
use super::outages::Record;
use super::pod_findings::{self, Conduct};
use super::publish::Publisher;
use super::repair::Repairs;
use super::status::{AutonomyStatus, Status, StoreStatus};
use super::writers::Writers;
use super::{Context, Finding, Findings, Verdict, clock, site_findings};
use crate::auth::Auth;
use crate::cache::{Cache, persisted};
use crate::config::Configuration;
use crate::host::next_tick;
use crate::node::{Node, Pod};
use crate::render::Renderer;
use crate::render::filter::Filter;
use crate::site::Site;
use crate::store::{ScrubDepth, Store};
use crate::telemetry::text::timestamp;
use crate::upstream::Upstream;

/// Three failures take 20 s, and the first comes at most 10 s after the fault.
const AUDIT_INTERVAL: Duration = Duration::from_secs(10);
/// Before the last failure, since one usually means that something is still arriving.
const QUICK_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the writes if something else keeps undoing ours.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// How long after the agent's start kubelet is not missed.
const KUBELET_GRACE: Duration = Duration::from_secs(60);
/// How often the store's files are read through.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(600);
/// After that, the disk is left in peace for this many times as long as it took.
const REST_FACTOR: u32 = 20;
/// What a slower inspection of the store finds shows in the next status.
const INSPECTION_TIME: Duration = Duration::from_secs(1);

pub struct Manager {
    context: Arc<Context>,
    findings: watch::Receiver<Findings>,
    configuration: Arc<Configuration>,
    renderer: Arc<Renderer>,
    site: Arc<Site>,
    auditor: Auditor,
    inspector: Inspector,
    outage: Arc<OutageTimer>,
    /// The last settled answer to "could this node reboot offline?".
    verdict: watch::Sender<Option<bool>>,
    claim: Mutex<Claim>,
    pub clients: Clients,
    pub writers: Writers,
}

impl Manager {
    #[expect(clippy::too_many_arguments, reason = "it looks at every other part")]
    pub fn start(
        node: Arc<Node>,
        site: Arc<Site>,
        store: Store,
        upstream: Arc<Upstream>,
        cache: Arc<Cache>,
        renderer: Arc<Renderer>,
        auth: Arc<Auth>,
        findings: watch::Receiver<Findings>,
        configuration: Arc<Configuration>,
        paths: HostPaths,
    ) -> Arc<Self> {
        let context = Arc::new(Context {
            notes: super::notes(&store),
            node,
            store,
            upstream,
            cache,
            auth,
        });
        Arc::new(Self {
            outage: OutageTimer::start(context.clone()),
            writers: Writers::new(context.notes.clone()),
            auditor: Auditor::new(context.clone()),
            inspector: Inspector::new(context.clone(), paths),
            renderer,
            site,
            clients: Clients::new(context.clone()),
            context,
            findings,
            configuration,
            verdict: watch::Sender::new(None),
            claim: Mutex::default(),
        })
    }

    /// From now on audits, repairs, writes to the Node and takes part in its site.
    pub fn take_charge(self: &Arc<Self>) {
        *self.claim.lock() = Claim::AsStored;
        self.site.start();
        tokio::spawn(scrub(self.context.clone()));
        tokio::spawn(self.clone().run());
    }

    pub fn verdicts(&self) -> watch::Receiver<Option<bool>> {
        self.verdict.subscribe()
    }

    /// Returns the body of a patch of the Node's status, with the heartbeat if it has kubelet's.
    pub async fn add_heartbeat(&self, head: &mut Parts, body: Bytes) -> Bytes {
        let claim = self.claim.lock().clone();
        claim.add_to(&self.context, head, body).await
    }

    /// See [`OutageTimer::longest_silence`].
    pub fn longest_silence(&self) -> Option<Duration> {
        self.outage.longest_silence()
    }

    /// Over the life of the store.
    pub fn outage_count(&self) -> u64 {
        Record::read(&self.context).total()
    }

    /// How many things a reboot would need and not find. It may wait for the disk.
    pub async fn missing_objects(&self) -> u64 {
        let missing = self.audit(false).await.missing;
        let is_object = |cause: &Cause| !matches!(cause, Cause::Disk(_));
        missing.iter().filter(|it| is_object(&it.cause)).count() as u64
    }

    pub async fn status(&self) -> Status {
        let context = &*self.context;
        let (store, cache, upstream) = (&context.store, &context.cache, &context.upstream);
        // Whoever asks may be about to pull the plug.
        store.flush();
        let _ = timeout(INSPECTION_TIME, store.scrub(ScrubDepth::Thorough)).await;
        let audit = self.audit(true).await;
        let node = NodeObject::read(context).await;
        let is_stored = persisted::node_state(cache).0.is_some();
        let knows_request =
            node.is_some() || !is_stored || persisted::node(cache).await == Ok(None);
        let offline_for = self.outage.offline_for();
        let mut verdict = self.check(&audit, node.as_ref(), true).await;
        let shortfall = (node.as_ref()).and_then(|node| pod_findings::shortfall(&audit.pods, node));
        let noted = self.outage.last_server_time().map(Duration::from_secs);
        let passed = noted.and_then(|at| SystemTime::UNIX_EPOCH.checked_add(at));
        let passed = passed.max(upstream.certificate_validity().map(|valid| valid.start));
        let clock = clock::warning(SystemTime::now(), upstream.server_now(), passed);
        verdict.warnings.splice(..0, clock);
        let site = self.site.status();
        (verdict.warnings).extend(
            site.iter()
                .flat_map(|site| site_findings::of(site, context.is_online())),
        );
        let status = Status::new(&context.node.name, "edge", upstream, offline_for, verdict);
        Status {
            autonomy: knows_request.then(|| AutonomyStatus::new(node, shortfall, offline_for)),
            store: Some(StoreStatus {
                bytes: store.disk_bytes().await,
                quota_bytes: store.quota(),
                entries: persisted::entries(cache),
                age_seconds: offline_for.map(|time| time.as_secs()),
                over_budget: store.is_over_budget(),
                over_share: store.over_share(),
            }),
            site,
            not_covered: self.clients.uncovered(),
            outages: Record::read(context).into_last(context),
            ..status
        }
    }

    async fn audit(&self, thorough: bool) -> Audit {
        let audit = Box::pin(self.auditor.audit(thorough)).await;
        if audit.knows_pods {
            self.writers.note(&audit.pods);
        }
        audit
    }

    pub fn serves_kubelet(&self) -> bool {
        self.context.node.pods.view().is_watched() || self.clients.kubelet_called_lately()
    }

    async fn check(&self, audit: &Audit, node: Option<&NodeObject>, thorough: bool) -> Verdict {
        let (context, pods) = (&*self.context, &audit.pods);
        let (servers, mut found) = (context.upstream.servers(), Findings::default());
        for pod in pods {
            let conduct = Conduct {
                bypassing: context.node.bypass.containers(pod),
                wrote: self.writers.of(pod),
                pulls: !self.renderer.is_enabled(Filter::ImagePullPolicy),
                servers: &servers,
            };
            pod_findings::of_pod(pod, conduct, &mut found);
        }
        found.warnings.extend(self.lost_reads(pods));
        found
            .warnings
            .extend(self.renderer.unknown_pool().map(Finding::of_unknown_pool));
        let mut verdict = Verdict::of(audit, self.serves_kubelet());
        if let Some(node) = node.filter(|_| audit.knows_pods) {
            found.obstacles.extend(pod_findings::refused(pods, node));
            (found.obstacles).extend(pod_findings::half_rolled_out(&context.node.pods.all()));
            found.warnings.extend(pod_findings::unprotected(pods, node));
            verdict = verdict.with(self.inspector.findings(pods, node, thorough).await);
        }
        verdict = verdict.with(found);
        verdict.check_duration(node, context.upstream.certificate_expiry());
        verdict.with(self.findings.borrow().clone())
    }

    fn lost_reads(&self, pods: &[Arc<Pod>]) -> Option<Finding> {
        let losers = self.context.cache.inventory.losers();
        let has_lost = |pod: &&Arc<Pod>| losers.iter().any(|it| it.user() == Some(&pod.user));
        let problem = "answers that it had read were lost with a damaged file, and have not been fetched again";
        Finding::new(
            "store",
            problem,
            "bring the link up; the agent then fetches them",
        )
        .of_any(pods.iter().filter(has_lost))
    }

    async fn run(self: Arc<Self>) {
        let (context, cache, started) = (&*self.context, &self.context.cache, Instant::now());
        let mut failures = Failures::default();
        let mut repairs = Repairs::default();
        let mut publisher = Publisher::default();
        let (mut node, mut node_from, mut lapsed) = (None, None, None::<Instant>);
        loop {
            let audit = Box::pin(self.audit_and_repair(&mut repairs, &mut failures)).await;
            let seen @ (changed, confirmed) = persisted::node_state(cache);
            if node.is_none() || node_from != changed {
                (node, node_from) = (NodeObject::read(context).await, changed);
            }
            self.settle_verdict(&audit, node.as_ref(), &failures, started)
                .await;
            if let Some(node) = node.as_ref().filter(|_| confirmed) {
                let (current, requested) = (node.condition.as_ref(), node.requests_autonomy());
                let next = Condition::next(current, requested, failures.count, &audit.missing);
                let now = timestamp(SystemTime::now());
                // Before it is written, so that no heartbeat brings the old one back.
                let entry = next.as_ref().map(|next| node.entry(next, &now));
                *self.claim.lock() = entry.map_or(Claim::Nothing, Claim::Condition);
                lapsed = (node.has_lapsed()).then(|| lapsed.unwrap_or_else(Instant::now));
                // The controller is right for as long as kubelet goes round the agent.
                if lapsed.is_none_or(|at| self.clients.kubelet_called_since(at)) {
                    let (ready, mistakes) = (*self.verdict.borrow(), self.configuration.mistakes());
                    let next = next.as_ref();
                    Box::pin(publisher.publish(context, node, next, ready, &mistakes, &now)).await;
                }
            }
            drop(audit);
            let now = Instant::now();
            let due = match failures.count {
                0 => next_tick(AUDIT_INTERVAL),
                _ => now + (MIN_INTERVAL + failures.pause(now)).min(AUDIT_INTERVAL),
            };
            let _ = timeout_at(due, persisted::node_state_leaves(cache, seen)).await;
            sleep_until(now + MIN_INTERVAL).await;
        }
    }

    /// What is missing through a pod's own fault is left out.
    async fn audit_and_repair(&self, repairs: &mut Repairs, failures: &mut Failures) -> Audit {
        let mut audit = self.audit(false).await;
        let last_chance = failures.count + 1 >= FAILURE_THRESHOLD;
        (repairs.repair(&self.context, &mut audit.missing, last_chance)).await;
        let not_stored = audit.missing.clone();
        audit.missing.retain(|item| !item.is_the_pods_own());
        let was_bad = failures.are_enough();
        failures.note(!audit.missing.is_empty(), Instant::now());
        let blames_disk = (audit.missing.iter()).any(|item| matches!(item.cause, Cause::Disk(_)));
        let distrusts = blames_disk && failures.are_enough();
        self.auditor.distrust_disk(distrusts).await;
        match (was_bad, audit.missing.first()) {
            (false, Some(item)) if failures.are_enough() => tracing::warn!(
                event = "autonomy-lost",
                "this node could not reboot offline: {}; see `holdfast check`",
                item.describe().escape_debug()
            ),
            (true, None) => tracing::info!(
                event = "autonomy-restored",
                "everything that a reboot needs is stored again"
            ),
            _ => {}
        }
        // What a first failure finds is mostly gone a moment later, and not worth a write.
        if failures.count != 1 {
            self.auditor.remember(&not_stored, audit.knows_pods).await;
        }
        audit
    }

    /// Like the condition, the verdict waits out what passes by itself.
    async fn settle_verdict(
        &self,
        audit: &Audit,
        node: Option<&NodeObject>,
        failures: &Failures,
        started: Instant,
    ) {
        let verdict = Box::pin(self.check(audit, node, false)).await;
        let mut passing = usize::from(!self.serves_kubelet() && started.elapsed() < KUBELET_GRACE);
        if !failures.are_enough() {
            passing += audit.missing.len();
        }
        if verdict.ready || verdict.obstacles.len() > passing {
            let settle = |settled: &mut Option<bool>| settled.replace(verdict.ready) != *settled;
            self.verdict.send_if_modified(settle);
        }
    }
}

/// Failed audits in a row. Those that come sooner than the interval can only end the row.
#[derive(Default)]
struct Failures {
    count: u32,
    last: Option<Instant>,
}

impl Failures {
    fn note(&mut self, failed: bool, now: Instant) {
        if !failed {
            *self = Self::default();
        } else if self.last.is_none_or(|last| now >= last + AUDIT_INTERVAL) {
            *self = Self {
                count: (self.count + 1).min(FAILURE_THRESHOLD),
                last: Some(now),
            };
        }
    }

    fn are_enough(&self) -> bool {
        self.count >= FAILURE_THRESHOLD
    }

    fn pause(&self, now: Instant) -> Duration {
        match self.last {
            Some(_) if !self.are_enough() => QUICK_INTERVAL,
            Some(last) => (last + AUDIT_INTERVAL).saturating_duration_since(now),
            None => AUDIT_INTERVAL,
        }
    }
}

/// Has the store look for damage, also whenever the link returns, and mend it while that is up.
async fn scrub(context: Arc<Context>) {
    let store = &context.store;
    let mut link = context.upstream.changes();
    let (mut due, mut outages_seen) = (Instant::now() + THOROUGH_INTERVAL, None);
    loop {
        let _ = timeout_at(next_tick(AUDIT_INTERVAL), link.changed()).await;
        let (began, outages) = (Instant::now(), context.upstream.outages());
        // The link also changes when a connection is replaced, and a short outage may be over unseen.
        let has_returned = context.is_online() && outages_seen.replace(outages) != Some(outages);
        let thorough = due <= began || has_returned;
        if thorough {
            due = began + THOROUGH_INTERVAL;
            store.scrub(ScrubDepth::Thorough).await;
        } else {
            store.scrub(ScrubDepth::Quick).await;
        }
        if context.is_online() {
            store.discard_damaged();
        }
        if thorough {
            sleep((began.elapsed() * REST_FACTOR).min(THOROUGH_INTERVAL)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_audits_do_not_hasten_the_third_failure() {
        let (mut failures, start) = (Failures::default(), Instant::now());
        let third = (0..60).find(|&second| {
            failures.note(true, start + Duration::from_secs(second));
            failures.count == FAILURE_THRESHOLD
        });
        assert_eq!(third, Some(20));
        failures.note(false, start + Duration::from_secs(21));
        assert_eq!(failures.count, 0);
    }
}
