//! The one pass over the journal.

use std::collections::VecDeque;

use jiff::Timestamp;

use super::backends::BackendHistories;
use super::clock::{JournalClock, Moment};
use super::draw::chart::{ChartSeries, Column, Mark, Tone};
use super::draw::strip::Strip;
use super::episode::{self, Episode, RequestGrade};
use super::format::rounded;
use super::incident::{DraftIncident, Drainer, IncidentFailure, IncidentKind};
use super::interval::{RenewalInterval, RenewalPeriod};
use super::journal_end::{HostTime, JournalEnd, MAX_RECORD_GAP};
use super::latency::Latencies;
use super::model::{Gap, Report};
use super::reader::JournalEntry;
use super::slow;
use super::starvation::Starvation;
use super::summary::{self, Findings};
use super::unproxied::{BlindSpell, UnproxiedPeriod};
use super::window::Window;
use crate::telemetry::record::{BackendState, BudgetState, Cause, Event, LeaseRequest, Record, Route};

/// A shorter, orderly stop is an upgrade, and matters only if it made a renewal late.
const BRIEF_STOP: f64 = 5.0;
/// The watchdog may take this long to notice that the proxy hangs, and the client is not to blame for it.
const HANG_DETECTION: f64 = 5.0;
/// A server that fails this long after it left the cluster's list was expected to stop, and is no incident.
const DEPARTED_GRACE: f64 = 60.0;
/// A request is written when it ends, and stamped with when it began, so times run backwards by up to this much.
const MAX_REORDERING: f64 = 120.0;
/// A check that a drill held up may end this long after the drill.
const DRILL_AFTERMATH: f64 = 2.0;
const MAX_INCIDENTS: usize = 1000;
const LONGEST_GAPS: usize = 5;

#[derive(Default)]
pub struct Analysis {
    report: Report,
    window: Window,
    /// The first record past the window's end, and how many there have been.
    past_window: Option<(Record, u64)>,
    journal_end: JournalEnd,
    /// Where the report's window opens, once it has. Earlier records still update the backends' states.
    origin: Option<Moment>,
    clock: JournalClock,
    /// The end of the latest record.
    last: Option<Moment>,
    /// The proxy has written a record, so that a start is a restart.
    has_run: bool,
    stopped: bool,
    is_node: bool,
    late: bool,
    budget: BudgetState,
    /// The longest late interval that began with no recorded renewal, such as a reboot after time on the relay.
    longest_wait: f64,
    renewal_period: RenewalPeriod,
    interval: Option<RenewalInterval>,
    episode: Option<Episode>,
    unproxied: Option<UnproxiedPeriod>,
    blind: Option<BlindSpell>,
    /// The backend of the latest drill, and when that ends.
    drill: Option<(String, f64)>,
    starvation: Starvation,
    drafts: VecDeque<DraftIncident>,
    /// How many of the latest `drafts` were made since the last renewal, and so do not have their gap yet.
    since_last_renewal: usize,
    backends: BackendHistories,
    latencies: Latencies,
    plot: Strip<Column>,
}

impl Analysis {
    pub fn new(window: Window, renewal_period: RenewalPeriod) -> Self {
        Self { window, renewal_period, ..Self::default() }
    }

