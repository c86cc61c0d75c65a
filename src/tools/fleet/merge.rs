//! Makes one incident of what many nodes saw.
//!
//! Nodes' incidents about one server, or else with one verdict, form a group while they overlap. Groups about the
//! control plane that begin together are then joined: two hosts that lose power, or a host and the election after it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::node_report::{NodeIncident, NodeReport, timestamp};
use crate::base::terminal::count;
use crate::telemetry::record::Cause;
use crate::tools::report::{Drainer, IncidentKind, describe_cause, rounded, seconds};

/// A node that does not use a server learns this much later that it has failed. It covers clocks that differ, too.
const DETECTION_LAG: f64 = 90.0;
/// A kubelet renews this often, so each notices a fault within it.
const SIMULTANEOUS: f64 = 15.0;
/// One node that can never reach a server must not merge all of that server's later incidents into one.
const MAX_EXTENSION: f32 = 600.0;
const WORST_NODES: usize = 5;
/// A longer gap between renewals is late: this is a kubelet's usual 10.4 s, and time for one retry.
pub const LATE_GAP: f32 = 12.0;
const RENEWAL_PERIOD: f64 = 10.4;

#[derive(Serialize)]
pub struct FleetIncident {
    /// The verdict that most nodes gave.
    pub verdict: IncidentKind,
    pub summary: String,
    pub start: Timestamp,
    pub end: Timestamp,
    pub ongoing: bool,
    /// How many nodes it touched.
    pub nodes: usize,
    /// How many of them renewed late.
    pub late_nodes: usize,
    /// How many nodes gave each verdict.
    pub verdicts: BTreeMap<IncidentKind, usize>,
    /// The servers at fault, first the one that most nodes blamed.
    pub servers: Vec<FailedServer>,
    pub worst_gap_seconds: Option<f64>,
    pub worst_nodes: Vec<NodeGap>,
    pub advice: &'static str,
}

#[derive(Serialize)]
pub struct FailedServer {
    pub address: String,
    pub nodes: usize,
    /// The cause that most nodes gave.
    pub cause: Option<Cause>,
    /// From when the first node saw it fail, to when half of them had seen it work again or their journals end.
    pub failed_seconds: f64,
    pub recovered: bool,
    pub drained_by: Option<Drainer>,
}

#[derive(Serialize)]
pub struct NodeGap {
    pub name: String,
    pub gap_seconds: f64,
}

/// An incident, with the node that reported it.
#[derive(Clone, Copy)]
struct NodeObservation<'a> {
    node: &'a NodeReport,
    incident: &'a NodeIncident,
}

struct ObservationGroup<'a> {
    start: f64,
    /// An incident that starts by then joins the group.
    open_until: f64,
    is_control_plane: bool,
    observations: Vec<NodeObservation<'a>>,
}

/// The `most` incidents that touched most nodes, oldest first, and how many were left out.
pub fn incidents(reports: &[NodeReport], most: usize) -> (Vec<FleetIncident>, usize) {
    let mut subjects = BTreeMap::<Result<&str, IncidentKind>, Vec<NodeObservation>>::new();
    for node in reports {
        for incident in &node.incidents {
            subjects
                .entry(node.server_of(incident).ok_or(incident.verdict))
                .or_default()
                .push(NodeObservation { node, incident });
        }
    }
    let mut groups: Vec<_> = subjects.into_values().flat_map(group_overlapping).collect();
    groups.sort_by(|a, b| a.is_control_plane.cmp(&b.is_control_plane).then(a.start.total_cmp(&b.start)));
    groups.dedup_by(|later, earlier| {
        let joins = later.is_control_plane && earlier.is_control_plane && later.start - earlier.start <= SIMULTANEOUS;
        if joins {
            earlier.observations.append(&mut later.observations);
        }
        joins
    });
    groups.sort_by(|a, b| b.observations.len().cmp(&a.observations.len()).then(b.start.total_cmp(&a.start)));
    let mut incidents: Vec<_> = groups.iter().take(most).map(|group| describe(group, reports)).collect();
    incidents.sort_by_key(|incident| incident.start);
    (incidents, groups.len().saturating_sub(most))
}

