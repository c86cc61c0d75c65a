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
use crate::tools::report::{IncidentKind, describe_cause, rounded};

/// A node that does not use a server learns this much later that it has failed. It covers clocks that differ, too.
const DETECTION_LAG: f64 = 90.0;
/// A kubelet renews this often, so each notices a fault within it.
const SIMULTANEOUS: f64 = 15.0;
/// One node that can never reach a server must not merge all of that server's later incidents into one.
const MAX_EXTENSION: f32 = 600.0;
const WORST_NODES: usize = 5;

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
    let mut incidents: Vec<_> = groups.iter().take(most).map(describe).collect();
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

fn describe(ObservationGroup { start, observations, .. }: &ObservationGroup) -> FleetIncident {
    let verdicts = nodes_by(observations, |NodeObservation { incident, .. }| Some(incident.verdict));
    let verdict = most_common(&verdicts).unwrap_or(IncidentKind::BackendFailed);
    let mut blamed =
        Vec::from_iter(nodes_by(observations, |NodeObservation { node, incident }| node.server_of(incident)));
    blamed.sort_by_key(|(_, nodes)| Reverse(*nodes));
    let blame = |&(address, nodes): &(&str, usize)| {
        let causes = nodes_by(observations, |NodeObservation { node, incident }| {
            incident.cause.filter(|_| node.server_of(incident) == Some(address))
        });
        FailedServer { address: address.into(), nodes, cause: most_common(&causes) }
    };
    let servers: Vec<_> = blamed.iter().take(8).map(blame).collect();

    let mut gaps = BTreeMap::<&str, f32>::new();
    for NodeObservation { node, incident } in observations {
        let gap = gaps.entry(&node.node).or_default();
        *gap = gap.max(incident.gap);
    }
    let nodes = gaps.len();
    let worst_nodes = longest_gaps(gaps, WORST_NODES);
    FleetIncident {
        verdict,
        summary: format!("{}. {} saw it.", summary(verdict, &servers), count(nodes as u64, "node")),
        start: timestamp(*start),
        end: timestamp(
            observations.iter().map(|NodeObservation { incident, .. }| incident.end()).fold(*start, f64::max),
        ),
        ongoing: observations.iter().any(|NodeObservation { incident, .. }| incident.ongoing),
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
