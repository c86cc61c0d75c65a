//! The machine being changed: this one, or a directory that stands for another's root.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::process::Command;

use super::client::RUN_DIR;

/// Longer than systemd waits for a unit to stop.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(120);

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

    /// Keeps other installs and uninstalls out until the result is dropped.
    pub fn lock(&self) -> Result<Option<File>> {
        if !self.is_live() {
            return Ok(None);
        }
        ensure!(rustix::process::geteuid().is_root(), "this changes the host's services: run it as root");
        self.make_dir(Path::new(RUN_DIR))?;
        let dir = File::open(RUN_DIR).context(RUN_DIR)?;
        dir.try_lock().map_err(|_| anyhow!("another install or uninstall is running: wait for it to end"))?;
        Ok(Some(dir))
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
        let state = output(Command::new("systemctl").args(["is-active", unit]), Stdio::null()).await;
        state.is_ok_and(|state| state.stdout.trim_ascii() == b"inactive")
    }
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
        let _ = writeln!(std::io::stdout(), "{}", crate::terminal::plain(line));
    }
}
