//! The promises that hold whatever a direct connection would have done.

use std::collections::BTreeMap;

use http::Method;

use crate::simulation::history::{CallerKind, History, Request};
use crate::simulation::scenario::{CALM, Scenario};

/// For each caller and address: one for leases, one for the rest, and one that a GOAWAY has retired.
const CONNECTIONS_AT_REST: usize = 3;

/// Every answer is one that a server gave to that very request, and the proxy itself only reads.
pub fn invented_answers(history: &History) -> Vec<String> {
    let is_invented = |request: &Request| {
        request.received.as_ref().is_some_and(|(status, body)| {
            let mut given = request.arrivals.iter().filter_map(|arrival| arrival.answer.as_ref());
            !given.any(|given| given.0 == *status && body.as_ref().is_none_or(|body| given.1 == body))
        })
    };
    let is_altered = |request: &Request| request.arrivals.iter().any(|arrival| !arrival.is_intact);
    let own_writes = history.own_requests.iter().filter(|own| own.method != Method::GET);
    offending(history, "got an answer that no server gave", is_invented)
        .chain(offending(history, "was altered on its way", is_altered))
        .chain(own_writes.map(|own| format!("the proxy sent a {} of its own at {:.3?}", own.method, own.at)))
        .chain(history.proxied.disorder.iter().map(|at| format!("a watch skipped or repeated an event at {at:.3?}")))
        .collect()
}

pub fn repeated_writes(history: &History) -> Vec<String> {
    let is_repeated = |request: &Request| {
        request.method == Method::PATCH && request.arrivals.iter().filter(|arrival| arrival.reached_handler).count() > 1
    };
    offending(history, "reached two handlers", is_repeated).collect()
}

/// The stranger goes with its own token and no certificate, on connections that carry nobody else.
pub fn lent_identities(history: &History) -> Vec<String> {
    let is_mistaken = |request: &Request| {
        let is_stranger = request.caller == CallerKind::Stranger;
        request
            .arrivals
            .iter()
            .any(|arrival| arrival.has_certificate == is_stranger || arrival.has_token != is_stranger)
    };
    let first_callers: BTreeMap<_, _> = (history.requests.iter().rev())
        .flat_map(|request| request.arrivals.iter().map(|arrival| (arrival.connection, request.caller)))
        .collect();
    let shares =
        |request: &Request| request.arrivals.iter().any(|arrival| first_callers[&arrival.connection] != request.caller);
    offending(history, "arrived with credentials that were not its own", is_mistaken)
        .chain(offending(history, "shared a connection with another caller", shares))
        .collect()
}

/// After a calm spell the proxy is at rest again, whatever came before.
pub fn traps(scenario: &Scenario, history: &History) -> Vec<String> {
    if history.injected.iter().any(|strike| strike.at + strike.lasts + CALM > scenario.length) {
        return Vec::new();
    }
    let mut found = history.left_over.clone();
    let last_renewal = history.proxied.renewals.last().map(|renewal| renewal.done).unwrap_or_default();
    if last_renewal + CALM / 2 < scenario.length {
        found.push(format!("no renewal has succeeded since {last_renewal:.3?}"));
    }
    let open = history.connections.last().map_or(0, |(_, open)| *open);
    let callers = 1 + usize::from(scenario.stranger);
    if open > CONNECTIONS_AT_REST * callers * (scenario.round_trips.len() + 1) {
        found.push(format!("{open} connections are still open"));
    }
    found
}

/// A lease request's attempt log has each copy that reached a server, and names the one whose answer was passed on.
pub fn unrecorded(history: &History) -> Vec<String> {
    let misses_a_copy = |request: &Request| {
        request.attempt_log.as_ref().filter(|_| request.is_lease).is_some_and(|attempt_log| {
            request.arrivals.iter().any(|arrival| {
                let copies = request.arrivals.iter().filter(|other| other.dialled == arrival.dialled).count();
                attempt_log.iter().filter(|attempt| attempt.backend == arrival.dialled).count() < copies
            })
        })
    };
    let mistakes_the_winner = |request: &Request| {
        request.attempt_log.as_ref().filter(|_| request.is_lease).is_some_and(|attempt_log| {
            let winners = attempt_log.iter().filter(|attempt| attempt.won).map(|attempt| attempt.status);
            !winners.eq(request.received.iter().map(|(status, _)| Some(*status)))
        })
    };
    offending(history, "reached a server more often than its attempt log says", misses_a_copy)
        .chain(offending(history, "got another answer than its attempt log says", mistakes_the_winner))
        .collect()
}

fn offending(history: &History, what: &str, offends: impl Fn(&Request) -> bool) -> impl Iterator<Item = String> {
    let found = history
        .requests
        .iter()
        .enumerate()
        .filter(move |(_, request)| request.caller != CallerKind::Direct && offends(request));
    found.map(move |(id, request)| format!("request {id}, a {} at {:.3?}, {what}", request.method, request.at))
}
