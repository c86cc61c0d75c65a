//! Makes one incident of what many nodes saw.
//!
//! Spells about one server, or else with one verdict, form a run while they overlap. Runs about the control plane that
//! begin together are then one incident: two hosts that lose power, or a host and the election that follows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::node_report::{NodeIncident, NodeReport, timestamp};
use crate::base::terminal::count;
use crate::telemetry::record::Cause;
use crate::tools::report::{IncidentKind, describe_cause, rounded};

/// A node that does not use a server learns this much later that it has failed. It covers clocks that differ, too.
const DETECTION_LAG: f64 = 90.0;
/// A kubelet renews this often, so each notices a fault within it.
const SIMULTANEOUS: f64 = 15.0;
/// One node that can never reach a server must not swallow all that happens to that server later.
const MAX_EXTENSION: f32 = 600.0;
const WORST_NODES: usize = 5;

#[derive(Serialize)]
pub struct FleetIncident {
    /// That of most nodes.
    pub verdict: IncidentKind,
    pub summary: String,
    pub start: Timestamp,
    pub end: Timestamp,
    pub ongoing: bool,
    /// How many nodes it touched.
    pub nodes: usize,
    /// How many gave each verdict.
    pub verdicts: BTreeMap<IncidentKind, usize>,
    /// Those at fault, the most blamed first.
    pub servers: Vec<FailedServer>,
    pub worst_gap_seconds: Option<f64>,
    pub worst_nodes: Vec<NodeGap>,
    pub advice: &'static str,
}

#[derive(Serialize)]
pub struct FailedServer {
    pub address: String,
    pub nodes: usize,
    /// That which most nodes gave.
    pub cause: Option<Cause>,
}

#[derive(Serialize)]
pub struct NodeGap {
    pub name: String,
    pub gap_seconds: f64,
}

#[derive(Clone, Copy)]
struct NodeObservation<'a>(&'a NodeReport, &'a NodeIncident);

struct ObservationGroup<'a> {
    start: f64,
    open_until: f64,
    is_control_plane: bool,
    observations: Vec<NodeObservation<'a>>,
}

/// The `most` that touched most nodes, oldest first, and how many others there were.
pub fn incidents(reports: &[NodeReport], most: usize) -> (Vec<FleetIncident>, usize) {
    let mut subjects = BTreeMap::<Result<&str, IncidentKind>, Vec<NodeObservation>>::new();
    for node in reports {
        for incident in &node.incidents {
            subjects
                .entry(node.server_of(incident).ok_or(incident.verdict))
                .or_default()
                .push(NodeObservation(node, incident));
        }
    }
    let mut groups: Vec<_> = subjects.into_values().flat_map(groups).collect();
    groups.sort_by(|a, b| a.is_control_plane.cmp(&b.is_control_plane).then(a.start.total_cmp(&b.start)));
    groups.dedup_by(|later, earlier| {
        let joins = later.is_control_plane && earlier.is_control_plane && later.start - earlier.start <= SIMULTANEOUS;
        if joins {
            earlier.observations.append(&mut later.observations);
        }
        joins
    });
    groups.sort_by(|a, b| b.observations.len().cmp(&a.observations.len()).then(b.start.total_cmp(&a.start)));
    let mut incidents: Vec<_> = groups.iter().take(most).map(describe).collect();
    incidents.sort_by_key(|incident| incident.start);
    (incidents, groups.len().saturating_sub(most))
}

