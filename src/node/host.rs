//! The machine being changed: this one, or a directory that stands for another's root.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tokio::process::Command;

use super::client::{Client, KUBELET_UNIT, KUBELITE_UNIT, MICROK8S_DATA, PROGRAM_DIRS, RUN_DIR, UNIT_DIR, UNIT_PATH};
use crate::base::backoff::until;
use crate::base::disk;

/// Longer than systemd waits for a unit to stop.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(120);

/// How long a command waits for the lock, which a watchdog may hold for a repair.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The directory in [`RUN_DIR`] that whoever changes the host locks.
const CHANGE_LOCK: &str = "lock";
/// One that only `install` and `uninstall` lock, so that a watchdog can tell when one runs.
const COMMAND_LOCK: &str = "command";

static STDOUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Every method takes paths as the host itself would name them.
#[derive(Clone)]
pub struct Host {
    root: Option<PathBuf>,
    is_microk8s: bool,
}

impl Host {
    pub fn new(root: Option<&Path>) -> Result<Self> {
        if let Some(root) = root {
            ensure!(root.is_dir(), "--root {} is not a directory", root.display());
        }
        // Not made canonical, which would turn /proc/PID/root into this machine's root.
        let host = Self { root: root.map(std::path::absolute).transpose()?, is_microk8s: true };
        let has_kubelet_unit = UNIT_PATH.iter().any(|dir| host.has(Path::new(dir).join(KUBELET_UNIT)));
        // Our own drop-in still shows that this is MicroK8s while the snap is being refreshed, and after it has been
        // removed.
        let has_drop_in = Client::value_variants().iter().any(|&client| host.has(host.drop_in(client)));
        Ok(Self { is_microk8s: has_drop_in || (host.has(MICROK8S_DATA) && !has_kubelet_unit), ..host })
    }

    pub fn is_microk8s(&self) -> bool {
        self.is_microk8s
    }

