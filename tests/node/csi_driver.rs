//! A CSI driver that speaks kubelet's registration protocol and the Node service, over gRPC.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Runtime;

use crate::grpc::{self, field, message};
use crate::harness::lab::Lab;

pub const NAME: &str = "disk.test";
pub const PAGE: &str = "from a CSI volume";
/// On the node, under `/var/lib`.
const REGISTRATION: &str = "kubelet/plugins_registry/disk.sock";
const ENDPOINT: &str = "kubelet/plugins/disk.sock";

/// It stops cleanly when it is dropped.
pub struct CsiDriver {
    sockets: [PathBuf; 2],
    _runtime: Runtime,
}

impl CsiDriver {
    pub fn start(lab: &Lab) -> Self {
        let (lib, runtime) = (lab.dir.join("node/lib"), Runtime::new().unwrap());
        let sockets = [ENDPOINT, REGISTRATION].map(|socket| lib.join(socket));
        let [endpoint, registration] = sockets.each_ref().map(|socket| {
            fs::create_dir_all(socket.parent().unwrap()).unwrap();
            runtime.block_on(async { UnixListener::bind(socket).unwrap() })
        });
        let answer = move |method: &str, request: &[u8]| answer(method, request, &lib);
        runtime.spawn(async move { loop {
tokio::select! {
                    Ok((stream, _)) = endpoint.accept() => drop(tokio::spawn(grpc::serve(stream, answer.clone()))),
                    Ok((stream, _)) = registration.accept() => drop(tokio::spawn(register(stream))),
                }
}
});
        Self {
            sockets,
            _runtime: runtime,
        }
    }
}

impl Drop for CsiDriver {
    fn drop(&mut self) {
        for socket in &self.sockets {
            let _ = fs::remove_file(socket);
        }
    }
}

/// kubelet gives this socket's path as the authority, which the h2 crate refuses. So the frames are
/// written here, and every call gets `GetInfo`'s reply, which the other takes for an empty one.
async fn register(mut stream: UnixStream) -> io::Result<()> {
    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    const SETTINGS: u8 = 4;
    const ACK: u8 = 1;
    const END_STREAM: u8 = 1;
    const END_HEADERS: u8 = 4;
    let frame = |kind: u8, flags: u8, id: &[u8], payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags], id, payload].concat()
    };
    let info = [
        field(1, "CSIPlugin"),
        field(2, NAME),
        field(3, format!("/var/lib/{ENDPOINT}")),
        field(4, "1.0.0"),
    ];
    stream.read_exact(&mut [0; 24]).await?;
    stream.write_all(&frame(SETTINGS, 0, &[0; 4], &[])).await?;
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head).await?;
        let [_, high, low, kind, flags, ref id @ ..] = head;
        stream
            .read_exact(&mut vec![0; u16::from_be_bytes([high, low]).into()])
            .await?;
        let reply = match (kind, flags) {
            (SETTINGS, 0) => frame(SETTINGS, ACK, id, &[]),
            (DATA, END_STREAM) => [
                frame(
                    HEADERS,
                    END_HEADERS,
                    id,
                    b"\x88\0\x0ccontent-type\x10application/grpc",
                ),
                frame(DATA, 0, id, &message(&info.concat())),
                frame(
                    HEADERS,
                    END_HEADERS | END_STREAM,
                    id,
                    b"\0\x0bgrpc-status\x010",
                ),
            ]
            .concat(),
            _ => continue,
        };
        stream.write_all(&reply).await?;
    }
}

fn answer(method: &str, request: &[u8], lib: &Path) -> Vec<u8> {
    match method {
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
