//! kubelet as a systemd service.

use std::io;
use std::process::Command;

const UNIT: &str = "kubelet.service";

pub struct Service {
    /// Its command line before variables are replaced, and the files that they come from.
    definition: String,
    /// The arguments of the running kubelet, if one runs.
    arguments: Option<Vec<String>>,
}

impl Service {
    /// `None` where no systemd runs, as in an image root.
    pub fn find() -> Option<Self> {
        let properties = "--property=MainPID,ExecStart,EnvironmentFiles";
        let definition = systemctl(&["show", properties, UNIT]).ok()?;
        let mut lines = definition.lines();
        let pid = lines.find_map(|line| line.strip_prefix("MainPID="))?;
        let arguments = std::fs::read_to_string(format!("/proc/{pid}/cmdline"));
        Some(Self {
            arguments: arguments
                .ok()
                .map(|line| line.split('\0').map(String::from).collect()),
            definition,
        })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.definition.contains(text)
    }

    /// Each `--kubeconfig` that it runs with. The last one counts.
    pub fn kubeconfigs(&self) -> Option<Vec<&str>> {
        let pairs = self.arguments.as_ref()?.windows(2);
        let values = pairs.filter_map(|pair| match pair[0].strip_prefix("--kubeconfig")? {
            "" => Some(pair[1].as_str()),
            joined => joined.strip_prefix('='),
        });
        Some(values.collect())
    }

    pub fn restart(&self) -> io::Result<()> {
        systemctl(&["try-restart", UNIT]).map(drop)
    }
}

/// The service by which k0s runs kubelet.
pub struct K0sWorker {
    pub is_installed: bool,
}

impl K0sWorker {
    const UNIT: &str = "k0sworker.service";

    /// `None` where no systemd runs.
    pub fn find() -> Option<Self> {
        let state = systemctl(&["show", "--property=LoadState", Self::UNIT]).ok()?;
        Some(Self {
            is_installed: state.contains("LoadState=loaded"),
        })
    }

    pub fn restart(&self) -> io::Result<()> {
        systemctl(&["try-restart", Self::UNIT]).map(drop)
    }
}

fn systemctl(arguments: &[&str]) -> io::Result<String> {
    let output = Command::new("systemctl").args(arguments).output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(io::Error::other(
            String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        )),
    }
}