    /// The service that runs the kubelet.
    pub fn kubelet_unit(&self) -> &'static str {
        if self.is_microk8s { KUBELITE_UNIT } else { KUBELET_UNIT }
    }

    /// Whether the kubelet's service runs `client`. Otherwise the client is a static pod.
    pub fn starts_by_unit(&self, client: Client) -> bool {
        self.is_microk8s || client == Client::Kubelet
    }

    /// The drop-in's name sorts last, even after `override.conf`, because the last `EnvironmentFile` wins.
    pub fn drop_in(&self, client: Client) -> PathBuf {
        format!("{UNIT_DIR}/{}.d/zz-{}.conf", self.kubelet_unit(), client.proxy_name()).into()
    }

    /// Whether this is the running machine, whose services can be asked and restarted.
    pub fn is_live(&self) -> bool {
        self.root.is_none()
    }

    pub fn root(&self) -> Option<PathBuf> {
        self.root.clone()
    }

    /// Where this process finds the host's `path`. Symbolic links are followed as the host would follow them, so an
    /// absolute one does not lead out of the root.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        match &self.root {
            Some(root) => disk::below(root, path.as_ref()),
            None => path.as_ref().into(),
        }
    }

    /// `path` without symbolic links, whether or not it exists.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        disk::resolve(self.root.as_deref().unwrap_or(Path::new("/")), path)
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.path(path).exists()
    }

    /// `None` if there is no such file.
    pub fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match fs::read(self.path(path)) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn read_text(&self, path: &Path) -> Result<Option<String>> {
        let text = self.read(path)?.map(String::from_utf8).transpose();
        text.with_context(|| format!("{} is not UTF-8 text", path.display()))
    }

    /// For a file whose reader skips comments unread, in whatever encoding they are.
    pub fn read_lossy(&self, path: &Path) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read(path)?.unwrap_or_default()).into())
    }

    pub fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
        self.make_dir(path.parent().unwrap_or(path))?;
        disk::replace(&self.path(path), bytes, mode).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Makes `path` a symbolic link to `target`, unless it is one.
    pub fn link(&self, path: &Path, target: &Path) -> Result<()> {
        if self.link_target(path).is_some_and(|found| found == target) {
            return Ok(());
        }
        self.remove(path)?;
        std::os::unix::fs::symlink(target, self.unfollowed(path))
            .with_context(|| format!("cannot create {}", path.display()))
    }

    pub fn link_target(&self, path: &Path) -> Option<PathBuf> {
        self.unfollowed(path).read_link().ok()
    }

    /// As [`Self::path`], but `path` itself is not followed.
    fn unfollowed(&self, path: &Path) -> PathBuf {
        self.path(path.parent().unwrap_or(path)).join(path.file_name().unwrap_or_default())
    }

    pub fn make_dir(&self, dir: &Path) -> Result<()> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(self.path(dir));
        made.with_context(|| format!("cannot create {}", dir.display()))
    }

    /// Returns whether there was such a file. A symbolic link is removed, not followed.
    pub fn remove(&self, path: &Path) -> Result<bool> {
        match fs::remove_file(self.unfollowed(path)) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error).with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    /// Keeps other installs and uninstalls, and the watchdogs' repairs, out until the result is dropped.
    pub async fn lock(&self) -> Result<Option<[File; 2]>> {
        if !self.is_live() {
            return Ok(None);
        }
        ensure!(rustix::process::geteuid().is_root(), "this changes the host's services: run it as root");
        let locked = until(LOCK_TIMEOUT, async || self.try_lock()?.context("wait for it to end")).await;
        let locked = locked.context("another install or uninstall is running")?;
        // Made anew, so that nobody can have it open from a time when that was allowed.
        _ = fs::remove_dir(Path::new(RUN_DIR).join(COMMAND_LOCK));
        let marker = self.open_lock(COMMAND_LOCK)?;
        marker.lock()?;
        Ok(Some([locked, marker]))
    }

    /// Whether an install or an uninstall is running. A watchdog's repair does not count.
    pub fn is_being_changed(&self) -> bool {
        File::open(Path::new(RUN_DIR).join(COMMAND_LOCK)).is_ok_and(|marker| marker.try_lock_shared().is_err())
    }

    /// Takes the lock on changes to the host. `None` while another process has it.
    pub fn try_lock(&self) -> Result<Option<File>> {
        let dir = self.open_lock(CHANGE_LOCK)?;
        Ok(dir.try_lock().is_ok().then_some(dir))
    }

    /// Whoever can open a directory can lock it, so only root may open this one.
    pub fn open_lock(&self, name: &str) -> Result<File> {
        self.make_dir(Path::new(RUN_DIR))?;
        let dir = self.path(RUN_DIR).join(name);
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.and_then(|()| File::open(&dir)).context(RUN_DIR)
    }

    /// Whether a file could be made in `dir`, which need not exist yet. Nothing is written.
    pub fn can_write(&self, dir: &Path) -> Result<()> {
        let existing = self.nearest_existing(dir);
        ensure!(existing.is_dir(), "a file is in its way");
        rustix::fs::access(&existing, rustix::fs::Access::WRITE_OK).map_err(std::io::Error::from)?;
        let disk = rustix::fs::statvfs(&existing)?;
        ensure!(disk.f_blocks == 0 || disk.f_bfree > 0, "its disk is full");
        Ok(())
    }

    /// As [`Self::can_write`], for a program that the host is to run.
    pub fn can_hold_programs(&self, dir: &Path) -> Result<()> {
        self.can_write(dir)?;
        let flags = rustix::fs::statvfs(self.nearest_existing(dir))?.f_flag;
        ensure!(!self.is_live() || !flags.contains(rustix::fs::StatVfsMountFlags::NOEXEC), "it is mounted noexec");
        Ok(())
    }

    /// The first of [`PROGRAM_DIRS`] that will do.
    pub fn program_dir(&self) -> &'static Path {
        let mut dirs = PROGRAM_DIRS.map(Path::new).into_iter();
        dirs.find(|dir| self.can_hold_programs(dir).is_ok()).unwrap_or(Path::new(PROGRAM_DIRS[0]))
    }

    fn nearest_existing(&self, path: &Path) -> PathBuf {
        path.ancestors().map(|dir| self.path(dir)).find(|dir| dir.exists()).unwrap_or_else(|| self.path("/"))
    }

    /// Does nothing unless the host is live.
    pub async fn systemctl(&self, args: &[&str]) -> Result<()> {
        if self.is_live() {
            run(Command::new("systemctl").args(args), Stdio::null()).await?;
        }
        Ok(())
    }

    /// Whether systemd has read the files of `unit` since they last changed. False if systemd cannot be asked.
    pub async fn is_loaded(&self, unit: &str) -> bool {
        let args = ["show", "--property=LoadState,NeedDaemonReload", unit];
        let shown = run(Command::new("systemctl").args(args), Stdio::null()).await.unwrap_or_default();
        ["LoadState=loaded", "NeedDaemonReload=no"].iter().all(|wanted| shown.lines().any(|line| line == *wanted))
    }

    /// Whether `unit` is stopped and will stay so, unlike one that systemd is about to start again.
    pub async fn is_stopped(&self, unit: &str) -> bool {
        !self.is_live() || state_of(unit).await.is_some_and(|state| state == "inactive")
    }

    /// Whether `unit`, which nothing restarts, may still have a process. True if systemd cannot be asked.
    pub async fn is_running(&self, unit: &str) -> bool {
        state_of(unit).await.is_none_or(|state| state != "inactive" && state != "failed")
    }

    /// Whether the main program of `unit` has been started.
    pub async fn is_active(&self, unit: &str) -> bool {
        state_of(unit).await.is_some_and(|state| state == "active")
    }

    /// True from the moment that a shutdown is asked for, while the kubelet still delays it to stop its pods.
    pub async fn is_shutting_down(&self) -> bool {
        let property =
            "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PreparingForShutdown";
        let answer = output(Command::new("busctl").arg("get-property").args(property.split(' ')), Stdio::null()).await;
        answer.is_ok_and(|answer| answer.stdout.trim_ascii() == b"b true")
    }
}

