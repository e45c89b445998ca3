use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;

use super::disk::Disk;
use super::trace::{Step, Tracer};
use super::workload::{JOURNALED, RECORDING, Recording};
use super::{listed, seed, setting, share_out};
use crate::harness::agent::{Agent, authority_in};
use crate::harness::pki::Credential;
use crate::harness::signer::{APPROVED, Signer};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::joining;
use crate::pod_tokens::{request_token_from, token_in};

/// What the agent's clients have been given so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Shown {
    /// Of the pods and of the Secret.
    versions: [Option<u64>; 2],
    token: Option<usize>,
    journaled: Option<u64>,
    authority: bool,
}

impl Shown {
    fn note(&mut self, step: &Step, tokens: &[String]) {
        let Step::Output(text) = step else { return };
        let versions = text.split(r#""resourceVersion":""#).skip(1);
        let newest = versions
            .filter_map(|rest| rest.split('"').next()?.parse().ok())
            .max();
        let marks = [r#""kind":"Pod"#, r#""name":"db""#];
        for (shown, mark) in self.versions.iter_mut().zip(marks) {
            if text.contains(mark) {
                *shown = newest.max(*shown);
            }
        }
        self.token = self
            .token
            .max(tokens.iter().rposition(|token| text.contains(token)));
        let taken = text
            .split_once(&format!(r#""{JOURNALED}":""#))
            .filter(|_| text.contains("200 OK"));
        self.journaled = self
            .journaled
            .max(taken.and_then(|(_, rest)| rest.split('"').next()?.parse().ok()));
        self.authority |= text.contains("serving pods");
    }
}

/// `count` steps to cut after, in order: all of them several times if that is enough, else some of
/// each part. The moments after a client was given something new come on top.
fn moments(steps: &[Step], tokens: &[String], count: usize) -> Vec<(usize, Shown)> {
    let (mut shown, mut on_disk, mut news) = (Shown::default(), Vec::new(), Vec::new());
    for (index, step) in steps.iter().enumerate() {
        let before = shown;
        shown.note(step, tokens);
        match step {
            Step::Output(_) if shown == before => {}
            Step::Output(_) => news.push((index, shown)),
            _ => on_disk.push((index, shown)),
        }
    }
    println!(
        "{} writes, syncs and renames; {} deliveries",
        on_disk.len(),
        news.len()
    );
    let mut rng = Rng::with_seed(seed());
    let picks = (0..count).map(|cut| (cut * on_disk.len() + rng.usize(..on_disk.len())) / count);
    let picks: Vec<_> = match count >= on_disk.len() {
        true => (0..count).map(|cut| cut * on_disk.len() / count).collect(),
        false => picks.collect(),
    };
    news.extend(picks.into_iter().map(|pick| on_disk[pick]));
    news.sort_by_key(|moment| moment.0);
    news
}

/// Starts an agent after each cut, and has `examine` look at it.
fn cut_at(
    site: &Site,
    steps: &[Step],
    moments: &[(usize, Shown)],
    examine: impl Fn(&mut Agent, Shown, &str) + Sync,
) {
    share_out(site, moments.len(), |agent, cuts| {
        let (mut disk, mut taken) = (Disk::new(), 0);
        for cut in cuts {
            let (step, shown) = moments[cut];
            steps[taken..=step].iter().for_each(|step| disk.take(step));
            taken = step + 1;
            agent.kill();
            disk.cut(&agent.root, &mut Rng::with_seed(seed() << 32 | cut as u64));
            let case = format!("seed {}, cut {cut} after step {step}, {shown:?}", seed());
            examine(agent, shown, &case);
        }
    });
    println!("{} cuts", moments.len());
}

#[test]
fn after_any_power_cut_every_list_existed_and_nothing_shown_to_kubelet_is_lost() {
    let Recording {
        site,
        steps,
        anchor,
        tokens,
        authority,
        lists,
    } = &*RECORDING;
    let moments = moments(steps, tokens, setting("HOLDFAST_CUTS", 150));
    let last = moments.last().unwrap().1;
    assert!(last.versions.iter().all(Option::is_some) && last.authority);
    assert_eq!(last.token, Some(tokens.len() - 1));
    assert_eq!(last.journaled, Some(11));
    let served = [(); 4].map(|()| AtomicUsize::new(0));
    cut_at(site, steps, &moments, |agent, shown, case| {
        if shown.authority {
            assert_eq!(authority_in(&agent.root), *authority, "{case}");
        }
        agent.start();
        for (index, list) in lists.iter().enumerate() {
            let floor = shown.versions.get(index).copied().flatten();
            let Some(found) = listed(agent, &list.path) else {
                assert_eq!(floor, None, "{case}: {} is lost", list.path);
                continue;
            };
            assert!(
                list.had(&found, floor.unwrap_or(0)),
                "{case}: {found:.2000}"
            );
            served[index].fetch_add(1, Relaxed);
        }
        if let Some(newest) = shown.token {
            let reply = request_token_from(&agent.client(), site, anchor, "");
            let known = tokens[newest..]
                .iter()
                .any(|token| token == token_in(&reply));
            assert!(known, "{case}: the token is lost");
        }
        if shown.journaled.is_some() {
            let node = agent.client().get(&site.node()).ok();
            let kept = node["metadata"]["annotations"][JOURNALED].as_str();
            assert!(
                kept.and_then(|it| it.parse().ok()) >= shown.journaled,
                "{case}: {kept:?}"
            );
        }
        // A file that was cut while it was being made held nothing yet.
        if shown.versions[0].is_some() {
            assert!(!agent.log().contains("damaged"), "{case}");
        }
    });
    println!("lists served: {served:?}");
    assert!(
        served
            .iter()
            .all(|count| count.load(Relaxed) > moments.len() / 4)
    );
}

#[test]
fn after_any_power_cut_a_node_that_had_joined_has_a_whole_certificate() {
    let mut site = joining::site();
    let kubeconfig = joining::bootstrap_kubeconfig(&site, &Signer::shared().token(APPROVED));
    fs::write(joining::bootstrap_file(&mut site), kubeconfig).unwrap();
    let tracer = Tracer::attach(&mut site.agent);
    site.agent.start();
    eventually("it has renewed twice", || {
        site.agent.log().matches("new credentials").count() >= 2
    });
    let steps = tracer.finish(&mut site.agent);

    let moments = moments(
        &steps,
        &[],
        steps.len() * setting("HOLDFAST_CUTS", 1).div_ceil(10_000),
    );
    assert!(moments.last().unwrap().1.authority);
    cut_at(&site, &steps, &moments, |agent, shown, case| {
        let pem = agent.root.join("pki/yurthub-current.pem");
        // Pods are served only once the node has joined.
        assert!(pem.is_symlink() || !shown.authority, "{case}: it is lost");
        if pem.is_symlink() {
            let own = agent.root.join("yurthub.conf");
            let parsed = fs::read(own).map(|own| serde_json::from_slice::<serde_json::Value>(&own));
            assert!(matches!(parsed, Ok(Ok(_))) && pem.exists(), "{case}");
            // This fails unless the key fits the certificate.
            Credential {
                certificate: pem.clone(),
                key: pem,
                authority: agent.root.join("pki/ca.crt"),
            }
            .client_tls();
        }
    });
}
