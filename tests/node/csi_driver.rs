//! A CSI driver that speaks kubelet's registration protocol and the Node service, over gRPC.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use hyper::{HeaderMap, Response};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Runtime;

use crate::harness::lab::Lab;

pub const NAME: &str = "disk.test";
pub const PAGE: &str = "from a CSI volume";
/// On the node, under `/var/lib`.
const SOCKET: &str = "kubelet/plugins_registry/disk.sock";

/// It stops cleanly when it is dropped.
pub struct CsiDriver {
    socket: PathBuf,
    _runtime: Runtime,
}

impl CsiDriver {
    pub fn start(lab: &Lab) -> Self {
        let (lib, runtime) = (lab.dir.join("node/lib"), Runtime::new().unwrap());
        let socket = lib.join(SOCKET);
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let listener = runtime
            .block_on(async { UnixListener::bind(&socket) })
            .unwrap();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream, lib.clone()));
            }
        });
        Self {
            socket,
            _runtime: runtime,
        }
    }
}

impl Drop for CsiDriver {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}

async fn serve(stream: UnixStream, lib: PathBuf) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(stream).await?;
    while let Some((mut request, mut respond)) = connection.accept().await.transpose()? {
        let lib = lib.clone();
        tokio::spawn(async move {
            let mut asked = Vec::new();
            while let Some(data) = request.body_mut().data().await {
                asked.extend(data?);
            }
            let reply = answer(request.uri().path(), &asked[5..], &lib);
            let head = Response::builder().header("content-type", "application/grpc");
            let mut body = respond.send_response(head.body(()).unwrap(), false)?;
            let framed = [&[0], &(reply.len() as u32).to_be_bytes()[..], &reply].concat();
            body.send_data(Bytes::from(framed), false)?;
            body.send_trailers(HeaderMap::from_iter([(
                "grpc-status".parse().unwrap(),
                0.into(),
            )]))
        });
    }
    Ok(())
}

fn answer(method: &str, request: &[u8], lib: &Path) -> Vec<u8> {
    match method.rsplit('/').next().unwrap() {
        "GetInfo" => [
            field(1, "CSIPlugin"),
            field(2, NAME),
            field(3, format!("/var/lib/{SOCKET}")),
            field(4, "1.0.0"),
        ]
        .concat(),
        "NodeGetInfo" => {
            let segment = [field(1, "disk.test/zone"), field(2, "a")].concat();
            [field(1, "the-box"), field(3, field(1, segment))].concat()
        }
        "NodePublishVolume" => {
            // The target is the request's only path, and ends so.
            let text = String::from_utf8_lossy(request);
            let (_, target) = text.split_once("/var/lib/").unwrap();
            let target = lib
                .join(target.split_once("/mount").unwrap().0)
                .join("mount");
            fs::create_dir_all(&target).unwrap();
            fs::write(target.join("index.html"), PAGE).unwrap();
            Vec::new()
        }
        _ => Vec::new(),
    }
}

/// A length-delimited protobuf field of under 128 bytes.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [&[number << 3 | 2, value.len() as u8], value].concat()
}
