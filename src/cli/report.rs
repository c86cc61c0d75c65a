use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use jiff::Timestamp;

use super::cluster::ClusterFlags;
use super::defaults::STATE_DIR;
use super::limits::raise_descriptor_limit;
use super::output::Output;
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::setup;
use crate::tools::fleet::collect::{CollectOptions, CollectedReports};
use crate::tools::fleet::inventory::Inventory;
use crate::tools::fleet::report::FleetReport;
use crate::tools::report::{Report, Window};

/// Say from the journal what happened to the Lease
///
/// Shows renewals, latency by backend, hedges and the longest gaps, and groups trouble into incidents, each with a
/// verdict and its evidence. It needs no API server and no running proxy, so a copy of the directory will do.
/// It judges only the time that the journal covers, and says separately how long ago that ends.
///
/// With --fleet, it gathers the reports of a cluster's nodes, or of many copied directories, and makes one incident of
/// what many nodes saw. Nodes that do not answer are listed, and are no failure.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  leasegate report --state-dir /var/lib/leasegate --since 2h --html report.html
  leasegate report --fleet --since 12h --html fleet.html
  leasegate report --fleet --state-dir copies/*")]
pub struct ReportArgs {
    /// The proxy's state directory. With --fleet, any number of copies [default: /var/lib/leasegate]
    #[arg(long, value_name = "DIR", num_args = 1..)]
    state_dir: Vec<PathBuf>,
    /// Read the kubelet's journal on the host whose root is DIR
    #[arg(long, value_name = "DIR", conflicts_with_all = ["state_dir", "fleet"])]
    root: Option<PathBuf>,
    /// Leave out what is older than this, such as `2h`, `3d` or `2030-01-31T08:00:00Z`
    #[arg(long, value_name = "AGE|TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Leave out what is newer than this, given in the same way
    #[arg(long, value_name = "AGE|TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    #[command(flatten)]
    output: Output,

    /// Merge the reports of many nodes
    #[arg(long, help_heading = "Across a fleet")]
    fleet: bool,
    #[command(flatten, next_help_heading = "Across a fleet")]
    cluster: ClusterFlags,
    /// Only the nodes that match this label selector
    #[arg(long, short = 'l', requires = "fleet", help_heading = "Across a fleet")]
    selector: Option<String>,
    /// How many nodes to ask at once
    #[arg(long, value_name = "N", default_value = "100", value_parser = clap::value_parser!(u16).range(1..=1000))]
    #[arg(requires = "fleet", help_heading = "Across a fleet")]
    concurrency: u16,
    /// How long to wait for each node
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = humantime::parse_duration)]
    #[arg(requires = "fleet", help_heading = "Across a fleet")]
    timeout: Duration,
}

pub async fn run(args: ReportArgs) -> anyhow::Result<ExitCode> {
    if let Some((since, until)) = args.since.zip(args.until) {
        anyhow::ensure!(since <= until, "--until ({until:.0}) is before --since ({since:.0}); swap them");
    }
    let window = Window { since: args.since, until: args.until };
    if args.fleet {
        args.output.write(&on_fleet(&args, window).await?, FleetReport::html)?;
        return Ok(ExitCode::SUCCESS);
    }
    anyhow::ensure!(!args.cluster.is_given(), "--kubeconfig and --context need --fleet");
    let dir = match (&args.state_dir[..], &args.root) {
        ([], None) => STATE_DIR.into(),
        ([], Some(root)) => Host::new(Some(root)).map(|host| host.path(setup::state_dir(&host, Client::Kubelet)))?,
        ([dir], _) => dir.clone(),
        _ => anyhow::bail!("several state directories need --fleet, which merges their reports"),
    };
    args.output.write(&Report::read(&dir, window)?, Report::html)?;
    Ok(ExitCode::SUCCESS)
}

async fn on_fleet(args: &ReportArgs, window: Window) -> anyhow::Result<FleetReport> {
    args.output.check()?;
    let mut collected = CollectedReports::default();
    if args.cluster.is_given() || args.state_dir.is_empty() {
        raise_descriptor_limit();
        let client = args.cluster.connect().await?;
        let inventory = Inventory::read(&client, args.selector.as_deref()).await?;
        let options = CollectOptions { window, concurrency: args.concurrency.into(), timeout: args.timeout };
        collected.fetch_all(client, inventory, &options).await?;
    }
    collected.read_copies(&args.state_dir, window);
    Ok(FleetReport::of(collected))
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    match humantime::parse_duration(text) {
        Ok(age) => Ok(Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN)),
        Err(_) => text.parse().map_err(|_| "give an age such as `2h`, or a time such as `2030-01-31T08:00:00Z`"),
    }
}
