use std::cell::RefCell;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::ValueEnum;

use super::cluster::ClusterFlags;
use super::defaults::STATE_DIR;
use super::output::Output;
use super::progress;
use crate::base::disk::offload;
use crate::base::signals::StopSignal;
use crate::base::staging::StagedFault;
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::setup;
use crate::tools::compare::Winner;
use crate::tools::drill::outcome::{DrillOutcome, DrillProgress};
use crate::tools::drill::{local, remote};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Stage the failure of an API server for one node, and see what the proxy gains
///
/// For a set time, the server in use looks broken to that node's proxy, and to a direct connection that is measured
/// beside it. Nothing is done to the server or to any other node. It refuses unless a second server is sound, stops at
/// any real trouble, and ends on time even if this command is killed.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  leasegate drill --node worker-1
  sudo leasegate drill --fault power-off --for 1m --html drill.html

Exit status:
  0 the proxy did better    1 no drill could run    3 it did worse    4 too few samples
  5 no difference           6 real trouble stopped the drill")]
pub struct DrillArgs {
    /// Run it on this Node, through the API [default: on this host]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// How the server looks
    #[arg(long, default_value = "storage-loss")]
    fault: StagedFault,
    /// How long the fault lasts, from 5s to 5m
    #[arg(long = "for", value_name = "TIME", default_value = "30s", value_parser = parse_length)]
    lasts: Duration,
    /// The running proxy's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, conflicts_with = "node")]
    state_dir: PathBuf,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// For --node: print each event as a line of JSON, and stop at any input or its end
    #[arg(long, hide = true)]
    events: bool,
    /// For --node: first enter the host whose root is DIR
    #[arg(long, hide = true, requires = "events")]
    root: Option<PathBuf>,
    /// For --node: only keep a pod running
    #[arg(long, hide = true)]
    idle: bool,
}

pub async fn run(args: DrillArgs) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(args.node.is_some() || !args.cluster.is_given(), "name the node to drill with --node");
    if args.idle {
        StopSignal::listen()?.requested().await;
        return Ok(ExitCode::SUCCESS);
    } else if args.events {
        return print_events(args).await;
    }
    args.output.check()?;
    let client = if args.node.is_some() { Some(args.cluster.connect().await?) } else { None };
    let mut stop = StopSignal::listen()?;
    let progress = RefCell::new(DrillProgress::new(args.fault));
    let emit = |event| progress.borrow_mut().record(event);
    let lasts = humantime::format_duration(args.lasts);
    _ = writeln!(std::io::stderr(), "Staging a fault for {lasts}. Ctrl-C ends it early.");
    let drill = async {
        let Some((client, node)) = client.zip(args.node.as_ref()) else {
            return local::run(&args.state_dir, args.fault, args.lasts, stop.requested(), emit).await;
        };
        let fault = args.fault.to_possible_value().context("that fault has no name")?;
        let arguments = ["drill", "--events", &format!("--fault={}", fault.get_name()), &format!("--for={lasts}")];
        remote::run(&client, node, &arguments.map(String::from), args.lasts, stop.requested(), emit).await
    };
    tokio::select! {
        ended = drill => ended?,
        never = progress::show(PROGRESS_INTERVAL, || progress.borrow().line()) => match never {},
    }
    let outcome = progress.into_inner().conclude()?;
    args.output.write(&outcome, DrillOutcome::html)?;
    Ok(ExitCode::from(match outcome.comparison.verdict {
        _ if outcome.stopped.is_some() => 6,
        Winner::ProxiedBetter => 0,
        Winner::ProxiedWorse => 3,
        Winner::TooFewSamples => 4,
        Winner::NoDifference => 5,
    }))
}

async fn print_events(args: DrillArgs) -> anyhow::Result<ExitCode> {
    let mut dir = args.state_dir;
    if let Some(root) = args.root {
        let entered = std::os::unix::fs::chroot(&root).and_then(|()| std::env::set_current_dir("/"));
        entered.with_context(|| format!("cannot enter {}", root.display()))?;
        dir = setup::state_dir(&Host::new(None)?, Client::Kubelet);
    }
    let stop = offload(|| _ = std::io::stdin().read_line(&mut String::new()));
    let emit = |event| _ = writeln!(std::io::stdout(), "{}", serde_json::json!(event));
    local::run(&dir, args.fault, args.lasts, stop, emit).await.map(|()| ExitCode::SUCCESS)
}

fn parse_length(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(5)..=Duration::from_secs(300);
    humantime::parse_duration(text).ok().filter(|time| allowed.contains(time)).ok_or("give a time from `5s` to `5m`")
}
