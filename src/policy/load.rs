//! One budget for all that a direct client would not have sent: checks, hedges, repeats, reads of the server list,
//! reopened watches and handshakes. A client's own first attempt never draws on it.
//!
//! It is a token bucket that calm refills quickly, and trouble only slowly. So one failed server is left at once, while
//! a fleet whose servers all struggle adds no more than it does at rest.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::base::config::Config;

/// Costs count requests. These are the others.
pub const HANDSHAKE: u32 = 3;
/// A kubelet's least number of watches. One with more must not need a larger budget to leave a dead server.
pub const WATCH_MOVE: u32 = 5;

/// Trouble refills the budget this many times more slowly.
const TROUBLE_SLOWDOWN: f64 = 10.0;
/// All is calm after this many refill intervals with no alarm, or as soon as a server shows that it has time to spare.
const CALM_AFTER: u32 = 20;
/// Routine work gets one payment in this many refill intervals, even from a budget that is spent.
const ROUTINE_TURN: f64 = 20.0;
/// While all are slow, the budget is cut to an allowance. It starts at, and never exceeds, this many requests.
const ALLOWANCE: f64 = 2.0;
/// How far the reserve may overdraw that allowance.
const OVERDRAFT: f64 = 6.0;

/// Decides how much of the budget a purpose may use up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Upkeep, and whatever another caller could prompt.
    Routine,
    /// The proxy's own evidence of a fault.
    Alarm,
    /// A renewal may be at stake.
    Reserve,
    /// The rest of a renewal or of a verdict that has begun. Left unfinished, either would only be begun again.
    /// Only overloaded servers put it off, and otherwise the budget goes into debt.
    Begun,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BudgetState {
    #[default]
    Available,
    /// Only the reserve is left.
    Spent,
    /// No server answers promptly, so a move would gain nothing.
    AllSlow,
    /// The same, and the servers answer 429 or are late even with pings, which need no etcd.
    Overloaded,
}

pub struct LoadBudget {
    balance: f64,
    capacity: f64,
    now: Instant,
    last_alarm: Option<Instant>,
    /// For how many refill intervals routine work has had nothing.
    routine_waited: f64,
    /// Set when the balance falls to the reserve, and cleared when routine work can go on.
    is_spent: bool,
    all_slow: Option<AllSlow>,
    last_all_slow: Option<Instant>,
    /// Until when an overload still counts.
    overload_counts: Option<Instant>,
    /// When the last cool-down began, and how long it is for the last node of a fleet.
    cool_down: (Instant, Duration),
    /// This node's part of a cool-down, between 0 and 1.
    jitter: f64,
}

struct AllSlow {
    allowance: f64,
    since: Instant,
    /// The last sign that it still holds.
    confirmed: Instant,
    is_overloaded: bool,
    /// Writes are refused, so a prompt read shows nothing.
    needs_write: bool,
}

/// What shows that all servers are in trouble.
#[derive(Clone, Copy, Default)]
pub struct SharedTrouble {
    pub is_overload: bool,
    pub refuses_writes: bool,
}

impl BudgetState {
    pub const ALL: [Self; 4] = [Self::Available, Self::Spent, Self::AllSlow, Self::Overloaded];

    /// The same word as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Available => "available",
            Self::Spent => "spent",
            Self::AllSlow => "all_slow",
            Self::Overloaded => "overloaded",
        }
    }

    /// For an operator.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Available => "checks and hedges are sent as needed",
            Self::Spent => "checks and hedges wait until it has refilled, unless a renewal is at stake",
            Self::AllSlow => "every API server is slow or failing, so the proxy holds back its checks and hedges",
            Self::Overloaded => "the API servers are overloaded, so the proxy holds back its checks and hedges",
        }
    }
}

impl LoadBudget {
    pub fn new(now: Instant, config: &Config, jitter: f64) -> Self {
        let capacity = config.load_budget as f64;
        Self {
            balance: capacity,
            capacity,
            now,
            last_alarm: None,
            routine_waited: 0.0,
            is_spent: false,
            all_slow: None,
            last_all_slow: None,
            overload_counts: None,
            cool_down: (now, Duration::ZERO),
            jitter,
        }
    }

    /// Sets the time for the calls that follow.
    pub fn advance(&mut self, now: Instant, config: &Config) {
        if self.all_slow.is_some() {
            self.last_alarm = Some(now);
            self.last_all_slow = Some(now);
        }
        if self.state() == BudgetState::Overloaded {
            self.overload_counts = Some(now + config.probe_interval);
            // The fleet's savings would be enough to bring the overload back.
            self.balance = self.balance.min(self.floor(Urgency::Alarm));
        }
        let interval = config.load_budget_refill;
        let calm_from = self.last_alarm.map_or(self.now, |alarm| self.now.max(alarm + interval * CALM_AFTER));
        let calm = (now - calm_from).div_duration_f64(interval);
        let troubled = ((now - self.now).div_duration_f64(interval) - calm) / TROUBLE_SLOWDOWN;
        self.routine_waited += (now - self.now).div_duration_f64(interval);
        self.now = now;
        self.capacity = config.load_budget as f64;
        self.deposit(calm + troubled);
        self.add_allowance(troubled);
    }