    pub fn observe(&mut self, JournalEntry { record, skipped }: &JournalEntry) {
        let took = if let Event::Lease(request) = &record.event { request.latency_ms / 1e3 } else { 0.0 };
        self.journal_end.observe(record, took);
        let Some(wrongly_skipped) = self.admit(record) else { return };
        let (began, rebooted) = self.clock.place(record, took);
        let ended = began.plus(took);
        self.advance(began, ended);

        let is_start = matches!(record.event, Event::Start { .. });
        let started = rebooted || is_start;
        self.report.restarts += u64::from(is_start && self.has_run && self.origin.is_some());
        self.has_run |= !matches!(record.event, Event::Route { .. } | Event::LeaseSeen { .. });
        let dropped = if let Event::Dropped { count } = record.event { count } else { 0 };
        // A crash may tear the last line before a start. That line must not turn the absence into missing records.
        let lost = skipped.saturating_sub(started.into()).saturating_add(wrongly_skipped);
        let interval = self.interval.get_or_insert_with(|| RenewalInterval::first(began, &self.renewal_period));
        interval.lost = interval.lost.saturating_add(lost);
        if dropped > 0 {
            let last = self.last.unwrap_or(began);
            interval.dropped(dropped, last, last.later(began));
        }
        let complete = lost == 0 && dropped == 0;
        if let Some(last) = self.last.filter(|last| started || (complete && ended.at - last.at > MAX_RECORD_GAP)) {
            self.on_absence(last, last.later(began), started, rebooted);
        }
        if self.origin.is_some() {
            self.report.dropped_records = self.report.dropped_records.saturating_add(dropped);
        }
        self.last = Some(self.last.map_or(ended, |last| last.later(ended)));
        self.stopped = record.event == Event::Stop || (self.stopped && !started);

        match &record.event {
            Event::Lease(request) if !request.stranger => self.request(request, began, ended),
            Event::Backend { backend, state, cause, reason } => self.backend(backend, *state, *cause, reason, began),
            Event::Active { backend } => self.backends.activate(backend, began.at),
            Event::Budget { state } => {
                self.budget = *state;
                if let Some(episode) = &mut self.episode {
                    episode.budget(*state);
                }
            }
            Event::Route { route, reason } => self.route(*route, reason, began),
            Event::LeaseSeen { age_ms } => self.lease_seen(began, *age_ms as f64 / 1e3),
            Event::Starved { waited_ms, of_ms } => {
                self.starvation.record(began.at, *of_ms as f64 / 1e3, *waited_ms as f64 / 1e3);
            }
            Event::Drill { backend, seconds, .. } => {
                self.drill = Some((backend.clone(), began.at + seconds));
                self.report.drills += u64::from(self.origin.is_some());
            }
            Event::DrillEnd { .. } => self.drill = self.drill.take().map(|(backend, _)| (backend, began.at)),
            Event::Start { client, .. } => {
                self.drill = None;
                self.budget = BudgetState::Available;
                self.is_node = client.starts_with("system:node:");
                self.report.client = Some(client.clone());
            }
            _ => {}
        }
    }

    /// Returns `None` for a record past the window's end. Otherwise returns how many records before it were wrongly
    /// skipped as such, because the wall clock was ahead.
    fn admit(&mut self, record: &Record) -> Option<u64> {
        let before = |time: Timestamp| time.duration_since(record.time).as_secs_f64() > MAX_REORDERING;
        let past_the_end = self.window.until.is_some_and(|until| record.time > until);
        // A later boot that begins in 1970 is past the end too.
        if past_the_end || (self.past_window.is_some() && self.last.is_some_and(|last| before(last.time))) {
            self.past_window.get_or_insert_with(|| (record.clone(), 0)).1 += 1;
            return None;
        }
        Some(self.past_window.take_if(|(first, _)| before(first.time)).map_or(0, |(_, count)| count))
    }

    /// Moves time on: opens the window, and ends an episode that has gone quiet.
    fn advance(&mut self, began: Moment, ended: Moment) {
        if self.origin.is_none() && self.window.since.is_none_or(|since| ended.time >= since) {
            let lead = self.window.since.zip(self.last).map_or(0.0, |(since, last)| {
                began.time.duration_since(since).as_secs_f64().min(began.at - last.at).max(0.0)
            });
            self.origin = Some(began.plus(-lead));
            self.backends.open_window(began.at - lead);
        }
        let over = self.episode.take_if(|episode| episode.is_over(began.at));
        if let Some(draft) = over.and_then(|episode| episode.conclude(&self.starvation)) {
            self.push_draft(draft);
        }
    }

    /// Accounts for a time in which the proxy wrote nothing.
    fn on_absence(&mut self, from: Moment, to: Moment, started: bool, rebooted: bool) {
        if started {
            self.backends.forget_states(from.at);
        }
        // The watchdog's records cover this time, unless it fell silent too.
        if self.unproxied.is_some() && !rebooted && to.at - from.at <= MAX_RECORD_GAP {
            return;
        }
        self.end_unproxied(from, false);
        self.report.reboots += u64::from(rebooted && self.origin.is_some());
        let evidence = match (rebooted, self.stopped, started) {
            (true, true, _) => "The proxy was told to stop first. Only the host's wall clock tells for how long.",
            (true, ..) => "The proxy was not told to stop. Only the host's wall clock tells for how long.",
            (_, true, _) => "It was told to stop.",
            (_, _, true) => "It crashed or was killed, within 20 s of its last record.",
            _ => "It wrote nothing, though it does every 20 s: it was killed or frozen, or its disk is full.",
        };
        let verdict = if rebooted { IncidentKind::HostRebooted } else { IncidentKind::ProxyNotRunning };
        let draft = DraftIncident::new(verdict, from, to, evidence.into());
        self.excuse_client(draft, rebooted || to.at - from.at > if self.stopped { BRIEF_STOP } else { MAX_RECORD_GAP });
    }

