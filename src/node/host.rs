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
use tokio::process::Command;

use super::client::RUN_DIR;

/// Longer than systemd waits for a unit to stop.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(120);

/// How long a guard may hold the lock for a repair.
const REPAIR_TIME: Duration = Duration::from_secs(30);

/// A directory in [`RUN_DIR`].
const COMMAND_LOCK: &str = "command";

static STDOUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Every method takes paths as the host itself would name them.
#[derive(Clone)]
pub struct Host {
    root: Option<PathBuf>,
}

impl Host {
    pub fn new(root: Option<&Path>) -> Result<Self> {
        if let Some(root) = root {
            ensure!(root.is_dir(), "--root {} is not a directory", root.display());
        }
        // Not made canonical, which would turn /proc/PID/root into this machine's root.
        Ok(Self { root: root.map(std::path::absolute).transpose()? })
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
            Some(root) => root.join(self.resolve(path.as_ref()).components().skip(1).collect::<PathBuf>()),
            None => path.as_ref().into(),
        }
    }

    /// The host's own name for a file that this process finds at `path`.
    pub fn own_name(&self, path: &Path) -> PathBuf {
        Path::new("/").join(self.root.as_ref().and_then(|root| path.strip_prefix(root).ok()).unwrap_or(path))
    }

    /// `path` without symbolic links, whether or not it exists.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let parts = |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
        let root = self.root.as_deref().unwrap_or(Path::new("/"));
        let (mut done, mut rest, mut links_left) = (PathBuf::new(), parts(path), 40);
        while let Some(part) = rest.pop() {
            match part.to_str() {
                Some("/") => done.clear(),
                Some(".") => {}
                Some("..") => _ = done.pop(),
                _ => match fs::read_link(root.join(&done).join(&part)) {
                    Ok(target) if links_left > 0 => {
                        links_left -= 1;
                        rest.extend(parts(&target));
                    }
                    _ => done.push(part),
                },
            }
        }
        Path::new("/").join(done)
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

    pub fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
        self.make_dir(path.parent().unwrap_or(path))?;
        crate::disk::replace(&self.path(path), bytes, mode).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn make_dir(&self, dir: &Path) -> Result<()> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(self.path(dir));
        made.with_context(|| format!("cannot create {}", dir.display()))
    }

    /// Whether there was such a file. A symbolic link is removed, not followed.
    pub fn remove(&self, path: &Path) -> Result<bool> {
        let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else { return Ok(false) };
        match fs::remove_file(self.path(dir).join(name)) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error).with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    /// Keeps other installs and uninstalls, and the guards' repairs, out until the result is dropped.
    pub async fn lock(&self) -> Result<Option<[File; 2]>> {
        if !self.is_live() {
            return Ok(None);
        }
        ensure!(rustix::process::geteuid().is_root(), "this changes the host's services: run it as root");
        self.make_dir(&Path::new(RUN_DIR).join(COMMAND_LOCK))?;
        let locked = until(REPAIR_TIME, async || self.try_lock()?.context("wait for it to end")).await;
        let locked = locked.context("another install or uninstall is running")?;
        let sign = File::open(Path::new(RUN_DIR).join(COMMAND_LOCK)).context(RUN_DIR)?;
        sign.lock()?;
        Ok(Some([locked, sign]))
    }

    /// Whether an install or an uninstall has the lock, as against a guard.
    pub fn is_being_changed(&self) -> bool {
        File::open(Path::new(RUN_DIR).join(COMMAND_LOCK)).is_ok_and(|sign| sign.try_lock_shared().is_err())
    }

    /// `None` while another process has the lock.
    pub fn try_lock(&self) -> Result<Option<File>> {
        self.make_dir(Path::new(RUN_DIR))?;
        let dir = File::open(self.path(RUN_DIR)).context(RUN_DIR)?;
        Ok(dir.try_lock().is_ok().then_some(dir))
    }

    /// Does nothing unless the host is live.
    pub async fn systemctl(&self, args: &[&str]) -> Result<()> {
        if self.is_live() {
            run(Command::new("systemctl").args(args), Stdio::null()).await?;
        }
        Ok(())
    }

    /// Whether `unit` is stopped and will stay so, unlike one that systemd is about to start again.
    pub async fn is_stopped(&self, unit: &str) -> bool {
        is_in_state(unit, b"inactive").await
    }

    /// Whether its main program has been started.
    pub async fn is_active(&self, unit: &str) -> bool {
        is_in_state(unit, b"active").await
    }

    /// True from the moment that a shutdown is asked for, while the kubelet still delays it to stop its pods.
    pub async fn is_going_down(&self) -> bool {
        let property =
            "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PreparingForShutdown";
        let answer = output(Command::new("busctl").arg("get-property").args(property.split(' ')), Stdio::null()).await;
        answer.is_ok_and(|answer| answer.stdout.trim_ascii() == b"b true")
    }
}

async fn is_in_state(unit: &str, wanted: &[u8]) -> bool {
    let state = output(Command::new("systemctl").args(["is-active", unit]), Stdio::null()).await;
    state.is_ok_and(|state| state.stdout.trim_ascii() == wanted)
}

/// Runs a program to its successful end, and gives what it printed.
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

/// Tells the operator of a step. A closed terminal must not stop a change half way, so errors are ignored.
pub fn say(step: impl AsRef<str>) {
    use std::io::Write;
    for line in step.as_ref().lines() {
        let line = crate::terminal::plain(line);
        let _ = match STDOUT_IS_TAKEN.load(Relaxed) {
            true => writeln!(std::io::stderr(), "{line}"),
            false => writeln!(std::io::stdout(), "{line}"),
        };
    }
}

/// Leaves standard output to JSON.
pub fn say_to_stderr() {
    STDOUT_IS_TAKEN.store(true, Relaxed);
}

/// Repeats `attempt` until it succeeds, or gives its last error.
pub async fn until<T>(patience: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let began = tokio::time::Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < patience => tokio::time::sleep(Duration::from_millis(200)).await,
            outcome => return outcome,
        }
    }
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    let is_plain = path.to_str().is_some_and(|text| !text.contains(|c: char| c.is_control() || c == '\u{2028}'));
    ensure!(is_plain, "the path {path:?} holds a control character or is not UTF-8: rename it");
    let mut whole = PathBuf::new();
    for part in std::path::absolute(path)?.iter() {
        // The kubelet refuses a hostPath with `..` in it.
        if part == ".." { _ = whole.pop() } else { whole.push(part) }
    }
    Ok(whole)
}
