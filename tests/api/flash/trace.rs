//! What an agent did to its files and told its clients, in order, as strace saw it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::agent::{Agent, words};
use crate::harness::scratch;
use crate::harness::wait::eventually;

const CALLS: &str = "/^(open|mkdir|rename|unlink|symlink|link)(at2?)?$,/^p?writev?(64|2)?$,sendto,sendmsg,ftruncate,fallocate,fsync,fdatasync";

/// Paths are relative to the root directory.
pub enum Step {
    /// Of a file that may exist, and whether it is emptied.
    Create(PathBuf, bool),
    MakeDirectory(PathBuf),
    Symlink(PathBuf, PathBuf),
    Rename(PathBuf, PathBuf),
    Remove(PathBuf),
    /// With no offset, at the end.
    Write(PathBuf, Option<usize>, Vec<u8>),
    Resize(PathBuf, usize),
    /// It has returned, and covers the steps before this one.
    Sync(PathBuf, usize),
    /// To a client or to the log. It counts from when the call began.
    Output(String),
}

pub struct Tracer {
    log: PathBuf,
    program: Vec<String>,
}

impl Tracer {
    /// From the agent's next start.
    pub fn attach(agent: &mut Agent) -> Self {
        fs::create_dir_all(&agent.root).unwrap();
        let (log, program) = (scratch::directory().join("trace"), agent.program.clone());
        let line = format!("strace -D -f -q -y -xx -s 16777216 -e trace={CALLS} -o");
        agent.program = [
            words(&line),
            vec![log.display().to_string()],
            program.clone(),
        ]
        .concat();
        Self { log, program }
    }

    pub fn finish(self, agent: &mut Agent) -> Vec<Step> {
        assert!(agent.terminate().success());
        agent.program = self.program;
        let mut log = String::new();
        eventually("strace has ended", || {
            log = fs::read_to_string(&self.log).unwrap();
            let first = log.split_whitespace().next().unwrap();
            let mut last = log.lines().rev().take(100);
            last.any(|line| line.starts_with(first) && line.ends_with("+++"))
        });
        parse(&log, &agent.root)
    }
}

fn parse(log: &str, root: &Path) -> Vec<Step> {
    let (mut steps, mut begun) = (Vec::new(), HashMap::new());
    for line in log.lines() {
        let (thread, line) = line.split_once(' ').unwrap();
        let line = line.trim_start();
        let (call, began) = match line.strip_prefix("<... ") {
            Some(_) => begun.remove(thread).unwrap(),
            None => {
                steps.extend(output(line, root));
                (line, steps.len())
            }
        };
        if line.ends_with("<unfinished ...>") {
            begun.insert(thread, (call, began));
        } else if let Some((_, result)) = line.rsplit_once(" = ")
            && !result.starts_with(['-', '?'])
        {
            steps.extend(change(call, result, began, root));
        }
    }
    steps
}

fn unescape(text: &str) -> Vec<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16).unwrap() as u8;
    let bytes = text.as_bytes().as_chunks::<4>().0.iter();
    bytes
        .map(|hex| digit(hex[2]) << 4 | digit(hex[3]))
        .collect()
}

fn strings(call: &str) -> impl Iterator<Item = Vec<u8>> {
    call.split('"').skip(1).step_by(2).map(unescape)
}

fn below(root: &Path, path: Vec<u8>) -> Option<PathBuf> {
    let path = PathBuf::from(String::from_utf8(path).ok()?);
    path.strip_prefix(root).ok().map(Into::into)
}

/// The file behind the first argument.
fn descriptor(call: &str, root: &Path) -> Option<PathBuf> {
    let path = call.split_once('<')?.1.split_once('>')?.0;
    below(root, unescape(path.starts_with("\\x").then_some(path)?))
}

fn output(call: &str, root: &Path) -> Option<Step> {
    let sends = call.starts_with("write") || call.starts_with("send");
    (sends && descriptor(call, root).is_none()).then(|| {
        let bytes: Vec<u8> = strings(call).flatten().collect();
        Step::Output(String::from_utf8_lossy(&bytes).into())
    })
}

fn change(call: &str, result: &str, began: usize, root: &Path) -> Option<Step> {
    let (name, arguments) = call.split_once('(')?;
    let path = |index| below(root, strings(arguments).nth(index)?);
    let file = || descriptor(call, root);
    let last_number = || {
        let last = arguments.rsplit_once(", ").unwrap().1;
        last.split([')', ' ']).next().unwrap().parse().unwrap()
    };
    let data = || strings(arguments).next().unwrap()[..result.parse().unwrap()].to_vec();
    Some(match name.trim_end_matches("at2").trim_end_matches("at") {
        "open" if !call.contains("O_CREAT") => return None,
        "open" => Step::Create(path(0)?, call.contains("O_TRUNC")),
        "mkdir" => Step::MakeDirectory(path(0)?),
        "symlink" => {
            let target = String::from_utf8(strings(arguments).next()?).unwrap();
            Step::Symlink(path(1)?, target.into())
        }
        "rename" => Step::Rename(path(0)?, path(1)?),
        "unlink" => Step::Remove(path(0)?),
        "write" => Step::Write(file()?, None, data()),
        "pwrite64" => Step::Write(file()?, Some(last_number()), data()),
        "ftruncate" => Step::Resize(file()?, last_number()),
        "fsync" | "fdatasync" => Step::Sync(file()?, began),
        _ => panic!("{name} on {:?} is not modelled", file()?),
    })
}
