//! Decides when a backend is checked, and passes the verdict on.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::check::{lane, stalled};
use crate::backends::transport::Lane;
use crate::backends::{Backend, Backends, Failure, Leave, backoff, jittered};
use crate::policy::health::{Witness, is_witness, overdue_after};
use crate::policy::state::{Cause, State};

/// How stale the remembered time of a backend's last handshake may be. Each refresh is a disk write.
const VERIFIED_PRECISION: Duration = Duration::from_secs(3600);

impl Backends {
    pub(in crate::backends) async fn probe(self: Arc<Self>, backend: Arc<Backend>) {
        let (mut in_doubt, mut failures, mut tried) = (true, 0, Instant::now());
        loop {
            let worked = backend.standing().works;
            if in_doubt || !worked || !self.routine(&backend).await {
                tried = Instant::now();
                Box::pin(self.trial(&backend)).await;
            }
            if backend.standing().works {
                failures = 0;
                Box::pin(self.follow_up(&backend, worked)).await;
            } else {
                failures += 1;
            }
            let patience = self.config.load().check_patience;
            in_doubt = tokio::select! {
                () = self.due(&backend, failures) => false,
                () = after(tried + patience / 4, backend.alarm.notified()) => true,
                () = after(tried + patience * 2, backend.prompt.notified()) => true,
            };
        }
    }

    async fn due(&self, backend: &Backend, failures: u32) {
        let since = Instant::now();
        let standby = jittered(self.config.load().standby_probe_interval);
        loop {
            let (config, standing) = (self.config.load_full(), backend.standing());
            if failures > 0 {
                let remote = !backend.is_in_use() && (standing.member.departed || standing.member.verified.is_none());
                let limit = if remote { standby } else { config.probe_interval };
                return sleep(backoff(config.check_patience, failures, limit)).await;
            }
            // A standby can come into use at any time, so it looks up as often as the active one is probed.
            sleep(jittered(config.probe_interval).min(standby.saturating_sub(since.elapsed()))).await;
            let standing = backend.standing();
            if backend.is_in_use()
                || !standing.works
                || standing.state == State::Recovering
                || since.elapsed() >= standby
            {
                return;
            }
        }
    }

    /// The cheap check. Anything but a quick pass leads to a trial.
    async fn routine(self: &Arc<Self>, backend: &Arc<Backend>) -> bool {
        let began = Instant::now();
        let ready = timeout(self.config.load().check_patience, self.ready(&self.route, backend, lane(backend)));
        let passed = tokio::select! {
            result = ready => matches!(result, Ok(Ok(()))),
            () = backend.alarm.notified() => false,
        };
        let passed = passed && backend.standing().works;
        if passed {
            self.record_pass(backend, began);
        }
        passed
    }

    /// Checks a backend in full and, if it falters while in use, others at the same moment. It is left only if
    /// one of them passes: when all fail together, or our own link blinks, a move would gain nothing.
    async fn trial(self: &Arc<Self>, backend: &Arc<Backend>) {
        let (config, began, before) = (self.config.load_full(), Instant::now(), backend.standing());
        let mut check = pin!(self.check(backend));
        let mut result = timeout(config.check_patience / 10, &mut check).await.ok();
        let asked = before.state == State::Overtaken || backend.is_in_use();
        let mut search = pin!(self.witness(backend, |other| async move {
            let began = Instant::now();
            self.check(&other).await.inspect(|()| self.record_pass(&other, began)).is_ok()
        }));
        let (mut searching, mut witness) = (asked, None);
        let mut limit = began + if result.is_some() { config.check_patience } else { config.check_timeout };
        while result.as_ref().is_none_or(|result| result.is_err() && searching) {
            tokio::select! {
                biased;
                ended = &mut check, if result.is_none() => {
                    (result, limit) = (Some(ended), Instant::now() + config.check_patience);
                }
                found = &mut search, if searching => {
                    (searching, witness) = (false, found.map(|(_, latency)| latency));
                    if let Some(latency) = witness {
                        limit = limit.min(began + overdue_after(latency, config.check_patience));
                    }
                }
                () = sleep_until(limit) => break,
            }
        }
        let failure = match result {
            Some(Ok(())) => return self.record_pass(backend, began),
            Some(Err(failure)) => failure,
            None if !self.route.heard_since(backend, lane(backend), began) => {
                Failure::maybe_sent(Cause::Silent, "nothing comes back from it, not even a ping")
            }
            None if before.cause == Some(Cause::Stalled) => stalled(),
            None => Failure::maybe_sent(Cause::Hung, "it answers pings but not requests"),
        };
        let witness = match witness {
            Some(latency) if is_witness(failure.cause, latency, config.check_patience) => Witness::Found,
            _ if asked => Witness::Lacking,
            _ => Witness::Unasked,
        };
        self.record_failure(backend, failure, witness);
    }

