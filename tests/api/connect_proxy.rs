//! An HTTP proxy that tunnels every CONNECT to one address, and remembers what it was asked.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::harness::http::{Headers, read_head};

pub struct ConnectProxy {
    pub address: SocketAddr,
    pub requests: Mutex<Vec<(String, Headers)>>,
}

impl ConnectProxy {
    pub fn to(target: SocketAddr) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let proxy = Arc::new(Self {
            address,
            requests: Mutex::default(),
        });
        let handle = proxy.clone();
        thread::spawn(move || {
            for near in listener.incoming() {
                let proxy = proxy.clone();
                thread::spawn(move || proxy.tunnel(&near?, &TcpStream::connect(target)?));
            }
        });
        handle
    }

    fn tunnel(&self, mut near: &TcpStream, far: &TcpStream) -> io::Result<()> {
        let head = read_head(&mut BufReader::new(near))?;
        self.requests.lock().unwrap().push(head);
        near.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
        thread::scope(|scope| {
            for (mut from, mut to) in [(near, far), (far, near)] {
                scope.spawn(move || {
                    let _ = io::copy(&mut from, &mut to);
                    to.shutdown(Shutdown::Both)
                });
            }
        });
        Ok(())
    }
}
