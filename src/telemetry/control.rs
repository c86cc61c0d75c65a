//! The Unix socket in the state directory: one line of JSON each way.

use std::fmt;
use std::fs::{File, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::status::Status;
use crate::base::disk::offload;
use crate::base::staging::StagedFault;

const SOCKET: &str = "control.sock";
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const LINE_LIMIT: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum ControlCommand {
    Status,
    Drain {
        address: String,
        lasts: Duration,
    },
    Undrain {
        address: String,
    },
    /// Stages `fault` for `backend`, which must be the one in use.
    Drill {
        backend: SocketAddr,
        fault: StagedFault,
        lasts: Duration,
    },
    EndDrill,
}

/// A proxy answered, but in a form that this release does not read.
#[derive(Debug)]
pub struct UnsupportedRelease {
    dir: PathBuf,
    cause: serde_json::Error,
}

impl UnsupportedRelease {
    pub const FIX: &str = "run `leasegate uninstall`, then `leasegate install`; \
                           if it was started by hand, start it again from this binary";
}

impl fmt::Display for UnsupportedRelease {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { dir, cause } = self;
        write!(f, "the proxy in {} is of a release that this one cannot read ({cause}): {}", dir.display(), Self::FIX)
    }
}

impl std::error::Error for UnsupportedRelease {}

/// Asks the proxy whose state directory is `dir`. The error may be an [`UnsupportedRelease`].
pub async fn status(dir: &Path) -> anyhow::Result<Status> {
    let answer: Value = ask(dir, &ControlCommand::Status).await?;
    Ok(serde_json::from_value(answer).map_err(|cause| UnsupportedRelease { dir: dir.to_owned(), cause })?)
}

/// Sends `command` to the socket in `dir`, and returns the reply.
pub async fn ask<T: DeserializeOwned>(dir: &Path, command: &ControlCommand) -> anyhow::Result<T> {
    let exchange = async {
        let mut stream = connect(dir.to_owned()).await?;
        write(&mut stream, command).await?;
        read::<Result<T, String>>(&mut stream).await
    };
    let answer = timeout(EXCHANGE_TIMEOUT, exchange).await.unwrap_or_else(|late| Err(late.into()));
    let fix = match answer.as_ref().map_err(io::Error::kind) {
        Err(io::ErrorKind::PermissionDenied) => "run this as the directory's owner, usually root",
        Err(io::ErrorKind::TimedOut) => "check that the directory's disk answers, and that the proxy is not stopped",
        _ => "check that `leasegate run` is running with this --state-dir",
    };
    answer.with_context(|| format!("no proxy answers in {} ({fix})", dir.display()))?.map_err(|error| anyhow!(error))
}

#[expect(clippy::disallowed_methods, reason = "offloaded")]
async fn connect(dir: PathBuf) -> io::Result<UnixStream> {
    // A pod may have left a link here, to any socket of the host's.
    let connect = move || {
        let socket =
            rustix::fs::open(dir.join(SOCKET), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        std::os::unix::net::UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
    };
    let stream = offload(connect).await?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

/// The caller holds the directory's lock, so any existing socket is stale and is replaced.
#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn bind(dir: PathBuf) -> io::Result<UnixListener> {
    let bind = move || {
        let dir = File::open(dir)?;
        let path = socket_path(&dir);
        _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    };
    offload(bind).await
}

/// Whether the socket's file is gone. A listener gets no error for that: it only stops getting callers.
#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn is_deleted(dir: PathBuf) -> bool {
    offload(move || dir.is_dir() && matches!(dir.join(SOCKET).try_exists(), Ok(false))).await
}

/// Reads one command from `stream`, and writes back the result of `handle`.
pub async fn answer(mut stream: UnixStream, handle: impl AsyncFnOnce(ControlCommand) -> anyhow::Result<Value>) {
    let exchange = async {
        let result = async { handle(read(&mut stream).await?).await }.await;
        write(&mut stream, &result.map_err(|error| format!("{error:#}"))).await
    };
    _ = timeout(EXCHANGE_TIMEOUT, exchange).await;
}

/// A socket's path may hold only 107 bytes, and a state directory's can be longer.
fn socket_path(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into()
}

async fn read<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(LINE_LIMIT)).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}

async fn write(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    async fn status_from(reply: Value) -> anyhow::Result<Status> {
        let dir = tempfile::tempdir().unwrap();
        let listener = bind(dir.path().to_owned()).await.unwrap();
        let proxy = async { answer(listener.accept().await.unwrap().0, async |_| Ok(reply)).await };
        tokio::join!(status(dir.path()), proxy).0
    }

    #[tokio::test]
    async fn a_link_to_another_socket_is_not_followed() {
        let [state, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let _listener = bind(other.path().to_owned()).await.unwrap();
        std::os::unix::fs::symlink(other.path().join(SOCKET), state.path().join(SOCKET)).unwrap();
        connect(other.path().to_owned()).await.unwrap();
        connect(state.path().to_owned()).await.unwrap_err();
    }

    #[tokio::test]
    async fn a_status_that_lacks_required_fields_names_the_upgrade_step() {
        let mut reply = json!({
            "version": "0.1.0", "client": "system:node:w", "listen": "127.0.0.1:7443", "uptime_seconds": 1.5,
            "restarts": 0, "backends": [], "renewals": 0, "dropped_records": 0, "warnings": [],
        });
        let error = status_from(reply.clone()).await.unwrap_err();
        assert!(error.is::<UnsupportedRelease>(), "{error:#}");
        assert!(error.to_string().contains("`leasegate uninstall`, then `leasegate install`"), "{error:#}");

        reply["build"] = json!("0123456789ab");
        reply["dropped_log_lines"] = json!(0);
        reply["waiting_for_port"] = json!(false);
        reply["bypassed"] = json!(false);
        assert_eq!(status_from(reply).await.unwrap().client, "system:node:w");
    }
}
