//! Every decision about one lease request: where each copy goes, when, and which reads follow them up.
//!
//! etcd drops what was proposed to a dead leader, and the API server says so only 7 s later. A read waits out the
//! election instead. So when a later read on the same server returns first, the write is worth sending again. When
//! storage is merely slow, or has no quorum, none does, and nothing more is sent.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::hedge::{Hedge, Outlook, Step, Trigger};
use super::reply::Reply;

/// How much later than its write a read is sent. With less, the jitter of a healthy etcd would let the read overtake.
const READ_DELAY: Duration = Duration::from_millis(200);
/// Between one copy that is sent again and the next, so that the survivors of an election do not each get one. It
/// doubles each time, which holds a request to six more copies in its 10 s.
const RESEND_GAP: Duration = Duration::from_millis(250);
/// Between one new connection to the same address and the next. It doubles each time, since handshakes cost most.
const FRESH_GAP: Duration = Duration::from_millis(100);
/// A request is about to fail once this part of its time has passed. For a kubelet's that is 6 s, by when a floating
/// address has moved, and a slow etcd still has time to answer.
const ABOUT_TO_FAIL: f64 = 0.6;

/// Where one copy of a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttemptTarget {
    pub address: SocketAddr,
    /// The number of a new connection of its own, which may lead to another server behind that address.
    pub fresh: Option<u8>,
}

/// Why something more than the client's own attempt would be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Another server may do better. It is `overdue` if the request has waited for long with no second copy.
    Hedge { overdue: bool },
    /// Another attempt is known to be the better one.
    Evidence,
    /// The request is about to fail, perhaps because its server has `throttled` it.
    LastResort { throttled: bool },
}

/// What the health core knows, and what its budget allows.
pub trait HealthView {
    fn outlook(&self, address: SocketAddr) -> Outlook;
    fn is_active(&self, address: SocketAddr) -> bool;
    /// A backend that has begun to work since the last call.
    fn newly_working(&mut self) -> Option<SocketAddr>;
    /// Chooses the one of `targets` that may get a request, and pays for that.
    fn admit(&mut self, purpose: Purpose, targets: &[AttemptTarget]) -> Option<usize>;
}

pub struct LeaseTiming {
    /// Before the first hedge.
    pub delay: Duration,
    /// Between one hedge and the next.
    pub spacing: Duration,
    /// A request that takes longer is overdue, however slow recent ones were.
    pub patience: Duration,
    pub deadline: Instant,
}

#[derive(Debug, PartialEq)]
pub enum LeaseStep {
    /// Send the attempt with this index.
    Send(usize),
    /// Read the Lease where that attempt went.
    Read(usize),
    /// The first attempt's backend should be checked.
    Overdue,
    /// Until this instant, until something ends, or until the ranking changes.
    Wait(Instant),
    Deliver(usize),
    TimedOut,
}

/// How a read ended.
#[derive(Clone, Copy)]
pub enum FollowUp {
    /// Storage answered. The Lease `is_unchanged` if it still has the version that the write replaces.
    Returned {
        is_unchanged: bool,
        took: Duration,
    },
    /// No answer or a 5xx, which can come of the very change of leader that we are waiting for.
    Failed,
    Refused,
}

pub struct LeaseHedge {
    hedge: Hedge,
    sent: Vec<SentCopy>,
    /// Best first.
    remaining: Vec<AttemptTarget>,
    /// One more new connection, which only the last resort may use.
    reserved: Option<AttemptTarget>,
    follows_up: bool,
    began: Instant,
    timing: LeaseTiming,
    is_overdue: bool,
    used_last_resort: bool,
    next_fresh: Instant,
    /// Storage has dropped an attempt, so all with a lower index than this are in doubt.
    trusted_from: usize,
    next_resend: Instant,
    resends: u32,
}

struct SentCopy {
    target: AttemptTarget,
    is_resend: bool,
    /// Reads tell whether it was lost. One copy on each backend has them.
    is_followed: bool,
    /// `None` while a read is in flight, and once no further one is needed.
    read_at: Option<Instant>,
    failed_reads: u32,
    is_lost: bool,
}

