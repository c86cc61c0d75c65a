//! Nodes take turns by Leases, which the chart makes: `NAME-turn-0` and so on, and `NAME-rollout`, whose annotations
//! say which revision has worked on a node, and which has failed. Times are the API server's.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::base::terminal::plain;
use crate::k8s::objects;

/// On the rollout's Lease: the revision that has been installed on some node. Until then there is one turn.
const PROVEN: &str = "leasegate/proven";
/// On the rollout's Lease: a [`RolloutStop`].
const STOPPED: &str = "leasegate/stopped";
/// On the rollout's Lease: the failures that have not stopped it, each like a [`RolloutStop`].
const FAILED: &str = "leasegate/failed";
/// On the rollout's Lease: the last release that has been installed on some node, unless it then stopped.
const GOOD: &str = "leasegate/good-release";
/// Every rollout takes this one's only turn on a control-plane host.
const CONTROL_PLANE: &str = "leasegate-control-plane";
/// On a turn's Lease: a revision, a space, and how many of its holders in a row have vanished.
const ABANDONED: &str = "leasegate/abandoned";
/// This many abandoned turns in a row stop the rollout: the install may be what kills the nodes.
const MOST_ABANDONED: u32 = 3;
const TURNS_TRIED: usize = 3;
const CONFLICT_RETRIES: usize = 10;
const LONGEST_REASON: usize = 1000;

pub struct Turns {
    pub leases: Api<Lease>,
    pub rollout: String,
    pub revision: String,
    /// A hash of the image and the values for a node. Unlike the revision, the chart knows it.
    pub release: String,
    pub node: String,
    pub is_control_plane: bool,
    pub count: usize,
    /// How many nodes may fail once one has succeeded.
    pub max_failed: usize,
    /// Another node may take a turn whose holder has not renewed it for this long.
    pub timeout: Duration,
}

#[derive(Debug, PartialEq)]
pub enum TurnWait {
    Busy,
    Stopped(RolloutStop),
}

