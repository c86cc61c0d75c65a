//! The core's record of one backend, and what a verdict on it leads to.

use std::net::SocketAddr;

use tokio::time::Instant;

use super::connections::BackendConnections;
use super::evaluation::Evaluation;
use super::message::{HealthAction, Leave};
use super::output::StepOutput;
use super::schedule::{CheckPriority, Schedule};
use super::version::VersionTracker;

pub struct BackendRecord {
    pub schedule: Schedule,
    pub evaluation: Option<Evaluation>,
    pub version: VersionTracker,
    /// When the last check that passed began.
    pub passed: Option<Instant>,
    /// When its watches were last told to leave because it had failed.
    pub watches_ended: Option<Instant>,
    /// Since when it has neither passed nor renewed.
    pub failing_since: Option<Instant>,
    /// Its check is still unanswered, and a later one to another backend has passed.
    pub outrun: bool,
    /// Since when this backend has been silent while a witness answered.
    silent_since: Option<Instant>,
    /// A late reply has already prompted a check since its last pass. Only one may: under a slow etcd every failure has
    /// one.
    rechecked: bool,
    suspected: Option<Instant>,
    migration: WatchMigration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WatchMigration {
    No,
    /// The move waits until the active backend has passed a check that began after this.
    Since(Instant),
    Done,
}

impl BackendRecord {
    pub fn new(now: Instant) -> Self {
        Self {
            schedule: Schedule::new(now),
            evaluation: None,
            version: VersionTracker::default(),
            passed: None,
            watches_ended: None,
            failing_since: None,
            outrun: false,
            silent_since: None,
            rechecked: false,
            suspected: None,
            migration: WatchMigration::No,
        }
    }

    pub fn pass(&mut self, began: Instant) {
        if self.schedule.failures > 0 {
            self.version.reset_backoff();
        }
        self.passed = self.passed.max(Some(began));
        self.schedule.failures = 0;
        self.failing_since = None;
        self.silent_since = None;
        self.outrun = false;
        self.rechecked = false;
    }

    pub fn fail(&mut self, now: Instant) {
        self.schedule.failures += 1;
        self.failing_since.get_or_insert(now);
        self.outrun = false;
    }

    pub fn has_long_failed(&self, output: &StepOutput) -> bool {
        self.failing_since.is_some_and(|since| output.now >= since + output.timing.suspicion_lasts())
    }

    /// Asks for a check of a failed backend that has sent a late reply, once until it next passes.
    pub fn recheck(&mut self) {
        if !std::mem::replace(&mut self.rechecked, true) {
            self.schedule.request_check(CheckPriority::High);
        }
    }

    /// Returns whether the suspicion is acted on. A coordinator that has gone wrong must not set our pace.
    pub fn suspect(&mut self, output: &StepOutput) -> bool {
        let accepted = self.suspected.is_none_or(|last| output.now >= last + output.timing.low_priority_gap());
        if accepted {
            self.suspected = Some(output.now);
            self.schedule.request_check(CheckPriority::High);
        }
        accepted
    }

    /// Called when the backend is silent and a witness has just passed. Once that has lasted, cuts what still waits on
    /// it.
    pub fn sever_if_still_silent(
        &mut self,
        address: SocketAddr,
        conns: &mut BackendConnections,
        output: &mut StepOutput,
    ) {
        self.silent_since.take_if(|since| conns.heard() > Some(*since));
        let since = *self.silent_since.get_or_insert(output.now);
        let (silence, witnessed) = output.timing.cut_after();
        let due = (since + witnessed).max(conns.heard().unwrap_or(since) + silence);
        if output.now >= due {
            conns.close_all(output);
            output.push(HealthAction::Leave(address, Leave::Severed));
        } else {
            // A check takes this long, and must end with a witness's pass.
            let check = output.timing.least_wait(conns.round_trip());
            self.schedule.check_at = Some(due.checked_sub(check).unwrap_or(output.now));
        }
    }

    /// Moves the watches off a backend that still works, if they `should_migrate`. Returns whether the active backend,
    /// whose last pass began at `active_passed`, must be checked first.
    pub fn migrate_watches(
        &mut self,
        address: SocketAddr,
        should_migrate: bool,
        active_passed: Option<Instant>,
        output: &mut StepOutput,
    ) -> bool {
        let before = self.migration;
        self.migration = match before {
            _ if !should_migrate => WatchMigration::No,
            WatchMigration::No => WatchMigration::Since(output.now),
            WatchMigration::Since(since) if active_passed >= Some(since) => {
                output.push(HealthAction::Leave(address, Leave::Gradually));
                WatchMigration::Done
            }
            same => same,
        };
        matches!(self.migration, WatchMigration::Since(_))
    }
}
