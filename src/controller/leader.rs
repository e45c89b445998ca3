//! Leader election on a Lease.
//!
//! The times in the Lease are never read: a rival is judged by how long, on our own monotonic
//! clock, the Lease has gone unchanged.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::NAME;
use super::api::{Api, Error};

const LEASE: Duration = Duration::from_secs(15);
/// Shorter than the lease, so that a leader stops before a rival may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const ATTEMPT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Lost {
    #[error("no longer the leader: another replica took the Lease")]
    Taken,
    #[error("no longer the leader: the Lease could not be renewed for {RENEW_DEADLINE:?}")]
    Expired,
}

pub struct Election {
    api: Api,
    leases: String,
    identity: String,
    /// The Lease's spec as last read, and since when it has been so.
    observed: Option<(Value, Instant)>,
}

impl Election {
    pub fn new(api: Api, namespace: &str) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self {
            api,
            leases: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            identity: format!("{}_{:016x}", host.display(), fastrand::u64(..)),
            observed: None,
        }
    }

    /// Waits to be the leader, and returns when the term began.
    pub async fn win(&mut self) -> Instant {
        info!("standing for election as {}", self.identity);
        loop {
            let began = Instant::now();
            match self.attempt().await {
                Ok(true) => return began,
                Err(cause) if cause.code() != Some(409) => warn!("cannot take the Lease: {cause}"),
                _ => {}
            }
            sleep(super::jittered(RETRY)).await;
        }
    }

    /// Renews the Lease until that fails.
    pub async fn keep(&mut self, mut renewed: Instant) -> Lost {
        loop {
            let deadline = renewed + RENEW_DEADLINE;
            let renewal = async {
                sleep(RETRY).await;
                (Instant::now(), self.attempt().await)
            };
            match timeout_at(deadline, renewal).await {
                Ok((began, Ok(true))) => renewed = began,
                Ok((_, Ok(false))) => return Lost::Taken,
                Ok((_, Err(cause))) => warn!("cannot renew the Lease: {cause}"),
                Err(_) => return Lost::Expired,
            }
        }
    }

    /// Gives the Lease up, if it is ours, so that a rival need not wait for it to run out.
    pub async fn resign(&self) {
        let release = async {
            loop {
                let mut lease: Value = self.api.get(&self.path()).await?;
                if holder(&lease) != self.identity {
                    return Ok(());
                }
                lease["spec"]["holderIdentity"] = json!("");
                match self.api.update::<Value>(&self.path(), &lease).await {
                    // A renewal that was abandoned on its way has landed.
                    Err(cause) if cause.code() == Some(409) => {}
                    outcome => return outcome.map(drop),
                }
            }
        };
        match timeout(ATTEMPT, release)
            .await
            .unwrap_or(Err(Error::Timeout))
        {
            Err(cause) if !cause.is_stale() => warn!("cannot release the Lease: {cause}"),
            _ => {}
        }
    }

    fn path(&self) -> String {
        format!("{}/{NAME}", self.leases)
    }

    async fn attempt(&mut self) -> Result<bool, Error> {
        (timeout(ATTEMPT, self.claim()).await).unwrap_or(Err(Error::Timeout))
    }

    /// Takes or renews the Lease, unless a live rival has it.
    async fn claim(&mut self) -> Result<bool, Error> {
        let mut lease: Value = match self.api.get(&self.path()).await {
            Err(cause) if cause.code() == Some(404) => {
                let mut lease = json!({"metadata": {"name": NAME}});
                self.sign(&mut lease);
                self.api.create::<Value>(&self.leases, &lease).await?;
                return Ok(true);
            }
            other => other?,
        };
        let spec = &lease["spec"];
        let since = match &self.observed {
            Some((before, since)) if before == spec => *since,
            _ => self.observed.insert((spec.clone(), Instant::now())).1,
        };
        let term = (spec["leaseDurationSeconds"].as_u64()).map_or(LEASE, Duration::from_secs);
        if !["", &self.identity].contains(&holder(&lease)) && since.elapsed() < term {
            return Ok(false);
        }
        self.sign(&mut lease);
        self.api.update::<Value>(&self.path(), &lease).await?;
        Ok(true)
    }

    fn sign(&self, lease: &mut Value) {
        let now = json!(MicroTime(Timestamp::now()));
        let taking = holder(lease) != self.identity;
        let spec = &mut lease["spec"];
        if taking {
            let transitions = spec["leaseTransitions"].as_u64().map_or(0, |n| n + 1);
            spec["leaseTransitions"] = json!(transitions);
            spec["holderIdentity"] = json!(self.identity);
            spec["acquireTime"] = now.clone();
        }
        spec["leaseDurationSeconds"] = json!(LEASE.as_secs());
        spec["renewTime"] = now;
    }
}

fn holder(lease: &Value) -> &str {
    lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
}