fn group_overlapping(mut all: Vec<NodeObservation>) -> Vec<ObservationGroup> {
    all.sort_by(|a, b| a.incident.start.total_cmp(&b.incident.start));
    let mut groups = Vec::<ObservationGroup>::new();
    for observation @ NodeObservation { incident, .. } in all {
        let open_until = incident.start + f64::from(incident.down.min(MAX_EXTENSION)) + SIMULTANEOUS;
        match groups.last_mut().filter(|group| incident.start <= group.open_until) {
            Some(group) => {
                // Brief incidents do not extend the group, or those of a large fleet would all chain into one.
                if f64::from(incident.down) > SIMULTANEOUS {
                    group.open_until = group.open_until.max(open_until);
                }
                group.observations.push(observation);
            }
            None => {
                use IncidentKind::{AllSlow, BackendFailed, EtcdElection, QuorumLost};
                let is_control_plane = matches!(incident.verdict, BackendFailed | EtcdElection | QuorumLost | AllSlow);
                let open_until = open_until.max(incident.start + DETECTION_LAG);
                groups.push(ObservationGroup {
                    start: incident.start,
                    open_until,
                    is_control_plane,
                    observations: vec![observation],
                });
            }
        }
    }
    groups
}

/// For each key, how many different nodes gave it.
fn nodes_by<'a, K: Ord>(
    observations: &[NodeObservation<'a>],
    key: impl Fn(NodeObservation<'a>) -> Option<K>,
) -> BTreeMap<K, usize> {
    let pairs: BTreeSet<_> =
        observations.iter().filter_map(|&observation| Some((key(observation)?, &observation.node.node))).collect();
    let mut counts = BTreeMap::new();
    for (key, _) in pairs {
        *counts.entry(key).or_default() += 1;
    }
    counts
}

fn most_common<K: Copy>(counts: &BTreeMap<K, usize>) -> Option<K> {
    counts.iter().max_by_key(|(_, nodes)| **nodes).map(|(key, _)| *key)
}

/// What the nodes saw of one server. Those that do not use it learn late of its failure, and of its return.
fn describe_server(address: &str, nodes: usize, observations: &[NodeObservation]) -> FailedServer {
    let is_about_it = |observation: &NodeObservation| observation.node.server_of(observation.incident) == Some(address);
    let observations: Vec<_> = observations.iter().copied().filter(is_about_it).collect();
    let incidents = || observations.iter().map(|observation| observation.incident);
    let recovered = incidents().any(|incident| incident.recovered);
    let ends = incidents().filter(|incident| incident.recovered == recovered);
    let end = median(ends.map(|incident| incident.start + f64::from(incident.down)));
    let start = incidents().map(|incident| incident.start).fold(end, f64::min);
    FailedServer {
        address: address.into(),
        nodes,
        cause: most_common(&nodes_by(&observations, |observation| observation.incident.cause)),
        failed_seconds: rounded(end - start),
        recovered,
        drained_by: most_common(&nodes_by(&observations, |observation| observation.incident.drained_by)),
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// Whether too few of the nodes that were `observing` saw trouble that lasted so long for all servers to have had it.
fn is_local(verdict: IncidentKind, nodes: usize, observing: usize, lasted: f64) -> bool {
    use IncidentKind::{AllSlow, AllUnreachable, EtcdElection, Overloaded, QuorumLost};
    // Only a node that renews during the trouble meets it.
    let is_too_few = nodes as f64 <= observing as f64 * (lasted / RENEWAL_PERIOD).min(1.0) / 2.0;
    match verdict {
        AllSlow | AllUnreachable | Overloaded | QuorumLost => is_too_few || (nodes == 1 && observing > 1),
        EtcdElection => is_too_few,
        _ => false,
    }
}

fn describe(ObservationGroup { start, observations, .. }: &ObservationGroup, reports: &[NodeReport]) -> FleetIncident {
    let verdicts = nodes_by(observations, |NodeObservation { incident, .. }| Some(incident.verdict));
    let verdict = most_common(&verdicts).unwrap_or(IncidentKind::BackendFailed);
    let mut blamed =
        Vec::from_iter(nodes_by(observations, |NodeObservation { node, incident }| node.server_of(incident)));
    blamed.sort_by_key(|(_, nodes)| Reverse(*nodes));
    let servers: Vec<_> =
        blamed.iter().take(8).map(|(address, nodes)| describe_server(address, *nodes, observations)).collect();

    let mut gaps = BTreeMap::<&str, f32>::new();
    for NodeObservation { node, incident } in observations {
        let gap = gaps.entry(&node.node).or_default();
        *gap = gap.max(incident.gap);
    }
    let nodes = gaps.len();
    let late_nodes = gaps.values().filter(|gap| **gap > LATE_GAP).count();
    let worst_nodes = longest_gaps(gaps, WORST_NODES);
    let incidents = || observations.iter().map(|observation| observation.incident);
    let end = incidents().map(NodeIncident::end).fold(*start, f64::max);
    let observing =
        reports.iter().filter(|node| node.span.is_some_and(|(from, to)| from <= *start && to >= *start)).count();
    let lasted = median(incidents().map(|incident| incident.seconds.into()));
    let seen = summary(verdict, &servers);
    let (verdict, summary) = match verdict {
        _ if is_local(verdict, nodes, observing, lasted) => (
            IncidentKind::LocalTrouble,
            format!(
                "Only {nodes} of {observing} nodes had trouble with all API servers, so the servers were not the cause."
            ),
        ),
        IncidentKind::BackendDrained => {
            let in_time = verdicts.get(&verdict).copied().unwrap_or_default();
            (verdict, format!("{seen}. {in_time} of {} left it in time.", count(nodes as u64, "node")))
        }
        _ => (verdict, format!("{seen}. {} saw it.", count(nodes as u64, "node"))),
    };
    let failed_for = servers.iter().map(|server| server.failed_seconds).fold(0.0, f64::max);
    FleetIncident {
        verdict,
        summary,
        start: timestamp(*start),
        end: timestamp(if verdict == IncidentKind::BackendFailed { end.max(start + failed_for) } else { end }),
        late_nodes,
        ongoing: observations.iter().any(|NodeObservation { incident, .. }| incident.ongoing),
        nodes,
        verdicts,
        servers,
        worst_gap_seconds: worst_nodes.first().map(|node| node.gap_seconds),
        worst_nodes,
        advice: verdict.advice(late_nodes == 0 && !incidents().any(|incident| incident.is_partial)),
    }
}

/// The `most` nodes with the longest gaps.
pub fn longest_gaps<'a>(gaps: impl IntoIterator<Item = (&'a str, f32)>, most: usize) -> Vec<NodeGap> {
    let mut gaps: Vec<_> = gaps.into_iter().filter(|(_, gap)| *gap > 0.0).collect();
    gaps.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(b.0)));
    let node_gap = |(name, gap): (&str, f32)| NodeGap { name: name.into(), gap_seconds: rounded(gap.into()) };
    gaps.into_iter().take(most).map(node_gap).collect()
}

