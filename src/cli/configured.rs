//! The command line, filled up from the config files.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};

use super::commands::Command;
use super::filters::any_filter_name;
use super::flags::Flags;
use super::keys;
use super::rules::{self, Purpose};
use super::values::Values;
use crate::compat::yurthub::flags as yurthub;
use crate::config::{Configuration, LastGood, Setting, Validation, read_settings};
use crate::store::Store;
use crate::telemetry::text::plain;

/// The arguments as typed, which override every file.
pub struct CommandLine {
    arguments: Vec<OsString>,
    /// The keys that it sets.
    typed: Vec<String>,
}

impl CommandLine {
    pub fn parse(mut arguments: Vec<OsString>) -> Result<Self, clap::Error> {
        yurthub::respell(&mut arguments);
        let mut command = command_for(&arguments);
        let matches = command.try_get_matches_from_mut(&arguments)?;
        let is_typed = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
        let typed = command
            .get_arguments()
            .filter(|flag| !["help", "version"].contains(&flag.get_id().as_str()))
            .filter(|flag| is_typed(flag.get_id().as_str()))
            .filter_map(|flag| Some(flag.get_long()?.to_owned()))
            .collect();
        Ok(Self { arguments, typed })
    }

    pub fn sets(&self, key: &str) -> bool {
        self.typed.iter().any(|typed| typed == key)
    }

    pub fn with(&self, values: &Values) -> Result<Flags, clap::Error> {
        let command = command_for(&self.arguments);
        let configured: Vec<_> = (values.all().iter())
            .filter(|setting| !self.sets(&setting.key))
            .filter_map(|setting| keys::argument(&command, setting))
            .collect();
        let (mut arguments, start) = (self.arguments.clone(), self.arguments.len().min(1));
        arguments.splice(start..start, configured);
        let matches = command.try_get_matches_from(&arguments)?;
        let mut flags = Flags::from_arg_matches(&matches)?;
        flags.remarks = yurthub::remarks(&matches);
        flags.remarks.extend(flags.filters.remarks());
        flags.as_yurthub = yurthub::is_named(&arguments);
        flags.kubeconfig_typed = self.sets("kubeconfig");
        Ok(flags)
    }

    /// The values that apply, and the mistakes that the files hold.
    pub fn validate(
        &self,
        settings: &[Setting],
        last_good: Option<&Values>,
        purpose: Purpose,
    ) -> (Values, Validation) {
        let (mut values, mut mistakes) = keys::resolve(settings, last_good);
        let node_name = match self.sets("node-name") {
            true => self.with(&values).ok().map(|flags| Setting {
                file: "the command line".into(),
                line: 0,
                key: "node-name".into(),
                value: Ok(flags.node_name.unwrap_or_default()),
            }),
            false => values.get("node-name").cloned(),
        };
        mistakes.extend(rules::run(self, &mut values, last_good, purpose));
        let validation = Validation {
            mistakes,
            node_name,
        };
        (values, validation)
    }
}

/// Fails for a wrong argument, and for a mistake in the files at an agent's first start.
pub fn parse(arguments: Vec<OsString>) -> Result<Flags, clap::Error> {
    let line = CommandLine::parse(arguments)?;
    let typed = line.with(&Values::default())?;
    let purpose = match &typed.command {
        // kubelet must start even when the config is broken.
        Some(Command::Kubelet(kubelet)) if kubelet.is_standalone() => return Ok(typed),
        Some(Command::Config(_)) => Purpose::CheckNode,
        Some(_) => Purpose::Command,
        None => Purpose::Start,
    };
    let (file, must_exist) = (typed.config, line.sets("config"));
    let settings = read_settings(&file, must_exist);

    // The line that names the root directory may be the broken one, but the unit's state directory links to
    // it.
    let state = match purpose {
        _ if line.sets("root-dir") => None,
        Purpose::Start => std::env::var_os("STATE_DIRECTORY").map(PathBuf::from),
        _ => Some(typed.root_dir),
    };
    let named = line.with(&keys::resolve(&settings, None).0)?.root_dir;
    let found = LastGood::find(state.as_deref(), &named);
    let has_worked = !matches!(found, Ok(None)) || Store::node_of(&named).is_some();
    let is_readable = found.is_ok();
    let last_good = found.ok().flatten();
    // They are validated again, since another release may have written them.
    let last_good = last_good.map(|settings| keys::resolve(&settings, None).0);

    let (values, validation) = line.validate(&settings, last_good.as_ref(), purpose);
    if purpose == Purpose::Start && !has_worked && !validation.mistakes.is_empty() {
        let mistakes = validation.mistakes.iter().map(|it| plain(&it.to_string()));
        let message = mistakes.collect::<Vec<_>>().join("\n       ") + "\n";
        return Err(clap::Error::raw(ErrorKind::InvalidValue, message));
    }
    let mut flags = line.with(&values)?;

    // If the last good values could not be read, only a config without mistakes may overwrite them.
    let applied = (is_readable || validation.mistakes.is_empty()).then(|| LastGood {
        settings: values.all().into(),
        root: flags.root_dir.clone(),
        state,
    });
    let read = move || read_settings(&file, must_exist);
    let again =
        move |settings: &[Setting]| line.validate(settings, Some(&values), Purpose::CheckNode).1;
    let configuration =
        Configuration::new(has_worked, applied, (settings, validation), read, again);
    flags.configuration = Arc::new(configuration);
    Ok(flags)
}

/// Under yurthub's name the flags are read as it reads them.
fn command_for(arguments: &[OsString]) -> clap::Command {
    let command = yurthub::adapt(Flags::command(), arguments);
    match yurthub::is_named(arguments) {
        true => command.mut_arg("disabled_resource_filters", |flag| {
            flag.value_parser(any_filter_name)
        }),
        false => command,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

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
        assert_eq!((ports, settings.allowed_peers.len()), ([1, 3], 2));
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
            "h.conf, line 2: cache-sise: there is no such key; the nearest is cache-size",
            "line 4: lb-mode: write one of rr, priority",
            "line 5: proxy-port: write a number from 0 to 65535",
            "line 6: help: there is no such key",
        ] {
            assert!(error.contains(part), "{part}: {error}");
        }
        assert!(settings(&[("h.conf", content)], &["kubelet", "detach"]).is_ok());
        assert!(settings(&[], &[]).err().unwrap().contains("cannot read"));
    }
}
