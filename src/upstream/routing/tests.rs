//! The real drivers, against scripted backends, on a paused clock.

use std::time::Duration;

use proptest::prelude::*;
use tokio::time::{Instant, sleep};

use super::failover::{AttemptOutcome, Attempts, failover};
use super::{Unanswered, race};
use crate::health::state::Cause;
use crate::k8s::transport::Failure;
use crate::policy::hedge::Outlook::{Doubtful, Hopeful, Hopeless};
use crate::policy::hedge::{Hedge, Step};
use crate::policy::reply::Reply::{self, *};

const DELAY: u64 = 50;
const DEADLINE: u64 = 10_000;
const NEVER: u64 = 99_000;

fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

fn paused<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(test)
}

#[derive(Debug, PartialEq)]
struct Run {
    delivered: Option<usize>,
    took: u64,
    starts: Vec<u64>,
    overtaken: Vec<usize>,
}

/// Each backend gives its reply after its latency.
fn hedged(backends: &[(u64, Reply)]) -> Run {
    hedged_after(DELAY, backends)
}

fn hedged_after(first_delay: u64, backends: &[(u64, Reply)]) -> Run {
    paused(async {
        let began = Instant::now();
        let mut starts = Vec::new();
        let attempt = |index: usize| {
            starts.push(began.elapsed().as_millis() as u64);
            async move {
                sleep(ms(backends[index].0)).await;
                (backends[index].1, index)
            }
        };
        let hedge = Hedge::new(backends.len(), ms(first_delay), began + ms(DEADLINE)).spaced(ms(DELAY));
        let (hedge, finish) = race(hedge, |_, _| true, attempt).await;
        let delivered = finish.map(|(_, from)| from);
        let overtaken = delivered.map(|winner| hedge.overtaken(winner).collect()).unwrap_or_default();
        Run { delivered, took: began.elapsed().as_millis() as u64, starts, overtaken }
    })
}

#[track_caller]
fn expect(backends: &[(u64, Reply)], delivered: Option<usize>, took: u64, starts: &[u64], overtaken: &[usize]) {
    assert_eq!(hedged(backends), Run { delivered, took, starts: starts.into(), overtaken: overtaken.into() });
}

#[test]
fn a_quick_answer_is_not_hedged() {
    expect(&[(49, Success), (1, Success)], Some(0), 49, &[0], &[]);
}

#[test]
fn each_silent_backend_costs_one_delay_and_is_overtaken() {
    expect(&[(NEVER, Success), (NEVER, Success), (5, Success)], Some(2), 105, &[0, 50, 100], &[0, 1]);
}

#[test]
fn only_the_first_hedge_waits_out_a_long_delay() {
    assert_eq!(hedged_after(100, &[(NEVER, Success); 4]).starts, [0, 100, 150, 200]);
}

#[test]
fn when_all_are_slow_the_first_attempt_is_still_there_to_win() {
    expect(&[(2500, Success), (2500, Conflict), (2500, Conflict)], Some(0), 2500, &[0, 50, 100], &[]);
}

#[test]
fn a_refusal_or_an_error_starts_the_next_attempt_at_once() {
    expect(&[(1, Refusal), (2, Broken), (3, Success)], Some(2), 6, &[0, 1, 3], &[0]);
}

#[test]
fn flow_control_starts_no_attempt_and_yields_to_one_in_flight() {
    expect(&[(1, Throttled), (1, Success)], Some(0), 1, &[0], &[]);
    expect(&[(300, Success), (1, Throttled)], Some(0), 300, &[0, 50], &[]);
}

#[test]
fn a_conflict_waits_for_our_other_attempt_as_long_again_and_no_longer() {
    expect(&[(110, Success), (10, Conflict), (1, Success)], Some(0), 110, &[0, 50], &[]);
    expect(&[(NEVER, Success), (10, Conflict), (1, Success)], Some(1), 120, &[0, 50], &[0]);
}

#[test]
fn when_all_fail_the_earliest_answer_is_passed_on() {
    expect(&[(1, Broken), (200, Refusal), (1, Refusal)], Some(1), 201, &[0, 1, 51], &[]);
}

