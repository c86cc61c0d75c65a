//! The first promise: what the direct client completed, the proxied one completed, within the margin.

use std::time::Duration;

use super::margin::{Margins, Subject};
use crate::simulation::clock::{ms, secs};
use crate::simulation::history::{History, JobError, Work};
use crate::simulation::scenario::{Scenario, WARM};

/// One time that the proxied client was worse off.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortfall {
    pub text: String,
    /// What it lost, and when that began. `None` if no luck could excuse it.
    pub item: Option<(Subject, Duration)>,
    /// When faults struck before the proxied client had finished, and while it was still within the margin.
    pub near_ties: Vec<Duration>,
}

pub fn compare(scenario: &Scenario, history: &History) -> Vec<Shortfall> {
    let History { direct, proxied, .. } = history;
    let margins = Margins { scenario, history };
    let shortfall = |text, subject, began, directly: Duration, finished| {
        let is_tie = |at: &Duration| {
            (began..finished).contains(at) && *at <= directly + margins.lateness(subject, began, *at - ms(1))
        };
        let near_ties = history.injected.iter().map(|strike| strike.at).filter(is_tie).collect();
        Shortfall { text, item: Some((subject, began)), near_ties }
    };
    // What the proxied client never finished counts as finished when the run ended.
    let late = |subject, began: Duration, directly: Duration, proxied: Option<Duration>| {
        let finished = proxied.unwrap_or(scenario.length);
        let margin = (finished > directly && began >= WARM).then(|| margins.lateness(subject, began, finished))?;
        (finished > directly + margin).then(|| {
            let what = format!("{subject:?}").to_lowercase();
            let took = finished.saturating_sub(began);
            let text = format!(
                "the {what} at {began:.3?} took {took:.3?}, and {:.3?} directly (margin {margin:.3?})",
                directly - began
            );
            shortfall(text, subject, began, directly, finished)
        })
    };
    let was_given_up = |at: Duration| history.given_up.iter().any(|closed| closed.abs_diff(at) < secs(2));
    let mut found = Vec::new();

    found.extend(direct.renewals.iter().filter_map(|renewal| {
        let next = proxied.renewals.get(proxied.renewals.partition_point(|ours| ours.done < renewal.due));
        late(Subject::Renewal, renewal.due, renewal.done, next.map(|ours| ours.done))
    }));
    found.extend(history.events.iter().zip(&direct.events).enumerate().filter_map(|(index, (committed, directly))| {
        late(Subject::Event, *committed, *directly, proxied.events.get(index).copied())
    }));
    for (job @ (began, work), directly) in direct.jobs.iter().filter(|(_, finish)| finish.result.is_ok()) {
        let subject = if *work == Work::Write { Subject::Write } else { Subject::List };
        match proxied.jobs.get(job).map(|finish| (finish.at, &finish.result)) {
            Some((at, Err(JobError::Broke(why)))) if !margins.excuses_break(*began, at) && !was_given_up(at) => {
                let text = format!("the {work:?} at {began:.3?} failed at {at:.3?}, and not directly: {why}");
                found.push(shortfall(text, subject, *began, directly.at, at));
            }
            Some((_, Err(JobError::Broke(_)))) => {}
            finish => found.extend(late(subject, *began, directly.at, finish.map(|(at, _)| at))),
        }
    }
    // Its server has forgotten the first watch that ends after a power-off.
    let was_lost = |at: &Duration| {
        history.lost_watches.iter().any(|lost| proxied.ended_watches.iter().find(|ended| *ended >= lost) == Some(at))
    };
    let is_needless = |at: &&Duration| {
        let had_cause =
            margins.excuses_move(**at) || was_given_up(**at) || was_lost(at) || proxied.left_older.contains(at);
        **at >= WARM && !had_cause
    };
    found.extend(proxied.ended_watches.iter().filter(is_needless).map(|at| Shortfall {
        text: format!("a watch was ended at {at:.3?} for nothing"),
        item: None,
        near_ties: Vec::new(),
    }));
    found.extend(proxied.relists.iter().filter(|at| !is_forced_relist(history, **at)).map(|at| Shortfall {
        text: format!("the reflector had to list again at {at:.3?}"),
        item: Some((Subject::Event, *at)),
        near_ties: Vec::new(),
    }));
    found
}

/// Whether it came of a 410, and either no sound server could have resumed the watch, or the direct client did no better:
/// it listed again for the same events, or waited longer for them.
fn is_forced_relist(history: &History, at: Duration) -> bool {
    let History { direct, proxied, events, .. } = history;
    let known = proxied.events.partition_point(|seen| *seen <= at);
    let deaf_since = events.get(known.saturating_sub(1)).copied().unwrap_or_default();
    let caught_up = direct.events.get(events.partition_point(|committed| *committed < at)).copied();
    let lists_too =
        direct.relists.iter().any(|relist| *relist >= deaf_since && caught_up.is_none_or(|end| *relist <= end));
    let is_sooner =
        proxied.events.get(known).is_some_and(|ours| direct.events.get(known).is_none_or(|theirs| ours < theirs));
    let expired = proxied.expired_watches.iter().find(|expired| expired.known == known);
    expired.is_some_and(|expired| !expired.could_resume || lists_too || is_sooner)
}
