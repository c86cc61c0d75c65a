use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::ValueEnum;
use serde::Serialize;

use super::defaults::STATE_DIR;
use super::output::print_json;
use crate::base::terminal::{count, plain, span, table};
use crate::k8s::credentials::Source;
use crate::node::client::Client;
use crate::node::host::{Host, absolute};
use crate::node::setup::Setup;
use crate::node::status::{ClientStatus, Protection};
use crate::policy::load::BudgetState;
use crate::telemetry::control::{self, UnsupportedRelease};
use crate::telemetry::status::{BudgetStatus, Status};
use crate::tools::fleet::coverage::Coverage;
use crate::tools::fleet::inventory::Inventory;
use crate::upstream::client;

/// Show how this node stands, which API server its proxy uses, why not the others, and when the Lease was last renewed
///
/// The first line begins with `protected`, `relayed`, `direct`, `not installed` or `unknown`. The exit status is 0 if a
/// proxy answers, and 1 if none does.
///
/// With --fleet, it shows how every node of a cluster stands, by what each says on its Node object.
#[derive(clap::Args)]
pub struct StatusArgs {
    /// The proxy's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, conflicts_with = "fleet")]
    state_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Exit with 0 if protected, 3 if relayed, 4 if direct, 5 if not installed and 6 if unknown. With this, --json
    /// prints the state even when no proxy answers. With --fleet, the highest of any worker counts
    #[arg(long)]
    exit_code: bool,
    /// Show coverage, versions, the nodes that are not protected, and the API servers in use
    #[arg(long, requires = "kubeconfig", help_heading = "Across a fleet")]
    fleet: bool,
    /// An administrator's kubeconfig
    #[arg(long, value_name = "ADMIN", requires = "fleet", help_heading = "Across a fleet")]
    kubeconfig: Option<PathBuf>,
    /// Only the nodes that match this label selector
    #[arg(long, short = 'l', requires = "fleet", help_heading = "Across a fleet")]
    selector: Option<String>,
}

#[derive(Serialize)]
struct StatusDocument<'a> {
    #[serde(flatten)]
    client_status: &'a ClientStatus,
    #[serde(flatten)]
    status: Option<&'a Status>,
}

pub async fn run(args: StatusArgs) -> anyhow::Result<ExitCode> {
    if let Some(admin) = &args.kubeconfig {
        return on_fleet(&args, admin).await;
    }
    let status = control::status(&args.state_dir).await;
    let client_status = client_status(&args.state_dir, &status).await?;
    match (&status, args.json) {
        (Err(_), true) if !args.exit_code => {}
        (_, true) => print_json(&StatusDocument { client_status: &client_status, status: status.as_ref().ok() })?,
        (Ok(status), false) => writeln!(std::io::stdout(), "{client_status}\n\n{}", render(status))?,
        (Err(_), false) => writeln!(std::io::stdout(), "{client_status}")?,
    }
    match status {
        _ if args.exit_code => Ok(exit_code(client_status.state)),
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(error) if client_status.state == Protection::Unknown => Err(error),
        Err(_) => {
            let why = client_status.reason.unwrap_or(client_status.summary);
            anyhow::bail!(
                "no proxy answers in {}, so none is running with this --state-dir: {why}",
                args.state_dir.display()
            )
        }
    }
}

async fn on_fleet(args: &StatusArgs, admin: &Path) -> anyhow::Result<ExitCode> {
    let client = client::connect(Source::file(admin)).await?;
    let coverage = Coverage::of(Inventory::read(&client, args.selector.as_deref()).await?);
    match args.json {
        true => print_json(&coverage)?,
        false => write!(std::io::stdout(), "{coverage}")?,
    }
    Ok(if args.exit_code { exit_code(coverage.worst()) } else { ExitCode::SUCCESS })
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
    let cause = status.as_ref().err().and_then(|error| error.downcast_ref::<io::Error>()).map(io::Error::kind);
    if cause == Some(io::ErrorKind::PermissionDenied) {
        return Ok(
            ClientStatus::unknown("the state directory is closed to this user").because(None, "run this as root")
        );
    }
    let wanted = absolute(dir).unwrap_or(dir.into());
    let mut setups = Client::value_variants().iter().filter_map(|&client| Setup::load(&host, client).ok().flatten());
    Ok(match setups.find(|setup| setup.state_dir == wanted) {
        Some(setup) => ClientStatus::for_install(&host, &setup, status.is_ok()).await,
        None if cause == Some(io::ErrorKind::TimedOut) => {
            ClientStatus::unknown("the proxy, or its disk, does not answer")
        }
        None => ClientStatus::for_uninstalled(status.as_ref().ok(), || host.has(dir.join("journal"))),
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