    pub fn deposit(&mut self, requests: f64) {
        self.balance = self.capacity.min(self.balance + requests);
        self.is_spent &= self.balance <= self.floor(Urgency::Routine);
    }

    pub fn add_allowance(&mut self, requests: f64) {
        if let Some(all_slow) = &mut self.all_slow {
            all_slow.allowance = ALLOWANCE.min(all_slow.allowance + requests);
        }
    }

    pub fn allows(&self, urgency: Urgency) -> bool {
        if urgency == Urgency::Begun && self.state() != BudgetState::Overloaded {
            return true;
        }
        self.balance > self.floor(urgency)
            && self.all_slow.as_ref().is_none_or(|all_slow| match urgency {
                Urgency::Routine => false,
                Urgency::Alarm => all_slow.allowance > 0.0,
                Urgency::Reserve | Urgency::Begun => all_slow.allowance > -OVERDRAFT,
            })
    }

    /// Whether, while all are slow, something is left beyond the next check that falls due.
    pub fn has_spare_allowance(&self) -> bool {
        self.all_slow.as_ref().is_none_or(|all_slow| all_slow.allowance > ALLOWANCE / 2.0)
    }

    /// Pays `cost` if the budget allows it. One payment may overdraw it, so that a large one is not put off for ever.
    #[must_use]
    pub fn spend(&mut self, urgency: Urgency, cost: u32) -> bool {
        let is_allowed = self.allows(urgency);
        // Lasting alarms must not stop upkeep for good: it may be what finds the server that would end them.
        let has_turn = self.routine_waited >= ROUTINE_TURN && !self.is_all_slow() && !self.was_lately_slow();
        if urgency == Urgency::Routine && (is_allowed || has_turn) {
            self.routine_waited = 0.0;
            self.charge(cost);
            return true;
        }
        if !is_allowed {
            return false;
        }
        if cost > 0 {
            self.last_alarm = Some(self.now);
        }
        self.withdraw(cost, f64::MIN, f64::MIN);
        true
    }

    /// Pays for what cannot be refused, such as the handshake that a client's request waits for. That never takes the
    /// last half of the reserve.
    pub fn charge(&mut self, cost: u32) {
        self.withdraw(cost, self.floor(Urgency::Alarm) / 2.0, -OVERDRAFT / 2.0);
    }

    /// A server has answered after working for `took`. Returns whether that shows it to have time to spare.
    pub fn note_pace(&mut self, took: Duration, config: &Config) -> bool {
        let is_idle = took < config.check_patience / 10;
        if is_idle && !self.was_lately_slow() {
            self.last_alarm = None;
        }
        is_idle
    }

    pub fn is_all_slow(&self) -> bool {
        self.all_slow.is_some()
    }

    pub fn was_all_slow_after(&self, time: Instant) -> bool {
        self.last_all_slow > Some(time)
    }

    /// Whether all were slow until lately. Upkeep waits meanwhile: a fleet that caught up at once would bring the
    /// trouble back.
    pub fn is_cooling_down(&self) -> bool {
        self.now < self.cool_down.0 + self.cool_down.1.mul_f64(self.jitter)
    }

    /// Whether other nodes may still be catching up, so that one quick or slow answer says little.
    pub fn was_lately_slow(&self) -> bool {
        self.now < self.cool_down.0 + self.cool_down.1
    }

    pub fn was_lately_overloaded(&self) -> bool {
        self.overload_counts > Some(self.now)
    }

    pub fn enter_all_slow(&mut self, trouble: SharedTrouble) {
        let new = AllSlow {
            allowance: ALLOWANCE,
            since: self.now,
            confirmed: self.now,
            is_overloaded: false,
            needs_write: false,
        };
        let all_slow = self.all_slow.get_or_insert(new);
        all_slow.confirmed = self.now;
        all_slow.is_overloaded |= trouble.is_overload;
        all_slow.needs_write |= trouble.refuses_writes;
    }

    /// A server has answered from storage, after working on it for `took`. A prompt answer ends "all are slow". So does
    /// a middling one, or a read in place of a write, once nothing has confirmed the trouble for a while.
    pub fn answered(&mut self, took: Duration, is_write: bool, config: &Config) {
        let Some(all_slow) = &mut self.all_slow else { return };
        let is_prompt = took < config.check_patience / 2 && (is_write || !all_slow.needs_write);
        if took >= config.check_patience {
            all_slow.confirmed = self.now;
        } else if is_prompt || self.now >= all_slow.confirmed + config.probe_interval {
            self.cool_down = (self.now, 2 * (self.now - all_slow.since).min(config.probe_interval));
            self.all_slow = None;
        }
    }