impl std::fmt::Display for TurnWait {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Busy => f.write_str("waiting for a turn"),
            Self::Stopped(stop) => f.write_str(&stop.lines().join(" ")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutStop {
    pub rollout: String,
    pub revision: String,
    pub node: String,
    pub reason: String,
}

impl RolloutStop {
    pub fn from_annotations(annotations: &std::collections::BTreeMap<String, String>) -> Option<Self> {
        serde_json::from_str(annotations.get(STOPPED)?).ok()
    }

    pub fn tolerated(annotations: &std::collections::BTreeMap<String, String>) -> Vec<Self> {
        annotations.get(FAILED).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn reason_in_one_line(&self) -> String {
        plain(self.reason.replace(".\n", ". ").replace('\n', ". ").trim_end_matches('.'))
    }

    /// The message for a terminal, with the text that came from the node escaped.
    pub fn lines(&self) -> [String; 3] {
        let Self { rollout, node, .. } = self;
        [
            format!("The rollout has stopped at {node}."),
            format!("Reason: {}.", self.reason_in_one_line()),
            format!(
                "Fix: change the values or roll back, or mend the node and run `kubectl -n kube-system rollout \
                 restart daemonset/{rollout}`."
            ),
        ]
        .map(|line| plain(&line))
    }
}

impl Turns {
    pub async fn take(&self) -> Result<Result<usize, TurnWait>> {
        let (rollout, _) = self.read(&self.rollout_name()).await?;
        if let Some(stop) = self.stop_on(&rollout) {
            return Ok(Err(TurnWait::Stopped(stop)));
        }
        let open = if rollout.annotations().get(PROVEN) == Some(&self.revision) { self.turns() } else { 1 };
        let first = fastrand::usize(..open);
        for turn in (first..).take(open.min(TURNS_TRIED)).map(|turn| turn % open) {
            let Some(abandoned) = self.edit(&self.turn_name(turn), |lease, now| self.claim(lease, now)).await? else {
                continue;
            };
            let reason = match abandoned {
                // With that one down, the next could take the cluster's quorum.
                1.. if self.is_control_plane => Some("the control-plane host before it went silent in its turn".into()),
                MOST_ABANDONED.. => Some(format!("the {abandoned} nodes before it each went silent in their turn")),
                _ => None,
            };
            if let Some(reason) = reason {
                self.record(&self.revision, Some(&reason), 0).await?;
            }
            // A node that fails writes the stop before it gives up its turn.
            let Some(stop) = self.stop_on(&self.read(&self.rollout_name()).await?.0) else { return Ok(Ok(turn)) };
            self.release(turn).await?;
            return Ok(Err(TurnWait::Stopped(stop)));
        }
        Ok(Err(TurnWait::Busy))
    }

    /// Whether another rollout's `release` has worked on some node, and has not stopped since.
    pub async fn is_good(&self, rollout: &str, release: &str) -> Result<bool> {
        let (lease, _) = self.read(&format!("{rollout}-rollout")).await?;
        Ok(lease.annotations().get(GOOD).is_some_and(|good| good == release))
    }

    pub async fn find_own(&self) -> Result<Option<usize>> {
        for turn in 0..self.turns() {
            if self.holds(&self.read(&self.turn_name(turn)).await?.0) {
                return Ok(Some(turn));
            }
        }
        Ok(None)
    }

    /// A job cannot be cancelled, so a turn that has been lost is merely no longer renewed.
    pub async fn keep_renewing(&self, turn: Option<usize>) -> Infallible {
        let Some(name) = turn.map(|turn| self.turn_name(turn)) else { return std::future::pending().await };
        loop {
            _ = self.edit(&name, |lease, now| self.holds(lease).then(|| self.renew(lease, now))).await;
            tokio::time::sleep(self.timeout / 6).await;
        }
    }

    pub async fn finish(&self, turn: Option<usize>, revision: &str, failure: Option<&str>) -> Result<()> {
        self.record(revision, failure, if self.is_control_plane { 0 } else { self.max_failed }).await?;
        self.give_back(turn).await
    }

    pub async fn give_back(&self, turn: Option<usize>) -> Result<()> {
        match turn {
            Some(turn) => self.release(turn).await,
            None => Ok(()),
        }
    }

    async fn record(&self, revision: &str, failure: Option<&str>, max_failed: usize) -> Result<()> {
        let failure = failure.map(|reason| RolloutStop {
            rollout: self.rollout.clone(),
            revision: revision.into(),
            node: self.node.clone(),
            reason: reason.chars().take(LONGEST_REASON).collect(),
        });
        let annotate = |lease: &mut Lease, _| {
            let before = lease.annotations().clone();
            let is_stopped = self.stop_on(lease).is_some();
            let is_proven = |revision: &str| before.get(PROVEN).is_some_and(|proven| proven == revision);
            // A late word on an earlier revision must not overwrite what is known of this one.
            if (is_stopped && failure.is_some()) || (revision != self.revision && is_proven(&self.revision)) {
                return None;
            }
            let mut failed = RolloutStop::tolerated(&before);
            failed.retain(|earlier| earlier.revision == revision && earlier.node != self.node);
            let annotations = lease.annotations_mut();
            match &failure {
                None => {
                    annotations.insert(PROVEN.into(), revision.into());
                    annotations.extend(
                        (revision == self.revision && !is_stopped).then(|| (GOOD.into(), self.release.clone())),
                    );
                }
                Some(failure) if is_proven(revision) && failed.len() < max_failed => failed.push(failure.clone()),
                Some(failure) => {
                    annotations.insert(STOPPED.into(), serde_json::to_string(failure).ok()?);
                    annotations.retain(|key, value| key != GOOD || *value != self.release || revision != self.revision);
                }
            }
            annotations.insert(FAILED.into(), serde_json::to_string(&failed).ok()?);
            (*annotations != before).then_some(())
        };
        self.edit(&self.rollout_name(), annotate).await.map(drop)
    }

    async fn release(&self, turn: usize) -> Result<()> {
        let free = |lease: &mut Lease, _| {
            self.holds(lease).then(|| {
                lease.annotations_mut().remove(ABANDONED);
                lease.spec.get_or_insert_default().holder_identity = None;
            })
        };
        self.edit(&self.turn_name(turn), free).await.map(drop)
    }

    /// Claims the turn, and returns how many holders in a row have vanished. `None` if another node holds it.
    fn claim(&self, lease: &mut Lease, now: Timestamp) -> Option<u32> {
        let spec = lease.spec.clone().unwrap_or_default();
        let is_anothers = spec.holder_identity.is_some_and(|holder| !holder.is_empty() && holder != self.node);
        let lasts = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or_default().into());
        // A time far in the future, as a wrong clock leaves, must not hold the turn for ever.
        if is_anothers && spec.renew_time.is_some_and(|time| now.duration_since(time.0).abs() <= lasts) {
            return None;
        }
        let counted = lease.annotations().get(ABANDONED).and_then(|text| text.split_once(' '));
        let counted = counted.filter(|(revision, _)| *revision == self.revision).and_then(|(_, n)| n.parse().ok());
        let abandoned = counted.unwrap_or(0u32).saturating_add(is_anothers.into());
        lease.annotations_mut().insert(ABANDONED.into(), format!("{} {abandoned}", self.revision));
        self.renew(lease, now);
        Some(abandoned)
    }

    fn renew(&self, lease: &mut Lease, now: Timestamp) {
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.node.clone());
        spec.lease_duration_seconds = self.timeout.as_secs().try_into().ok();
        spec.renew_time = Some(MicroTime(now));
    }

    fn holds(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().is_some_and(|spec| spec.holder_identity.as_ref() == Some(&self.node))
    }

    fn stop_on(&self, rollout: &Lease) -> Option<RolloutStop> {
        RolloutStop::from_annotations(rollout.annotations()).filter(|stop| stop.revision == self.revision)
    }

    /// Writes what `change` makes of a Lease, unless that returns `None`. After a conflict it is applied again.
    async fn edit<T>(&self, name: &str, change: impl Fn(&mut Lease, Timestamp) -> Option<T>) -> Result<Option<T>> {
        for _ in 0..CONFLICT_RETRIES {
            let (mut lease, now) = self.read(name).await?;
            let Some(result) = change(&mut lease, now) else { return Ok(None) };
            match self.leases.replace(name, &PostParams::default(), &lease).await {
                Ok(_) => return Ok(Some(result)),
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                Err(error) => return Err(objects::explain(error).context(format!("cannot write the Lease {name}"))),
            }
        }
        bail!("the Lease {name} keeps changing")
    }

    async fn read(&self, name: &str) -> Result<(Lease, Timestamp)> {
        let (lease, now) = objects::read(&self.leases, name).await?;
        Ok((lease.with_context(|| format!("waiting for the chart's Lease {name} to exist"))?, now))
    }

    fn rollout_name(&self) -> String {
        format!("{}-rollout", self.rollout)
    }

    fn turn_name(&self, turn: usize) -> String {
        format!("{}-turn-{turn}", if self.is_control_plane { CONTROL_PLANE } else { &self.rollout })
    }

    fn turns(&self) -> usize {
        if self.is_control_plane { 1 } else { self.count }
    }
}

#[cfg(test)]
mod tests;
