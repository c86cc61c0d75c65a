//! Turns two snapshots of the Leases and the Nodes into facts that do not depend on any holder's clock.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;

use super::facts::{self, Facts};
use crate::policy::drain::{NAMESPACE, is_control_plane};

const NODE_LEASES: &str = "kube-node-lease";
const SERVER_LABEL: &str = "apiserver.kubernetes.io/identity";

pub struct LeaseSnapshot {
    pub leases: Vec<Lease>,
    pub nodes: Vec<Node>,
    /// When the list of Leases arrived.
    pub at: tokio::time::Instant,
}

/// `now` is the API servers' time at the second snapshot.
pub fn to_facts(first: &LeaseSnapshot, second: &LeaseSnapshot, now: Timestamp) -> Facts {
    let watched = second.at - first.at;
    let key = |lease: &Lease| (lease.namespace(), lease.name_any());
    let before: HashMap<_, _> = first.leases.iter().map(|lease| (key(lease), lease)).collect();
    let mut facts = Facts { watched_seconds: watched.as_secs_f64(), ..Facts::default() };
    let mut of_nodes = HashMap::new();
    for lease in &second.leases {
        let row = compare(before.get(&key(lease)).copied(), lease, watched, now);
        match lease.labels().get(SERVER_LABEL).map(String::as_str) {
            Some("kube-apiserver") => facts.server_leases.push(row),
            Some(_) => {}
            None if row.namespace == NODE_LEASES => {
                of_nodes.insert(row.name.clone(), row);
            }
            // The lookout's Lease and the chart's, which elect no leader.
            None if row.namespace == NAMESPACE && row.name.starts_with("leasegate-") => {}
            None => facts.leaders.push(row),
        }
    }
    let unknown = first.nodes.iter().filter(|node| ready(node).is_some_and(|ready| ready.status == "Unknown"));
    let unknown: HashSet<_> = unknown.map(Node::name_any).collect();
    for node in &second.nodes {
        facts.nodes.push(facts::NodeFacts {
            name: node.name_any(),
            control_plane: is_control_plane(node.labels()),
            ready: ready(node).map(|condition| condition.status.clone()),
            was_unknown: unknown.contains(&node.name_any()),
            message: ready(node).and_then(|condition| condition.message.clone()),
            lease: of_nodes.remove(&node.name_any()),
        });
    }
    facts
}

fn ready(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

/// When an API server last stored a change. Where that is not recorded, the holder's own `renewTime`.
pub fn written(lease: &Lease) -> Option<Timestamp> {
    let renewals = lease
        .managed_fields()
        .iter()
        .filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| fields.0["f:spec"].get("f:renewTime").is_some()));
    renewals.filter_map(|entry| Some(entry.time.as_ref()?.0)).max().or(stamp(lease))
}

fn stamp(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

fn compare(before: Option<&Lease>, lease: &Lease, watched: Duration, now: Timestamp) -> facts::LeaseFacts {
    let age = |time: Option<Timestamp>| time.map_or(0.0, |time| now.duration_since(time).as_secs_f64().max(0.0));
    let holder = |lease: &Lease| lease.spec.as_ref()?.holder_identity.clone().filter(|holder| !holder.is_empty());
    let spec = lease.spec.clone().unwrap_or_default();
    let renewed = before.and_then(stamp) != stamp(lease);
    // client-go's leaders are called HOST_UUID.
    let named_host = holder(lease).and_then(|holder| Some(holder.split_once('_')?.0.to_owned()));
    facts::LeaseFacts {
        namespace: lease.namespace().unwrap_or_default(),
        name: lease.name_any(),
        holder: holder(lease),
        host: lease.labels().get("kubernetes.io/hostname").cloned().or(named_host),
        duration_seconds: spec.lease_duration_seconds.map_or(40.0, f64::from),
        renewed,
        age_seconds: age(written(lease)).min(if renewed { watched.as_secs_f64() } else { f64::MAX }),
        stamp_age_seconds: age(stamp(lease)),
        first_age_seconds: before.map_or(f64::MAX, |before| age(written(before)) - watched.as_secs_f64()),
        held_seconds: stamp(lease)
            .zip(spec.acquire_time)
            .map(|(renewed, got)| renewed.duration_since(got.0).as_secs_f64()),
        transitions: spec.lease_transitions.unwrap_or_default(),
        changed_hands: before.and_then(holder).is_some_and(|old| Some(old) != holder(lease)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lease(written: &str, stamped: &str) -> Lease {
        let renewal = json!({"time": format!("2030-01-01T{written}Z"), "fieldsV1": {"f:spec": {"f:renewTime": {}}}});
        let labelling = json!({"time": "2030-01-01T12:00:00Z", "fieldsV1": {"f:metadata": {}}});
        let spec = json!({"holderIdentity": "cp-1_abc", "renewTime": format!("2030-01-01T{stamped}.000000Z")});
        serde_json::from_value(json!({"metadata": {"name": "a", "managedFields": [renewal, labelling]}, "spec": spec}))
            .unwrap()
    }

    fn row(before: &Lease, after: &Lease) -> facts::LeaseFacts {
        compare(Some(before), after, Duration::from_secs(11), "2030-01-01T12:00:00Z".parse().unwrap())
    }

    #[test]
    fn a_holders_clock_does_not_change_a_leases_age() {
        for stamped in ["09:00:00", "15:00:00"] {
            let row = row(&lease("11:55:00", stamped), &lease("11:55:00", stamped));
            assert_eq!((row.renewed, row.age_seconds, row.host.as_deref()), (false, 300.0, Some("cp-1")));
        }
    }

    #[test]
    fn a_lease_that_was_seen_to_change_is_fresh_whatever_any_clock_says() {
        let row = row(&lease("08:00:00", "09:00:00"), &lease("08:00:10", "09:00:10"));
        assert_eq!((row.renewed, row.age_seconds), (true, 11.0));
    }
}
