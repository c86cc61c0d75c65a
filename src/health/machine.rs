//! The core itself: what each event changes, and the passes of one step.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use tokio::time::Instant;

use super::admission::AttemptAdmission;
use super::assessment::Assessment;
use super::backends::{BackendSet, NodeIdentity};
use super::canary::{self, Canary};
use super::checks::{CheckProgress, Checks};
use super::connections::{ConnectionTable, Role};
use super::degradation::Degradation;
use super::evaluation::{Evaluation, EvaluationContext, Verdict};
use super::member;
use super::message::{Check, CheckId, HealthAction, HealthEvent, LeaseAnswer, Leave};
use super::output::StepOutput;
use super::phase::{HealthFinding, Phase};
use super::probe::{CheckFailure, CheckKind, ProbePaths};
use super::state::{BackendState, Cause};
use super::timing::Timing;
use crate::base::config::Config;
use crate::policy::classify::Lane;
use crate::policy::lease_hedge::{AttemptTarget, Purpose};
use crate::policy::load::{BudgetState, HANDSHAKE, LoadBudget, SharedTrouble, Urgency, WATCH_MOVE};
use crate::policy::lookout_report;
use crate::policy::probe::at_version;
use crate::policy::skew::Needs;

/// A standby that has failed this many checks in a row is also tried on a new connection, in case it hides others.
const STUCK_AFTER: u32 = 3;

/// No verdict needs more passes of a witness than this.
const PASSES_PER_VERDICT: usize = 3;

pub struct Core {
    output: StepOutput,
    backends: BackendSet,
    connections: ConnectionTable,
    checks: Checks,
    canary: Canary,
    probe_paths: ProbePaths,
    admission: AttemptAdmission,
    /// When the proxy started, until it has met its first backends. That happens once, so it is not paid for.
    starting: Option<Instant>,
    reported_budget: BudgetState,
}

impl Core {
    /// `seed` is for the jitter of its timers.
    pub fn new(node: NodeIdentity, needs: Needs, seed: u64, now: Instant) -> Self {
        Self {
            output: StepOutput::new(now, fastrand::Rng::with_seed(!seed).f64()),
            backends: BackendSet::new(node, needs, seed),
            connections: ConnectionTable::default(),
            checks: Checks::default(),
            canary: Canary::default(),
            probe_paths: ProbePaths::default(),
            admission: AttemptAdmission::default(),
            starting: Some(now),
            reported_budget: BudgetState::default(),
        }
    }

    /// Sets the time and the settings for the calls that follow.
    pub fn at(&mut self, now: Instant, wall_clock: Timestamp, config: Arc<Config>) -> &mut Self {
        self.output.now = now;
        self.output.budget.advance(now, &config);
        if self.starting.is_some() {
            self.output.budget.deposit(f64::MAX);
        }
        self.output.timing = Timing(config);
        self.backends.wall_clock = wall_clock;
        self
    }

    /// The ranking, if it has changed since the last call.
    pub fn take_ranking(&mut self) -> Option<&[Assessment]> {
        std::mem::take(&mut self.backends.is_new).then_some(&self.backends.ranking)
    }

    /// The budget's state, if it has changed since the last call.
    pub fn take_budget_change(&mut self) -> Option<BudgetState> {
        let state = self.output.budget.state();
        (std::mem::replace(&mut self.reported_budget, state) != state).then_some(state)
    }

    pub fn budget(&mut self) -> &mut LoadBudget {
        &mut self.output.budget
    }

    /// See [`Timing::cut_after`].
    pub fn cut_after(&self) -> (Duration, Duration) {
        self.output.timing.cut_after(self.output.loss.is_lossy(self.output.now))
    }

    pub fn needs(&self) -> Needs {
        self.backends.needs
    }

