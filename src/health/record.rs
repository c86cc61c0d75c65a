//! All that the core knows of one backend.

use std::time::Duration;

use tokio::time::Instant;

use super::assessment::{Awaited, Preference};
use super::degradation::Degradation;
use super::evaluation::Evaluation;
use super::member::Member;
use super::output::StepOutput;
use super::phase::{Effect, HealthFinding, Phase};
use super::probe::CheckFailure;
use super::schedule::Schedule;
use super::state::Cause;
use super::version::VersionTracker;
use crate::policy::hedge::Outlook;
use crate::policy::load::Urgency;

/// Trouble within this time of the last counts as a relapse.
const RELAPSE_WINDOW: Duration = Duration::from_secs(600);
const MAX_DOUBLINGS: u32 = 3;

pub struct BackendRecord {
    pub member: Member,
    pub preference: Preference,
    /// When it left the cluster's list, or the name that led to it.
    pub departed: Option<Instant>,
    /// How often the list has been read since.
    pub unlisted_reads: u32,
    pub version: VersionTracker,

    pub phase: Phase,
    /// Why it failed its last check, until it passes one.
    pub failure: Option<CheckFailure>,
    /// Its cache fell behind, and has not been seen to catch up.
    pub stalled: bool,
    pub degradation: Degradation,
    /// It has not been heard for a while, though it was asked.
    pub unheard: bool,
    /// Its check is still unanswered, and a later one to another backend has passed.
    pub outrun: bool,
    pub schedule: Schedule,
    pub evaluation: Option<Evaluation>,

    /// When the last check that passed began.
    pub passed: Option<Instant>,
    /// When that check ended.
    pub answered: Option<Instant>,
    /// Since when it has neither passed nor renewed.
    pub failing_since: Option<Instant>,
    /// When it last took a renewal, though it failed its checks.
    pub renewed_while_failing: Option<Instant>,
    /// Since when it has been silent while a witness answered.
    pub silent_since: Option<Instant>,
    /// When it last failed or was overtaken.
    pub troubled: Option<Instant>,
    pub relapses: u32,
    /// When its watches were last told to leave because it had failed.
    pub evacuated: Option<Instant>,
    pub migration: WatchMigration,
    /// When it last got a renewal's last resort.
    pub last_resort: Option<Instant>,

    /// When it was seen to start, if that was after we did.
    pub started: Option<Instant>,
    /// When it last came back from an absence in which it may have restarted, and how long that was.
    pub returned: Option<(Instant, Duration)>,
    absence: Absence,
    /// This node's part of `recovery_spread`, between 0 and 1.
    hold_share: f64,
    hold_ends: Option<Instant>,
}

/// The move of the watches off a backend that still works.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WatchMigration {
    No,
    /// It waits until the active backend has passed a check that began after this.
    Since(Instant),
    Done,
}

/// The most that is known to have happened to its process since the last pass.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Absence {
    None,
    Silent,
    Stopped,
}

impl BackendRecord {
    pub fn new(phase: Phase, preference: Preference, hold_share: f64, now: Instant) -> Self {
        Self {
            member: Member::default(),
            preference,
            departed: None,
            unlisted_reads: 0,
            version: VersionTracker::default(),
            phase,
            failure: None,
            stalled: false,
            degradation: Degradation::default(),
            unheard: false,
            outrun: false,
            schedule: Schedule::new(now),
            evaluation: None,
            passed: None,
            answered: None,
            failing_since: None,
            renewed_while_failing: None,
            silent_since: None,
            troubled: None,
            relapses: 0,
            evacuated: None,
            migration: WatchMigration::No,
            last_resort: None,
            started: None,
            returned: None,
            absence: if phase == Phase::New { Absence::Stopped } else { Absence::None },
            hold_share,
            hold_ends: None,
        }
    }

    /// Follows the table of transitions. Returns whether its watches must leave.
    pub fn apply(&mut self, finding: HealthFinding, output: &StepOutput) -> bool {
        let now = output.now;
        let (phase, effect) = self.phase.after(finding);
        match effect {
            Some(Effect::Hold) => {
                let config = &output.timing.0;
                let hold = config.recovery_time + config.recovery_spread.mul_f64(self.hold_share);
                self.hold_ends = Some(now + hold * (1 << self.relapses));
            }
            Some(Effect::Demote | Effect::Evacuate) => {
                if self.phase.works() {
                    let relapsed = self.troubled.is_some_and(|last| now - last < RELAPSE_WINDOW);
                    self.relapses = if relapsed { (self.relapses + 1).min(MAX_DOUBLINGS) } else { 0 };
                }
                self.troubled = Some(now);
            }
            None => {}
        }
        self.phase = phase;
        self.schedule.check_at = self.hold_ends.filter(|_| phase == Phase::Recovering);
        effect == Some(Effect::Evacuate)
    }

