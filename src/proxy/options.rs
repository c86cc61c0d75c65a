//! What a proxy is started with.

use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use crate::base::handover::Handover;
use crate::k8s::credentials::Source;
use crate::k8s::resolve::HostPort;
use crate::policy::skew::Minor;

pub struct Options {
    pub source: Source,
    pub dir: PathBuf,
    pub listen: SocketAddr,
    pub metrics_listen: Option<SocketAddr>,
    pub relay_listen: Option<SocketAddr>,
    /// The host's watchdog shares its ports, and writes the client's kubeconfig.
    pub guarded: bool,
    pub backends: Vec<HostPort>,
    /// Overrides what the client's requests say.
    pub client_version: Option<Minor>,
    pub config: Option<PathBuf>,
    /// A second copy of the client's kubeconfig, for another user to read.
    pub export: Option<PathBuf>,
    /// Makes it an injected sidecar, which keeps a copy of the service account here.
    pub export_account: Option<PathBuf>,
    pub restarts: u64,
    pub handover: Handover,
}

/// The listening sockets. With `--guarded`, each is bound only when the proxy is ready and the port is free.
pub struct Sockets {
    pub callers: TcpListener,
    pub metrics: Option<TcpListener>,
    /// Not bound yet, because a relay port that is taken must not keep the client waiting.
    pub relay: Option<TcpListener>,
    pub door: Option<UnixListener>,
}