fn groups(mut all: Vec<NodeObservation>) -> Vec<ObservationGroup> {
    all.sort_by(|a, b| a.1.start.total_cmp(&b.1.start));
    let mut groups = Vec::<ObservationGroup>::new();
    for observations @ NodeObservation(_, incident) in all {
        let open_until = incident.start + f64::from(incident.down.min(MAX_EXTENSION)) + SIMULTANEOUS;
        match groups.last_mut().filter(|group| incident.start <= group.open_until) {
            Some(group) => {
                // Brief ones do not extend it, or the blips of a large fleet would all be one incident.
                group.open_until = if f64::from(incident.down) > SIMULTANEOUS {
                    group.open_until.max(open_until)
                } else {
                    group.open_until
                };
                group.observations.push(observations);
            }
            None => {
                use IncidentKind::{AllSlow, BackendFailed, EtcdElection, QuorumLost};
                let is_control_plane = matches!(incident.verdict, BackendFailed | EtcdElection | QuorumLost | AllSlow);
                let open_until = open_until.max(incident.start + DETECTION_LAG);
                groups.push(ObservationGroup {
                    start: incident.start,
                    open_until,
                    is_control_plane,
                    observations: vec![observations],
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
        observations.iter().filter_map(|&observations| Some((key(observations)?, &observations.0.node))).collect();
    let mut counts = BTreeMap::new();
    pairs.into_iter().for_each(|(key, _)| *counts.entry(key).or_default() += 1);
    counts
}

fn most_common<K: Copy>(counts: &BTreeMap<K, usize>) -> Option<K> {
    counts.iter().max_by_key(|(_, nodes)| **nodes).map(|(key, _)| *key)
}

fn describe(ObservationGroup { start, observations, .. }: &ObservationGroup) -> FleetIncident {
    let verdicts = nodes_by(observations, |NodeObservation(_, incident)| Some(incident.verdict));
    let verdict = most_common(&verdicts).unwrap_or(IncidentKind::BackendFailed);
    let mut blamed = Vec::from_iter(nodes_by(observations, |NodeObservation(node, incident)| node.server_of(incident)));
    blamed.sort_by_key(|(_, nodes)| Reverse(*nodes));
    let blame = |&(address, nodes): &(&str, usize)| {
        let causes = nodes_by(observations, |NodeObservation(node, incident)| {
            incident.cause.filter(|_| node.server_of(incident) == Some(address))
        });
        FailedServer { address: address.into(), nodes, cause: most_common(&causes) }
    };
    let servers: Vec<_> = blamed.iter().take(8).map(blame).collect();

    let mut gaps = BTreeMap::<&str, f32>::new();
    for NodeObservation(node, incident) in observations {
        let gap = gaps.entry(&node.node).or_default();
        *gap = gap.max(incident.gap);
    }
    let nodes = gaps.len();
    let worst_nodes = longest_gaps(gaps, WORST_NODES);
    FleetIncident {
        verdict,
        summary: format!("{}. {} saw it.", summary(verdict, &servers), count(nodes as u64, "node")),
        start: timestamp(*start),
        end: timestamp(observations.iter().map(|NodeObservation(_, incident)| incident.end()).fold(*start, f64::max)),
        ongoing: observations.iter().any(|NodeObservation(_, incident)| incident.ongoing),
        nodes,
        verdicts,
        servers,
        worst_gap_seconds: worst_nodes.first().map(|node| node.gap_seconds),
        worst_nodes,
        advice: verdict.advice(),
    }
}

/// The `most` nodes with the longest gaps.
pub fn longest_gaps<'a>(gaps: impl IntoIterator<Item = (&'a str, f32)>, most: usize) -> Vec<NodeGap> {
    let mut gaps: Vec<_> = gaps.into_iter().filter(|(_, gap)| *gap > 0.0).collect();
    gaps.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(b.0)));
    let node_gap = |(name, gap): (&str, f32)| NodeGap { name: name.into(), gap_seconds: rounded(gap.into()) };
    gaps.into_iter().take(most).map(node_gap).collect()
}

fn summary(verdict: IncidentKind, servers: &[FailedServer]) -> String {
    match (verdict, servers) {
        (IncidentKind::BackendFailed, [one]) => {
            format!("{} {}", one.address, one.cause.map_or("did not serve a request in time", describe_cause))
        }
        (IncidentKind::BackendFailed, [_, _, ..]) => format!("{} API servers failed together", servers.len()),
        _ => describe_verdict(verdict).into(),
    }
}

pub fn describe_verdict(verdict: IncidentKind) -> &'static str {
    match verdict {
        IncidentKind::BackendFailed => "An API server failed",
        IncidentKind::EtcdElection => "etcd seems to have elected a new leader",
        IncidentKind::QuorumLost => "etcd seems to have lost its quorum",
        IncidentKind::AllSlow => "All API servers were slow",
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
