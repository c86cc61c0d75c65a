//! Claims the state directory and the ports.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};

use crate::k8s::credentials::serving::KEY_FILE;

/// A proxy that has just been killed takes a moment to release its lock and its ports.
const TRIES: u32 = 20;
const TRY_AGAIN: Duration = Duration::from_millis(25);

/// The lock is on the directory itself, so it can be taken on a read-only or full disk. It lasts as long as the file.
#[expect(clippy::disallowed_methods, reason = "nothing is served or supervised yet")]
pub async fn directory(dir: &Path) -> anyhow::Result<File> {
    let name = dir.display();
    let opened = DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| File::open(dir));
    let file = opened
        .with_context(|| format!("cannot make the state directory {name}; give a --state-dir that is writable"))?;
    match with_retries(|| file.try_lock()).await {
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another leasegate is already running on the state directory {name}; stop it, or give another --state-dir"
            )
        }
        Err(TryLockError::Error(error)) => {
            tracing::warn!("cannot lock {name}, so a second proxy there would go unnoticed: {error}")
        }
        Ok(()) => {}
    }
    // Restricting a directory that others use, such as /tmp, would break them.
    let mode = file.metadata()?.permissions().mode();
    let ours = mode & 0o1000 == 0 && (dir.join(KEY_FILE).exists() || dir.read_dir()?.next().is_none());
    if mode & 0o077 != 0 && !(ours && file.set_permissions(Permissions::from_mode(0o700)).is_ok()) {
        tracing::warn!(
            "other users can enter the state directory {name}; give leasegate one of its own, with mode 700"
        );
    }
    Ok(file)
}

pub async fn port(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    match with_retries(|| crate::base::port::open(address)).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{address} is already in use; stop what listens there, or give another {flag}")
        }
        bound => bound.with_context(|| format!("cannot listen on {address}; give another {flag}")),
    }
}

pub async fn door(listen: SocketAddr) -> anyhow::Result<UnixListener> {
    let opened = with_retries(|| crate::base::probe_socket::open(listen)).await;
    opened.with_context(|| format!("another leasegate may be running for {listen}; `ss -xlp` shows who has its socket"))
}

async fn with_retries<T, E>(attempt: impl Fn() -> Result<T, E>) -> Result<T, E> {
    for _ in 1..TRIES {
        if let Ok(value) = attempt() {
            return Ok(value);
        }
        tokio::time::sleep(TRY_AGAIN).await;
    }
    attempt()
}
