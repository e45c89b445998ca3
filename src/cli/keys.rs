//! Validates each line of the config files by itself, and decides what applies in place of a bad one.

use std::error::Error;
use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Command, CommandFactory, FromArgMatches};

use super::flags::Flags;
use super::values::Values;
use crate::config::{Mistake, Setting};
use crate::upstream::{Endpoint, Proxies};

/// The flags that a file can set.
pub fn settable(command: &Command) -> impl Iterator<Item = &Arg> {
    let excluded = |flag: &Arg| ["config", "help", "version"].contains(&flag.get_id().as_str());
    command
        .get_arguments()
        .filter(move |flag| !excluded(flag) && !flag.is_hide_set())
}

fn flag<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    settable(command).find(|flag| flag.get_long() == Some(key))
}

fn takes(flag: &Arg, kind: &str) -> bool {
    let mut names = flag.get_value_names().into_iter().flatten();
    names.any(|name| name == kind)
}

/// `None` for an empty value, which brings back the default.
pub fn argument(command: &Command, setting: &Setting) -> Option<OsString> {
    let Setting { file, key, .. } = setting;
    let value = (setting.value.as_ref().ok()).filter(|value| !value.is_empty())?;
    let mut argument = OsString::from(format!("--{key}="));
    if flag(command, key).is_some_and(|flag| takes(flag, "FILE") || takes(flag, "DIR")) {
        // The agent and the commands start in different directories.
        argument.push(file.parent().unwrap_or(file).join(value));
    } else {
        argument.push(value);
    }
    Some(argument)
}

/// Later lines beat earlier ones, and a bad line stands for the last good value of what it may set.
pub fn resolve(settings: &[Setting], last_good: Option<&Values>) -> (Values, Vec<Mistake>) {
    let (mut values, mut mistakes) = (Values::default(), Vec::new());
    if settings.is_empty() {
        return (values, mistakes);
    }
    let mut command = Flags::command();
    for setting in settings {
        let Err((mistake, intended)) = check_line(&mut command, setting) else {
            values.set(setting);
            continue;
        };
        mistakes.push(mistake);
        for good in last_good.into_iter().flat_map(Values::all) {
            let key = &good.key;
            let was_here = good.file.starts_with(&setting.file);
            let still_set = values.get(key).is_some_and(|now| now.file == good.file);
            let applies = match &intended {
                IntendedKey::Known => *key == setting.key && (was_here || !still_set),
                IntendedKey::Nearest(near) => near.as_ref() == Some(key) && was_here && !still_set,
                IntendedKey::Anything => was_here && !still_set,
            };
            if applies {
                values.set(good);
            }
        }
    }
    (values, mistakes)
}

/// Which key a bad line was meant to set.
enum IntendedKey {
    /// The line's key is valid.
    Known,
    /// The line's key is unknown, and this is the most similar one.
    Nearest(Option<String>),
    Anything,
}

fn check_line(command: &mut Command, setting: &Setting) -> Result<(), (Mistake, IntendedKey)> {
    let key = &setting.key;
    let (shown, problem, intended) = match (flag(command, key).is_some(), &setting.value) {
        (true, Ok(_)) => match refusal(command, setting) {
            None => return Ok(()),
            Some(problem) => (&key[..], problem, IntendedKey::Known),
        },
        (true, Err(problem)) => (&key[..], problem.clone(), IntendedKey::Known),
        (false, Err(problem)) => ("", problem.clone(), IntendedKey::Anything),
        (false, Ok(value)) => {
            let near = nearest(command, key);
            let hint = near.iter().map(|near| format!("; the nearest is {near}"));
            let problem = format!("there is no such key{}", hint.collect::<String>());
            let shown = if may_be_a_token(key, value) { "" } else { key };
            (shown, problem, IntendedKey::Nearest(near))
        }
    };
    Err((Mistake::new(setting, shown, problem), intended))
}

/// A token alone on its line reads as a key if it ends in base64's `=`.
fn may_be_a_token(key: &str, value: &str) -> bool {
    let is_padded = value.chars().all(|c| c == '=');
    let is_words = key.contains('-') && key.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    key.len() > 48 || key.matches(char::is_numeric).count() > 2 || (is_padded && !is_words)
}

fn nearest(command: &mut Command, key: &str) -> Option<String> {
    let key = key.to_ascii_lowercase().replace('_', "-");
    if flag(command, &key).is_some() {
        return Some(key);
    }
    let refusal = command.try_get_matches_from_mut(["holdfast", &format!("--{key}=")]);
    let near = refusal.err()?.get(ContextKind::SuggestedArg)?.to_string();
    Some(near.replace("--", "")).filter(|near| flag(command, near).is_some())
}

/// Why the agent would not start with this value, in words that quote nothing of it.
fn refusal(command: &mut Command, setting: &Setting) -> Option<String> {
    let argument = argument(command, setting)?;
    let is_port = flag(command, &setting.key).is_some_and(|flag| takes(flag, "PORT"));
    let matches = command.try_get_matches_from_mut(["holdfast".into(), argument]);
    let flags = match matches.and_then(|matches| Flags::from_arg_matches(&matches)) {
        Ok(flags) => flags,
        Err(_) if is_port => return Some("write a number from 0 to 65535".into()),
        Err(refusal) => {
            let choices = refusal.get(ContextKind::ValidValue);
            let choices = choices.map(|choices| format!("write one of {choices}"));
            let cause = refusal.source().map(ToString::to_string).or(choices);
            return Some(cause.unwrap_or_else(|| ErrorKind::InvalidValue.to_string()));
        }
    };
    let settings = match flags.into_settings() {
        Ok(settings) => settings,
        // Only an error of the form `--flag: cause` counts. Others ask for a setting that another line may
        // have.
        Err(cause) => return Some(cause.split_once(": ")?.1.into()),
    };
    let is_no_url = |url: &String| Endpoint::new(url, None, &Proxies::default()).is_err();
    let is_odd = |c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c);
    if settings.enroll.servers.iter().any(is_no_url) {
        Some("write https URLs like https://host:6443, separated by commas".into())
    } else if (settings.edge.render.pool).is_some_and(|name| name.contains(is_odd)) {
        Some("a pool's name has only ASCII letters, digits, `-`, `_` and `.`".into())
    } else {
        None
    }
}
