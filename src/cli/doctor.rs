use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::try_join_all;

use crate::k8s::credentials::{Credentials, Source};
use crate::k8s::resolve::{self, HostPort};
use crate::tools::doctor::{self, Severity};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Examine every API server, Node and leader, and say what is wrong
///
/// Asks each API server separately for its readiness, version, storage latency and watch-cache lag. Then it sets each
/// Node's condition beside its Lease, and shows the leaders. It needs no proxy, only reads, and takes about 15 s at
/// most, nearly all of it spent watching the Leases.
///
/// Exit status: 0 if nothing is wrong, 3 for warnings, 4 for a critical finding, 1 if it could not start.
#[derive(clap::Args)]
pub struct DoctorArgs {
    /// An administrator's kubeconfig
    #[arg(long, value_name = "FILE")]
    kubeconfig: PathBuf,
    /// A further API server to examine, and a way in when the kubeconfig's is dead; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    backend: Vec<HostPort>,
    /// The controller manager's --node-monitor-grace-period
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = humantime::parse_duration)]
    grace: Duration,
    /// Print JSON, with "severity", "findings", "servers", "nodes" and "leaders"
    #[arg(long)]
    json: bool,
}

pub async fn run(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let credentials = Credentials::load(&Source::file(args.kubeconfig)).await?;
    if let Some(problem) = &credentials.problem {
        bail!("{problem}");
    }
    let (entries, given) = tokio::join!(
        lookup(&credentials.server.host, credentials.server.port),
        try_join_all(args.backend.iter().map(|backend| lookup(&backend.host, backend.port))),
    );
    let given = given?.concat();
    let entries = match entries {
        Err(error) if given.is_empty() => return Err(error.context("name an API server with --backend")),
        entries => entries.inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default(),
    };
    if std::io::stderr().is_terminal() {
        eprintln!("Examining the cluster, for about 15 s...");
    }

    let examination = doctor::examine(&credentials, &entries, &given, args.grace).await;
    let text = if args.json { serde_json::to_string_pretty(&examination)? } else { doctor::render::text(&examination) };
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

async fn lookup(host: &str, port: u16) -> anyhow::Result<Vec<SocketAddr>> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, resolve::lookup(host, port)).await;
    found.with_context(|| format!("looking up {host} took over {LOOKUP_TIMEOUT:?}"))?
}