    /// Records that it passed a check that `began` at that time.
    pub fn pass(&mut self, began: Instant, output: &StepOutput) {
        // The others could not carry its share. Direct clients would never have left it.
        let is_needed = self.absence == Absence::Silent
            && self.relapses == 0
            && self.failing_since.is_some_and(|since| output.budget.was_all_slow_after(since));
        let hold_is_over = self.phase == Phase::Recovering && self.hold_ends <= Some(output.now);
        self.apply(if hold_is_over { HealthFinding::PassedAfterHold } else { HealthFinding::Passed }, output);
        if is_needed {
            self.apply(HealthFinding::PassedAfterHold, output);
        }
        if self.failure.take().is_some() {
            self.version.reset_backoff();
        }
        let absence = std::mem::replace(&mut self.absence, Absence::None);
        if absence == Absence::Stopped {
            self.started = Some(output.now);
        }
        if absence >= Absence::Silent {
            let silent_for = self.failing_since.filter(|_| absence == Absence::Silent).map(|since| output.now - since);
            self.returned = Some((output.now, silent_for.unwrap_or(Duration::MAX)));
        }
        self.passed = self.passed.max(Some(began));
        self.answered = Some(output.now);
        self.schedule.reset_backoff();
        self.failing_since = None;
        self.silent_since = None;
        self.stalled = false;
        self.outrun = false;
    }

    /// Returns whether its watches must leave.
    pub fn fail(&mut self, failure: CheckFailure, finding: HealthFinding, output: &StepOutput) -> bool {
        self.failure = Some(failure);
        match self.cause() {
            Some(Cause::Refused | Cause::ShuttingDown) => self.absence = Absence::Stopped,
            Some(Cause::Silent) => self.absence = self.absence.max(Absence::Silent),
            Some(Cause::Stalled) => self.stalled = true,
            _ => {}
        }
        if self.is_absent() || self.cause() == Some(Cause::Untrusted) {
            self.version.invalidate();
        }
        self.schedule.failures += 1;
        self.failing_since.get_or_insert(output.now);
        self.outrun = false;
        let evacuates = self.apply(finding, output);
        if evacuates {
            self.evacuated = Some(output.now);
        }
        evacuates
    }

    pub fn cause(&self) -> Option<Cause> {
        self.failure.as_ref()?.cause()
    }

    /// What its check may draw on once another backend has answered. An outage may have used up even the reserve, and
    /// a silent server's watches are deaf until there is a verdict.
    pub fn urgency_with_witness(&self) -> Urgency {
        if self.cause() == Some(Cause::Silent) { Urgency::Begun } else { Urgency::Reserve }
    }

    /// Whether its last check found no server that would take a request.
    pub fn is_absent(&self) -> bool {
        matches!(self.cause(), Some(Cause::Refused | Cause::Silent | Cause::ShuttingDown))
    }

    /// Whether a direct connection to it would get an error at once.
    pub fn fails_at_once(&self) -> bool {
        // A connection that is still open would wait out a link that is down.
        self.failure.as_ref().is_some_and(CheckFailure::is_immediate) && !self.unheard
    }

    /// Who waits for it while no backend works, and the kubeconfig's server fails at once.
    pub fn awaited(&self, output: &StepOutput) -> Awaited {
        let renews = self.renewed_while_failing.is_some_and(|at| output.now < at + 2 * output.timing.0.probe_interval);
        match self.cause() {
            _ if self.member.entry => Awaited::Always,
            Some(Cause::Silent) => Awaited::Never,
            Some(Cause::Hung | Cause::Unready) if !renews => Awaited::ForLeases,
            _ => Awaited::Always,
        }
    }

    /// The prospects of an attempt that is waiting on this backend.
    pub fn outlook(&self, another_works: bool) -> Outlook {
        match self.cause() {
            Some(Cause::Silent | Cause::Hung) => Outlook::Hopeless,
            Some(Cause::Unready) if another_works && self.phase == Phase::Failed => Outlook::Hopeless,
            // A slow etcd makes every server unready, and they all still answer.
            Some(Cause::Unready) => Outlook::Doubtful,
            _ if self.evaluation.as_ref().is_some_and(Evaluation::has_prompt_witness) => Outlook::Outrun,
            _ if self.unheard => Outlook::Doubtful,
            _ => Outlook::Hopeful,
        }
    }
}