    /// Whether the first list has been read, and each of its servers checked and asked for its version.
    pub fn is_settled(&self) -> bool {
        let mut records = self.backends.records.values();
        !self.backends.bootstrapping
            && records.all(|record| match record.phase {
                Phase::Starting | Phase::New => false,
                Phase::Suspect | Phase::Failed => true,
                _ => record.version.is_settled(),
            })
    }

    /// Chooses the one of `targets` that may get a further attempt of a request, and pays for that.
    pub fn admit(&mut self, purpose: Purpose, targets: &[AttemptTarget], stranger: bool) -> Option<usize> {
        self.admission.admit(purpose, targets, stranger, &mut self.backends, &mut self.connections, &mut self.output)
    }

    /// Returns whether the answer calls for a step, as few of a busy client's do.
    pub fn lease_answered(&mut self, answer: LeaseAnswer, now: Instant) -> bool {
        let LeaseAnswer { backend, status, is_write, .. } = answer;
        let before = self.output.budget.state();
        let took = answer.latency.saturating_sub(self.connections.to(backend).round_trip());
        let is_overload = status == StatusCode::TOO_MANY_REQUESTS;
        let is_from_storage = status.is_success() || [StatusCode::CONFLICT, StatusCode::NOT_FOUND].contains(&status);
        if is_from_storage {
            self.output.storage_answered(took, is_write);
        }
        let StepOutput { budget, timing, .. } = &mut self.output;
        if is_from_storage {
            if is_write || !budget.is_all_slow() {
                self.admission.served();
            }
        } else if (is_overload || status.is_server_error()) && (answer.was_refused_by_all || budget.is_all_slow()) {
            // A write that waited for its error may have met an election, whose end a read does show.
            let refuses_writes = is_write && took < timing.prompt_witness();
            budget.enter_all_slow(SharedTrouble { is_overload, refuses_writes });
            if answer.was_refused_by_all {
                self.admission.refused(now, &mut self.backends.random);
            }
        }
        let has_changed = budget.state() != before;
        let Some((path, body)) = answer.renewal else { return has_changed };
        // A prompt renewal pays for its canary, so a client that renews often needs no larger budget.
        if budget.note_pace(took, &timing.0) {
            budget.deposit(1.0);
        }
        self.backends.record_success(backend, now);
        self.canary.renewed(path, body, now) || !self.backends.works(backend) || has_changed
    }

