//! What it takes to start with yurthub's arguments, and under its name.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

use super::import;
use crate::config::flag_values::{optional_path, switches};
use crate::config::namespace_name;

const LEASE: &str = "kubelet renews its own Lease, and the link is watched with pings";
const LOG: &str = "see --log-level";
const PEERS: &str = "leader hubs are not used, and each node follows the API server itself";
const GONE: &str = "yurthub ignores it too";

/// yurthub's flags that mean nothing here, with the reason.
const IGNORED: [(&str, &str); 14] = [
    ("gc-frequency", "the replica holds no garbage"),
    ("heartbeat-failed-retry", LEASE),
    ("heartbeat-healthy-threshold", LEASE),
    ("heartbeat-interval-seconds", LEASE),
    ("heartbeat-timeout-seconds", LEASE),
    ("host-control-plane-address", "there is no local mode"),
    ("kubelet-health-grace-period", LEASE),
    ("log-flush-frequency", "the log is not buffered"),
    ("max-requests-in-flight", GONE),
    ("min-request-timeout", "watches need not end offline"),
    ("multiplexer-port", PEERS),
    ("node-ip", PEERS),
    ("v", LOG),
    ("vmodule", LOG),
];
const IGNORED_SWITCHES: [(&str, &str); 2] = [
    ("enable-iptables", GONE),
    ("profiling", "there are no Go profiles"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "In yurthub's place")]
pub struct YurthubFlags {
    /// Where the ConfigMap yurt-hub-cfg is
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = namespace_name)]
    pub namespace: String,
    /// yurthub's cache, to start from [default: /etc/kubernetes/cache/ under the name yurthub, else none]
    #[arg(long, value_name = "DIR", value_parser = optional_path)]
    disk_cache_path: Option<PathBuf>,
}

impl YurthubFlags {
    pub fn import(self, kubelet_root: PathBuf) -> Option<import::Settings> {
        Some(import::Settings {
            disk: self.disk_cache_path.filter(|path| *path != *"")?,
            kubelet_root,
        })
    }
}

pub fn is_named(arguments: &[OsString]) -> bool {
    let program = arguments.first().map(Path::new);
    program.and_then(Path::file_name) == Some("yurthub".as_ref())
}

/// Adds the flags that are only accepted. Under yurthub's name, also its defaults.
pub fn adapt(mut command: Command, arguments: &[OsString]) -> Command {
    let hidden = |name| Arg::new(name).long(name).hide(true);
    for (name, _) in IGNORED {
        let short = (name == "v").then_some('v');
        command = command.arg(hidden(name).short(short).allow_negative_numbers(true));
    }
    for (name, _) in IGNORED_SWITCHES {
        command = command.arg(switches(hidden(name).action(ArgAction::SetTrue)));
    }
    if !is_named(arguments) {
        return command;
    }
    // Go reads `--switch false` as the switch, turned on, and a word that it ignores. A first word
    // is still a command, so that a mistyped one does not start the agent.
    let first = arguments.get(1).map(|word| word.as_encoded_bytes());
    let stray = first.is_some_and(|word| word.starts_with(b"-"));
    command
        .mut_arg("root_dir", |flag| flag.default_value("/var/lib/yurthub"))
        .mut_arg("disk_cache_path", |flag| {
            flag.default_value("/etc/kubernetes/cache/")
        })
        .args(stray.then(|| Arg::new("stray").hide(true).action(ArgAction::Append)))
}

/// Go's `--version` and `--help` are switches like any other.
pub fn respell(arguments: &mut Vec<OsString>) {
    arguments.retain_mut(|argument| {
        let text = argument.to_string_lossy().to_ascii_lowercase();
        match text.split_once('=') {
            Some(("--version" | "--help", "0" | "f" | "false")) => return false,
            Some((flag @ ("--version" | "--help"), "1" | "t" | "true")) => *argument = flag.into(),
            _ => {}
        }
        true
    });
}

/// What the log is to say of the arguments that have no effect.
pub fn remarks(matches: &ArgMatches) -> Vec<String> {
    let given = IGNORED.iter().chain(&IGNORED_SWITCHES);
    let given =
        given.filter(|(name, _)| matches.value_source(name) == Some(ValueSource::CommandLine));
    let mut remarks: Vec<_> = given
        .map(|(name, reason)| format!("--{name} has no effect here: {reason}"))
        .collect();
    // Counted and not quoted, since one may be a token.
    if let Ok(Some(stray)) = matches.try_get_many::<String>("stray") {
        remarks.push(format!(
            "ignoring {} word(s) that follow no flag, as yurthub does; a switch is turned off as --name=false",
            stray.len()
        ));
    }
    remarks
}

#[cfg(test)]
mod tests {
    use crate::agent::Settings;
    use crate::cli::configured::parse;
    use crate::render::filter::Filter;

