//! The probe socket, by which the watchdog reaches a proxy, whether or not that has its port.
//!
//! It is an abstract Unix socket, so it needs no disk and no mount, and the kernel says which process is behind it even
//! while that process is frozen. What passes through is the same TLS and HTTP as on the port. The two ends may be of
//! different releases.

use std::io;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixListener;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

/// A GET here is answered with a [`ProbeAnswer`].
pub const PATH: &str = "/leasegate/guard";
/// The header in which the watchdog passes on its counters, for the proxy's metrics.
pub const TALLY: &str = "leasegate-tally";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProbeAnswer {
    /// The caller showed what the proxy takes for its client's key or token.
    pub knows_client: bool,
    pub has_port: bool,
    /// No backend works, or the client's last lease request failed.
    pub troubled: bool,
    /// Every backend has failed by its silence, which no load explains.
    pub hears_nobody: bool,
    /// The server in use, while the kubeconfig's own has failed.
    pub detour: Option<SocketAddr>,
}

/// Opens the probe socket of the proxy that serves on `listen`.
pub fn open(listen: SocketAddr) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&std::os::unix::net::SocketAddr::from_abstract_name(name(listen))?)
}

/// Connects to the probe socket of the proxy that serves on `listen`. Also returns its supervisor's process ID.
#[expect(clippy::disallowed_methods, reason = "an abstract name is on no disk")]
pub async fn connect(listen: SocketAddr) -> Option<(UnixStream, Pid)> {
    let stream = UnixStream::connect(format!("\0{}", name(listen))).await.ok().filter(is_own_user)?;
    let pid = Pid::from_raw(stream.peer_cred().ok()?.pid()?)?;
    Some((stream, pid))
}

/// An abstract socket has no permissions, so each end checks the other.
pub fn is_own_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

fn name(listen: SocketAddr) -> String {
    format!("leasegate/{listen}")
}