    pub fn handle_event(&mut self, event: HealthEvent) {
        let Self { output, backends, connections, .. } = self;
        let now = output.now;
        match event {
            HealthEvent::Opened(conn, opening) => {
                connections.opened(conn, opening, now);
                if opening.own && opening.pooled {
                    output.budget.charge(HANDSHAKE);
                }
                // A relayed connection has shown us no certificate.
                if opening.own || opening.round_trip.is_some() {
                    backends.verified(opening.address, output);
                }
            }
            HealthEvent::Activity(conn, activity) => {
                if let Some(address) = connections.owner(conn)
                    && connections.to(address).update(conn, activity, now)
                    && let Some(record) = backends.records.get_mut(&address)
                {
                    record.returned = Some((now, Duration::MAX));
                    backends.rerank(output);
                }
            }
            HealthEvent::Pong(conn) => {
                let Some(address) = connections.owner(conn) else { return };
                let is_late_everywhere = connections.to(address).pong(conn, output);
                if let Some(active) = backends.active().filter(|_| is_late_everywhere && !output.budget.is_all_slow())
                    && (active == address || connections.to(active).has_late_ping())
                {
                    output.budget.enter_all_slow(SharedTrouble::default());
                    // The pong may only have spanned a brief outage of the link. One more check tells.
                    backends.request_check(active, Urgency::Alarm);
                }
                if backends.assessment(address).is_some_and(|assessment| assessment.cause == Some(Cause::Silent))
                    && !self.checks.is_waiting_on(conn)
                {
                    backends.request_check(address, Urgency::Reserve);
                }
            }
            HealthEvent::Closed(conn) => {
                if let Some(address) = connections.closed(conn) {
                    backends.check_if_working(address, Urgency::Routine);
                }
            }
            HealthEvent::Sent(check, conn) => {
                if let Some(check) = self.checks.get_mut(check) {
                    check.sent = Some((now, conn));
                }
            }
            HealthEvent::Checked(check, result) => self.checked(check, result),
            HealthEvent::Identified(address, answer) => {
                if let Some(record) = backends.records.get_mut(&address) {
                    record.version.record_answer(answer, now);
                }
                backends.rerank(output);
                // Whoever waits for the first versions must be woken by a failure to get one too.
                backends.is_new = true;
            }
            HealthEvent::CheckRequested(address) => backends.request_check(address, Urgency::Routine),
            HealthEvent::RequestWaits(address) => {
                backends.request_check(address, Urgency::Routine);
                if let Some(record) = backends.records.get_mut(&address) {
                    record.degradation.request_waits(now);
                }
                if !output.budget.is_all_slow() {
                    connections.to(address).ping_carriers(output);
                }
            }
            HealthEvent::ResponseStalled(address) => {
                let since = now.checked_sub(output.timing.transfer_has_stalled()).unwrap_or(now);
                let is_calm = output.loss.last_late() < Some(since) && !output.budget.was_all_slow_after(since);
                if is_calm && !connections.to(address).has_late_ping() {
                    backends.degrade(address, output, Degradation::response_stalled);
                }
            }
            HealthEvent::LargeFetched(address, answer) => {
                if let Some(record) = backends.records.get_mut(&address) {
                    record.degradation.tested(answer, backends.random.f64(), output);
                }
                backends.rerank(output);
            }
            HealthEvent::CachesStalled(stalled) => {
                for (address, record) in &mut backends.records {
                    let resource = stalled.iter().find(|(at, _)| at == address).map(|(_, resource)| resource.clone());
                    record.degradation.set_stalled_cache(resource, now);
                }
                backends.rerank(output);
            }
            // While all are slow, an overdue renewal is no news.
            HealthEvent::LeaseOverdue(address) if output.budget.is_all_slow() => {
                if output.slow_storage().is_none() || output.budget.has_spare_allowance() {
                    backends.request_check(address, Urgency::Alarm);
                }
            }
            HealthEvent::LeaseOverdue(address) => backends.request_check(address, Urgency::Reserve),
            HealthEvent::Overtaken { losers, winner } => backends.overtaken(&losers, winner, output),
            HealthEvent::Suspected(address, version) => self.suspected(address, version),
            HealthEvent::LookoutReported(passing) => {
                // If the coordinator dies, the fleet's canaries must not all come back in one instant.
                let until = now + lookout_report::VALID_FOR.mul_f64(0.8 + 0.2 * backends.random.f64());
                for (address, record) in &mut backends.records {
                    // The first canary also shows whether the checks may read the client's Lease.
                    let is_covered = passing.contains(address) && self.probe_paths.lease.is_some();
                    record.schedule.vouched_until = is_covered.then_some(until);
                }
            }
            HealthEvent::ClientNeeds(needs) => self.set_needs(needs),
            HealthEvent::CredentialsChanged => {
                for record in backends.records.values_mut() {
                    record.schedule.request(Urgency::Alarm);
                }
            }
            HealthEvent::InitialMembers(remembered, named) => backends.edit_members(output, |members| {
                *members = remembered;
                member::apply_names(members, &named);
            }),
            HealthEvent::Resolved(named) => {
                backends.edit_members(output, |members| member::apply_names(members, &named))
            }
            HealthEvent::Listed(listed, path) => {
                self.probe_paths.list = Some(path);
                for record in backends.records.values_mut() {
                    record.unlisted_reads =
                        if listed.is_empty() { record.unlisted_reads } else { record.unlisted_reads.saturating_add(1) };
                }
                backends.edit_members(output, |members| member::apply_list(members, &listed));
                backends.is_new |= std::mem::take(&mut backends.bootstrapping);
            }
            HealthEvent::ListDenied => {
                self.probe_paths.list = None;
                backends.is_new |= std::mem::take(&mut backends.bootstrapping);
            }
            HealthEvent::Listening(address) => backends.add_listener(address, output),
            HealthEvent::Drains(drains) => {
                backends.drains = drains;
                backends.rerank(output);
            }
        }
    }

