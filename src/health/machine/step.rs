//! The passes of one step, which start and advance whatever is due.

use std::cmp::Reverse;
use std::net::SocketAddr;

use tokio::time::Instant;

use super::Core;
use crate::health::assessment::Assessment;
use crate::health::connections::Role;
use crate::health::evaluation::{Evaluation, EvaluationContext};
use crate::health::message::{Check, HealthAction};
use crate::health::phase::Phase;
use crate::health::probe::CheckKind;
use crate::health::state::BackendState;
use crate::policy::classify::Lane;
use crate::policy::load::Urgency;

/// A standby that has failed this many checks in a row is also tried on a new connection, in case it hides others.
const STUCK_AFTER: u32 = 3;

/// No verdict needs more passes of a witness than this.
const PASSES_PER_VERDICT: usize = 3;

impl Core {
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

    fn step_connections(&mut self, address: SocketAddr) -> Option<()> {
        let role = self.role(address);
        let may_hide = self.may_hide(address)?;
        let conns = self.connections.to(address);
        conns.may_hide = may_hide;
        for (conn, since) in conns.abandon_blocked(&mut self.output) {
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
        // After a shared trouble, a server that returns is left to the nodes that will use it.
        let is_bettered = |active: &Assessment| active.is_fit() && active.preference < assessment.preference;
        let is_unwanted = role < Role::InUse
            && (output.budget.was_lately_overloaded() || output.budget.is_cooling_down())
            && backends.ranking.first().is_some_and(is_bettered);
        if is_unwanted {
            checks.forget(output, |_, check| check.address == address && check.evaluation.is_none());
        }
        if !is_queued
            && !is_unwanted
            && let Some((kind, urgency)) = record.schedule.due(assessment, role, conns.is_busy(), running, output)
            && (role >= Role::InUse || (output.budget.allows(urgency) && conns.is_fit_to_probe(output)))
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
        let urgency = match backends.needs.strict {
            true => Urgency::Reserve,
            // It may have been upgraded, and is passed over until that is known.
            false if assessment.is_older() => Urgency::Alarm,
            false => Urgency::Routine,
        };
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
        // Only one may be asked, so it is the server that has answered last. A floating address may lead to the suspect.
        if self.output.budget.is_all_slow() {
            let answered = |other: &Assessment| self.backends.records.get(&other.address).map(|record| record.answered);
            others.sort_by_key(|other| (other.member.hides_others() || !other.is_present(), Reverse(answered(other))));
        }
        Some(others.into_iter().map(check).collect())
    }

    /// Whether a new connection to the backend may lead to another server.
    fn may_hide(&mut self, address: SocketAddr) -> Option<bool> {
        let is_in_use = self.role(address) >= Role::InUse;
        let record = self.backends.records.get(&address)?;
        let is_last = is_in_use && !self.backends.others(address).any(|other| other.works);
        Some(record.member.hides_others() || is_last || (!is_in_use && record.schedule.failures >= STUCK_AFTER))
    }
}
