use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use super::cluster::ClusterFlags;
use super::defaults::STATE_DIR;
use super::limits::raise_descriptor_limit;
use crate::base::terminal::{count, plain};
use crate::coordinator::{events, publish};
use crate::k8s::client::within;
use crate::k8s::resolve::HostPort;
use crate::telemetry::control::{self, ControlCommand};
use crate::telemetry::standing::Protection;
use crate::tools::cluster::servers::ServerInventory;
use crate::tools::drain::{target, wait};
use crate::tools::fleet::inventory::{Inventory, NodePods};
use crate::tools::fleet::{list_names, node_status};

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Move traffic off an API server before it is stopped
///
/// New requests move at once, running ones finish, and watches end cleanly over a few seconds. A proxy with no
/// better backend goes on using a drained one. With --fleet, --kubeconfig or --context it drains the server for every
/// node, and otherwise for this node alone.
#[derive(clap::Args)]
#[command(after_help = "Example:
  leasegate drain cp-1 --fleet --wait

With --wait, the exit status is 3 if some nodes have not left the server.")]
pub struct DrainArgs {
    #[command(flatten)]
    target: DrainTarget,
    /// How long the drain lasts. Proxies cap it at their `drain_limit`, 2h by default
    #[arg(long = "for", value_name = "DURATION", default_value = "30m", value_parser = humantime::parse_duration)]
    lasts: Duration,
    /// Drain HOST:PORT for every node, though the cluster does not list it as an API server
    #[arg(long)]
    force: bool,
    /// Return when the nodes have left the server, or name those that have not
    #[arg(long)]
    wait: bool,
    /// How long to wait for them
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration, requires = "wait")]
    timeout: Duration,
}

/// End a drain early
#[derive(clap::Args)]
pub struct UndrainArgs {
    #[command(flatten)]
    target: DrainTarget,
}

#[derive(clap::Args)]
struct DrainTarget {
    /// The API server, as `leasegate status` shows it. For every node, its Node's name will do
    #[arg(value_name = "HOST:PORT")]
    server: String,
    /// On this node alone: the proxy's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, conflicts_with_all = ["fleet", "kubeconfig", "context"])]
    state_dir: PathBuf,
    /// On every node
    #[arg(long)]
    fleet: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl DrainTarget {
    fn is_for_fleet(&self) -> bool {
        self.fleet || self.cluster.is_given()
    }

    fn address(&self) -> anyhow::Result<String> {
        let parsed = self.server.parse::<HostPort>().map_err(anyhow::Error::msg);
        Ok(parsed.with_context(|| format!("cannot use {}", self.server))?.to_string())
    }

    async fn on_node(&self, command: impl FnOnce(String) -> ControlCommand) -> anyhow::Result<()> {
        let answer = async { control::ask::<String>(&self.state_dir, &command(self.address()?)).await };
        print(&answer.await.map_err(|error| {
            anyhow::anyhow!("{error:#}\nThat was for this node alone. For every node, add --fleet.")
        })?)
    }
}

pub async fn run(args: DrainArgs) -> anyhow::Result<ExitCode> {
    let DrainArgs { target, lasts, .. } = &args;
    anyhow::ensure!(!lasts.is_zero(), "--for must be longer than zero; `leasegate undrain` ends a drain");
    if target.is_for_fleet() {
        return on_fleet(&args).await;
    }
    target.on_node(|address| ControlCommand::Drain { address, lasts: *lasts }).await?;
    if !args.wait {
        return Ok(ExitCode::SUCCESS);
    }
    let address = target.address()?;
    let ask = async |(): &()| control::status(&target.state_dir).await;
    report_wait(&address, 1, &wait::until_left(&address, vec![("this node".into(), ())], ask, args.timeout).await)
}

async fn on_fleet(args: &DrainArgs) -> anyhow::Result<ExitCode> {
    let client = args.target.cluster.connect().await?;
    let servers = within(LIST_TIMEOUT, ServerInventory::read(&client.clone().into())).await;
    let resolved = servers.context("cannot read the list of API servers").and_then(|servers| {
        let server = target::resolve(&args.target.server, &servers)?;
        Ok((server.to_string(), servers.node_of(server).map(String::from)))
    });
    let (address, node) = match resolved {
        Err(_) if args.force => (args.target.address()?, None),
        resolved => resolved?,
    };
    let drain = publish::drain(&client, &address, args.lasts).await?;
    // The coordinator posts it too, so it is no loss if this user may not.
    _ = within(EVENT_TIMEOUT, events::post(&client, &drain, node.as_deref())).await;
    let lasts = humantime::format_duration(args.lasts);
    print(&format!("{address} is drained for {lasts} on every node that may read the drains."))?;
    if !args.wait {
        print("Before you stop it, run this again with --wait, which returns once the nodes have left.")?;
        return Ok(ExitCode::SUCCESS);
    }

    raise_descriptor_limit();
    let (mut asked, mut passed_over) = (Vec::new(), Vec::new());
    for node in Inventory::read(&client, None).await?.nodes {
        match node.state {
            Protection::Absent if !node.worker => {}
            _ if node.state == Protection::Absent || node.is_silent => passed_over.push(node.name),
            _ => asked.push((node.name, node.pods)),
        }
    }
    if !passed_over.is_empty() {
        let names = list_names(passed_over.iter().map(String::as_str));
        print(&format!("No drain moves these nodes, which have no leasegate or have gone silent: {names}"))?;
    }
    let ask = async |pods: &NodePods| {
        let (standing, status) = node_status::fetch(&client, pods).await?;
        let is_protected = standing.state == Protection::Protected;
        status
            .filter(|_| is_protected)
            .with_context(|| format!("it is {}, so no drain moves it", standing.state.label()))
    };
    let total = asked.len();
    report_wait(&address, total, &wait::until_left(&address, asked, ask, args.timeout).await)
}

fn report_wait(address: &str, total: usize, remaining: &BTreeMap<String, String>) -> anyhow::Result<ExitCode> {
    print(&format!("{} of {} left {address}.", total - remaining.len(), count(total as u64, "node")))?;
    let mut by_reason = BTreeMap::<_, Vec<&str>>::new();
    for (name, why) in remaining {
        by_reason.entry(why).or_default().push(name);
    }
    for (why, names) in by_reason {
        print(&format!("Not left: {}", list_names(names)))?;
        print(&format!("  Reason: {why}"))?;
    }
    Ok(ExitCode::from(if remaining.is_empty() { 0 } else { 3 }))
}

pub async fn undrain(UndrainArgs { target }: UndrainArgs) -> anyhow::Result<ExitCode> {
    if !target.is_for_fleet() {
        return target.on_node(|address| ControlCommand::Undrain { address }).await.map(|()| ExitCode::SUCCESS);
    }
    let client = target.cluster.connect().await?;
    let servers = within(LIST_TIMEOUT, ServerInventory::read(&client.clone().into())).await.unwrap_or_default();
    // A server that has gone, or a drain that was forced, is in no list.
    let resolved = target::resolve(&target.server, &servers).map(|server| server.to_string());
    let address = resolved.or_else(|refusal| target.address().map_err(|_| refusal))?;
    print(&publish::undrain(&client, &address).await?).map(|()| ExitCode::SUCCESS)
}

fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", plain(text))?)
}
