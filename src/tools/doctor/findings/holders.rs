//! What is wrong with those that hold Leases: the nodes and the leaders.

use super::finding::{DoctorFinding, seconds};
use crate::tools::doctor::facts::{Facts, LeaseFacts, NodeFacts};

const MANAGER: &str = "kube-controller-manager";
/// Other leaders are only shown, since an operator that is uninstalled leaves its Lease behind.
const ESSENTIAL: [&str; 2] = [MANAGER, "kube-scheduler"];
/// The node controller looks every 5 s, and the Nodes were read a few seconds before the Leases.
const MARGIN: f64 = 15.0;

pub fn diagnose(facts: &Facts, grace: f64) -> Vec<DoctorFinding> {
    let essential =
        facts.leaders.iter().filter(|lease| lease.namespace == "kube-system" && ESSENTIAL.contains(&&*lease.name));
    let manager = essential.clone().find(|lease| lease.name == MANAGER && !has_lapsed(lease));
    let nodes = facts.nodes.iter().filter_map(|node| diagnose_node(node, manager, grace, facts.watched_seconds));
    essential.filter_map(diagnose_leader).chain(nodes).collect()
}

fn has_lapsed(lease: &LeaseFacts) -> bool {
    !lease.renewed && lease.age_seconds > lease.duration_seconds
}

fn diagnose_leader(lease: &LeaseFacts) -> Option<DoctorFinding> {
    let name = &lease.name;
    let host = host(lease);
    if has_lapsed(lease) {
        let message =
            format!("{name} has no leader: its Lease was last renewed {} ago, by {host}.", seconds(lease.age_seconds));
        return Some(DoctorFinding::critical("no_leader", name, message));
    }
    lease.changed_hands.then(|| {
        let message =
            format!("{name} changed its leader just now, to {host}; that makes {} changes.", lease.transitions);
        DoctorFinding::warning("leader_changed", name, message)
    })
}

fn diagnose_node(node: &NodeFacts, manager: Option<&LeaseFacts>, grace: f64, watched: f64) -> Option<DoctorFinding> {
    let name = &node.name;
    let lease = node.lease.as_ref();
    let age = seconds(lease.map_or(0.0, |lease| lease.age_seconds));
    let controller =
        manager.map_or("the node controller".into(), |lease| format!("the node controller on {}", host(lease)));
    // A new leader gives every node a fresh grace period.
    let had_time = manager.and_then(|manager| manager.held_seconds).is_none_or(|held| held > grace + MARGIN);
    Some(match (node.ready.as_deref()?, lease) {
        ("True", Some(lease)) if !lease.renewed && lease.age_seconds > grace + MARGIN && had_time => {
            let cause = if manager.is_some() {
                format!("{controller} is not acting")
            } else {
                "no node controller is acting".into()
            };
            DoctorFinding::critical(
                "ready_but_stale",
                name,
                format!("Node {name} is Ready with a Lease that is {age} stale, so {cause}."),
            )
        }
        ("True", Some(lease)) if is_late(lease, watched) => {
            let message =
                format!("Node {name} is still Ready, but its Lease is going stale: it was last written {age} ago.");
            DoctorFinding::warning("lease_late", name, message)
        }
        // A kubelet overwrites a wrong verdict within 10 s, so such a node flaps.
        ("True", Some(lease)) if node.was_unknown && lease.renewed && lease.first_age_seconds < grace => {
            let message = format!(
                "Node {name} was NotReady seconds ago though it renews its Lease. Unless it has only just come back, \
                 {controller} does not hear the renewals."
            );
            DoctorFinding::critical("not_ready_but_renewing", name, message)
        }
        ("True", _) => return None,
        ("False", _) => {
            let why = node.message.as_deref().unwrap_or("no reason given").trim_end_matches('.');
            let renews = if lease.is_some_and(|lease| lease.renewed) { " though it renews its Lease" } else { "" };
            DoctorFinding::warning(
                "node_not_ready",
                name,
                format!("Node {name} is NotReady{renews}, by its kubelet's own report: {why}."),
            )
        }
        (_, Some(lease)) if lease.renewed && lease.first_age_seconds < grace => {
            let message = format!(
                "Node {name} is NotReady though it renews its Lease, so {controller} does not hear the renewals, \
                 or the kubelet cannot post its status."
            );
            DoctorFinding::critical("not_ready_but_renewing", name, message)
        }
        (_, Some(lease)) if lease.renewed => DoctorFinding::warning(
            "node_not_ready",
            name,
            format!("Node {name} is NotReady, and has only just begun to renew again."),
        ),
        (_, Some(_)) => DoctorFinding::warning(
            "node_down",
            name,
            format!("Node {name} is NotReady, and has not renewed for {age}."),
        ),
        (_, None) => DoctorFinding::warning("node_down", name, format!("Node {name} is NotReady, and has no Lease.")),
    })
}

/// A kubelet renews at a quarter of the Lease's duration. Its own stamp counts only if it was seen to miss one.
fn is_late(lease: &LeaseFacts, watched: f64) -> bool {
    let overdue = lease.duration_seconds / 2.0;
    let missed_a_renewal = watched >= lease.duration_seconds * 0.27;
    !lease.renewed && (lease.age_seconds > overdue || (missed_a_renewal && lease.stamp_age_seconds > overdue))
}

fn host(lease: &LeaseFacts) -> &str {
    lease.host.as_deref().or(lease.holder.as_deref()).unwrap_or("nobody")
}
