use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::{sleep, timeout};

use super::defaults::STATE_DIR;
use super::run::{self, RunArgs};
use crate::base::disk;
use crate::base::signals::StopSignal;
use crate::k8s::credentials::SERVICE_ACCOUNT_DIR;
use crate::policy::injection::{EXPORT_DIR, PORT};
use crate::proxy::account_copy::{self, AUTHORITY};

/// With these, all buffers together stay well within the least memory limit that a sidecar is given.
const SMALL_BUFFERS: &str = "buffer_bytes: 33554432\nstranger_bytes: 8388608\n";
/// After this the pod goes on without waiting for its sidecar.
const START_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Serve the other containers of this pod. The container that injection adds runs this
#[derive(clap::Args)]
pub struct SidecarArgs {
    /// On loopback. The metrics are on the next port, on every address
    #[arg(long, default_value_t = PORT, value_parser = clap::value_parser!(u16).range(1..65_535))]
    port: u16,
    /// The container has a memory limit
    #[arg(long)]
    small_buffers: bool,
    /// Only wait until the other containers can start
    #[arg(long)]
    wait: bool,
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,
    #[arg(long, value_name = "DIR", default_value = SERVICE_ACCOUNT_DIR)]
    service_account_dir: PathBuf,
    /// The other containers' service account directory
    #[arg(long, value_name = "DIR", default_value = EXPORT_DIR)]
    export_dir: PathBuf,
    #[arg(long, hide = true)]
    serving: Option<u64>,
}

pub async fn run(args: SidecarArgs) -> anyhow::Result<ExitCode> {
    if args.wait {
        let is_awaited =
            || args.service_account_dir.join("token").exists() && !args.export_dir.join(AUTHORITY).exists();
        let exported = async {
            while is_awaited() {
                sleep(POLL_INTERVAL).await;
            }
        };
        _ = timeout(START_TIMEOUT, exported).await;
        return Ok(ExitCode::SUCCESS);
    }
    if args.serving.is_some() {
        return run::run(run_args(&args)).await;
    }
    // A sidecar that exits keeps the pod's other containers from starting.
    let mut stop = StopSignal::listen()?;
    let mut reported = String::new();
    loop {
        let why = match supervise(&args).await {
            Ok(ExitCode::SUCCESS) => return Ok(ExitCode::SUCCESS),
            Ok(_) => "the proxy did not start".into(),
            Err(error) => format!("{error:#}"),
        };
        if std::mem::replace(&mut reported, why) != reported {
            tracing::warn!("serving nothing for now: {}", crate::base::terminal::plain(&reported));
        }
        // The token may have other uses.
        _ = account_copy::copy(&args.service_account_dir, &args.export_dir, "");
        if timeout(RETRY_INTERVAL, stop.requested()).await.is_ok() {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

async fn supervise(args: &SidecarArgs) -> anyhow::Result<ExitCode> {
    ensure!(args.service_account_dir.join("token").exists(), "this pod has no service account token");
    if args.small_buffers {
        let path = config_file(&args.state_dir);
        disk::replace(&path, SMALL_BUFFERS.as_bytes(), 0o600)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    run::run(run_args(args)).await
}

/// Beside the state directory, which the supervisor has yet to make.
fn config_file(state_dir: &Path) -> PathBuf {
    state_dir.with_extension("yaml")
}

fn run_args(args: &SidecarArgs) -> RunArgs {
    let is_ipv6 = std::env::var("KUBERNETES_SERVICE_HOST").is_ok_and(|host| host.parse::<Ipv6Addr>().is_ok());
    let any: IpAddr = if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    RunArgs {
        kubeconfig: None,
        in_cluster: true,
        state_dir: args.state_dir.clone(),
        listen: (Ipv4Addr::LOCALHOST, args.port).into(),
        backends: Vec::new(),
        client_version: None,
        metrics_listen: Some((any, args.port + 1).into()),
        relay_listen: None,
        config: args.small_buffers.then(|| config_file(&args.state_dir)),
        cert_dir: None,
        service_account_dir: args.service_account_dir.clone(),
        export_kubeconfig: None,
        export_account: Some(args.export_dir.clone()),
        guarded: false,
        serving: args.serving,
    }
}