    /// Makes every decision that is due. Returns the actions, and when it must be called again at the latest.
    ///
    /// Each pass takes in what those before it have decided, so one step is enough.
    pub fn step(&mut self) -> (Vec<HealthAction>, Instant) {
        let now = self.output.now;
        self.output.wake = now + self.output.timing.ping_interval(true);
        self.starting =
            self.starting.filter(|began| !self.is_settled() && now < *began + self.output.timing.0.check_timeout);
        if let Some(read) = self.canary.step(&mut self.output) {
            // It reads no storage, so slow storage is no reason to go without it.
            if self.output.slow_storage().is_some() {
                self.output.budget.add_allowance(1.0);
            }
            self.send_canary(read);
        }
        let addresses: Vec<_> = self.backends.records.keys().copied().collect();
        for pass in [Self::step_connections, Self::step_evaluation, Self::migrate_watches, Self::start_checks] {
            for address in &addresses {
                pass(self, *address);
            }
        }
        self.connections.wind_down(|address| addresses.contains(&address), &mut self.output);
        self.checks.forget(&mut self.output, |_, check| {
            let is_known = |address| addresses.contains(&address);
            !is_known(check.address) || !check.evaluation.is_none_or(is_known)
        });
        (std::mem::take(&mut self.output.actions), self.output.wake)
    }

    fn role(&mut self, address: SocketAddr) -> Role {
        self.backends.role(address, self.connections.to(address))
    }

    /// Whether a new connection to the backend may lead to another server.
    fn may_hide(&mut self, address: SocketAddr) -> Option<bool> {
        let is_in_use = self.role(address) >= Role::InUse;
        let record = self.backends.records.get(&address)?;
        let is_last = is_in_use && !self.backends.others(address).any(|other| other.works);
        Some(record.member.hides_others() || is_last || (!is_in_use && record.schedule.failures >= STUCK_AFTER))
    }

    fn step_connections(&mut self, address: SocketAddr) -> Option<()> {
        let role = self.role(address);
        let may_hide = self.may_hide(address)?;
        let conns = self.connections.to(address);
        conns.may_hide = may_hide;
        let is_degraded = self.backends.assessment(address).is_some_and(Assessment::has_stalled_responses);
        let is_left = is_degraded && self.backends.others(address).any(Assessment::is_fit);
        for (conn, since) in conns.abandon_blocked(is_left, &mut self.output) {
            self.backends.degrade(address, &mut self.output, |it, output| it.connection_blocked(conn, since, output));
        }
        // While nothing answers, a check of a standby would tell nothing.
        if conns.step(role, &mut self.output) && (role >= Role::InUse || Some(self.output.last_prompt) > conns.heard())
        {
            self.backends.check_if_working(address, Urgency::Alarm);
        }
        let record = self.backends.records.get_mut(&address)?;
        if record.degradation.step(address, record.phase.works(), &mut self.output) {
            self.backends.rerank(&mut self.output);
        }
        let record = self.backends.records.get_mut(&address)?;
        conns.is_absent = record.is_absent();
        if std::mem::replace(&mut record.unheard, conns.is_unheard()) != record.unheard {
            if record.unheard && record.evaluation.is_none() && role >= Role::InUse {
                self.backends.check_if_working(address, Urgency::Reserve);
            }
            self.backends.rerank(&mut self.output);
        }
        Some(())
    }