impl LeaseHedge {
    /// `backends` must not be empty. Up to `fresh` hedges go to the first on new connections. Only a write
    /// `follows_up`.
    pub fn new(backends: &[SocketAddr], fresh: u8, follows_up: bool, timing: LeaseTiming, now: Instant) -> Self {
        let on_new = |number| AttemptTarget { address: backends[0], fresh: Some(number) };
        let mut remaining: Vec<_> = backends.iter().map(|&address| AttemptTarget { address, fresh: None }).collect();
        remaining.splice(1..1, (0..fresh).map(on_new));
        let reserved = (fresh > 0).then(|| on_new(fresh));
        let candidates = remaining.len() + usize::from(reserved.is_some());
        Self {
            hedge: Hedge::new(candidates, timing.delay, timing.deadline).spaced(timing.spacing),
            sent: Vec::new(),
            remaining,
            reserved,
            follows_up,
            began: now,
            is_overdue: false,
            used_last_resort: false,
            next_fresh: now,
            trusted_from: 0,
            next_resend: now + timing.delay,
            resends: 0,
            timing,
        }
    }

    pub fn step(&mut self, now: Instant, health: &mut impl HealthView) -> LeaseStep {
        let overdue_at = self.began + self.timing.patience;
        if !self.is_overdue && now >= overdue_at {
            self.is_overdue = true;
            return LeaseStep::Overdue;
        }
        self.review(now, health);
        let until = match self.next_attempt(now, health) {
            Step::Start(index) => return LeaseStep::Send(index),
            Step::Deliver(index) => return LeaseStep::Deliver(index),
            Step::TimedOut => return LeaseStep::TimedOut,
            Step::Wait(until) => until,
        };
        for (index, copy) in self.sent.iter_mut().enumerate() {
            let is_needed = index == 0 || copy.is_resend || copy.failed_reads > 0;
            let purpose = if is_needed { Purpose::Evidence } else { Purpose::Hedge { overdue: false } };
            let on_its_connection = AttemptTarget { fresh: None, ..copy.target };
            if copy.read_at.take_if(|due| now >= *due).is_some() {
                if health.admit(purpose, &[on_its_connection]).is_some() {
                    return LeaseStep::Read(index);
                }
                copy.read_at = is_needed.then_some(now + READ_DELAY);
            }
        }
        let reads = self.sent.iter().filter_map(|copy| copy.read_at);
        LeaseStep::Wait(reads.chain((!self.is_overdue).then_some(overdue_at)).fold(until, Instant::min))
    }

    pub fn ended(&mut self, index: usize, reply: Reply, now: Instant) {
        self.hedge.ended(index, reply, now);
        self.sent[index].is_followed = false;
        for copy in self.sent.iter_mut().filter(|copy| !copy.is_followed || self.hedge.is_decided()) {
            copy.read_at = None;
        }
    }

    /// Returns whether the read shows that storage has dropped that attempt.
    pub fn read_ended(&mut self, index: usize, outcome: FollowUp, now: Instant) -> bool {
        let is_open = !self.hedge.is_decided();
        let started = self.sent.len();
        let copy = &mut self.sent[index];
        match outcome {
            _ if !copy.is_followed => {}
            FollowUp::Refused => {}
            FollowUp::Failed => {
                copy.read_at = is_open.then(|| now + READ_DELAY / 4 * 4u32.pow(copy.failed_reads.min(3)));
                copy.failed_reads += 1;
            }
            // Storage is well and has the write, so only its answer is slow.
            FollowUp::Returned { is_unchanged: false, took } if took < READ_DELAY => {}
            FollowUp::Returned { is_unchanged, .. } => {
                copy.is_lost |= is_unchanged;
                self.trusted_from = started;
                if is_open && now < self.next_resend {
                    copy.read_at = Some(self.next_resend);
                } else if is_open {
                    self.next_resend = now + RESEND_GAP * 2u32.pow(self.resends.min(16));
                    self.resends += 1;
                    self.remaining.insert(0, copy.target);
                    self.hedge.add_candidate();
                    self.hedge.hurry();
                }
            }
        }
        copy.is_lost
    }

    pub fn target(&self, index: usize) -> AttemptTarget {
        self.sent[index].target
    }

    pub fn latency(&self, index: usize) -> Duration {
        self.hedge.latency(index)
    }

    /// The backends that `winner` showed to be worse. One whose read came back is well: storage lost its copy.
    pub fn losers(&self, winner: usize) -> Vec<SocketAddr> {
        let losers = self.hedge.overtaken(winner).map(|index| &self.sent[index]);
        losers.filter(|copy| !copy.is_lost).map(|copy| copy.target.address).collect()
    }