    pub fn state(&self) -> BudgetState {
        match &self.all_slow {
            Some(all_slow) if all_slow.is_overloaded => BudgetState::Overloaded,
            Some(_) => BudgetState::AllSlow,
            None if self.is_spent => BudgetState::Spent,
            None => BudgetState::Available,
        }
    }

    pub fn balance(&self) -> f64 {
        self.balance.max(0.0)
    }

    fn withdraw(&mut self, cost: u32, least_balance: f64, least_allowance: f64) {
        let less = |amount: f64, least: f64| (amount - f64::from(cost)).max(least.min(amount));
        self.balance = less(self.balance, least_balance);
        self.is_spent |= self.balance <= self.floor(Urgency::Alarm);
        if let Some(all_slow) = &mut self.all_slow {
            all_slow.allowance = less(all_slow.allowance, least_allowance);
        }
    }

    /// What must be left for more urgent purposes.
    fn floor(&self, urgency: Urgency) -> f64 {
        self.capacity
            * match urgency {
                Urgency::Routine => 0.4,
                Urgency::Alarm => 0.15,
                Urgency::Reserve | Urgency::Begun => 0.0,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::Urgency::*;
    use super::*;

    /// How many requests it grants in that time, to a caller that asks for all it can get.
    fn granted(budget: &mut LoadBudget, urgency: Urgency, seconds: u32) -> u32 {
        let mut count = 0;
        for _ in 0..seconds * 10 {
            budget.advance(budget.now + Duration::from_millis(100), &Config::default());
            while budget.spend(urgency, 1) {
                count += 1;
            }
        }
        count
    }

    fn full() -> LoadBudget {
        LoadBudget::new(Instant::now(), &Config::default(), 1.0)
    }

    #[test]
    fn alarms_get_one_burst_and_then_a_fifth_of_a_request_a_second_until_calm_returns() {
        let mut budget = full();
        assert_eq!(granted(&mut budget, Alarm, 1), 35);
        assert_eq!(granted(&mut budget, Alarm, 100), 20);
        assert_eq!((budget.state(), budget.allows(Reserve)), (BudgetState::Spent, true));
        budget.advance(budget.now + Duration::from_secs(30), &Config::default());
        assert_eq!((budget.state(), budget.balance()), (BudgetState::Available, 40.0));
    }

    #[test]
    fn only_an_answer_that_took_next_to_no_time_brings_calm_early() {
        for (millis, refilled) in [(20, 10), (200, 1)] {
            let mut budget = full();
            assert!(budget.spend(Alarm, 40));
            budget.note_pace(Duration::from_millis(millis), &Config::default());
            budget.advance(budget.now + Duration::from_secs(5), &Config::default());
            assert_eq!(budget.balance().round() as u32, refilled);
        }
    }

    #[test]
    fn lasting_alarms_leave_routine_work_a_turn_every_ten_seconds() {
        let mut budget = full();
        let mut turns = 0;
        for _ in 0..65 {
            granted(&mut budget, Alarm, 1);
            turns += u32::from(budget.spend(Routine, 1));
        }
        assert!((5..=6).contains(&turns), "{turns}");
    }

    #[test]
    fn neither_routine_work_nor_a_charge_can_use_up_what_a_fault_needs() {
        let mut budget = full();
        granted(&mut budget, Routine, 60);
        assert!(budget.state() == BudgetState::Available && granted(&mut budget, Alarm, 1) >= 9);
        budget.charge(1000);
        assert!(budget.allows(Reserve));
    }

    #[test]
    fn while_all_are_slow_the_burst_is_kept_for_afterwards() {
        let mut budget = full();
        budget.enter_all_slow(SharedTrouble::default());
        assert_eq!(granted(&mut budget, Routine, 10), 0);
        assert!((21..=23).contains(&granted(&mut budget, Alarm, 100)));
        budget.answered(Duration::from_secs(3), true, &Config::default());
        assert_eq!(budget.state(), BudgetState::AllSlow);
        budget.answered(Duration::from_millis(5), false, &Config::default());
        assert!(budget.state() == BudgetState::Available && budget.balance() > 30.0 && budget.is_cooling_down());
    }

    #[test]
    fn a_read_ends_a_refusal_of_writes_only_when_no_write_has_failed_for_a_while() {
        let config = Config::default();
        let mut budget = full();
        budget.enter_all_slow(SharedTrouble { is_overload: true, refuses_writes: true });
        budget.answered(Duration::ZERO, false, &config);
        assert_eq!(budget.state(), BudgetState::Overloaded);
        budget.advance(budget.now + config.probe_interval, &config);
        budget.answered(Duration::ZERO, false, &config);
        assert_eq!(budget.state(), BudgetState::Available);
    }
}