    fn step_evaluation(&mut self, address: SocketAddr) -> Option<()> {
        let record = self.backends.records.get_mut(&address)?;
        let mut evaluation = record.evaluation.take()?;
        let late = self.output.slow_storage().map(|usual| self.output.timing.slow_check_is_late(usual));
        let grace = late.filter(|_| evaluation.is_timed && record.schedule.requested.is_none()).unwrap_or_default();
        let was_outrun = evaluation.has_prompt_witness();
        // That a check is late is the proxy's own evidence, whatever prompted the check.
        let by_evidence = match record.phase {
            Phase::Failed => Urgency::Routine,
            _ if record.unheard && record.phase.works() => Urgency::Reserve,
            _ => Urgency::Alarm,
        };
        let for_handshakes = evaluation.urgency.max(by_evidence).max(record.schedule.requested.unwrap_or(by_evidence));
        // A server that answers pings promptly has room for the few checks of one verdict.
        let has_room = self.output.last_prompt > evaluation.began
            && self.checks.of(address).filter(|(_, check)| check.has_passed()).count() < PASSES_PER_VERDICT
            && !self.output.budget.was_lately_overloaded();
        let urgency = if has_room { Urgency::Begun } else { for_handshakes };
        let lasting =
            record.failing_since.is_some_and(|since| self.output.now >= since + self.output.timing.suspicion_lasts());
        let mut context = EvaluationContext {
            witnesses: self.witnesses(address, &evaluation.kind),
            may_hide: self.may_hide(address)?,
            lasting,
            urgency,
            for_handshakes,
            grace,
            output: &mut self.output,
            checks: &mut self.checks,
            connections: &mut self.connections,
        };
        let verdict = evaluation.step(&mut context);
        let is_outrun = verdict.is_none() && evaluation.has_prompt_witness();
        match verdict {
            Some(verdict) => self.conclude(address, evaluation, verdict),
            None => self.backends.records.get_mut(&address)?.evaluation = Some(evaluation),
        }
        if is_outrun != was_outrun {
            self.backends.rerank(&mut self.output);
        }
        Some(())
    }

    fn migrate_watches(&mut self, address: SocketAddr) -> Option<()> {
        self.backends.migrate_watches(address, self.connections.to(address), &mut self.output)
    }

    fn start_checks(&mut self, address: SocketAddr) -> Option<()> {
        let role = self.role(address);
        let may_hide = self.may_hide(address)?;
        let Self { output, backends, connections, checks, .. } = self;
        let assessment = backends.ranking.iter().find(|assessment| assessment.address == address)?;
        let record = backends.records.get_mut(&address)?;
        let conns = connections.to(address);
        record.schedule.canary_connections.retain(|conn| conns.is_current(*conn));
        let running = record.evaluation.as_ref().map(|evaluation| &evaluation.kind);
        // Behind a backlog, a further check would only wait for the last, and add to it.
        let is_queued =
            output.is_sparing() && (role < Role::InUse || conns.is_backlogged(output)) && checks.lingers_at(address);
        if !is_queued
            && let Some((kind, urgency)) = record.schedule.due(assessment, role, conns.is_busy(), running, output)
            && let probes = self.probe_paths.questions(&kind, assessment, output.is_sparing())
            && output.budget.spend(urgency, conns.cost(probes.len() as u32, false))
        {
            let is_timed = record.schedule.requested.is_none();
            let on = record.schedule.canary_connections.last().copied().filter(|_| matches!(kind, CheckKind::Stall(_)));
            record.schedule.began(&kind, output.now);
            if let Some(replaced) = record.evaluation.take()
                && let CheckKind::Stall(read) = &replaced.kind
            {
                record.schedule.canary.get_or_insert(read.clone());
                record.schedule.canary_connections.extend(replaced.connection());
            }
            checks.close(address, false, output);
            // Where each connection may have its own server, the one with the watches matters most.
            let lane = if may_hide && conns.has(Lane::Main) { Lane::Main } else { Lane::Lease };
            let check = Check { address, lane, fresh: false, on, after_pong: false, probes };
            record.evaluation.insert(Evaluation::start(kind, check, urgency, checks, connections, output)).is_timed =
                is_timed;
        }

        let may_answer = assessment.is_present() || assessment.state == BackendState::Unverified;
        // A strict client may use no server whose version is unknown.
        let urgency = if backends.needs.strict { Urgency::Reserve } else { Urgency::Routine };
        let held = record.version.holds();
        record.version.step(
            address,
            connections.to(address),
            record.member.hides_others(),
            may_answer.then_some(urgency),
            output,
        );
        if held != record.version.holds() {
            backends.rerank(output);
        }
        Some(())
    }

