//! Which further attempts of a request the budget pays for, and to which backend.

use std::time::Duration;

use tokio::time::Instant;

use super::backends::BackendSet;
use super::connections::{ConnectionTable, Role};
use super::output::StepOutput;
use super::state::Cause;
use super::timing::LAST_RESORT_GAP;
use crate::policy::lease_hedge::{AttemptTarget, Purpose};
use crate::policy::load::Urgency;

#[derive(Default)]
pub struct AttemptAdmission {
    /// No last resort is sent before this. `None` while lease requests are served.
    next_last_resort: Option<Instant>,
}

impl AttemptAdmission {
    pub fn served(&mut self) {
        self.next_last_resort = None;
    }

    /// Every backend that was tried has refused a lease request.
    pub fn refused(&mut self, now: Instant, random: &mut fastrand::Rng) {
        if self.next_last_resort <= Some(now) {
            self.next_last_resort = Some(now + LAST_RESORT_GAP.mul_f64(0.9 + 0.1 * random.f64()));
        }
    }

    /// Chooses the one of `targets` that may get a request, and pays for that.
    pub fn admit(
        &mut self,
        purpose: Purpose,
        targets: &[AttemptTarget],
        stranger: bool,
        backends: &mut BackendSet,
        connections: &mut ConnectionTable,
        output: &mut StepOutput,
    ) -> Option<usize> {
        let all_slow = output.budget.is_all_slow();
        if let Purpose::Hedge { .. } = purpose
            && !stranger
            && let Some(place) = heard_instead(targets, backends, connections, output)
        {
            return output.budget.spend(Urgency::Begun, 1).then_some(place);
        }
        let urgency = match purpose {
            Purpose::LastResort { .. } if stranger => return None,
            _ if stranger => Urgency::Routine,
            Purpose::Hedge { .. } if all_slow => return None,
            Purpose::Hedge { overdue: false } => Urgency::Alarm,
            Purpose::LastResort { throttled: true } => Urgency::Reserve,
            // Checks may have used up even the reserve, and these are a few requests for a renewal that is at stake.
            Purpose::Hedge { overdue: true } | Purpose::Evidence | Purpose::LastResort { .. } => Urgency::Begun,
        };
        let is_useful = |(_, target): &(usize, &AttemptTarget)| {
            backends.role(target.address, connections.to(target.address)) != Role::Spare
        };
        let mut useful = targets.iter().enumerate().filter(is_useful);
        let (place, target) = match purpose {
            // Each backend gets its turn, since the one that is next in line may be in the same trouble.
            Purpose::LastResort { .. } => useful.min_by_key(|(_, target)| {
                backends.records.get(&target.address).map(|record| (record.is_absent(), record.last_resort))
            })?,
            _ => useful.next()?,
        };
        if let Purpose::LastResort { throttled } = purpose {
            // Nodes that are throttled at the same moment must not all turn to the next server at once.
            if throttled {
                self.next_last_resort
                    .get_or_insert_with(|| output.now + LAST_RESORT_GAP.mul_f64(0.25 + 0.5 * backends.random.f64()));
            }
            if self.next_last_resort > Some(output.now) && (all_slow || throttled) {
                return None;
            }
        }
        if !output.budget.spend(urgency, connections.to(target.address).cost(1, target.fresh.is_some())) {
            return None;
        }
        if matches!(purpose, Purpose::LastResort { .. }) {
            backends.records.get_mut(&target.address)?.last_resort = Some(output.now);
        }
        Some(place)
    }
}

/// While the active backend is silent, a target that has been heard since. However slow storage is, that one is better.
fn heard_instead(
    targets: &[AttemptTarget],
    backends: &BackendSet,
    connections: &mut ConnectionTable,
    output: &StepOutput,
) -> Option<usize> {
    let active =
        backends.active().filter(|_| output.slow_storage().is_some() || !output.budget.allows(Urgency::Alarm))?;
    backends.records.get(&active).filter(|record| record.unheard || record.cause() == Some(Cause::Silent))?;
    let silent_since = connections.to(active).heard().map(|heard| heard + output.timing.least_wait(Duration::ZERO));
    targets.iter().position(|target| target.fresh.is_none() && connections.to(target.address).heard() > silent_since)
}
