use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::ValueEnum;
use serde::Serialize;

use super::cluster::ClusterFlags;
use super::defaults::STATE_DIR;
use super::output::{Format, print_json};
use crate::base::terminal::{count, plain, span, table};
use crate::node::client::{Client, UNIT_DIR};
use crate::node::host::{Host, absolute};
use crate::node::setup::Setup;
use crate::node::status::{for_install, for_uninstalled, from_proxy};
use crate::policy::load::BudgetState;
use crate::telemetry::admin;
use crate::telemetry::control::{self, UnsupportedRelease};
use crate::telemetry::standing::{ClientStatus, Protection};
use crate::telemetry::status::{BudgetStatus, Status};
use crate::tools::fleet::coverage::Coverage;
use crate::tools::fleet::inventory::{Inventory, InventoryNode};
use crate::tools::fleet::node_status;

/// For a fleet whose workers are all protected, and whose rollout is in trouble.
const EXIT_ROLLOUT: u8 = 7;

/// Show how this node stands, which API server its proxy uses, why not the others, and when the Lease was last renewed
///
/// The first line begins with `protected`, `relayed`, `direct`, `not installed` or `unknown`. The exit status is 0 if a
/// proxy answers, and 1 if none does.
///
/// With --node, it shows the same of another node. With --fleet, it shows how every node of a cluster stands, by what
/// each says on its Node object.
#[derive(clap::Args)]
pub struct StatusArgs {
    /// The proxy's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, conflicts_with = "fleet")]
    state_dir: PathBuf,
    #[command(flatten)]
    format: Format,
    /// Exit with 0 if protected, 3 if relayed, 4 if direct, 5 if not installed and 6 if unknown. With this, --json
    /// prints the state even when no proxy answers. With --fleet, the highest of any worker counts, and 7 means that all
    /// are protected but a rollout has stopped or an image cannot be pulled
    #[arg(long)]
    exit_code: bool,
    /// For --node: ask on the metrics port, from a pod that cannot reach the state directory
    #[arg(long, hide = true)]
    from_port: Option<SocketAddr>,
    /// Show coverage, versions, the nodes that are not protected, the API servers in use, and the drains
    #[arg(long, help_heading = "Across a fleet")]
    fleet: bool,
    /// Show what this command would on that Node
    #[arg(long, value_name = "NAME", conflicts_with_all = ["fleet", "state_dir"], help_heading = "Across a fleet")]
    node: Option<String>,
    /// Only the nodes that match this label selector
    #[arg(long, short = 'l', requires = "fleet", help_heading = "Across a fleet")]
    selector: Option<String>,
    #[command(flatten, next_help_heading = "Across a fleet")]
    cluster: ClusterFlags,
}

#[derive(Serialize)]
struct StatusDocument<'a> {
    #[serde(flatten)]
    client_status: &'a ClientStatus,
    #[serde(flatten)]
    status: Option<&'a Status>,
}

pub async fn run(args: StatusArgs) -> anyhow::Result<ExitCode> {
    let away = |(standing, status): (_, Option<Status>)| (standing, status.context("no proxy answers there"));
    let (client_status, mut status) = match (&args.node, args.from_port) {
        _ if args.fleet => return on_fleet(&args).await,
        (Some(node), _) => {
            let client = args.cluster.connect().await?;
            let pods = InventoryNode::pods_of(&client, node).await?;
            away(node_status::fetch(&client, &pods).await.with_context(|| format!("cannot ask {node}"))?)
        }
        _ if args.cluster.is_given() => anyhow::bail!("--kubeconfig and --context need --fleet or --node"),
        (None, Some(port)) => away(from_port(port).await),
        (None, None) => {
            let status = control::status(&args.state_dir).await;
            (client_status(&args.state_dir, &status).await?, status)
        }
    };
    if let Ok(status) = &mut status {
        status.installed = None;
    }
    match (&status, args.format.is_json()) {
        (Err(_), true) if !args.exit_code => {}
        (_, true) => print_json(&StatusDocument { client_status: &client_status, status: status.as_ref().ok() })?,
        (Ok(status), false) => writeln!(std::io::stdout(), "{client_status}\n\n{}", render(status))?,
        (Err(_), false) => writeln!(std::io::stdout(), "{client_status}")?,
    }
    match status {
        _ if args.exit_code => Ok(exit_code(client_status.state)),
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(error) if client_status.state == Protection::Unknown || args.node.is_some() => Err(error),
        Err(_) => {
            let why = client_status.reason.unwrap_or(client_status.summary);
            anyhow::bail!(
                "no proxy answers in {}, so none is running with this --state-dir: {why}",
                args.state_dir.display()
            )
        }
    }
}

async fn on_fleet(args: &StatusArgs) -> anyhow::Result<ExitCode> {
    let coverage = Coverage::of(Inventory::read(&args.cluster.connect().await?, args.selector.as_deref()).await?);
    match args.format.is_json() {
        true => print_json(&coverage)?,
        false => write!(std::io::stdout(), "{coverage}")?,
    }
    Ok(match coverage.worst() {
        _ if !args.exit_code => ExitCode::SUCCESS,
        Protection::Protected if coverage.has_problems() => EXIT_ROLLOUT.into(),
        worst => exit_code(worst),
    })
}

