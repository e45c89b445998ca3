//! Keeps the node in a client certificate: renews the agent's own, and uses a bootstrap credential
//! when the server takes none.

use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::Mode;
use super::application::{Csr, CsrClient, CsrTemplate, Progress, failed};
use super::manager::{CertificateManager, Topic, Trouble};
use super::pki::Issued;
use super::renewal::{Horizon, LONGEST_WAIT};
use super::source::Held;
use crate::upstream::{Credential, Patience};

pub const NODES: &str = "system:nodes";
const HUBS: &str = "openyurt:yurthub";
/// How often a node that is locked out looks for a bootstrap file, which costs no traffic.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

struct Applicant {
    certificates: Arc<CertificateManager>,
    horizon: Horizon,
    application: Csr,
}

pub async fn run(certificates: Arc<CertificateManager>, horizon: Horizon) {
    let upstream = certificates.upstream.clone();
    let (mut link, mut held) = (upstream.changes(), certificates.held.subscribe());
    let mut applicant = Applicant {
        certificates: certificates.clone(),
        horizon,
        application: Csr::new(),
    };
    upstream.is_online(&Credential::Node, Patience::Full).await;
    loop {
        let online = link.borrow_and_update().serves(&Credential::Node);
        let now = held.borrow_and_update().clone();
        applicant.horizon.look_away();
        let pause = match online {
            true => Box::pin(applicant.renew(&now)).await,
            false => Box::pin(applicant.rejoin(&now)).await,
        };
        let locked_out = !online
            && now.label.is_some()
            && (certificates.is_refused() || upstream.certificate_expiry().is_none());
        tokio::select! {
            () = tokio::time::sleep(pause.min(LONGEST_WAIT)) => {}
            _ = link.changed() => {}
            _ = held.changed() => {}
            () = applicant.horizon.changed() => {}
            () = certificates.bootstrap_file_changes(LOOK_INTERVAL), if locked_out => applicant.application.forget(),
            () = certificates.retry.notified() => applicant.application.forget(),
        }
    }
}

impl Applicant {
    /// Each of these returns how long there is nothing more to do.
    async fn renew(&mut self, held: &Held) -> Duration {
        let certificates = self.certificates.clone();
        let wanted = &certificates.settings.bootstrap.organizations;
        let wait = match &held.own {
            None => LONGEST_WAIT,
            Some(own) if wanted.iter().all(|name| own.has_organization(name)) => {
                self.horizon.due_in(own, &certificates.upstream).await
            }
            Some(_) => Duration::ZERO,
        };
        if !wait.is_zero() {
            certificates.note(Topic::Client, None);
            return wait;
        }
        if !self.application.rest().is_zero() {
            return self.application.rest();
        }
        let progress = self
            .step(&CsrClient::Node(&certificates.upstream), held)
            .await;
        self.conclude(progress, held, &held.roots)
    }

    async fn rejoin(&mut self, held: &Held) -> Duration {
        let certificates = self.certificates.clone();
        if held.label.is_none() {
            return LONGEST_WAIT;
        }
        if !self.application.rest().is_zero() {
            return self.application.rest();
        }
        // With a certificate to show, an outage is no reason to ask for another.
        let outage =
            certificates.upstream.certificate_expiry().is_some() && !certificates.is_refused();
        let mut progress = None;
        for source in certificates.bootstrap_sources() {
            let credentials = match certificates
                .bootstrap_credentials(source, held, outage)
                .await
            {
                Ok(Some(credentials)) => credentials,
                Ok(None) => continue,
                Err(trouble) => {
                    progress.get_or_insert(Progress::Failed(trouble));
                    continue;
                }
            };
            let outcome = match certificates.upstream.errand(&credentials) {
                Ok(errand) => self.step(&CsrClient::Bootstrap(&errand), held).await,
                Err(cause) => failed(cause.to_string()),
            };
            let outcome = match outcome {
                Progress::Refused(cause) => Progress::Failed(Trouble::needs_token(format!(
                    "the bootstrap credential does not work ({cause})"
                ))),
                Progress::Failed(_) => outcome,
                Progress::Issued(..) | Progress::Awaited(_) => {
                    return self.conclude(outcome, held, &credentials.roots);
                }
            };
            progress.get_or_insert(outcome);
        }
        let none = || Progress::Failed(Trouble::needs_token("there is no bootstrap credential"));
        match progress {
            _ if outage => {
                certificates.note(Topic::Client, None);
                self.application.pause_after(&none())
            }
            progress => self.conclude(progress.unwrap_or_else(none), held, &held.roots),
        }
    }

    async fn step(&mut self, courier: &CsrClient<'_>, held: &Held) -> Progress {
        let now = self.certificates.upstream.best_time();
        self.application.step(courier, self.forms(held), now).await
    }

    fn conclude(
        &mut self,
        progress: Progress,
        held: &Held,
        verified_by: &[CertificateDer<'static>],
    ) -> Duration {
        let pause = self.application.pause_after(&progress);
        if let Progress::Issued(_, pem) = &progress {
            tracing::info!("the cluster has issued a client certificate");
            self.certificates.put_to_use(Issued {
                pem: held.label.clone().unwrap_or_default() + pem,
                roots: verified_by.to_vec(),
            });
        }
        self.certificates.note(Topic::Client, progress.trouble());
        pause
    }

    /// kube-controller-manager approves only kubelet's form, and yurt-manager only yurthub's.
    fn forms(&self, held: &Held) -> Vec<CsrTemplate> {
        let settings = &self.certificates.settings;
        let form = |signer, organizations: Vec<&str>| CsrTemplate {
            signer,
            subject: self
                .certificates
                .subject(&organizations, Default::default()),
        };
        let extra = settings.bootstrap.organizations.iter().map(String::as_str);
        let extra: Vec<_> = extra.filter(|name| ![HUBS, NODES].contains(name)).collect();
        let kubelets = form("kubernetes.io/kube-apiserver-client-kubelet", vec![NODES]);
        let yurthubs = form(
            "kubernetes.io/kube-apiserver-client",
            [&[HUBS, NODES], &extra[..]].concat(),
        );
        let is_hub = held
            .own
            .as_ref()
            .is_some_and(|own| own.has_organization(HUBS));
        if !settings.bootstrap.organizations.is_empty() {
            vec![yurthubs]
        } else if is_hub || (settings.as_yurthub && settings.mode == Mode::Token) {
            vec![yurthubs, kubelets]
        } else {
            vec![kubelets, yurthubs]
        }
    }
}