    fn set_needs(&mut self, needs: Needs) {
        let before = std::mem::replace(&mut self.backends.needs, needs);
        if before.version.is_some() && before.version != needs.version {
            // A client is upgraded after its own server, so what that last said may be out of date.
            for entry in self.backends.records.values_mut().filter(|record| record.member.entry) {
                entry.version = Default::default();
            }
        }
        self.backends.rerank(&mut self.output);
    }

    fn suspected(&mut self, address: SocketAddr, version: Option<String>) {
        let is_in_use = self.role(address) >= Role::InUse;
        let urgency = if is_in_use { Urgency::Alarm } else { Urgency::Routine };
        if let Some(record) = self.backends.records.get_mut(&address)
            && record.schedule.suspect(urgency, &self.output)
            && let Some((lease, version)) = self.probe_paths.lease.as_ref().zip(version)
            && self.output.timing.0.canary
            && is_in_use
        {
            record.schedule.canary = Some(at_version(lease, &version));
        }
    }

    /// Records a check's result. A suspect's own checks are left to its evaluation. Any other counts for or against the
    /// backend that answered it.
    fn checked(&mut self, id: CheckId, result: Result<(), CheckFailure>) {
        let Some(check) = self.checks.get_mut(id) else { return };
        check.ended = Some((self.output.now, result));
        let address = check.address;
        let began = check.began;
        let lingered = check.evaluation.is_none();
        let is_evaluated = check.evaluation == Some(address);
        let general = check.general;
        let pass = check.pass(self.connections.to(address).round_trip());
        let is_refused = check.fault().is_some_and(|(_, fault)| fault.cause() == Some(Cause::Refused));
        let took = pass.map_or(self.output.now - began, |(_, took)| took);
        if (pass.is_some() || is_refused) && took < self.output.timing.ping_is_late(Duration::ZERO) {
            self.output.last_prompt = self.output.now;
        }
        if pass.is_some() {
            self.output.budget.note_pace(took, &self.output.timing.0);
        }
        if pass.is_some() && check.reads_storage {
            self.output.storage_answered(took, false);
        }
        match pass {
            _ if is_evaluated => {}
            None => self.backends.check_if_working(address, Urgency::Alarm),
            Some(_) if general => self.record_pass(address, began, lingered),
            Some(_) => {}
        }
    }

    /// Records a pass. If it `is_news`, failed backends that are still in use for lack of a witness are checked again,
    /// since they may have one now.
    fn record_pass(&mut self, address: SocketAddr, began: Instant, is_news: bool) {
        let is_news = is_news || !self.backends.works(address);
        self.backends.passed(address, began, &mut self.output);
        for evaluation in self.backends.records.values_mut().filter_map(|record| record.evaluation.as_mut()) {
            evaluation.witness_recovered(address, &self.checks);
        }
        let active = self.backends.active();
        for (address, record) in
            self.backends.records.iter_mut().filter(|(_, record)| is_news && record.failure.is_some())
        {
            let is_idle = record.evaluation.as_ref().is_none_or(|evaluation| evaluation.kind != CheckKind::Full);
            if is_idle && (active == Some(*address) || self.connections.to(*address).is_busy()) {
                record.schedule.request_after_news(self.output.now);
            }
        }
    }

