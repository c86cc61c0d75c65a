//! What cordons mean for the list of drains. No I/O.
//!
//! The webhook sees a cordon before it is stored, and it may never be. So the webhook's entry is a short-lived
//! *announcement*, which the reconciler extends once it sees the cordon on the Node.

use std::net::IpAddr;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::policy::drain::{Drain, is_control_plane};

const SOURCE: &str = "coordinator";

/// How long the proxies get to receive a drain before the cordon goes through.
const HOLD: SignedDuration = SignedDuration::from_secs(2);
/// How long an announced cordon may take to land.
const LANDING_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
/// How long an announcement lasts if no reconciler extends or removes it.
const ANNOUNCED_FOR: SignedDuration = SignedDuration::from_mins(2);
/// Outlasts the removal of a machine, should the coordinator die in the middle of it.
const LANDED_FOR: SignedDuration = SignedDuration::from_mins(30);
/// The drain of a stored cordon is extended once it has less than this left.
const RENEW_WHEN_LEFT: SignedDuration = SignedDuration::from_mins(20);

/// What drains depend on in a control-plane Node.
#[derive(Clone, Debug, PartialEq)]
pub struct ControlPlaneHost {
    pub name: String,
    pub cordoned: bool,
    pub addresses: Vec<IpAddr>,
}

impl ControlPlaneHost {
    /// `None` for a worker.
    pub fn of(node: &Node) -> Option<Self> {
        is_control_plane(node.labels()).then_some(())?;
        let listed = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let mut addresses: Vec<_> = listed.filter_map(|entry| entry.address.parse().ok()).collect();
        addresses.sort();
        addresses.dedup();
        let cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        Some(Self { name: node.name_any(), cordoned, addresses })
    }
}

/// Lists a host that is about to be cordoned, and says how much longer to hold the cordon.
pub fn announce(drains: &mut Vec<Drain>, host: &ControlPlaneHost, now: Timestamp) -> Duration {
    if !host.cordoned {
        // What an earlier cordon left behind is about to be lifted, so this one cannot rely on it.
        drains.retain(|drain| !is_for(drain, &host.name) || is_pending(drain, now));
    }
    add_missing(drains, host, now, ANNOUNCED_FOR);
    let waits = drains.iter().filter(|drain| is_for(drain, &host.name));
    let wait = waits.map(|drain| HOLD - now.duration_since(drain.since)).max().unwrap_or_default();
    wait.clamp(SignedDuration::ZERO, HOLD).unsigned_abs()
}

pub fn lift(drains: &mut Vec<Drain>, node: &str) {
    drains.retain(|drain| !is_for(drain, node));
}

/// Makes the coordinator's own entries agree with `hosts`, which must have been read after `drains`.
pub fn reconcile(drains: &mut Vec<Drain>, hosts: &[ControlPlaneHost], now: Timestamp) {
    let cordoned = || hosts.iter().filter(|host| host.cordoned);
    drains.retain_mut(|drain| {
        if drain.source != SOURCE {
            return true;
        }
        let address = drain.address.parse().ok();
        let landed =
            cordoned().any(|host| is_for(drain, &host.name) && host.addresses.iter().any(|a| Some(*a) == address));
        if landed && drain.until.duration_since(now) < RENEW_WHEN_LEFT {
            drain.until = later(now, LANDED_FOR);
        }
        landed || is_pending(drain, now)
    });
    for host in cordoned() {
        add_missing(drains, host, now, LANDED_FOR);
    }
}

fn add_missing(drains: &mut Vec<Drain>, host: &ControlPlaneHost, now: Timestamp, lasts: SignedDuration) {
    for address in host.addresses.iter().map(IpAddr::to_string) {
        if !drains.iter().any(|drain| is_for(drain, &host.name) && drain.address == address) {
            let node = Some(host.name.clone());
            drains.push(Drain { address, source: SOURCE.into(), node, since: now, until: later(now, lasts) });
        }
    }
}

fn is_for(drain: &Drain, node: &str) -> bool {
    drain.source == SOURCE && drain.node.as_deref() == Some(node)
}

/// Whether this is an announcement whose cordon may yet land.
fn is_pending(drain: &Drain, now: Timestamp) -> bool {
    drain.until.duration_since(drain.since) <= ANNOUNCED_FOR && now.duration_since(drain.since) < LANDING_TIMEOUT
}

