//! Running the binary.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::wait::{ms, soon, until};
use crate::paths::binary;

/// A process group, killed when dropped.
pub struct Process(Child);

impl Process {
    pub fn spawn(mut command: Command, log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        Self(command.spawn().unwrap())
    }

    /// The process that was spawned. Of a proxy, that is the supervisor.
    pub fn first(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    /// The supervisor's live child, if it has one just now. A dead one may linger, but has no memory.
    pub fn serving(&self) -> Option<Pid> {
        let parent = self.0.id() as i32;
        fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let stat = stat(pid)?;
            (stat.ppid == parent && stat.vsize != 0).then_some(pid)
        })
    }

    pub fn signal_all(&self, signal: Signal) {
        kill_process_group(self.first(), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        until("the proxy exits", async || self.has_exited()).await;
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once it has been reaped, its number may be someone else's.
        if !self.has_exited() {
            self.signal_all(Signal::KILL);
            self.0.wait().unwrap();
        }
    }
}

pub fn signal(pid: Pid, signal: Signal) {
    kill_process(pid, signal).unwrap();
}

pub fn is_alive(pid: Pid) -> bool {
    stat(pid).is_some_and(|stat| stat.state != 'Z')
}

fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

pub fn descriptors(pid: Pid) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Heap and stacks, in KiB.
pub fn memory(pid: Pid) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The most memory and descriptors that a process has held since this was made.
pub struct PeakUsage {
    memory: AtomicUsize,
    descriptors: AtomicUsize,
}

impl PeakUsage {
    pub fn of(pid: Pid) -> Arc<Self> {
        let peak = Arc::new(Self { memory: memory(pid).into(), descriptors: descriptors(pid).into() });
        let weak = Arc::downgrade(&peak);
        // Samples on a thread of its own, since the test's thread is busy when usage peaks.
        std::thread::spawn(move || {
            while let Some(peak) = weak.upgrade().filter(|_| is_alive(pid)) {
                peak.memory.fetch_max(memory(pid), Relaxed);
                peak.descriptors.fetch_max(descriptors(pid), Relaxed);
                drop(peak);
                std::thread::sleep(ms(10));
            }
        });
        peak
    }

    /// In KiB.
    pub fn memory(&self) -> usize {
        self.memory.load(Relaxed)
    }

    pub fn descriptors(&self) -> usize {
        self.descriptors.load(Relaxed)
    }
}

/// A free port, on a loopback address that no other test uses.
pub fn free_address() -> SocketAddr {
    let ip = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255));
    // It never listens, since a process that another test is just starting would keep a listener open for a moment.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((ip, 0).into()).unwrap();
    socket.local_addr().unwrap()
}

/// A command that inherits no kubeconfig, proxy or service account.
pub fn isolated(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", "/nonexistent");
    command
}

pub struct Output {
    pub success: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub async fn leasegate(arguments: &[&str]) -> Output {
    let mut command = tokio::process::Command::from(isolated(binary()));
    let output = soon("a command", command.args(arguments).kill_on_drop(true).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        success: output.status.success(),
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}
