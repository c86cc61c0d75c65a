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

use super::cut;
use super::inventory::{Inventory, Member};
use super::node_report::NodeReport;
use crate::k8s::objects::explain;
use crate::node::status::Protection;
use crate::policy::drain::NAMESPACE;
use crate::tools::report::{Report, Window};

/// A report with the most incidents that one can hold is about half of this.
const LARGEST_ANSWER: u64 = 2 << 20;
const LONGEST_REASON: usize = 300;
/// Between lines of progress, where there is no terminal.
const PROGRESS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Gathered {
    pub testimonies: Vec<NodeReport>,
    pub unanswered: Vec<Unanswered>,
    /// Nodes with no leasegate, which were not asked.
    pub absent: usize,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Unanswered {
    pub name: String,
    pub reason: String,
}

pub struct Manner {
    pub window: Window,
    pub concurrency: usize,
    pub patience: Duration,
}

impl Gathered {
    pub async fn ask(&mut self, client: kube::Client, census: Inventory, manner: &Manner) -> Result<()> {
        let (absent, installed): (Vec<_>, Vec<_>) =
            census.members.iter().partition(|it| it.state == Protection::Absent);
        (self.absent, self.notes) = (absent.len(), census.notes);
        let total = installed.len();
        let bar =
            ProgressBar::new(total as u64).with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} nodes")?);
        let pods = Api::namespaced(client, NAMESPACE);
        let answers = stream::iter(installed).map(|node| {
            let answer = timeout(manner.patience, ask(&pods, node, manner.window));
            async move {
                let late = || anyhow!("no answer in {}", humantime::format_duration(manner.patience));
                (node, answer.await.unwrap_or_else(|_| Err(late())))
            }
        });
        let mut answers = pin!(answers.buffer_unordered(manner.concurrency));
        let mut shown = Instant::now();
        while let Some((node, answer)) = answers.next().await {
            self.add(&node.name, answer);
            bar.inc(1);
            if bar.is_hidden() && (shown.elapsed() >= PROGRESS || bar.position() == total as u64) {
                shown = Instant::now();
                _ = writeln!(std::io::stderr(), "Asked {} of {total} nodes.", bar.position());
            }
        }
        bar.finish_and_clear();
        Ok(())
    }

    /// A copy stands in for a node that did not answer. Of two journals of one node, the first counts.
    pub fn read_copies(&mut self, dirs: &[impl AsRef<Path>], window: Window) {
        let mut heard: HashSet<_> = self.testimonies.iter().map(|it| it.node.clone()).collect();
        let bar = ProgressBar::new(dirs.len() as u64);
        for dir in bar.wrap_iter(dirs.iter().map(AsRef::as_ref)) {
            let shown = dir.display().to_string();
            let name = |client: Option<String>| {
                client.and_then(|it| Some(cut(it.strip_prefix("system:node:")?, 253))).unwrap_or(shown.clone())
            };
            let json = Report::read(dir, window).and_then(|report| Ok(serde_json::to_vec(&report)?));
            match json.and_then(|json| NodeReport::parse(&json, window, None, name)) {
                Ok(copy) if !heard.insert(copy.node.clone()) => {
                    self.notes.push(format!("{shown} was left out: it is a second journal of {}.", copy.node));
                }
                copy => self.add(&shown, copy),
            }
        }
        bar.finish_and_clear();
        self.unanswered.retain(|node| !heard.contains(&node.name));
    }

    fn add(&mut self, name: &str, answer: Result<NodeReport>) {
        match answer {
            Ok(testimony) => self.testimonies.push(testimony),
            Err(error) => {
                let reason = cut(&format!("{error:#}"), LONGEST_REASON);
                self.unanswered.push(Unanswered { name: name.into(), reason });
            }
        }
    }
}

async fn ask(pods: &Api<Pod>, node: &Member, window: Window) -> Result<NodeReport> {
    // Each would hold a place until its time was up.
    ensure!(!node.is_silent, "its kubelet has gone silent");
    let reporter = node.reporter.as_ref();
    let reporter = reporter.context("neither a proxy's pod nor the chart's runs there; copy its state directory")?;
    let mut command = ["/leasegate", "report", "--json", &reporter.flag].map(String::from).to_vec();
    command.extend(window.since.map(|since| format!("--since={since}")));
    command.extend(window.until.map(|until| format!("--until={until}")));

    let streams = AttachParams::default().max_stdout_buf_size(64 << 10);
    let mut process = pods.exec(&reporter.pod, command, &streams).await.map_err(without_url)?;
    let (report, complaint) =
        tokio::try_join!(read(process.stdout(), LARGEST_ANSWER), read(process.stderr(), 64 << 10))?;
    if report.is_empty() {
        let status = process.take_status().context("no status")?.await.and_then(|status| status.message);
        let complaint = Some(String::from_utf8_lossy(&complaint).trim().to_owned()).filter(|text| !text.is_empty());
        return Err(anyhow!(complaint.or(status).unwrap_or("its answer was empty".into())));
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
