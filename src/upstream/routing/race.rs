//! Runs the attempts that a [`Hedge`] asks for.

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep_until};

use crate::policy::hedge::{Hedge, Step, Trigger};
use crate::policy::reply::Reply;

/// Returns the attempt to pass on and its number, or `None` at the deadline. Returning cancels the others.
pub async fn race<T, F>(
    mut hedge: Hedge,
    mut admit: impl FnMut(Trigger, usize) -> bool,
    mut start: impl FnMut(usize) -> F,
) -> (Hedge, Option<(usize, T)>)
where
    F: Future<Output = (Reply, T)>,
{
    let mut running = FuturesUnordered::new();
    let mut ended = Vec::new();
    loop {
        match hedge.step(Instant::now(), |trigger, index| trigger != Trigger::LastChance && admit(trigger, index)) {
            Step::Start(index) => running.push(start(index).map(move |result| (index, result))),
            Step::Deliver(index) => return (hedge, ended.into_iter().find(|(other, _)| *other == index)),
            Step::TimedOut => return (hedge, None),
            Step::Wait(until) => tokio::select! {
                biased;
                Some((index, (reply, value))) = running.next() => {
                    hedge.ended(index, reply, Instant::now());
                    ended.push((index, value));
                }
                () = sleep_until(until) => {}
            },
        }
    }
}
