//! `report --fleet`: the nodes' reports, summed up.

use jiff::Timestamp;
use serde::Serialize;

use super::collect::{CollectedReports, UnansweredNode};
use super::merge::{self, FleetIncident, NodeGap};
use super::node_report::{NodeReport, timestamp};
use crate::base::terminal::count;
use crate::tools::report::{rounded, seconds};

const MAX_INCIDENTS: usize = 1000;
const WORST_NODES: usize = 10;
/// A longer gap between renewals is late: this is a kubelet's usual 10.4 s, and time for one retry.
pub const LATE_GAP: f32 = 12.0;

/// The JSON of `leasegate report --fleet --json`.
#[derive(Serialize)]
pub struct FleetReport {
    version: u32,
    pub(super) from: Option<Timestamp>,
    pub(super) to: Option<Timestamp>,
    pub(super) summary: String,
    pub(super) renewals: u64,
    pub(super) failed_requests: u64,
    /// How many nodes had a gap of over [`LATE_GAP`].
    pub(super) late_nodes: usize,
    pub(super) worst_nodes: Vec<NodeGap>,
    pub(super) incidents: Vec<FleetIncident>,
    pub(super) omitted_incidents: usize,
    pub(super) unanswered: Vec<UnansweredNode>,
    pub(super) notes: Vec<String>,
    /// The nodes that answered.
    #[serde(serialize_with = "serialize_summaries")]
    pub(super) nodes: Vec<NodeReport>,
}

fn serialize_summaries<S: serde::Serializer>(nodes: &[NodeReport], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(nodes.iter().map(|node| {
        let (from, to) = node.span.map(|(from, to)| (timestamp(from), timestamp(to))).unzip();
        serde_json::json!({
            "name": node.node, "from": from, "to": to, "renewals": node.renewals, "failed_requests": node.failed,
            "longest_gap_seconds": rounded(node.longest_gap.into()),
        })
    }))
}

impl FleetReport {
    pub fn of(CollectedReports { reports: mut nodes, mut unanswered, absent, mut notes }: CollectedReports) -> Self {
        nodes.sort_by(|a, b| a.node.cmp(&b.node));
        unanswered.sort_by(|a, b| a.name.cmp(&b.name));
        let (incidents, omitted_incidents) = merge::incidents(&nodes, MAX_INCIDENTS);
        let sum = |part: fn(&NodeReport) -> u32| nodes.iter().map(|node| u64::from(part(node))).sum::<u64>();
        let spans = nodes.iter().filter_map(|node| node.span);
        let left_out = [
            (absent as u64, "node", "with no leasegate left out"),
            (nodes.iter().filter(|node| node.span.is_none()).count() as u64, "node", "had no record of this time"),
            (sum(|node| node.omitted), "incident", "of single nodes left out; narrow the report with --since"),
            (omitted_incidents as u64, "small incident", "left out"),
        ];
        let left_out = left_out.into_iter().filter(|(n, ..)| *n > 0);
        notes.extend(left_out.map(|(n, noun, rest)| format!("{} {rest}.", count(n, noun))));

        let worst_nodes =
            merge::longest_gaps(nodes.iter().map(|node| (node.node.as_str(), node.longest_gap)), WORST_NODES);
        let late_nodes = nodes.iter().filter(|node| node.longest_gap > LATE_GAP).count();
        let answered = count(nodes.len() as u64, "node");
        let mut summary = match (worst_nodes.first(), late_nodes) {
            (None, _) if nodes.is_empty() => "No node gave a report.".into(),
            (None, _) => format!("{answered} had no two renewals on record in this time."),
            (Some(worst), 0) => {
                format!("Renewals were fine on {answered}. The longest gap was {}.", seconds(worst.gap_seconds))
            }
            (Some(worst), late) => format!(
                "Renewals were late on {late} of {answered}. The longest gap was {}, on {}.",
                seconds(worst.gap_seconds),
                worst.name
            ),
        };
        if !unanswered.is_empty() {
            summary += &format!(" {} did not answer.", count(unanswered.len() as u64, "node"));
        }
        Self {
            version: 1,
            from: spans.clone().map(|(from, _)| from).reduce(f64::min).map(timestamp),
            to: spans.map(|(_, to)| to).reduce(f64::max).map(timestamp),
            summary,
            renewals: sum(|node| node.renewals),
            failed_requests: sum(|node| node.failed),
            late_nodes,
            worst_nodes,
            incidents,
            omitted_incidents,
            unanswered,
            notes,
            nodes,
        }
    }
}
