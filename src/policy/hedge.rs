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
    /// Another backend has promptly passed a check that this one has yet to answer.
    Outrun,
    /// It is known to be dead or hung.
    Hopeless,
}

/// How long an answer from storage waits for our other copies when all of those are doubtful.
const DOUBTFUL_HOLD: Duration = Duration::from_millis(150);

/// How soon a hedge that was not admitted is offered again.
const OFFER_AGAIN: Duration = Duration::from_millis(100);

/// Why an attempt would start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// There is none yet, or one ended with no answer, after which any client would try again.
    Needed,
    /// Those in flight have taken too long.
    Slow,
    Refused,
    /// Something has shown that another attempt would do better than those in flight.
    Evidence,
    /// Otherwise the request fails now.
    LastChance,
}

#[derive(Debug)]
pub struct Hedge {
    candidates: usize,
    delay: Duration,
    /// Between one hedge and the next.
    spacing: Duration,
    deadline: Instant,
    attempts: Vec<AttemptState>,
    /// Reasons to start an attempt without waiting, oldest first.
    due_now: Vec<Trigger>,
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
        Self { candidates, delay, spacing: delay, deadline, attempts: Vec::new(), due_now: Vec::new(), held: None }
    }

    pub fn spaced(self, spacing: Duration) -> Self {
        Self { spacing, ..self }
    }

    /// `admit` says whether the attempt with that index may start.
    pub fn step(&mut self, now: Instant, mut admit: impl FnMut(Trigger, usize) -> bool) -> Step {
        let outlook = self.best_outlook();
        if let Some((index, until)) = self.held {
            let answered = self.attempts[index].ended.map_or(now, |(at, _)| at);
            let until = match outlook {
                Some(Outlook::Hopeful) => until,
                Some(Outlook::Doubtful | Outlook::Outrun) => until.min(answered + DOUBTFUL_HOLD),
                Some(Outlook::Hopeless) | None => now,
            };
            return if now < until { Step::Wait(until) } else { Step::Deliver(index) };
        }
        let index = self.attempts.len();
        let more = index < self.candidates && now < self.deadline;
        let wait = if index > 1 { self.spacing } else { self.delay };
        let due = self.attempts.last().map_or(now, |last| last.started + wait);
        // With nothing else to pass on, even a hopeless attempt is waited for.
        let awaited = outlook
            .is_some_and(|best| best < Outlook::Hopeless || (more && now < due) || self.first_answered().is_none());
        let timed = [
            (index == 0, Trigger::Needed),
            (outlook.is_some() && now >= due, Trigger::Slow),
            (!awaited, Trigger::LastChance),
        ];
        let timed = timed.into_iter().filter_map(|(holds, trigger)| holds.then_some(trigger));
        let queued = std::iter::from_fn(|| (!self.due_now.is_empty()).then(|| self.due_now.remove(0)));
        if more && queued.chain(timed).any(|trigger| admit(trigger, index)) {
            self.attempts.push(AttemptState { started: now, ended: None, outlook: Outlook::Hopeful });
            return Step::Start(index);
        }
        if !awaited {
            return self.earliest_answer().map_or(Step::TimedOut, Step::Deliver);
        }
        if now >= self.deadline {
            return Step::TimedOut;
        }
        let next = if now < due { due } else { now + OFFER_AGAIN };
        Step::Wait(if more { next.min(self.deadline) } else { self.deadline })
    }

    pub fn ended(&mut self, index: usize, reply: Reply, now: Instant) {
        self.attempts[index].ended = Some((now, reply));
        match reply {
            Reply::Success => self.held = Some((index, now)),
            Reply::Conflict | Reply::Definite => {
                let taken = now - self.attempts[0].started;
                self.held.get_or_insert((index, (now + taken).min(self.deadline)));
            }
            Reply::Refusal => self.due_now.push(Trigger::Refused),
            Reply::Broken => self.due_now.push(Trigger::Needed),
            Reply::Throttled => {}
        }
    }

    /// The next attempt need not wait out the delay.
    pub fn hurry(&mut self) {
        if self.due_now.is_empty() {
            self.due_now.push(Trigger::Evidence);
        }
    }

    /// Records what has become known about an attempt that is in flight. It can still win.
    pub fn expect(&mut self, index: usize, outlook: Outlook) {
        self.attempts[index].outlook = outlook;
    }

    pub fn add_candidate(&mut self) {
        self.candidates += 1;
    }

    /// Whether storage has answered, so that no further attempt will start.
    pub fn is_decided(&self) -> bool {
        self.held.is_some()
    }

    /// How an attempt ended, unless it is in flight.
    pub fn reply(&self, index: usize) -> Option<Reply> {
        self.attempts[index].ended.map(|(_, reply)| reply)
    }

    /// How long an attempt that has ended took.
    pub fn latency(&self, index: usize) -> Duration {
        let AttemptState { started, ended, .. } = self.attempts[index];
        ended.map_or(Duration::ZERO, |(ended, _)| ended - started)
    }

    /// The attempts that `winner` showed to be worse: begun before it, and still silent, refused or throttled.
    pub fn overtaken(&self, winner: usize) -> impl Iterator<Item = usize> {
        let decisive = matches!(self.attempts[winner].ended, Some((_, Reply::Success | Reply::Conflict)));
        (0..winner).filter(move |&i| {
            decisive && matches!(self.attempts[i].ended, None | Some((_, Reply::Refusal | Reply::Throttled)))
        })
    }

    /// The best outlook among the attempts in flight.
    pub fn best_outlook(&self) -> Option<Outlook> {
        self.attempts.iter().filter(|attempt| attempt.ended.is_none()).map(|attempt| attempt.outlook).min()
    }

    fn earliest_answer(&self) -> Option<usize> {
        self.first_answered().or((!self.attempts.is_empty()).then_some(0))
    }

    fn first_answered(&self) -> Option<usize> {
        self.attempts.iter().position(|attempt| attempt.ended.is_some_and(|(_, reply)| reply != Reply::Broken))
    }
}
