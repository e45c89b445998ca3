//! Takes over from yurthub: its disk cache stands in for the store until the server is reached.
//! docs/reference/yurthub.md says what is taken, and when.

mod copy;
mod disk;
mod kinds;
mod marker;
mod pods;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::tokens::is_issued;
use crate::auth::Auth;
use crate::autonomy::{Finding, Findings};
use crate::cache::{Cache, seeding};
use crate::host::blocking;
use crate::node::Node;
use crate::store::{Store, Tier};
use crate::upstream::{Credential, Upstream};
use copy::Copier;
use disk::{DiskCache, Flaw};
use marker::{Decision, Fingerprint, Gaps, Marker};
use pods::Pods;

/// How long requests wait for an import that has stopped moving, and for any once the link is up.
const STALL: Duration = Duration::from_secs(5);
const ONLINE_WAIT: Duration = Duration::from_secs(1);
/// How long an import may go on after the server has listed the pods.
const OVERTIME: Duration = Duration::from_secs(10);

pub struct Settings {
    /// yurthub's `--disk-cache-path`.
    pub disk: PathBuf,
    pub kubelet_root: PathBuf,
}

impl Settings {
    pub fn has_cache(&self) -> bool {
        self.disk.join(disk::KUBELET).is_dir()
    }
}

pub struct Import {
    pub node: String,
    pub store: Store,
    pub upstream: Arc<Upstream>,
    pub auth: Arc<Auth>,
    pub cache: Arc<Cache>,
    pub model: Arc<Node>,
}

/// What the import could not cover, if the node of an agent that is stopped relies on one.
pub fn findings_in(root: &Path) -> Findings {
    let marker = Marker::read(root).filter(|marker| !marker.superseded);
    marker.map_or_else(Findings::default, |marker| findings(marker.gaps))
}

fn findings(mut gaps: Gaps) -> Findings {
    let unconfirmed = "the API server has not been reached since the agent took over from yurthub; \
        of what pods read, only Services, EndpointSlices and the needs of kube-proxy, CoreDNS and flannel were imported";
    let fix = "bring the link up; the agent then replaces all that it imported";
    let finding = |problem: String| Finding::new("import", problem, fix);
    gaps.warnings.insert(0, unconfirmed.into());
    Findings {
        obstacles: gaps.obstacles.into_iter().map(finding).collect(),
        warnings: gaps.warnings.into_iter().map(finding).collect(),
    }
}

struct Run {
    import: Import,
    progress: watch::Sender<()>,
    findings: watch::Sender<Findings>,
    /// What the marker is to say, and what it does.
    markers: Mutex<(Option<Marker>, Option<Marker>)>,
}

impl Import {
    /// Without settings it only finishes what an earlier import left.
    pub fn start(self, settings: Option<Settings>) -> watch::Receiver<Findings> {
        if settings.is_some() {
            self.cache.startup.hold();
        }
        let (findings, receiver) = watch::channel(Findings::default());
        let run = Run {
            import: self,
            progress: watch::Sender::new(()),
            findings,
            markers: Mutex::default(),
        };
        tokio::spawn(run.run(settings));
        receiver
    }
}

impl Run {
    async fn run(self, settings: Option<Settings>) {
        let Import { cache, auth, .. } = &self.import;
        let overtaken = async {
            self.startup_timeout().await;
            cache.startup.release(Tier::Bulk);
            seeding::until_contact(cache).await;
            sleep(OVERTIME).await;
        };
        tokio::select! {
            () = Box::pin(self.import(settings)) => {}
            () = overtaken => {}
        }
        cache.startup.release(Tier::Bulk);

        seeding::until_contact(cache).await;
        self.findings.send_replace(Findings::default());
        let supersede = self.mark(|marker| {
            if let Some(marker) = marker {
                (marker.superseded, marker.gaps) = (true, Gaps::default());
            }
        });
        let replace = async {
            if auth.end_provisional().await {
                seeding::close_shared_watchers(cache);
                tracing::info!(
                    "the API server is back, and replaces what was imported from yurthub"
                );
            }
            seeding::replace_seeded(cache).await;
        };
        Box::pin(async { tokio::join!(supersede, replace) }).await;
    }

    /// Returns when requests should wait no longer.
    async fn startup_timeout(&self) {
        let (mut progress, mut link) = (self.progress.subscribe(), self.import.upstream.changes());
        let online = async {
            let _ = link.wait_for(|link| link.serves(&Credential::Node)).await;
            sleep(ONLINE_WAIT).await;
        };
        let stalled = async {
            while timeout(STALL, progress.changed()).await.is_ok() {}
            self.report_obstacle("yurthub's cache, or the store, does not answer".into());
        };
        tokio::select! {
            () = online => {}
            () = stalled => {}
        }
    }

