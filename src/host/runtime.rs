//! The container runtime, through the few calls of its gRPC interface (CRI) that the agent needs.

use std::io;
use std::path::Path;

use bytes::Bytes;
use h2::client::SendRequest;
use hyper::{HeaderMap, Request};
use serde_json::Value;
use tokio::net::UnixStream;

use crate::api::protobuf::wire::{delimited, values};

/// gRPC's own default.
const MAX_REPLY_BYTES: usize = 4 << 20;
/// A message comes after a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;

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
        // The numbers are those of `runtime/v1/api.proto`: the image, and then its name or its ID.
        let request = delimited(1, &delimited(1, image.as_bytes()));
        let reply = self.call("ImageService/ImageStatus", &request).await?;
        Ok(field(&reply, 1).and_then(|image| text(image, 1)))
    }

    /// The image of every pod's first container, if the runtime tells.
    pub async fn sandbox_image(&self) -> io::Result<Option<String>> {
        const VERBOSE: [u8; 2] = [1 << 3, 1];
        const INFO: u64 = 2;
        let reply = self.call("RuntimeService/Status", &VERBOSE).await?;
        let mut info = values(&reply, INFO).into_iter().flatten();
        let config = info.find(|entry| field(entry, 1) == Some(b"config"));
        let config: Option<Value> =
            config.and_then(|it| serde_json::from_slice(field(it, 2)?).ok());
        Ok(config.and_then(|it| it["sandboxImage"].as_str().map(String::from)))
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

fn field(message: &[u8], number: u64) -> Option<&[u8]> {
    values(message, number)?.pop()
}

fn text(message: &[u8], number: u64) -> Option<String> {
    String::from_utf8(field(message, number)?.into()).ok()
}
