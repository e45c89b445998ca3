//! The container runtime, through the few calls of its gRPC interface (CRI) that the agent needs.
//! The numbers of the fields are those of `runtime/v1/api.proto`.

use std::io;
use std::path::Path;

use bytes::Bytes;
use h2::client::SendRequest;
use hyper::{HeaderMap, Request};
use serde_json::Value;
use tokio::net::UnixStream;

use crate::api::protobuf::wire::{self, delimited, integer, values};

/// gRPC's own default.
const MAX_REPLY_BYTES: usize = 4 << 20;
/// A message comes after a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;

pub struct Container {
    pub id: String,
    pub name: String,
    /// As `namespace/name`.
    pub pod: String,
    pub pod_uid: String,
    pub sandbox: String,
    pub is_running: bool,
}

pub struct Runtime(SendRequest<Bytes>);

impl Runtime {
    pub async fn connect(socket: &Path) -> io::Result<Self> {
        let handshake = h2::client::handshake(UnixStream::connect(socket).await?);
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// `None` if the runtime does not have the image. It resolves the name as it does for kubelet.
    pub async fn image_id(&self, image: &str) -> io::Result<Option<String>> {
        let request = delimited(1, &delimited(1, image.as_bytes()));
        let reply = self.call("ImageService/ImageStatus", &request).await?;
        Ok(field(&reply, 1).and_then(|image| text(image, 1)))
    }

    /// The image of every pod's first container, if the runtime tells.
    pub async fn sandbox_image(&self) -> io::Result<Option<String>> {
        let reply = self.call("RuntimeService/Status", &integer(1, 1)).await?;
        Ok(info(&reply, "config")["sandboxImage"]
            .as_str()
            .map(String::from))
    }

    /// kubelet's, also those that have exited.
    pub async fn containers(&self) -> io::Result<Vec<Container>> {
        let reply = self.call("RuntimeService/ListContainers", &[]).await?;
        Ok(values(&reply, 1)
            .into_iter()
            .flatten()
            .filter_map(container)
            .collect())
    }

    /// The OCI specification that a container runs with.
    pub async fn specification(&self, container: &Container) -> io::Result<Value> {
        let request = [delimited(1, container.id.as_bytes()), integer(2, 1)].concat();
        let reply = self
            .call("RuntimeService/ContainerStatus", &request)
            .await?;
        Ok(info(&reply, "info")["runtimeSpec"].clone())
    }

    /// Sends it its stop signal, and SIGKILL after so many seconds. Returns once it has exited.
    pub async fn stop(&self, container: &Container, seconds: u64) -> io::Result<()> {
        let request = [delimited(1, container.id.as_bytes()), integer(2, seconds)].concat();
        self.call("RuntimeService/StopContainer", &request)
            .await
            .map(drop)
    }

    /// Its log stays.
    pub async fn remove(&self, container: &Container) -> io::Result<()> {
        self.call(
            "RuntimeService/RemoveContainer",
            &delimited(1, container.id.as_bytes()),
        )
        .await
        .map(drop)
    }

    /// Kills all that is in it.
    pub async fn stop_sandbox(&self, id: &str) -> io::Result<()> {
        self.call(
            "RuntimeService/StopPodSandbox",
            &delimited(1, id.as_bytes()),
        )
        .await
        .map(drop)
    }

    async fn call(&self, method: &str, message: &[u8]) -> io::Result<Vec<u8>> {
        let (mut reply, status) = self
            .exchange(method, message)
            .await
            .map_err(io::Error::other)?;
        let says = |name| status.get(name).and_then(|value| value.to_str().ok());
        match says("grpc-status") {
            Some("0") if reply.len() >= PREFIX_BYTES => Ok(reply.split_off(PREFIX_BYTES)),
            _ => Err(io::Error::other(
                says("grpc-message").unwrap_or("it gave no answer"),
            )),
        }
    }

    /// The reply's body, and the headers or trailers that have its status.
    async fn exchange(
        &self,
        method: &str,
        message: &[u8],
    ) -> Result<(Vec<u8>, HeaderMap), Box<dyn std::error::Error + Send + Sync>> {
        let head = Request::post(format!("http://localhost/runtime.v1.{method}"));
        let head = head
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        let (reply, mut body) = self
            .0
            .clone()
            .ready()
            .await?
            .send_request(head.body(())?, false)?;
        let length = u32::try_from(message.len())?.to_be_bytes();
        body.send_data([&[0], &length[..], message].concat().into(), true)?;
        let ((head, mut body), mut content) = (reply.await?.into_parts(), Vec::new());
        while let Some(data) = body.data().await.transpose()? {
            body.flow_control().release_capacity(data.len())?;
            content.extend_from_slice(&data);
            if content.len() > MAX_REPLY_BYTES {
                return Err("its reply is too large".into());
            }
        }
        Ok((content, body.trailers().await?.unwrap_or(head.headers)))
    }
}

fn container(message: &[u8]) -> Option<Container> {
    const STATE: u64 = 6;
    const RUNNING: wire::Value = wire::Value::Varint(1);
    let label = |key: &str| text(entry(message, 8, key)?, 2);
    let mut rest = message;
    let mut fields = std::iter::from_fn(|| wire::field(&mut rest));
    Some(Container {
        id: text(message, 1)?,
        sandbox: text(message, 2)?,
        name: label("io.kubernetes.container.name")?,
        pod: [
            label("io.kubernetes.pod.namespace")?,
            label("io.kubernetes.pod.name")?,
        ]
        .join("/"),
        pod_uid: label("io.kubernetes.pod.uid")?,
        is_running: fields.any(|field| field == (STATE, RUNNING)),
    })
}

/// One of the JSON texts that a verbose status has; null if it lacks that.
fn info(status: &[u8], key: &str) -> Value {
    let json = entry(status, 2, key).and_then(|it| field(it, 2));
    serde_json::from_slice(json.unwrap_or_default()).unwrap_or_default()
}

/// Of a map, whose key is field 1 and whose value field 2.
fn entry<'a>(message: &'a [u8], map: u64, key: &str) -> Option<&'a [u8]> {
    values(message, map)?
        .into_iter()
        .find(|entry| field(entry, 1) == Some(key.as_bytes()))
}

fn field(message: &[u8], number: u64) -> Option<&[u8]> {
    values(message, number)?.pop()
}

fn text(message: &[u8], number: u64) -> Option<String> {
    String::from_utf8(field(message, number)?.into()).ok()
}
