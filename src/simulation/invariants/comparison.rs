//! The first promise: what the direct client completed, the proxied one completed, within the margin.

use std::time::Duration;

use super::margin::{Margins, Subject};
use crate::simulation::clock::secs;
use crate::simulation::history::{History, JobError, Work};
use crate::simulation::scenario::{Scenario, WARM};

pub fn compare(scenario: &Scenario, history: &History) -> Vec<String> {
    let History { direct, proxied, .. } = history;
    let margins = Margins { scenario, history };
    // What the proxied client never finished counts as finished when the run ended.
    let late = |what: &str, subject, began: Duration, directly: Duration, proxied: Option<Duration>| {
        let finished = proxied.unwrap_or(scenario.length);
        let margin = (finished > directly && began >= WARM).then(|| margins.lateness(subject, began, finished))?;
        (finished > directly + margin).then(|| {
            let took = finished.saturating_sub(began);
            let directly = directly - began;
            format!("the {what} at {began:.3?} took {took:.3?}, and {directly:.3?} directly (margin {margin:.3?})")
        })
    };
    let was_given_up = |at: Duration| history.given_up.iter().any(|closed| closed.abs_diff(at) < secs(2));
    let mut found = Vec::new();

    found.extend(direct.renewals.iter().filter_map(|renewal| {
        let next = proxied.renewals.get(proxied.renewals.partition_point(|ours| ours.done < renewal.due));
        late("renewal", Subject::Renewal, renewal.due, renewal.done, next.map(|ours| ours.done))
    }));
    found.extend(history.events.iter().zip(&direct.events).enumerate().filter_map(|(index, (committed, directly))| {
        late("event", Subject::Event, *committed, *directly, proxied.events.get(index).copied())
    }));
    for (job @ (began, work), directly) in direct.jobs.iter().filter(|(_, finish)| finish.result.is_ok()) {
        let finish = proxied.jobs.get(job);
        match finish.map(|finish| (finish.at, &finish.result)) {
            Some((at, Err(JobError::Broke(why)))) if !margins.excuses_break(*began, at) && !was_given_up(at) => {
                found.push(format!("the {work:?} at {began:.3?} failed at {at:.3?}, and not directly: {why}"));
            }
            Some((_, Err(JobError::Broke(_)))) => {}
            finish => {
                let subject = if *work == Work::Write { Subject::Write } else { Subject::List };
                found.extend(late(&format!("{work:?}"), subject, *began, directly.at, finish.map(|(at, _)| at)))
            }
        }
    }

    let is_needless = |at: &&Duration| **at >= WARM && !margins.excuses_move(**at) && !was_given_up(**at);
    found.extend(
        proxied.ended_watches.iter().filter(is_needless).map(|at| format!("a watch was ended at {at:.3?} for nothing")),
    );
    found.extend(proxied.relists.iter().map(|at| format!("the reflector had to list again at {at:.3?}")));
    found
}