    /// Schedules the canary's read on each backend whose cache the client depends on: for its reads, or its watches.
    fn send_canary(&mut self, read: String) {
        let active = self.backends.active();
        let is_on = self.output.timing.0.canary;
        for address in self.backends.records.keys().copied().collect::<Vec<_>>() {
            let may_hide = self.may_hide(address) == Some(true);
            let Some(record) = self.backends.records.get_mut(&address) else { continue };
            let conns = self.connections.to(address);
            let is_due = match Some(address) == active {
                // The checks read this Lease too, and need to know whether they may.
                true => is_on || self.probe_paths.lease.is_none() || !record.phase.works(),
                false => is_on && record.phase.works() && conns.is_busy(),
            };
            record.schedule.canary = is_due.then(|| read.clone());
            if may_hide && record.schedule.canary_connections.is_empty() {
                record.schedule.canary_connections = conns.carriers();
            }
        }
        self.probe_paths.cached = Some(read);
    }

    fn witnesses(&mut self, suspect: SocketAddr, kind: &CheckKind) -> Option<Vec<Check>> {
        let phase = self.backends.records.get(&suspect)?.phase;
        // It is only the last to work off its backlog, and its watches would overload the others again.
        if self.output.budget.was_lately_overloaded() && self.connections.to(suspect).is_backlogged(&self.output) {
            return Some(Vec::new());
        }
        let matters = match kind {
            CheckKind::Routine => false,
            CheckKind::Full => self.role(suspect) >= Role::InUse || phase == Phase::Overtaken,
            CheckKind::Stall(_) => phase.works() && self.output.timing.0.canary,
        };
        let may_tell = |other: &&Assessment| {
            (other.is_reachable() || other.state == BackendState::Unverified)
                && self.backends.role(other.address, self.connections.to(other.address)) != Role::Spare
        };
        let check = |other: &Assessment| Check {
            address: other.address,
            lane: Lane::Lease,
            fresh: false,
            on: None,
            after_pong: false,
            probes: self.probe_paths.questions(kind, other, other.works || self.output.is_sparing()),
        };
        let mut others: Vec<_> = matters.then(|| self.backends.others(suspect).filter(may_tell))?.collect();
        // Only one may be asked, so it is the one that has answered last.
        if self.output.budget.is_all_slow() {
            others
                .sort_by_key(|other| Reverse(self.backends.records.get(&other.address).map(|record| record.answered)));
        }
        Some(others.into_iter().map(check).collect())
    }

    fn conclude(&mut self, address: SocketAddr, evaluation: Evaluation, verdict: Verdict) {
        let is_active = self.backends.active() == Some(address);
        let mut lingers = false;
        match verdict {
            Verdict::Passed(fresh) => self.conclude_pass(address, evaluation, fresh),
            Verdict::Moved(fresh) => {
                let dialled = self.checks.get(fresh).map_or(evaluation.began, |fresh| fresh.began);
                self.connections.to(address).abandon_before(dialled, evaluation.connection(), &mut self.output);
                self.conclude_pass(address, evaluation, Some(fresh));
            }
            Verdict::Failed(failure, finding) => {
                lingers = matches!(finding, HealthFinding::FailedWithAll | HealthFinding::FailedUnwitnessed);
                if let (CheckKind::Stall(read), false) = (&evaluation.kind, lingers) {
                    self.probe_paths.cached = Some(read.clone());
                }
                self.mark_unanswered(address, evaluation.began, !lingers);
                if self.backends.failed(address, failure, finding, &mut self.output) {
                    self.evacuated(address);
                }
            }
            // The active one is left only when a renewal succeeds elsewhere.
            Verdict::Throttled(_)
                if matches!(evaluation.kind, CheckKind::Stall(_)) || (is_active && self.backends.works(address)) =>
            {
                self.backends.undecided(address, &self.output);
            }
            Verdict::Throttled(failure) => {
                self.backends.failed(address, failure, HealthFinding::FailedUnwitnessed, &mut self.output);
                if self.backends.ranking.iter().all(|backend| backend.cause.is_some()) {
                    self.output.budget.enter_all_slow(SharedTrouble { is_overload: true, refuses_writes: false });
                }
            }
            Verdict::Undecided(failure) => match (evaluation.kind, failure.map(|failure| failure.cause())) {
                (CheckKind::Stall(_), Some(Some(Cause::Denied))) if is_active => self.probe_paths.lease = None,
                (_, cause) => {
                    self.backends.undecided(address, &self.output);
                    let is_our_fault = cause == Some(None);
                    self.backends.request_check(address, if is_our_fault { Urgency::Routine } else { Urgency::Alarm });
                }
            },
        }
        self.checks.close(address, lingers, &mut self.output);
    }

