//! What a node must not notice.

use std::time::Duration;

use jiff::Timestamp;

use crate::lab::{Lab, secs};

/// A kubelet's usual 10.4 s, and time for one retry.
pub const LONGEST_GAP: Duration = secs(12);

/// Strikes just before a renewal is due, and then holds the node to a short gap and no relist. Returns the gap.
#[track_caller]
pub fn unnoticed(lab: &Lab, node: &str, event: &str, limit: Duration, happen: impl FnOnce()) -> Duration {
    let since = lab.leases.wait_until_due(node);
    happen();
    lab.leases.wait_for_renewals(node, 1);
    let gap = lab.leases.longest_gap(node, since);
    let relists = relists(lab, node, since);
    eprintln!("{node}, {event}: longest gap {gap:.1?}, {} relists", relists.len());
    assert!(gap <= limit && relists.is_empty(), "{event}: {gap:?}, {relists:?}");
    gap
}

/// The watch of a pod's own Secret or ConfigMap opens with a list, and is none.
fn relists(lab: &Lab, node: &str, since: Timestamp) -> Vec<String> {
    let lists = lab.lists(&format!("system:node:{node}"), since).into_iter();
    lists.map(|request| request.uri).filter(|uri| !uri.contains("/namespaces/")).collect()
}
