//! The namespaces that hold a lab, and the processes in them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use procfs_core::FromRead;
use procfs_core::process::Stat;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::wait::{secs, wait_for};

/// Outlives the namespaces, and the test process too if that is killed, to remove the lab's directory.
const CLEANER: &str = r#"unshare --pid --fork --mount --net bash -c "$1" sandbox "$2"; rm -rf "$2""#;
const LOG_TAIL: usize = 15;

pub struct Sandbox {
    /// On tmpfs, because a busy disk under etcd passes for a fault.
    pub dir: PathBuf,
    pub init: u32,
    cleaner: Mutex<Child>,
    processes: Mutex<Vec<Process>>,
    /// The process that holds each host's namespaces.
    pub hosts: Mutex<Vec<u32>>,
}

impl Sandbox {
    pub fn open() -> Arc<Sandbox> {
        assert!(std::env::var_os("LAB_TOOLS").is_some(), "start this with tests/real/run");
        let dir = tempfile::Builder::new().prefix("leasegate-lab-").tempdir_in("/dev/shm").unwrap().keep();
        fs::create_dir(dir.join("logs")).unwrap();
        let mut cleaner = Command::new("bash")
            .args(["-c", CLEANER, "cleaner", include_str!("sandbox.sh")])
            .arg(&dir)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let init = first_line(&mut cleaner).parse().expect("the lab's namespaces could not be made");
        Arc::new(Sandbox { dir, init, cleaner: cleaner.into(), processes: Mutex::default(), hosts: Mutex::default() })
    }

    pub fn file(&self, name: &str, content: &str) -> String {
        let path = self.dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// Starts `command` as a child of the test that lives and dies in the lab's process namespace.
    pub fn spawn(&self, log_name: &str, command: &mut Command) -> Process {
        let log = self.dir.join(format!("logs/{log_name}.log"));
        let errors = File::options().create(true).append(true).open(&log).unwrap();
        command.stdin(Stdio::null()).stdout(errors.try_clone().unwrap()).stderr(errors).process_group(0);
        let child = in_namespace(self.init, "pid", || command.spawn().unwrap());
        let process = Process { pid: child.id(), log, child: Arc::new(child.into()) };
        self.processes.lock().unwrap().push(process.clone());
        process
    }

    pub fn close(&self) {
        if thread::panicking() && self.dir.exists() {
            self.show_logs();
        }
        let mut cleaner = self.cleaner.lock().unwrap();
        drop(cleaner.stdin.take());
        // The namespace does not end until the test has reaped its children there.
        for process in self.processes.lock().unwrap().drain(..) {
            process.kill();
        }
        cleaner.wait().unwrap();
    }

    fn show_logs(&self) {
        let test = thread::current().name().unwrap_or("lab").replace("::", "-");
        let kept = crate::paths::target_tmp().join("lab-logs").join(test);
        let _ = fs::remove_dir_all(&kept);
        let _ = fs::create_dir_all(&kept);
        let mut logs: Vec<_> = fs::read_dir(self.dir.join("logs")).into_iter().flatten().flatten().collect();
        logs.sort_by_key(fs::DirEntry::file_name);
        for log in logs {
            let _ = Command::new("cp").arg("-rL").arg(log.path()).arg(&kept).stderr(Stdio::null()).status();
            let name = log.file_name().to_string_lossy().into_owned();
            if name.ends_with(".log") {
                let quiet = ["apiserver", "etcd", "containerd"].iter().any(|program| name.contains(program));
                show_tail(&log.path(), if quiet { 2 } else { LOG_TAIL });
            }
        }
        eprintln!("The whole logs, audit logs and journals are in {}", kept.display());
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.close();
    }
}

fn show_tail(log: &Path, count: usize) {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().filter(|line| *line != "ready").collect();
    for line in &lines[lines.len().saturating_sub(count)..] {
        eprintln!("{}| {line:.260}", log.file_stem().unwrap().display());
    }
}

fn first_line(child: &mut Child) -> String {
    BufReader::new(child.stdout.take().unwrap()).lines().next().and_then(Result::ok).unwrap_or_default()
}

/// Runs `work` on a thread that has joined one namespace (`net` or `pid`) of a process.
pub fn in_namespace<T: Send>(pid: u32, kind: &str, work: impl FnOnce() -> T + Send) -> T {
    let namespace = File::open(format!("/proc/{pid}/ns/{kind}")).expect("the lab is gone");
    let joined = || {
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(joined).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A program in the lab. Dropping this leaves it running until the lab ends.
#[derive(Clone)]
pub struct Process {
    /// As the test sees it; hosts know it by another number.
    pub pid: u32,
    log: PathBuf,
    child: Arc<Mutex<Child>>,
}

impl Process {
    /// All that it, and earlier processes of its name on its host, have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    pub fn signal(&self, which: Signal) {
        if self.is_running() {
            signal(self.pid, which);
        }
    }

    #[track_caller]
    pub fn wait(&self, limit: std::time::Duration) -> ExitStatus {
        wait_for(&format!("the process of {} to exit", self.log.display()), limit, || self.exit_status())
    }

    /// Sends SIGTERM, and waits for it to exit.
    #[track_caller]
    pub fn stop(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait(secs(70))
    }

    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }

    /// Sets the niceness of all its threads.
    pub fn renice(&self, niceness: i32) {
        rustix::process::setpriority_pgrp(Pid::from_raw(self.pid as i32), niceness).unwrap();
    }
}

pub fn signal(pid: u32, which: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), which).unwrap();
}

/// The living children of a process.
pub fn children_of(parent: u32) -> Vec<u32> {
    let is_child = |pid: &u32| {
        Stat::from_file(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.state != 'Z' && stat.ppid == parent as i32)
    };
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(is_child).collect()
}
