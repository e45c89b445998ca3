//! Rotates the agent's own client certificate, and falls back on a bootstrap credential when the server
//! rejects the node.

use std::sync::Arc;
use std::time::Duration;

use super::Mode;
use super::csr::{Csr, CsrClient, CsrState, CsrTemplate, failed};
use super::manager::{CertificateManager, Concern, Warning};
use super::pki::Issued;
use super::renewal::{LONGEST_WAIT, Schedule};
use super::source::HeldCerts;
use crate::certs::Roots;
use crate::upstream::{Credential, StartupTimeout};

pub const NODES: &str = "system:nodes";
const HUBS: &str = "openyurt:yurthub";
/// How often a node that is locked out looks for a bootstrap file, which costs no traffic.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

struct ClientRotator {
    certificates: Arc<CertificateManager>,
    schedule: Schedule,
    csr: Csr,
}

pub async fn run(certificates: Arc<CertificateManager>, schedule: Schedule) {
    let upstream = certificates.upstream.clone();
    let (mut link, mut held) = (upstream.changes(), certificates.held.subscribe());
    let mut rotator = ClientRotator {
        certificates: certificates.clone(),
        schedule,
        csr: Csr::new(),
    };
    upstream
        .is_online(&Credential::Node, StartupTimeout::Full)
        .await;
    loop {
        let online = link.borrow_and_update().serves(&Credential::Node);
        let now = held.borrow_and_update().clone();
        rotator.schedule.unwatch();
        let pause = match online {
            true => Box::pin(rotator.renew(&now)).await,
            false => Box::pin(rotator.rejoin(&now)).await,
        };
        let locked_out = !online
            && now.label.is_some()
            && (certificates.is_refused() || upstream.certificate_expiry().is_none());
        tokio::select! {
            () = tokio::time::sleep(pause.min(LONGEST_WAIT)) => {}
            _ = link.changed() => {}
            _ = held.changed() => {}
            () = rotator.schedule.changed() => {}
            () = certificates.bootstrap_file_changes(POLL_INTERVAL), if locked_out => rotator.csr.reset(),
            () = certificates.retry.notified() => rotator.csr.reset(),
        }
    }
}

impl ClientRotator {
    /// Like `rejoin`, this returns how long to wait before the next step.
    async fn renew(&mut self, held: &HeldCerts) -> Duration {
        let certificates = self.certificates.clone();
        let wanted = &certificates.settings.bootstrap.organizations;
        let wait = match &held.own {
            None => LONGEST_WAIT,
            Some(own) if wanted.iter().all(|name| own.has_organization(name)) => {
                self.schedule.due_in(own, &certificates.upstream).await
            }
            Some(_) => Duration::ZERO,
        };
        if !wait.is_zero() {
            certificates.report(Concern::Client, None);
            return wait;
        }
        if !self.csr.cooldown().is_zero() {
            return self.csr.cooldown();
        }
        let client = CsrClient::Node(&certificates.upstream);
        let state = self.step(&client, held).await;
        self.conclude(state, held, &held.roots)
    }

    async fn rejoin(&mut self, held: &HeldCerts) -> Duration {
        let certificates = self.certificates.clone();
        if held.label.is_none() {
            return LONGEST_WAIT;
        }
        if !self.csr.cooldown().is_zero() {
            return self.csr.cooldown();
        }
        // If the node has a certificate, an outage is no reason to ask for another.
        let outage =
            certificates.upstream.certificate_expiry().is_some() && !certificates.is_refused();
        let mut state = None;
        for source in certificates.bootstrap_sources() {
            let found = certificates.bootstrap_credentials(source, held, outage);
            let credentials = match found.await {
                Ok(Some(credentials)) => credentials,
                Ok(None) => continue,
                Err(warning) => {
                    state.get_or_insert(CsrState::Failed(warning));
                    continue;
                }
            };
            let outcome = match certificates.upstream.bootstrap_client(&credentials) {
                Ok(client) => self.step(&CsrClient::Bootstrap(&client), held).await,
                Err(cause) => failed(cause.to_string()),
            };
            let outcome = match outcome {
                CsrState::Refused(cause) => CsrState::Failed(Warning::needs_token(format!(
                    "the bootstrap credential does not work ({cause})"
                ))),
                CsrState::Failed(_) => outcome,
                CsrState::Issued(..) | CsrState::Pending(_) => {
                    return self.conclude(outcome, held, &credentials.roots);
                }
            };
            state.get_or_insert(outcome);
        }
        let none = || CsrState::Failed(Warning::needs_token("there is no bootstrap credential"));
        match state {
            _ if outage => {
                certificates.report(Concern::Client, None);
                self.csr.pause_after(&none())
            }
            state => self.conclude(state.unwrap_or_else(none), held, &held.roots),
        }
    }

    async fn step(&mut self, client: &CsrClient<'_>, held: &HeldCerts) -> CsrState {
        let now = self.certificates.upstream.best_time();
        self.csr.step(client, self.templates(held), now).await
    }

    fn conclude(&mut self, state: CsrState, held: &HeldCerts, verified_by: &Roots) -> Duration {
        let pause = self.csr.pause_after(&state);
        if let CsrState::Issued(_, pem) = &state {
            tracing::info!("the cluster has issued a client certificate");
            self.certificates.put_to_use(Issued {
                pem: held.label.clone().unwrap_or_default() + pem,
                roots: verified_by.clone(),
            });
        }
        self.certificates.report(Concern::Client, state.warning());
        pause
    }

    /// kube-controller-manager approves only kubelet's template, and yurt-manager only yurthub's.
    fn templates(&self, held: &HeldCerts) -> Vec<CsrTemplate> {
        let settings = &self.certificates.settings;
        let wanted = &settings.bootstrap.organizations;
        let extra = wanted.iter().map(String::as_str);
        let mut organizations = vec![HUBS, NODES];
        organizations.extend(extra.filter(|name| ![HUBS, NODES].contains(name)));
        let kubelets = CsrTemplate {
            signer: "kubernetes.io/kube-apiserver-client-kubelet",
            subject: self.certificates.subject(&[NODES]),
        };
        let yurthubs = CsrTemplate {
            signer: "kubernetes.io/kube-apiserver-client",
            subject: self.certificates.subject(&organizations),
        };
        let is_hub = held.own.iter().any(|own| own.has_organization(HUBS));
        if !wanted.is_empty() {
            vec![yurthubs]
        } else if is_hub || (settings.as_yurthub && settings.mode == Mode::Token) {
            vec![yurthubs, kubelets]
        } else {
            vec![kubelets, yurthubs]
        }
    }
}
