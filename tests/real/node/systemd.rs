//! Stands in for systemd on one host. It runs the units' own command lines, and shares no code with leasegate.
//!
//! Like systemd, it sees changed units only after `daemon-reload`, and reads environment files anew for each command.
//! It knows nothing of sandboxing, and of quoting and specifiers only what these units use.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lab::{Background, Host, Process, Signal, secs, wait_for};

const UNIT_DIR: &str = "/etc/systemd/system";

pub struct Systemd {
    manager: Arc<Mutex<Manager>>,
    _serving: Background,
}

struct Manager {
    host: Host,
    units: BTreeMap<String, Unit>,
    states: BTreeMap<String, State>,
    starts: BTreeMap<String, usize>,
    reloads: usize,
}

#[derive(Clone, PartialEq)]
struct Unit(Vec<(String, String)>);

enum State {
    Active(Process),
    RestartsAt(Instant),
    Failed,
}

impl Systemd {
    pub fn start(host: &Host) -> Systemd {
        host.write("/usr/local/sbin/systemctl", include_str!("systemctl.sh"));
        fs::create_dir(host.path("/run/systemctl")).unwrap();
        fs::create_dir_all(host.path("/run/systemd/system")).unwrap();
        let mut manager = Manager {
            host: host.clone(),
            units: BTreeMap::new(),
            states: BTreeMap::new(),
            starts: BTreeMap::new(),
            reloads: 0,
        };
        manager.reload();
        let manager = Arc::new(Mutex::new(manager));
        let served = manager.clone();
        let _serving = Background::every(Duration::from_millis(50), move || {
            let mut manager = served.lock().unwrap();
            manager.supervise();
            manager.answer_calls(|_| true);
        });
        Systemd { manager, _serving }
    }

    pub fn process(&self, unit: &str) -> Option<Process> {
        match self.manager.lock().unwrap().states.get(unit) {
            Some(State::Active(process)) => Some(process.clone()),
            _ => None,
        }
    }

    pub fn starts(&self, unit: &str) -> usize {
        self.manager.lock().unwrap().starts[unit]
    }

    pub fn reloads(&self) -> usize {
        self.manager.lock().unwrap().reloads
    }
}

impl Manager {
    fn answer_calls(&mut self, is_wanted: fn(&str) -> bool) {
        let calls = fs::read_dir(self.host.path("/run/systemctl")).unwrap().flatten().map(|entry| entry.path());
        for call in calls.filter(|path| path.extension().is_some_and(|kind| kind == "request")) {
            // One that came during a start has been answered by now.
            let Ok(request) = fs::read_to_string(&call) else { continue };
            if !is_wanted(&request) {
                continue;
            }
            let (status, text) = match request.split_whitespace().collect::<Vec<_>>()[..] {
                ["show", "--property=ExecStart,MainPID", unit] => (0, self.show_process(unit)),
                ref request => {
                    let (status, text) = self.execute(request);
                    (status, text.to_owned())
                }
            };
            fs::write(&call, format!("{status}\n{text}\n")).unwrap();
            fs::rename(&call, call.with_extension("reply")).unwrap();
        }
    }

    fn execute(&mut self, request: &[&str]) -> (u8, &'static str) {
        match *request {
            ["daemon-reload"] => self.reload(),
            ["is-active", unit] => return (if self.state(unit) == "active" { 0 } else { 3 }, self.state(unit)),
            ["show", "--property=LoadState,NeedDaemonReload", unit] => return (0, self.load_state(unit)),
            [_, unit] if !self.units.contains_key(unit) && !self.states.contains_key(unit) => {
                return (5, "Unit not loaded.");
            }
            ["start", unit] => self.start(unit),
            ["stop" | "reset-failed", unit] => self.stop(unit),
            ["try-restart", unit] if matches!(self.state(unit), "inactive" | "failed") => {}
            ["restart" | "try-restart", unit] => {
                self.stop(unit);
                self.start(unit);
            }
            _ => panic!("the stand-in does not know `systemctl {request:?}`"),
        }
        (0, "")
    }

