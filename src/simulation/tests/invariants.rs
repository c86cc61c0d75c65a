//! Each invariant fails on a history that has been made to break its promise.

use http::Method;

use super::run_checked;
use crate::simulation::clock::secs;
use crate::simulation::history::{CallerKind, History, JobError, Request};
use crate::simulation::invariants::violations;
use crate::simulation::scenario::{Load, Pace, Scenario};

#[test]
fn each_broken_promise_is_found() {
    let pace = Pace { event: secs(1), writes: Some(Load { every: secs(20), bytes: 100 }), ..Pace::KUBELET };
    let scenario = Scenario { stranger: true, ..Scenario::calm(0, pace, secs(35)) };
    let sound = run_checked(&scenario);
    let finds = |promise: &str, damage: fn(&mut History)| {
        let mut history = sound.clone();
        damage(&mut history);
        let found = violations(&scenario, &history);
        assert!(!found.is_empty() && found.iter().all(|line| line.starts_with(promise)), "{promise}: {found:?}");
    };
    finds("worse than direct", |history| history.proxied.renewals[2].done += secs(1));
    finds("worse than direct", |history| history.proxied.events.truncate(30));
    finds("worse than direct", |history| history.proxied.ended_watches.push(secs(20)));
    finds("worse than direct", |history| {
        for job in history.proxied.jobs.values_mut() {
            job.result = Err(JobError::Broke("502".into()));
        }
    });
    finds("an invented answer", |history| first(history, CallerKind::Proxied, Method::PUT).arrivals[0].answer = None);
    finds("a repeated write", |history| {
        first(history, CallerKind::Proxied, Method::PATCH).arrivals.extend_from_within(..)
    });
    finds("a lent identity", |history| {
        first(history, CallerKind::Stranger, Method::PUT).arrivals[0].has_certificate = true
    });
    finds("a trapped node", |history| history.connections.push((secs(35), 100)));
    finds("off the record", |history| first(history, CallerKind::Proxied, Method::PUT).attempt_log = Some(Vec::new()));
}

fn first(history: &mut History, caller: CallerKind, method: Method) -> &mut Request {
    history.requests.iter_mut().find(|request| request.caller == caller && request.method == method).unwrap()
}
