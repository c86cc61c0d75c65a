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
    pub node: String,
    pub count: usize,
    /// Another node may take a turn whose holder has not renewed it for this long.
    pub timeout: Duration,
}

#[derive(Debug, PartialEq)]
pub enum TurnWait {
    Busy,
    Stopped(RolloutStop),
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

    /// The message for a terminal, with the text that came from the node escaped.
    pub fn lines(&self) -> [String; 3] {
        let Self { rollout, node, reason, .. } = self;
        [
            format!("The rollout has stopped at {node}."),
            format!("Reason: {}.", reason.replace(".\n", ". ").replace('\n', ". ").trim_end_matches('.')),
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
        let open = if rollout.annotations().get(PROVEN) == Some(&self.revision) { self.count } else { 1 };
        let first = fastrand::usize(..open);
        for turn in (first..).take(open.min(TURNS_TRIED)).map(|turn| turn % open) {
            let Some(abandoned) = self.edit(&self.turn_name(turn), |lease, now| self.claim(lease, now)).await? else {
                continue;
            };
            if abandoned >= MOST_ABANDONED {
                let reason = format!("the {abandoned} nodes before it each went silent in their turn");
                self.finish(None, &self.revision, Some(&reason)).await?;
            }
            // A node that fails writes the stop before it gives up its turn.
            let Some(stop) = self.stop_on(&self.read(&self.rollout_name()).await?.0) else { return Ok(Ok(turn)) };
            self.release(turn).await?;
            return Ok(Err(TurnWait::Stopped(stop)));
        }
        Ok(Err(TurnWait::Busy))
    }

    pub async fn find_own(&self) -> Result<Option<usize>> {
        for turn in 0..self.count {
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
        let (key, value) = match failure {
            Some(reason) => {
                let reason = reason.chars().take(LONGEST_REASON).collect();
                let rollout = self.rollout.clone();
                let node = self.node.clone();
                (STOPPED, serde_json::to_string(&RolloutStop { rollout, revision: revision.into(), node, reason })?)
            }
            None => (PROVEN, revision.into()),
        };
        let annotate = |lease: &mut Lease, _| {
            // A late failure of an earlier revision must not overwrite the stop of this one.
            let is_late = failure.is_some() && self.stop_on(lease).is_some();
            if is_late {
                return None;
            }
            let previous = lease.annotations_mut().insert(key.into(), value.clone());
            (previous.as_ref() != Some(&value)).then_some(())
        };
        self.edit(&self.rollout_name(), annotate).await?;
        match turn {
            Some(turn) => self.release(turn).await,
            None => Ok(()),
        }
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
        format!("{}-turn-{turn}", self.rollout)
    }
}

#[cfg(test)]
mod tests;