    const UNIT: &str = "--node-name=n1 --nodepool-name=p --server-addr=https://a:6443,https://b:6443 \
        --bootstrap-mode=kubeletcertificate --bind-address=127.0.0.1 --working-mode=edge \
        --namespace=kube-system --v=2";
    const CHART: &str = "--v=2 --bind-address=127.0.0.1 --server-addr=https://a:6443 --node-name=n1 \
        --nodepool-name= --bootstrap-file=/var/lib/yurthub/bootstrap-hub.conf --working-mode=edge \
        --namespace=openyurt --nodepool-name=p";
    const REST: &str = "--serve-port=1 --bind-proxy-address=127.0.0.2 --proxy-port=2 \
        --proxy-secure-port=3 --multiplexer-port=4 --node-ip=10.0.0.1 --dummy-if-name=d0 \
        --dummy-if-ip=169.254.9.9 --join-token=abcdef.0123456789abcdef --root-dir=/r \
        --discovery-token-ca-cert-hash=sha256:0000000000000000000000000000000000000000000000000000000000000000 \
        --hub-cert-organizations=a,b --disk-cache-path=/c --gc-frequency=-1 --lb-mode=priority \
        --heartbeat-interval-seconds=1 --heartbeat-timeout-seconds=1 --heartbeat-failed-retry=1 \
        --heartbeat-healthy-threshold=1 --kubelet-health-grace-period=1m30s \
        --min-request-timeout=30m0s --disabled-resource-filters=masterservice \
        --pool-scope-resources=/v1/nodes --host-control-plane-address=1.2.3.4:5 \
        --max-requests-in-flight=250 --vmodule=a=1,b=2 --log-flush-frequency=5s";

    fn start(line: &str) -> Result<(Settings, Vec<String>), String> {
        let flags = parse(line.split_whitespace().map(Into::into).collect());
        let mut flags = flags.map_err(|error| error.to_string())?;
        let remarks = std::mem::take(&mut flags.remarks);
        Ok((flags.into_settings()?, remarks))
    }

    #[test]
    fn every_argument_set_is_taken_in_both_spellings() {
        for (set, ignored) in [(UNIT, 1), (CHART, 1), (REST, 13)] {
            let spaced = set
                .split_whitespace()
                .map(|word| match word.ends_with('=') {
                    true => word.to_owned(),
                    false => word.replacen('=', " ", 1),
                });
            for set in [set.to_owned(), spaced.collect::<Vec<_>>().join(" ")] {
                for name in ["holdfast", "/usr/local/bin/yurthub"] {
                    let (_, remarks) = start(&format!("{name} {set}")).unwrap();
                    assert_eq!(remarks.len(), ignored, "{remarks:?}");
                }
            }
        }
        let present = start(&format!("yurthub {CHART}")).unwrap().0.edge.render;
        assert_eq!(present.pool.unwrap(), "p");
        assert_eq!(present.namespace, "openyurt");
    }

    #[test]
    fn the_name_decides_the_default_paths() {
        let paths = |line| {
            let (Settings { store, edge, .. }, _) = start(line).unwrap();
            (store.root_dir, edge.import.map(|import| import.disk))
        };
        let cache = Some("/etc/kubernetes/cache".into());
        assert_eq!(paths("./yurthub"), ("/var/lib/yurthub".into(), cache));
        assert_eq!(paths("yurthub --disk-cache-path=").1, None);
        assert_eq!(paths("holdfast"), ("/var/lib/holdfast".into(), None));
    }

    #[test]
    fn switches_and_lists_are_read_as_go_reads_them() {
        let dummy = |words| {
            let (settings, _) = start(&format!("yurthub {words}")).unwrap();
            settings.pods.interface.is_some()
        };
        for off in ["0", "f", "F", "false", "FALSE", "False"] {
            assert!(!dummy(format!("--enable-dummy-if --enable-dummy-if={off}")));
        }
        for on in ["", "=1", "=t", "=T", "=TRUE", " false"] {
            assert!(dummy(format!("--enable-dummy-if=0 --enable-dummy-if{on}")));
        }
        let others = "-v=2 -v 2 -v2 --profiling --enable-iptables=F --version=false --dummy-if-ip=";
        assert!(dummy(others.into()));
        let version = start("yurthub --version=true").err().unwrap();
        assert!(version.contains(env!("CARGO_PKG_VERSION")));

        let line = r#"yurthub --disabled-resource-filters="masterservice",retired
            --disabled-resource-filters= --disabled-resource-filters servicetopology
            --pool-scope-resources= --hub-cert-organizations= --bootstrap-file="#;
        let (settings, remarks) = start(line).unwrap();
        let runs = |filter| settings.edge.render.filters.contains(&filter);
        assert!(!runs(Filter::MasterService) && !runs(Filter::ServiceTopology));
        assert!(runs(Filter::InClusterConfig) && remarks[0].contains("retired"));
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_for_its_cause() {
        for (words, cause) in [
            (
                "--working-mode local --host-control-plane-address a:1",
                "local mode",
            ),
            ("--hub-cert-organizations=a,openyurt:tenant:b", "tenant"),
            ("--bootstrap-mode=token", "--bootstrap-file or --join-token"),
            ("--join-token=hunter2", "--join-token"),
            ("--discovery-token-ca-cert-hash=sha256:12", "64 hex digits"),
            ("stauts", "'status'"),
            ("--enable-coordinator", "unexpected argument"),
        ] {
            let error = start(&format!("yurthub {words}")).err().unwrap();
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
