//! The command line, filled up from the config files.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use super::commands::Command;
use super::flags::Flags;
use super::yurthub;
use crate::config::{Setting, read_settings};
use crate::telemetry::text::plain;

pub fn parse(mut arguments: Vec<OsString>) -> Result<Flags, clap::Error> {
    yurthub::respell(&mut arguments);
    let mut command = yurthub::adapt(Flags::command(), &arguments);
    let matches = command.try_get_matches_from_mut(&arguments)?;
    let typed = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
    let flags = Flags::from_arg_matches(&matches)?;
    // The way back must stay open when the config is what has gone wrong.
    if matches!(&flags.command, Some(Command::Kubelet(kubelet)) if kubelet.detaches()) {
        return Ok(flags);
    }

    let (settings, mut faults) = read_settings(&flags.config, typed("config"));
    let mut configured = BTreeMap::new();
    for setting in &settings {
        let flag = settable(&command).find(|flag| flag.get_long() == Some(&setting.key));
        match argument(setting, flag) {
            Ok(_) if flag.is_some_and(|flag| typed(flag.get_id().as_str())) => {}
            Ok(argument) => drop(configured.insert(&setting.key, argument)),
            Err(fault) => faults.push(setting.fault(&fault)),
        }
    }
    if !faults.is_empty() {
        let faults: Vec<_> = faults.iter().map(|fault| plain(fault)).collect();
        let message = faults.join("\n       ") + "\n";
        return Err(clap::Error::raw(ErrorKind::InvalidValue, message));
    }
    let start = arguments.len().min(1);
    arguments.splice(start..start, configured.into_values().flatten());
    let mut flags = Flags::from_arg_matches(&command.try_get_matches_from(&arguments)?)?;
    flags.as_yurthub = yurthub::is_named(&arguments);
    flags.remarks = yurthub::remarks(&matches);
    flags.remarks.extend(flags.filters.remarks());
    flags.kubeconfig_typed = typed("kubeconfig");
    Ok(flags)
}

/// The flags that a file can set.
pub fn settable(command: &clap::Command) -> impl Iterator<Item = &Arg> {
    let excluded = |flag: &Arg| ["config", "help", "version"].contains(&flag.get_id().as_str());
    command
        .get_arguments()
        .filter(move |flag| !excluded(flag) && !flag.is_hide_set())
}

/// `None` for an empty value, which brings back the default.
fn argument(setting: &Setting, flag: Option<&Arg>) -> Result<Option<OsString>, String> {
    let Setting { key, value, .. } = setting;
    let mut argument = OsString::from(format!("--{key}="));
    let names = flag.and_then(Arg::get_value_names).unwrap_or_default();
    if names.iter().any(|name| name == "FILE" || name == "DIR") {
        // The agent and the commands start in different directories.
        argument.push(beside(&setting.file, value));
    } else {
        argument.push(value);
    }
    let refusal = Flags::try_parse_from(["holdfast".into(), argument.clone()]).err();
    let hint = |kind, lead: &str| {
        let hint = refusal.as_ref()?.get(kind)?.to_string().replace("--", "");
        (!hint.is_empty()).then(|| format!("{lead}{hint}"))
    };
    match (flag, &refusal) {
        (None, _) => Err(format!(
            "unknown key {key:?}{}",
            hint(ContextKind::SuggestedArg, "; the nearest is ").unwrap_or_default()
        )),
        _ if value.is_empty() => Ok(None),
        (_, None) => Ok(Some(argument)),
        (_, Some(refusal)) => {
            let cause = refusal.source().map(ToString::to_string);
            let cause = cause.or(hint(ContextKind::ValidValue, "write one of "));
            Err(format!(
                "{key} cannot be {value:?}: {}",
                cause.unwrap_or_else(|| refusal.kind().to_string())
            ))
        }
    }
}

fn beside(file: &Path, path: &str) -> PathBuf {
    file.parent().unwrap_or(file).join(path)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::agent::Settings;

    fn settings(files: &[(&str, &str)], typed: &[&str]) -> Result<Settings, String> {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("h.conf.d")).unwrap();
        for (name, content) in files {
            fs::write(directory.path().join(name), content).unwrap();
        }
        let config = format!("--config={}/h.conf", directory.path().display());
        let arguments = [&["holdfast", &config], typed].concat();
        parse(arguments.into_iter().map(Into::into).collect())
            .map_err(|error| error.to_string())
            .and_then(Flags::into_settings)
    }

    #[test]
    fn the_command_line_beats_later_files_which_beat_earlier_ones() {
        let files = [
            (
                "h.conf",
                "proxy-port=1\nserve-port=1\ncontext=x\nserver-addr=a,b\nkubeconfig=k",
            ),
            ("h.conf.d/20-b.conf", "serve-port=3\ncontext="),
            (
                "h.conf.d/10-a.conf",
                "serve-port=2\nlend-node-identity=7, pods",
            ),
            ("h.conf.d/30-c.conf.bak", "nonsense"),
            ("h.conf.d/._10-a.conf", "nonsense"),
        ];
        let settings = settings(&files, &["--server-addr=c"]).unwrap();
        let ports = [settings.proxy_address, settings.admin_address].map(|each| each.port());
        assert_eq!((ports, settings.borrowers.len()), ([1, 3], 2));
        let enroll = settings.enroll;
        assert_eq!((enroll.servers, enroll.context), (vec!["c".into()], None));
        assert!(enroll.may_wait && enroll.kubeconfig.is_absolute());
    }

    #[test]
    fn a_command_takes_the_root_directory_from_the_file_unless_it_is_typed() {
        for (typed, root) in [
            (&["status"][..], "/a"),
            (&["status", "--root-dir=/b"], "/b"),
        ] {
            let settings = settings(&[("h.conf", "root-dir = /a")], typed).unwrap();
            assert_eq!(settings.store.root_dir, Path::new(root));
        }
    }

    #[test]
    fn unknown_keys_and_wrong_values_are_all_refused_with_their_lines() {
        let content = "# a\ncache-sise = 1GB\n\nlb-mode = random\nproxy-port = 70000\nhelp = 1";
        let error = settings(&[("h.conf", content)], &[]).err().unwrap();
        for part in [
            "h.conf, line 2: unknown key \"cache-sise\"; the nearest is cache-size",
            "line 4: lb-mode cannot be \"random\": write one of rr, priority",
            "line 5: proxy-port cannot be \"70000\": 70000 is not in",
            "line 6: unknown key \"help\"",
        ] {
            assert!(error.contains(part), "{part}: {error}");
        }
        assert!(settings(&[("h.conf", content)], &["kubelet", "detach"]).is_ok());
        assert!(settings(&[], &[]).err().unwrap().contains("cannot read"));
    }
}