    fn state(&self, unit: &str) -> &'static str {
        match self.states.get(unit) {
            Some(State::Active(process)) if process.is_running() => "active",
            Some(State::RestartsAt(_)) => "activating",
            Some(State::Active(_) | State::Failed) => "failed",
            None => "inactive",
        }
    }

    fn show_process(&self, unit: &str) -> String {
        let Some(line) = self.units.get(unit).map(|unit| unit.all("ExecStart")[0]) else { return "MainPID=0".into() };
        let status = match self.states.get(unit) {
            Some(State::Active(process)) => fs::read_to_string(format!("/proc/{}/status", process.pid)).ok(),
            _ => None,
        };
        let pids = status.iter().flat_map(|status| status.lines()).find(|line| line.starts_with("NSpid:"));
        let pid = pids.and_then(|pids| pids.split_whitespace().last()).unwrap_or("0");
        format!("MainPID={pid}\nExecStart={{ path=/ ; argv[]={line} ; ignore_errors=no ; status=0/0 }}")
    }

    fn load_state(&self, unit: &str) -> &'static str {
        match self.units.get(unit) {
            None => "LoadState=not-found\nNeedDaemonReload=no",
            loaded if loaded == self.read_units().get(unit) => "LoadState=loaded\nNeedDaemonReload=no",
            Some(_) => "LoadState=loaded\nNeedDaemonReload=yes",
        }
    }

    fn reload(&mut self) {
        self.units = self.read_units();
        self.reloads += 1;
    }

    fn read_units(&self) -> BTreeMap<String, Unit> {
        let names = |dir: &str, suffix: &str| {
            let entries = fs::read_dir(self.host.path(dir)).into_iter().flatten().flatten();
            let files = entries.filter(|entry| entry.file_type().unwrap().is_file());
            let mut names: Vec<_> = files.map(|entry| entry.file_name().into_string().unwrap()).collect();
            names.retain(|name| name.ends_with(suffix));
            names.sort();
            names
        };
        let load = |name: String| {
            let file = format!("{UNIT_DIR}/{name}");
            let drop_ins = names(&format!("{file}.d"), ".conf").into_iter().map(|name| format!("{file}.d/{name}"));
            let text: String = [file.clone()].into_iter().chain(drop_ins).map(|file| self.text(&file)).collect();
            (name, Unit(text.lines().filter(|line| !line.starts_with('#')).filter_map(setting).collect()))
        };
        names(UNIT_DIR, ".service").into_iter().map(load).collect()
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.host.path(file)).unwrap_or_default()
    }

    fn start(&mut self, name: &str) {
        let Some(unit) = self.units.get(name).filter(|_| self.state(name) != "active").cloned() else { return };
        for wanted in unit.all("Wants") {
            self.start(wanted);
        }
        for line in unit.all("ExecStartPre") {
            let process = self.spawn(name, &unit, line.trim_start_matches('-'));
            let status = wait_for(line, secs(90), || {
                self.answer_calls(|request| request.starts_with("show"));
                process.exit_status()
            });
            assert!(status.success() || line.starts_with('-'), "{line} failed");
        }
        let process = self.spawn(name, &unit, unit.all("ExecStart")[0]);
        self.states.insert(name.to_owned(), State::Active(process));
        *self.starts.entry(name.to_owned()).or_default() += 1;
    }

    fn spawn(&self, name: &str, unit: &Unit, line: &str) -> Process {
        let mut variables: BTreeMap<_, _> = unit.all("Environment").into_iter().filter_map(setting).collect();
        for file in unit.all("EnvironmentFile") {
            let file = file.trim_start_matches('-').replace("%p", name.trim_end_matches(".service"));
            variables.extend(self.text(&file).lines().filter_map(setting));
        }
        let mut argv = vec!["env".to_owned()];
        argv.extend(variables.iter().map(|(name, value)| format!("{name}={value}")));
        if let [group] = unit.all("Group")[..] {
            argv.extend(["setpriv", "--clear-groups", "--regid", group].map(String::from));
        }
        for word in line.split_whitespace() {
            let text = word.strip_prefix('$').map_or(word, |name| variables.get(name).map_or("", String::as_str));
            argv.extend(text.split_whitespace().map(String::from));
        }
        self.host.spawn(name, &argv.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn stop(&mut self, name: &str) {
        if let Some(State::Active(process)) = self.states.remove(name) {
            process.signal(Signal::TERM);
            process.wait(secs(90));
        }
    }

    fn supervise(&mut self) {
        for (name, unit) in self.units.clone() {
            match self.states.get(&name) {
                Some(State::Active(process)) if !process.is_running() => {
                    let code = process.exit_status().unwrap().code().unwrap_or(-1).to_string();
                    let restarts = unit.all("Restart") == ["always"] && unit.all("RestartPreventExitStatus") != [code];
                    let due = || Instant::now() + secs(unit.all("RestartSec")[0].parse().unwrap());
                    self.states.insert(name, if restarts { State::RestartsAt(due()) } else { State::Failed });
                }
                Some(State::RestartsAt(due)) if *due <= Instant::now() => self.start(&name),
                _ => {}
            }
        }
    }
}

impl Unit {
    /// The values of a key since the last empty one.
    fn all(&self, key: &str) -> Vec<&str> {
        let values: Vec<_> = self.0.iter().filter(|(found, _)| found == key).map(|(_, value)| value.as_str()).collect();
        values.rsplit(|value| value.is_empty()).next().unwrap().to_vec()
    }
}

fn setting(line: &str) -> Option<(String, String)> {
    line.split_once('=').map(|(key, value)| (key.to_owned(), value.trim_matches('"').to_owned()))
}
