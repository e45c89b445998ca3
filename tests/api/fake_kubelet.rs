//! What the API server takes for a node's kubelet: an endless log, and an echo behind any upgrade.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;

use crate::harness::http::read_head;
use crate::harness::site::Site;

#[derive(Default)]
pub struct FakeKubelet {
    pub log_bytes_sent: AtomicU64,
    pub streams_ended: AtomicU64,
}

/// The log's lines are numbered, so that a reader can tell a gap.
pub fn log_line(number: u64) -> String {
    format!("{number:01023}\n")
}

impl FakeKubelet {
    pub fn start(site: &Site) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let status = json!({"status": {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
        }});
        site.admin
            .patch(&format!("{}/status", site.node()), &status)
            .ok();
        let (kubelet, tls) = (Arc::new(Self::default()), site.cluster.serving.server_tls());
        let handle = kubelet.clone();
        thread::spawn(move || {
            for socket in listener.incoming() {
                let _ = kubelet.serve(socket.unwrap(), tls.clone());
                kubelet.streams_ended.fetch_add(1, Ordering::Relaxed);
            }
        });
        handle
    }

    fn serve(&self, socket: TcpStream, tls: Arc<ServerConfig>) -> io::Result<()> {
        let mut stream = BufReader::new(StreamOwned::new(
            ServerConnection::new(tls).unwrap(),
            socket,
        ));
        let (_, headers) = read_head(&mut stream)?;
        let Some(protocol) = headers.get("upgrade") else {
            return self.send_log(stream.get_mut());
        };
        write!(
            stream.get_mut(),
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\
             X-Stream-Protocol-Version: {}\r\n\r\n",
            headers["x-stream-protocol-version"]
        )?;
        let mut buffer = [0; 4096];
        while let count @ 1.. = stream.read(&mut buffer)? {
            stream.get_mut().write_all(&buffer[..count])?;
        }
        Ok(())
    }

    fn send_log(&self, stream: &mut impl Write) -> io::Result<()> {
        stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
        (0..).map(log_line).try_for_each(|line| {
            self.log_bytes_sent
                .fetch_add(line.len() as u64, Ordering::Relaxed);
            stream.write_all(line.as_bytes())
        })
    }
}
