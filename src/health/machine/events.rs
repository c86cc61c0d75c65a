//! What each event changes.

use std::net::SocketAddr;
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::Core;
use crate::health::connections::Role;
use crate::health::degradation::Degradation;
use crate::health::member;
use crate::health::message::{CheckId, HealthEvent, LeaseAnswer};
use crate::health::output::StepOutput;
use crate::health::probe::CheckFailure;
use crate::health::state::Cause;
use crate::policy::load::{HANDSHAKE, SharedTrouble, Urgency};
use crate::policy::lookout_report;
use crate::policy::probe::at_version;
use crate::policy::skew::Needs;

impl Core {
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
}
