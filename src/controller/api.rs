//! Calls to the API server, by path and with whatever slim type the caller wants back.

use std::path::Path;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::header::{CONTENT_TYPE, HeaderValue, USER_AGENT};
use hyper::{Method, Request};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The server gives up after a minute by itself.
const TIMEOUT: Duration = Duration::from_secs(65);
const JSON: &str = "application/json";
const AGENT: &str = concat!("holdfast-controller/", env!("CARGO_PKG_VERSION"));

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server answered {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("cannot reach the API server: {}", innermost(.0))]
    Unreachable(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("cannot read the API server's answer: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl Error {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// The object has changed or gone since it was read, and the watch is about to say so.
    pub fn is_stale(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
    }
}

/// The outer layers only say "client error".
fn innermost<'a>(
    mut error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("this is not a pod with a service account ({0}); outside a cluster, pass --kubeconfig")]
    NotInCluster(#[from] kube::config::InClusterError),
    #[error("--kubeconfig is not a valid kubeconfig: {0}")]
    Malformed(String),
    #[error("cannot use --kubeconfig: {0}")]
    Kubeconfig(#[from] KubeconfigError),
    #[error("cannot use the credentials: {0}")]
    Credentials(#[from] kube::Error),
}

/// In each, a `metadata.resourceVersion` makes the write fail with 409 if the object has changed.
#[derive(Clone, Copy)]
pub enum Patch {
    Json,
    Merge,
    Strategic,
}

#[derive(Clone)]
pub struct Api(kube::Client);

impl Api {
    /// Without a kubeconfig, as the pod's service account.
    pub async fn connect(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        let mut config = match kubeconfig {
            None => kube::Config::incluster()?,
            Some(path) => {
                let file = Kubeconfig::read_from(path).map_err(|cause| match cause {
                    // kube's own message quotes the file, keys and all; the agent's names the line.
                    KubeconfigError::Parse(_) => {
                        let fault = crate::config::Kubeconfig::load(path, None).err();
                        ConnectError::Malformed(fault.map_or_else(
                            || "`kubectl config view` will say why".into(),
                            |fault| fault.to_string(),
                        ))
                    }
                    other => other.into(),
                })?;
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
            }
        };
        // A decision that is retried blindly may be out of date by then.
        config.default_retry = false;
        config
            .headers
            .push((USER_AGENT, HeaderValue::from_static(AGENT)));
        Ok(Self(config.try_into()?))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.call(Method::GET, path, JSON, None).await
    }

    pub async fn create<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T, Error> {
        self.call(Method::POST, path, JSON, Some(body)).await
    }

    pub async fn update<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T, Error> {
        self.call(Method::PUT, path, JSON, Some(body)).await
    }

    pub async fn delete<T: DeserializeOwned>(
        &self,
        path: &str,
        options: &Value,
    ) -> Result<T, Error> {
        self.call(Method::DELETE, path, JSON, Some(options)).await
    }

    pub async fn patch<T: DeserializeOwned>(
        &self,
        path: &str,
        kind: Patch,
        body: &Value,
    ) -> Result<T, Error> {
        let content_type = match kind {
            Patch::Json => "application/json-patch+json",
            Patch::Merge => "application/merge-patch+json",
            Patch::Strategic => "application/strategic-merge-patch+json",
        };
        self.call(Method::PATCH, path, content_type, Some(body))
            .await
    }

    /// A GET whose body the caller reads as it comes.
    pub async fn stream(&self, path: &str) -> Result<Body, Error> {
        tokio::time::timeout(TIMEOUT, self.send(Method::GET, path, JSON, None))
            .await
            .map_err(|_| Error::Timeout)?
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<T, Error> {
        let exchange = async {
            let answer = self.send(method, path, content_type, body).await?;
            Ok(serde_json::from_slice(&answer.collect().await?.to_bytes())?)
        };
        tokio::time::timeout(TIMEOUT, exchange)
            .await
            .map_err(|_| Error::Timeout)?
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<Body, Error> {
        let body = body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into());
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .body(body)
            .map_err(kube::Error::HttpError)?;
        let (head, body) = self.0.send(request).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let status: Status =
            serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
        Err(Error::Refused {
            code: head.status.as_u16(),
            message: status.message,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: u16,
    pub message: String,
}
