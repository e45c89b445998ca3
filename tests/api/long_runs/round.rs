//! One round of all that a node goes through again and again, under names that it has never seen.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use hyper::Request;
use nix::libc::linger;
use nix::sys::socket::{setsockopt, sockopt};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::harness::http::{Client, query, trusting};
use crate::harness::metrics::Scrape;
use crate::harness::multiplexed::{Multiplexed, RUNTIME};
use crate::harness::objects::{name, noise, secret};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::pod_tokens::{add_pod_with_tokens, request_token, token_in};
use crate::services::{SERVICES, add_service};

/// Begins the name of everything that must leave the node.
pub const PASSING: &str = "passing";
/// How long the token of each round's new identity lasts. The server allows no less.
pub const STRANGER_TOKEN: Duration = Duration::from_secs(600);

pub struct Round<'a> {
    pub site: &'a Site,
    pub authority: &'a str,
    pub random: &'a mut fastrand::Rng,
}

impl Round<'_> {
    pub fn run(&mut self, with_outage: bool) {
        let (site, name) = (self.site, self.name());
        site.create("secrets", &secret(&name, &noise(4000)));
        let volumes = json!([{"name": "a", "secret": {"secretName": name}}]);
        site.add_pod(&format!("{name}-db"), json!({"volumes": volumes}));
        let pod = add_pod_with_tokens(site, &name);
        add_service(site, json!({"name": name}), json!({}));
        let mounted = site.only("secrets", &name);
        site.await_right(&mounted);
        let mut watch = site.local.watch(&mounted, "");
        watch.expect("ADDED", &name);
        request_token(site, &pod, "vault");
        let token = token_in(&request_token(site, &pod, "")).to_owned();
        // An identity of its own, which may read nothing.
        site.add_account(&name);
        let request = json!({"spec": {"expirationSeconds": STRANGER_TOKEN.as_secs()}});
        let issued = site.create(&format!("serviceaccounts/{name}/token"), &request);
        let stranger = site
            .local
            .bearer(issued["status"]["token"].as_str().unwrap());
        stranger.get(&site.path("configmaps")).refused(403);

        self.requests(&token, true);
        self.connections(&token);
        if with_outage {
            self.outage(&pod, &token);
        }

        drop(watch);
        site.remove_pod(&name);
        site.remove_pod(&format!("{name}-db"));
        for resource in ["secrets", "services", "serviceaccounts"] {
            let path = site.path(&format!("{resource}/{name}"));
            site.admin.delete(&path).ok();
        }
    }

    fn name(&mut self) -> String {
        format!("{PASSING}-{:x}", self.random.u64(..))
    }

    fn selected(&mut self, collection: &str) -> String {
        query(collection, &format!("labelSelector={}", self.name()))
    }

    fn requests(&mut self, token: &str, online: bool) {
        let site = self.site;
        let pods = Client::new(site.agent.secure, Some(trusting(self.authority)));
        let [found, absent, forged] = if online { [200, 404, 401] } else { [503; 3] };
        // Nobody lists all of the templates, which would settle these requests offline.
        let [config_maps, templates] = ["configmaps", "podtemplates"].map(|it| site.path(it));
        for client in [
            site.local.clone(),
            site.local.bearer(token),
            pods.bearer(token),
        ] {
            for _ in 0..5 {
                let client = client.with("user-agent", &self.name());
                client.get(&self.selected(&templates)).expect(found);
                let object = format!("{templates}/{}", self.name());
                client.get(&object).expect(absent);
                let resource = format!("/apis/{}/v1/{}", self.name(), self.name());
                client.get(&resource).expect(absent);
                client.post(&resource, &json!({})).expect(absent);
                client.bearer(&self.name()).get(&object).expect(forged);
            }
            if online {
                client.watch(&self.selected(&config_maps), "");
                client.watch(&self.selected(SERVICES), "");
            }
        }
    }

    /// Each stops somewhere in a request or its reply, and then is closed or reset.
    fn connections(&mut self, token: &str) {
        let agent = &self.site.agent;
        let config_maps = self.site.path("configmaps");
        let headers = format!("HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {token}\r\n");
        let requests = [
            format!("GET {config_maps} {headers}\r\n"),
            format!("GET {config_maps}?watch=true {headers}\r\n"),
            format!("POST {config_maps} {headers}content-length: 1000\r\n\r\n{{"),
            "POST /api/v1/nodes HTTP/1.1\r\nhost: a\r\ncontent-length: 1000\r\n\r\n{".into(),
        ];
        let mut sockets = Vec::new();
        for request in requests.iter().map(String::as_bytes) {
            for sent in [request, &request[..self.random.usize(..request.len())]] {
                let mut plain = self.connect(agent.proxy);
                plain.write_all(sent).unwrap();
                let mut secure = StreamOwned::new(self.handshake(), self.connect(agent.secure));
                secure.write_all(sent).unwrap();
                secure.flush().unwrap();
                if sent == request && sent.starts_with(b"GET") && self.random.bool() {
                    plain.read_exact(&mut [0]).unwrap();
                    secure.read_exact(&mut [0]).unwrap();
                }
                sockets.extend([plain, secure.sock]);
            }
        }
        let mut greeted = self.connect(agent.secure);
        self.handshake().write_tls(&mut greeted).unwrap();
        sockets.extend([greeted, self.connect(agent.serve)]);

        let streams = Multiplexed::new(agent.secure, Some(trusting(self.authority)));
        for collection in [&config_maps, SERVICES] {
            let request = Request::get(query(&self.selected(collection), "watch=true"));
            let request = request.header("authorization", format!("Bearer {token}"));
            let response = RUNTIME.block_on(streams.send(request.body(Bytes::new()).unwrap()));
            assert_eq!(response.unwrap().status(), 200);
        }
    }

    fn connect(&mut self, address: SocketAddr) -> TcpStream {
        let socket = TcpStream::connect(address).unwrap();
        let reset = linger {
            l_onoff: self.random.bool().into(),
            l_linger: 0,
        };
        setsockopt(&socket, sockopt::Linger, &reset).unwrap();
        socket.set_nodelay(true).unwrap();
        socket
    }

    fn handshake(&self) -> ClientConnection {
        let name = self.site.agent.secure.ip().into();
        ClientConnection::new(trusting(self.authority), name).unwrap()
    }

    fn outage(&mut self, pod: &Value, token: &str) {
        let site = self.site;
        // The log tells of the link only so often.
        let await_link = |up: bool| {
            eventually("the agent has noticed", || {
                let scrape = Scrape::of(&site.agent);
                scrape.sum("holdfast_link_up", "") == u64::from(up)
            })
        };
        site.link.reset();
        await_link(false);
        self.requests(token, false);
        let status = site.path(&format!("pods/{}/status", name(pod)));
        let moved = json!({"status": {"podIP": "10.0.0.9"}});
        let kubelet = site.local.with("user-agent", "kubelet");
        kubelet.patch(&status, &moved).ok();
        request_token(site, pod, &self.name());
        site.link.heal();
        await_link(true);
    }
}