/// The proxy has that port, or else the watchdog, which says only how the client stands.
async fn from_port(port: SocketAddr) -> (ClientStatus, Option<Status>) {
    let page = admin::fetch(port, "/status").await.unwrap_or_default();
    let status = serde_json::from_str::<Status>(&page).ok();
    let standing = status.as_ref().and_then(from_proxy).or_else(|| serde_json::from_str(&page).ok());
    let silent = || ClientStatus::unknown(&format!("neither a proxy nor a watchdog of this release answers on {port}"));
    (standing.unwrap_or_else(silent), status)
}

fn exit_code(state: Protection) -> ExitCode {
    ExitCode::from(match state {
        Protection::Protected => 0,
        Protection::Relayed => 3,
        Protection::Direct => 4,
        Protection::Absent => 5,
        Protection::Unknown => 6,
    })
}

/// Works out from the host whether the client is protected. A proxy that is gone, or confined to its pod, cannot.
async fn client_status(dir: &Path, status: &anyhow::Result<Status>) -> anyhow::Result<ClientStatus> {
    if status.as_ref().is_err_and(|error| error.is::<UnsupportedRelease>()) {
        let unknown = ClientStatus::unknown("the proxy is of a release that this one cannot read");
        return Ok(unknown.because(None, UnsupportedRelease::FIX));
    }
    let host = Host::new(None)?;
    // In the proxy's pod, some of the host's files are in sight and the others only seem to be missing.
    if let Some(standing) = status.as_ref().ok().and_then(from_proxy).filter(|_| !host.has(UNIT_DIR)) {
        return Ok(standing);
    }
    let cause = status.as_ref().err().and_then(|error| error.downcast_ref::<io::Error>()).map(io::Error::kind);
    if cause == Some(io::ErrorKind::PermissionDenied) {
        return Ok(
            ClientStatus::unknown("the state directory is closed to this user").because(None, "run this as root")
        );
    }
    let wanted = absolute(dir).unwrap_or(dir.into());
    let mut setups = Client::value_variants().iter().filter_map(|&client| Setup::load(&host, client).ok().flatten());
    Ok(match setups.find(|setup| setup.state_dir == wanted) {
        Some(setup) => for_install(&host, &setup, status.is_ok()).await,
        None if cause == Some(io::ErrorKind::TimedOut) => {
            ClientStatus::unknown("the proxy, or its disk, does not answer")
        }
        None => for_uninstalled(status.as_ref().ok(), || host.has(dir.join("journal"))),
    })
}

fn render(status: &Status) -> String {
    let ago = |seconds| span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let restarts = if status.restarts > 0 { format!(" (restarts: {})", status.restarts) } else { String::new() };
    let Status { client, listen, .. } = status;
    let version = crate::base::version::joined(&status.version, status.build.as_deref());
    let verb = if status.waiting_for_port { "waits to serve" } else { "serves" };
    let heading =
        format!("leasegate {version} {verb} {client} on {listen}, up {}{restarts}", ago(status.uptime_seconds));
    let renewal = status.last_renewal.as_ref().map_or("Last renewal: none since the start".into(), |last| {
        format!(
            "Last renewal: {} ago, {}/{} through {}",
            ago(last.age_seconds),
            last.namespace,
            last.name,
            last.backend
        )
    });
    let discovery = status
        .discovery_age_seconds
        .map_or("Server list: not read from the cluster".into(), |age| format!("Server list: read {} ago", ago(age)));
    let rows = status.backends.iter().map(|backend| {
        [
            backend.address.clone(),
            if backend.active { "in use" } else { "" }.into(),
            backend.state.name().into(),
            backend.version.clone().unwrap_or_else(|| "-".into()),
            backend.watches.to_string(),
            backend.reason.clone(),
        ]
    });
    let relay = status.relay.as_ref().filter(|relay| relay.open).map(|relay| {
        let connections = count(relay.connections.values().sum::<usize>() as u64, "connection");
        format!("Other clients: {connections} through {}", relay.listen)
    });
    let budget = status.load_budget.map(|BudgetStatus { state, left, size }| match state {
        BudgetState::Available => format!("Load budget: {left} of {size} requests"),
        _ => format!("Load budget: {}; {}", state.name(), state.describe()),
    });
    let lines = [heading, renewal, discovery].into_iter().chain(budget).chain(relay).chain([String::new()]);
    let mut lines: Vec<_> = lines.map(|line| plain(&line)).collect();
    lines.push(table(&["BACKEND", "", "STATE", "VERSION", "WATCHES", "WHY"], rows));
    let dropped = [(status.dropped_records, "journal records"), (status.dropped_log_lines, "log lines")];
    let dropped =
        dropped.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what} were dropped"));
    lines.extend(
        status.warnings.iter().cloned().chain(dropped).map(|warning| format!("\nWarning: {}", plain(&warning))),
    );
    lines.join("\n")
}
