//! What a node must not notice.

use std::time::Duration;

use jiff::Timestamp;

use crate::lab::{Lab, secs};

/// A kubelet's usual 10.4 s, and time for one retry.
pub const LONGEST_GAP: Duration = secs(12);

/// Holds the node to a short gap and no relist.
#[track_caller]
pub fn assert_undisturbed(lab: &Lab, node: &str, event: &str, limit: Duration, happen: impl FnOnce()) {
    let relists = relists(lab, node, assert_renews_through(lab, node, event, limit, happen));
    assert!(relists.is_empty(), "{event}: {relists:?}");
}

/// Strikes just before a renewal is due, and then holds the node to a short gap. Returns when it struck.
#[track_caller]
pub fn assert_renews_through(lab: &Lab, node: &str, event: &str, limit: Duration, happen: impl FnOnce()) -> Timestamp {
    let since = lab.leases.wait_until_due(node);
    happen();
    lab.leases.wait_for_renewals(node, 1);
    let gap = lab.leases.longest_gap(node, since);
    eprintln!("{node}, {event}: longest gap {gap:.1?}");
    assert!(gap <= limit, "{event}: {gap:?}");
    since
}

/// The watch of a pod's own Secret or ConfigMap opens with a list, and is none.
fn relists(lab: &Lab, node: &str, since: Timestamp) -> Vec<String> {
    let lists = lab.lists(&format!("system:node:{node}"), since).into_iter();
    lists.map(|request| request.uri).filter(|uri| !uri.contains("/namespaces/")).collect()
}
