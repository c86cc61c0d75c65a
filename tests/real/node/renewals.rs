//! Assertions on a kubelet's renewals and watches while something happens to its route.

use std::time::Duration;

use jiff::Timestamp;

use crate::lab::{Lab, secs, wait_until};

/// A kubelet renews every 10 s. A renewal that is lost costs another 10 s, so this lies halfway between the two.
pub const LONGEST_GAP: Duration = secs(15);
/// A hang takes about 5 s to detect. One that went undetected would cost the kubelet one 10 s timeout after another.
pub const LONGEST_GAP_WITH_HANG: Duration = secs(25);

/// As [`assert_renews_through`], and the kubelet must not list again either.
#[track_caller]
pub fn assert_undisturbed(lab: &Lab, node: &str, event: &str, limit: Duration, action: impl FnOnce()) {
    let since = assert_renews_through(lab, node, event, limit, action);
    let mut relists = lab.lists(&format!("system:node:{node}"), since);
    // The watch of a new pod's Secret or ConfigMap opens with a list, which is no relist.
    relists.retain(|request| !request.uri.contains("/namespaces/"));
    assert!(relists.is_empty(), "{event}: {relists:#?}");
}

/// Runs `action` just before a renewal is due, and asserts that no gap exceeds `limit`. Returns when `action` began.
#[track_caller]
pub fn assert_renews_through(lab: &Lab, node: &str, event: &str, limit: Duration, action: impl FnOnce()) -> Timestamp {
    let since = lab.leases.wait_until_due(node);
    action();
    lab.leases.wait_for_renewals(node, 1);
    let gap = lab.leases.longest_gap(node, since);
    eprintln!("{node}, {event}: longest gap {gap:.1?}");
    assert!(gap <= limit, "{event}: a gap of {gap:?}");
    since
}

/// Waits until a kubelet that started after `since` has made its first lists, so that none is taken for a relist.
/// Pods are the last thing that it lists.
#[track_caller]
pub fn wait_for_first_lists(lab: &Lab, node: &str, since: Timestamp) {
    let user = format!("system:node:{node}");
    wait_until("the kubelet to watch its pods", secs(180), || {
        let mut requests = lab.requests(since).into_iter();
        requests
            .any(|request| request.user == user && request.verb == "watch" && request.uri.starts_with("/api/v1/pods"))
    });
}