    /// Moves the watches off a backend that is leaving, and learns the version of one that has arrived.
    async fn follow_up(self: &Arc<Self>, backend: &Arc<Backend>, worked: bool) {
        let (patience, ranking) = (self.config.load().check_patience, self.ranking());
        if let Some(active) = ranking.first().filter(|active| backend.standing().yields_to(&active.standing()))
            && backend.is_in_use()
        {
            match timeout(patience, self.check(active)).await {
                Ok(Ok(())) => backend.announce(Leave::Gradually),
                _ => active.doubt(),
            }
        }
        if !worked || backend.version.lock().is_none() {
            let Ok(Ok(answer)) = timeout(patience, self.get(&self.route, backend, Lane::Lease, "/version")).await
            else {
                return;
            };
            let answer: serde_json::Value = serde_json::from_slice(answer.body()).unwrap_or_default();
            *backend.version.lock() =
                Some(answer["gitVersion"].as_str().unwrap_or("unknown").chars().take(64).collect());
        }
    }

    fn record_pass(self: &Arc<Self>, backend: &Backend, began: Instant) {
        let mut history = backend.history.lock();
        // A verdict that came while this check ran is the newer one.
        if history.condemned > Some(began) {
            return;
        }
        (history.passed, history.failing_since, history.verified) = (Some(began), None, true);
        let was_down = std::mem::take(&mut history.was_down);
        drop(history);
        let before = backend.standing();
        self.record(backend, |table, config| table.passed(backend.address, Instant::now(), config));
        let is_new = before.member.verified.is_none() && backend.standing().state == State::Recovering;
        if is_new || was_down {
            backend.history.lock().started = Some(began);
        }
    }

    pub(super) fn record_failure(self: &Arc<Self>, backend: &Backend, failure: Failure, witness: Witness) {
        let (now, cause) = (Instant::now(), failure.cause);
        let mut history = backend.history.lock();
        history.failing_since.get_or_insert(now);
        history.was_down |= matches!(cause, Cause::Refused | Cause::ShuttingDown);
        drop(history);
        if self.record(backend, |table, _| table.failed(backend.address, now, cause, failure.detail, witness)) {
            backend.history.lock().condemned = Some(now);
            backend.announce(if cause == Cause::ShuttingDown { Leave::Gradually } else { Leave::Now(cause) });
        }
    }

    fn record<T>(
        self: &Arc<Self>,
        backend: &Backend,
        verdict: impl FnOnce(&mut crate::policy::rank::Table, &crate::config::Config) -> T,
    ) -> T {
        let (config, now) = (self.config.load(), Timestamp::now());
        let precision = VERIFIED_PRECISION.min(config.forget_after / 4);
        let stale = |seen: Timestamp| now.duration_since(seen).unsigned_abs() > precision;
        let verified = std::mem::take(&mut backend.history.lock().verified);
        self.update(|table| {
            if verified && backend.standing().member.verified.is_none_or(stale) {
                table.edit_members(Instant::now(), &config, |members| {
                    members.entry(backend.address).and_modify(|member| member.verified = Some(now));
                });
            }
            verdict(table, &config)
        })
    }
}

async fn after(earliest: Instant, signal: impl Future<Output = ()>) {
    sleep_until(earliest).await;
    signal.await;
}