    fn route(&mut self, route: Route, reason: &str, at: Moment) {
        if self.unproxied.as_ref().is_some_and(|unproxied| unproxied.route == route) {
            return;
        }
        let noticed = if self.unproxied.is_some() { at } else { at.plus(-HANG_DETECTION) };
        self.end_unproxied(at, false);
        self.unproxied = UnproxiedPeriod::begin(route, reason, at);
        if self.unproxied.as_ref().is_some_and(UnproxiedPeriod::has_service) {
            self.blind.get_or_insert(BlindSpell { from: at, gap_until: noticed, to: None }).to = None;
            self.excuse_unproxied(noticed, at);
        }
    }

    /// The proxy cannot tell what the client sent from `from` to `to`, and that time has an incident of its own.
    fn excuse_unproxied(&mut self, from: Moment, to: Moment) {
        if let Some(interval) = &mut self.interval {
            interval.excuse_client(from, to);
            interval.interrupted = true;
        }
    }

    fn lease_seen(&mut self, at: Moment, age: f64) {
        let Some((blind, interval)) = self.blind.zip(self.interval.as_ref()) else { return };
        let renewed = at.plus(-age);
        let unproxied_until = blind.to.unwrap_or(at);
        // Two readings of one renewal differ a little.
        if renewed.at > interval.from.at + 1.0 {
            self.settle_blind(renewed);
            self.excuse_unproxied(blind.from, renewed);
            self.end_interval(renewed, false);
            self.interval = Some(RenewalInterval::after_renewal(renewed, &self.renewal_period));
            self.report.observed_renewals += u64::from(self.origin.is_some());
        }
        self.excuse_unproxied(blind.from, unproxied_until);
        self.blind = blind.to.is_none().then_some(BlindSpell { from: at, gap_until: at, to: None });
    }

    /// The client renewed, or tried to, at `next`. A renewal before that would have been a whole period before.
    fn settle_blind(&mut self, next: Moment) {
        let Some((blind, interval)) = self.blind.zip(self.interval.as_ref()) else { return };
        let could_hide_one = next.at - blind.from.at >= self.renewal_period.usual() * 0.97;
        if could_hide_one && next.at - interval.from.at > self.renewal_period.limit() {
            self.give_up_blind(next);
        }
        self.blind = None;
    }

    /// Counts the blind spell as unobserved, up to `latest` at most. The gap that ran into it is known only in part.
    fn give_up_blind(&mut self, latest: Moment) {
        let Some(blind) = self.blind.take() else { return };
        let to = blind.to.filter(|to| to.at < latest.at).unwrap_or(latest);
        self.end_interval(blind.gap_until, true);
        for gap in &mut self.report.longest_gaps {
            gap.ongoing = false;
        }
        self.interval = Some(RenewalInterval::first(to, &self.renewal_period));
        let unobserved = self.origin.map_or(0.0, |origin| (to.at - blind.from.at.max(origin.at)).max(0.0));
        self.report.unobserved_seconds += unobserved;
        let is_unproxied =
            |draft: &&mut DraftIncident| matches!(draft.verdict, IncidentKind::Relayed | IncidentKind::Direct);
        match (&mut self.unproxied, self.drafts.iter_mut().rev().find(is_unproxied)) {
            (Some(open), _) if open.has_service() => open.unobserved += unobserved,
            (_, Some(last)) => last.unobserved += unobserved,
            _ => {}
        }
    }

    fn end_unproxied(&mut self, to: Moment, ongoing: bool) {
        let Some(unproxied) = self.unproxied.take() else { return };
        let route = unproxied.route;
        let has_service = unproxied.has_service();
        let draft = DraftIncident { ongoing, ..unproxied.end(to) };
        let seconds = self.origin.map_or(0.0, |origin| (draft.to.at - draft.from.at.max(origin.at)).max(0.0));
        match route {
            Route::Relayed => self.report.relayed_seconds = rounded(self.report.relayed_seconds + seconds),
            Route::Direct => self.report.direct_seconds = rounded(self.report.direct_seconds + seconds),
            Route::Protected | Route::Unserved => {}
        }
        if has_service {
            self.excuse_unproxied(draft.from, to);
            self.blind = self.blind.map(|blind| BlindSpell { to: Some(to), ..blind });
            self.push_draft(draft);
        } else {
            let is_long = draft.to.at - draft.from.at > BRIEF_STOP;
            self.excuse_client(draft, is_long);
        }
    }

