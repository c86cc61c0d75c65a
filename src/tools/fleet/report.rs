//! `report --fleet`: the nodes' reports, summed up.

use jiff::Timestamp;
use serde::Serialize;

use super::collect::{CollectedReports, UnansweredNode};
use super::leader_report::LeaderReport;
use super::merge::{self, FleetIncident, LATE_GAP, NodeGap};
use super::node_report::{NodeReport, timestamp};
use crate::base::terminal::count;
use crate::tools::report::{rounded, seconds};

const MAX_INCIDENTS: usize = 1000;
const WORST_NODES: usize = 10;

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
    /// How many had time in which nobody saw whether their Lease was renewed.
    pub(super) unobserved_nodes: usize,
    pub(super) worst_nodes: Vec<NodeGap>,
    pub(super) incidents: Vec<FleetIncident>,
    pub(super) omitted_incidents: usize,
    /// The journals of controllers' proxies and sidecars.
    pub(super) leaders: Vec<LeaderReport>,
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
            "longest_gap_seconds": rounded(node.longest_gap.into()), "unobserved_seconds": rounded(node.unobserved.into()),
        })
    }))
}

impl FleetReport {
    pub fn of(collected: CollectedReports) -> Self {
        let CollectedReports { reports: mut nodes, mut leaders, mut unanswered, absent, mut notes } = collected;
        leaders.sort_by(|a, b| a.name.cmp(&b.name));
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
        let unobserved_nodes = nodes.iter().filter(|node| node.unobserved > 0.0).count();
        let blindest =
            nodes.iter().filter(|node| node.unobserved > 0.0).max_by(|a, b| a.unobserved.total_cmp(&b.unobserved));
        let on_record = if blindest.is_some() { " on record" } else { "" };
        let mut summary = match (worst_nodes.first(), late_nodes) {
            (None, _) if nodes.is_empty() => "No node gave a report.".into(),
            (None, _) => format!("{answered} had no two renewals on record in this time."),
            (Some(worst), 0) if blindest.is_some() => format!(
                "Whether every renewal was on time on {answered} is not known. The longest gap on record was {}.",
                seconds(worst.gap_seconds)
            ),
            (Some(worst), 0) => {
                format!("Renewals were fine on {answered}. The longest gap was {}.", seconds(worst.gap_seconds))
            }
            (Some(worst), late) => format!(
                "Renewals were late on {late} of {answered}. The longest gap{on_record} was {}, on {}.",
                seconds(worst.gap_seconds),
                worst.name
            ),
        };
        if let Some(blindest) = blindest {
            let nodes = count(unobserved_nodes as u64, "node");
            let time = seconds(blindest.unobserved.into());
            summary += &format!(" Nobody saw the Lease of {nodes} for a time: {time} on {}.", blindest.node);
        }
        let troubled = leaders.iter().filter(|leader| !leader.incidents.is_empty()).count();
        if troubled > 0 {
            summary += &format!(" {} met trouble.", count(troubled as u64, "controller"));
        }
        if !unanswered.is_empty() {
            summary += &format!(" {} could not be read.", count(unanswered.len() as u64, "journal"));
        }
        Self {
            version: 1,
            from: spans.clone().map(|(from, _)| from).reduce(f64::min).map(timestamp),
            to: spans.map(|(_, to)| to).reduce(f64::max).map(timestamp),
            summary,
            renewals: sum(|node| node.renewals),
            failed_requests: sum(|node| node.failed),
            late_nodes,
            unobserved_nodes,
            leaders,
            worst_nodes,
            incidents,
            omitted_incidents,
            unanswered,
            notes,
            nodes,
        }
    }
}
