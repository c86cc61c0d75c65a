//! When to start another attempt, and whose answer to pass on.

use std::time::Duration;

use tokio::time::Instant;

use super::reply::Reply;

/// Whether an attempt that is waiting on a backend can still be expected to get an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outlook {
    Hopeful,
    /// The backend is in trouble that may well be everybody's.
    Doubtful,
    /// It is known to be dead or hung.
    Hopeless,
}

/// How long an answer from storage waits for our other copies when all of those are doubtful.
const DOUBTFUL_HOLD: Duration = Duration::from_millis(150);

#[derive(Debug)]
pub struct Hedge {
    candidates: usize,
    delay: Duration,
    /// Between one hedge and the next.
    spacing: Duration,
    deadline: Instant,
    attempts: Vec<AttemptState>,
    /// Attempts to start without waiting: the first, and one for each that failed.
    due_now: usize,
    /// An answer that ends the race, and how long it waits for a better one.
    held: Option<(usize, Instant)>,
}

#[derive(Clone, Copy, Debug)]
struct AttemptState {
    started: Instant,
    ended: Option<(Instant, Reply)>,
    outlook: Outlook,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Start(usize),
    /// Until this instant, or until an attempt ends.
    Wait(Instant),
    Deliver(usize),
    TimedOut,
}

impl Hedge {
    pub fn new(candidates: usize, delay: Duration, deadline: Instant) -> Self {
        Self { candidates, delay, spacing: delay, deadline, attempts: Vec::new(), due_now: 1, held: None }
    }

    pub fn spaced(self, spacing: Duration) -> Self {
        Self { spacing, ..self }
    }

    pub fn step(&mut self, now: Instant) -> Step {
        let outlook = self.best_outlook();
        if let Some((index, until)) = self.held {
            let answered = self.attempts[index].ended.map_or(now, |(at, _)| at);
            let until = match outlook {
                Some(Outlook::Hopeful) => until,
                Some(Outlook::Doubtful) => until.min(answered + DOUBTFUL_HOLD),
                Some(Outlook::Hopeless) | None => now,
            };
            return if now < until { Step::Wait(until) } else { Step::Deliver(index) };
        }
        let more = self.attempts.len() < self.candidates;
        // With nothing else to pass on, even a hopeless attempt is waited for.
        let awaited = outlook.is_some_and(|best| best < Outlook::Hopeless || more || self.first_answered().is_none());
        if !(awaited || (more && self.due_now > 0)) {
            return self.earliest_answer().map_or(Step::TimedOut, Step::Deliver);
        }
        if now >= self.deadline {
            return Step::TimedOut;
        }
        let wait = if self.attempts.len() > 1 { self.spacing } else { self.delay };
        let due = self.attempts.last().map_or(now, |last| last.started + wait);
        if more && (self.due_now > 0 || now >= due) {
            self.attempts.push(AttemptState { started: now, ended: None, outlook: Outlook::Hopeful });
            self.due_now = self.due_now.saturating_sub(1);
            return Step::Start(self.attempts.len() - 1);
        }
        Step::Wait(if more { due.min(self.deadline) } else { self.deadline })
    }

    pub fn ended(&mut self, index: usize, reply: Reply, now: Instant) {
        self.attempts[index].ended = Some((now, reply));
        match reply {
            Reply::Success => self.held = Some((index, now)),
            Reply::Conflict | Reply::Definite => {
                let taken = now - self.attempts[0].started;
                self.held.get_or_insert((index, (now + taken).min(self.deadline)));
            }
            Reply::Refusal | Reply::Broken => self.due_now += 1,
            Reply::Throttled => {}
        }
    }

    /// The first backend is now known to be bad, so the second need not wait out the delay.
    pub fn hurry(&mut self) {
        if self.attempts.len() == 1 && self.attempts[0].ended.is_none() {
            self.due_now = 1;
        }
    }

    /// Records what has become known about an attempt that is in flight. It can still win.
    pub fn expect(&mut self, index: usize, outlook: Outlook) {
        self.attempts[index].outlook = outlook;
    }

    /// Adds a candidate, and starts the next attempt at once.
    pub fn again(&mut self) {
        self.candidates += 1;
        self.due_now += 1;
    }

    /// Adds a candidate. It waits its turn like any other, unless no attempt in flight is hopeful.
    pub fn widen(&mut self) {
        self.candidates += 1;
        if self.best_outlook() != Some(Outlook::Hopeful) {
            self.due_now += 1;
        }
    }

    /// Whether storage has answered, so that no further attempt will start.
    pub fn is_decided(&self) -> bool {
        self.held.is_some()
    }

    /// The attempts in flight, once there is no further one to start.
    pub fn last_hopes(&self) -> Option<impl Iterator<Item = usize>> {
        let is_spent = self.attempts.len() == self.candidates && !self.is_decided();
        is_spent.then(|| (0..self.attempts.len()).filter(|&index| self.attempts[index].ended.is_none()))
    }

    /// How long an attempt that has ended took.
    pub fn latency(&self, index: usize) -> Duration {
        let AttemptState { started, ended, .. } = self.attempts[index];
        ended.map_or(Duration::ZERO, |(ended, _)| ended - started)
    }

    /// The attempts that `winner` showed to be worse: begun before it, and still silent or refused.
    pub fn overtaken(&self, winner: usize) -> impl Iterator<Item = usize> {
        let decisive = matches!(self.attempts[winner].ended, Some((_, Reply::Success | Reply::Conflict)));
        (0..winner).filter(move |&i| decisive && matches!(self.attempts[i].ended, None | Some((_, Reply::Refusal))))
    }

    /// The best outlook among the attempts in flight.
    fn best_outlook(&self) -> Option<Outlook> {
        self.attempts.iter().filter(|attempt| attempt.ended.is_none()).map(|attempt| attempt.outlook).min()
    }

    fn earliest_answer(&self) -> Option<usize> {
        self.first_answered().or((!self.attempts.is_empty()).then_some(0))
    }

    fn first_answered(&self) -> Option<usize> {
        self.attempts.iter().position(|attempt| attempt.ended.is_some_and(|(_, reply)| reply != Reply::Broken))
    }
}