    /// Nothing served the client during `absence`. Unless it `is_long`, it is reported only if it made a renewal late.
    fn excuse_client(&mut self, absence: DraftIncident, is_long: bool) {
        self.give_up_blind(absence.from);
        let Some(interval) = &mut self.interval else { return };
        interval.excuse_client(absence.from, absence.to);
        if is_long {
            interval.interrupted = true;
            self.push_draft(absence);
        } else {
            interval.restart(absence);
        }
    }

    fn request(&mut self, request: &LeaseRequest, began: Moment, ended: Moment) {
        if request.is_renewal() && self.unproxied.as_ref().is_some_and(|unproxied| unproxied.is_ended_by_renewal(began))
        {
            self.end_unproxied(began, false);
        }
        if request.method == "PUT" && !request.dry_run && self.blind.is_some_and(|blind| blind.to.is_some()) {
            self.settle_blind(began);
        }
        let is_in_drill = self.drill.as_ref().is_some_and(|(_, until)| began.at <= *until);
        let grade = match RequestGrade::of(request) {
            RequestGrade::Hedged | RequestGrade::Slow if is_in_drill => RequestGrade::Fine,
            grade => grade,
        };
        if grade != RequestGrade::Fine || self.episode.is_some() {
            let untried = |address| request.attempts.iter().all(|attempt| attempt.backend != address);
            let exhausted = grade == RequestGrade::Failed
                && (request.attempts.len() > 1 || !self.backends.candidates().any(untried));
            let episode = self.episode.get_or_insert_with(|| Episode::new(began));
            episode.budget(self.budget);
            episode.request(request, grade, ended, exhausted);
        }
        if let Some(origin) = self.origin {
            self.count(request, grade, began, origin.at);
        }
        let Some(interval) = self.interval.as_mut().filter(|_| !request.dry_run) else { return };
        self.is_node |= request.namespace == "kube-node-lease";
        interval.troubled |= grade.is_trouble();
        interval.request(request, began, ended);
        if request.is_renewal() {
            self.end_interval(ended, false);
            self.interval = Some(RenewalInterval::after_renewal(ended, &self.renewal_period));
        }
    }

    fn count(&mut self, request: &LeaseRequest, grade: RequestGrade, began: Moment, origin: f64) {
        let Report { requests, hedges, renewals, slow_requests, .. } = &mut self.report;
        if request.dry_run {
            requests.dry_runs += 1;
            return;
        }
        let failed = matches!(grade, RequestGrade::Failed | RequestGrade::Denied);
        requests.total += 1;
        requests.failed += u64::from(failed);
        requests.own_conflicts += u64::from(request.own_conflict);
        if request.latency_ms >= episode::SLOW * 1e3 {
            slow::record(slow_requests, request, began.time);
        }
        *renewals += u64::from(request.is_renewal());
        if request.attempts.len() > 1 {
            let winner = episode::winner(request).filter(|_| !failed);
            hedges.total += 1;
            hedges.won_by_first += u64::from(winner == Some(0));
            hedges.won_by_hedge += u64::from(winner > Some(0));
        }
        for (index, attempt) in request.attempts.iter().enumerate() {
            self.backends.count(attempt, index > 0 && !failed, began.at);
        }
        let took = request.latency_ms / 1e3;
        self.latencies.record(took);
        let column = if failed { Column::failure(took) } else { Column::sample(took, request.attempts.len() > 1) };
        self.plot.add(began.at - origin, column);
    }