    /// Whether the request was refused wherever it went, and not by one of several servers alone.
    pub fn was_refused_by_all(&self) -> bool {
        let replies = (0..self.sent.len()).filter_map(|index| self.hedge.reply(index));
        let refusals = replies.filter(|reply| matches!(reply, Reply::Refusal | Reply::Throttled)).count();
        !self.hedge.is_decided() && (refusals > 1 || (refusals == 1 && self.remaining.is_empty()))
    }

    /// Takes in what the health core has learnt since the request began.
    fn review(&mut self, now: Instant, health: &mut impl HealthView) {
        for (index, SentCopy { target, .. }) in self.sent.iter().enumerate() {
            let by_storage = if index < self.trusted_from { Outlook::Doubtful } else { Outlook::Hopeful };
            // What is known of an address says nothing of the server behind a new connection to it.
            let by_health = if target.fresh.is_some() { Outlook::Hopeful } else { health.outlook(target.address) };
            self.hedge.expect(index, by_health.max(by_storage));
        }
        // While a failed backend is still the active one, no other is known to be better.
        if let [only] = &self.sent[..]
            && let Some(outlook) = self.hedge.best_outlook()
            && (outlook == Outlook::Outrun || (outlook == Outlook::Hopeless && !health.is_active(only.target.address)))
        {
            self.hedge.hurry();
        }
        // The copies in flight may all be waiting for dead servers.
        if (self.sent.len() > 1 || now >= self.began + self.timing.delay)
            && let Some(address) = health.newly_working()
            && !(0..self.sent.len()).any(|at| self.sent[at].target.address == address && self.hedge.reply(at).is_none())
        {
            let target = AttemptTarget { address, fresh: None };
            match self.remaining.iter().position(|other| *other == target) {
                Some(place) => _ = self.remaining.remove(place),
                None => self.hedge.add_candidate(),
            }
            self.remaining.insert(0, target);
            if self.hedge.best_outlook() != Some(Outlook::Hopeful) {
                self.hedge.hurry();
            }
        }
    }

    fn next_attempt(&mut self, now: Instant, health: &mut impl HealthView) -> Step {
        let throttled = !self.sent.is_empty() && self.hedge.reply(0) == Some(Reply::Throttled);
        let about_to_fail = now >= self.began + (self.timing.deadline - self.began).mul_f64(ABOUT_TO_FAIL);
        let mut chosen = None;
        let step = self.hedge.step(now, |trigger, index| {
            let is_too_soon =
                |next: &AttemptTarget| trigger == Trigger::Slow && next.fresh.is_some() && now < self.next_fresh;
            let skipped = self.remaining.iter().take_while(|next| is_too_soon(next)).count();
            let offered = &self.remaining[skipped..];
            let overdue = self.is_overdue && index == 1;
            let place = match trigger {
                Trigger::Needed => (!offered.is_empty()).then_some(0),
                Trigger::Slow | Trigger::Refused => health.admit(Purpose::Hedge { overdue }, offered),
                Trigger::Evidence => health.admit(Purpose::Evidence, offered),
                Trigger::LastChance => None,
            };
            chosen = place.map(|place| self.remaining.remove(skipped + place));
            if chosen.is_none() && !self.used_last_resort && (about_to_fail || trigger == Trigger::LastChance) {
                let offered: Vec<_> = self.remaining.iter().copied().chain(self.reserved).collect();
                chosen = health.admit(Purpose::LastResort { throttled }, &offered).map(|place| offered[place]);
                self.used_last_resort = chosen.is_some();
                self.remaining.retain(|target| Some(*target) != chosen);
            }
            chosen.is_some()
        });
        if let Some(target) = chosen {
            self.record_sent(target, now);
        }
        step
    }

