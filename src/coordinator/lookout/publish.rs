//! Editing the suspicions and the lookout's report in the drains ConfigMap, which every replica does.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;

use super::detector::{CLEAR_AFTER, LookoutCheck};
use crate::k8s::objects;
use crate::policy::listing::UnknownVersion;
use crate::policy::lookout_report;
use crate::policy::suspicion::{self, KEY, Suspicion};

/// Replicas notice one fault within this time of each other, and the nodes should check for it once.
const SAME_FAULT_WINDOW: Duration = Duration::from_secs(1);

/// Every node gets each report. It is a little under a round, so that two replicas write no more than one does.
const REPORT_SPACING: Duration = Duration::from_secs(4);

pub async fn raise(client: &Client, address: SocketAddr, failed: &LookoutCheck) -> anyhow::Result<()> {
    edit(client, |all, since| add(all, failed.suspicion(address, since))).await
}

pub async fn withdraw(client: &Client, is_cleared: impl Fn(SocketAddr) -> bool) -> anyhow::Result<()> {
    // Another replica may see what this one does not, and its suspicion must stand long enough to reach the nodes.
    edit(client, |all, now| all.retain(|suspicion| age(suspicion, now) < CLEAR_AFTER || !is_cleared(suspicion.address)))
        .await
}

/// Tells the nodes that the lookout is alive, unless it has nothing to vouch for.
pub async fn report(client: &Client, passing: impl Fn() -> Vec<SocketAddr>) -> anyhow::Result<()> {
    objects::edit_key(client, lookout_report::KEY, objects::LOOKOUT_REPORT, async |text, now| {
        let is_recent =
            lookout_report::written_at(text).is_some_and(|at| now.duration_since(at).unsigned_abs() < REPORT_SPACING);
        let passing = passing();
        Ok(((!is_recent && !passing.is_empty()).then(|| lookout_report::to_json(&passing, now)), ()))
    })
    .await
}

fn add(suspicions: &mut Vec<Suspicion>, new: Suspicion) {
    let same_kind =
        |old: &Suspicion| old.lease_version.is_some() == new.lease_version.is_some() && old.resource == new.resource;
    match suspicions.iter_mut().find(|old| old.address == new.address) {
        Some(old) if same_kind(old) && age(old, new.since) < SAME_FAULT_WINDOW => {}
        Some(old) => *old = new,
        None => suspicions.push(new),
    }
}

fn age(suspicion: &Suspicion, now: Timestamp) -> Duration {
    now.duration_since(suspicion.since).unsigned_abs()
}

async fn edit(client: &Client, change: impl Fn(&mut Vec<Suspicion>, Timestamp)) -> anyhow::Result<()> {
    objects::edit_key(client, KEY, objects::LOOKOUT, async |text, now| {
        let before = match suspicion::parse(text) {
            Err(error) if error.is::<UnknownVersion>() => {
                return Err(error.context(format!("will not overwrite {KEY}")));
            }
            // A damaged document holds nothing that cannot be found again.
            read => read.unwrap_or_default(),
        };
        let mut after = before.clone();
        change(&mut after, now);
        Ok(((after != before).then(|| suspicion::to_json(&after)), ()))
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suspicion(host: u8, ms: i64, lease_version: Option<&str>) -> Suspicion {
        Suspicion {
            address: ([192, 0, 2, host], 6443).into(),
            since: Timestamp::from_millisecond(ms).unwrap(),
            lease_version: lease_version.map(Into::into),
            resource: None,
        }
    }

    #[test]
    fn a_second_replica_adds_nothing_and_a_second_fault_replaces_the_first() {
        let mut all = vec![suspicion(1, 0, None), suspicion(2, 0, None)];
        add(&mut all, suspicion(1, 300, None));
        assert_eq!(all[0], suspicion(1, 0, None));
        add(&mut all, suspicion(1, 400, Some("7")));
        add(&mut all, suspicion(2, 3000, None));
        assert_eq!(all, [suspicion(1, 400, Some("7")), suspicion(2, 3000, None)]);
    }
}
