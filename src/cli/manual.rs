//! Keeps the shipped man page, completions and config file in step with the flags. They are
//! committed, so that packaging needs no build for the host and the agent carries none of this.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::flags::Flags;
use super::keys::settable;

const CONFIG_HEAD: &str = "\
# holdfast's settings: any flag of holdfast(1), as `key = value`. A kubeadm or k0s node needs none.
# Files in holdfast.conf.d/ that end in .conf override this one, and the command line overrides all.
# An empty value brings back the default. After a change, run `holdfast config check`, and restart
# the agent.
";

const MAN_TAIL: &str = "\
.SH FILES
.TP
/etc/holdfast/holdfast.conf, /etc/holdfast/holdfast.conf.d/*.conf
Any of the options, as lines of \\fIkey\\fR = \\fIvalue\\fR.
.TP
/var/lib/holdfast
The replica, its key, the CA that pods trust, and the last good settings. It must survive a reboot.
.TP
/var/lib/kubelet/holdfast.env, /var/lib/kubelet/holdfast.kubeconfig
What points kubelet at the agent.
.SH EXIT STATUS
0 on success, 2 for a wrong option, and 1 for any other failure, a failed check included.
A mistake in a config file gives 2 from \\fBholdfast config check\\fR, and at the agent's first start.
An agent that has worked before starts all the same, with the last good values.
";

const BASH_PODS: &str = r#"
_holdfast_with_pods() {
    if [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " =~ \ (logs|restart)\  && $2 != -* && ($3 != -* || $3 =~ ^(-[fp]|--follow|--previous|--timestamps)$) ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$("$1" pods -o name 2>/dev/null | cut -d/ -f2)" -- "$2")
    else
        _holdfast "$@"
    fi
}
"#;
const ZSH_POD: &str = "NAMESPACE/NAME:_default";
const ZSH_PODS: &str = "{compadd -- ${${(f)\"$(holdfast pods -o name 2>/dev/null)\"}#pod/}}";
const FISH_PODS: &str = "complete -c holdfast -n '__fish_holdfast_using_subcommand logs restart' -f \
    -a '(holdfast pods -o name 2>/dev/null | string replace pod/ \"\")'\n";

fn man_page() -> String {
    let mut command = Flags::command().disable_help_subcommand(true);
    command.build();
    let mut page = Vec::new();
    let man = clap_mangen::Man::new(command.clone()).manual("holdfast");
    man.render_title(&mut page).unwrap();
    man.render_name_section(&mut page).unwrap();
    man.render_synopsis_section(&mut page).unwrap();
    man.render_description_section(&mut page).unwrap();
    man.render_options_section(&mut page).unwrap();
    let mut page = String::from_utf8(page).unwrap() + ".SH COMMANDS\n";
    describe_commands(&command, "holdfast", &mut page);
    page + MAN_TAIL
}

/// In the one page, where clap_mangen would refer to a page for each.
fn describe_commands(parent: &clap::Command, path: &str, page: &mut String) {
    for command in parent.get_subcommands() {
        let path = format!("{path} {}", command.get_name());
        if command.has_subcommands() {
            describe_commands(command, &path, page);
            continue;
        }
        let mut text = format!(".SS {path}\n{}.\n", command.get_about().unwrap());
        let own =
            |flag: &&clap::Arg| !["help", "config", "root_dir"].contains(&flag.get_id().as_str());
        for flag in command.get_arguments().filter(own) {
            let _ = writeln!(text, ".TP\n\\fB{flag}\\fR\n{}", flag.get_help().unwrap());
        }
        *page += &text.replace('-', "\\-");
    }
}

fn config_file() -> String {
    let mut text = CONFIG_HEAD.to_owned();
    for flag in settable(&Flags::command()) {
        text.push('\n');
        let mut help = flag.get_help().unwrap().to_string();
        let choices = flag.get_possible_values();
        let shown = choices.iter().filter(|choice| !choice.is_hide_set());
        let choices: Vec<_> = shown.map(|choice| choice.get_name()).collect();
        // A switch has a dozen spellings, and its default shows one.
        if !choices.is_empty() && !choices.contains(&"true") {
            help += &format!(": {}", choices.join(" or "));
        }
        let mut line = "#".to_owned();
        for word in help.split(' ') {
            if line.len() + word.len() >= 100 {
                let _ = writeln!(text, "{}", std::mem::replace(&mut line, "#".into()));
            }
            let _ = write!(line, " {word}");
        }
        let default = flag.get_default_values().first();
        let default = default.map_or(String::new(), |value| format!(" {}", value.display()));
        let _ = writeln!(text, "{line}\n#{} ={default}", flag.get_long().unwrap());
    }
    text
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Flags::command(), "holdfast", &mut script);
    let script = String::from_utf8(script).unwrap();
    // clap's static scripts know no values that only the running agent has.
    match shell {
        Shell::Bash => {
            script.replace("complete -F _holdfast ", "complete -F _holdfast_with_pods ") + BASH_PODS
        }
        Shell::Zsh => script.replace(ZSH_POD, &ZSH_POD.replace("_default", ZSH_PODS)),
        _ => script + FISH_PODS,
    }
}

#[test]
fn the_shipped_files_match_the_flags() {
    for (name, content) in [
        ("holdfast.1", man_page()),
        ("holdfast.conf", config_file()),
        ("completions/holdfast.bash", completions(Shell::Bash)),
        ("completions/_holdfast", completions(Shell::Zsh)),
        ("completions/holdfast.fish", completions(Shell::Fish)),
    ] {
        let path = Path::new("packaging").join(name);
        if std::env::var_os("HOLDFAST_REWRITE").is_some() {
            fs::write(&path, &content).unwrap();
        }
        assert!(
            fs::read_to_string(path).unwrap() == content,
            "{name} is out of date; run `HOLDFAST_REWRITE=1 tests/run unit manual`"
        );
    }
}
