//! Asking the cluster for a certificate, one step at a time.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::manager::Trouble;
use crate::api::body::Reply;
use crate::api::object::items;
use crate::api::{JSON, status};
use crate::certs::{self, Certified, Key, Subject};
use crate::upstream::{Backoff, BootstrapClient, Credential, Outgoing, Upstream};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// How long an approver gets before the next form is handed in too, and a person is told.
const APPROVAL_TIME: Duration = Duration::from_secs(5);
const SHORTEST_POLL: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// One way to ask. Each approver knows its own.
#[derive(Clone, PartialEq)]
pub struct CsrTemplate {
    pub signer: &'static str,
    pub subject: Subject,
}

pub enum CsrClient<'a> {
    Node(&'a Upstream),
    Bootstrap(&'a BootstrapClient),
}

pub enum Progress {
    /// The certificate and its key, as PEM too.
    Issued(Certified, String),
    Awaited(Option<Trouble>),
    /// The server does not take the courier's credentials.
    Refused(String),
    Failed(Trouble),
}

/// It keeps its key through failures, so that those leave no trail of requests in the cluster.
struct Pending {
    key: Key,
    forms: Vec<CsrTemplate>,
    /// Since the server took the first.
    since: Option<Instant>,
}

pub struct Csr {
    pending: Option<Pending>,
    backoff: Backoff,
    /// No new request is made before this.
    earliest: Instant,
}

impl Csr {
    pub fn new() -> Self {
        Self {
            pending: None,
            backoff: Backoff::new(FIRST_PAUSE),
            earliest: Instant::now(),
        }
    }

    /// How long a new request has to wait after the last one.
    pub fn rest(&self) -> Duration {
        self.earliest.saturating_duration_since(Instant::now())
    }

    /// Makes the next request a new one, and one that need not wait.
    pub fn forget(&mut self) {
        *self = Self::new();
    }

    /// Until the next step.
    pub fn pause_after(&mut self, progress: &Progress) -> Duration {
        let since = self.pending.as_ref().and_then(|pending| pending.since);
        match (progress, since) {
            (Progress::Issued(..), _) => self.rest(),
            (Progress::Awaited(_), Some(since)) => {
                (since.elapsed() / 8).clamp(SHORTEST_POLL, LONGEST_PAUSE)
            }
            _ => self.backoff.pause(LONGEST_RETRY).max(self.rest()),
        }
    }

    /// `forms` are in order of preference, and `now` is the server's time.
    pub async fn step(
        &mut self,
        courier: &CsrClient<'_>,
        forms: Vec<CsrTemplate>,
        now: SystemTime,
    ) -> Progress {
        let pending = match self.pending.take().filter(|pending| pending.forms == forms) {
            Some(pending) => pending,
            None => match Key::generate() {
                Ok(key) => Pending {
                    key,
                    forms,
                    since: None,
                },
                Err(cause) => return failed(cause.to_string()),
            },
        };
        let (progress, settled) = self.pending.insert(pending).step(courier).await;
        if settled {
            self.pending = None;
            // Or a signer that gives too short a life, or a refusal, would be asked without end.
            let rest = match &progress {
                Progress::Issued(certificate, _) => {
                    self.backoff.reset();
                    let end = certificate.validity().map(|validity| validity.end);
                    let left = end.and_then(|end| end.duration_since(now).ok());
                    left.map(|left| left / 10)
                }
                _ => None,
            };
            let rest = rest.unwrap_or(LONGEST_PAUSE);
            self.earliest = Instant::now() + rest.clamp(FIRST_PAUSE, LONGEST_PAUSE * 12);
        }
        progress
    }
}

impl Pending {
    /// Also tells whether that is the end of it.
    async fn step(&mut self, courier: &CsrClient<'_>) -> (Progress, bool) {
        let (mut open, mut denial) = (None, None);
        let overdue = self.since.is_some_and(|at| at.elapsed() > APPROVAL_TIME);
        for (index, form) in self.forms.iter().enumerate() {
            if open.is_some() && !overdue {
                break;
            }
            let name = format!("holdfast-{}-{index}", &certs::sha256(&self.key.id())[..16]);
            let request = match self.fetch(courier, &name, form).await {
                Ok(request) => request,
                Err(progress) => return (progress, false),
            };
            self.since.get_or_insert_with(Instant::now);
            let issued = request["status"]["certificate"].as_str();
            if let Some(chain) = issued.and_then(certs::decode_base64) {
                let pem = String::from_utf8_lossy(&chain).into_owned() + "\n" + &self.key.pem();
                let progress = match Certified::parse(&pem) {
                    Ok(certificate) => Progress::Issued(certificate, pem),
                    Err(cause) => failed(format!("what was issued for {name} is no use: {cause}")),
                };
                return (progress, true);
            }
            let condition = |kinds: &[&str]| {
                let mut conditions = items(&request, "/status/conditions");
                conditions.find(|found| kinds.iter().any(|kind| found["type"] == *kind))
            };
            if let Some(refusal) = condition(&["Denied", "Failed"]) {
                denial = Some(Trouble::new(
                    format!(
                        "the certificate request {name} was refused: {}",
                        refusal["message"]
                    ),
                    "remove that cause; the agent asks again in five minutes",
                ));
            } else if condition(&["Approved"]).is_some() {
                open = Some(Trouble::new(
                    format!("the certificate request {name} is approved, but not signed"),
                    format!("have kube-controller-manager sign for {}", form.signer),
                ));
                break;
            } else {
                open.get_or_insert(Trouble::new(
                    format!("the certificate request {name} waits for approval"),
                    format!("run `kubectl certificate approve {name}`"),
                ));
            }
        }
        match (open, denial) {
            (None, Some(denial)) => (Progress::Failed(denial), true),
            (open, _) => (Progress::Awaited(open.filter(|_| overdue)), false),
        }
    }

    /// The request as the server has it, after handing it in if need be.
    async fn fetch(
        &self,
        courier: &CsrClient<'_>,
        name: &str,
        form: &CsrTemplate,
    ) -> Result<Value, Progress> {
        let path = format!("{REQUESTS}/{name}");
        let mut reply = courier.fetch(Outgoing::get(&path, JSON)).await?;
        if reply.status() == StatusCode::NOT_FOUND {
            let request = self.key.request(&form.subject);
            let request = request.map_err(|cause| failed(cause.to_string()))?;
            let usage = match form.subject.addresses.is_empty() {
                true => "client auth",
                false => "server auth",
            };
            let request = json!({
                "apiVersion": "certificates.k8s.io/v1",
                "kind": "CertificateSigningRequest",
                "metadata": {"name": name},
                "spec": {
                    "request": BASE64_STANDARD.encode(request),
                    "signerName": form.signer,
                    // yurt-manager approves no other set, though an EC key enciphers nothing.
                    "usages": ["key encipherment", "digital signature", usage],
                },
            });
            let request = Outgoing::post(REQUESTS, request.to_string().into());
            reply = courier.fetch(request).await?;
        }
        let said = || {
            format!(
                "the API server answers {}: {}",
                reply.status().as_u16(),
                status::message(&reply).escape_debug()
            )
        };
        match reply.status() {
            code if code.is_success() => {
                Ok(serde_json::from_slice(reply.body()).unwrap_or_default())
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Progress::Refused(said())),
            _ => Err(failed(said())),
        }
    }
}

impl CsrClient<'_> {
    async fn fetch(&self, request: Outgoing) -> Result<Reply, Progress> {
        match self {
            Self::Node(upstream) => {
                let reply = upstream.fetch(&Credential::Node, request).await;
                reply.map_err(|cause| failed(cause.to_string()))
            }
            Self::Bootstrap(errand) => errand.fetch(request).await.map_err(failed),
        }
    }
}

pub fn failed(cause: String) -> Progress {
    Progress::Failed(Trouble::new(
        format!("cannot ask for a certificate: {cause}"),
        "remove that cause; the agent keeps trying",
    ))
}

impl Progress {
    /// For a request that the node made in its own name.
    pub fn trouble(self) -> Option<Trouble> {
        match self {
            Self::Issued(..) => None,
            Self::Awaited(trouble) => trouble,
            Self::Refused(cause) => failed(cause).trouble(),
            Self::Failed(trouble) => Some(trouble),
        }
    }
}