async fn state_of(unit: &str) -> Option<String> {
    let state = output(Command::new("systemctl").args(["is-active", unit]), Stdio::null()).await.ok()?;
    String::from_utf8(state.stdout.trim_ascii().into()).ok()
}

/// Runs a program, and returns its standard output. A status other than 0 is an error.
pub fn run(command: &mut Command, input: Stdio) -> impl Future<Output = Result<String>> {
    let words = std::iter::once(command.as_std().get_program()).chain(command.as_std().get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    async move {
        let output = output(command, input).await.with_context(|| format!("cannot run `{line}`"))?;
        if !output.status.success() {
            bail!("`{line}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}

async fn output(command: &mut Command, input: Stdio) -> Result<Output> {
    Ok(tokio::time::timeout(PROGRAM_TIMEOUT, command.stdin(input).kill_on_drop(true).output()).await??)
}

/// Prints a step for the operator. A closed terminal must not stop a change half way, so errors are ignored.
pub fn print_step(step: impl AsRef<str>) {
    use std::io::Write;
    for line in step.as_ref().lines() {
        let line = crate::base::terminal::plain(line);
        let _ = match STDOUT_IS_TAKEN.load(Relaxed) {
            true => writeln!(std::io::stderr(), "{line}"),
            false => writeln!(std::io::stdout(), "{line}"),
        };
    }
}

/// Keeps standard output free for JSON.
pub fn print_steps_to_stderr() {
    STDOUT_IS_TAKEN.store(true, Relaxed);
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    let is_plain = path.to_str().is_some_and(|text| !text.contains(|c: char| c.is_control() || c == '\u{2028}'));
    ensure!(is_plain, "the path {path:?} holds a control character or is not UTF-8: rename it");
    let mut whole = PathBuf::new();
    for part in std::path::absolute(path)?.iter() {
        // The kubelet refuses a hostPath with `..` in it.
        if part == ".." {
            whole.pop();
        } else {
            whole.push(part);
        }
    }
    Ok(whole)
}
