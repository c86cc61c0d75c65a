use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::node::flags::{HostFlags, ProxyFlags};
use crate::node::host::Host;
use crate::node::install::{self, Request};

/// Put this host's kubelet, controller manager or scheduler behind the proxy, or upgrade the proxy
///
/// Runs `check`, starts the proxy as a static pod, restarts the client on it, and waits for a renewal to pass through.
/// If none does, everything is undone. A watchdog then sends the client direct if the proxy is away for 20 s.
///
/// Running it again is safe. With another binary it is the upgrade, or the downgrade; after a fall-back it is the way
/// back. Flags are remembered until `uninstall`. The client's own kubeconfig is never written.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    proxy: ProxyFlags,
    #[command(flatten)]
    place: HostFlags,
    /// Check, and show what would be written, changing nothing
    #[arg(long)]
    dry_run: bool,
    /// Only write the files, for the host whose root is DIR; contact and start nothing. Other paths are that host's
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// How long to wait for the proxy, and then for its client. A kubelet gets at most 20s, so its node stays Ready
    #[arg(long, default_value = "90s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub async fn run(Args { proxy, place, dry_run, root, timeout }: Args) -> anyhow::Result<ExitCode> {
    let host = Host::new(root.as_deref())?;
    install::run(Request { host: &host, proxy: &proxy, place: &place, dry_run, timeout }).await?;
    Ok(ExitCode::SUCCESS)
}