    fn backend(&mut self, address: &str, state: BackendState, cause: Option<Cause>, reason: &str, now: Moment) {
        let is_staged =
            self.drill.as_ref().is_some_and(|(staged, until)| staged == address && now.at <= until + DRILL_AFTERMATH);
        let (state, cause) =
            if is_staged && cause.is_some() { (BackendState::Unverified, None) } else { (state, cause) };
        let backend = self.backends.advance(address, now.at);
        match state {
            BackendState::Draining => backend.drained = backend.drained.or(Drainer::of(reason).map(|by| (by, now.at))),
            BackendState::Healthy | BackendState::Recovering => backend.drained = None,
            _ => {}
        }
        let before = backend.current.state.replace(state);
        // Until the cluster's list is read, a real server that the kubeconfig names is a fallback too.
        backend.entry = state == BackendState::Fallback || (backend.entry && state != BackendState::Healthy);
        let failing = state == BackendState::Failed || cause.is_some();
        let working = matches!(
            state,
            BackendState::Healthy | BackendState::Recovering | BackendState::Draining | BackendState::Fallback
        );

        if state == BackendState::Departed && before != Some(state) {
            backend.departed = now.at;
        }

        if failing && !backend.down {
            backend.down = true;
            if before == Some(BackendState::Departed)
                && now.at - backend.departed > DEPARTED_GRACE
                && !backend.current.active
            {
                return;
            }
            let failure = IncidentFailure {
                backend: address.into(),
                cause,
                reason: reason.chars().take(300).collect(),
                start: now.time,
                duration_seconds: None,
                at: now.at,
                entry: backend.entry,
                drained_by: backend.drained.map(|(by, _)| by),
                drained_for: backend.drained.map_or(0.0, |(_, since)| now.at - since),
                was_active: backend.current.active,
            };
            let episode = self.episode.get_or_insert_with(|| Episode::new(now));
            episode.backend_failed(failure, now);
            episode.all_down |= self.backends.candidates().next().is_none();
        } else if working && !failing && backend.down {
            let first_back = self.backends.candidates().next().is_none();
            self.backends.advance(address, now.at).down = false;
            if let Some(episode) = self.episode.as_mut().filter(|_| first_back) {
                episode.to = episode.to.later(now);
            }
            let open = self.episode.iter_mut().flat_map(|episode| episode.failures.iter_mut().rev());
            let closed = self.drafts.iter_mut().rev().flat_map(|draft| draft.failures.iter_mut().rev());
            if let Some(failure) = open.chain(closed).find(|failure| failure.backend == address) {
                failure.duration_seconds.get_or_insert(rounded(now.at - failure.at));
            }
        }
    }

    fn end_interval(&mut self, to: Moment, ongoing: bool) {
        let Some(interval) = self.interval.take() else { return };
        let RenewalInterval { from, renewed, troubled, lost, .. } = interval;
        let gap = (to.at - from.at).max(0.0);
        // Only a kubelet must renew: a controller that never has is a standby.
        let late = gap > interval.limit && (renewed || self.is_node);
        if let Some(mut draft) = if late { interval.explain(to) } else { interval.missing_records() } {
            draft.ongoing = ongoing && draft.to.at >= to.at;
            let lasted = draft.to.at - draft.from.at;
            if draft.verdict == IncidentKind::RecordsMissing {
                self.report.unobserved_seconds +=
                    self.origin.map_or(0.0, |origin| lasted.min(draft.to.at - origin.at).max(0.0));
            }
            self.starvation.explain(&mut draft, lasted - self.renewal_period.usual());
            self.push_draft(draft);
        }
        let known = !(late && lost > 0);
        self.late |= late && known && self.origin.is_some();
        if late && known && !renewed && self.origin.is_some() {
            self.longest_wait = self.longest_wait.max(gap);
        }
        let since_last_renewal = std::mem::take(&mut self.since_last_renewal);
        if !renewed || !known || (ongoing && !late) {
            return;
        }

        // Backends are not blamed for a gap in which nothing was asked of them.
        let attribute_gap = |longest: &mut Option<f64>, of_backends: bool, until: Moment| {
            if until.at >= from.at && (!of_backends || troubled || !late) {
                *longest = Some(longest.unwrap_or(0.0).max(gap));
            }
        };
        for draft in self.drafts.iter_mut().rev().take(since_last_renewal) {
            let of_backends = matches!(draft.verdict, IncidentKind::BackendFailed | IncidentKind::BackendDrained);
            attribute_gap(&mut draft.longest_gap, of_backends, draft.to);
        }
        if let Some(unproxied) = &mut self.unproxied {
            attribute_gap(&mut unproxied.longest_gap, false, to);
        }
        if let Some(episode) = &mut self.episode {
            attribute_gap(&mut episode.longest_gap, true, episode.to);
        }
        self.renewal_period.record(gap);
        let gaps = &mut self.report.longest_gaps;
        if self.origin.is_some() && gaps.get(LONGEST_GAPS - 1).is_none_or(|shortest| gap > shortest.seconds) {
            let place = gaps.partition_point(|other| other.seconds >= gap);
            gaps.insert(place, Gap { start: from.time, seconds: rounded(gap), ongoing });
            gaps.truncate(LONGEST_GAPS);
        }
    }