#[test]
fn silence_ends_at_the_deadline() {
    expect(&[(NEVER, Success), (1, Refusal)], None, DEADLINE, &[0, 50], &[]);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Behaviour {
    Serves,
    FailsInHandler,
    ShuttingDown,
    Unreachable,
    LosesTheReply,
}

struct Scripted {
    backends: Vec<(u64, Behaviour)>,
    tried: usize,
    handlers_reached: usize,
}

impl Attempts for Scripted {
    type Answer = usize;

    async fn next(&mut self) -> Option<AttemptOutcome<usize>> {
        let answer = self.tried;
        let (latency, behaviour) = *self.backends.get(self.tried)?;
        self.tried += 1;
        self.handlers_reached += usize::from(!matches!(behaviour, Behaviour::ShuttingDown | Behaviour::Unreachable));
        sleep(ms(latency)).await;
        Some(match behaviour {
            Behaviour::Serves => AttemptOutcome::Answered(answer),
            Behaviour::FailsInHandler => AttemptOutcome::Refused { answer, before_any_handler: false },
            Behaviour::ShuttingDown => AttemptOutcome::Refused { answer, before_any_handler: true },
            Behaviour::Unreachable => AttemptOutcome::Broke(Failure::never_sent(Cause::Refused, "refused")),
            Behaviour::LosesTheReply => AttemptOutcome::Broke(Failure::maybe_sent(Cause::Refused, "reset")),
        })
    }
}

fn backends<T: Clone + std::fmt::Debug + 'static>(kinds: Vec<T>) -> impl Strategy<Value = Vec<(u64, T)>> {
    let latency = prop_oneof![3 => 1..200u64, 2 => 200..12_000u64, 1 => Just(NEVER)];
    prop::collection::vec((latency, prop::sample::select(kinds)), 0..6)
}

proptest! {
    #![proptest_config(crate::base::fuzz::seeded(3000))]

    #[test]
    fn a_hedged_request_gets_a_real_answer_in_time_and_never_misses_a_success(
        backends in backends(vec![Success, Conflict, Definite, Throttled, Refusal, Broken]),
    ) {
        let run = hedged(&backends);
        prop_assert!(run.took <= DEADLINE);
        let ends: Vec<_> = run.starts.iter().zip(&backends).map(|(start, (latency, reply))| (start + latency, *reply)).collect();
        let delivered = run.delivered.map(|index| ends[index]);
        prop_assert!(delivered.is_none_or(|(ended, _)| ended <= run.took));
        prop_assert!(!ends.iter().any(|(ended, reply)| *reply == Success && *ended < run.took));
        if let Some((_, Throttled | Refusal | Broken)) = delivered {
            prop_assert!(ends.iter().all(|(ended, _)| *ended <= run.took), "a failure was passed on too early");
        }
        // Never worse than direct, but for an answer from storage to another of our copies.
        if let Some(&(latency @ ..DEADLINE, Success)) = backends.first() {
            prop_assert!(run.took <= latency && matches!(delivered, Some((_, Success | Conflict | Definite))));
        }
    }

    #[test]
    fn an_unsafe_write_reaches_at_most_one_handler_and_gets_a_real_answer_in_time(
        backends in backends({
            use Behaviour::*;
            vec![Serves, FailsInHandler, ShuttingDown, Unreachable, LosesTheReply]
        }),
        repeatable: bool,
    ) {
        let mut scripted = Scripted { backends: backends.clone(), tried: 0, handlers_reached: 0 };
        let (result, took) = paused(async {
            let began = Instant::now();
            (failover(&mut scripted, repeatable, Some(began + ms(DEADLINE))).await, began.elapsed())
        });
        prop_assert!(took <= ms(DEADLINE));
        prop_assert!(repeatable || scripted.handlers_reached <= 1);
        match result {
            Ok(index) => {
                let behaviour = backends[index].1;
                prop_assert!(index < scripted.tried && !matches!(behaviour, Behaviour::Unreachable | Behaviour::LosesTheReply));
                // This answer invites the client to write again.
                prop_assert!(repeatable || behaviour != Behaviour::ShuttingDown || scripted.handlers_reached == 0);
            }
            Err(Unanswered::Failed) => prop_assert_eq!(scripted.tried, backends.len()),
            Err(Unanswered::MayHaveRun) => prop_assert!(!repeatable),
            Err(_) => prop_assert_eq!(took, ms(DEADLINE)),
        }
    }
}

#[test]
fn no_answer_is_held_for_a_copy_on_a_backend_that_is_known_to_be_dead() {
    let began = Instant::now();
    let step = |reply, outlook| {
        let mut hedge = Hedge::new(2, ms(DELAY), began + ms(DEADLINE));
        assert_eq!(
            [0, DELAY].map(|after| hedge.step(began + ms(after), |_, _| true)),
            [Step::Start(0), Step::Start(1)]
        );
        hedge.ended(1, reply, began + ms(4000));
        hedge.expect(0, outlook);
        hedge.step(began + ms(4000), |_, _| true)
    };
    assert_eq!(step(Conflict, Hopeful), Step::Wait(began + ms(8000)));
    assert_eq!(step(Conflict, Doubtful), Step::Wait(began + ms(4150)));
    assert_eq!(step(Conflict, Hopeless), Step::Deliver(1));
    assert_eq!(step(Refusal, Doubtful), Step::Wait(began + ms(DEADLINE)));
    assert_eq!(step(Refusal, Hopeless), Step::Deliver(1));
    assert_eq!(step(Broken, Hopeless), Step::Wait(began + ms(DEADLINE)), "there is no answer to pass on");
}