    /// Ends an evaluation that passed. If it passed only on the `fresh` check's connection, that replaces the old one.
    fn conclude_pass(&mut self, address: SocketAddr, evaluation: Evaluation, fresh: Option<CheckId>) {
        if let Some((fresh, record)) = fresh.zip(self.backends.records.get_mut(&address)) {
            self.output.push(HealthAction::Adopt(fresh));
            record.version.invalidate();
            self.backends.rerank(&mut self.output);
        }
        match evaluation.kind {
            CheckKind::Stall(read) => {
                self.probe_paths.lease = Some(canary::lease_of(&read).to_owned());
                self.backends.record_success(address, self.output.now);
            }
            CheckKind::Routine if !self.backends.works(address) => {}
            CheckKind::Routine | CheckKind::Full => self.record_pass(address, evaluation.began, false),
        }
    }

    /// Pays for the watches that now leave a backend. If it has long been silent, also cuts what still waits on it.
    fn evacuated(&mut self, address: SocketAddr) -> Option<()> {
        let (silence, witnessed) = self.cut_after();
        let Self { output, backends, connections, .. } = self;
        let conns = connections.to(address);
        let record = backends.records.get_mut(&address)?;
        if record.schedule.failures == 1 && conns.is_busy() {
            output.budget.charge(WATCH_MOVE);
        }
        record.cause().filter(|cause| *cause == Cause::Silent)?;
        record.silent_since.take_if(|since| conns.heard() > Some(*since));
        let since = *record.silent_since.get_or_insert(output.now);
        let due = (since + witnessed).max(conns.heard().unwrap_or(since) + silence);
        if output.now >= due {
            conns.close_all(output);
            output.push(HealthAction::Leave(address, Leave::Severed));
        } else {
            // A check takes this long, and must end with a witness's pass.
            record.schedule.check_at = due.checked_sub(output.timing.least_wait(conns.round_trip()));
        }
        Some(())
    }

    /// The would-be witnesses that have answered neither their check nor their ping since the evaluation `began` are
    /// checked too. If another `outran` them, they must not be next in line meanwhile. The same goes for those that
    /// were never asked during a fault of all.
    fn mark_unanswered(&mut self, suspect: SocketAddr, began: Instant, outran: bool) {
        let last_pass = self.checks.of(suspect).rfind(|(_, check)| check.has_passed()).map(|(id, _)| id);
        let shared_fault = self.backends.records.get(&suspect).filter(|record| record.phase == Phase::Suspect);
        let shared_since = shared_fault.and_then(|record| record.failing_since).filter(|_| outran);
        for (address, record) in self.backends.records.iter_mut().filter(|(at, it)| **at != suspect && it.phase.works())
        {
            let conns = self.connections.to(*address);
            let unanswered =
                self.checks.of(suspect).find(|(_, check)| check.address == *address && check.ended.is_none());
            let is_silent = conns.has_late_ping() && conns.heard() <= Some(began);
            if unanswered.is_some() || is_silent || record.answered < shared_since {
                record.schedule.request(Urgency::Alarm);
                let is_behind =
                    |(id, check): (CheckId, &CheckProgress)| Some(id) < last_pass && record.passed < Some(check.began);
                record.outrun = outran && unanswered.is_none_or(is_behind);
            }
        }
    }
}
