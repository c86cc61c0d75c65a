use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;

use super::cluster::ClusterFlags;
use super::output::Format;
use crate::k8s::resolve::{self, HostPort};
use crate::tools::cluster::ClusterAccess;
use crate::tools::doctor::{self, Severity};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Examine every API server, Node and leader, and say what is wrong
///
/// Asks each API server separately for its readiness, version, storage latency and watch-cache lag. Then it sets each
/// Node's condition beside its Lease, and shows the leaders, which of them have a sidecar, and the drains. It needs no proxy, only reads, and takes about 15 s at
/// most, nearly all of it spent watching the Leases.
///
/// Exit status: 0 if nothing is wrong, 3 for warnings, 4 for a critical finding, 1 if it could not start.
#[derive(clap::Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    cluster: ClusterFlags,
    /// A further API server to examine, and a way in when the kubeconfig's is dead; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    backend: Vec<HostPort>,
    /// The controller manager's --node-monitor-grace-period
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = humantime::parse_duration)]
    grace: Duration,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let access = args.cluster.access().await?;
    let entry = access.entry();
    let (entries, given) = tokio::join!(
        lookup(&access, &entry),
        try_join_all(args.backend.iter().map(|backend| lookup(&access, backend))),
    );
    let given = given?.concat();
    let entries = match entries {
        Err(error) if given.is_empty() => return Err(error.context("name an API server with --backend")),
        entries => entries.inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default(),
    };
    if std::io::stderr().is_terminal() {
        eprintln!("Examining the cluster, for about 15 s...");
    }

    let examination = doctor::examine(&access, &entries, &given, args.grace).await;
    let text = if args.format.is_json() {
        serde_json::to_string_pretty(&examination)?
    } else {
        doctor::render::text(&examination)
    };
    match writeln!(std::io::stdout(), "{text}") {
        // `doctor | head` keeps its verdict.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(match examination.severity {
            Severity::Ok => 0,
            Severity::Warning => 3,
            Severity::Critical => 4,
        })),
    }
}

async fn lookup(access: &ClusterAccess, name: &HostPort) -> anyhow::Result<Vec<HostPort>> {
    if access.has_proxy {
        return Ok(vec![name.clone()]);
    }
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, resolve::lookup(&name.host, name.port)).await;
    let found = found.with_context(|| format!("looking up {} took over {LOOKUP_TIMEOUT:?}", name.host))??;
    Ok(found.into_iter().map(HostPort::from).collect())
}
