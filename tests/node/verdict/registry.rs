//! An image registry on the lab node's loopback. Every repository has the lab's busybox, as an image of its own.

use std::fs;
use std::io::{self, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::http::read_head;
use crate::harness::lab::Lab;

pub const HOST: &str = "localhost:5000";
pub const LOGIN: &str = "shop:se<r>&t";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// It answers until it is dropped. A repository under `private/` asks for [`LOGIN`].
pub struct Registry(Arc<AtomicBool>);

struct Image {
    layer: Vec<u8>,
    config: Value,
}

impl Registry {
    pub fn start(lab: &Lab) -> Self {
        let read = |name: &str| fs::read(lab.dir.join("node/image").join(name)).unwrap();
        let image = Image {
            layer: read("layer.tar"),
            config: serde_json::from_slice(&read("config.json")).unwrap(),
        };
        let listener = lab.inside("edge", || TcpListener::bind("127.0.0.1:5000").unwrap());
        let is_up = Arc::new(AtomicBool::new(true));
        let registry = Self(is_up.clone());
        thread::spawn(move || {
            for stream in listener
                .incoming()
                .flatten()
                .take_while(|_| is_up.load(Relaxed))
            {
                let _ = image.serve(stream);
            }
        });
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

impl Image {
    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let (line, headers) = read_head(&mut BufReader::new(&stream))?;
        let path = line.split(' ').nth(1).unwrap_or_default();
        let (repository, wanted) = (path
            .split_once("/manifests/")
            .or(path.split_once("/blobs/")))
        .unwrap_or_default();
        let mut config = self.config.clone();
        config["author"] = repository.into();
        let config = config.to_string().into_bytes();
        let entry = |kind: &str, content: &[u8]| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(content), "size": content.len()});
        let layer = json!({"mediaType": "application/vnd.oci.image.layer.v1.tar", "digest": self.config["rootfs"]["diff_ids"][0], "size": self.layer.len()});
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": entry("config.v1+json", &config), "layers": [layer]});
        let manifest = manifest.to_string().into_bytes();
        let login = format!("Basic {}", BASE64_STANDARD.encode(LOGIN));
        let (status, body) = match wanted {
            _ if repository.contains("/private/")
                && headers.get("authorization") != Some(&login) =>
            {
                (
                    "401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"lab\"".into(),
                    &[][..],
                )
            }
            _ if path.contains("/manifests/") => (
                format!("200 OK\r\nDocker-Content-Digest: {}", digest(&manifest)),
                &manifest[..],
            ),
            _ if wanted == digest(&config) => ("200 OK".into(), &config[..]),
            _ => ("200 OK".into(), &self.layer[..]),
        };
        let length = body.len();
        write!(
            stream,
            "HTTP/1.1 {status}\r\nContent-Type: {MANIFEST}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
        )?;
        stream.write_all(if line.starts_with("HEAD") { &[] } else { body })
    }
}

fn digest(content: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, content);
    (hash.as_ref().iter()).fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}
