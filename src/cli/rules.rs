//! Rules for values that are valid one by one, but not together or not on this host.

use std::net::{SocketAddr, TcpListener};

use nix::unistd::{AccessFlags, access};

use super::configured::CommandLine;
use super::values::Values;
use crate::agent::Settings;
use crate::config::{Kubeconfig, Mistake, Setting};
use crate::enroll::Mode;
use crate::host::fd_store;
use crate::host::k0s;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// `config check FILE`: the files may be meant for another host.
    CheckFiles,
    /// Any other command, which only needs to find the agent.
    Command,
    /// A check of this node's own files, while its agent may be running.
    CheckNode,
    Start,
}

struct Rule {
    keys: &'static [&'static str],
    problem: &'static str,
    /// When to run a rule that inspects the host. The host may still be booting, so such a rule applies only
    /// to a value that has changed since the agent last worked.
    on_host: &'static [Purpose],
    /// The argument is `None` if the values do not make valid settings.
    fails: fn(Option<Settings>) -> bool,
}

const ANYWHERE: &[Purpose] = &[];
const ON_THE_NODE: &[Purpose] = &[Purpose::CheckNode, Purpose::Start];
const NO_ADDRESS: &str = "this host has no such address";
const NO_PORT: &str = "the port is taken";

const RULES: [Rule; 9] = [
    Rule {
        keys: &["bootstrap-mode", "bootstrap-file", "join-token"],
        problem: "that bootstrap-mode needs bootstrap-file or join-token",
        on_host: ANYWHERE,
        fails: |settings| settings.is_none(),
    },
    Rule {
        keys: &["proxy-port", "serve-port"],
        problem: "proxy-port and serve-port must differ",
        on_host: ANYWHERE,
        fails: |settings| {
            settings.is_some_and(|it| {
                it.proxy_address == it.admin_address && it.proxy_address.port() > 0
            })
        },
    },
    Rule {
        keys: &["bind-proxy-address"],
        problem: NO_ADDRESS,
        on_host: ON_THE_NODE,
        fails: |settings| settings.is_some_and(|it| cannot_bind((it.proxy_address.ip(), 0).into())),
    },
    Rule {
        keys: &["bind-address"],
        problem: NO_ADDRESS,
        on_host: ON_THE_NODE,
        fails: |settings| settings.is_some_and(|it| cannot_bind((it.admin_address.ip(), 0).into())),
    },
    Rule {
        keys: &["proxy-port", "bind-proxy-address"],
        problem: NO_PORT,
        on_host: &[Purpose::Start],
        fails: |settings| settings.is_some_and(|it| cannot_bind(it.proxy_address)),
    },
    Rule {
        keys: &["serve-port", "bind-address"],
        problem: NO_PORT,
        on_host: &[Purpose::Start],
        fails: |settings| settings.is_some_and(|it| cannot_bind(it.admin_address)),
    },
    Rule {
        keys: &["kubeconfig", "context"],
        problem: "no usable kubeconfig is found by it",
        on_host: ON_THE_NODE,
        fails: |settings| {
            settings.map(|it| it.enroll).is_some_and(|it| {
                it.mode == Mode::KubeletCertificate
                    && Kubeconfig::load(&k0s::direct(&it.kubeconfig), it.context.as_deref())
                        .is_err()
            })
        },
    },
    Rule {
        keys: &["root-dir"],
        problem: "the agent cannot write to that directory",
        on_host: ON_THE_NODE,
        fails: |settings| {
            settings.is_some_and(|it| {
                let nearest = it.store.root_dir.ancestors().find(|path| path.exists());
                nearest.is_some_and(|at| !at.is_dir() || access(at, AccessFlags::W_OK).is_err())
            })
        },
    },
    Rule {
        keys: &["root-dir"],
        problem: "there is no such directory",
        on_host: &[Purpose::Command],
        fails: |settings| settings.is_some_and(|it| !it.store.root_dir.is_dir()),
    },
];

fn cannot_bind(address: SocketAddr) -> bool {
    !fd_store::has(address) && TcpListener::bind(address).is_err()
}

/// Restores the last good values wherever they pass a rule that the new ones fail.
pub fn run(
    line: &CommandLine,
    values: &mut Values,
    last_good: Option<&Values>,
    purpose: Purpose,
) -> Vec<Mistake> {
    let mut mistakes = Vec::new();
    let is_due = |rule: &&Rule| {
        rule.on_host.is_empty() || (rule.on_host.contains(&purpose) && last_good.is_some())
    };
    for rule in RULES.iter().filter(is_due) {
        let fails = |values: &Values| {
            (rule.fails)((line.with(values).ok()).and_then(|flags| flags.into_settings().ok()))
        };
        let (mut before, mut blamed) = (values.clone(), Vec::new());
        for key in rule.keys.iter().filter(|key| !line.sets(key)) {
            let good = last_good.and_then(|good| good.get(key));
            let now = values.get(key);
            if now.map(|now| &now.value) != good.map(|good| &good.value) {
                match good {
                    Some(good) => before.set(good),
                    None => before.remove(key),
                }
                // The mistake may be that the line is gone.
                let gone = good.cloned().map(|good| Setting { line: 0, ..good });
                let setting = now.cloned().or(gone);
                blamed.extend(setting.map(|it| Mistake::new(&it, key, rule.problem)));
            }
        }
        if !blamed.is_empty() && fails(values) && !fails(&before) {
            *values = before;
            mistakes.append(&mut blamed);
        }
    }
    mistakes
}