    async fn import(&self, settings: Option<Settings>) {
        let Import { cache, auth, .. } = &self.import;
        let (node, model) = (&self.import.node, &self.import.model);
        let root = self.import.store.root_dir().to_owned();
        let met = blocking(move || Marker::read(&root)).await;
        // Until the cache has been read, it is one that could not be.
        let unread = met.clone().or(settings.as_ref().map(|_| Marker::default()));
        *self.markers.lock() = (unread, met.clone());
        let Some(settings) = settings else { return };
        let (path, name) = (settings.disk.clone(), node.clone());
        let (disk, pods, fingerprint) = match blocking(move || survey(&settings, &name)).await {
            Ok(found) => found,
            Err(flaw) => return self.give_up(&path, flaw, met).await,
        };
        self.progress.send_replace(());

        let decision = marker::decide(met.as_ref(), fingerprint, seeding::own_version(cache).await);
        if decision == Decision::Ignore || seeding::is_in_contact(cache) {
            self.findings.send_replace(Findings::default());
            let mut seen = Marker::met(fingerprint);
            seen.superseded = true;
            return self.mark(|marker| *marker = Some(seen)).await;
        }
        // The marker must not vouch for this cache while flash still holds the old store.
        let mut may_mark = true;
        if decision == Decision::Replace {
            may_mark = seeding::start_afresh(cache).await;
            model.statuses.clear();
            model.bypass.forget_redirect().await;
            self.markers.lock().0 = Some(Marker::met(fingerprint));
            self.progress.send_replace(());
        }
        if may_mark {
            self.mark(|_| {}).await;
        }
        // First, since a power cut takes the volumes with it.
        let provisional = pods.found.iter().map(|pod| &pod.provisional);
        let tokens = auth.add_provisional(provisional, is_issued).await;
        self.progress.send_replace(());

        let mut copier = Copier {
            node,
            disk: &disk,
            pods: &pods,
            seeding: seeding::begin(cache, Tier::Boot).await,
            progress: &self.progress,
            gaps: Gaps::default(),
        };
        copier.boot().await;
        cache.startup.release(Tier::Boot);
        copier.seeding = seeding::begin(cache, Tier::Bulk).await;
        copier.bulk().await;
        self.findings.send_replace(findings(copier.gaps.clone()));
        cache.startup.release(Tier::Bulk);

        for gap in copier.gaps.obstacles.iter().chain(&copier.gaps.warnings) {
            tracing::warn!("{}", gap.escape_debug());
        }
        tracing::info!(
            "read yurthub's cache in {}, with {} pods, and {tokens} tokens from their volumes",
            path.display(),
            pods.found.len()
        );
        let note = |marker: &mut Option<Marker>| marker.get_or_insert_default().gaps = copier.gaps;
        if may_mark {
            self.mark(note).await;
        }
    }

    async fn give_up(&self, path: &Path, flaw: Flaw, met: Option<Marker>) {
        if !matches!(flaw, Flaw::Unreadable(..)) {
            self.markers.lock().0 = met;
        }
        if flaw != Flaw::Absent && seeding::own_version(&self.import.cache).await.is_none() {
            let gap = format!("nothing in {} was imported: {flaw}", path.display());
            tracing::warn!("{}", gap.escape_debug());
            self.report_obstacle(gap);
        }
    }

    fn report_obstacle(&self, obstacle: String) {
        self.findings.send_replace(findings(Gaps {
            obstacles: vec![obstacle],
            ..Gaps::default()
        }));
    }

    /// Changes the marker, and writes it if that is news.
    async fn mark(&self, change: impl FnOnce(&mut Option<Marker>)) {
        let news = {
            let (wanted, written) = &mut *self.markers.lock();
            change(wanted);
            // This run has only guessed at what such a marker says.
            let unread = written.as_ref().is_some_and(|marker| marker.unreadable);
            wanted.clone().filter(|_| wanted != written && !unread)
        };
        let Some(marker) = news else { return };
        let root = self.import.store.root_dir().to_owned();
        match blocking(move || marker.write(&root).map(|()| marker)).await {
            Ok(marker) => self.markers.lock().1 = Some(marker),
            Err(cause) => tracing::warn!("cannot record the import: {cause}"),
        }
    }
}

/// Reads what tells whose cache it is, and how new.
fn survey(settings: &Settings, node: &str) -> Result<(DiskCache, Pods, Fingerprint), Flaw> {
    let disk = DiskCache::open(&settings.disk)?;
    let pods = pods::read(&disk, node, &settings.kubelet_root);
    let version = |kind, key: &str| Some(disk.object(disk::KUBELET, kind, key).ok()?.version);
    let lease = version(kinds::LEASES, &format!("kube-node-lease/{node}"));
    let of_node = lease.max(version(kinds::NODES, node));
    let newest = of_node.unwrap_or(0).max(pods.newest);
    match (newest, &pods.flaw) {
        (0, Some(flaw @ Flaw::Unreadable(..))) => Err(flaw.clone()),
        (0, _) if disk.components().is_empty() => Err(Flaw::Absent),
        (0, _) => Err(Flaw::Foreign),
        _ => Ok((disk, pods, Fingerprint { lease, newest })),
    }
}
