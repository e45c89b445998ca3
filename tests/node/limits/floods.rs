//! The ways in which one pod can ask for too much. Each checks how it is refused.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};

use futures_util::future::join_all;
use hyper::Response;
use hyper::body::Incoming;
use nix::unistd::{Uid, setfsuid};
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::full_node::WATCHES;
use super::pod::{Pod, text};
use crate::harness::agent::BINARY;
use crate::harness::objects::{config_map, items, noise};
use crate::harness::process::{command, output};
use crate::harness::site::Site;
use crate::harness::wait::eventually;

/// Nearly all that a ConfigMap may hold.
pub const LARGE: usize = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub enum Flood {
    Connections,
    PlainConnections,
    Watches,
    UnreadGets,
    UnreadLists,
    Questions,
    LongQuestions,
    Data,
}

pub struct Greedy<'a> {
    pub site: &'a Site,
    pub pod: Pod,
    pub asked: usize,
}

impl Greedy<'_> {
    pub const FLOODS: [Flood; 8] = [
        Flood::Connections,
        Flood::PlainConnections,
        Flood::Watches,
        Flood::UnreadGets,
        Flood::UnreadLists,
        Flood::Questions,
        Flood::LongQuestions,
        Flood::Data,
    ];

    /// `at_worst` is called while the pod holds all that it could get.
    pub async fn flood(&mut self, flood: Flood, at_worst: impl Fn()) {
        match flood {
            Flood::Connections => self.connections(at_worst).await,
            Flood::PlainConnections => self.plain_connections(at_worst),
            Flood::Watches => self.watches(at_worst).await,
            Flood::UnreadGets => self.unread_gets(at_worst).await,
            Flood::UnreadLists => self.unread_lists(at_worst).await,
            Flood::Questions => self.questions(700, "small", 0).await,
            Flood::LongQuestions => self.questions(300, "small", 7000).await,
            Flood::Data => self.questions(10, "large", 0).await,
        }
    }

    /// A list of one ConfigMap that nobody has asked for before.
    fn new_question(&mut self, name: &str, padding: usize) -> String {
        self.asked += 1;
        let padding = "%2C%21padding".repeat(padding / 13);
        let list = self.site.only("configmaps", name);
        format!("{list}&labelSelector=%21n{}{padding}", self.asked)
    }

    async fn connections(&self, at_worst: impl Fn()) {
        let unfinished = format!("GET / HTTP/1.1\r\npadding: {}", "x".repeat(30_000));
        let mut open = Vec::new();
        for _ in 0..200 {
            open.extend(self.pod.dial("http/1.1").await);
        }
        // Those of an earlier flood may still be closing.
        assert!((64..=128).contains(&open.len()), "{}", open.len());
        for stream in &mut open {
            // Some are closed for what that takes.
            let _ = stream.write_all(unfinished.as_bytes()).await;
        }
        assert!(self.site.agent.log().contains("too many connections from"));
        at_worst();
    }

    /// As a pod with hostNetwork can. A socket belongs to the thread's file-system user.
    fn plain_connections(&self, at_worst: impl Fn()) {
        let agent = &self.site.agent;
        let root = setfsuid(Uid::from_raw(65534));
        // From an address that no other pod of the test has.
        let connect = |listener| [(); 300].map(|()| self.pod.connect_plain(listener));
        let open = [agent.proxy, agent.serve].map(connect);
        setfsuid(root);
        for streams in &open {
            let mut refusal = String::new();
            (&streams[299]).read_to_string(&mut refusal).unwrap();
            assert!(refusal.starts_with("HTTP/1.1 429"), "{refusal}");
            assert!(refusal.contains("too many connections"), "{refusal}");
        }
        open[0][0].set_nonblocking(true).unwrap();
        let waiting = open[0][0].peek(&mut [0]).unwrap_err();
        assert_eq!(waiting.kind(), ErrorKind::WouldBlock);
        agent.health().get("/v1/healthz").expect(200);
        at_worst();
    }

    /// Each on a view of its own, and all are sent megabytes that nobody reads.
    async fn watches(&mut self, at_worst: impl Fn()) {
        let site = self.site;
        site.set("watched", "");
        let paths = [(); 450].map(|()| self.new_question("watched", 0) + "&watch=true");
        // An identity has 3 MiB, and a request counts as 8 KiB and its head.
        let most = (3 << 20) / ((8 << 10) + paths[0].len() + self.pod.token.len());
        let replies = self.pod.stall(paths).await;
        let open = assert_refused(replies, "too many open requests").await;
        assert!((150..=most).contains(&open.len()), "{}", open.len());
        let before = site.link.bytes_down();
        site.set("watched", &"x".repeat(LARGE));
        eventually("many of the events have come", || {
            site.link.bytes_down() - before > (20 * LARGE) as u64
        });
        at_worst();
    }

    /// They are refused like the gets, unless the store has no room just now and they are forwarded.
    async fn unread_lists(&self, at_worst: impl Fn()) {
        let path = self.site.only("configmaps", "large") + "&resourceVersion=0";
        let replies = self.pod.stall(vec![path; 40]).await;
        let statuses = Vec::from_iter(replies.iter().map(|reply| reply.status().as_u16()));
        assert!(statuses.contains(&200), "{statuses:?}");
        assert!(statuses.iter().all(|status| matches!(status, 200 | 429)));
        at_worst();
    }

    async fn unread_gets(&self, at_worst: impl Fn()) {
        let path = self.site.path("configmaps/large");
        let replies = self.pod.stall(vec![path; 40]).await;
        let open = assert_refused(replies, "have not been read").await;
        assert!((1..=6).contains(&open.len()), "{}", open.len());
        at_worst();
    }

    /// Online every one of them is answered, stored or not.
    async fn questions(&mut self, count: usize, name: &str, padding: usize) {
        let at_once = if name == "large" { 2 } else { 50 };
        for _ in 0..count / at_once {
            let paths = (0..at_once).map(|_| self.new_question(name, padding));
            let paths: Vec<_> = paths.collect();
            let replies = self.pod.ask(paths).await;
            assert_eq!(replies.len(), at_once);
            for list in join_all(replies.into_iter().map(text)).await {
                let list = serde_json::from_str(&list).unwrap();
                assert_eq!(items(&list).len(), 1, "{list}");
            }
        }
        let store = &status(self.site)["store"];
        let entries = store["entries"].as_u64().unwrap() as usize;
        assert!(entries < WATCHES + 20 + 512, "{store}");
    }

    /// Whether the agent has let go of the last flood.
    pub async fn is_served(&self) -> bool {
        let Ok(_) = self.pod.dial("h2").await else {
            return false;
        };
        let replies = self.pod.ask(vec!["/version".to_owned(); 10]).await;
        replies.iter().all(|reply| reply.status() == 200)
    }
}

pub fn prepare(site: &Site) {
    site.create("configmaps", &config_map("large", &noise(LARGE)));
    site.set("small", "");
}

fn status(site: &Site) -> Value {
    let mut status = command(BINARY);
    status.args(["status", "--output=json", "--root-dir"]);
    serde_json::from_str(&output(status.arg(&site.agent.root))).unwrap()
}

/// Some must have been refused, and told why. Returns the others.
async fn assert_refused(replies: Vec<Response<Incoming>>, why: &str) -> Vec<Response<Incoming>> {
    let (open, refused): (Vec<_>, Vec<_>) =
        replies.into_iter().partition(|reply| reply.status() == 200);
    let mut reasons = BTreeSet::new();
    for refusal in refused {
        assert_eq!(refusal.status(), 429);
        assert_eq!(refusal.headers()["retry-after"], "1");
        reasons.insert(text(refusal).await);
    }
    assert!(
        reasons.iter().any(|reason| reason.contains(why)),
        "nothing was refused for {why:?}: {} are open, and the others got {reasons:?}",
        open.len()
    );
    open
}