    fn push_draft(&mut self, draft: DraftIncident) {
        if self.origin.is_none_or(|origin| draft.to.at < origin.at) {
            return;
        }
        if self.drafts.len() == MAX_INCIDENTS {
            self.drafts.pop_front();
            self.report.omitted_incidents += 1;
        }
        self.drafts.push_back(draft);
        self.since_last_renewal += 1;
    }

    /// Judges up to the last record, or up to the window's end if the journal goes on past that. Never up to `now`.
    pub fn finish(mut self, now: &HostTime) -> Report {
        self.report.journal_end = self.journal_end.time();
        self.report.ends_seconds_ago = self.journal_end.age(now).map(rounded);
        if self.past_window.is_none() {
            self.report.notes.extend(self.journal_end.note(now));
        }
        let last = self.last.unwrap_or_default();
        let absent_until = self.close_window();
        let end = absent_until.unwrap_or(last);
        self.end_unproxied(end, true);
        // The watchdog's next read may be just about due.
        let next_read = self.blind.filter(|blind| end.at - blind.from.at <= self.renewal_period.limit());
        if next_read.is_none() {
            self.give_up_blind(end);
        }
        self.end_interval(next_read.map_or(end, |blind| blind.gap_until), true);
        if let Some(episode) = self.episode.take() {
            let ongoing = episode.last_request_troubled && absent_until.is_none();
            if let Some(draft) = episode.conclude(&self.starvation) {
                self.push_draft(DraftIncident { ongoing, ..draft });
            }
        }
        self.into_report(last, end)
    }

    /// Accounts for a silence that runs across the window's end, and returns that end if there is one.
    fn close_window(&mut self) -> Option<Moment> {
        let last = self.last?;
        let until = self.window.until?;
        let (next, _) = self.past_window.take()?;
        let by_wall = until.duration_since(last.time).as_secs_f64();
        let silence = self.clock.place_at(&next).map_or(by_wall, |next| by_wall.min(next - last.at));
        if silence <= if self.stopped && self.unproxied.is_none() { BRIEF_STOP } else { MAX_RECORD_GAP } {
            return None;
        }
        let end = last.plus(silence);
        self.advance(end, end);
        if let Event::Dropped { count } = next.event {
            self.interval.as_mut()?.dropped(count, last, end);
        } else {
            self.on_absence(last, end, false, false);
            if let Some(draft) = self.drafts.back_mut() {
                draft.ongoing = true;
            }
        }
        Some(end)
    }

    fn into_report(self, last: Moment, end: Moment) -> Report {
        let mut report = self.report;
        let client = if self.is_node { "kubelet" } else { "client" };
        let origin = self.origin.unwrap_or(end);
        let mut drafts = Vec::from(self.drafts);
        drafts.sort_by(|a, b| a.from.at.total_cmp(&b.from.at));

        report.version = 1;
        report.from = self.origin.map(|origin| origin.time);
        report.to = self.origin.map(|_| end.time);
        report.latency = self.latencies.percentiles();
        report.clock_steps = self.clock.steps;
        (report.backends, report.chart.lanes) = self.backends.finish(last.at);
        report.chart.end = end.time;
        report.chart.seconds = end.at - origin.at;
        report.chart.series = vec![ChartSeries { name: "lease request", tone: Tone::Proxied, strip: self.plot }];
        for (draft, number) in drafts.into_iter().zip(1..) {
            let from = draft.from.at - origin.at;
            let to = draft.to.at - origin.at;
            let incident = draft.into_incident(client, end);
            report.chart.marks.push(Mark { from, to, number, title: incident.summary.clone() });
            report.incidents.push(incident);
        }

        report.unobserved_seconds = rounded(report.unobserved_seconds);
        let findings = Findings { is_node: self.is_node, late: self.late, longest_wait: self.longest_wait };
        (report.verdict, report.summary) = summary::of(&report, findings);
        report
    }
}
