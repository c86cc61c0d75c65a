use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::json;

use crate::node::detect::flags::{HostFlags, ProxyFlags};
use crate::node::host::{self, Host};
use crate::node::install::{self, InstallProgress, InstallRequest};
use crate::node::setup::Setup;
use crate::telemetry::control;

/// Put this host's kubelet, controller manager or scheduler behind the proxy, or upgrade the proxy
///
/// Runs `check`, starts the proxy as a static pod, restarts the client on it, and waits for a renewal to pass through.
/// If none does, everything is undone. From then on, a relay on the host serves the client whenever the proxy is away.
///
/// Running it again is safe. With another binary it is the upgrade, or the downgrade, and restarts no client. Flags are
/// remembered until `uninstall`. The client's own kubeconfig is never written.
#[derive(clap::Args)]
pub struct InstallArgs {
    #[command(flatten)]
    proxy: ProxyFlags,
    #[command(flatten)]
    host_flags: HostFlags,
    /// Check, and show what would be written, changing nothing
    #[arg(long)]
    dry_run: bool,
    /// Only write the files, for the host whose root is DIR; contact and start nothing. Other paths are that host's
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// How long to wait for the proxy, and then for its client. A kubelet gets at most 20s, so its node stays Ready
    #[arg(long, default_value = "90s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    format: super::output::Format,
}

pub async fn run(
    InstallArgs { proxy, host_flags, dry_run, root, timeout, format }: InstallArgs,
) -> anyhow::Result<ExitCode> {
    let json = format.is_json();
    let host = Host::new(root.as_deref())?;
    let mut progress = InstallProgress::default();
    if json {
        host::print_steps_to_stderr();
    }
    let request = InstallRequest { host: &host, proxy: &proxy, host_flags: &host_flags, dry_run, timeout };
    let result = install::run(request, &mut progress).await;
    if json {
        let status = match Setup::load(&host, proxy.client).ok().flatten().filter(|_| host.is_live()) {
            Some(setup) => Some(
                crate::node::status::for_install(&host, &setup, control::status(&setup.state_dir).await.is_ok()).await,
            ),
            None => None,
        };
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        super::print_json(&json!({
            "version": 1, "client": proxy.client, "outcome": progress.outcome, "error": error, "checks": progress.checks,
            "standing": status,
        }))?;
    }
    result.map(|()| ExitCode::SUCCESS)
}
