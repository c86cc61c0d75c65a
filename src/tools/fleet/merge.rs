//! Makes one incident of what many nodes saw.
//!
//! Spells about one server, or else with one verdict, form a run while they overlap. Runs about the control plane that
//! begin together are then one incident: two hosts that lose power, or a host and the election that follows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::node_report::{NodeReport, Spell, timestamp};
use crate::base::terminal::count;
use crate::telemetry::record::Cause;
use crate::tools::report::{IncidentKind, how, rounded};

/// A node that does not use a server learns this much later that it has failed. It covers clocks that differ, too.
const LATE_NOTICE: f64 = 90.0;
/// A kubelet renews this often, so each notices a fault within it.
const TOGETHER: f64 = 15.0;
/// One node that can never reach a server must not swallow all that happens to that server later.
const LONGEST_REACH: f32 = 600.0;
const WORST_NODES: usize = 5;

#[derive(Serialize)]
pub struct Incident {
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
    pub servers: Vec<Blame>,
    pub worst_gap_seconds: Option<f64>,
    pub worst_nodes: Vec<Sufferer>,
    pub advice: &'static str,
}

#[derive(Serialize)]
pub struct Blame {
    pub address: String,
    pub nodes: usize,
    /// That which most nodes gave.
    pub cause: Option<Cause>,
}

#[derive(Serialize)]
pub struct Sufferer {
    pub name: String,
    pub gap_seconds: f64,
}

#[derive(Clone, Copy)]
struct Seen<'a>(&'a NodeReport, &'a Spell);

struct Run<'a> {
    start: f64,
    reach: f64,
    is_shared: bool,
    seen: Vec<Seen<'a>>,
}

/// The `most` that touched most nodes, oldest first, and how many others there were.
pub fn incidents(testimonies: &[NodeReport], most: usize) -> (Vec<Incident>, usize) {
    let mut subjects = BTreeMap::<Result<&str, IncidentKind>, Vec<Seen>>::new();
    for node in testimonies {
        for spell in &node.spells {
            subjects.entry(node.server_of(spell).ok_or(spell.verdict)).or_default().push(Seen(node, spell));
        }
    }
    let mut runs: Vec<_> = subjects.into_values().flat_map(runs).collect();
    runs.sort_by(|a, b| a.is_shared.cmp(&b.is_shared).then(a.start.total_cmp(&b.start)));
    runs.dedup_by(|later, earlier| {
        let joins = later.is_shared && earlier.is_shared && later.start - earlier.start <= TOGETHER;
        if joins {
            earlier.seen.append(&mut later.seen);
        }
        joins
    });
    runs.sort_by(|a, b| b.seen.len().cmp(&a.seen.len()).then(b.start.total_cmp(&a.start)));
    let mut incidents: Vec<_> = runs.iter().take(most).map(describe).collect();
    incidents.sort_by_key(|incident| incident.start);
    (incidents, runs.len().saturating_sub(most))
}

fn runs(mut all: Vec<Seen>) -> Vec<Run> {
    all.sort_by(|a, b| a.1.start.total_cmp(&b.1.start));
    let mut runs = Vec::<Run>::new();
    for seen @ Seen(_, spell) in all {
        let reach = spell.start + f64::from(spell.down.min(LONGEST_REACH)) + TOGETHER;
        match runs.last_mut().filter(|run| spell.start <= run.reach) {
            Some(run) => {
                // Brief ones do not extend it, or the blips of a large fleet would all be one incident.
                run.reach = if f64::from(spell.down) > TOGETHER { run.reach.max(reach) } else { run.reach };
                run.seen.push(seen);
            }
            None => {
                use IncidentKind::{AllSlow, BackendFailed, EtcdElection, QuorumLost};
                let is_shared = matches!(spell.verdict, BackendFailed | EtcdElection | QuorumLost | AllSlow);
                let reach = reach.max(spell.start + LATE_NOTICE);
                runs.push(Run { start: spell.start, reach, is_shared, seen: vec![seen] });
            }
        }
    }
    runs
}

/// For each key, how many different nodes gave it.
fn nodes_by<'a, K: Ord>(seen: &[Seen<'a>], key: impl Fn(Seen<'a>) -> Option<K>) -> BTreeMap<K, usize> {
    let pairs: BTreeSet<_> = seen.iter().filter_map(|&seen| Some((key(seen)?, &seen.0.node))).collect();
    let mut counts = BTreeMap::new();
    pairs.into_iter().for_each(|(key, _)| *counts.entry(key).or_default() += 1);
    counts
}

fn commonest<K: Copy>(counts: &BTreeMap<K, usize>) -> Option<K> {
    counts.iter().max_by_key(|(_, nodes)| **nodes).map(|(key, _)| *key)
}

fn describe(Run { start, seen, .. }: &Run) -> Incident {
    let verdicts = nodes_by(seen, |Seen(_, spell)| Some(spell.verdict));
    let verdict = commonest(&verdicts).unwrap_or(IncidentKind::BackendFailed);
    let mut blamed = Vec::from_iter(nodes_by(seen, |Seen(node, spell)| node.server_of(spell)));
    blamed.sort_by_key(|(_, nodes)| Reverse(*nodes));
    let blame = |&(address, nodes): &(&str, usize)| {
        let causes = nodes_by(seen, |Seen(node, spell)| spell.cause.filter(|_| node.server_of(spell) == Some(address)));
        Blame { address: address.into(), nodes, cause: commonest(&causes) }
    };
    let servers: Vec<_> = blamed.iter().take(8).map(blame).collect();

    let mut gaps = BTreeMap::<&str, f32>::new();
    for Seen(node, spell) in seen {
        let gap = gaps.entry(&node.node).or_default();
        *gap = gap.max(spell.gap);
    }
    let nodes = gaps.len();
    let worst_nodes = sufferers(gaps, WORST_NODES);
    Incident {
        verdict,
        summary: format!("{}. {} saw it.", summary(verdict, &servers), count(nodes as u64, "node")),
        start: timestamp(*start),
        end: timestamp(seen.iter().map(|Seen(_, spell)| spell.end()).fold(*start, f64::max)),
        ongoing: seen.iter().any(|Seen(_, spell)| spell.ongoing),
        nodes,
        verdicts,
        servers,
        worst_gap_seconds: worst_nodes.first().map(|node| node.gap_seconds),
        worst_nodes,
        advice: verdict.advice(),
    }
}

/// The `most` nodes with the longest gaps.
pub fn sufferers<'a>(gaps: impl IntoIterator<Item = (&'a str, f32)>, most: usize) -> Vec<Sufferer> {
    let mut gaps: Vec<_> = gaps.into_iter().filter(|(_, gap)| *gap > 0.0).collect();
    gaps.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(b.0)));
    let sufferer = |(name, gap): (&str, f32)| Sufferer { name: name.into(), gap_seconds: rounded(gap.into()) };
    gaps.into_iter().take(most).map(sufferer).collect()
}

fn summary(verdict: IncidentKind, servers: &[Blame]) -> String {
    match (verdict, servers) {
        (IncidentKind::BackendFailed, [one]) => {
            format!("{} {}", one.address, one.cause.map_or("did not serve a request in time", how))
        }
        (IncidentKind::BackendFailed, [_, _, ..]) => format!("{} API servers failed together", servers.len()),
        _ => in_words(verdict).into(),
    }
}

pub fn in_words(verdict: IncidentKind) -> &'static str {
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
