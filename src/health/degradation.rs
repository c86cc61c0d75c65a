//! What is wrong with a backend that passes its checks: its larger responses stall, or one of its caches does.
//!
//! Checks are small, so they can neither find this nor show that it has ended.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::message::{ConnectionId, HealthAction, LargeAnswer};
use super::output::StepOutput;
use super::state::Cause;
use crate::policy::load::{HANDSHAKE, Urgency};

/// A backend that has no large answer to be tested with is tried again after this long.
const UNTESTED_FOR: Duration = Duration::from_secs(600);
/// A stall within this time of the last recovery counts as a relapse.
const RELAPSE_WINDOW: Duration = Duration::from_secs(600);
const MAX_DOUBLINGS: u32 = 5;
/// The coordinator repeats its findings every few seconds. Those of a dead one must end.
const FINDING_LASTS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Degradation {
    responses: StalledResponses,
    /// When they last ceased to stall, and how often they had relapsed by then.
    recovered: Option<(Instant, u32)>,
    /// When a request last waited long for it.
    waited: Option<Instant>,
    /// Its last connection that was blocked.
    blocked: Option<(ConnectionId, Instant)>,
    /// The resource whose cache the coordinator finds stalled, and when it last said so.
    cache: Option<(String, Instant)>,
}

#[derive(Clone, Copy, Default)]
enum StalledResponses {
    #[default]
    No,
    /// `test_at` is `None` while a large answer has been asked for.
    Yes { since: Instant, relapses: u32, test_at: Option<Instant> },
}

impl Degradation {
    pub fn describe(&self) -> Option<(Cause, String)> {
        if let StalledResponses::Yes { .. } = self.responses {
            let why = "it answers small requests, but larger transfers stall; check the MTU of the path to it";
            return Some((Cause::Unfinished, why.into()));
        }
        let (resource, _) = self.cache.as_ref()?;
        Some((Cause::Stalled, format!("the coordinator finds that its cache of {resource} stands still")))
    }

    pub fn request_waits(&mut self, now: Instant) {
        self.waited = Some(now);
    }

    /// One connection with nothing but watches may have died by itself, so that alone does not count.
    pub fn connection_blocked(&mut self, conn: ConnectionId, since: Instant, output: &StepOutput) {
        let before = self.blocked.replace((conn, output.now));
        let is_second = before.is_some_and(|(other, at)| other != conn && output.now - at < RELAPSE_WINDOW);
        if is_second || self.waited.is_some_and(|at| at + output.timing.transfer_has_stalled() > since) {
            self.response_stalled(output);
        }
    }

    pub fn response_stalled(&mut self, output: &StepOutput) {
        if let StalledResponses::No = self.responses {
            let recent = self.recovered.filter(|(at, _)| output.now - *at < RELAPSE_WINDOW);
            let relapses = recent.map_or(0, |(_, relapses)| MAX_DOUBLINGS.min(relapses + 1));
            let test_at = Some(output.now + output.timing.0.recovery_time * (1 << relapses));
            self.responses = StalledResponses::Yes { since: output.now, relapses, test_at };
        }
    }

    /// `jitter` is between 0 and 1.
    pub fn tested(&mut self, answer: LargeAnswer, jitter: f64, output: &StepOutput) {
        let StalledResponses::Yes { since, relapses, test_at } = &mut self.responses else { return };
        if answer == LargeAnswer::Arrived || (answer == LargeAnswer::NotOffered && output.now - *since >= UNTESTED_FOR)
        {
            self.recovered = Some((output.now, *relapses));
            self.responses = StalledResponses::No;
        } else {
            *test_at = Some(output.now + output.timing.probe_interval(false).mul_f64(0.8 + 0.4 * jitter));
        }
    }

    pub fn set_stalled_cache(&mut self, resource: Option<String>, now: Instant) {
        self.cache = resource.map(|resource| (resource, now));
    }

    /// Returns whether its description has changed.
    pub fn step(&mut self, address: SocketAddr, works: bool, output: &mut StepOutput) -> bool {
        if let StalledResponses::Yes { test_at, .. } = &mut self.responses
            && works
            && test_at.is_some_and(|time| output.reached(time))
            && output.budget.spend(Urgency::Routine, HANDSHAKE + 1)
        {
            *test_at = None;
            output.push(HealthAction::FetchLarge(address));
        }
        self.cache.take_if(|(_, said)| output.reached(*said + FINDING_LASTS)).is_some()
    }
}