impl FailedServer {
    pub fn describe(&self) -> String {
        let Some(cause) = self.cause else { return format!("{} did not serve a request in time", self.address) };
        let so_far = if self.recovered { "" } else { " so far" };
        format!("{} {}, for {}{so_far}", self.address, describe_cause(cause), seconds(self.failed_seconds))
    }
}

fn summary(verdict: IncidentKind, servers: &[FailedServer]) -> String {
    match (verdict, servers) {
        (IncidentKind::BackendFailed, [one]) => one.describe(),
        (IncidentKind::BackendDrained, [one, ..]) => {
            let by = one.drained_by.unwrap_or(Drainer::Operator).describe();
            format!("{} was drained by {by} before it stopped", one.address)
        }
        (IncidentKind::BackendFailed, [_, _, ..]) => format!("{} API servers failed together", servers.len()),
        _ => describe_verdict(verdict).into(),
    }
}

pub fn describe_verdict(verdict: IncidentKind) -> &'static str {
    match verdict {
        IncidentKind::BackendFailed => "An API server failed",
        IncidentKind::BackendDrained => "A drained API server stopped",
        IncidentKind::HostStarved => "The host was short of CPU",
        IncidentKind::LocalTrouble => "A few nodes had trouble of their own",
        IncidentKind::EtcdElection => "etcd seems to have elected a new leader",
        IncidentKind::QuorumLost => "etcd seems to have lost its quorum",
        IncidentKind::AllSlow => "All API servers were slow",
        IncidentKind::Overloaded => "The API servers were overloaded",
        IncidentKind::AllUnreachable => "No API server could be reached",
        IncidentKind::CredentialsRefused => "The kubelet's credentials were refused",
        IncidentKind::ClientSilent => "The kubelet sent nothing to renew its Lease",
        IncidentKind::ProxyNotRunning => "The proxy was not running",
        IncidentKind::HostRebooted => "The host rebooted",
        IncidentKind::Relayed => "The kubelet went through the host's relay",
        IncidentKind::Direct => "The kubelet connected directly",
        IncidentKind::RenewalsRejected => "The kubelet's renewals were rejected",
        IncidentKind::RecordsMissing => "Records are missing",
    }
}
