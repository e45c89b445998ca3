//! Submits a CertificateSigningRequest (CSR) and polls it, one step at a time.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::manager::Warning;
use crate::api::body::Reply;
use crate::api::object::items;
use crate::api::{JSON, status};
use crate::certs::{self, Certified, Key, Subject};
use crate::upstream::{Backoff, BootstrapClient, Credential, Outgoing, Upstream};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// After this long without approval, the next template is submitted too, and the operator is warned.
const APPROVAL_TIME: Duration = Duration::from_secs(5);
const SHORTEST_POLL: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The signer and subject of a CSR. Each approver accepts only its own.
#[derive(Clone, PartialEq)]
pub struct CsrTemplate {
    pub signer: &'static str,
    pub subject: Subject,
}

pub enum CsrClient<'a> {
    Node(&'a Upstream),
    Bootstrap(&'a BootstrapClient),
}

pub enum CsrState {
    /// The certificate and its key, as PEM too.
    Issued(Certified, String),
    Pending(Option<Warning>),
    /// The server rejects the client's credentials.
    Refused(String),
    Failed(Warning),
}

/// The key is kept across failures, so that retries reuse the same CSRs and leave no others in the cluster.
struct OpenRequest {
    key: Key,
    templates: Vec<CsrTemplate>,
    /// When the server accepted the first CSR.
    since: Option<Instant>,
}

pub struct Csr {
    pending: Option<OpenRequest>,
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
    pub fn cooldown(&self) -> Duration {
        self.earliest.saturating_duration_since(Instant::now())
    }

    /// Drops the open request and the cooldown.
    pub fn reset(&mut self) {
        *self = Self::new();
    }

    /// How long to wait before the next step.
    pub fn pause_after(&mut self, state: &CsrState) -> Duration {
        let since = self.pending.as_ref().and_then(|pending| pending.since);
        match (state, since) {
            (CsrState::Issued(..), _) => self.cooldown(),
            (CsrState::Pending(_), Some(since)) => {
                (since.elapsed() / 8).clamp(SHORTEST_POLL, LONGEST_PAUSE)
            }
            _ => self.backoff.pause(LONGEST_RETRY).max(self.cooldown()),
        }
    }

    /// `templates` are in order of preference, and `now` is the server's time.
    pub async fn step(
        &mut self,
        client: &CsrClient<'_>,
        templates: Vec<CsrTemplate>,
        now: SystemTime,
    ) -> CsrState {
        let pending = match self.pending.take().filter(|it| it.templates == templates) {
            Some(pending) => pending,
            None => match Key::generate() {
                Ok(key) => OpenRequest {
                    key,
                    templates,
                    since: None,
                },
                Err(cause) => return failed(cause.to_string()),
            },
        };
        let (state, settled) = self.pending.insert(pending).step(client).await;
        if settled {
            self.pending = None;
            // Without a cooldown, a signer that denies us or issues short-lived certificates would be asked
            // nonstop.
            let cooldown = match &state {
                CsrState::Issued(certificate, _) => {
                    self.backoff.reset();
                    let end = certificate.validity().map(|validity| validity.end);
                    let left = end.and_then(|end| end.duration_since(now).ok());
                    left.map(|left| left / 10)
                }
                _ => None,
            };
            let cooldown = cooldown.unwrap_or(LONGEST_PAUSE);
            self.earliest = Instant::now() + cooldown.clamp(FIRST_PAUSE, LONGEST_PAUSE * 12);
        }
        state
    }
}

impl OpenRequest {
    /// Also returns whether this request is finished.
    async fn step(&mut self, client: &CsrClient<'_>) -> (CsrState, bool) {
        let (mut open, mut denial) = (None, None);
        let overdue = self.since.is_some_and(|at| at.elapsed() > APPROVAL_TIME);
        for (index, template) in self.templates.iter().enumerate() {
            if open.is_some() && !overdue {
                break;
            }
            let name = format!("holdfast-{}-{index}", &certs::sha256(&self.key.id())[..16]);
            let request = match self.fetch(client, &name, template).await {
                Ok(request) => request,
                Err(state) => return (state, false),
            };
            self.since.get_or_insert_with(Instant::now);
            let issued = request["status"]["certificate"].as_str();
            if let Some(chain) = issued.and_then(certs::decode_base64) {
                let pem = String::from_utf8_lossy(&chain).into_owned() + "\n" + &self.key.pem();
                let state = match Certified::parse(&pem) {
                    Ok(certificate) => CsrState::Issued(certificate, pem),
                    Err(cause) => failed(format!("what was issued for {name} is no use: {cause}")),
                };
                return (state, true);
            }
            let condition = |kinds: &[&str]| {
                let mut conditions = items(&request, "/status/conditions");
                conditions.find(|found| kinds.iter().any(|kind| found["type"] == *kind))
            };
            if let Some(refusal) = condition(&["Denied", "Failed"]) {
                let message = &refusal["message"];
                denial = Some(Warning::new(
                    format!("the certificate request {name} was refused: {message}"),
                    "remove that cause; the agent asks again in five minutes",
                ));
            } else if condition(&["Approved"]).is_some() {
                open = Some(Warning::new(
                    format!("the certificate request {name} is approved, but not signed"),
                    format!("have kube-controller-manager sign for {}", template.signer),
                ));
                break;
            } else {
                open.get_or_insert(Warning::new(
                    format!("the certificate request {name} waits for approval"),
                    format!("run `kubectl certificate approve {name}`"),
                ));
            }
        }
        match (open, denial) {
            (None, Some(denial)) => (CsrState::Failed(denial), true),
            (open, _) => (CsrState::Pending(open.filter(|_| overdue)), false),
        }
    }

    /// Gets the CSR, and creates it first if it does not exist.
    async fn fetch(
        &self,
        client: &CsrClient<'_>,
        name: &str,
        template: &CsrTemplate,
    ) -> Result<Value, CsrState> {
        let path = format!("{REQUESTS}/{name}");
        let mut reply = client.fetch(Outgoing::get(&path, JSON)).await?;
        if reply.status() == StatusCode::NOT_FOUND {
            let request = self.key.request(&template.subject);
            let request = request.map_err(|cause| failed(cause.to_string()))?;
            let usage = match template.subject.addresses.is_empty() {
                true => "client auth",
                false => "server auth",
            };
            let request = json!({
                "apiVersion": "certificates.k8s.io/v1",
                "kind": "CertificateSigningRequest",
                "metadata": {"name": name},
                "spec": {
                    "request": BASE64_STANDARD.encode(request),
                    "signerName": template.signer,
                    // yurt-manager approves no other set, though an EC key enciphers nothing.
                    "usages": ["key encipherment", "digital signature", usage],
                },
            });
            let request = Outgoing::post(REQUESTS, request.to_string().into());
            reply = client.fetch(request).await?;
        }
        if reply.status().is_success() {
            return Ok(serde_json::from_slice(reply.body()).unwrap_or_default());
        }
        let (code, message) = (reply.status().as_u16(), status::message(&reply));
        let said = format!("the API server answers {code}: {}", message.escape_debug());
        Err(match reply.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => CsrState::Refused(said),
            _ => failed(said),
        })
    }
}

impl CsrClient<'_> {
    async fn fetch(&self, request: Outgoing) -> Result<Reply, CsrState> {
        match self {
            Self::Node(upstream) => {
                let reply = upstream.fetch(&Credential::Node, request).await;
                reply.map_err(|cause| failed(cause.to_string()))
            }
            Self::Bootstrap(client) => client.fetch(request).await.map_err(failed),
        }
    }
}

pub fn failed(cause: String) -> CsrState {
    CsrState::Failed(Warning::new(
        format!("cannot ask for a certificate: {cause}"),
        "remove that cause; the agent keeps trying",
    ))
}

impl CsrState {
    /// The warning to show, for a CSR that was sent with the node's own credentials.
    pub fn warning(self) -> Option<Warning> {
        match self {
            Self::Issued(..) => None,
            Self::Pending(warning) => warning,
            Self::Refused(cause) => failed(cause).warning(),
            Self::Failed(warning) => Some(warning),
        }
    }
}