fn later(now: Timestamp, by: SignedDuration) -> Timestamp {
    now.checked_add(by).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: f64) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs_f64(1e6 + seconds)
    }

    fn host(cordoned: bool) -> ControlPlaneHost {
        ControlPlaneHost {
            name: "cp-1".into(),
            cordoned,
            addresses: vec!["192.0.2.1".parse().unwrap(), "fd00::1".parse().unwrap()],
        }
    }

    fn announced() -> Vec<Drain> {
        let mut drains = Vec::new();
        assert_eq!(announce(&mut drains, &host(false), at(0.0)), Duration::from_secs(2));
        assert_eq!(drains.iter().map(|drain| &drain.address).collect::<Vec<_>>(), ["192.0.2.1", "fd00::1"]);
        drains
    }

    #[test]
    fn a_repeated_review_waits_only_for_the_rest_and_writes_nothing() {
        let mut drains = announced();
        assert_eq!(announce(&mut drains, &host(false), at(1.5)), Duration::from_millis(500));
        assert_eq!(announce(&mut drains, &host(false), at(2.1)), Duration::ZERO);
        assert_eq!(announce(&mut drains, &host(false), at(-500.0)), Duration::from_secs(2));
        assert_eq!(drains, announced());
    }

    #[test]
    fn a_cordon_that_never_lands_is_spared_for_thirty_seconds() {
        let mut drains = announced();
        reconcile(&mut drains, &[host(false)], at(29.0));
        assert_eq!(drains, announced());
        reconcile(&mut drains, &[host(false)], at(30.0));
        assert_eq!(drains, []);
    }

    #[test]
    fn a_drain_lasts_as_long_as_its_cordon_with_few_writes() {
        let mut drains = announced();
        let mut writes = 0;
        for now in (2..3600).step_by(15).map(|second| at(second.into())) {
            let before = drains.clone();
            reconcile(&mut drains, &[host(true)], now);
            writes += usize::from(drains != before);
            assert!(drains.len() == 2 && drains.iter().all(|drain| drain.until >= now + RENEW_WHEN_LEFT));
        }
        assert_eq!(writes, 6);
    }

    #[test]
    fn a_landed_drain_goes_at_once_with_its_cordon_or_its_node() {
        for hosts in [vec![host(false)], vec![]] {
            let mut drains = announced();
            reconcile(&mut drains, &[host(true)], at(2.0));
            reconcile(&mut drains, &hosts, at(3.0));
            assert_eq!(drains, []);
        }
    }

    #[test]
    fn a_cordon_right_after_an_uncordon_survives_the_reconciler() {
        let mut drains = Vec::new();
        reconcile(&mut drains, &[host(true)], at(-100.0));
        announce(&mut drains, &host(false), at(0.0));
        reconcile(&mut drains, &[host(false)], at(0.1));
        assert_eq!(drains, announced());
    }

    #[test]
    fn a_cordoned_node_that_moves_takes_its_drain_along() {
        let mut drains = Vec::new();
        reconcile(&mut drains, &[host(true)], at(0.0));
        reconcile(
            &mut drains,
            &[ControlPlaneHost { addresses: vec!["192.0.2.9".parse().unwrap()], ..host(true) }],
            at(1.0),
        );
        assert_eq!(drains.iter().map(|drain| &drain.address).collect::<Vec<_>>(), ["192.0.2.9"]);
    }

    #[test]
    fn an_operators_entries_are_never_touched() {
        let theirs = vec![Drain { source: "operator".into(), ..announced().remove(0) }];
        let mut drains = theirs.clone();
        announce(&mut drains, &host(false), at(40.0));
        reconcile(&mut drains, &[host(true)], at(41.0));
        lift(&mut drains, "cp-1");
        reconcile(&mut drains, &[], at(100.0));
        assert_eq!(drains, theirs);
    }

    #[test]
    fn only_a_control_plane_nodes_ip_addresses_count() {
        let addresses =
            [("InternalIP", "192.0.2.1"), ("ExternalIP", "192.0.2.1"), ("Hostname", "cp-1"), ("InternalIP", "fd00::1")];
        let addresses = addresses.map(|(kind, address)| serde_json::json!({"type": kind, "address": address}));
        let node = serde_json::json!({"metadata": {"name": "cp-1"}, "status": {"addresses": addresses}});
        let mut node: Node = serde_json::from_value(node).unwrap();
        assert_eq!(ControlPlaneHost::of(&node), None);
        node.labels_mut().insert(crate::policy::drain::CONTROL_PLANE_LABELS[1].into(), String::new());
        assert_eq!(ControlPlaneHost::of(&node), Some(host(false)));
    }
}
