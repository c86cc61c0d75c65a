use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::cluster::ClusterFlags;
use super::defaults::STATE_DIR;
use super::output::Output;
use super::progress;
use crate::base::signals::StopSignal;
use crate::k8s::objects::is_name;
use crate::policy::classify::LeaseName;
use crate::telemetry::control;
use crate::tools::compare::fleet::Fleet;
use crate::tools::compare::node::{self, NodeOptions};
use crate::tools::compare::{Comparison, Measurement, Mode, Winner, heartbeat};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Measure the proxy against a direct connection
///
/// On a node, it makes the same lease calls in turn directly, as a kubelet would, and through the running proxy.
/// They are reads and dry runs, and never change the Lease.
///
/// With --fleet, it watches the real Leases of two cohorts of nodes. Run either through a control-plane rollout.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  leasegate compare --for 5m --html compare.html --gate
  leasegate compare --fleet --direct '!leasegate' --proxied leasegate

Exit status with --gate:
  0 the proxy did better, or no differently    3 it did worse    4 too few samples")]
pub struct CompareArgs {
    /// The running proxy's state directory
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, conflicts_with = "fleet")]
    state_dir: PathBuf,
    /// How long to measure, such as `5m` [default: until Ctrl-C]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,
    /// With --fleet, an administrator's [default: as for kubectl]. On a node, the client's own [default: the one that the proxy serves]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Count gaps longer than this: the controller manager's --node-monitor-grace-period
    #[arg(long, value_name = "TIME", default_value = "50s", value_parser = parse_time)]
    grace: Duration,
    /// Let the exit status tell the verdict, to gate a staged roll-out
    #[arg(long)]
    gate: bool,
    #[command(flatten)]
    output: Output,

    /// The time between calls on each side
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_time)]
    #[arg(conflicts_with = "fleet", help_heading = "On a node")]
    interval: Duration,
    /// The Lease to call on [default: the one that the client renews]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_lease)]
    #[arg(conflicts_with = "fleet", help_heading = "On a node")]
    lease: Option<LeaseName>,
    /// Where the kubelet rotates its certificate [default: where the proxy looks]
    #[arg(long, value_name = "DIR", conflicts_with = "fleet", help_heading = "On a node")]
    cert_dir: Option<PathBuf>,

    /// Compare two cohorts of nodes by their real renewals
    #[arg(long, requires_all = ["direct", "proxied"], help_heading = "Across a fleet")]
    fleet: bool,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME", requires = "fleet", help_heading = "Across a fleet")]
    context: Option<String>,
    /// A label selector for the nodes that connect directly
    #[arg(long, value_name = "SELECTOR", requires = "fleet", help_heading = "Across a fleet")]
    direct: Option<String>,
    /// A label selector for the nodes that run the proxy
    #[arg(long, value_name = "SELECTOR", requires = "fleet", help_heading = "Across a fleet")]
    proxied: Option<String>,
}

pub async fn run(args: CompareArgs) -> anyhow::Result<ExitCode> {
    args.output.check()?;
    let comparison = match (&args.direct, &args.proxied) {
        (Some(direct), Some(proxied)) => on_fleet(&args, [direct, proxied]).await?.conclude(),
        _ => on_node(&args).await?,
    };
    args.output.write(&comparison, Comparison::html)?;
    Ok(match comparison.verdict {
        Winner::ProxiedWorse if args.gate => 3.into(),
        Winner::TooFewSamples if args.gate => 4.into(),
        _ => ExitCode::SUCCESS,
    })
}

async fn on_node(args: &CompareArgs) -> anyhow::Result<Comparison> {
    let status = control::status(&args.state_dir).await?;
    let options =
        NodeOptions { kubeconfig: args.kubeconfig.clone(), cert_dir: args.cert_dir.clone(), lease: args.lease.clone() };
    let (mut heartbeats, lease) = node::heartbeats(&args.state_dir, &status, options).await?;
    node::prepare(&mut heartbeats).await?;

    let scope = format!("Reads and dry runs of the Lease {}/{}", lease.namespace, lease.name);
    let measurement = RefCell::new(Measurement::new(Mode::Node, scope, args.grace.as_secs_f64()));
    let progress = || measurement.borrow().progress(measurement.borrow().now());
    let stage = heartbeats[0].stage.clone();
    let had_drill = Cell::new(false);
    let work = async {
        tokio::select! {
            never = heartbeat::interleave(&measurement, heartbeats, args.interval) => never,
            never = node::follow_drills(&args.state_dir, &stage, || had_drill.set(true)) => never,
        }
    };
    measure(args.duration, work, progress).await?;
    let mut comparison = measurement.into_inner().conclude();
    comparison.notes.extend(had_drill.get().then(|| "A drill staged a fault in this time.".into()));
    Ok(comparison)
}

async fn on_fleet(args: &CompareArgs, [direct, proxied]: [&String; 2]) -> anyhow::Result<Measurement> {
    let cluster = ClusterFlags { kubeconfig: args.kubeconfig.clone(), context: args.context.clone() };
    let fleet = Fleet::find(cluster.connect().await?, [direct.clone(), proxied.clone()]).await?;
    let scope = format!("Nodes that match `{direct}` (direct) and `{proxied}` (proxied)");
    let measurement = RefCell::new(Measurement::new(Mode::Fleet, scope, args.grace.as_secs_f64()));
    measure(args.duration, fleet.observe(&measurement), || measurement.borrow().progress(fleet.confirmed())).await?;
    let mut measurement = measurement.into_inner();
    fleet.close(&mut measurement);
    Ok(measurement)
}

/// Runs `work` until the time is up or a signal comes, with its progress on standard error.
async fn measure(
    duration: Option<Duration>,
    work: impl Future<Output = Infallible>,
    progress: impl Fn() -> String,
) -> anyhow::Result<()> {
    let mut stop = StopSignal::listen()?;
    let until = duration
        .map_or("until Ctrl-C".into(), |time| format!("for {}, or until Ctrl-C", humantime::format_duration(time)));
    // Progress that nobody reads must not end the measurement.
    let _ = writeln!(std::io::stderr(), "Measuring {until}.");
    tokio::select! {
        never = work => match never {},
        never = progress::show(PROGRESS_INTERVAL, progress) => match never {},
        () = stop.requested() => {}
        () = tokio::time::sleep(duration.unwrap_or(Duration::MAX)) => {}
    }
    Ok(())
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(365 * 86_400);
    let time = humantime::parse_duration(text).ok().filter(|time| allowed.contains(time));
    time.ok_or("give a time with its unit, from `10ms` to `365d`, such as `30s` or `5m`")
}

fn parse_lease(text: &str) -> Result<LeaseName, &'static str> {
    match text.split_once('/') {
        Some((namespace, name)) if is_name(namespace) && is_name(name) => {
            Ok(LeaseName { namespace: namespace.into(), name: name.into() })
        }
        _ => Err("give NAMESPACE/NAME, such as `kube-system/kube-scheduler`"),
    }
}
