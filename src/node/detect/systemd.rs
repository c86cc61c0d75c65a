//! Asks the running systemd, and the kernel, how a service was really started.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::service::{UnitService, Variables};

pub struct LoadedUnit {
    /// The words of `ExecStart`, with every drop-in and specifier applied.
    pub(super) command: Vec<String>,
    /// `None` while it has no process.
    pub pid: Option<u32>,
}

impl LoadedUnit {
    /// `None` if systemd has no such unit.
    pub fn ask(unit: &str) -> Result<Option<Self>> {
        let mut systemctl = Command::new("systemctl");
        let shown = systemctl.args(["show", "--property=ExecStart,MainPID", unit]).stdin(Stdio::null()).output();
        let shown = shown.context("cannot run systemctl")?;
        ensure!(
            shown.status.success(),
            "cannot ask systemd about {unit}: {}",
            String::from_utf8_lossy(&shown.stderr).trim()
        );
        Ok(Self::parse(&String::from_utf8_lossy(&shown.stdout)))
    }

    fn parse(shown: &str) -> Option<Self> {
        let property = |name: &str| shown.lines().find_map(|line| line.strip_prefix(name));
        let (command, _) = property("ExecStart=")?.split_once(" ; argv[]=")?.1.rsplit_once(" ; ignore_errors=")?;
        let pid = property("MainPID=").and_then(|pid| pid.parse().ok()).filter(|pid| *pid != 0);
        Some(Self { command: command.split(' ').map(String::from).collect(), pid })
    }

    /// `None` unless its program runs. A caller that may not read that process's environment gets no variables.
    pub(super) fn running(self) -> Option<UnitService> {
        let arguments = arguments_of(self.pid?);
        // Until the program is loaded, the process is systemd's own, and is named in brackets.
        arguments.first().filter(|program| !program.starts_with('('))?;
        let entries = strings_of(self.pid?, "environ");
        let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
        let variables: Variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Some(UnitService { command: self.command, variables, real_arguments: Some(arguments) })
    }
}

/// Empty if there is no such process.
pub fn arguments_of(pid: u32) -> Vec<String> {
    strings_of(pid, "cmdline")
}

fn strings_of(pid: u32, file: &str) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_read_as_systemd_shows_it() {
        let shown = "MainPID=0\nExecStart={ path=/bin/kubelet ; argv[]=/bin/kubelet $A --b=${B} ; ignore_errors=no ; \
                     start_time=[n/a] ; stop_time=[n/a] ; pid=0 ; code=(null) ; status=0/0 }\n";
        let unit = LoadedUnit::parse(shown).unwrap();
        assert_eq!((unit.command.join("|").as_str(), unit.pid), ("/bin/kubelet|$A|--b=${B}", None));
        assert!(LoadedUnit::parse("MainPID=0\n").is_none());
    }
}
