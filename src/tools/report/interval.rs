//! The time from one renewal to the next, and who is to blame if it is too long.

use std::collections::VecDeque;

use super::clock::Moment;
use super::format::seconds;
use super::incident::{DraftIncident, IncidentKind, own_conflicts};
use crate::base::terminal::count;
use crate::telemetry::record::{Event, LeaseRequest, Record};

/// A proxy starts before its client does, so the wait for the first renewal is judged leniently.
const FIRST_RENEWAL_LIMIT: f64 = 40.0;

/// How often the client renews: every 10 s for a kubelet and 2 s for a leader, unless it was told otherwise.
#[derive(Default)]
pub struct RenewalPeriod {
    recent: VecDeque<f64>,
}

impl RenewalPeriod {
    const WINDOW: usize = 15;

    /// Looks ahead, so that the journal's first gaps are judged like the rest.
    pub fn learn(first_records: impl Iterator<Item = Record>) -> Self {
        let renewed = |record: &Record| matches!(&record.event, Event::Lease(request) if request.is_renewal());
        let times: Vec<_> =
            first_records.filter(renewed).take(Self::WINDOW).map(|r| r.uptime_ms as f64 / 1e3).collect();
        let recent: VecDeque<_> = times.windows(2).map(|pair| pair[1] - pair[0]).filter(|gap| *gap > 0.0).collect();
        Self { recent: if recent.len() < 4 { VecDeque::from([10.0; 4]) } else { recent } }
    }

    pub fn record(&mut self, gap: f64) {
        self.recent.truncate(Self::WINDOW - 1);
        self.recent.push_front(gap);
    }

    /// The longest that the client may take to renew without being late.
    pub fn limit(&self) -> f64 {
        let period = self.usual();
        (period * 1.5).max(period + 5.0)
    }

    pub fn usual(&self) -> f64 {
        let mut sorted = [0.0; Self::WINDOW];
        let sorted = &mut sorted[..self.recent.len()];
        for (slot, gap) in sorted.iter_mut().zip(&self.recent) {
            *slot = *gap;
        }
        sorted.sort_unstable_by(f64::total_cmp);
        // The lower quartile: a run of late renewals must not become the norm.
        sorted.get(sorted.len() / 4).copied().unwrap_or_default()
    }
}

pub struct RenewalInterval {
    pub from: Moment,
    /// It began with a renewal, and not with the journal.
    pub renewed: bool,
    /// The interval is late if it lasts longer than this.
    pub limit: f64,
    /// Records that were dropped or are unreadable.
    pub lost: u64,
    /// The time that covers all the records that the proxy says it dropped.
    dropped_span: Option<(Moment, Moment)>,
    /// A request in it failed or was slow, which an episode reports.
    pub troubled: bool,
    /// The proxy was absent for long enough to have an incident of its own.
    pub interrupted: bool,
    /// The span and number of the absences that were each too short for an incident of their own.
    restarts: Option<(DraftIncident, u64)>,
    rejected: Option<(u16, u64)>,
    own_conflicts: u64,
    reads: u64,
    idle_from: Moment,
    /// The first and last moment of the client's long silences, and their sum.
    silence: Option<(Moment, Moment, f64)>,
}

impl RenewalInterval {
    pub fn first(from: Moment, renewal_period: &RenewalPeriod) -> Self {
        Self {
            renewed: false,
            limit: renewal_period.limit().max(FIRST_RENEWAL_LIMIT),
            ..Self::after_renewal(from, renewal_period)
        }
    }

    pub fn after_renewal(from: Moment, renewal_period: &RenewalPeriod) -> Self {
        Self {
            from,
            renewed: true,
            limit: renewal_period.limit(),
            lost: 0,
            dropped_span: None,
            troubled: false,
            interrupted: false,
            restarts: None,
            rejected: None,
            own_conflicts: 0,
            reads: 0,
            idle_from: from,
            silence: None,
        }
    }

    pub fn request(&mut self, request: &LeaseRequest, began: Moment, ended: Moment) {
        self.own_conflicts += u64::from(request.own_conflict);
        match request.status {
            // A read that works is no try at renewing: `compare` and standby controllers make them.
            Some(200..300) if request.method == "GET" => {
                self.reads += 1;
                return;
            }
            Some(status @ 400..500) => self.rejected = Some((status, self.rejected.map_or(0, |(_, n)| n) + 1)),
            _ => {}
        }
        self.excuse_client(began, ended);
    }

    /// Records that the client is not to be blamed for silence from `from` to `to`.
    pub fn excuse_client(&mut self, from: Moment, to: Moment) {
        let idle = from.at - self.idle_from.at;
        if idle > self.limit {
            let (first, _, sum) = self.silence.unwrap_or((self.idle_from, from, 0.0));
            self.silence = Some((first, from, sum + idle));
        }
        self.idle_from = self.idle_from.later(to);
    }

    pub fn restart(&mut self, absence: DraftIncident) {
        let to = absence.to;
        let (first, n) = self.restarts.get_or_insert((absence, 0));
        first.to = to;
        *n += 1;
    }

    /// The proxy could not write `count` records between `from` and `to`.
    pub fn dropped(&mut self, count: u64, from: Moment, to: Moment) {
        self.lost = self.lost.saturating_add(count);
        self.dropped_span = Some((self.dropped_span.map_or(from, |(first, _)| first), to));
    }

    /// The incident for dropped records, which is the only kind that an interval that was not late can have.
    pub fn missing_records(&self) -> Option<DraftIncident> {
        self.dropped_span.map(|(from, to)| self.missing(from, to))
    }

    fn missing(&self, from: Moment, to: Moment) -> DraftIncident {
        let evidence = format!("{} could not be written or read back.", count(self.lost, "record"));
        DraftIncident::new(IncidentKind::RecordsMissing, from, to, evidence)
    }

    /// The incident for an interval that was late when it ended at `to`, unless another incident covers it.
    pub fn explain(mut self, to: Moment) -> Option<DraftIncident> {
        self.excuse_client(to, to);
        let whole = |verdict, evidence| Some(DraftIncident::new(verdict, self.from, to, evidence));
        if self.lost > 0 {
            return Some(self.missing(self.from, to));
        }
        if let Some((from, to, sum)) = self.silence {
            let evidence = format!("The proxy was running, and for {} no renewal was sent to it.", seconds(sum));
            let mut draft = DraftIncident::new(IncidentKind::ClientSilent, from, to, evidence);
            if self.reads > 0 {
                draft.evidence.push(format!("The Lease was read {}.", count(self.reads, "time")));
            }
            return Some(draft);
        }
        if self.interrupted || self.troubled {
            return None;
        }
        match (self.restarts, self.rejected) {
            (Some((mut draft, n)), _) => {
                if n > 1 {
                    draft.evidence.push(format!("It started {n} times between two renewals."));
                }
                Some(draft)
            }
            (None, Some((status, n))) => {
                let evidence = format!("The API server turned down {}, the last with {status}.", count(n, "request"));
                let mut draft = whole(IncidentKind::RenewalsRejected, evidence)?;
                draft.evidence.extend(own_conflicts(self.own_conflicts));
                Some(draft)
            }
            (None, None) => whole(IncidentKind::ClientSilent, "The proxy was running, and no request failed.".into()),
        }
    }
}
