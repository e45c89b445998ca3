//! Values that are good one by one, but not together, or not on this host.

use std::net::{SocketAddr, TcpListener};

use nix::unistd::{AccessFlags, access};

use super::configured::CommandLine;
use super::keys::Values;
use crate::agent::Settings;
use crate::config::{Kubeconfig, Mistake, Setting};
use crate::enroll::Mode;

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The files may be meant for another host.
    Elsewhere,
    /// A command looks for the agent.
    Command,
    /// They are this node's, whose agent may be running.
    Node,
    Start,
}

struct Trial {
    keys: &'static [&'static str],
    problem: &'static str,
    /// It looks at the host, which may not be all there yet. So it is only for a value that has
    /// changed since the agent last worked.
    on_host: &'static [Occasion],
    /// Is given `None` if the values make no settings.
    fails: fn(Option<Settings>) -> bool,
}

const ANYWHERE: &[Occasion] = &[];
const ON_THE_NODE: &[Occasion] = &[Occasion::Node, Occasion::Start];
const NO_ADDRESS: &str = "this host has no such address";
const NO_PORT: &str = "the port is taken";

const TRIALS: [Trial; 9] = [
    Trial {
        keys: &["bootstrap-mode", "bootstrap-file", "join-token"],
        problem: "that bootstrap-mode needs bootstrap-file or join-token",
        on_host: ANYWHERE,
        fails: |settings| settings.is_none(),
    },
    Trial {
        keys: &["proxy-port", "serve-port"],
        problem: "proxy-port and serve-port must differ",
        on_host: ANYWHERE,
        fails: |settings| {
            settings.is_some_and(|it| {
                it.proxy_address == it.admin_address && it.proxy_address.port() > 0
            })
        },
    },
    Trial {
        keys: &["bind-proxy-address"],
        problem: NO_ADDRESS,
        on_host: ON_THE_NODE,
        fails: |settings| settings.is_some_and(|it| cannot_bind((it.proxy_address.ip(), 0).into())),
    },
    Trial {
        keys: &["bind-address"],
        problem: NO_ADDRESS,
        on_host: ON_THE_NODE,
        fails: |settings| settings.is_some_and(|it| cannot_bind((it.admin_address.ip(), 0).into())),
    },
    Trial {
        keys: &["proxy-port", "bind-proxy-address"],
        problem: NO_PORT,
        on_host: &[Occasion::Start],
        fails: |settings| settings.is_some_and(|it| cannot_bind(it.proxy_address)),
    },
    Trial {
        keys: &["serve-port", "bind-address"],
        problem: NO_PORT,
        on_host: &[Occasion::Start],
        fails: |settings| settings.is_some_and(|it| cannot_bind(it.admin_address)),
    },
    Trial {
        keys: &["kubeconfig", "context"],
        problem: "no usable kubeconfig is found by it",
        on_host: ON_THE_NODE,
        fails: |settings| {
            settings.map(|it| it.enroll).is_some_and(|it| {
                it.mode == Mode::KubeletCertificate
                    && Kubeconfig::load(&it.kubeconfig, it.context.as_deref()).is_err()
            })
        },
    },
    Trial {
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
    Trial {
        keys: &["root-dir"],
        problem: "there is no such directory",
        on_host: &[Occasion::Command],
        fails: |settings| settings.is_some_and(|it| !it.store.root_dir.is_dir()),
    },
];

fn cannot_bind(address: SocketAddr) -> bool {
    TcpListener::bind(address).is_err()
}

/// Puts the last good values back wherever they pass a trial that the new ones fail.
pub fn run(
    line: &CommandLine,
    values: &mut Values,
    last_good: Option<&Values>,
    occasion: Occasion,
) -> Vec<Mistake> {
    let mut mistakes = Vec::new();
    let is_due = |trial: &&Trial| {
        trial.on_host.is_empty() || (trial.on_host.contains(&occasion) && last_good.is_some())
    };
    for trial in TRIALS.iter().filter(is_due) {
        let fails = |values: &Values| {
            (trial.fails)((line.with(values).ok()).and_then(|flags| flags.into_settings().ok()))
        };
        let (mut before, mut blamed) = (values.clone(), Vec::new());
        for key in trial.keys.iter().filter(|key| !line.sets(key)) {
            let good = last_good.and_then(|good| good.get(*key));
            let now = values.get(*key);
            if now.map(|now| &now.value) != good.map(|good| &good.value) {
                before.remove(*key);
                before.extend(good.map(|good| (good.key.clone(), good.clone())));
                // The mistake may be that the line is gone.
                let gone = good.cloned().map(|good| Setting { line: 0, ..good });
                let setting = now.cloned().or(gone);
                blamed.extend(setting.map(|it| Mistake::new(&it, key, trial.problem)));
            }
        }
        if !blamed.is_empty() && fails(values) && !fails(&before) {
            *values = before;
            mistakes.append(&mut blamed);
        }
    }
    mistakes
}
