//! Fetches the nodes' reports: by running `leasegate report` in a pod on each, or from copies of their journals.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::AttachParams;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, timeout};

use super::inventory::{Inventory, InventoryNode};
use super::node_report::NodeReport;
use super::truncate;
use crate::k8s::objects::explain;
use crate::node::status::Protection;
use crate::policy::drain::NAMESPACE;
use crate::tools::report::{Report, Window};

/// A report with the most incidents that one can hold is about half of this.
const MAX_REPORT_BYTES: u64 = 2 << 20;
const MAX_REASON_CHARS: usize = 300;
/// The time between lines of progress, where there is no terminal.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct CollectedReports {
    pub reports: Vec<NodeReport>,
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
        let (absent, installed): (Vec<_>, Vec<_>) =
            inventory.nodes.iter().partition(|node| node.state == Protection::Absent);
        self.absent = absent.len();
        self.notes = inventory.notes;
        let total = installed.len();
        let bar =
            ProgressBar::new(total as u64).with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} nodes")?);
        let pods = Api::namespaced(client, NAMESPACE);
        let answers = stream::iter(installed).map(|node| {
            let answer = timeout(options.timeout, fetch_report(&pods, node, options.window));
            async move {
                let late = || anyhow!("no answer in {}", humantime::format_duration(options.timeout));
                (node, answer.await.unwrap_or_else(|_| Err(late())))
            }
        });
        let mut answers = pin!(answers.buffer_unordered(options.concurrency));
        let mut shown = Instant::now();
        while let Some((node, answer)) = answers.next().await {
            self.add(&node.name, answer);
            bar.inc(1);
            if bar.is_hidden() && (shown.elapsed() >= PROGRESS_INTERVAL || bar.position() == total as u64) {
                shown = Instant::now();
                _ = writeln!(std::io::stderr(), "Asked {} of {total} nodes.", bar.position());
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

async fn fetch_report(pods: &Api<Pod>, node: &InventoryNode, window: Window) -> Result<NodeReport> {
    // A silent node would hold one of the concurrent slots until its timeout.
    ensure!(!node.is_silent, "its kubelet has gone silent");
    let report_pod = node.report_pod.as_ref();
    let report_pod =
        report_pod.context("neither a proxy's pod nor the chart's runs there; copy its state directory")?;
    let mut command = ["/leasegate", "report", "--json", &report_pod.flag].map(String::from).to_vec();
    command.extend(window.since.map(|since| format!("--since={since}")));
    command.extend(window.until.map(|until| format!("--until={until}")));

    let streams = AttachParams { container: report_pod.container.clone(), ..AttachParams::default() }
        .max_stdout_buf_size(64 << 10);
    let mut process = pods.exec(&report_pod.pod, command, &streams).await.map_err(without_url)?;
    let (report, stderr) =
        tokio::try_join!(read(process.stdout(), MAX_REPORT_BYTES), read(process.stderr(), 64 << 10))?;
    if report.is_empty() {
        let status = process.take_status().context("no status")?.await.and_then(|status| status.message);
        let stderr = Some(String::from_utf8_lossy(&stderr).trim().to_owned()).filter(|text| !text.is_empty());
        return Err(anyhow!(stderr.or(status).unwrap_or("its answer was empty".into())));
    }
    NodeReport::parse(&report, window, Some(Timestamp::now()), |_| node.name.clone())
}

/// When a server cannot reach a kubelet, it quotes the whole URL before the cause.
fn without_url(error: kube::Error) -> anyhow::Error {
    let text = format!("{:#}", explain(error));
    let cause = text.split_once(" \"https://").and_then(|(_, rest)| rest.split_once("\": "));
    anyhow!(cause.map_or(text.clone(), |(_, cause)| format!("the API server cannot reach its kubelet: {cause}")))
}

async fn read(stream: Option<impl AsyncRead + Unpin>, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.context("no stream")?.take(limit + 1).read_to_end(&mut bytes).await?;
    ensure!(bytes.len() as u64 <= limit, "its answer is over {} KiB; narrow it with --since", limit >> 10);
    Ok(bytes)
}