    fn record_sent(&mut self, target: AttemptTarget, now: Instant) {
        let is_resend = self.sent.iter().any(|copy| copy.target == target);
        if let Some(number) = target.fresh {
            self.next_fresh = now + FRESH_GAP * (1 << number);
        }
        let mut is_followed = self.follows_up;
        for earlier in self.sent.iter_mut().filter(|copy| copy.is_followed && copy.target.address == target.address) {
            // Storage may drop a copy that is sent again too, so that one takes over the reads.
            if is_resend {
                earlier.is_followed = false;
                earlier.read_at = None;
            } else {
                is_followed = false;
            }
        }
        // No sooner than a hedge, and a little after the other reads, so that the next copy goes to another backend.
        let read_at = (now.max(self.began + self.timing.delay) + READ_DELAY).max(self.next_resend + READ_DELAY / 4);
        let read_at = is_followed.then_some(read_at);
        self.sent.push(SentCopy { target, is_resend, is_followed, read_at, failed_reads: 0, is_lost: false });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn at(host: u8) -> SocketAddr {
        SocketAddr::from(([192, 0, 2, host], 6443))
    }

    /// A write to two backends, none of which answers unless the test says so.
    struct Write {
        hedge: LeaseHedge,
        health: FixedHealth,
        now: Instant,
    }

    struct FixedHealth {
        pays_for: fn(Purpose) -> bool,
        outlook: Outlook,
        returned: Option<SocketAddr>,
    }

    impl HealthView for FixedHealth {
        fn outlook(&self, _: SocketAddr) -> Outlook {
            self.outlook
        }

        fn is_active(&self, address: SocketAddr) -> bool {
            address == at(1)
        }

        fn newly_working(&mut self) -> Option<SocketAddr> {
            self.returned.take()
        }

        fn admit(&mut self, purpose: Purpose, targets: &[AttemptTarget]) -> Option<usize> {
            ((self.pays_for)(purpose) && !targets.is_empty()).then_some(0)
        }
    }

    impl Write {
        fn new(pays_for: fn(Purpose) -> bool) -> Self {
            let now = Instant::now();
            let timing = LeaseTiming { delay: ms(50), spacing: ms(50), patience: ms(1000), deadline: now + ms(10_000) };
            let health = FixedHealth { pays_for, outlook: Outlook::Hopeful, returned: None };
            Self { hedge: LeaseHedge::new(&[at(1), at(2)], 0, true, timing, now), health, now }
        }

        /// Where each copy went before that many milliseconds from the start, and when.
        fn copies_until(&mut self, end: u64) -> Vec<(SocketAddr, u128)> {
            let began = self.hedge.began;
            let mut copies = Vec::new();
            while self.now < began + ms(end) {
                match self.hedge.step(self.now, &mut self.health) {
                    LeaseStep::Send(index) => {
                        copies.push((self.hedge.target(index).address, (self.now - began).as_millis()));
                    }
                    LeaseStep::Wait(until) => self.now = until.min(began + ms(end)),
                    LeaseStep::Read(_) | LeaseStep::Overdue => {}
                    LeaseStep::Deliver(_) | LeaseStep::TimedOut => break,
                }
            }
            copies
        }
    }

    #[test]
    fn the_clients_own_attempt_never_waits_for_the_budget_and_no_other_goes_without_it() {
        assert_eq!(Write::new(|_| true).copies_until(10_000), [(at(1), 0), (at(2), 50)]);
        assert_eq!(Write::new(|_| false).copies_until(10_000), [(at(1), 0)]);
    }

    #[test]
    fn with_only_the_reserve_left_one_copy_goes_when_the_request_is_about_to_fail() {
        let copies = Write::new(|purpose| matches!(purpose, Purpose::LastResort { .. })).copies_until(10_000);
        assert!(matches!(copies[..], [(_, 0), (second, 6000..6500)] if second == at(2)), "{copies:?}");
    }

    #[test]
    fn a_backend_that_comes_back_gets_a_copy_at_once() {
        let mut write = Write::new(|_| true);
        write.health.outlook = Outlook::Hopeless;
        write.copies_until(3000);
        write.health.returned = Some(at(3));
        assert_eq!(write.copies_until(4000), [(at(3), 3000)]);
    }

    #[test]
    fn a_write_is_sent_again_only_when_a_later_read_shows_that_it_was_lost() {
        for (is_unchanged, expected) in [(true, vec![(at(1), 1500)]), (false, vec![])] {
            let mut write = Write::new(|_| true);
            write.copies_until(1500);
            write.hedge.read_ended(0, FollowUp::Returned { is_unchanged, took: ms(5) }, write.now);
            assert_eq!(write.copies_until(2000), expected);
        }
    }
}
