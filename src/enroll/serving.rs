//! The cluster-signed certificate that pods which started under yurthub expect of the agent.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::client::NODES;
use super::csr::{Csr, CsrClient, CsrState, CsrTemplate, failed};
use super::manager::{CertificateManager, Concern, Warning};
use super::pki::{CertKind, Pki};
use super::renewal::{LONGEST_WAIT, Schedule};
use crate::api::JSON;
use crate::api::object::cluster_ips;
use crate::api::path::Resource;
use crate::cache::Cache;
use crate::certs::Certified;
use crate::host::blocking;
use crate::upstream::{Credential, Outgoing};

struct ServingRotator {
    certificates: Arc<CertificateManager>,
    listener: IpAddr,
    /// The cluster IPs of the Service `default/kubernetes`, once they have been read.
    cluster_ips: Option<Vec<IpAddr>>,
    schedule: Schedule,
    csr: Csr,
    /// Why the current certificate is not on the disk.
    unsaved: Option<Warning>,
}

impl CertificateManager {
    /// The stored certificate, and each that follows it. Unless the agent stands in for yurthub,
    /// there never is one.
    pub async fn serving_certificates(
        self: &Arc<Self>,
        listener: IpAddr,
        cache: Arc<Cache>,
    ) -> watch::Receiver<Option<Certified>> {
        let certificates = self.serving.subscribe();
        if self.settings.as_yurthub {
            let rotator = ServingRotator {
                certificates: self.clone(),
                listener,
                cluster_ips: None,
                schedule: Schedule::new(&self.node, Some(cache)),
                csr: Csr::new(),
                unsaved: None,
            };
            let path = Pki::of(&self.settings).current(CertKind::Serving);
            let read = || Certified::parse(&std::fs::read_to_string(path).ok()?).ok();
            let stored = blocking(read).await;
            self.serving.send_replace(stored);
            tokio::spawn(rotator.run());
        }
        certificates
    }
}

impl ServingRotator {
    async fn run(mut self) {
        let mut link = self.certificates.upstream.changes();
        loop {
            let _ = link.wait_for(|link| link.serves(&Credential::Node)).await;
            self.schedule.unwatch();
            let pause = Box::pin(self.renew()).await;
            tokio::select! {
                () = tokio::time::sleep(pause.min(LONGEST_WAIT)) => {}
                _ = link.changed() => {}
                () = self.schedule.changed() => {}
            }
        }
    }

    /// Returns how long to wait before the next step.
    async fn renew(&mut self) -> Duration {
        let certificates = self.certificates.clone();
        let state = match self.addresses().await {
            Ok(addresses) => {
                let current = certificates.serving.borrow().clone();
                let fits =
                    |current: &Certified| addresses.iter().all(|ip| current.names_address(ip));
                let wait = match current.filter(fits) {
                    Some(current) => self.schedule.due_in(&current, &certificates.upstream).await,
                    None => Duration::ZERO,
                };
                if !wait.is_zero() {
                    certificates.report(Concern::Serving, self.unsaved.clone());
                }
                let wait = wait.max(self.csr.cooldown());
                if !wait.is_zero() {
                    return wait;
                }
                self.apply(addresses).await
            }
            Err(cause) => failed(cause),
        };
        let pause = self.csr.pause_after(&state);
        let warning = match state {
            CsrState::Issued(certificate, pem) => {
                tracing::info!("the cluster has issued a serving certificate");
                certificates.serving.send_replace(Some(certificate));
                let certificates = certificates.clone();
                let store = move || Pki::of(&certificates.settings).store(CertKind::Serving, &pem);
                self.unsaved = blocking(store).await.err().map(Warning::unsaved);
                self.unsaved.clone()
            }
            state => state.warning(),
        };
        certificates.report(Concern::Serving, warning);
        pause
    }

    async fn apply(&mut self, addresses: BTreeSet<IpAddr>) -> CsrState {
        let upstream = &self.certificates.upstream;
        let mut subject = self.certificates.subject(&[NODES]);
        subject.addresses = addresses;
        let template = CsrTemplate {
            signer: "kubernetes.io/kubelet-serving",
            subject,
        };
        let now = upstream.best_time();
        let client = CsrClient::Node(upstream);
        self.csr.step(&client, vec![template], now).await
    }

    async fn addresses(&mut self) -> Result<BTreeSet<IpAddr>, String> {
        if self.cluster_ips.is_none() {
            let request = Outgoing::get(&Resource::services().path("default", "kubernetes"), JSON);
            let upstream = &self.certificates.upstream;
            let reply = upstream.fetch(&Credential::Node, request).await;
            let found = cluster_ips(reply.map_err(|cause| cause.to_string())?.body());
            self.cluster_ips = Some(found).filter(|found| !found.is_empty());
        }
        let cluster_ips = self.cluster_ips.as_ref();
        let cluster_ips = cluster_ips.ok_or("the Service default/kubernetes cannot be read")?;
        Ok(cluster_ips.iter().copied().chain([self.listener]).collect())
    }
}
