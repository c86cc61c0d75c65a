//! Fetches the nodes' reports: by running `leasegate report` in a pod on each, or from copies of their journals.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::{Instant, timeout};

use super::inventory::Inventory;
use super::leader_report::LeaderReport;
use super::node_report::NodeReport;
use super::truncate;
use crate::node::client::Client;
use crate::telemetry::standing::Protection;
use crate::tools::cluster::exec::ExecTarget;
use crate::tools::report::{Report, Window};

const MAX_REASON_CHARS: usize = 300;
/// The time between lines of progress, where there is no terminal.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct CollectedReports {
    pub reports: Vec<NodeReport>,
    pub leaders: Vec<LeaderReport>,
    pub unanswered: Vec<UnansweredNode>,
    /// Nodes with no leasegate, which were not asked.
    pub absent: usize,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct UnansweredNode {
    pub name: String,
    pub reason: String,
}

pub struct CollectOptions {
    pub window: Window,
    pub concurrency: usize,
    pub timeout: Duration,
}

impl CollectedReports {
    pub async fn fetch_all(
        &mut self,
        client: kube::Client,
        inventory: Inventory,
        options: &CollectOptions,
    ) -> Result<()> {
        self.absent = inventory.nodes.iter().filter(|node| node.state == Protection::Absent).count();
        let sources = sources(&inventory);
        self.notes = inventory.notes;
        let total = sources.len();
        let bar =
            ProgressBar::new(total as u64).with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} journals")?);
        let answers = stream::iter(&sources).map(async |source| (source, fetch_report(&client, source, options).await));
        let mut answers = pin!(answers.buffer_unordered(options.concurrency));
        let mut shown = Instant::now();
        while let Some((source, json)) = answers.next().await {
            let name = &source.name;
            let added = json.and_then(|json| {
                match source.is_leader {
                    true => self.leaders.extend(LeaderReport::parse(&json, name)?),
                    false => {
                        self.reports
                            .push(NodeReport::parse(&json, options.window, Some(Timestamp::now()), |_| name.clone())?)
                    }
                }
                Ok(())
            });
            if let Err(error) = added {
                self.add(name, Err(error));
            }
            bar.inc(1);
            if bar.is_hidden() && (shown.elapsed() >= PROGRESS_INTERVAL || bar.position() == total as u64) {
                shown = Instant::now();
                _ = writeln!(std::io::stderr(), "Asked for {} of {total} journals.", bar.position());
            }
        }
        bar.finish_and_clear();
        Ok(())
    }

    /// A copy stands in for a node that did not answer. Of two journals of one node, the first counts.
    pub fn read_copies(&mut self, dirs: &[impl AsRef<Path>], window: Window) {
        let mut reported: HashSet<_> = self.reports.iter().map(|report| report.node.clone()).collect();
        let bar = ProgressBar::new(dirs.len() as u64);
        for dir in bar.wrap_iter(dirs.iter().map(AsRef::as_ref)) {
            let shown = dir.display().to_string();
            let name = |client: Option<String>| {
                client.and_then(|user| Some(truncate(user.strip_prefix("system:node:")?, 253))).unwrap_or(shown.clone())
            };
            let json = Report::read(dir, window).and_then(|report| Ok(serde_json::to_vec(&report)?));
            match json.and_then(|json| NodeReport::parse(&json, window, None, name)) {
                Ok(copy) if !reported.insert(copy.node.clone()) => {
                    self.notes.push(format!("{shown} was left out: it is a second journal of {}.", copy.node));
                }
                copy => self.add(&shown, copy),
            }
        }
        bar.finish_and_clear();
        self.unanswered.retain(|node| !reported.contains(&node.name));
    }

    fn add(&mut self, name: &str, answer: Result<NodeReport>) {
        match answer {
            Ok(report) => self.reports.push(report),
            Err(error) => {
                let reason = truncate(&format!("{error:#}"), MAX_REASON_CHARS);
                self.unanswered.push(UnansweredNode { name: name.into(), reason });
            }
        }
    }
}

/// One journal in the cluster.
struct JournalSource {
    name: String,
    /// It is a controller's or a sidecar's, and no kubelet's.
    is_leader: bool,
    target: Result<ExecTarget, &'static str>,
}

fn sources(inventory: &Inventory) -> Vec<JournalSource> {
    let mut sources = Vec::new();
    // A silent node would hold one of the concurrent slots until its timeout.
    let reachable = |node: &str, target: Option<ExecTarget>, missing| {
        let found = inventory.nodes.binary_search_by(|known| known.name.as_str().cmp(node)).ok();
        let is_silent = found.is_some_and(|index| inventory.nodes[index].is_silent);
        if is_silent { Err("its kubelet has gone silent") } else { target.ok_or(missing) }
    };
    for node in &inventory.nodes {
        if node.state != Protection::Absent {
            let missing = "neither a proxy's pod nor the chart's runs there; copy its state directory";
            let target = reachable(&node.name, node.pods.for_report(Client::Kubelet), missing);
            sources.push(JournalSource { name: node.name.clone(), is_leader: false, target });
        }
        for client in [Client::ControllerManager, Client::Scheduler] {
            if let Some(target) = node.pods.for_report(client) {
                let name = format!("kube-{client} on {}", node.name);
                sources.push(JournalSource { name, is_leader: true, target: reachable(&node.name, Some(target), "") });
            }
        }
    }
    for sidecar in &inventory.sidecars {
        let target = reachable(&sidecar.node, sidecar.target.clone(), "its sidecar does not run");
        sources.push(JournalSource { name: sidecar.name.clone(), is_leader: true, target });
    }
    sources
}

async fn fetch_report(client: &kube::Client, source: &JournalSource, options: &CollectOptions) -> Result<Vec<u8>> {
    let target = source.target.as_ref().map_err(|why| anyhow!(*why))?;
    let mut arguments = ["report", "--json"].map(String::from).to_vec();
    arguments.extend(options.window.since.map(|since| format!("--since={since}")));
    arguments.extend(options.window.until.map(|until| format!("--until={until}")));
    let answer = timeout(options.timeout, target.output(client, &arguments)).await;
    answer.map_err(|_| anyhow!("no answer in {}", humantime::format_duration(options.timeout)))?
}
